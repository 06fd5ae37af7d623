"""The files of Megatron-Core, SGLang and vLLM."""

import itertools
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import small_layer
from recordings import report

import moe_comm as mc


def test_megatron_traces(tmp_path, command):
    for rank in range(2):
        lines = [
            {"step": step, "stage": "pre_dispatch", "block": "decoder", "layer": 1, "rank": rank, **head}
            | {"num_tokens": 3, "topk": 2, "top_indices": [[0, 1], [0, 2], [0, 3]]}
            for step in (7, 5)
            for head in ({}, {"block": "mtp", "mtp_idx": 0})
        ]
        text = "\n\n".join(map(json.dumps, lines))
        (tmp_path / f"router_trace_rank{rank}.jsonl").write_text(text, ("utf-8-sig", "utf-8")[rank], newline="\r\n")
    result = report(command, tmp_path, "--experts", 6)
    assert (result["partial"], result["steps"], result["ranks"]) == (False, 2, 2)
    loads = {layer["name"]: layer["load"] for layer in result["by_layer"]}
    assert loads == dict.fromkeys(("decoder.1", "mtp.0.1"), [12, 4, 4, 4, 0, 0])  # noqa: RUF024

    assert "hold routes alone" in " ".join(result["caveats"])
    assert "give --hidden" in command("plan", tmp_path, fails=True)
    plan = json.loads(command("plan", tmp_path, "--hidden", 4096, "--nodes", 2, "--ranks-per-node", 1, "--json"))
    # In each of two layers, 2 + 3 tokens cross four times.
    assert plan["settings"][0]["inter_node_bytes"] == pytest.approx(2 * 5 * 4 * 4096 * 2, rel=0.01)

    file = tmp_path / "router_trace_rank1.jsonl"
    file.write_text(text[:-20])
    assert report(command, tmp_path)["gaps"] == ["router_trace_rank1.jsonl is truncated in line 7"]
    file.write_text(text.replace('"topk"', '"k"'))
    assert "line 1, is not a Megatron-Core router record: it lacks 'topk'" in command("report", tmp_path, fails=True)
    file.write_text(text, "utf-16")
    assert f"{file.name}, line 1, is not JSON in UTF-8" in command("report", tmp_path, fails=True)


def megatron(**fields):
    record = {"step": 0, "layer": 1, "rank": 0, "num_tokens": 2, "topk": 2, "top_indices": [[0, 7], [2, 3]]}
    return json.dumps(record | fields) + "\n"


def test_ranks_that_take_long_to_read_are_all_kept(tmp_path, command, monkeypatch):
    (tmp_path / "ranks.jsonl").write_text("".join(megatron(rank=rank) for rank in range(3)))
    monkeypatch.setattr(time, "time", itertools.count(step=100).__next__)
    assert report(command, tmp_path)["gaps"] == []


def test_without_sizes_a_placement_adds_no_experts_and_says_what_it_lacks(tmp_path, command):
    (tmp_path / "rank0.jsonl").write_text(megatron(top_indices=[[0, 1], [0, 2]]))
    job = ["place", tmp_path, "--experts", 8, "--ranks-per-node", 2, "-o", tmp_path / "p.json"]
    assert "give --hidden and --ffn" in command(*job)
    result = json.loads(command(*job, "--json"))
    assert (result["contiguous"]["busiest_rank"], result["placed"]["busiest_rank"]) == (2, 1)
    assert (result["placed"]["total_seconds"], result["placed"]["redundant_share"]) == (None, 0)
    assert "gradients is not priced" in command(*job, "--spare-slots", 1)
    assert "do not say where a layer is" in command(*job, "--format", "sglang", fails=True)


def routes(tokens=1500, seed=0):
    """`[tokens, layers, k]` of 8 experts. The first layer is dense, and in the others the first experts are hot."""
    scores = np.random.default_rng(seed).gumbel(size=(tokens, 3, 8)) - 2 * np.log(np.arange(1, 9))
    return (np.argsort(-scores)[..., :2] * np.array([0, 1, 1])[:, None]).astype(np.int16)


def loads(ids):
    return np.array([np.bincount(layer.ravel(), minlength=8) * layer.any() for layer in ids.swapaxes(0, 1)])


NAMES = ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"]
CLUSTER = ["--nodes", 2, "--ranks-per-node", 2, "--expert-parallel", 4]
SIZES = ["--hidden", 4096, "--ffn", 2048, "--tokens", 8192]


def test_vllms_routes(tmp_path, command):
    ids = routes()
    (tmp_path / "requests").mkdir()
    np.save(tmp_path / "all.npy", np.asfortranarray(ids.astype(">i4")))
    np.save(tmp_path / "requests/a.npy", np.concatenate([np.full((30, 3, 2), -1), ids[:700]]))  # a cached prefix
    np.save(tmp_path / "requests/b.npy", np.concatenate([ids[700:], np.zeros((20, 3, 2))]).astype(np.uint8))
    np.save(tmp_path / "requests/c.npy", ids[:0])
    for path in (tmp_path / "all.npy", tmp_path / "requests"):
        result = report(command, path)
        assert {layer["name"]: layer["load"] for layer in result["by_layer"]} == dict(
            zip(NAMES, loads(ids)[1:].tolist(), strict=True)
        )
        assert (result["steps"], result["partial"]) == (2, False)
    assert "50 of the 1,550 tokens have no routes" in " ".join(result["caveats"])
    assert sum(report(command, path, "--steps", "1:")["by_layer"][0]["load"]) == 2 * (1500 - 1024)
    assert f"{path} has steps 0 to 1" in command("report", path, "--steps", "5:", fails=True)

    plan = json.loads(command("plan", path, "--nodes", 2, "--ranks-per-node", 1, "--ep", 2, *SIZES, "--json"))
    crossing = sum((ids[:, 1:] // 4 == node).any(2).sum() for node in (0, 1)) / len(ids)  # of a token on each rank
    assert plan["settings"][0]["inter_node_bytes"] == pytest.approx(8192 * crossing * 2 * 4096 * 2, rel=0.01)
    assert (plan["training"], "hold routes alone" in plan["caveats"][0]) == (False, True)
    assert list(mc.place_experts(path, ranks_per_node=4).layers) == NAMES


def test_sglangs_loads(tmp_path, command):
    steps = np.array([loads(routes(seed=seed)) for seed in range(3)])
    (tmp_path / "sum.json").write_text(json.dumps({"logical_count": steps.sum(0).tolist()}), "utf-16")
    (tmp_path / "dumps").mkdir()
    for name, part in (("1.5", steps[:2]), ("2.5", steps[2:])):
        buffer = torch.from_numpy(np.pad(part, [(0, 7), (0, 0), (0, 0)])).int()
        dump = {"rank": 0, "logical_count": buffer, "average_utilization_rate_over_window": None}
        torch.save(dump, tmp_path / f"dumps/expert_distribution_recorder_{name}.pt")
    for path, count in ((tmp_path / "sum.json", 1), (tmp_path / "dumps", 3)):
        result = report(command, path, "--html", tmp_path / "page.html")
        assert [layer["load"] for layer in result["by_layer"]] == steps.sum(0)[1:].tolist()
        assert ([layer["name"] for layer in result["by_layer"]], result["steps"]) == (NAMES, count)
        assert "which experts a token chooses together" in result["caveats"][0]

    assert "give --hidden, --top-k and --tokens" in command("plan", path, fails=True)
    assert "which top-4 cannot give" in command("plan", path, *SIZES, "--top-k", 4, fails=True)
    np.save(tmp_path / "routes.npy", routes())
    from_loads, from_routes = (
        json.loads(command("plan", given, *CLUSTER, *SIZES, "--top-k", 2, "--json"))
        for given in (path, tmp_path / "routes.npy")
    )
    for figure in ("inter_node_bytes", "intra_node_bytes", "compute_seconds", "busiest_rank"):
        assert from_loads["settings"][0][figure] == pytest.approx(from_routes["settings"][0][figure], rel=0.03)
    assert "chooses its experts independently" in from_loads["caveats"][-1]
    assert not any("capacity" in setting["name"] for setting in from_loads["settings"])
    within = mc.place_experts(path, nodes=2, ranks_per_node=2, within_nodes=True).layers[NAMES[0]]
    assert sorted(within[0] + within[1]) == [0, 1, 2, 3] != list(within[0] + within[1])


@pytest.mark.parametrize(("options", "redundant"), [([], 0), (["--spare-slots", 2], 8), ([*SIZES, "--top-k", 2], 4)])
def test_a_placement_for_sglang_has_every_layer_and_no_other_key(tmp_path, command, options, redundant):
    counts = np.concatenate([loads(routes()), np.zeros((1, 8), int)])
    (tmp_path / "dump.json").write_text(json.dumps({"logical_count": counts.tolist()}))
    output = tmp_path / "out/placement.json"
    text = command("place", tmp_path / "dump.json", *CLUSTER, "--format", "sglang", "-o", output, *options)
    assert f"--init-expert-location {output} --ep-size 4 --ep-num-redundant-experts {redundant}" in text
    ((key, slots),) = json.loads(output.read_text()).items()
    assert (key, np.shape(slots)) == ("physical_to_logical_map", (4, 8 + redundant))
    assert all(set(row) == set(range(8)) for row in slots)
    for row, load in zip(slots[1:3], counts[1:3], strict=True):
        by_rank = (load / np.bincount(row))[row].reshape(4, -1).sum(1)
        assert by_rank.max() < 0.7 * load.reshape(4, -1).sum(1).max()


def test_our_own_trace_gives_sglang_its_layers_by_their_numbers(tmp_path, command):
    model = torch.nn.Sequential(torch.nn.Identity(), small_layer())
    with mc.record_traffic(model, tmp_path), torch.no_grad():
        model[1](torch.ones(64, 16), routing=mc.Routing(torch.tensor([[0, 1]] * 64), torch.ones(64, 2)))
    job = ["place", tmp_path, "--ranks-per-node", 4, *SIZES, "--format", "sglang", "--spare-slots", 0, "-o"]
    assert "give --model-layers" in command(*job, tmp_path / "p.json", fails=True)
    assert "more than 1 layers" in command(*job, tmp_path / "p.json", "--model-layers", 1, fails=True)
    assert "ends in .json" in command(*job, tmp_path / "p.txt", "--model-layers", 3, fails=True)
    command(*job, tmp_path / "p.json", "--model-layers", 3)
    first, placed, last = json.loads((tmp_path / "p.json").read_text())["physical_to_logical_map"]
    assert first == last == list(range(8))
    assert placed.index(0) // 2 != placed.index(1) // 2


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code(tmp_path, command):
    torch.save({"logical_count": RunsCode(tmp_path / "ran")}, tmp_path / "dump.pt")
    np.save(tmp_path / "routes.npy", np.array([RunsCode(tmp_path / "ran")]))
    assert "could run code" in command("report", tmp_path / "dump.pt", fails=True)
    assert "not an array of numbers" in command("report", tmp_path / "routes.npy", fails=True)
    assert not (tmp_path / "ran").exists()


def dump(counts):
    return json.dumps({"logical_count": counts})


BAD_FILES = [
    *(("a.json", dump([[1, value]]), "whole and not negative") for value in (np.nan, np.inf, -1, 0.5)),
    ("a.json", dump([[1e300, 1]]), "scale all counts down"),
    ("a.json", dump([[2**31, 2**31]]), "scale all counts down"),
    *(("a.json", dump(value), "must be numbers in the shape") for value in ([[10**30]], [[1], [1, 2]], [1], [[]], "x")),
    ("a.json", dump([[0, 0]]), "only zeros"),
    ("a.json", dump([[1]] * 1025), "1,025 layers, but up to 1,024"),
    ("a.json", '{"physical_to_logical_map": [[0]]}', 'has no "logical_count"'),
    *(("a.json", text, "is not valid JSON") for text in (dump([[1]])[:-2], "[" * 10**4, "")),
    *(("a.pt", text, "is damaged") for text in ("", "PK\x03\x04", "text")),
    ("a.pt", {"records": []}, "--expert-distribution-recorder-mode stat"),
    ("a.pt", {"logical_count": torch.ones(1).expand(10**5, 10**3, 10**3)}, "but up to 268,435,456"),
    *(("a.npy", text, "is truncated, or") for text in ("", "text")),
    *(("a.npy", array, "in the shape [tokens, layers, k]") for array in (np.ones((4, 2), int), np.ones((4, 2, 1)))),
    *(("a.npy", np.array([[[0, value]]]), "not those of experts") for value in (-2, 2**40)),
    ("a.npy", np.array([[[0, 40000]]]), "at most 32767"),
    ("a.npy", np.array([[[3, 3]]]), "chooses one expert twice"),
    ("a.npy", np.zeros((4, 2, 2), int), "has no routes"),
    ("a.npy", np.arange(300)[None, None], "may be up to 256"),
    *(("a.jsonl", megatron(top_indices=[[0, 1], [2, v]]), "2 rows of 2 expert ids") for v in (np.nan, np.inf, 1e300)),
    *(
        ("a.jsonl", megatron(**{key: v}), f"{key} must be a whole")
        for key in ("step", "rank")
        for v in (np.inf, 0.5, -2)
    ),
    ("a.jsonl", megatron(rank=16383), "up to 8,192"),
    ("a.jsonl", megatron(num_tokens=0, topk=10**9, top_indices=[]), "may be up to 256"),
    ("a.jsonl", "[" * 10**4 + "\n", "is not JSON"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_named_with_its_fault(tmp_path, command, name, content, message):
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    else:
        torch.save(content, tmp_path / name) if isinstance(content, dict) else np.save(tmp_path / name, content)
    error = command("report", tmp_path / name, fails=True)
    assert message in error
    assert name in error


def test_too_many_experts_to_place_are_refused_and_a_dump_is_not_overwritten(tmp_path, command):
    (file := tmp_path / "rank0.jsonl").write_text(megatron())
    assert "up to 1,024" in command("place", file, "--experts", 32000, "-o", tmp_path / "p.json", fails=True)
    assert "up to 32,767" in command("report", file, "--experts", 10**20, fails=True)
    assert "not the trace" in command("place", file, "-o", file, fails=True)


def test_a_report_on_json_or_npy_needs_no_torch(tmp_path):
    np.save(tmp_path / "routes.npy", routes(10))
    (tmp_path / "dump.json").write_text(dump([[1, 2]]))
    code = """if True:
        import sys
        from moe_comm.cli import main
        sys.exit(any(main(["report", file]) for file in sys.argv[1:]) or "torch" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", code, *tmp_path.iterdir()], check=True)
