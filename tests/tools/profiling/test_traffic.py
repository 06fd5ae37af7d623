"""Recording and reporting, against the bytes that really went into exchanges."""

import copy
import csv
import dataclasses
import gc
import os
import shutil
import signal
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import FP8, own_tokens, sharded_layer, small_layer
from ranks import Ranks, topology
from recordings import HOSTILE, record, report
from torch import nn

import moe_comm as mc
from moe_comm.tools.traces import summary
from moe_comm.tools.traces.records import HEADER_FORMAT, Header, TraceWriter

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hierarchical": False, "chunks": 3},
        {"recompute": True, "wire_dtype": FP8},
        {"padded": True, "max_tokens": 400, "capacity_factor": 0.5},
        {"expert_parallel": 2, "ranks_per_node": 1, "max_rows": 500},
    ],
)
def test_a_report_has_every_byte_and_counts_each_token_once(four_ranks, tmp_path, command, options):
    sent, loads = map(np.array, zip(*four_ranks.run(record, tmp_path, **options), strict=True))
    result, nodes = report(command, tmp_path), np.arange(4) // options.get("ranks_per_node", 2)
    assert (result["partial"], result["steps"], result["byte_matrix"]) == (False, 3, sent.tolist())
    assert result["inter_node_bytes"] == sent[nodes[:, None] != nodes].sum()
    assert result["intra_node_bytes"] == sent[nodes[:, None] == nodes].sum()
    assert result["by_layer"][0]["load"] == loads.sum(0).tolist()
    assert sum(rank["expert_rows"] for rank in result["by_rank"]) == sum(result["by_layer"][0]["kept"])
    if "padded" in options:
        assert result["dropped_share"] == pytest.approx(0.5, abs=0.02)
        assert 0.3 < result["padding_bytes"] / sent.sum() < 0.7
    else:
        assert (result["dropped_share"], result["padding_bytes"]) == (0, 0)
    if not options:  # Half of all choices are on the other node, and each would cross four times.
        assert result["plain_inter_node_bytes"] == pytest.approx(4 * loads.sum() / 2 * 128 * 4, rel=0.05)


def with_a_straggler(folder, expert_parallel=None):
    layer = mc.parallelize(small_layer(), topology(expert_parallel, 2), data_parallel=None)
    routing = mc.Routing(torch.tensor([[0, 1 + token % 6] for token in range(120)]), torch.ones(120, 2))
    with mc.record_traffic(layer, folder) as recorder:
        for _ in range(4):
            time.sleep(0.25 * (dist.get_rank() == 2))
            layer(own_tokens(120, 16), routing=routing)
            recorder.step()


def test_findings_name_the_expert_and_the_rank_and_do_not_blame_the_link(four_ranks, tmp_path, command):
    four_ranks.run(with_a_straggler, tmp_path)
    text, ranks = command("report", tmp_path), report(command, tmp_path)["by_rank"]
    assert "It is expert 0 of MoE, with 4.00x the mean" in text
    assert "1 expert is dead, with under 1% of the mean load. It is in MoE: expert 7." in text
    assert "The slowest rank is 2, on node 1" in text
    assert "The busiest link is rank 2 to rank 0" in text
    assert ranks[0]["waiting_seconds"] > ranks[0]["transfer_seconds"]


def test_the_slowest_rank_is_found_among_several_groups(four_ranks, tmp_path, command):
    four_ranks.run(with_a_straggler, tmp_path, 2)
    assert "The slowest rank is 2, on node 1" in command("report", tmp_path)


def killed_in_mid_run(folder):
    with mc.record_traffic(layer := sharded_layer(), folder) as recorder:
        for _ in range(5):
            layer(own_tokens(9, 16))
            recorder.step()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_runs_trace_opens(tmp_path, command):
    ranks = Ranks(2)
    ranks.run(killed_in_mid_run, tmp_path, may_die=(0, 1))
    ranks.stop()
    result = report(command, tmp_path)
    assert (result["partial"], result["steps"]) == (True, 5)
    assert result["gaps"] == ["ranks 0, 1: the recording is still running, was killed, or ran out of room"]
    assert "PARTIAL TRACE" in command("plan", tmp_path)


