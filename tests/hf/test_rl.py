"""What TRL's trainers send to vLLM, whose side is a mock, and how they replay a rollout's routes."""

import copy
import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, load_example, thorough
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
import datasets  # noqa: E402
from hf_models import arguments, letter_tokenizer, small_model, with_lora  # noqa: E402
from streams import described, tensors_in  # noqa: E402
from trl.generation.vllm_client import VLLMClient  # noqa: E402
from trl.generation.vllm_generation import VLLMGeneration  # noqa: E402

pytestmark = pytest.mark.slow

PROMPTS = datasets.Dataset.from_dict({"prompt": ["abc", "defgh", "ij", "klmn"] * 4})
SERVER_INFO = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def trainer_of(kind, model, folder, *, mixin=True, settings=(), **options):
    config = getattr(trl, kind.__name__.replace("Trainer", "Config"))
    args = arguments(folder, config, **{"num_generations": 2, "save_strategy": "no", **dict(settings)})
    kind = type("Parallel", (mc.hf.ExpertParallelMixin, kind), {}) if mixin else kind
    return kind(
        model,
        reward_funcs=first_token,
        args=args,
        train_dataset=PROMPTS,
        processing_class=letter_tokenizer(),
        **options,
    )


@contextmanager
def mock_vllm(adapters_alone=False):
    """Yields a dict of what the server, or this rank's colocated engine, has been sent."""
    received = {}

    def update(metadata, tensors):
        received.update(tensors)
        assert metadata == [(n, str(t.dtype).removeprefix("torch."), list(t.shape)) for n, t in received.items()]

    def connect(generation):
        generation.vllm_client, generation.llm = mock.MagicMock(update_named_params=update), mock.MagicMock()
        generation.vllm_client.get_server_info.return_value = SERVER_INFO
        runner = generation.llm.llm_engine.model_executor.driver_worker.model_runner
        runner.reload_weights = lambda weights_iterator, **_: received.update(weights_iterator)
        generation.lora_sync = adapters_alone

    with as_under_torchrun(), mock.patch.object(VLLMGeneration, "_init_vllm", connect):
        yield received


def merged_files(folder, family, lora):
    model = small_model(family)
    model.save_pretrained(folder / "source")
    (with_lora(model).merge_and_unload() if lora else model).save_pretrained(folder / "merged")
    return tensors_in(folder / "merged")


def loaded(folder, lora=False, **options):
    model = mc.hf.from_pretrained(folder / "source", topology(), **options)
    return with_lora(model) if lora else model


def sent_by_trainer(folder, method, mode, lora, fsdp):
    with mock_vllm() as received:
        settings = {"use_vllm": True, "vllm_mode": mode, "fsdp": fsdp or None}
        trainer = trainer_of(getattr(trl, f"{method}Trainer"), loaded(folder, lora), folder, settings=settings)
        trainer.vllm_generation.sync_weights()
    return received


@pytest.mark.parametrize(
    ("family", "method", "mode", "lora", "fsdp"),
    [
        ("mixtral", "GRPO", "server", False, False),
        ("deepseek_v3", "GRPO", "colocate", True, True),
        ("gpt_oss", "RLOO", "server", True, True),
        *thorough(("gpt_oss", "GRPO", "colocate", False, True), ("mixtral", "RLOO", "colocate", True, False)),
    ],
)
def test_a_server_is_sent_the_files_of_the_merged_model(two_ranks, tmp_path, family, method, mode, lora, fsdp):
    expected = merged_files(tmp_path, family, lora)
    first, second = two_ranks.run(sent_by_trainer, tmp_path, method, mode, lora, fsdp)
    assert_close(first, expected)
    assert_close(second, expected if mode == "colocate" else {})


def sent_asynchronously(folder):
    module = sys.modules[trl.AsyncGRPOTrainer.__module__]
    with ExitStack() as stack:
        stack.enter_context(as_under_torchrun())
        stack.enter_context(mock.patch("trl.generation.weight_transfer.is_vllm_available", return_value=True))
        stack.enter_context(mock.patch.multiple(module, AsyncVLLMClient=mock.DEFAULT, AsyncRolloutWorker=mock.DEFAULT))
        stack.enter_context(mock.patch.object(module, "get_peak_flops_per_device"))  # It asks CUDA.
        stack.enter_context(mock.patch.object(module, "select_adapter_sync", return_value=False))
        trainer, received = trainer_of(trl.AsyncGRPOTrainer, loaded(folder, lora=True), folder), {}
        if trainer.weight_transfer is not None:  # TRL reads the weights in a thread of its own.
            pool = stack.enter_context(ThreadPoolExecutor(1))
            trainer.weight_transfer.send_weights = lambda weights: pool.submit(received.update, weights).result()
        trainer._sync_weight()
    return received, trainer.weight_transfer and trainer.weight_transfer._weight_update_info


def test_the_asynchronous_trainer_announces_and_sends_whole_weights(two_ranks, tmp_path):
    expected = merged_files(tmp_path, "mixtral", lora=True)
    (received, told), _ = two_ranks.run(sent_asynchronously, tmp_path)
    assert_close(received, expected)
    dtypes = [getattr(torch, name) for name in told["dtype_names"]]
    assert list(zip(told["names"], dtypes, map(torch.Size, told["shapes"]), strict=True)) == described(received.items())


