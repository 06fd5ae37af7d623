"""The time and memory of a training step, the search for layouts, and the limits of `moe-comm cost`."""

import dataclasses
import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_comm.cli import main
from moe_comm.collectives import all_to_all_seconds
from moe_comm.kernels.packing import FORMATS
from moe_comm.kernels.quantising import usual_packing
from moe_comm.links import LinkProfile
from moe_comm.pricing.hardware import GPU
from moe_comm.pricing.limits import LIMITS
from moe_comm.tools.cost.decision import decide
from moe_comm.tools.cost.search import Choices
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.cost.stage import Stage
from moe_comm.tools.cost.step_cost import price_step
from moe_comm.tools.cost.step_traffic import takes_two_hops
from moe_comm.tools.cost.workload import Batch, Cluster, Job, Model, Strategy, Training

SAMPLE = Path(__file__).parents[2] / "samples" / "links-1.json"
MIXTRAL, QWEN = (find_model(name).architecture.model for name in ("mixtral", "qwen3-moe"))
ETHERNET = LinkProfile.preset(across_nodes="ethernet-100g")
SMALL = Model(layers=4, hidden=100, heads=4, dense_ffn=50, experts=4, top_k=1, expert_ffn=10, vocabulary=1000)
# The bytes of four exchanges: 200 are aligned to 208, and an id, a gate and its gradient each take 16.
ROWS_OF_SMALL = 4 * 208 + 3 * 16


def qwen_step(passes=4, fsdp=True, **training):
    job = Job(QWEN, Batch(16 * passes, 4096), Cluster(2, 8, ETHERNET, GPU, 80e9), Training(**training))
    return price_step(job, Strategy(16, expert=16, fsdp=fsdp))


def total(found, field, kind):
    return sum(getattr(item, field) for item in found.traffic if item.parallelism.startswith(kind))


def test_a_step_has_the_traffic_that_its_layout_implies():
    cluster = Cluster(2, 4, LinkProfile.preset(), GPU.with_rates(tflops=1e-3), memory=1e9)
    job = Job(SMALL, Batch(sequences=6, length=10), cluster, Training(optimizer_precision="bf16"))
    plain, sharded = (price_step(job, Strategy(2, 2, 2, 2, fsdp)) for fsdp in (False, True))
    activation, dense = 10 * 100 * 2, (2 * (4 * 100 * 100 + 3 * 100 * 50 + 400) + 100_000) // 2 * 2
    passes, layers, experts = 3, 2, 2 * 2 * 3000 * 2
    assert {item[:2]: (round(item.bytes_per_rank), item.crosses_nodes) for item in plain.traffic} == {
        ("tensor", "all_reduce"): (2 * layers * passes * activation, False),
        ("pipeline", "send_receive"): (2 * passes * activation / 2, True),
        ("expert", "all_to_all"): (layers * passes * 5 * ROWS_OF_SMALL // 2, False),
        ("data, dense", "all_reduce"): (dense, False),
        ("data, experts", "all_reduce"): (experts, False),
    }
    assert total(sharded, "bytes_per_rank", "fsdp") == dense + experts  # A pipeline gathers and reduces once.
    assert plain.bubble == pytest.approx(1 / 4)
    assert plain.compute_seconds < plain.seconds_overlapped < plain.seconds
    with pytest.raises(ValueError, match="must be the 8 ranks"):
        price_step(job, Strategy(3))

    job = dataclasses.replace(job, batch=Batch(24, 10))
    plain, sharded = (price_step(job, Strategy(8, expert=2, fsdp=fsdp)) for fsdp in (False, True))
    assert total(sharded, "bytes_per_rank", "fsdp") == 1.5 * passes * total(plain, "bytes_per_rank", "data")


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6))
def test_dispatch_takes_the_time_of_its_exchanges_as_matrices(nodes, size, top_k):
    ranks, node = nodes * size, np.repeat(np.arange(nodes), size)
    model = dataclasses.replace(SMALL, experts=6 * ranks, top_k=top_k)
    job = Job(model, Batch(ranks, 10**5), Cluster(nodes, size, ETHERNET, GPU, 1e12, profile=ETHERNET))
    batch_bytes = 10**5 * (4 * 208 + 3 * 16 * math.ceil(top_k / 4)) / 4
    to_rank, to_node = (
        batch_bytes * (1 - math.comb(model.experts - model.experts // places, top_k) / math.comb(model.experts, top_k))
        for places in (ranks, nodes)
    )
    local = np.arange(ranks) % size
    flat = [np.full((ranks, ranks), to_rank)]
    two_hops = [to_node * (local[:, None] == local), nodes * to_rank * (node[:, None] == node)]
    layout = Strategy(ranks, expert=ranks)
    hops = two_hops if takes_two_hops(Stage(job, layout)) else flat
    expected = sum(all_to_all_seconds(hop, node, ETHERNET) for hop in hops)
    assert total(price_step(job, layout), "seconds", "expert") == pytest.approx(16 * expected)


def test_compute_is_what_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
    )
    model, tokens = (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"),
        torch.ones(3, 32),
    )
    with FlopCounterMode(display=False) as counter:
        model(tokens.long()).logits.sum().backward()
    shape = Model(layers=2, hidden=64, heads=4, dense_ffn=96, vocabulary=100)
    found = price_step(Job(shape, Batch(3, 32), Cluster(1, 1, ETHERNET, GPU.with_rates(tflops=1e-12), 1e9)), Strategy())
    masked = 6 * 2 * tokens.numel() * 32 * 64  # Eager attention also computes the half of the scores that it masks.
    assert found.compute_seconds == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)


