"""The files of Megatron-Core, SGLang and vLLM."""

import json

import pytest
from recordings import report


def test_megatron_traces(tmp_path, command):
    for rank in range(2):
        lines = [
            {"step": step, "stage": "pre_dispatch", "block": "decoder", "layer": 1, "rank": rank, **head}
            | {"num_tokens": 3, "topk": 2, "top_indices": [[0, 1], [0, 2], [0, 3]]}
            for step in (7, 5)
            for head in ({}, {"block": "mtp", "mtp_idx": 0})
        ]
        text = "\n\n".join(map(json.dumps, lines))
        (tmp_path / f"router_trace_rank{rank}.jsonl").write_text(text, ("utf-8-sig", "utf-16")[rank], newline="\r\n")
    result = report(command, tmp_path, "--experts", 6)
    assert (result["partial"], result["steps"], result["ranks"]) == (False, 2, 2)
    loads = {layer["name"]: layer["load"] for layer in result["by_layer"]}
    assert loads == dict.fromkeys(("decoder.1", "mtp.0.1"), [12, 4, 4, 4, 0, 0])  # noqa: RUF024

    assert "give --hidden" in command("plan", tmp_path, fails=True)
    plan = json.loads(command("plan", tmp_path, "--hidden", 4096, "--nodes", 2, "--ranks-per-node", 1, "--json"))
    # In each of two layers, 2 + 3 tokens cross four times.
    assert plan["settings"][0]["inter_node_bytes"] == pytest.approx(2 * 5 * 4 * 4096 * 2, rel=0.01)

    file = tmp_path / "router_trace_rank1.jsonl"
    file.write_text(text[:-20])
    assert report(command, tmp_path)["gaps"] == ["router_trace_rank1.jsonl is truncated in line 7"]
    file.write_text(text.replace('"topk"', '"k"'))
    assert "line 1, is not a Megatron-Core router record: it lacks 'topk'" in command("report", tmp_path, fails=True)
