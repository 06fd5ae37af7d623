"""Writing a folder that transformers or PEFT loads, one layer at a time, by one rank of each pipeline stage."""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from .._util.drafts import draft_name, drafts_in, flush_to_disk, publish
from .._util.files import FilePath, cause_of, resolved
from ..checkpoint.errors import CheckpointError, agree
from ..comm.groups import Group, world_group
from ..comm.topology import Topology
from ..experts.stores.sharded import gathered_on_host

#: Gives a whole tensor on the rank that writes. Every rank of its stage calls it.
Source = Callable[[], Tensor | None]

_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5}(-[0-9a-f]{8})?)?\.safetensors")
_DRAFT_PREFIX = ".draft-"
#: A loader finds a model through these, so they are the last to arrive.
_ENTRY_FILES = (_INDEX, "adapter_model.safetensors")


def in_numeric_order(key: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), key)


def on_first_rank(group: Group, action: Any, *args: Any, **kwargs: Any) -> Any:
    def attempt() -> Any:
        try:
            return action(*args, **kwargs) if group.rank == 0 else None
        except Exception as error:  # Libraries in Rust raise plain ones, and the other ranks must not be left waiting.
            raise CheckpointError(f"could not save the model: {cause_of(error)}") from error

    return agree(group, attempt)


class Writer:
    """Every rank makes one, and takes each of its steps."""

    def __init__(self, topology: Topology | None) -> None:
        self.world = world_group()
        self._stage = topology.stage.flat if topology is not None and topology.is_distributed else self.world

    def gather(self, tensor: Tensor) -> Tensor | None:
        """The whole tensor in the writing rank's host memory. A stack of experts never lies whole on a device."""
        if tensor.is_meta:
            raise CheckpointError("the model is on the meta device, and has no values to save: call materialize first")
        return gathered_on_host(tensor, self._stage)

    @contextmanager
    def draft(self, path: FilePath) -> Iterator[Path]:
        """A folder to write into. What is in `path` stays whole until all has been written."""
        draft = resolved(path) / self.world.gather_objects(draft_name(_DRAFT_PREFIX))[0]
        on_first_rank(self.world, _begin, draft)
        try:
            yield draft
            on_first_rank(self.world, _move_in, draft)
        finally:
            if self.world.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)

    def write_model(
        self, path: FilePath, model: Any, sources: dict[str, Source], dtype: torch.dtype, *, is_untied: bool = False
    ) -> None:
        """`model` gives the config and the published layout, and need have no values."""
        by_layer: dict[str, list[str]] = defaultdict(list)  # A published layout may merge tensors of one layer.
        for name in sources:
            by_layer[layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else ""].append(name)
        counts = self.world.gather_objects(len(by_layer) * (self._stage.rank == 0))
        written: dict[str, tuple[str, int]] = {}  # each tensor's file and size

        def write(tensors: dict[str, Any], file: Path) -> None:
            published, seen = revert_weight_conversion(model, tensors), set()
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
            agree(self.world, lambda: write_stage(draft, f"-{draft.name[-8:]}" * is_taken))
            entries = {key: entry for theirs in self.world.gather_objects(written) for key, entry in theirs.items()}
            on_first_rank(self.world, _write_settings, model, draft, entries, dtype, is_untied)


def _write_settings(
    model: Any, draft: Path, entries: dict[str, tuple[str, int]], dtype: torch.dtype, is_untied: bool
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype
    for part in (config, config.get_text_config()) if is_untied else ():
        part.tie_word_embeddings = False
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)
    files, size = {key: file for key, (file, _) in entries.items()}, sum(size for _, size in entries.values())
    (draft / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2))


def _begin(draft: Path) -> None:
    for abandoned in drafts_in(draft.parent, _DRAFT_PREFIX):
        shutil.rmtree(abandoned, ignore_errors=True)
    draft.mkdir(parents=True)


def _move_in(draft: Path) -> None:
    """If the settings are the same, one rename turns the old model into the new. If not, there is none in between."""
    folder, new = draft.parent, [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    entries, weights = [f for f in new if f.name in _ENTRY_FILES], [f for f in new if _WEIGHT_FILE.fullmatch(f.name)]
    others = [file for file in new if file not in (*entries, *weights)]
    flush_to_disk(*(draft / file for file in new))  # A full disk must show before anything old is removed.

    def move(files: list[Path]) -> None:
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
        publish({draft / file: folder / file for file in files})

    def is_changed(file: Path) -> bool:
        return not (folder / file).is_file() or (folder / file).read_bytes() != (draft / file).read_bytes()

    move(weights)
    if len(entries) > 1 or any(is_changed(file) for file in others if file.suffix == ".json"):
        for file in (*entries, *[Path("model.safetensors")] * bool(weights)):
            (folder / file).unlink(missing_ok=True)
    move(others)
    move(entries)
    for file in folder.iterdir() if weights else ():
        if _WEIGHT_FILE.fullmatch(file.name) and Path(file.name) not in weights:
            file.unlink()  # transformers would prefer an older single file to the index.
