"""Writing a folder that transformers or PEFT loads. The first rank writes, and all raise if it fails."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from .._util.drafts import draft_name
from .._util.files import FilePath, cause_of, resolved
from .._util.writer_lock import WriterLock
from ..checkpoint.errors import CheckpointError, agree, require_all_ranks
from ..comm.groups import Group, world_group
from ..comm.topology import Topology
from ..experts.stores.sharded import gathered_on_host
from .replacing import DRAFT_PREFIX, begin, move_in


def in_numeric_order(key: str) -> str:
    """Returns a key for sorting, by which layer 10 comes after layer 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)


def on_first_rank(group: Group, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `action` on the group's first rank. Every member calls it, and all raise if it fails."""

    def attempt() -> Any:
        try:
            return action(*args, **kwargs) if group.rank == 0 else None
        except Exception as error:  # Libraries in Rust raise plain ones, and the other ranks must not be left waiting.
            raise CheckpointError(f"could not save the model: {cause_of(error)}") from error

    return agree(group, attempt)


class Writer:
    """Writes a model's folder. Every rank makes a writer, and makes each call to it."""

    def __init__(self, topology: Topology | None) -> None:
        require_all_ranks("save")
        self.world = world_group()
        self._stage = topology.stage.flat if topology is not None and topology.is_distributed else self.world

    def gather(self, tensor: Tensor) -> Tensor | None:
        """Returns the whole tensor in host memory on the rank that writes, and None on the others."""
        if tensor.is_meta:
            raise CheckpointError("the model is on the meta device, and has no values to save: call materialize first")
        return gathered_on_host(tensor, self._stage)

    @contextmanager
    def draft(self, path: FilePath) -> Iterator[Path]:
        """Yields a folder to write into, and then moves its files into `path`, which stays whole until then."""
        draft = resolved(path) / self.world.gather_objects(draft_name(DRAFT_PREFIX))[0]
        with ExitStack() as stack:
            lock = on_first_rank(self.world, lambda: stack.enter_context(WriterLock(draft.parent)))
            if self.world.rank == 0:
                stack.callback(shutil.rmtree, draft, ignore_errors=True)
            on_first_rank(self.world, begin, draft)
            yield draft
            on_first_rank(self.world, move_in, draft, lock)
