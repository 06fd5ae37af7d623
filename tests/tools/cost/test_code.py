"""The code that `cost step` prints: it runs, it trains, and it is the layout that was priced."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import THOROUGH, as_under_torchrun, exchange_log, started
from models import HIDDEN, LENGTH, VOCABULARY, Model, batch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

pytestmark = pytest.mark.slow

SHAPE = f"--layers 4 --hidden {HIDDEN} --heads 4 --experts 8 --top-k 2 --expert-ffn 12 --vocabulary {VOCABULARY}"
PLAN = {
    "blocks.*.norm": tp.SequenceParallel(),
    "blocks.*.attention": tp.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
    **{f"blocks.*.attention.{name}": tp.ColwiseParallel() for name in "qkv"},
    "blocks.*.attention.out": tp.RowwiseParallel(output_layouts=Shard(1)),
    "embedding": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}


def own_model(dtype):
    def build_model(stage=0, stages=1, tensor_mesh=None):
        model, is_last = Model(), stage == stages - 1
        blocks = [*model.blocks.values(), *Model(seed=1).blocks.values()]
        model.blocks = nn.ModuleDict({str(n): block for n, block in enumerate(blocks) if n * stages // 4 == stage})
        model.embedding, model.head = None if stage else model.embedding, model.head if is_last else None
        if tensor_mesh is not None:
            tp.parallelize_module(model, tensor_mesh, {k: v for k, v in PLAN.items() if getattr(model, k, True)})
        rows = LENGTH // (1 if tensor_mesh is None else tensor_mesh.size())
        hidden, logits = (
            torch.empty(2, *shape, dtype=dtype, requires_grad=True) for shape in ((rows, HIDDEN), (LENGTH, VOCABULARY))
        )
        examples = hidden if stage else batch(0, 0)[0], logits if is_last else hidden
        return (model, list(model.blocks.values()), examples)[: 2 + (stages > 1)]

    return build_model


def run_code(found):
    """The losses of three steps on one batch, and what the code has built."""
    names, layout = (
        {
            "build_model": own_model(
                getattr(torch, found["training"]["dtype"].replace("fp", "float").replace("bf", "bfloat"))
            )
        },
        found["layouts"][0]["layout"],
    )
    with as_under_torchrun(), mock.patch.object(dist, "init_process_group"):
        exec(found["code"], names)
    passes = found["batch"]["sequences"] // layout["data"] // 2
    replica = dist.get_rank() // layout["tensor"] % layout["data"]
    inputs, targets = map(torch.cat, zip(*(batch(replica, part) for part in range(passes)), strict=True))
    names["optimizer"].param_groups[0]["lr"] = 1e-2
    with exchange_log() as events:
        losses = [float(torch.as_tensor(names["train_step"](inputs, targets)).detach()) for _ in range(3)]
    trained = names["optimizer"].param_groups[0]["params"]
    local = [p.to_local() if isinstance(p, DTensor) else p for p in trained]
    return {
        "losses": losses,
        "expert": names["topology"].expert_parallel,
        "dtypes": {str(names["optimizer"].state[p]["exp_avg"].dtype) for p in trained},
        "trained_bytes": sum(p.nbytes for p in local),
        "exchanges": len(started(events, "dispatch") + started(events, "combine")) / 3,
    }


def assert_trains(ranks, command, *flags):
    job = f"--ranks {ranks.size} --sequence-length {LENGTH} --micro-batch 2 --json"
    found = json.loads(command("cost", "step", *job.split(), *flags))
    best, results = found["layouts"][0], ranks.run(run_code, found)
    first, *_, last = results[-1]["losses"] if any(results[-1]["losses"]) else results[0]["losses"]
    assert 0 < last < first
    assert results[0]["expert"] == best["layout"]["expert"]
    assert results[0]["exchanges"] == sum(item["calls"] for item in best["traffic"] if item["parallelism"] == "expert")
    precision = {"fp32": "torch.float32", "bf16": "torch.bfloat16"}[found["training"]["optimizer_precision"]]
    assert results[0]["dtypes"] == {precision}
    return found, results


@pytest.mark.parametrize(
    ("family", "has_weights", "flags"),
    [
        ("qwen3_moe", True, "--ep 2 --fsdp --recompute full"),
        ("deepseek_v3", True, "--ep 2 --fsdp --lora-rank 2 --recompute keep-rows"),
        ("mixtral", False, "--ep 2 --no-fsdp"),
        ("qwen3_moe", True, "--ep 2 --fsdp --lora-rank 2 --expert-format nvfp4"),
        *[("gpt_oss", False, "--ep 1 --fsdp --optimizer-precision bf16")] * THOROUGH,
        *[
            (family, has_weights, f"--ep {size} {sharding} {training}")
            for family, has_weights, size in (("qwen2_moe", True, 1), ("gpt_oss", True, 2), ("deepseek_v3", False, 2))
            for sharding in ("--fsdp", "--no-fsdp")
            for training in ("--recompute", "--dtype fp32", "--lora 2", "--lora 2 --optimizer-precision bf16")
        ]
        * THOROUGH,
    ],
)
def test_the_code_for_a_config_is_a_whole_program(two_ranks, command, tmp_path, family, has_weights, flags):
    pytest.importorskip("peft")
    from hf_models import small_model

    model, folder = small_model(family), tmp_path / 'a "model" \N{SNOWMAN}\\'
    (model if has_weights else model.config).save_pretrained(folder)
    found, results = assert_trains(two_ranks, command, "--model", folder, "--tp", 1, "--pp", 1, *flags.split())
    assert "build_model" not in found["code"]
    if "lora" in flags:  # Adapters, their gradients and two moments come on top of the frozen weights.
        assert results[0]["trained_bytes"] <= found["trained_parameters"] * 4
    else:
        assert 4 * results[0]["trained_bytes"] == pytest.approx(found["layouts"][0]["memory_parts"]["state"], rel=0.05)


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("--tp 1 --pp 2 --ep 2 --no-fsdp --batch 16 --dtype fp32", "DualPipeV"),
        *[
            ("--tp 2 --pp 2 --ep 2 --batch 4", "1F1B"),
            ("--tp 2 --pp 1 --ep 4 --recompute keep-rows", None),
            ("--tp 1 --pp 4 --batch 4 --dtype fp32", "GPipe"),
            ("--tp 1 --pp 2 --ep 2 --fsdp --batch 16", "DualPipeV"),
            ("--tp 2 --pp 2 --ep 2 --batch 16", "DualPipeV"),
            ("--tp 1 --pp 2 --ep 1 --fsdp --recompute", "1F1B"),
            ("--tp 2 --pp 1 --ep 1", None),
            ("--tp 4 --pp 1 --ep 4", None),
            ("--tp 1 --pp 1 --ep 2 --no-fsdp --recompute", None),
        ]
        * THOROUGH,
    ],
)
def test_the_code_for_other_layouts_runs_a_model_of_ones_own(four_ranks, command, flags, schedule):
    found, _ = assert_trains(four_ranks, command, *SHAPE.split(), *flags.split())
    assert f"Schedule{schedule}(" in found["code"] if schedule else "accumulate_gradients" in found["code"]