def test_interleaving_hides_exchanges_only_when_a_pass_has_a_pair():
    one, many, with_lora = qwen_step(1, False), qwen_step(8, False), qwen_step(8, False, lora_rank=8, recompute="full")
    assert one.seconds_interleaved == one.seconds_overlapped
    assert with_lora.seconds_interleaved < with_lora.seconds_overlapped
    assert max(many.compute_seconds, total(many, "seconds", "expert")) < many.seconds_interleaved
    assert many.seconds_interleaved < many.seconds_overlapped


def test_recomputation_trades_time_for_memory():
    plain, rows, full = (qwen_step(fsdp=False, recompute=how) for how in ("none", "keep-rows", "full"))
    assert plain.memory > rows.memory > full.memory
    assert plain.seconds_interleaved < rows.seconds_interleaved < full.seconds_interleaved
    assert full.compute_seconds == rows.compute_seconds == pytest.approx(4 / 3 * plain.compute_seconds, rel=0.03)
    assert [total(found, "calls", "expert") / (48 * 4) for found in (plain, rows, full)] == [4, 4, 6]


def test_lora_and_a_bf16_optimizer_save_time_and_memory():
    plain, narrow, lora = qwen_step(), qwen_step(optimizer_precision="bf16"), qwen_step(lora_rank=16)
    per_parameter = [16 * found.memory_parts.state / QWEN.parameters for found in (plain, narrow, lora)]
    adapters = 48 * 16 * (2 * (2048 + 4096) + 2 * (2048 + 512) + 128 * (2 * 2048 + 3 * 768))
    assert per_parameter == pytest.approx([16, 8, 2 + 16 * adapters / QWEN.parameters])
    assert plain.memory > narrow.memory > lora.memory
    assert plain.seconds_interleaved > narrow.seconds_interleaved > lora.seconds_interleaved
    assert narrow.optimizer_seconds == plain.optimizer_seconds / 2
    assert 0.66 < lora.compute_seconds / plain.compute_seconds < 0.8  # Two of the three sweeps are left.


