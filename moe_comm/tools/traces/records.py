"""The files of a trace, and their writer. Each rank has four, and `docs/trace-format.md` describes them."""

import dataclasses
import enum
import itertools
import random
import reprlib
import time
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from ..._util.json_files import JsonFormat
from ...comm.activity import Activity

VERSION = 4
HEADER_FORMAT = JsonFormat("trace", VERSION)
EXCHANGES: list[Activity] = [activity for activity in Activity if activity != Activity.EXPERTS]
_EXCHANGES_IN_VERSION_1 = 6
SAMPLES_PER_LAYER, IDS_PER_SAMPLE = 32, 8192
_SAMPLING_STRIDE = 1_000_003  # It is a prime, so that it falls in with no sequence length.
MOST_EXPERTS = np.iinfo(np.int16).max
MOST_SPANS = 32768  # in the timeline of a rank's step
#: The field "stage" holds a `Phase`.
SPAN = np.dtype([("start", "<f4"), ("end", "<f4"), ("layer", "<u2"), ("stage", "u1"), ("is_backward", "u1")])
DATA_FILES = ("steps", "routes", "spans")
#: A module of one of these names, beside a layer's experts, is that layer's router.
ROUTER_NAMES = ("gate", "router")


class Phase(enum.IntEnum):
    """What a rank spends time on, by its number in a trace. The first are the layer's activities, in their order."""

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


@dataclass(frozen=True, kw_only=True)
class RecordedModel:
    """What one rank says about its model, and about what trains in it. A field that is None is unknown or absent.

    Attributes:
        dense_parameters: Those outside the routed experts in this rank's pipeline stages, before any sharding.
        embedding_parameters: The part of the dense parameters that is in embedding tables and the output layer.
        trains_experts: Whether the experts' own weights train, and not only adapters on them.
        trained_dtype: The dtype of the weights that train, such as "float32".
        micro_batch, sequence_length: The shape of the token ids in the first training pass.
        name: The hub name or the folder of a transformers model, if the config there describes it.
        has_weights: Whether weights can be loaded by that name.
        architecture: What `cost step` counts in a transformers model: the fields of an `Architecture`.
    """

    dense_parameters: int | None = None
    trained_dense_parameters: int | None = None
    embedding_parameters: int = 0
    vocabulary: int = 0
    trains_routers: bool | None = None
    trains_experts: bool = True
    lora_rank: int | None = None
    expert_format: str | None = None
    trained_dtype: str | None = None
    data_parallel: str | None = None
    micro_batch: int | None = None
    sequence_length: int | None = None
    name: str | None = None
    has_weights: bool = False
    architecture: dict | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, cast(type, field.type)) or (isinstance(value, int) and value < 0):
                raise TypeError(f"the model's {field.name} cannot be {reprlib.repr(value)}")

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})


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
    model: RecordedModel | None = None
    version: int = VERSION

    @property
    def step_type(self) -> np.dtype:
        """The dtype of a record in this version, which those of earlier versions are upgraded to."""
        return self.stored_type(VERSION)

    def stored_type(self, version: int) -> np.dtype:
        """Returns the dtype of a record in a file of the given version."""
        experts, peers = max(self.layers.values()), len(self.group)
        exchanges = len(EXCHANGES) if version > 1 else _EXCHANGES_IN_VERSION_1
        counters = ("calls", "recomputed", "trained", "returned", "top_k", "hidden", "itemsize", "longest")
        layer: list[tuple] = [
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
        ]
        if version > 1:
            layer += [("lent", "<u4", (experts,)), ("moved", "<i4", (peers,))]
        if version > 2:
            layer.append(("interleaved", "<u4"))  # counts paired passes
        record: list[tuple] = [("checksum", "<u4"), ("step", "<u4"), ("steps", "<u4"), ("seconds", "<f4")]
        record.append(("layers", layer, (len(self.layers),)))
        if version > 2:
            timeline = [("started", "<f8"), ("offset", "<u8"), ("spans", "<u4"), ("checksum", "<u4")]
            record += [("outside", "<f4", (3,)), ("timeline", timeline)]
        return np.dtype(record)

    @property
    def sample_type(self) -> np.dtype:
        counters = [(name, "<u4") for name in ("checksum", "step", "tokens", "top_k", "sampled")]
        return np.dtype([*counters, ("load", "<u4", (max(self.layers.values()),)), ("ids", "<i2", (IDS_PER_SAMPLE,))])


