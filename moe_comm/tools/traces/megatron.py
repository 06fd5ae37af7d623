"""Megatron-Core's router traces: a line of JSON for each call of a layer."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .foreign import Call, Recording

_CAVEATS = [
    "Megatron-Core's router traces hold routes alone. They do not tell the bytes sent, the time taken, the tokens "
    "dropped, or which rank held which expert. Every record is counted as a training pass."
]


def read(files: list[Path]) -> Recording:
    cut: set[str] = set()
    return Recording([functools.partial(_calls, file, cut) for file in files], _CAVEATS, is_training=True, cut=cut)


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