def other_paths(folder):
    settings = {"use_vllm": True, "vllm_mode": "server"}
    with mock_vllm() as received:
        without_mixin = trainer_of(trl.GRPOTrainer, loaded(folder), folder, mixin=False, settings=settings)
        with pytest.raises(ValueError, match=r"VLLMGeneration would send.*ExpertParallelMixin"):
            without_mixin.vllm_generation.sync_weights()
        client = mock.Mock(model=None, update_named_params=lambda _, tensors: received.update(tensors))
        alone = mc.hf.from_pretrained(folder / "source", topology(1), expert_format="int4")
        for model in (without_mixin.model, alone):
            with pytest.raises(ValueError, match="named_weights"):
                VLLMClient.update_model_params(client, model)
        assert not received
        VLLMClient.update_model_params(client, small_model("mixtral"))
        assert received, "a stock model is sent as before"

        class Unknown(mc.hf.ExpertParallelMixin, transformers.Trainer):
            pass

        with pytest.raises(ValueError, match="does not know"):
            Unknown(loaded(folder), arguments(folder, trl.GRPOConfig, num_generations=2, **settings))

    with mock_vllm(adapters_alone=True):
        with pytest.raises(ValueError, match="without --enable-lora"):
            trainer_of(trl.GRPOTrainer, loaded(folder, lora=True), folder, settings=settings)
        dense = peft.LoraConfig(r=2, target_modules=["o_proj"])
        trainer = trainer_of(trl.GRPOTrainer, loaded(folder), folder, settings=settings, peft_config=dense)
        trainer.vllm_generation.sync_weights()
        assert (folder / ".vllm_lora/trl-policy-v1/adapter_model.safetensors").is_file()


def test_other_paths_to_a_server_are_refused_unless_they_are_right(two_ranks, tmp_path):
    merged_files(tmp_path, "mixtral", lora=False)
    two_ranks.run(other_paths, tmp_path)


def replays_rollouts(folder, settings):
    """The routes follow from the tokens, so any pass can be checked, however TRL has shuffled and padded its rows."""

    def routes_of(tokens):
        return np.stack([tokens % 8, (tokens + 3) % 8], axis=-1)

    def roll_out(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts).input_ids
        ends = ([5, 0], [9, 8, 7, 6], [4, 6, 0], [0])  # The second is cut short.
        completions = [ends[(row + dist.get_rank()) % 4] for row in range(len(prompts))]
        routes = [routes_of(np.array([*a, *b][:-1])) for a, b in zip(prompt_ids, completions, strict=True)]
        with_dense_layer = [np.stack([0 * rows, rows], axis=1).astype(np.uint8) for rows in routes]
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None} | {
            "routed_experts": with_dense_layer
        }

    passes = []

    def watch(model):
        batches = []
        model.model.register_forward_pre_hook(lambda _, __, kwargs: batches.append(kwargs), with_kwargs=True)

        def check(_, args):
            if not batches:  # This is a recomputation, whose routes the layer itself compares.
                return
            batch = batches.pop()
            tokens, mask = batch["input_ids"], batch["attention_mask"].bool()
            is_whole = (tokens.gather(1, mask.cumsum(1).argmax(1, keepdim=True)) == 0) | (not masks_cut)
            has_route = mask & (mask.cumsum(1) < mask.sum(1, keepdim=True)) & is_whole
            chosen = args[1].view(*tokens.shape, 2)[has_route].sort().values
            assert_close(chosen.long(), torch.from_numpy(routes_of(tokens[has_route].numpy())).sort().values)
            passes.append((model is policy, torch.is_grad_enabled()))

        model.model.layers[1].mlp.experts.register_forward_pre_hook(check)

    masks_cut = settings.get("mask_truncated_completions", False)
    settings = {"max_completion_length": 4, "max_steps": 2, "beta": 0.1, "steps_per_generation": 4} | settings
    with as_under_torchrun():
        trainer = trainer_of(
            trl.GRPOTrainer, policy := loaded(folder), folder, settings=settings, rollout_func=roll_out
        )
        watch(policy)
        watch(trainer.ref_model)
        before = copy.deepcopy(mc.expert_parameters(policy))
        trainer.train()
        trainer.evaluate(PROMPTS.select(range(4)))
    assert set(passes) == {(True, True), (True, False), (False, False)}  # the policy, the old policy, the reference
    assert not any(map(torch.equal, before, mc.expert_parameters(policy)))


@pytest.mark.parametrize("settings", [{"mask_truncated_completions": True}, *thorough({"fsdp": True})])
def test_grpo_replays_the_routes_of_a_rollout_in_every_pass(two_ranks, tmp_path, settings):
    small_model("deepseek_v3", n_group=1, eos_token_id=0).save_pretrained(tmp_path / "source")
    two_ranks.run(replays_rollouts, tmp_path, settings)


def grpo_example(folder, *flags):
    example = load_example("grpo")
    flags = ["--model", folder, "--output_dir", folder / "out", "--learning_rate", 1e-2, "--max_steps", 2, *flags]
    argv = mock.patch.object(sys, "argv", ["grpo.py", "--use_cpu", "--max_completion_length", "8", *map(str, flags)])
    with argv, as_under_torchrun(), redirect_stdout(io.StringIO()) as output:
        example.train(*example.parse_arguments())
    return output.getvalue()


@pytest.mark.parametrize(("family", "flags"), [("deepseek_v3", []), *thorough(("qwen3_moe", ["--fsdp", "--lora", 0]))])
def test_the_example_keeps_its_server_equal_to_the_trainer(two_ranks, tmp_path, family, flags):
    small_model(family, eos_token_id=0, vocab_size=27).save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    output = two_ranks.run(grpo_example, tmp_path, *flags)[0]
    logits, logprobs = (re.findall(rf"{name} differ by (\S+)", output) for name in ("logits", "log-probabilities"))
    assert (len(logits), len(logprobs)) == (3, 2)
    assert max(map(float, logits + logprobs)) < 1e-4
    assert float(re.search(r"'grad_norm': '?([^',]+)", output)[1]) > 0.01, "the first step should change the weights"
