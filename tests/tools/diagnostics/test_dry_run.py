"""What a step costs a GPU, held to budgets, and the log that counts it."""

import json
from unittest import mock

import pytest
import torch
from helpers import FP8, needs_triton, thorough

import moe_comm as mc
from moe_comm.comm.exchange import AllToAll
from moe_comm.pricing.presets import PRESETS
from moe_comm.tools.diagnostics import operations
from moe_comm.tools.diagnostics.dry_run import counted_step, dry_run, fake_job, logged_step, meta_layer
from moe_comm.tools.diagnostics.fine_tuned import FineTuning

pytestmark = needs_triton


def figures(preset, ranks, **options):
    return dry_run(PRESETS[preset], torch.bfloat16, mc.DispatchConfig(**options), ranks)


@pytest.mark.parametrize(
    ("preset", "ranks", "options", "budgets"),
    [
        ("qwen3-moe", 1, {}, {"device_operations": 28, "collectives": 0, "host_waits": 0, "gb_outside_gemms": 0.4}),
        ("qwen3-moe", 8, {}, {"device_operations": 38, "python_calls": 1150, "host_rounds": 0}),
        ("qwen3-moe", 8, {"chunks": 2}, {"device_operations": 55, "collectives": 9, "host_waits": 1}),
        ("qwen3-moe", 64, {"chunks": 4}, {"device_operations": 130, "collectives": 33, "host_waits": 1}),
        ("qwen3-moe", 64, {}, {"device_operations": 75, "python_calls": 1950, "host_rounds": 0}),
        ("deepseek-v3", 8, {"chunks": 2, "gemm": "fused"}, {"gb_outside_gemms": 4.0, "peak_gb": 6.0}),
        ("deepseek-v3", 8, {}, {"device_operations": 70, "gb_outside_gemms": 9}),
        ("deepseek-v3", 64, {"chunks": 4, "padded": True, "max_tokens": 4096}, {"peak_gb": 26, "host_waits": 0}),
    ],
)
def test_budgets(preset, ranks, options, budgets):
    result = figures(preset, ranks, **options)
    assert {name: result[name] for name, most in budgets.items() if result[name] > most} == {}
    assert result["hazards"] == []


@pytest.mark.parametrize(
    ("preset", "fine_tuning", "budgets"),
    [
        ("qwen3-moe", FineTuning(lora_rank=16), {"device_operations": 48, "gb_outside_gemms": 1.1, "peak_gb": 0.7}),
        ("deepseek-v3", FineTuning(16, "fp8"), {"device_operations": 86, "gb_outside_gemms": 12.5, "peak_gb": 2.4}),
    ],
)
def test_budgets_of_fine_tuning(preset, fine_tuning, budgets):
    """DeepSeek-V3's experts on this rank would take 2.8 GB decoded, and so would their gradients."""
    result = dry_run(PRESETS[preset], torch.bfloat16, mc.DispatchConfig(), 8, fine_tuning=fine_tuning)
    assert {name: result[name] for name, most in budgets.items() if result[name] > most} == {}
    assert (result["host_waits"], result["hazards"]) == (1, [])


def test_under_fsdp_no_host_waits_for_another():
    result = dry_run(PRESETS["qwen3-moe"], torch.bfloat16, mc.DispatchConfig(), 64, data_parallel="fsdp")
    assert result["host_rounds"] == 0
    assert result["python_calls"] > figures("qwen3-moe", 64)["python_calls"]


@pytest.mark.parametrize("ranks", [256, *thorough(1024)])
def test_python_calls_do_not_grow_with_the_ranks(ranks):
    many = dry_run(PRESETS["qwen3-moe"]._replace(experts=ranks), torch.bfloat16, mc.DispatchConfig(), ranks)
    assert many["python_calls"] <= 1.05 * figures("qwen3-moe", 64)["python_calls"]


