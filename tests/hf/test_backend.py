"""moe_comm as transformers' expert-parallel back end, against the stock model in one process."""

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, exchange_log, started
from models import whole
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.distributed.expert_parallel", reason="the back end needs transformers 5.27")
from hf_models import arguments, assert_follows_and_resumes, logged, sequences, small_model, token_ids, with_lora  # noqa: E402
from transformers.distributed import DistributedConfig  # noqa: E402

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def hosted(folder, dispatch=None, **sizes):
    name = mc.hf.ep_implementation(mc.DispatchConfig(**dispatch)) if dispatch else "moe_comm"
    sizes = dict.fromkeys(("fsdp_size", "ep_size"), dist.get_world_size()) | sizes
    with as_under_torchrun():
        config = DistributedConfig(ep_implementation=name, **sizes)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()


def matches_original(folder, dispatch=None, checkpointing=False, post_norm=False, **sizes):
    original = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    model, tensor = hosted(folder, dispatch, **sizes), sizes.get("tp_size", 1)
    assert list(model.state_dict()) == list(original.state_dict())
    if checkpointing:
        model.gradient_checkpointing_enable()
    for block in (*model.model.layers, *original.model.layers) if post_norm else ():
        block.mlp.experts.has_post_expert_norm = True
        block.mlp.experts._apply_post_expert_norm = lambda rows, ids: rows.tanh()
    own, parts = dist.get_rank() // tensor, dist.get_world_size() // tensor
    for part in sorted(range(parts), key=lambda part: part == own):
        expected = original(ids := token_ids(part)[:1], labels=ids, use_cache=False)
        (expected.loss / parts).backward()
    with exchange_log() as events:
        output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
    assert started(events)
    assert_close(whole(output.logits), expected.logits, **CLOSE)
    for name, parameter in original.named_parameters():
        assert_close(whole(model.get_parameter(name).grad), parameter.grad, **CLOSE, msg=name)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {"ep_size": 2}),
        ("deepseek_v3", {"checkpointing": True, "dispatch": {"chunks": 2}}),
        ("mixtral", {"dispatch": {"rebalance": True}}),
        ("mixtral", {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2}),
        ("qwen3_moe", {"tp_size": 2, "fsdp_size": 2}),
        ("qwen3_moe", {"dispatch": {"padded": True, "max_tokens": 16}}),
        ("qwen3_moe", {"post_norm": True}),  # Only the host can compute such experts.
    ],
)
def test_logits_and_gradients_equal_the_originals(four_ranks, tmp_path, family, options):
    small_model(family).save_pretrained(tmp_path)
    four_ranks.run(matches_original, tmp_path, **options)


def rows_and_row_bytes(folder, dispatch):
    model = hosted(folder / "model", dispatch)
    with exchange_log() as events, mc.record_traffic(model, folder / f"trace-{len(dispatch)}") as recorder:
        model(token_ids(dist.get_rank(), 32)).logits.sum().backward()
        recorder.step()
    _, _, splits, row_bytes = started(events, "combine")[0]
    return sum(splits), row_bytes


def test_tokens_travel_once_in_the_wire_format_and_are_recorded(two_ranks, tmp_path, command):
    small_model("qwen3_moe", num_experts_per_tok=6).save_pretrained(tmp_path / "model")
    assert two_ranks.run(rows_and_row_bytes, tmp_path, {}) == [(64, 4 * 32)] * 2
    assert two_ranks.run(rows_and_row_bytes, tmp_path, {"wire_dtype": torch.bfloat16}) == [(64, 2 * 32)] * 2
    assert "model.layers.1.mlp.experts" in command("report", tmp_path / "trace-0", "--json")


def stock_trainer(folder, resume, source):
    """Of a model that it has sharded, transformers saves the weights alone. So a run resumes by loading those."""
    is_spread, done = dist.is_initialized(), 2 if resume else 0
    model = hosted(resume or source) if is_spread else transformers.AutoModelForCausalLM.from_pretrained(source)
    settings = {"optim": "sgd", "lr_scheduler_type": "constant", "learning_rate": 0.3, "max_steps": 4 - done}
    with as_under_torchrun():
        args = arguments(folder, save_only_model=True, train_sampling_strategy="sequential", **settings)
        trainer = transformers.Trainer(model, args, train_dataset=sequences()[8 * done :])
        if resume:
            history = transformers.TrainerState.load_from_json(f"{resume}/trainer_state.json").log_history
        trainer.train()
        if is_spread:
            with pytest.raises(ValueError, match="own Trainer"):
                mc.hf.Trainer(model, arguments(folder))
    trainer.state.log_history[:0] = history if resume else []
    return logged(trainer)


def test_the_stock_trainer_follows_one_process_and_resumes(two_ranks, tmp_path):
    small_model("qwen2_moe").save_pretrained(tmp_path / "model")
    assert_follows_and_resumes(two_ranks, stock_trainer, tmp_path, tmp_path / "model")


def stock_trainer_with_lora(folder, source, **sizes):
    is_spread = dist.is_initialized()
    model = with_lora(
        hosted(source, **sizes) if is_spread else transformers.AutoModelForCausalLM.from_pretrained(source)
    )
    settings = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 2, "save_strategy": "no"}
    with as_under_torchrun():
        args = arguments(folder, train_sampling_strategy="sequential", **settings)
        transformers.Trainer(model, args, train_dataset=sequences()).train()
    adapters = {
        name: whole(p).detach().clone() for name, p in model.named_parameters() if "experts" in name and "lora_" in name
    }
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.reshard()
    for module in model.modules():  # PEFT itself cannot merge its other adapters into what transformers has sharded.
        if hasattr(module, "parameter_name"):
            module.merge()
    return adapters, {name: whole(p).detach() for name, p in model.named_parameters() if name.endswith("down_proj")}


def test_the_stock_trainer_tunes_lora_on_the_experts_and_it_merges(four_ranks, tmp_path):
    pytest.importorskip("peft")
    small_model("qwen3_moe").save_pretrained(source := tmp_path / "model")
    expected = stock_trainer_with_lora(tmp_path / "alone", source)
    for result in four_ranks.run(stock_trainer_with_lora, tmp_path / "spread", source, ep_size=2):
        assert_close(result, expected, **CLOSE)


def generates_alike(folder):
    ids, options = token_ids(dist.get_rank()), {"max_new_tokens": 4, "do_sample": False}
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(hosted(folder).eval().generate(ids, **options), original.generate(ids, **options))


def test_generation_equals_the_originals(two_ranks, tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path)
    two_ranks.run(generates_alike, tmp_path)


def helpers_refuse(folder):
    model = hosted(folder)
    for action in (
        lambda: mc.parallelize(model, mc.Topology()),
        lambda: mc.move_experts(model, None, None),
        lambda: mc.hf.convert(model),
        lambda: mc.clip_grad_norm_(model, 1.0),
        lambda: mc.save_checkpoint(folder / "checkpoint", model),
        lambda: mc.load_checkpoint(folder / "checkpoint", model),
        lambda: mc.hf.save_pretrained(model, folder / "exported"),
    ):
        with pytest.raises(ValueError, match="sharded by its framework"):
            action()


def test_what_the_host_owns_is_left_to_it(two_ranks, tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path)
    two_ranks.run(helpers_refuse, tmp_path)
    with pytest.raises(TypeError, match="DispatchConfig"):
        mc.hf.ep_implementation({"chunks": 2})