@pytest.mark.parametrize("expert_format", FORMATS)
def test_packed_experts_are_priced_at_the_size_that_they_have(expert_format):
    up, down = usual_packing(expert_format, 2 * 768, 2048, parts=2), usual_packing(expert_format, 2048, 768)
    saved = 48 * 8 * (2 * QWEN.per_expert - up.nbytes - down.nbytes)
    decoded, packed = qwen_step(lora_rank=16), qwen_step(lora_rank=16, expert_format=expert_format)
    assert decoded.memory_parts.state - packed.memory_parts.state == pytest.approx(saved, rel=1e-4)
    assert 1 < packed.compute_seconds / decoded.compute_seconds < 1.25

    without_lora = qwen_step(expert_format=expert_format).memory_parts.state
    dense = QWEN.parameters - 48 * 128 * QWEN.per_expert
    assert without_lora == pytest.approx(dense + 48 * 8 * (up.nbytes + down.nbytes), rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}, "mxfp4"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "int4"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "nvfp4"),
        ({"quantization_config": {"quant_method": "gptq"}}, None),
        ({}, None),
    ],
)
def test_the_stored_format_is_the_one_that_the_config_names(tmp_path, capsys, keys, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **keys}))
    (tmp_path / "model.safetensors").touch()
    status = main(
        [
            "cost",
            "step",
            "--model",
            str(tmp_path),
            *["--ranks", "8", "--lora", "8", "--expert-format", "stored", "--json"],
        ]
    )
    out, error = capsys.readouterr()
    if expected is None:
        assert status == 2
        assert "name the format" in error
    else:
        assert json.loads(out)["training"]["expert_format"] == expected
        assert 'expert_format="stored"' in json.loads(out)["code"]


def test_on_a_slow_network_the_best_layout_keeps_tokens_inside_nodes():
    job = Job(MIXTRAL, Batch(128, 4096), Cluster(4, 8, ETHERNET, GPU, memory=80e9))
    decision = decide(job, Choices())
    prices = [decision.best, *decision.others]
    assert MIXTRAL.parameters == pytest.approx(46.7e9, rel=0.001)
    assert all(found.memory <= 72e9 and not found.layout.obstacle(job) for found in prices)
    assert (np.diff([found.seconds_interleaved for found in decision.others]) > -1e-9).all()
    assert not any(item.crosses_nodes for item in prices[0].traffic if item.parallelism in ("tensor", "expert"))
    assert any(item.crosses_nodes for item in prices[-1].traffic if item.parallelism == "tensor")


def test_cost_step_ranks_layouts_and_says_what_crosses_nodes(command):
    line = f"cost step --model mixtral --nodes 4 --links {SAMPLE} --tp 1 --pp 4 --no-fsdp".split()
    found = json.loads(command(*line, "--json"))
    best = found["layouts"][0]
    assert (best["layout"]["data"], best["layout"]["pipeline"]) == (8, 4)
    assert [item["parallelism"] for item in best["traffic"] if item["crosses_nodes"]] == ["pipeline"]
    assert "dp8 tp1 pp4 ep8  pipeline" in (text := command(*line))
    assert command(*line, "--code") == found["code"] == text[-len(found["code"]) :]


def test_a_layout_must_leave_the_headroom_free(command):
    line = shlex.split("cost step --model qwen3-moe --nodes 4 --tp 1 --pp 1 --ep 32 --fsdp")
    need = json.loads(command(*line, "--json"))["layouts"][0]["memory"]
    line += "--memory", 1.05 * need
    assert "One fits with --recompute full" in command(*line, "--recompute", "none", fails=True)
    assert "activation checkpointing under keep_exchanged_rows" in command(*line)
    assert "with 4% headroom: 1." in command(*line, "--recompute", "none", "--headroom", "4%")


def test_a_layout_that_fits_only_without_the_default_headroom_is_shown_as_such(command):
    line = shlex.split("cost step --model llama-70b --ranks 16")
    assert "with 0% headroom" in command(*line)
    assert "no layout fits" in command(*line, "--headroom", "10%", fails=True)


