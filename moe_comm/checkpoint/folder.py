"""A `torch.distributed.checkpoint` folder that is replaced in one step.

Each save writes its data into a new subfolder. One rename then points `.metadata` at it, and only after that
are the older subfolders removed. So a process may be killed at any moment.
"""

import os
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
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.storage import WriteResult

from .._util.drafts import draft_name, drafts_in, flush_to_disk, publish
from .._util.files import cause_of
from ..comm.groups import Group
from .checksums import SummingFile, Sums, sealed
from .errors import CheckpointError, DamagedCheckpointError, agree

INDEX = ".metadata"
ONE_PROCESS = "torch.distributed is disabled"  # Torch's warning of a single process begins so.
DATA_PREFIX = "shards-"


class _SummingFileSystem(FileSystem):
    def __init__(self) -> None:
        self.sums: dict[str, Sums] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Any:
        with SummingFile(path) as file:
            try:
                yield file
            except RuntimeError as error:
                raise file.failure or error from None
        self.sums[f"{path.parent.name}/{path.name}"] = file.sums


@dataclass(frozen=True)
class _Written(WriteResult):
    """Torch gathers these on rank 0, so they also take each rank's checksums there."""

    sums: dict[str, Sums]


class FolderWriter(dcp.FileSystemWriter):
    """Writes one save. Every rank makes a writer, which torch then runs, at once or in the background.

    `afterwards` is called on rank 0, once the save is whole.
    """

    def __init__(self, path: Path, world: Group, afterwards: Callable[[], None]) -> None:
        self._is_new = not os.path.exists(path)
        # A killed save may be what fills the disk. No rank writes before this is done, so no new data is removed.
        if world.rank == 0:
            remove_debris(path)
        data = path / world.gather_objects(draft_name(DATA_PREFIX))[0]
        super().__init__(data)
        self.fs = self._files = _SummingFileSystem()
        self._data = data
        self._ranks = world.size
        self._is_first = world.rank == 0
        self._afterwards = afterwards
        # Every value is one entry. Torch would split a dict up, which only a dict with the same keys could load.
        self.planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        def copied(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.detach().to("cpu", copy=True, non_blocking=True)  # A GPU copies into pinned memory.
            return deepcopy(value)

        staged = {key: copied(value) for key, value in state_dict.items()}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.per_thread_copy_ahead = 0
        return staged

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        if len(plans) != self._ranks:  # Torch would go on as if this rank's part were the whole model.
            raise CheckpointError("the process group was destroyed during the save: call wait_for_checkpoint first")
        return super().prepare_global_plan(plans)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        results = super().write_data(plan, planner).wait()
        done: torch.futures.Future = torch.futures.Future()
        done.set_result([_Written(**vars(result), sums=self._files.sums) for result in results])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        data = self._data
        sums: dict[str, Sums] = {}
        for of_rank in results:
            if of_rank:  # Each of a rank's results has the checksums of all its files.
                sums |= of_rank[0].sums
        super().finish(metadata, results)
        metadata.storage_meta = None  # It holds this machine's path, which a moved checkpoint has no use for.
        metadata.planner_data = {key: (key,) for key in metadata.state_dict_metadata}  # Torch's converters need it.
        for place in metadata.storage_data.values():
            place.relative_path = f"{data.name}/{place.relative_path}"
        require_sizes(data.parent, {name: file.size for name, file in sums.items()})
        (data / INDEX).write_bytes(sealed(metadata, sums))
        flush_to_disk(data, data.parent)  # Torch has flushed the data files, but not the folders that name them.
        publish({data / INDEX: data.parent / INDEX})
        remove_debris(data.parent)
        self._afterwards()

    def failed(self, error: BaseException) -> CheckpointError:
        """Removes what was written, and returns the error to raise."""
        if self._is_first:
            remove_debris(self._data.parent)
            if self._is_new:
                with suppress(OSError):
                    self._data.parent.rmdir()
        rank, cause = first_failure(error)
        where = "" if rank is None else f"on rank {rank}, "
        return CheckpointError(f"could not write {self._data.parent}: {where}{cause_of(cause)}")


def write(writer: FolderWriter, state: dict[str, Any], world: Group) -> None:
    def save() -> None:
        try:
            with without_warning_of_one_process():
                dcp.save(state, storage_writer=writer, planner=writer.planner)
        except dcp.CheckpointException as error:
            raise writer.failed(error) from error

    agree(world, save)  # This also keeps the other ranks from going on before rank 0 has tidied up.


def remove_debris(path: Path) -> None:
    """Removes the data of every save but the one that `.metadata` names. Files of other kinds stay."""
    with suppress(OSError):
        index = (path / INDEX).read_bytes() if (path / INDEX).exists() else b""
        for data in drafts_in(path, DATA_PREFIX):
            if data.name.encode() not in index:
                with suppress(OSError):
                    for file in (*data.glob("__*.distcp"), data / INDEX, data / f"{INDEX}.tmp"):
                        file.unlink(missing_ok=True)
                    data.rmdir()


def require_sizes(path: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        file = path / name
        if not file.is_file():
            raise DamagedCheckpointError(f"{file} is missing: a checkpoint needs a folder that all ranks share")
        found = file.stat().st_size
        if found != size:
            fault = "truncated" if found < size else "damaged"
            raise DamagedCheckpointError(f"{file} is {fault}: it has {found} of {size} bytes")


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