def upgraded(header: Header, stored: np.ndarray) -> np.ndarray:
    """Converts records of the header's version to this one. Time that it did not place goes between the layers."""
    if header.version >= 3:  # Version 4 added only to the header.
        return stored
    records = np.zeros(len(stored), header.step_type)
    old, new = stored["layers"], records["layers"]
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
    """Returns the CRC of an array of one record, without the first field, which holds that CRC."""
    return zlib.crc32(record.view(np.uint8)[4:].data)


def sampled_tokens(tokens: int, top_k: int, call: int) -> tuple[int, int, int]:
    """Returns how many of a call's tokens are sampled, and the start and stride that pick them, modulo `tokens`."""
    return min(tokens, IDS_PER_SAMPLE // top_k), call, _SAMPLING_STRIDE


class TraceWriter:
    """Writes one rank's files. It flushes each write, so that a killed process loses only the step that it was in."""

    def __init__(self, folder: Path, header: Header) -> None:
        if max(header.layers.values()) > MOST_EXPERTS:
            raise ValueError(f"a trace holds up to {MOST_EXPERTS} experts a layer, not {max(header.layers.values())}")
        folder.mkdir(parents=True, exist_ok=True)
        _set_aside(folder, header.rank)
        self._folder = folder
        self._records = 0
        self._header = dataclasses.replace(header, started=time.time())
        with ExitStack() as files:
            self._steps, self._routes, self._spans = (
                files.enter_context(file_of(folder, header.rank, kind).open("wb")) for kind in DATA_FILES
            )
            self._write_header()
            self._files = files.pop_all()
        self._calls = [0] * len(header.layers)
        self._random = random.Random(0)

    def _write_header(self) -> None:
        model = self._header.model
        content = vars(self._header) | {"model": None if model is None else vars(model)}
        HEADER_FORMAT.write(file_of(self._folder, self._header.rank, "json"), content)

    def write_model(self, model: RecordedModel) -> None:
        """Replaces what the header says about the model."""
        self._header = dataclasses.replace(self._header, model=model)
        self._write_header()

    def write_step(self, record: np.ndarray, spans: np.ndarray | None = None) -> None:
        if spans is not None:
            data = spans.tobytes()
            timeline = record["timeline"][0]
            timeline["offset"] = self._spans.tell()
            timeline["spans"] = len(spans)
            timeline["checksum"] = zlib.crc32(data)
            self._spans.write(data)
            self._spans.flush()
        record["checksum"] = checksum(record)
        self._steps.write(record.tobytes())
        self._steps.flush()
        self._records += 1

    def draw_slot(self, layer: int) -> int | None:
        """Returns the slot that keeps a layer's next call, or None. Every call of the run has the same chance."""
        self._calls[layer] += 1
        seen = self._calls[layer]
        slot = seen - 1 if seen <= SAMPLES_PER_LAYER else self._random.randrange(seen)
        return slot if slot < SAMPLES_PER_LAYER else None

    def write_sample(self, layer: int, slot: int, step: int, tokens: int, ids: np.ndarray, load: np.ndarray) -> None:
        sample = np.zeros(1, self._header.sample_type)
        sample["step"] = step
        sample["tokens"] = tokens
        sample["sampled"], sample["top_k"] = ids.shape
        sample["load"][0, : len(load)] = load
        sample["ids"][0, : ids.size] = ids.ravel()
        sample["checksum"] = checksum(sample)
        self._routes.seek((slot * len(self._calls) + layer) * sample.itemsize)
        self._routes.write(sample.tobytes())
        self._routes.flush()

    def close(self) -> None:
        self._files.close()
        self._header = dataclasses.replace(self._header, ended=time.time(), records=self._records)
        self._write_header()

    def abandon(self, reason: str) -> None:
        """Stops early, and notes why. If even that fails, the header has no end, which also marks it as partial."""
        with suppress(OSError):
            self._files.close()
        self._header = dataclasses.replace(self._header, ended=time.time(), records=None, stopped=reason)
        with suppress(OSError):
            self._write_header()


def _set_aside(folder: Path, rank: int) -> None:
    """Moves this rank's earlier recording into a subfolder, since a job that restarts comes back to its path."""
    files = [file_of(folder, rank, suffix) for suffix in ("json", *DATA_FILES)]
    files = [file for file in files if file.exists()]
    if files:
        places = (folder / f"earlier-{number}" for number in itertools.count(1))
        place = next(place for place in places if not (place / files[0].name).exists())
        place.mkdir(exist_ok=True)
        for file in files:
            file.replace(place / file.name)
