"""Reading one rank's sampled calls."""

import io
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .records import SAMPLES_PER_LAYER, Header

_COUNTERS = struct.Struct("<5I")  # These are the first fields of `Header.sample_type`, and the load follows them.
_NO_IDS = np.empty((0, 0), np.int16)


class Sample(NamedTuple):
    """One call, with the routes of some of its tokens, or of none."""

    ids: np.ndarray  # [sampled, k]
    tokens: int  # in the call
    load: np.ndarray  # of the whole call


class Enough(NamedTuple):
    """No more ids are read once they cover so many calls and so many tokens, from the slot `first` on."""

    calls: int = SAMPLES_PER_LAYER
    tokens: int = 0
    first: int = 0


class SampleFile:
    """The part of a rank's `.routes` that lies in `steps`. A missing file has no samples."""

    def __init__(self, path: Path, header: Header, steps: range) -> None:
        self._path = str(path)
        self._length = path.stat().st_size if path.exists() else 0
        self._steps = steps
        self._experts = header.layers
        self._number_of = {name: number for number, name in enumerate(header.layers)}
        kind = header.sample_type
        self._size = kind.itemsize
        self._ids_start = kind.itemsize - kind["ids"].itemsize

    def read(self, layer: str, enough: Enough) -> list[Sample]:
        """Returns a layer's intact samples. Those from a program that records no ids have a load alone."""
        size, experts = self._size, self._experts[layer]
        starts = range(self._number_of[layer] * size, self._length - size + 1, len(self._experts) * size)
        starts = starts[:SAMPLES_PER_LAYER]
        if not starts:
            return []
        found: list[Sample | None] = [None] * len(starts)
        with io.FileIO(self._path) as file:
            if len(starts) > enough.calls:
                found = self._loads(file, starts, experts)
            calls = tokens = 0
            for turn in range(len(starts)):
                slot = (enough.first + turn) % len(starts)
                if calls < enough.calls or tokens < enough.tokens or found[slot] is None:
                    found[slot] = sample = self._whole(file, starts[slot], experts)
                    if sample is not None:
                        calls += 1
                        tokens += len(sample.ids)
        return [sample for sample in found if sample is not None]

    def _whole(self, file: io.FileIO, start: int, experts: int) -> Sample | None:
        file.seek(start)
        data = file.read(self._size).ljust(self._size, b"\0")
        expected, step, tokens, top_k, sampled = _COUNTERS.unpack_from(data)
        if step not in self._steps or (top_k and not sampled) or zlib.crc32(memoryview(data)[4:]) != expected:
            return None
        ids = np.ndarray((sampled, top_k), "<i2", data, self._ids_start)
        return Sample(ids, tokens, np.ndarray(experts, "<u4", data, _COUNTERS.size))

    def _loads(self, file: io.FileIO, starts: range, experts: int) -> list[Sample | None]:
        """Returns the samples without their ids, which are most of the file. None means that one must be read whole.

        The checksum covers the ids too. In its place, the load must add up to the call's choices.
        """
        heads = np.zeros((len(starts), _COUNTERS.size // 4 + experts), "<u4")
        for start, head in zip(starts, heads, strict=True):
            file.seek(start)
            file.readinto(head.data)
        counters, loads = heads[:, :-experts], heads[:, -experts:]
        each = zip(counters.tolist(), loads, loads.sum(1, np.int64).tolist(), strict=True)
        return [
            Sample(_NO_IDS, tokens, load) if step in self._steps and choices == tokens * top_k > 0 else None
            for (_, step, tokens, top_k, _), load, choices in each
        ]
