"""Megatron-Core's router traces: a line of JSON for each call of a layer."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...pricing import limits
from .foreign import Call, Recording, has_text
from .labels import counted
from .megatron_stages import SURVEYED_STEPS, Pipeline, Survey

_FILE_OF_RANK = re.compile(r"router_trace_rank(\d{1,9})")
_ROUTES_ALONE = (
    "Megatron-Core's router traces hold routes alone. They do not tell the bytes sent, the time taken, the tokens "
    "dropped, or which rank held which expert. Every record is counted as a training pass."
)
_NUMBERING = (
    "Megatron-Core numbers the layers within each pipeline stage and virtual chunk, and does not say which it was."
)


def has_written(file: Path) -> bool:
    return bool(_FILE_OF_RANK.fullmatch(file.stem)) or has_text(file, '"top_indices"')


def is_sidecar(file: Path) -> bool:
    """Returns whether a file is one that Megatron-Core writes beside its traces."""
    return file.name.startswith("router_state_rank")


def read(files: list[Path], stages: int | None) -> Recording:
    limits.require_count("--recorded-stages", stages, limits.MOST_RECORDED_RANKS)
    surveys = {rank: survey for file in files for rank, survey in _surveys(file).items()}
    # A stage that has only dense layers leaves empty files.
    named = [int(match[1]) for file in files if (match := _FILE_OF_RANK.fullmatch(file.stem))]
    pipeline = Pipeline.shown_by(surveys, max([0, *surveys, *named]) + 1, stages)
    cut: set[str] = set()

    def calls(file: Path) -> Iterator[Call]:
        return pipeline.renamed(_calls(file, cut))

    caveats = [_ROUTES_ALONE, *_about(pipeline, is_given=stages is not None)]
    return Recording([functools.partial(calls, file) for file in files], caveats, is_training=True, cut=cut)


def _surveys(file: Path) -> dict[int, Survey]:
    """Returns the first steps of each rank in a file, without a step that is cut off."""
    calls: dict[int, list[Call]] = defaultdict(list)
    steps: dict[int, set[int]] = defaultdict(set)
    cut: set[str] = set()
    for call in _calls(file, cut):
        steps[call.rank].add(call.step)
        if len(steps[call.rank]) <= SURVEYED_STEPS:
            calls[call.rank].append(call)
        elif _FILE_OF_RANK.fullmatch(file.stem):  # Such a file has no other rank.
            break
    if cut:
        calls = {rank: [call for call in found if call.step != found[-1].step] for rank, found in calls.items()}
    return {rank: Survey(found) for rank, found in calls.items() if found}


def _about(pipeline: Pipeline, is_given: bool) -> Iterator[str]:
    """Yields what a user must know of how the layers were told apart."""
    if pipeline.stages == 1:
        if not is_given and pipeline.ranks_per_stage > 1:
            yield (
                f"{_NUMBERING} Layers with the same number are added up over all ranks. If the job had a pipeline, "
                "give its size as --recorded-stages."
            )
        return
    stages = f"{pipeline.stages} stages of {counted(pipeline.ranks_per_stage, 'rank')}"
    if is_given:
        text = f"{_NUMBERING} The layers of the {stages} are kept apart."
    else:
        text = f"{_NUMBERING} The routes show {stages}, whose layers are kept apart."
        text += " If that is wrong, give --recorded-stages."
    if pipeline.chunks:
        yield f"{text} The routes also keep up to {max(pipeline.chunks.values())} virtual chunks of a stage apart."
    else:
        yield f"{text} The routes show no virtual chunks. If there were any, their layers are added up."


def _calls(file: Path, cut: set[str]) -> Iterator[Call]:
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n") or number == 1:
                    cause = getattr(error, "msg", error)  # The whole message would count lines from this one.
                    raise ValueError(f"{file}, line {number}, is not JSON in UTF-8: {cause}") from None
                cut.add(f"{file.name} is truncated in line {number}")
                return
            try:
                if record.get("stage", "pre_dispatch") == "pre_dispatch":
                    yield _call(record)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                raise ValueError(f"{file}, line {number}, is not a Megatron-Core router record: {cause}") from None


def _call(record: dict[str, Any]) -> Call:
    def whole(key: str, lowest: int = 0) -> int:
        value = float(record[key])
        if not (lowest <= value < 2**53 and value.is_integer()):
            raise ValueError(f"{key} must be a whole number from {lowest} to 2**53, not {record[key]!r}")
        return int(value)

    ids = np.array(record["top_indices"])
    tokens, top_k = whole("num_tokens"), whole("topk", 1)
    are_numbers = ids.shape == (tokens, top_k) and ids.dtype.kind in "iuf"
    are_ids = are_numbers and ((ids >= -1) & (ids < 2**31) & (ids == ids.round())).all()
    if (ids.size or tokens) and not are_ids:
        raise ValueError(f"top_indices must be {tokens} rows of {top_k} expert ids")
    head = -1 if record.get("mtp_idx") is None else whole("mtp_idx")
    layer = str(record.get("block", "decoder")), head, whole("layer", -1)
    return Call(
        rank=whole("rank"), step=whole("step", -1), layers=[layer], ids=ids.astype(np.int64).reshape(1, tokens, top_k)
    )
