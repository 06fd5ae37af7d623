"""The files of a trace, and their writer. Each rank has four, and `docs/trace-format.md` describes them."""

import dataclasses
import enum
import itertools
import random
import time
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._util.json_files import JsonFormat
from ...comm.activity import Activity

VERSION = 3
HEADER_FORMAT = JsonFormat("trace", VERSION)
EXCHANGES: list[Activity] = [activity for activity in Activity if activity != Activity.EXPERTS]
_EXCHANGES_IN_VERSION_1 = 6
SAMPLES_PER_LAYER, IDS_PER_SAMPLE = 32, 8192
MOST_EXPERTS = np.iinfo(np.int16).max
MOST_SPANS = 32768  # in the timeline of a rank's step
SPAN = np.dtype([("start", "<f4"), ("end", "<f4"), ("layer", "<u2"), ("stage", "u1"), ("is_backward", "u1")])
DATA_FILES = ("steps", "routes", "spans")


class Phase(enum.IntEnum):
    """What time goes to, by its number in a trace. The first are the layer's activities, in their order."""

    COUNTS = 0
    DISPATCH = 1
    COMBINE = 2
    COMBINE_BACKWARD = 3
    DISPATCH_BACKWARD = 4
    REDUNDANT_GRADIENTS = 5
    LENT_WEIGHTS = 6
    LENT_GRADIENTS = 7
    EXPERTS = 8
    IN_FLIGHT = 9  # Any exchange is under way. This alone overlaps the others.
    OTHER = 10  # in the layer: planning, permuting, and the shared expert
    BEFORE_LAYERS = 11  # up to a forward pass's first MoE layer
    BETWEEN_LAYERS = 12
    AFTER_LAYERS = 13  # up to the end of the step


@dataclass(frozen=True)
class Header:
    """What one rank says about its recording."""

    rank: int
    node_of_rank: list[int]
    group: list[int]  # the ranks that share experts with this one
    layers: dict[str, int]  # each one's number of experts
    expert_bytes: list[int] | None = None  # of one expert's trainable weights, in each layer
    device: str = "unknown"
    links: dict[str, Any] | None = None
    steps_per_record: int = 1
    started: float = 0.0
    ended: float | None = None  # None while it runs, or if it was killed
    records: int | None = None
    expert_parameters: list[int] | None = None  # of one expert, in each layer
    stopped: str | None = None  # why writing failed, if there was room to say
    host: str | None = None
    setups: list[dict[str, Any]] | None = None  # of each layer, or one for all, so that advice fits the model
    version: int = VERSION

    @property
    def step_type(self) -> np.dtype:
        """That of a record, as it is written, and as any version's is read."""
        return self.stored_type(VERSION)

    def stored_type(self, version: int) -> np.dtype:
        experts, peers = max(self.layers.values()), len(self.group)
        exchanges = len(EXCHANGES) if version > 1 else _EXCHANGES_IN_VERSION_1
        counters = ("calls", "recomputed", "trained", "returned", "top_k", "hidden", "itemsize", "longest")
        layer = [
            *((name, "<u4") for name in counters),
            ("tokens", "<u8"),
            ("trained_tokens", "<u8"),
            ("load", "<u4", (experts,)),
            ("kept", "<u4", (experts,)),
            ("work", "<u4", (peers,)),
            ("padding", "<u4"),
            ("rows", "<u4", (exchanges, peers)),
            ("bytes", "<u8", (exchanges, peers)),
            ("seconds", "<f4", (exchanges + (3 if version > 2 else 2),)),
            *([("lent", "<u4", (experts,)), ("moved", "<i4", (peers,))] if version > 1 else []),
            *([("interleaved", "<u4")] if version > 2 else []),
        ]
        whole = [("step", "<u4"), ("steps", "<u4"), ("seconds", "<f4"), ("layers", layer, (len(self.layers),))]
        timeline = [("started", "<f8"), ("offset", "<u8"), ("spans", "<u4"), ("checksum", "<u4")]
        later = [("outside", "<f4", (3,)), ("timeline", timeline)] if version > 2 else []
        return np.dtype([("checksum", "<u4"), *whole, *later])

    @property
    def sample_type(self) -> np.dtype:
        counters = [(name, "<u4") for name in ("checksum", "step", "tokens", "top_k", "sampled")]
        return np.dtype([*counters, ("load", "<u4", (max(self.layers.values()),)), ("ids", "<i2", (IDS_PER_SAMPLE,))])


def upgraded(header: Header, stored: np.ndarray) -> np.ndarray:
    """Records of the header's version as those of this one. Time that it did not place is between the layers."""
    if header.version == VERSION:
        return stored
    records, old = np.zeros(len(stored), header.step_type), stored["layers"]
    new = records["layers"]
    for name in ("step", "steps", "seconds"):
        records[name] = stored[name]
    for name in set(old.dtype.names or ()) - {"rows", "bytes", "seconds"}:
        new[name] = old[name]
    exchanges = old["rows"].shape[2]
    for name in ("rows", "bytes", "seconds"):
        new[name][:, :, :exchanges] = old[name][:, :, :exchanges]
    new["seconds"][:, :, [Phase.EXPERTS, Phase.IN_FLIGHT]] = old["seconds"][:, :, -2:]
    records["outside"][:, 1] = stored["seconds"] - old["seconds"][:, :, :-1].sum((1, 2))
    return records


def file_of(folder: Path, rank: int, suffix: str) -> Path:
    return folder / f"rank-{rank:05}.{suffix}"


def checksum(record: np.ndarray) -> int:
    """Of an array of one record, past its first field."""
    return zlib.crc32(record.view(np.uint8)[4:].data)


def sampled_tokens(tokens: int, top_k: int, call: int) -> tuple[int, int, int]:
    """How many of a call's tokens go into a sample, and the start and stride that spread them, modulo `tokens`."""
    return min(tokens, IDS_PER_SAMPLE // top_k), call, 1_000_003  # A prime, so in step with no sequence length.


class TraceWriter:
    """Flushes each write, so that a killed process loses only the step that it was in."""

    def __init__(self, folder: Path, header: Header) -> None:
        if max(header.layers.values()) > MOST_EXPERTS:
            raise ValueError(f"a trace holds up to {MOST_EXPERTS} experts a layer, not {max(header.layers.values())}")
        folder.mkdir(parents=True, exist_ok=True)
        _set_aside(folder, header.rank)
        self._folder, self._records = folder, 0
        self._header = dataclasses.replace(header, started=time.time())
        with ExitStack() as files:
            self._steps, self._routes, self._spans = (
                files.enter_context(file_of(folder, header.rank, kind).open("wb")) for kind in DATA_FILES
            )
            self._write_header()
            self._files = files.pop_all()
        self._calls = [0] * len(header.layers)
        self._luck = random.Random(0)

    def _write_header(self) -> None:
        HEADER_FORMAT.write(file_of(self._folder, self._header.rank, "json"), vars(self._header))

    def write_step(self, record: np.ndarray, spans: np.ndarray | None = None) -> None:
        if spans is not None:
            timeline, data = record["timeline"][0], spans.tobytes()
            timeline["offset"], timeline["spans"], timeline["checksum"] = (
                self._spans.tell(),
                len(spans),
                zlib.crc32(data),
            )
            self._spans.write(data)
            self._spans.flush()
        record["checksum"] = checksum(record)
        self._steps.write(record.tobytes())
        self._steps.flush()
        self._records += 1

    def draw_slot(self, layer: int) -> int | None:
        """Where a layer's next call is to be kept, if at all. Every call of the run has the same chance."""
        self._calls[layer] += 1
        seen = self._calls[layer]
        slot = seen - 1 if seen <= SAMPLES_PER_LAYER else self._luck.randrange(seen)
        return slot if slot < SAMPLES_PER_LAYER else None

    def write_sample(self, layer: int, slot: int, step: int, tokens: int, ids: np.ndarray, load: np.ndarray) -> None:
        sample = np.zeros(1, self._header.sample_type)
        sample["step"], sample["tokens"], (sample["sampled"], sample["top_k"]) = step, tokens, ids.shape
        sample["load"][0, : len(load)], sample["ids"][0, : ids.size] = load, ids.ravel()
        sample["checksum"] = checksum(sample)
        self._routes.seek((slot * len(self._calls) + layer) * sample.itemsize)
        self._routes.write(sample.tobytes())
        self._routes.flush()

    def close(self) -> None:
        self._files.close()
        self._header = dataclasses.replace(self._header, ended=time.time(), records=self._records)
        self._write_header()

    def abandon(self, reason: str) -> None:
        """If even this cannot be written, the header still has no end, which marks the trace as partial too."""
        with suppress(OSError):
            self._files.close()
        self._header = dataclasses.replace(self._header, ended=time.time(), records=None, stopped=reason)
        with suppress(OSError):
            self._write_header()


def _set_aside(folder: Path, rank: int) -> None:
    """Moves this rank's earlier recording into a subfolder, since a job that restarts comes back to its path."""
    files = [file for suffix in ("json", *DATA_FILES) if (file := file_of(folder, rank, suffix)).exists()]
    if files:
        places = (folder / f"earlier-{number}" for number in itertools.count(1))
        place = next(place for place in places if not (place / files[0].name).exists())
        place.mkdir(exist_ok=True)
        for file in files:
            file.replace(place / file.name)
