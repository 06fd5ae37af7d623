"""A `torch.distributed.checkpoint` folder that is replaced in one step, and checked before it is read.

Each save writes its data into a new subfolder. One rename then points `.metadata` at it, and only after that
are the older subfolders removed. So a process may be killed at any moment.
"""

import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp

from ..distributed.groups import Group

T = TypeVar("T")

_INDEX = ".metadata"
_DATA_FOLDER = re.compile(r"shards-[0-9a-f]{32}")


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


def agree(group: Group, action: Callable[[], T]) -> T:
    """Runs `action` on every rank. If it fails on any, all raise, so that none is left waiting."""
    problem = None
    try:
        result = action()
    except (CheckpointError, OSError) as error:
        problem = str(error)
    for theirs in group.gather_objects(problem):
        if theirs is not None:
            raise CheckpointError(theirs)
    return result


def write(path: Path, state: dict[str, Any], world: Group) -> None:
    data = path / world.gather_objects(f"shards-{uuid.uuid4().hex}")[0]
    agree(world, lambda: data.mkdir(parents=True, exist_ok=True))
    with _plain_errors(f"could not write {path}"):
        dcp.save(state, checkpoint_id=data)
    agree(world, lambda: _commit(data) if world.rank == 0 else None)


def _commit(data: Path) -> None:
    metadata: Any = dcp.FileSystemReader(data).read_metadata()
    metadata.storage_meta = None  # It holds this machine's path, which a moved checkpoint has no use for.
    for place in metadata.storage_data.values():
        place.relative_path = f"{data.name}/{place.relative_path}"
    _check_files(data.parent, metadata)  # Fails where the ranks do not share a file system.
    with open(data / _INDEX, "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(data / _INDEX, data.parent / _INDEX)
    for other in data.parent.iterdir():
        if other != data and _DATA_FOLDER.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def read_entries(path: Path) -> dict[str, Any]:
    """What the checkpoint holds, by name, once all of it has been found on disk."""
    if not (path / _INDEX).is_file():
        reason = f"it has no {_INDEX}, so no save to it has finished" if path.is_dir() else "there is no such folder"
        raise CheckpointError(f"{path} is not a checkpoint: {reason}")
    try:
        metadata = dcp.FileSystemReader(path).read_metadata()
        entries = metadata.state_dict_metadata
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise CheckpointError(f"{path / _INDEX} is truncated or damaged: {error!r}") from error
    _check_files(path, metadata)
    return entries


def _check_files(path: Path, metadata: Any) -> None:
    sizes: dict[Path, int] = {}
    for place in metadata.storage_data.values():
        file = path / place.relative_path
        sizes[file] = max(sizes.get(file, 0), place.offset + place.length)
    for file, size in sizes.items():
        if not file.is_file():
            raise CheckpointError(f"{file} is missing: a checkpoint needs a folder that all ranks share")
        if file.stat().st_size < size:
            raise CheckpointError(f"{file} is truncated: it has {file.stat().st_size} of {size} bytes")


def read(path: Path, state: dict[str, Any]) -> None:
    with _plain_errors(f"{path} is damaged"):
        dcp.load(state, checkpoint_id=path)


@contextmanager
def _plain_errors(problem: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:  # Not an Exception, and pages of every rank's traceback.
            rank, (cause, _) = next(iter(error.failures.items()))
            raise CheckpointError(f"{problem}: on rank {rank}, {cause!r}") from error