def test_a_model_with_weights_must_fit_while_it_loads(command, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    line = "cost", "step", "--model", tmp_path, *shlex.split("--nodes 8 --tp 1 --pp 1 --ep 1 --recompute")
    assert "mc.materialize" in command(*line)
    (tmp_path / "model.safetensors").touch()
    assert "needs 186.8 GB" in command(*line, fails=True)


def test_flags_change_a_model_and_a_layout_that_cannot_run_gets_no_code(command):
    line = shlex.split("cost step --model deepseek-v3 --layers 2 --experts 16 --ranks 8 --tp 2 --no-fsdp")
    found = json.loads(command(*line, "--json"))
    assert (found["model"]["layers"], found["model"]["experts"], found["code"]) == (2, 16, None)
    assert "tensor parallelism needs FSDP" in command(*line)
    assert "tensor parallelism needs FSDP" in command(*line, "--code", fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 8", "give --model"),
        ("--ranks 8 --model deepseek-v3", "no layout fits in 80 GB"),
        ("--ranks 8 --model mixtral --ep 3", "expert must divide the 8 ranks of a stage"),
        ("--ranks 8 --model mixtral --dp 3", "must be the 8 ranks"),
        ("--ranks 8 --model mixtral --top-k 9", "more than the 8 experts"),
        ("--ranks 8 --model mixtral --dense-layers 2", "dense_layer_ffn must be a positive integer"),
        ("--ranks 8 --model mixtral --dtype fp32 --optimizer-precision bf16", "cannot go with --dtype fp32"),
        ("--ranks 8 --model mixtral --headroom 100%", "headroom must be from 0% to less than 100%"),
        ("--ranks 1000000000000 --model deepseek-v3", "ranks must be from 1 to 1,000,000"),
        ("--nodes 1000000 --model deepseek-v3", "ranks must be from 1 to 1,000,000"),
        ("--ranks 65536 --model mixtral --tp 1 --pp 1", "groups of up to 4096 ranks"),
        ("--ranks 720720 --layers 9000 --hidden 8 --heads 5040 --experts 9000 --top-k 1 --expert-ffn 1", "set --tp"),
    ],
)
def test_cost_step_names_what_is_wrong(command, flags, message):
    assert message in command("cost", "step", *flags.split(), fails=True)


def outcome(capsys, line):
    """The JSON object, which must hold finite numbers only, or None if the line is refused."""
    try:
        status = main([*line, "--json"])
    except SystemExit as stop:
        status = stop.code
    out, errors = capsys.readouterr()
    assert (status, bool(out), bool(errors)) in ((0, True, False), (2, False, True)), line
    return json.loads(out, parse_constant=pytest.fail) if out else None


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", ["all-reduce --size 1GB --nodes 2 --ranks 4", "step --model mixtral --nodes 4 --pp 2 --tp 2"]
)
def test_every_number_is_priced_within_its_limits_and_refused_past_them(capsys, start):
    with pytest.raises(SystemExit):
        main(["cost", start.split()[0], "--help"])
    text, units = capsys.readouterr().out, {"bandwidth": "B/s", "latency": "s"}
    names = [name for name in (*LIMITS, "across_bandwidth", "across_latency") if f"--{name.replace('_', '-')} " in text]
    of_other_commands = {"size", "capacity_factor"}
    assert len(names) == (9 if "size" in start else len(LIMITS.keys() - of_other_commands) + 2)
    assert "Limits:" in text
    for name in names:
        least, most = LIMITS[name.removeprefix("across_")]
        for value in (least, most, 2 * most, "-1", "nan", "inf", "9" * 400, *["0", "1e-320"] * (least > 0)):
            flag = f"--{name.replace('_', '-')}={value}{units.get(name.split('_')[-1], '')}"
            found = outcome(capsys, ["cost", *start.split(), flag])
            assert value in (least, most) or found is None, flag
