"""Megatron-Core's router traces, rewritten as ours. They hold routes alone: no sizes, bytes or times."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..stored import open_text
from .records import MOST_EXPERTS, Header, TraceWriter, sampled_tokens


class _Call(NamedTuple):
    rank: int
    step: int
    layer: tuple[str, int, int]  # block, place among the multi-token heads or -1, number
    ids: np.ndarray


def rewrite(files: list[Path], folder: Path, experts: int | None) -> list[str]:
    """Writes a trace of `files` to `folder`, and returns what was cut off in them."""
    cut: list[str] = []
    steps, layers, files_of, highest = set(), defaultdict(set), defaultdict(set), 0
    for file in files:
        for call in _calls(file, cut):
            steps.add(call.step)
            layers[call.rank].add(call.layer)
            files_of[call.rank].add(file)
            highest = max(highest, int(call.ids.max(initial=0)))
    if not steps:
        raise ValueError(f"{files[0]} has no router records")
    if highest >= (experts or MOST_EXPERTS):
        raise ValueError(f"the traces route to expert {highest}, but there are at most {experts or MOST_EXPERTS}")
    numbers = {step: number for number, step in enumerate(sorted(steps))}
    for rank, own in layers.items():
        names = {layer: ".".join(str(part) for part in layer if part != -1) for layer in sorted(own)}
        header = Header(rank, [0] * (max(layers) + 1), [rank], dict.fromkeys(names.values(), experts or highest + 1))
        calls = (call for file in sorted(files_of[rank]) for call in _calls(file, []) if call.rank == rank)
        _write_rank(folder, header, calls, list(names), numbers)
    return cut


def _write_rank(folder: Path, header: Header, calls: Iterator[_Call], layers: list, steps: dict[int, int]) -> None:
    writer, experts = TraceWriter(folder, header), max(header.layers.values())
    # On disk, since the lines may come in any order.
    records = np.memmap(folder / "scratch", header.step_type, "w+", shape=len(steps))
    records["step"], records["steps"] = np.arange(len(steps)), 1
    for call in calls:
        layer, (tokens, top_k) = layers.index(call.layer), call.ids.shape
        figures, load = (
            records["layers"][steps[call.step], layer],
            np.bincount(call.ids[call.ids >= 0], minlength=experts),
        )
        for field, more in {
            "calls": 1,
            "trained": 1,
            "returned": 1,
            "tokens": tokens,
            "trained_tokens": tokens,
            "work": load.sum(),
        }.items():
            figures[field] = figures[field] + more
        figures["load"] = figures["kept"] = figures["load"] + load
        figures["top_k"], figures["longest"] = top_k, max(figures["longest"], tokens)
        if tokens and (slot := writer.draw_slot(layer)) is not None:
            count, start, stride = sampled_tokens(tokens, top_k, call.step)
            chosen = call.ids[(start + stride * np.arange(count)) % tokens]
            writer.write_sample(layer, slot, steps[call.step], tokens, chosen, load)
    for number in range(len(records)):
        writer.write_step(np.array(records[number : number + 1]))
    writer.close()


def _calls(file: Path, cut: list[str]) -> Iterator[_Call]:
    with open_text(file) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip("\ufeff\x1a \t\n"):
                continue
            try:
                record = json.loads(line.lstrip("\ufeff"))
            except json.JSONDecodeError as error:
                if line.endswith("\n") or number == 1:
                    raise ValueError(f"{file}, line {number}, is not JSON: {error.msg}") from None
                cut.append(f"{file.name} is truncated in line {number}")
                return
            try:
                if record.get("stage", "pre_dispatch") == "pre_dispatch":
                    yield _call(record)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise ValueError(f"{file}, line {number}, is not a Megatron-Core router record: {cause}") from None


def _call(record: dict) -> _Call:
    ids, shape = np.array(record["top_indices"]), (int(record["num_tokens"]), int(record["topk"]))
    if ids.size and (ids.shape != shape or ids.dtype.kind not in "iuf" or (ids % 1).any() or ids.min() < -1):
        raise ValueError(f"top_indices must be {shape[0]} rows of {shape[1]} expert ids")
    if int(record["rank"]) not in range(100_000) or shape[1] < 1:
        raise ValueError(f"rank is {record['rank']} and topk is {shape[1]}")
    head = record.get("mtp_idx")
    layer = str(record.get("block", "decoder")), -1 if head is None else int(head), int(record["layer"])
    return _Call(int(record["rank"]), int(record["step"]), layer, ids.astype(np.int64).reshape(shape))
