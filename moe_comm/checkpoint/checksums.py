"""Checksums over every byte of a checkpoint.

They stand at the start of `.metadata`, as lines that pickle reads as text and drops, so that torch still loads the
file. The first covers all that follows it. The second holds each data file's size, and its blocks' checksums. In a
series, a third holds the save's stamp.
"""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

import xxhash
from torch.distributed.checkpoint import Metadata

from .._util.urls import Location
from .errors import DamagedCheckpointError
from .files import DataFile

_BLOCK = 16 * 2**20
_BUFFER = 2**20
_TITLE = pickle.UNICODE + b"moe_comm checksums "
_END = b"\n" + pickle.POP

Check = Callable[[], None]


class Sums(NamedTuple):
    """A file's size, the size of its blocks, and each block's checksum."""

    size: int
    block: int
    blocks: list[str]


class Stamp(NamedTuple):
    """What a save in a series says about its run. Two lists hold the ids of other saves in the same folder."""

    run: str
    adopted: list[str]  # They have no stamp, as an earlier release wrote them, and the run has continued from them.
    abandoned: list[str]  # The run has gone back to a step before them.
    siblings: list[str]  # the other series that the job has written, such as one for milestones, by their `run`


class SummingFile(io.RawIOBase):
    """Takes checksums of what is written to `stream`. It keeps a write's error, whose cause torch would drop."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.failure: Exception | None = None
        self._size = 0
        self._blocks: list[xxhash.xxh3_64] = []

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        while rest:
            if self._size % _BLOCK == 0:
                self._blocks.append(xxhash.xxh3_64())
            room = _BLOCK - self._size % _BLOCK
            part, rest = rest[:room], rest[room:]
            self._blocks[-1].update(part)
            self._size += len(part)
        try:
            return self._stream.write(data)
        except Exception as error:
            self.failure = error
            raise

    @property
    def sums(self) -> Sums:
        return Sums(self._size, _BLOCK, [block.hexdigest() for block in self._blocks])


def sealed(metadata: Metadata, sums: dict[str, Sums], stamp: Stamp | None) -> bytes:
    """Returns the content of `.metadata`: the lines of text, and the pickle."""
    lines = [sums] if stamp is None else [sums, stamp._asdict()]
    rest = b"".join(pickle.UNICODE + json.dumps(line).encode() + _END for line in lines) + pickle.dumps(metadata)
    return _TITLE + xxhash.xxh3_64_hexdigest(rest).encode() + _END + rest


def unsealed(file: Location, content: bytes) -> dict[str, Sums] | None:
    """Verifies the content of `.metadata`, and returns its checksums, or None for version 1's plain pickle."""
    if content.startswith(pickle.PROTO):
        return None
    first, _, rest = content.partition(_END)
    if first != _TITLE + xxhash.xxh3_64_hexdigest(rest).encode():
        raise DamagedCheckpointError(f"{file} is truncated or damaged: it does not match its checksum")
    return {name: Sums(*fields) for name, fields in json.loads(rest[1 : rest.index(_END)]).items()}


def stamp_in(file: Location, content: bytes) -> Stamp | None:
    """Verifies the content of `.metadata`, and returns its stamp, if it has one."""
    if unsealed(file, content) is None:
        return None
    rest = content.split(_END, 2)[2]
    if not rest.startswith(pickle.UNICODE):
        return None
    try:
        fields = json.loads(rest[1 : rest.index(_END)])
        return Stamp(str(fields["run"]), *(list(map(str, fields.get(name, ()))) for name in Stamp._fields[1:]))
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{file} is damaged: its stamp cannot be read: {error!r}") from error


def block_checks(files: Mapping[str, DataFile], sums: dict[str, Sums]) -> Iterator[Check]:
    for name, (size, block, blocks) in sums.items():
        for start, expected in zip(range(0, size, block), blocks, strict=True):
            yield partial(_check_block, files[name], start, min(start + block, size), expected)


def _check_block(file: DataFile, start: int, end: int, expected: str) -> None:
    found = xxhash.xxh3_64()
    buffer = memoryview(bytearray(min(_BUFFER, end - start)))
    with file.open() as stream:
        stream.seek(start)
        while count := stream.readinto(buffer[: end - stream.tell()]):
            found.update(buffer[:count])
    if found.hexdigest() != expected:
        raise DamagedCheckpointError(f"{file} is damaged: bytes {start:,} to {end:,} do not match their checksum")


def zip_checks(files: Mapping[str, DataFile], metadata: Metadata) -> Iterator[Check]:
    """Yields the checks for version 1, which has only the CRCs of the zip file that `torch.save` made of each entry."""
    for place in metadata.storage_data.values():
        yield partial(_check_zip, files[place.relative_path], place.offset, place.length)


def _check_zip(file: DataFile, start: int, length: int) -> None:
    with file.open() as stream:
        stream.seek(start)
        content = io.BytesIO(stream.read(length))
    try:
        with zipfile.ZipFile(content) as archive:
            for member in archive.infolist():
                if member.CRC:  # Torch can be told to leave them out.
                    archive.read(member)
    except Exception as error:  # Damaged bytes can raise anything.
        raise DamagedCheckpointError(f"{file} is damaged in bytes {start:,} to {start + length:,}: {error}") from error
