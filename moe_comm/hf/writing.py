"""Writing a folder that transformers or PEFT loads, one layer at a time, by one rank of each pipeline stage."""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from .._compat.transformers import forget_dequantisation
from .._util.drafts import draft_name, drafts_in, flush_to_disk, publish
from .._util.files import FilePath, cause_of, resolved
from .._util.writer_lock import WriterLock
from ..checkpoint.errors import CheckpointError, agree, require_all_ranks
from ..comm.groups import Group, world_group
from ..comm.topology import Topology
from ..experts.stores.sharded import gathered_on_host

#: Gives a whole tensor on the rank that writes. Every rank of its stage calls it.
Source = Callable[[], Tensor | None]

_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5}(-[0-9a-f]{8})?)?\.safetensors")
_DRAFT_PREFIX = ".draft-"
#: While weights are being replaced, this file lists the old and the new ones, for the next export after a kill.
_IN_TRANSIT = ".weights-in-transit"
#: A loader finds a model through these, so they are the last to arrive.
_ENTRY_FILES = (_INDEX, "adapter_model.safetensors")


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
        draft = resolved(path) / self.world.gather_objects(draft_name(_DRAFT_PREFIX))[0]
        with ExitStack() as stack:
            lock = on_first_rank(self.world, lambda: stack.enter_context(WriterLock(draft.parent)))
            if self.world.rank == 0:
                stack.callback(shutil.rmtree, draft, ignore_errors=True)
            on_first_rank(self.world, _begin, draft)
            yield draft
            on_first_rank(self.world, _move_in, draft, lock)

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
            on_first_rank(self.world, _write_settings, model, draft, entries, dtype, is_untied)


def _write_settings(
    model: Any, draft: Path, entries: dict[str, tuple[str, int]], dtype: torch.dtype, is_untied: bool
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype
    if is_untied:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)
    files = {key: file for key, (file, _) in entries.items()}
    size = sum(size for _, size in entries.values())
    (draft / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2))


def _begin(draft: Path) -> None:
    for abandoned in drafts_in(draft.parent, _DRAFT_PREFIX):
        shutil.rmtree(abandoned, ignore_errors=True)
    draft.mkdir(parents=True)


def _weights_in_transit(folder: Path, new: list[Path]) -> set[str]:
    """Lists and returns the files of the model that is being replaced, and of the new one. Others are the user's."""
    names = {"model.safetensors", *map(str, new)}  # transformers would prefer an older single file to the index.
    with suppress(FileNotFoundError, ValueError, KeyError):
        names.update(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    with suppress(FileNotFoundError):
        names.update((folder / _IN_TRANSIT).read_text().split())
    names = set(filter(_WEIGHT_FILE.fullmatch, names))
    with (folder / _IN_TRANSIT).open("a") as file:
        print("", *names, file=file)
    return names


def _move_in(draft: Path, lock: WriterLock) -> None:
    """Moves a draft's files into the folder that holds it.

    If the settings are the same, one rename turns the old model into the new. If not, the folder holds no model for a
    moment, so that the old weights are never loaded with the new settings.
    """
    folder = draft.parent
    new = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    entries = [file for file in new if file.name in _ENTRY_FILES]
    weights = [file for file in new if _WEIGHT_FILE.fullmatch(file.name)]
    others = [file for file in new if file not in (*entries, *weights)]
    flush_to_disk(*(draft / file for file in new))  # A full disk must show before anything old is removed.

    def move(files: list[Path]) -> None:
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
        publish({draft / file: folder / file for file in files})

    def is_changed(file: Path) -> bool:
        return not (folder / file).is_file() or (folder / file).read_bytes() != (draft / file).read_bytes()

    lock.require()
    in_transit = _weights_in_transit(folder, weights) if weights else set()
    move(weights)
    if len(entries) > 1 or any(is_changed(file) for file in others if file.suffix == ".json"):
        for file in entries:
            (folder / file).unlink(missing_ok=True)
        if weights:
            (folder / "model.safetensors").unlink(missing_ok=True)
    move(others)
    move(entries)
    if weights:
        for name in in_transit - set(map(str, weights)):
            (folder / name).unlink(missing_ok=True)
        (folder / _IN_TRANSIT).unlink()