def named_layers(**settings):
    model = nn.Sequential()
    model.add_module(HOSTILE, small_layer(**settings))
    model.add_module("10", small_layer(4))
    return model


def test_recording_in_one_process(tmp_path, command):
    model = named_layers()
    with mc.record_traffic(model, tmp_path, steps_per_record=2) as recorder:
        assert recorder.metrics() == {}
        with pytest.raises(ValueError, match="being recorded already"), mc.record_traffic(model, tmp_path):
            pass
        copy.deepcopy(model)(torch.randn(7, 16))
        for _ in range(5):
            with torch.inference_mode():
                model(torch.randn(7, 16))
                recorder.step()
    model(torch.randn(7, 16))
    result = report(command, tmp_path)
    assert (result["steps"], [sum(layer["load"]) for layer in result["by_layer"]]) == (5, [70, 70])
    assert report(command, tmp_path, "--steps", "2:4")["steps"] == 2

    with mc.record_traffic(model, tmp_path):  # Never stepped, and over an earlier one.
        model(torch.randn(3, 16)).sum().backward()
    assert sum(report(command, tmp_path)["by_layer"][0]["load"]) == 6
    assert report(command, tmp_path / "earlier-1") == result


def test_recording_does_not_grow(tmp_path):
    layer, x, sizes = small_layer(), torch.randn(4, 16), []
    with mc.record_traffic(layer, tmp_path) as recorder, torch.no_grad():
        tracemalloc.start()
        for step in range(1, 601):
            layer(x), recorder.step()
            if step % 300 == 0:
                gc.collect()
                sizes.append((tracemalloc.get_traced_memory()[0], (tmp_path / "rank-00000.routes").stat().st_size))
        tracemalloc.stop()
    assert sizes[1][0] - sizes[0][0] < 50_000  # Python's own caches are still filling. Records would take more.
    assert sizes[1][1] == sizes[0][1]


def stages_in_a_profile():
    layer = sharded_layer(2)
    with torch.profiler.profile() as profile:
        layer(own_tokens(9, 16)).sum().backward()
    return {event.name for event in profile.events() if event.name.startswith("MoE")}


def test_stages_have_names_in_torchs_profiler(four_ranks):
    passes = ("dispatch", "combine", "the backward of dispatch", "the backward of combine")
    hops = {f"MoE: {name} {hop}" for name in passes for hop in ("across nodes", "inside the node")}
    assert four_ranks.run(stages_in_a_profile)[0] == {"MoE: exchanging counts", "MoE: experts", *hops}


def test_format_1_opens_and_damage_is_named(tmp_path, command):
    whole = report(command, SAMPLES / "trace-1")
    assert (whole["partial"], whole["steps"], whole["ranks"], sum(whole["by_layer"][0]["load"])) == (False, 2, 2, 160)
    assert whole["inter_node_bytes"] == sum(map(sum, whole["byte_matrix"])) > 0
    assert "flat" in command("plan", SAMPLES / "trace-1")

    def damaged(name, change):
        folder = shutil.copytree(SAMPLES / "trace-1", tmp_path / str(len(list(tmp_path.iterdir()))))
        for file in folder.glob(name):
            file.unlink() if change is None else file.write_bytes(change(file.read_bytes()))
        return folder

    for folder, gap in [
        (damaged("*1.steps", lambda data: data[:-5]), "rank 1: the file of steps is truncated"),
        (damaged("*0.steps", lambda data: data[:40] + b"x" + data[41:]), "rank 0: damaged steps were left out"),
        (damaged("*1.*", None), "rank 1: missing"),
        (damaged("*0.json", lambda data: data[:50]), "rank 0: missing"),
    ]:
        assert f"PARTIAL TRACE: {gap}" in command("report", folder, "--html", folder / "page.html")
        assert gap in (folder / "page.html").read_text()
        assert 0 < report(command, folder)["inter_node_bytes"] < whole["inter_node_bytes"]
    for folder, message in [
        (tmp_path / "nowhere", "no such folder"),
        (damaged("*", None), "is not a trace"),
        (damaged("*.steps", lambda data: b""), "no finished step"),
        (damaged("*.steps", lambda data: b"x" * len(data)), "no step of the trace"),
        (damaged("*.json", lambda data: b'{"a": 1}'), "is not a trace file"),
        (damaged("*.json", lambda data: data.replace(b'"group"', b'"team"')), "is damaged"),
        (damaged("*.json", lambda data: data.replace(b'"version": 1', b'"version": 99')), "upgrade it"),
    ]:
        assert message in command("report", folder, fails=True)
    assert "no routes" in command("plan", damaged("*.routes", lambda data: data[:100]), fails=True)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_versions_sample_opens_whole(command, tmp_path, version):
    result = report(command, SAMPLES / f"trace-{version}", "--html", tmp_path / "page.html")
    assert (result["partial"], result["ranks"]) == (False, 2)
    parts = {part["name"]: part["seconds"] for part in result["verdict"]["parts"]}
    assert min(parts["experts"], parts["transfer"], parts["outside" if version < 3 else "before"]) > 0
    assert ('id="timeline"' in (tmp_path / "page.html").read_text()) == (version >= 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"node_of_rank": [0] * 8193}, "8,192 ranks, but this one has 8,193"),
        ({"layers": {"moe": 10**12}}, "32,767 experts in a layer"),
        ({"layers": dict.fromkeys(map(str, range(99)), 30_000)}, "layers times experts"),
    ],
)
def test_a_trace_past_the_limits_is_refused(tmp_path, command, change, message):
    header = vars(Header(0, [0], [0], {"moe": 8})) | change
    HEADER_FORMAT.write(tmp_path / "rank-00000.json", header)
    assert message in command("report", tmp_path, fails=True)


