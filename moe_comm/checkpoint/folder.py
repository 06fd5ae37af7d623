"""Writing one save into a checkpoint's folder, on a disk or an object store. `files.py` describes that folder."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, FileSystem
from torch.distributed.checkpoint.storage import WriteResult

from .._util.drafts import draft_name, sync
from .._util.files import cause_of
from .._util.urls import Location
from .._util.writer_lock import WriterLock
from ..comm.groups import Group
from .checksums import Stamp, SummingFile, Sums, sealed
from .errors import CheckpointError, agree, decided_by_first_rank
from .files import DATA_PREFIX, DataFile, begin, commit, remove_debris, tidy

ONE_PROCESS = "torch.distributed is disabled"  # Torch's warning of a single process begins so.


@dataclass(frozen=True)
class Permit:
    """What rank 0 needs for one save. The save releases the lock when it ends."""

    lock: WriterLock
    stamp: Stamp | None = None
    afterwards: Callable[[], None] = lambda: None  # It is called once the save is whole.


class _SummingFileSystem(FileSystem):
    """Writes the files that torch names into the subfolder `data`, and keeps their checksums."""

    def __init__(self, data: Location) -> None:
        self._data = data
        self.sums: dict[str, Sums] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        with (self._data / path.name).open("wb") as stream:
            file = SummingFile(stream)
            try:
                yield file
            except RuntimeError as error:
                raise file.failure or error from None
            if isinstance(self._data, Path):
                stream.flush()
                sync(stream.fileno())
        self.sums[f"{self._data.name}/{path.name}"] = file.sums


@dataclass(frozen=True)
class _Written(WriteResult):
    """Torch gathers these on rank 0, so they also take each rank's checksums there."""

    sums: dict[str, Sums]


class FolderWriter(dcp.FileSystemWriter):
    """Writes one save. Every rank makes a writer, which is then run at once or in the background, and closed.

    `admit` is called on rank 0, before anything is written.
    """

    def __init__(self, path: Location, world: Group, admit: Callable[[], Permit]) -> None:
        self._folder = path
        self._permit: Permit | None = None
        self._is_new = False
        name = decided_by_first_rank(world, lambda: self._begin(admit))
        #: The save's id.
        self.save = name.removeprefix(DATA_PREFIX)
        self._data = path / name
        super().__init__(name, sync_files=False)  # Torch would sync the whole machine for a stream that is no file.
        self.fs = self._files = _SummingFileSystem(self._data)
        # Every value is one entry. Torch would split a dict up, which only a dict with the same keys could load.
        self.planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)

    def _begin(self, admit: Callable[[], Permit]) -> str:
        self._is_new = isinstance(self._folder, Path) and not self._folder.exists()
        permit = self._permit = admit()
        name = draft_name(DATA_PREFIX)
        try:
            remove_debris(self._folder, permit.lock.require)  # A killed save may be what fills the disk.
            begin(self._folder / name)
        except BaseException:
            self.close()
            raise
        return name

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        def copied(value: Any) -> Any:
            if isinstance(value, Tensor):
                # A copy that does not block would land in pinned memory, which torch never gives back to the system.
                return value.detach().to("cpu", copy=True)
            return deepcopy(value)

        self.per_thread_copy_ahead = 0
        return {key: copied(value) for key, value in state_dict.items()}

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if isinstance(self._data, Path):  # If the ranks do not share the folder, `finish` finds that out and says so.
            self._data.mkdir(parents=True, exist_ok=True)
        return plan

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        results = super().write_data(plan, planner).wait()
        done: torch.futures.Future = torch.futures.Future()
        done.set_result([_Written(**vars(result), sums=self._files.sums) for result in results])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        assert self._permit is not None
        sums: dict[str, Sums] = {}
        for of_rank in results:
            if of_rank:  # Each of a rank's results has the checksums of all its files.
                sums |= of_rank[0].sums
        metadata.version = CURRENT_DCP_VERSION
        metadata.storage_data = {result.index: result.storage_data for of_rank in results for result in of_rank}
        metadata.planner_data = {key: (key,) for key in metadata.state_dict_metadata}  # Torch's converters need it.
        for place in metadata.storage_data.values():
            place.relative_path = f"{self._data.name}/{place.relative_path}"
        self._permit.lock.require()
        for name, file in sums.items():
            DataFile(self._folder / name, file.size)
        commit(self._data, sealed(metadata, sums, self._permit.stamp), self._permit.lock.require)
        self._permit.afterwards()

    def failed(self, error: BaseException) -> CheckpointError:
        """Removes what was written, and returns the error to raise."""
        if self._permit is not None:
            tidy(self._data)
            self.close()
            if self._is_new:
                with suppress(OSError):
                    self._folder.rmdir()
        rank, cause = first_failure(error)
        where = "" if rank is None else f"on rank {rank}, "
        return CheckpointError(f"could not write {self._folder}: {where}{cause_of(cause)}")

    def close(self) -> None:
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.lock.release()


def write(writer: FolderWriter, state: dict[str, Any], world: Group) -> None:
    def save() -> None:
        try:
            with without_warning_of_one_process():
                dcp.save(state, storage_writer=writer, planner=writer.planner)
        except dcp.CheckpointException as error:
            raise writer.failed(error) from error
        finally:
            writer.close()

    agree(world, save)  # This also keeps the other ranks from going on before rank 0 has tidied up.


def first_failure(error: BaseException) -> tuple[int | None, BaseException]:
    """Returns the first rank that failed, and its error. Torch's is no `Exception`, and has every rank's traceback."""
    if not isinstance(error, dcp.CheckpointException):
        return None, error
    rank, (cause, _) = next(iter(error.failures.items()))
    return rank, cause


@contextmanager
def without_warning_of_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ONE_PROCESS)
        yield
