"""Layers that Megatron-Core gives one number are kept apart."""

import json

import numpy as np
import pytest
from recordings import report

EXPERTS, TOKENS = 16, 128


def write_job(folder, stages, replicas, chunks=1, recompute=False, skew=1.0, dense=0, steps=2, forced=False):
    """Writes the interleaved schedule with two layers in a chunk. Returns each real layer's load, by our name."""
    generator = np.random.default_rng(0)
    favourites = generator.normal(0, skew, (stages, chunks, 2, EXPERTS))
    loads = {}
    for rank in range(stages * replicas):
        stage, lines = rank // replicas, []
        for step in range(steps):
            waiting = []
            for turn in range(2 * stages * chunks):
                chunk, records = turn // stages % chunks, []
                for layer in range(dense if stage == chunk == 0 else 0, 2):
                    noise = generator.gumbel(size=(TOKENS, EXPERTS)) + generator.normal(0, 0.2, EXPERTS)
                    ids = np.argsort(-favourites[stage, chunk, layer] - np.zeros_like(noise) - noise * (not forced))
                    name = f"stage{stage}." * (stages > 1) + f"chunk{chunk}." * (chunks > 1) + f"decoder.{layer}"
                    fields = {"step": step, "layer": layer, "rank": rank, "num_tokens": TOKENS, "topk": 2}
                    records.append((name, fields | {"top_indices": ids[:, :2].tolist()}))
                lines += records
                if recompute:  # Backward passes lag behind, and take the layers from the last to the first.
                    waiting.append(records[::-1])
                    lines += waiting.pop(0) if len(waiting) > stages - stage else []
            lines += [record for records in waiting for record in records]
        for name, record in lines:
            loads[name] = loads.get(name, 0) + np.bincount(np.ravel(record["top_indices"]), minlength=EXPERTS)
        (folder / f"router_trace_rank{rank}.jsonl").write_text("".join(json.dumps(line) + "\n" for _, line in lines))
    return {name: load.tolist() for name, load in loads.items()}


def loads_in(result):
    return {layer["name"]: layer["load"] for layer in result["by_layer"]}


@pytest.mark.parametrize(
    "job",
    [
        {"stages": 4, "replicas": 1},
        {"stages": 2, "replicas": 3, "steps": 6},
        {"stages": 2, "replicas": 2, "chunks": 2},
        {"stages": 2, "replicas": 1, "chunks": 4, "forced": True},
        {"stages": 3, "replicas": 1, "chunks": 3, "recompute": True, "dense": 1},
        {"stages": 2, "replicas": 2, "skew": 0, "dense": 1},
    ],
    ids=str,
)
def test_the_routes_show_the_stages_and_chunks(tmp_path, command, job):
    expected = write_job(tmp_path, **job)
    result = report(command, tmp_path, "--experts", EXPERTS)
    assert loads_in(result) == expected
    assert f"The routes show {job['stages']} stages" in result["caveats"][1]


@pytest.mark.parametrize("skew", [0, 1])
def test_replicas_are_added_up_and_the_report_says_so(tmp_path, command, skew):
    expected = write_job(tmp_path, stages=1, replicas=6, skew=skew)
    result = report(command, tmp_path)
    assert loads_in(result) == expected
    assert "If the job had a pipeline, give its size as --recorded-stages" in result["caveats"][1]


def test_the_user_can_say_what_even_routes_do_not_show(tmp_path, command):
    expected = write_job(tmp_path, stages=2, replicas=2, skew=0)
    assert loads_in(report(command, tmp_path, "--recorded-stages", 2)) == expected
    assert "do not make 3 pipeline stages" in command("report", tmp_path, "--recorded-stages", 3, fails=True)
    command("place", tmp_path, "--recorded-stages", 2, "-o", tmp_path / "p.json")
    assert set(json.loads((tmp_path / "p.json").read_text())["layers"]) == set(expected)


def test_layers_that_are_numbered_through_the_model_keep_their_names(tmp_path, command):
    for rank in range(4):
        record = {"step": 0, "layer": rank // 2, "rank": rank, "num_tokens": 1, "topk": 1, "top_indices": [[1]]}
        (tmp_path / f"router_trace_rank{rank}.jsonl").write_text(json.dumps(record) + "\n")
    assert loads_in(report(command, tmp_path)) == {"decoder.0": [0, 2], "decoder.1": [0, 2]}