def write_long_trace(folder, steps, layers, experts, ranks, per_node):
    luck, names = np.random.default_rng(0), [f"model.layers.{n}.mlp.experts" for n in range(layers - 1)] + [HOSTILE]
    first = Header(0, [rank // per_node for rank in range(ranks)], list(range(ranks)), dict.fromkeys(names, experts))
    popularity = luck.lognormal(3, 0.6, (layers, experts))
    for rank in range(ranks):
        writer, record = TraceWriter(folder, dataclasses.replace(first, rank=rank)), np.zeros(1, first.step_type)
        figures = record["layers"][0]
        figures["load"] = figures["kept"] = luck.poisson(popularity)
        figures["work"], figures["calls"] = figures["load"].reshape(layers, ranks, -1).sum(2), 1
        figures["bytes"][:, 1] = 1000 * figures["work"] * (np.arange(ranks) != rank)
        figures["seconds"] = luck.uniform(0, 1e-3, figures["seconds"].shape)
        for step in range(steps):
            record["step"], record["steps"], record["seconds"] = step, 1, 0.5
            writer.write_step(record)
        writer.close()


def test_a_long_trace_is_read_in_bounded_memory(tmp_path, command):
    write_long_trace(tmp_path, steps=10_000, layers=60, experts=8, ranks=1, per_node=1)
    tracemalloc.start()
    with mock.patch.object(summary, "_BLOCK_BYTES", 1 << 20):
        assert report(command, tmp_path)["steps"] == 10_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "rank-00000.steps").stat().st_size / 10


def record_named(folder):
    with mc.record_traffic(model := mc.parallelize(named_layers(), topology(), data_parallel=None), folder):
        model(own_tokens(20, 16)), model(own_tokens(20, 16))


def test_exports(two_ranks, tmp_path, command):
    two_ranks.run(record_named, tmp_path)
    result = report(command, tmp_path, "--csv", tmp_path / "new/bytes.csv", "--alltoallv", tmp_path / "matrix.txt")
    header, *rows = csv.reader((tmp_path / "new/bytes.csv").read_text("utf-8-sig").splitlines())
    assert header == ["layer", "from_rank", "to_0", "to_1"]
    assert [row[0] for row in rows] == [f"'{HOSTILE}"] * 2 + ["'10"] * 2
    assert np.array([row[2:] for row in rows], int).reshape(2, 2, 2).sum(0).tolist() == result["byte_matrix"]
    matrix = np.loadtxt(tmp_path / "matrix.txt", dtype=int)
    assert matrix.shape == (2, 2)
    assert 4 * matrix.sum() == pytest.approx(result["by_pass"]["dispatch"]["intra_node_bytes"], abs=4)
