"""Opening a `torch.distributed.checkpoint` folder, of which nothing is unpickled before it has been verified."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.filesystem import FileSystem

from .._util.files import cause_of
from .._util.urls import Location, children, content_of
from ..comm.groups import Group
from .checksums import Check, Sums, block_checks, stamp_in, unsealed, zip_checks
from .errors import CheckpointError, DamagedCheckpointError, InterruptedLoadError, agree, agreeing, refusing
from .files import INDEX, DataFile, id_in
from .folder import first_failure, without_warning_of_one_process
from .pickling import unpickled, unpickled_metadata
from .runs import step_folder, step_numbers

ATTEMPTS = 20  # to load from a folder in which another job keeps replacing the saves
_MOST_HELD_FILES = 256  # A process may usually have 1,024 files open.


class Checkpoint:
    """A verified checkpoint, as a context manager. Every rank opens it, and takes a share of the verifying."""

    def __init__(self, path: Location, world: Group, *, weights_only: bool) -> None:
        self.path = path
        self._weights_only = weights_only
        self._world = world
        self._files: dict[str, DataFile] = {}
        self._index: bytes | None = None
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._open()
                return
            except CheckpointError:
                self._close()
                if attempt == ATTEMPTS or not self.is_replaced():
                    raise

    def is_replaced(self) -> bool:
        """Returns whether another job has replaced or removed the save that was opened. Every rank calls it."""
        with agreeing(self._world) as has_changed:
            has_changed.append(content_of(self.path / INDEX) != self._index)
        return any(has_changed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _open(self) -> None:
        path, world = self.path, self._world
        with agreeing(world) as opened:
            content, sums = self._read_index()
            opened.append((xxhash.xxh3_64_hexdigest(content), str(path)))
        saves, paths = zip(*opened, strict=True)
        if len(set(saves)) > 1:
            other = next(rank for rank, save in enumerate(saves) if save != saves[0])
            raise CheckpointError(
                f"all ranks must load the same save, but rank 0 has the one in {paths[0]}, and rank {other} another "
                f"in {paths[other]}"
            )
        self.has_checksums = sums is not None
        if sums is not None:
            self._verify(list(block_checks(self._files, sums)))
        self._metadata, sizes = agree(world, lambda: self._unpickle(content))
        if sums is None:
            agree(world, lambda: self._hold(sizes))
            self._verify(list(zip_checks(self._files, self._metadata)))
        #: Torch's description of each entry, by name.
        self.entries: dict[str, Any] = self._metadata.state_dict_metadata

    def _read_index(self) -> tuple[bytes, dict[str, Sums] | None]:
        path = self.path
        content = self._index = content_of(path / INDEX)
        if content is None:
            if steps := step_numbers(path):
                raise DamagedCheckpointError(
                    f"{path} is a series, and not one save: use Checkpoints.resume, or give the folder of a step, "
                    f"such as {step_folder(path, steps[-1])}"
                )
            is_there = path.is_dir() if isinstance(path, Path) else children(path)
            reason = f"it has no {INDEX}, so no save to it has finished" if is_there else "there is no such folder"
            raise DamagedCheckpointError(f"{path} is not a checkpoint: {reason}")
        sums = unsealed(path / INDEX, content)
        self._require_inside(sums or ())
        self._hold({name: file.size for name, file in (sums or {}).items()})
        self.save, self.stamp = id_in(content), stamp_in(path / INDEX, content)
        return content, sums

    def _hold(self, sizes: dict[str, int]) -> None:
        for name, size in sizes.items():
            self._files[name] = DataFile(self.path / name, size, is_held=len(self._files) < _MOST_HELD_FILES)

    def _unpickle(self, content: bytes) -> tuple[dcp.Metadata, dict[str, int]]:
        """Returns torch's metadata, and the size that it gives each data file."""
        sizes: dict[str, int] = {}
        try:
            metadata = unpickled_metadata(content)
            for place in metadata.storage_data.values():
                sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
        except Exception as error:  # Unpickling damaged bytes can raise anything.
            raise DamagedCheckpointError(f"{self.path / INDEX} is truncated or damaged: {error!r}") from error
        self._require_inside(sizes)
        return metadata, sizes

    def _require_inside(self, names: Iterable[str]) -> None:
        """Raises if the name of a data file leads out of the folder, where it could pull any other file in."""
        for name in names:
            parts = PurePosixPath(str(name)).parts
            if not isinstance(name, str) or name.startswith("/") or ".." in parts or ":" in name:
                raise DamagedCheckpointError(
                    f"{self.path / INDEX} names the file {name!r}, which is outside its folder"
                )

    def _verify(self, checks: list[Check]) -> None:
        """Checks the files. Ranks share that work only if they see the very same ones, as each node may have a copy."""
        world = self._world
        copies = world.gather_objects(self._files[min(self._files)].identity if self._files else None)
        sharing = [rank for rank, copy in enumerate(copies) if copy == copies[world.rank]]

        def check_share() -> None:
            for check in checks[sharing.index(world.rank) :: len(sharing)]:
                check()

        agree(world, check_share)

    def empty(self, name: str, like: Any = None) -> Any:
        """Returns a place to read an entry into. A tensor is sharded as `like` is, or else whole."""
        entry = self.entries[name]
        if not isinstance(entry, dcp.TensorStorageMetadata):
            return b""
        if isinstance(like, torch.Tensor) and like.shape == entry.size:
            return torch.empty_like(like, dtype=entry.properties.dtype)
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")

    def unpickled(self, content: bytes) -> Any:
        """Loads a pickled value, and runs code for it only if the caller has allowed that."""
        return unpickled(content, weights_only=self._weights_only)

    def read(self, state: dict[str, Any]) -> None:
        """Fills the tensors of `state` in place, and replaces its other values."""
        try:
            with without_warning_of_one_process():
                dcp.load(state, storage_reader=_Reader(self._files, self._metadata), planner=_Planner(self))
        except dcp.CheckpointException as error:
            rank, cause = first_failure(error)
            raise InterruptedLoadError(f"could not read {self.path}: on rank {rank}, {cause_of(cause)}") from error


class _Planner(dcp.DefaultLoadPlanner):
    """Loads the entries that torch pickled itself, such as a module's extra state, as ours are loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        with refusing(f"{name} cannot be loaded"):
            self.original_state_dict[name] = self._checkpoint.unpickled(value.read())


class _OpenFiles(FileSystem):
    def __init__(self, files: Mapping[str, DataFile]) -> None:
        self._files = files

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def create_stream(self, path: Any, mode: str) -> Any:
        return self._files[path].open()


class _Reader(dcp.FileSystemReader):
    """Reads the files and the metadata that were verified, and not what the folder may hold by now."""

    def __init__(self, files: Mapping[str, DataFile], metadata: dcp.Metadata) -> None:
        super().__init__("")
        self.fs = _OpenFiles(files)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata
