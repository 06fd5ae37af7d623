"""Writing a folder that transformers or PEFT loads, one layer at a time, by one rank of each pipeline stage."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from .._compat.transformers import forget_dequantisation
from .._util.drafts import draft_name
from .._util.files import FilePath, cause_of, resolved
from .._util.writer_lock import WriterLock
from ..checkpoint.errors import CheckpointError, agree, require_all_ranks
from ..comm.groups import Group, world_group
from ..comm.topology import Topology
from ..experts.stores.sharded import gathered_on_host
from .replacing import DRAFT_PREFIX, begin, move_in
from .serving.completing import complete

#: Gives a whole tensor on the rank that writes. Every rank of its stage calls it.
Source = Callable[[], Tensor | None]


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

    def write_model(
        self, path: FilePath, model: Any, sources: dict[str, Source], dtype: torch.dtype, *, is_untied: bool = False
    ) -> None:
        """Writes the tensors that `sources` give. `model` has the config and the layout, and need have no values."""
        by_layer: dict[str, list[str]] = defaultdict(list)  # A published layout may merge tensors of one layer.
        for name in sources:
            layer = re.match(r".*?\.\d+\.", name)
            by_layer[layer[0] if layer else ""].append(name)
        counts = self.world.gather_objects(len(by_layer) if self._stage.rank == 0 else 0)  # of each rank's files
        written: dict[str, tuple[str, int]] = {}  # each tensor's file and size
        forget_dequantisation(model)

        def write(tensors: dict[str, Any], file: Path) -> None:
            published = revert_weight_conversion(model, tensors)
            seen = set()
            for key, value in published.items():  # safetensors refuses weights that are tied but not declared so.
                published[key] = value.contiguous().clone() if value.data_ptr() in seen else value.contiguous()
                seen.add(value.data_ptr())
            save_file(published, file, metadata={"format": "pt"})
            written.update({key: (file.name, tensor.nbytes) for key, tensor in published.items()})

        def write_stage(draft: Path, suffix: str) -> None:
            for number, names in enumerate(by_layer.values(), 1 + sum(counts[: self.world.rank])):
                file = draft / f"model-{number:05}-of-{sum(counts):05}{suffix}.safetensors"
                on_first_rank(self._stage, write, {name: sources[name]() for name in names}, file)

        with self.draft(path) as draft:
            # New weights lie beside any old ones for a moment, under other names.
            is_taken = self.world.gather_objects(any(draft.parent.glob("model-*.safetensors")))[0]
            suffix = f"-{draft.name[-8:]}" if is_taken else ""
            agree(self.world, lambda: write_stage(draft, suffix))
            entries = {key: entry for theirs in self.world.gather_objects(written) for key, entry in theirs.items()}
            on_first_rank(self.world, complete, model, draft, entries, dtype, is_untied=is_untied)
