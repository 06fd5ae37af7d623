"""Planted causes are named first, and the advice fits the model."""

import contextlib
import dataclasses
import json
import re
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from hypothesis import given
from hypothesis import strategies as st
from ranks import topology
from recordings import report
from simulated import SETUP, Job
from torch import nn

import moe_comm as mc
from moe_comm.comm.exchange import Exchange
from moe_comm.tools.report.remedies import Remedies
from moe_comm.tools.report.step_times import sort_steps
from moe_comm.tools.report.timeline import timelines
from moe_comm.tools.report.verdict import Verdict
from moe_comm.tools.traces.labels import short_names
from moe_comm.tools.traces.records import Phase
from moe_comm.tools.traces.summary import Summary
from moe_comm.tools.traces.trace import Trace

SAMPLES = Path(__file__).parents[2] / "samples"
HOT = np.array([900, *[100] * 7])


def on(rank, ms, others, ranks=4):
    return [ms if rank == own else others for own in range(ranks)]


def verdict_of(command, folder, **job):
    return report(command, Job(**job).write(folder))["verdict"]


#: Each with the cause, the slowest rank, and the ms that the first change saves.
PLANTED = {
    "a slow device": ({"experts": on(2, 15, 10), "between": on(2, 3, 2)}, "slow_rank", 2, 23),
    "among replicas": ({"experts": on(2, 15, 10), "expert_parallel": 2}, "slow_rank", 2, 20),
    "with no expert parallelism": ({"experts": on(2, 15, 10), "expert_parallel": 1}, "slow_rank", 2, 20),
    "a slow node that is a group": ({"experts": [10, 10, 15, 14], "expert_parallel": 2}, "slow_rank", 2, 20),
    "most ranks": ({"experts": [10, 14, 15, 14]}, "slow_rank", 2, 20),
    "under FSDP": ({"experts": on(2, 15, 10), "expert_parallel": 1, "fsdp": True}, "slow_rank", 2, 20),
    "a rank that logs": ({"after": on(1, 22, 2)}, "slow_rank", 1, 20),
    "one slow loader": ({"before": on(3, 22, 2)}, "slow_data_loader", 3, 20),
    "all loaders": ({"before": 33}, "slow_data_loader", None, 30),
    "loaders by turns": ({"before": lambda step: on(step % 4, 32, 2)}, "slow_data_loader", None, 30),
    "a slow link": ({"link": 5}, "slow_link", None, 10),
    "a hot expert": ({"popularity": HOT}, "hot_experts", 0, 60),
    "time between layers": ({"between": 50}, "outside_layers", None, None),
    "a slow optimizer": ({"after": 200}, "outside_layers", None, None),
    "a slow rank in a mostly dense model": ({"between": 30, "experts": on(2, 20, 10)}, "slow_rank", 2, 40),
}


@pytest.mark.parametrize("stalls", [(), (0,), (0, 1, 5)])
@pytest.mark.parametrize("name", PLANTED)
def test_a_cause_is_named_first_whoever_stalls(command, tmp_path, name, stalls):
    options, cause, slowest, saved = PLANTED[name]
    usual, other = options.get("before", 2), int(slowest == 0)

    def before(step):
        return np.add(usual(step) if callable(usual) else usual, on(other, 5000 * (step in stalls), 0))

    verdict = verdict_of(command, tmp_path, **{**options, "before": before})
    first = verdict["changes"][0]
    assert (first["cause"], verdict["slowest_rank"]) == (cause, slowest)
    assert first["seconds_saved"] == (saved and pytest.approx(saved / 1e3, rel=0.01))
    assert first["title"] in verdict["headline"]
    assert [change["cause"] for change in verdict["changes"][1:]] in ([], ["outside_layers"])
    odd = [
        (step["step"], step["kind"], step["late_rank"]) for step in verdict["warm_up_steps"] + verdict["outlier_steps"]
    ]
    late = None if "fsdp" in options else other  # FSDP's waits cannot be told from work.
    assert odd == [(step, "warm-up" if step < 2 else "outlier", late) for step in stalls]
    assert sum(part["share"] for part in verdict["parts"]) == pytest.approx(1)


def test_a_healthy_job_has_nothing_said_of_it(command, tmp_path):
    result = report(command, Job().write(tmp_path))
    assert (result["findings"], result["caveats"], result["slowest_rank"]) == ([], [], None)
    assert result["verdict"]["typical_step_seconds"] == pytest.approx(0.0516)
    assert result["verdict"]["unexplained_seconds"] == pytest.approx(0.010)
    assert command("report", tmp_path).startswith("A typical step takes 51.6 ms. Nothing in it is worth changing.")


