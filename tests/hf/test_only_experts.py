"""Training nothing but the experts, or their adapters, against the stock tools in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from models import whole_state
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
lightning = pytest.importorskip("pytorch_lightning")
import accelerate  # noqa: E402
import datasets  # noqa: E402
from hf_models import (  # noqa: E402
    arguments,
    assert_follows_and_resumes,
    letter_tokenizer,
    logged,
    sequences,
    small_model,
    token_ids,
)
from pytorch_lightning.plugins.environments import TorchElasticEnvironment  # noqa: E402
from same_gradients import assert_same_gradients  # noqa: E402

from moe_comm.integrations.accelerate import adapt  # noqa: E402
from moe_comm.integrations.lightning import ExpertParallelStrategy  # noqa: E402

pytestmark = pytest.mark.slow


def only_experts(lora=False, is_converted=None):
    model = small_model("qwen2_moe")
    if dist.is_initialized() if is_converted is None else is_converted:
        mc.hf.convert(model)
    if lora:
        torch.manual_seed(1)
        stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(r=3, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        return peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." in name)
    return model


def accumulates_as_one_process(lora, data_parallel, reentrant):
    original, ours = only_experts(lora, is_converted=False), only_experts(lora)
    if dist.get_rank():  # Like DDP, whatever stands in for it must hand out the first rank's weights.
        ours.get_output_embeddings().weight.zero_()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    wrapper = mc.parallelize(ours, topology(2), data_parallel=data_parallel)
    for ids in map(token_ids, range(8)):
        (original(ids, labels=ids).loss / 4).backward()
    own = [token_ids(dist.get_rank()), token_ids(4 + dist.get_rank())]
    mc.accumulate_gradients(wrapper, own, lambda ids: wrapper(ids, labels=ids, use_cache=False).loss)
    assert_same_gradients(ours, original)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(("lora", "reentrant"), [(False, True), (True, False), *thorough((False, False), (True, True))])
def test_gradients_equal_those_of_one_process(four_ranks, lora, data_parallel, reentrant):
    four_ranks.run(accumulates_as_one_process, lora, data_parallel, reentrant)


class SFTTrainer(mc.hf.ExpertParallelMixin, trl.SFTTrainer):
    pass


def trainer_run(folder, resume, lora=False, sft=False, fsdp=False, expert_parallel=None, **settings):
    is_ours = dist.is_initialized()
    settings |= {"max_grad_norm": 0.1} | ({"fsdp": True} if fsdp and is_ours else {})
    options = {"topology": topology(expert_parallel)} if is_ours else {}
    with as_under_torchrun():
        if sft:
            kind, args = SFTTrainer if is_ours else trl.SFTTrainer, arguments(folder, trl.SFTConfig, **settings)
            data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in sequences()])
            options["processing_class"] = letter_tokenizer()
        else:
            kind, args = mc.hf.Trainer if is_ours else transformers.Trainer, arguments(folder, **settings)
            data = sequences()
        trainer = kind(only_experts(lora), args=args, train_dataset=data, **options)
        trainer.train(resume_from_checkpoint=resume)
    return logged(trainer)


@pytest.mark.parametrize(
    "options",
    [
        {"expert_parallel": 1},
        {"lora": True, "sft": True},
        *thorough({"lora": True, "fsdp": True, "gradient_checkpointing": True}),
        *thorough({"sft": True, "fsdp": True}, {"gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_trainers_follow_one_process_and_resume(two_ranks, tmp_path, options):
    assert_follows_and_resumes(two_ranks, trainer_run, tmp_path, **options)


def own_batches():
    """Four micro-batches, of which each rank gets its half."""
    whole = [token_ids(number, length=6) for number in range(4)]
    return [ids[dist.get_rank()][None] for ids in whole] if dist.is_initialized() else whole


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1)


def accelerate_run(folder, expert_parallel):
    with as_under_torchrun():
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), only_experts()
        if dist.is_initialized():
            adapt(accelerator)
            mc.parallelize(model, topology(expert_parallel), data_parallel=None)
        model, optimizer = accelerator.prepare(model, sgd(model))
        for ids in own_batches():
            with accelerator.accumulate(model):
                accelerator.backward(model(ids, labels=ids).loss)
                if accelerator.sync_gradients:
                    assert accelerator.clip_grad_norm_(model.parameters(), 0.1) > 0.1
                optimizer.step(), optimizer.zero_grad()
        accelerator.save_state(folder)
        with torch.no_grad():
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.zero_()
        accelerator.load_state(folder)
    return whole_state(accelerator.unwrap_model(model))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = only_experts()

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def configure_optimizers(self):
        return sgd(self)


def lightning_run(folder, expert_parallel):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "max_epochs": 1, "default_root_dir": folder}
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    module = Module()
    with as_under_torchrun(), mock.patch.dict("os.environ", GROUP_RANK="0"):
        if dist.is_initialized():
            strategy = ExpertParallelStrategy(expert_parallel, cluster_environment=TorchElasticEnvironment())
            options |= {"strategy": strategy, "devices": 2}
        batches = torch.utils.data.DataLoader(own_batches(), batch_size=None)
        lightning.Trainer(use_distributed_sampler=False, **options).fit(module, batches)
    return whole_state(module.model)


@pytest.mark.parametrize("expert_parallel", [2, *thorough(1)])
@pytest.mark.parametrize("run", [accelerate_run, lightning_run])
def test_accelerate_and_lightning_follow_one_process(two_ranks, tmp_path, run, expert_parallel):
    expected = run(tmp_path / "alone", None)
    for state in two_ranks.run(run, tmp_path / "spread", expert_parallel):
        assert_close(state, expected, rtol=1e-3, atol=1e-5)
