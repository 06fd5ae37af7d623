"""A folder of recordings stays readable whatever is written into it, and no output replaces an input."""

import json
import os

import numpy as np
import pytest
import torch
from recordings import report
from simulated import Job

import moe_comm as mc

LOADS = [[900, 800, 100, 100, 50, 50, 0, 0]]
IDS = [[0, 1], [0, 7], [0, 2]]
RECORD = {"step": 0, "layer": 0, "rank": 0, "num_tokens": 3, "topk": 2, "top_indices": IDS}
WRITERS = {
    "loads.json": lambda file: file.write_text(json.dumps({"logical_count": LOADS})),
    "loads.pt": lambda file: torch.save({"rank": 0, "logical_count": torch.tensor(LOADS)}, file),
    "routes.npy": lambda file: np.save(file, np.array(IDS)[:, None]),
    "routes.jsonl": lambda file: file.write_text(json.dumps(RECORD) + "\n"),
    "rank-00000.json": lambda file: Job(steps=2).write(file.parent),
}


@pytest.mark.parametrize("name", WRITERS)
def test_outputs_and_strays_change_nothing(tmp_path, command, name):
    WRITERS[name](tmp_path / name)
    before = report(command, tmp_path)
    for _ in range(2):
        command("place", tmp_path, "--ranks-per-node", 2, "-o", tmp_path / "a placement.json")
    (tmp_path / "a report.json").write_text(json.dumps(before))
    (tmp_path / "for sglang.json").write_text('{"physical_to_logical_map": [[0]]}')
    (tmp_path / f"._{name}").write_bytes(b"\0\5\26\7")
    assert report(command, tmp_path) == before

    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    (tmp_path / "empty.json").touch()
    (tmp_path / "prompts.jsonl").write_text('{"text": "a"}\n')
    (tmp_path / "my.steps").write_text("1. Record.")
    np.save(tmp_path / "logits.npy", np.ones((3, 8)))
    torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
    after = report(command, tmp_path)
    assert after["by_layer"] == before["by_layer"]
    if not name.startswith("rank"):
        assert f"{name}: config.json, empty.json, logits.npy, model.pt, prompts.jsonl." in " ".join(after["caveats"])


@pytest.mark.parametrize("name", ["loads.json", "loads.pt", "routes.npy"])
def test_a_damaged_recording_is_not_taken_for_a_stray(tmp_path, command, name):
    WRITERS[name](tmp_path / name)
    (tmp_path / f"second {name}").write_bytes((tmp_path / name).read_bytes()[:-10])
    assert f"second {name}" in command("report", tmp_path, fails=True)


@pytest.mark.parametrize("name", WRITERS)
def test_no_output_replaces_a_recording(tmp_path, command, name):
    (folder := tmp_path / "in").mkdir()
    WRITERS[name](file := folder / name)
    content = file.read_bytes()
    (link := tmp_path / "link").symlink_to(file)
    for output in (file, link):
        assert "not the trace" in command("place", folder, "-o", output, fails=True)
        for option in ("--html", "--csv", "--perfetto", "--alltoallv"):
            assert f"{option} must name a file" in command("report", folder, option, output, fails=True)
    assert "not the trace" in command("place", folder, "-o", folder / "rank-00099.json", fails=True)
    assert file.read_bytes() == content


def test_no_output_replaces_another_input_or_output(tmp_path, command):
    WRITERS["loads.json"](dump := tmp_path / "loads.json")
    mc.LinkProfile.preset().save(links := tmp_path / "links.json")
    os.link(links, same := tmp_path / "same.json")
    for output in (links, same):
        assert "is read by this command" in command("place", dump, "--links", links, "-o", output, fails=True)
    assert "is written by --html" in command("report", dump, "--html", same, "--csv", same, fails=True)
    assert mc.LinkProfile.load(links) == mc.LinkProfile.preset()