def test_changes_are_ranked_by_what_they_save(command, tmp_path):
    verdict = verdict_of(command, tmp_path, before=103, link=5, popularity=HOT)
    assert [change["cause"] for change in verdict["changes"]] == ["slow_data_loader", "hot_experts", "slow_link"]


def test_a_rank_with_more_tokens_is_not_taken_for_a_slow_device(command, tmp_path):
    verdict = verdict_of(command, tmp_path, between=on(1, 8, 2), figures={"tokens": on(1, 1600, 400)})
    assert "4.00x the usual tokens" in verdict["changes"][0]["evidence"]


def test_ranks_that_lack_steps_are_not_blamed(command, tmp_path):
    Job(experts=on(2, 15, 10)).write(tmp_path)
    file = tmp_path / "rank-00001.steps"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 4])
    (tmp_path / "rank-00003.json").unlink()
    assert report(command, tmp_path)["slowest_rank"] == 2


def test_a_missing_slow_rank_is_not_taken_for_a_slow_link(command, tmp_path):
    Job(experts=on(3, 20, 10)).write(tmp_path)
    (tmp_path / "rank-00003.json").unlink()
    result = report(command, tmp_path)
    assert (result["verdict"]["changes"], "Nothing" in result["verdict"]["headline"]) == ([], False)
    assert "cannot be told from a slow link" in result["caveats"][0]


def test_two_slow_ranks_each_get_their_own_reason(command, tmp_path):
    changes = verdict_of(command, tmp_path, before=on(1, 60, 2), experts=on(3, 20, 10))["changes"]
    assert [(own["cause"], own["title"][:6]) for own in changes] == [
        ("slow_data_loader", "Rank 1"),
        ("slow_rank", "Rank 3"),
    ]


def test_evaluation_is_not_typical_of_a_run_that_trains(command, tmp_path):
    job = {"experts": lambda step: on(2, 15, 10) if step < 5 else 2, "figures": {"trained": lambda step: step < 5}}
    verdict = verdict_of(command, tmp_path, steps=12, **job)
    assert (verdict["slowest_rank"], verdict["evaluation_steps"]) == (2, list(range(5, 12)))


def test_stalls_that_recur_are_in_the_headline(command, tmp_path):
    verdict = verdict_of(command, tmp_path, steps=16, before=lambda step: 302 if step % 4 == 3 else 2)
    assert verdict["headline"].endswith('lose 59% of the run, mostly in "Before the first MoE layer".')


def test_a_first_step_alone_blames_nobody(command, tmp_path):
    verdict = verdict_of(command, tmp_path, steps=1, before=on(1, 500, 2))
    assert (verdict["changes"], verdict["slowest_rank"], "too short" in verdict["headline"]) == ([], None, True)


def test_generating_tokens_is_not_taken_for_loading_data(command, tmp_path):
    with mc.record_traffic(layer := small_layer(), tmp_path) as recorder, torch.no_grad():
        for _ in range(3):
            for _ in range(3):
                layer(torch.randn(1, 16))
            recorder.step()
    (step,) = timelines(Verdict(Summary(Trace(tmp_path))), [1])
    assert (step.spans[0]["stage"] == Phase.BEFORE_LAYERS).sum() == 1


HOSTS = {"router_aux_loss_coef": 0.0}
LONG = {"longest": 65536, "top_k": 2}
PADDED = {"padded": "True", "max_tokens": "512"}


