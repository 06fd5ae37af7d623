"""Checksums over every byte of a checkpoint.

They stand at the start of `.metadata`, as two lines that pickle reads as text and drops, so that torch still loads the
file. The first covers all that follows it. The second holds each data file's size, and its blocks' checksums.
"""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from torch.distributed.checkpoint import Metadata

from .errors import DamagedCheckpointError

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


class SummingFile(io.BufferedWriter):
    """A file that takes its checksums as it is written. It keeps a write's error, whose cause torch would drop."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.failure: OSError | None = None
        self._size = 0
        self._blocks: list[xxhash.xxh3_64] = []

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
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise

    @property
    def sums(self) -> Sums:
        return Sums(self._size, _BLOCK, [block.hexdigest() for block in self._blocks])


def sealed(metadata: Metadata, sums: dict[str, Sums]) -> bytes:
    """Returns the content of `.metadata`: the two lines of checksums, and the pickle."""
    rest = pickle.UNICODE + json.dumps(sums).encode() + _END + pickle.dumps(metadata)
    return _TITLE + xxhash.xxh3_64_hexdigest(rest).encode() + _END + rest


def unsealed(file: Path, content: bytes) -> dict[str, Sums] | None:
    """Verifies the content of `.metadata`, and returns its checksums, or None for version 1's plain pickle."""
    if content.startswith(pickle.PROTO):
        return None
    first, _, rest = content.partition(_END)
    if first != _TITLE + xxhash.xxh3_64_hexdigest(rest).encode():
        raise DamagedCheckpointError(f"{file} is truncated or damaged: it does not match its checksum")
    return {name: Sums(*fields) for name, fields in json.loads(rest[1 : rest.index(_END)]).items()}


def block_checks(folder: Path, sums: dict[str, Sums]) -> Iterator[Check]:
    for name, (size, block, blocks) in sums.items():
        for start, expected in zip(range(0, size, block), blocks, strict=True):
            yield partial(_check_block, folder / name, start, min(start + block, size), expected)


def _check_block(file: Path, start: int, end: int, expected: str) -> None:
    found = xxhash.xxh3_64()
    buffer = memoryview(bytearray(min(_BUFFER, end - start)))
    with file.open("rb", buffering=0) as stream:
        stream.seek(start)
        while count := stream.readinto(buffer[: end - stream.tell()]):
            found.update(buffer[:count])
    if found.hexdigest() != expected:
        raise DamagedCheckpointError(f"{file} is damaged: bytes {start:,} to {end:,} do not match their checksum")


def zip_checks(folder: Path, metadata: Metadata) -> Iterator[Check]:
    """Yields the checks for version 1, which has only the CRCs of the zip file that `torch.save` made of each entry."""
    for place in metadata.storage_data.values():
        yield partial(_check_zip, folder / place.relative_path, place.offset, place.length)


def _check_zip(file: Path, start: int, length: int) -> None:
    with file.open("rb") as stream:
        stream.seek(start)
        content = io.BytesIO(stream.read(length))
    try:
        with zipfile.ZipFile(content) as archive:
            for member in archive.infolist():
                if member.CRC:  # Torch can be told to leave them out.
                    archive.read(member)
    except Exception as error:  # Damaged bytes can raise anything.
        raise DamagedCheckpointError(f"{file} is damaged in bytes {start:,} to {start + length:,}: {error}") from error