def test_each_of_the_layers_python_calls_is_counted_once_and_none_of_torchs_meta_kernels():
    def noting(module, inputs):
        inputs[0].softmax(1)  # On the meta device, this runs many Python functions.

    with fake_job(8) as topology:
        layer = meta_layer(PRESETS["qwen3-moe"], torch.bfloat16, mc.DispatchConfig(), topology)
        layer.router.register_forward_pre_hook(lambda *_: None)
        before = counted_step(layer, 4096).calls
        layer.router.register_forward_pre_hook(noting)
        after = counted_step(layer, 4096).calls
    assert (after - before, before - after) == ({noting.__code__: 1}, {})
    assert "start_kernel" in {code.co_name for code in after}


@pytest.mark.parametrize(
    "options",
    [
        {"hierarchical": False, "chunks": 3, "wire_dtype": FP8},
        {"capacity_factor": 1.0, "chunks": 4, "gemm": "grouped_mm"},
        {"capacity_factor": 0.5, "padded": True, "chunks": 2},
        {"padded": True, "max_tokens": 4096, "max_rows": 1 << 17},
    ],
)
def test_no_mode_touches_a_buffer_in_flight(options):
    assert figures("qwen3-moe", 16, **options)["hazards"] == []


@pytest.mark.parametrize(
    ("plant", "hazard"),
    [
        (lambda exchange: exchange.incoming.sum(), "sum uses rows that are still arriving"),
        (lambda exchange: exchange._buffers[0][-1:].fill_(0), "fill_ overwrites rows that are still leaving"),
        (lambda exchange: setattr(exchange, "_buffers", None), "a buffer is freed while its exchange is in flight"),
        (lambda exchange: exchange._waits.clear(), "gemm_kernel uses rows that are still arriving"),
    ],
)
def test_a_planted_hazard_is_found(plant, hazard):
    def start(self, outgoing, send):
        original(self, outgoing, send)
        plant(self)
        return self

    original = AllToAll.start
    with mock.patch.object(AllToAll, "start", start):
        assert hazard in figures("qwen3-moe", 8)["hazards"]


def test_unknown_traffic_is_an_error():
    with mock.patch.dict(operations._KERNELS), pytest.raises(ValueError, match="traffic of gather_kernel is not known"):  # noqa: PT012
        del operations._KERNELS["gather_kernel"]
        figures("qwen3-moe", 8)
    with pytest.raises(ValueError, match=r"traffic of aten\.cumsum"), operations.OperationLog(None).recording():
        torch.empty(3, device="meta").cumsum(0)


def test_the_command(command):
    result = json.loads(command("bench", "layer", "--dry-run", "--ranks", 2, "--preset", "mixtral", "--json"))
    # Of two experts among eight, at least one is on the other rank with a chance of 11 in 14.
    assert result["sent_gb"] == pytest.approx(4 * 4096 * 11 / 14 * 4096 * 2 / 1e9, rel=0.03)
    assert "not measured" in command("bench", "layer", "--dry-run", "--padded", "--ranks", 2)
    assert "goes with --dry-run" in command("bench", "layer", "--ranks", 2, fails=True)
    assert "goes with --dry-run" in command("bench", "layer", "--data-parallel", "fsdp", fails=True)
    assert "go with --dry-run" in command("bench", "layer", "--lora-rank", 8, fails=True)
    assert "decode_weights" in command("bench", "layer", "--dry-run", "--lora-rank", 8, "--expert-format", "int4")
    assert "nvfp4" in command("bench", "layer", "--dry-run", "--expert-format", "int3", fails=True)
    assert "operations" in command("bench", "layer", "--dry-run", "--ranks", 3)
    assert "ranks must be" in command("bench", "layer", "--dry-run", "--ranks", 0, fails=True)


@pytest.mark.parametrize(("ranks", "options"), [(8, {}), (16, {"rebalance": True, "chunks": 2})])
def test_a_call_that_lends_waits_once_more_and_touches_nothing_in_flight(ranks, options):
    with fake_job(ranks) as topology:
        shape = PRESETS["qwen3-moe"]._replace(tokens=16384)
        layer = meta_layer(shape, torch.bfloat16, mc.DispatchConfig(**options), topology)
        log, _ = logged_step(layer, shape.tokens, skew=1)
    assert sum(operation.kind == "host copy" for operation in log.operations) == 2
    assert log.hazards == []