@pytest.mark.parametrize(
    ("job", "setup", "lines"),
    [
        ({"popularity": HOT}, {}, ["moe-comm place"]),
        ({"popularity": HOT}, {"dispatch": {"rebalance": "False", "chunks": "2"}}, ["DispatchConfig(chunks=2)"]),
        ({"popularity": HOT}, {"data_parallel": "fsdp"}, ["moe-comm place"]),
        ({"popularity": HOT[:4]}, {"data_parallel": "fsdp"}, ["TopKRouter(..., balance_loss=0.01)"]),
        ({"popularity": HOT}, {"dispatch": {"rebalance": "False", "padded": "True"}}, ["moe-comm place"]),
        ({"popularity": HOT}, {"dispatch": {"rebalance": "False", "transport": "Own"}}, ["moe-comm place"]),
        ({"link": 5, "figures": LONG}, {"dispatch": {"chunks": "1", "transport": "Own"}}, ["bench collectives"]),
        ({"popularity": HOT}, {"data_parallel": "host", "balancing": HOSTS}, ["router_aux_loss_coef=0.01"]),
        ({"popularity": HOT}, {"data_parallel": "host", "balancing": {}}, ["moe-comm plan"]),
        ({"popularity": HOT, "figures": {"trained": 0}}, {"data_parallel": "host"}, ["moe-comm plan"]),
        ({"link": 5, "figures": {"itemsize": 4}}, {}, ["DispatchConfig(wire_dtype=torch.bfloat16)"]),
        ({"link": 5}, {"dispatch": {"wire_dtype": "torch.float8_e4m3fn"}}, ["bench collectives"]),
        ({"link": 5, "figures": {"calls": 4, "trained": 4}}, {}, ["accumulate_gradients", "float8"]),
        ({"link": 5, "figures": {"calls": 4, "trained": 4, "interleaved": 3}}, {}, ["float8"]),
        ({"link": 5, "figures": {"recomputed": 9}}, {}, ["checkpoint(block, x, use_reentrant=False", "float8"]),
        ({"link": 5, "figures": {"recomputed": 9}}, {"transformers": True}, ["checkpointing_enable", "float8"]),
        ({"link": 5, "figures": {"recomputed": 9}}, {"data_parallel": "host"}, ["float8"]),
        ({"link": 5, "figures": LONG}, {"dispatch": {"chunks": "1"}}, ["DispatchConfig()", "chunks=1, wire_dtype"]),
        ({"link": 5}, {"dispatch": {"chunks": "1"}}, ["chunks=1, wire_dtype"]),  # The layer would choose 1 too.
        ({"link": 5, "figures": {"padding": 300}}, {"dispatch": PADDED}, ["DispatchConfig()", "max_tokens=512, wire"]),
    ],
)
def test_advice_fits_the_model(command, tmp_path, job, setup, lines):
    verdict = verdict_of(command, tmp_path, **job, setup=SETUP | setup)
    advised = [change["line"] for change in verdict["changes"]]
    assert len(advised) == len(lines)
    for line, expected in zip(advised, lines, strict=True):
        assert expected in line
        if line.startswith("dispatch = "):
            exec(line, {"mc": mc, "torch": torch})


def test_a_real_models_settings_reach_the_trace(tmp_path):
    layer = small_layer(router={"balance_loss": 0.02}, chunks=2, wire_dtype=torch.bfloat16, rebalance=False)
    with mc.record_traffic(layer, tmp_path):
        layer(torch.randn(9, 16)).sum().backward()
    remedies, names = Remedies(Summary(Trace(tmp_path)), 0), {"mc": mc, "torch": torch}
    exec(remedies.for_load(1, 1).line, names)
    assert names["dispatch"] == dataclasses.replace(layer.dispatch, rebalance=None)
    assert remedies.for_router().line == "mc.TopKRouter(..., balance_loss=0.04)"


@pytest.mark.parametrize(
    ("router", "is_frozen", "advice"),
    [
        ({}, False, ["balance_loss=0.01"]),
        ({"balance_loss": 0.02}, True, []),
        ({"bias_update_rate": 0.001}, True, ["bias_update_rate=0.002"]),
    ],
)
def test_a_frozen_router_is_not_told_to_learn(tmp_path, command, router, is_frozen, advice):
    layer = small_layer(router=router)
    layer.router.requires_grad_(not is_frozen)
    with mc.record_traffic(layer, tmp_path):
        layer(torch.ones(200, 16)).sum().backward()
    text = command("report", tmp_path)
    assert "experts are hot" in text
    assert re.findall(r"TopKRouter\(\.\.\., (.*)\)", text) == advice


def test_a_recording_in_which_no_layer_ran_says_so(tmp_path, command):
    with mc.record_traffic(small_layer(), tmp_path) as recorder:
        recorder.step()
    assert "No layer ran" in command("report", tmp_path, "--html", tmp_path / "page.html")


