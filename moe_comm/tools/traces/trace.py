"""Reading a trace a part at a time, and noting whatever is missing from it."""

import dataclasses
import math
import re
import zlib
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from ..._util.files import files_with
from .labels import listed
from .records import (
    DATA_FILES,
    HEADER_FORMAT,
    MOST_EXPERTS,
    SPAN,
    Header,
    RecordedModel,
    checksum,
    file_of,
    upgraded,
)
from .samples import Enough, Sample, SampleFile

MOST_RANKS, MOST_EXPERTS_IN_ALL, MOST_LAYER_LINKS = 8192, 2**20, 2**27
_CLOCK_SKEW_SECONDS = 60
_MOST_SAMPLED_RANKS = 64
_MOST_CALLS_WITH_IDS = 128  # of a layer, on all ranks together


class Trace:
    """The folder that `record_traffic` wrote, or the part of it that lies in `steps`."""

    def __init__(self, folder: Path, steps: range | None = None) -> None:
        self.folder = folder
        self.steps = range(2**32) if steps is None else steps
        #: Each way in which the trace is less than whole, with the ranks that it concerns.
        self._gaps: dict[str, set[int]] = {}
        self.remarks: list[str] = []
        #: The path that the user gave. It is not `folder` if that holds another program's files, rewritten.
        self.path = folder
        #: What a whole trace of this kind cannot tell, in sentences.
        self.caveats: list[str] = []
        self.headers = self._read_headers()
        self._files = {(file.stem, kind): file for kind in DATA_FILES for file in files_with(f".{kind}", folder)}
        self._sample_files: dict[int, SampleFile] = {}
        self.node_of_rank = self.headers[0].node_of_rank
        self.layers: dict[str, int] = {}
        for layers in dict.fromkeys(tuple(header.layers.items()) for header in self.headers):
            self.layers |= {name: max(count, self.layers.get(name, 0)) for name, count in layers}
        self._check_size()
        self._lengths = {header.rank: self._length(header) for header in self.headers}
        every = self.headers[0].steps_per_record
        longest = max(self._lengths.values())
        self.records = range(self.steps.start // every, math.ceil(min(self.steps.stop, longest * every) / every))
        if not self.records:
            held = longest * every
            reason = f"steps 0 to {held - 1}, and none of those asked for" if held else "no finished step"
            raise ValueError(f"the trace in {folder} has {reason}")

    @property
    def gaps(self) -> list[str]:
        return [f"{listed(sorted(ranks), 'rank')}: {gap}" for gap, ranks in self._gaps.items()]

    def header_of(self, layer: str) -> Header:
        """Returns the header of the first rank that has the layer."""
        return next(header for header in self.headers if layer in header.layers)

    def _note(self, gap: str, rank: int) -> None:
        self._gaps.setdefault(gap, set()).add(rank)

    def _read_headers(self) -> list[Header]:
        if not self.folder.is_dir():
            reason = "it is no folder" if self.folder.exists() else "no such folder"
            raise ValueError(f"{self.folder} is not a trace: {reason}")
        headers, problems = [], []
        for file in header_files(self.folder):
            try:
                headers.append(_header(HEADER_FORMAT.read(file), file))
            except ValueError as error:
                problems.append(str(error))
        if not headers:
            raise ValueError(problems[0] if problems else f"{self.folder} is not a trace: it has no rank-00000.json")
        self.remarks += problems[:3]
        newest = max(headers, key=lambda header: header.started)
        first = min(headers, key=lambda header: header.rank)
        if len(first.node_of_rank) <= newest.rank and (first.ended or 0) > newest.started:
            newest = first  # A larger job was refused the folder, but only on the ranks that the running one had too.

        def is_current(header: Header) -> bool:
            ended_before = header.ended is not None and header.ended < newest.started - _CLOCK_SKEW_SECONDS
            same_job = (header.node_of_rank, header.steps_per_record) == (newest.node_of_rank, newest.steps_per_record)
            return same_job and not ended_before

        headers = list(filter(is_current, headers))
        for rank in set(range(len(newest.node_of_rank))) - {header.rank for header in headers}:
            self._note("missing; copy every node's files into one folder", rank)
        return headers

    def _check_size(self) -> None:
        ranks, layers = len(self.node_of_rank), len(self.layers)
        peers = max(len(header.group) for header in self.headers)
        for found, limit, what in (
            (ranks, MOST_RANKS, "ranks"),
            (max(self.layers.values()), MOST_EXPERTS, "experts in a layer"),
            (layers * max(self.layers.values()), MOST_EXPERTS_IN_ALL, "layers times experts"),
            (layers * ranks * peers, MOST_LAYER_LINKS, "layers times ranks times expert_parallel"),
        ):
            if found > limit:
                raise ValueError(f"a trace can have {limit:,} {what}, but this one has {found:,}: record a smaller job")

    def _file(self, rank: int, kind: str) -> Path:
        usual = file_of(self.folder, rank, kind)
        return self._files.get((usual.stem, kind), usual)

    def _length(self, header: Header) -> int:
        """Returns the number of records in a rank's file, and notes why there are too few, if there are."""
        file = self._file(header.rank, "steps")
        length = (file.stat().st_size if file.exists() else 0) // header.stored_type(header.version).itemsize
        if header.stopped is not None:
            self._note(f"the recording stopped early: {header.stopped}", header.rank)
        elif header.records is None:
            self._note("the recording is still running, was killed, or ran out of room", header.rank)
        elif length < header.records:
            self._note("the file of steps is truncated", header.rank)
        return length

    def read(self, header: Header, records: Sequence[int]) -> np.ndarray:
        """Returns one rank's `records`, which must ascend. Missing or damaged ones are zeros."""
        result = np.empty(len(records), header.stored_type(header.version))
        as_bytes = result.view(np.uint8).reshape(len(records), result.itemsize)
        present = [number for number in records if number < self._lengths[header.rank]]
        as_bytes[len(present) :] = 0
        if present:
            with self._file(header.rank, "steps").open("rb") as file:
                for place, number in enumerate(present):
                    record = result[place : place + 1]
                    file.seek(number * result.itemsize)
                    is_whole = file.readinto(as_bytes[place].data) == result.itemsize
                    if not is_whole or checksum(record) != record["checksum"][0]:
                        as_bytes[place] = 0
                        self._note("damaged steps were left out", header.rank)
        return upgraded(header, result)

    def spans(self, header: Header, record: np.void) -> np.ndarray:
        """Returns the timeline of one rank's record. It is empty if there is none, or if it is damaged."""
        path = self._file(header.rank, "spans")
        timeline = record["timeline"]
        data = b""
        if timeline["spans"] and path.exists():
            size = int(timeline["spans"]) * SPAN.itemsize
            data = np.fromfile(path, np.uint8, size, offset=timeline["offset"]).tobytes()
        if zlib.crc32(data) != timeline["checksum"]:
            self._note("missing or damaged timelines were left out", header.rank)
            data = b""
        return np.frombuffer(data, SPAN)

    def samples(self, layer: str, enough_tokens: int | None = None) -> list[list[Sample]]:
        """Returns a layer's sampled calls, in a list for each rank that has some, or for up to 64 of those ranks.

        With `enough_tokens`, calls that are not needed for the routes of so many tokens may come without their ids.
        """
        headers = [header for header in self.headers if layer in header.layers]
        headers = headers[at_most(_MOST_SAMPLED_RANKS, headers)]
        by_rank = []
        for number, header in enumerate(headers):
            if header.rank not in self._sample_files:
                self._sample_files[header.rank] = SampleFile(self._file(header.rank, "routes"), header, self.steps)
            enough = Enough()
            if enough_tokens is not None:  # The ranks take different calls, so that together they cover all.
                calls = _MOST_CALLS_WITH_IDS // len(headers)
                enough = Enough(calls, tokens=enough_tokens // len(headers), first=number * calls)
            by_rank.append(self._sample_files[header.rank].read(layer, enough))
        return [samples for samples in by_rank if samples]


def at_most(count: int, items: Sized) -> slice:
    """Returns the slice that takes up to `count` evenly spaced ones of `items`, which must not be empty."""
    return slice(None, None, math.ceil(len(items) / count))


def header_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return [file for file in files_with(".json", folder) if re.fullmatch(r"rank-\d{5}", file.stem)]


def _header(content: dict[str, Any], file: Path) -> Header:
    if content["version"] == 1:
        content = {**content, "expert_parameters": None}
    content = {"stopped": None, "host": None, "setups": None, **content}
    try:
        content["model"] = None if content.get("model") is None else RecordedModel.from_dict(content["model"])
        header = Header(**{f.name: content[f.name] for f in dataclasses.fields(Header)})
        numbers = [*header.group, *header.node_of_rank]
        counts = [*header.layers.values(), header.steps_per_record]
        fits = header.rank in header.group and set(map(type, numbers)) == {int}
        fits = fits and 0 <= min(numbers) <= max(numbers) < len(header.node_of_rank)
        fits &= bool(header.layers) and all(type(count) is int and count > 0 for count in counts)
        fits &= all(
            len(sizes or header.layers) == len(header.layers)
            for sizes in (header.expert_bytes, header.expert_parameters)
        )
        fits &= all(isinstance(setup, dict) for setup in header.setups or ())
        fits &= header.started + (header.ended or 0) + (header.records or 0) >= 0
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}") from None
    if not fits or file.stem != file_of(file.parent, header.rank, "json").stem:
        raise ValueError(f"{file} is damaged: its ranks or its layers make no sense")
    return header