def test_two_runs_are_compared(command, tmp_path):
    a, b, same = (Job(link=link).write(tmp_path / name) for name, link in (("a", 5), ("b", 1), ("c", 5)))
    text = command("report", a, b)
    assert 'B is 1.55x as fast. The largest change is in "Exchanges that were not hidden", from 40 ms to 8 ms' in text
    assert "within the variation" in command("report", a, same)
    larger = Job(link=5, figures={"tokens": 800}).write(tmp_path / "d")
    assert "B does 2.00x as many tokens" in command("report", a, larger)
    result = json.loads(command("report", a, b, "--json"))
    assert result["comparison"]["figures"]["step"] == pytest.approx({"a": 0.090, "b": 0.058})
    assert result["b"] == report(command, b)
    with_old = json.loads(command("report", SAMPLES / "trace-1", b, "--json"))["comparison"]["figures"]
    assert sum(with_old[part]["b"] for part in ("experts", "transfer", "waiting", "outside")) == pytest.approx(0.058)
    assert "--csv is for one trace" in command("report", a, b, "--csv", tmp_path / "a.csv", fails=True)


@given(st.lists(st.just(0.0) | st.floats(1e-4, 1e3), min_size=1, max_size=30), st.booleans())
def test_every_step_that_was_read_is_of_one_kind_and_some_are_typical(seconds, starts_run):
    kinds = sort_steps(np.array(seconds), np.arange(len(seconds)) % 3 > 0, starts_run)
    assert sorted(np.concatenate(kinds)) == np.flatnonzero(seconds).tolist()
    assert bool(len(kinds.typical)) == any(seconds)


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["model.layers.0.mlp.experts", "model.layers.11.mlp.experts"], ["layer 0", "layer 11"]),
        (["m.encoder.1.moe", "m.decoder.1.moe"], ["encoder", "decoder"]),
        (["moe", "moe.moe"], ["moe", "moe.moe"]),
        ([""], ["MoE"]),
    ],
)
def test_short_names(names, short):
    assert short_names(names) == short


@dataclasses.dataclass(eq=False)
class Sleeper(nn.Module):
    """Takes its time without the cores, so that a busy machine does not change who is late."""

    seconds: float = 0
    per_row: float = 0

    def __post_init__(self):
        super().__init__()

    def forward(self, x):
        time.sleep(self.seconds + self.per_row * len(x))
        return x + 0


def run_with(folder, cause):
    rank, pause = dist.get_rank(), 0.25
    experts = [Sleeper(per_row=pause / 64 * (cause == "hot_experts")) for _ in range(4)]
    layers = [mc.MoE(mc.TopKRouter(16, 4, 1), experts), mc.MoE(mc.TopKRouter(16, 4, 1), mc.Experts(16, 8, 4))]
    middle = Sleeper(pause * (cause == "outside_layers" or (cause == "slow_rank" and rank == 1)))
    mc.parallelize(model := nn.ModuleList(layers), topology(None, 1), data_parallel=None)
    routing, wait = mc.Routing(torch.full((32, 1), 3), torch.ones(32, 1)), Exchange.wait

    def wait_longer(exchange):
        with exchange._span.timed():
            time.sleep(pause / 4)
        return wait(exchange)

    link = mock.patch.object(Exchange, "wait", wait_longer) if cause == "slow_link" else contextlib.nullcontext()
    with link, torch.no_grad(), mc.record_traffic(model, folder) as recorder:
        for step in range(5):
            time.sleep(4 * pause * (step == rank == 0) + pause * (cause == "slow_data_loader"))
            layers[1](middle(layers[0](own_tokens(32, 16), routing=routing)))
            recorder.step()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["slow_rank", "slow_data_loader", "slow_link", "hot_experts", "outside_layers"])
def test_real_ranks_show_the_cause_behind_another_ranks_warm_up(two_ranks, tmp_path, command, cause):
    two_ranks.run(run_with, tmp_path, cause)
    verdict = report(command, tmp_path)["verdict"]
    assert verdict["changes"][0]["cause"] == cause
    assert verdict["slowest_rank"] == 1 or cause not in ("slow_rank", "hot_experts")
    assert verdict["warm_up_steps"][0]["late_rank"] == 0


def test_the_line_to_paste_keeps_a_plug_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    from aligned_gemms import AlignedGemms
    from all_gather_transport import AllGatherTransport

    layer = small_layer(gemm=AlignedGemms(), transport=AllGatherTransport)
    with mc.record_traffic(layer, tmp_path):
        layer(torch.randn(9, 16))
    names = {"mc": mc, "AlignedGemms": AlignedGemms, "AllGatherTransport": AllGatherTransport}
    exec(Remedies(Summary(Trace(tmp_path)), 0).config(), names)
    assert (type(names["dispatch"].gemm), names["dispatch"].transport) == (AlignedGemms, AllGatherTransport)
