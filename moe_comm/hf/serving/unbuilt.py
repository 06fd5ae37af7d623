"""Copying the source's tensors that transformers does not build, such as those of multi-token prediction (MTP)."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..formats.files import Files, StoredTensor, main_dtype
from ..formats.inventory import is_of_activations
from ..formats.recognition import has_codes, recognise, weight_name
from ..formats.settings import schemes_of
from .companions import read_json
from .stale import INDEX

#: The copies are written whenever this many bytes have been read.
_FILE_BYTES = 2**30
_MTP = re.compile(r"(^|\.)mtp(_\w+)?\.")
_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.")
#: A source may store a tied head, and old ones store RoPE's frequencies. The model has both without them.
_IMPLIED = re.compile(r"(^|\.)(lm_head\.|rotary_emb\.inv_freq)")


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers reads from `folder`, and the one that some models keep for MTP."""
    if (folder / "model.safetensors").exists():
        names = ["model.safetensors"]
    else:
        names = list(read_json(folder / INDEX).get("weight_map", {}).values())
    if (folder / "mtp.safetensors").exists():
        names.append("mtp.safetensors")
    return [folder / name for name in sorted(set(names))]


def is_of_mtp(name: str, layers: int) -> bool:
    """Returns whether a tensor is MTP's in a model of so many decoder layers. DeepSeek's follows the last of them."""
    layer = _LAYER.match(name)
    return bool(_MTP.search(name) or (layer and int(layer[1]) >= layers))


def unbuilt_names(stored: Collection[str], written: Collection[str], layers: int, *, is_same_class: bool) -> list[str]:
    """Returns the `stored` tensors that belong to no module of which the export has `written` a tensor."""
    built = {_module_of(name) for name in written if not _IMPLIED.search(name)}
    # If the export's names are not the source's, a trained tensor could pass for an unbuilt one.
    has_same_names = is_same_class and built <= set(map(_module_of, stored))
    unbuilt = (name for name in stored if _module_of(name) not in built and name not in written)
    return [name for name in unbuilt if is_of_mtp(name, layers) or (has_same_names and not _IMPLIED.search(name))]


def _module_of(name: str) -> str:
    """Returns the module that a tensor belongs to. All experts of a layer count as one, however they are stored."""
    block, experts, _ = name.partition(".experts.")
    return block + experts if experts else name.rpartition(".")[0]


def as_stored(files: Files, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    return ((name, files.read(name)) for name in names)


def require_packed_mtp(files: Files, loaded: Collection[StoredTensor], layers: int) -> None:
    """Raises if a save over the source has decoded the MTP layers that were packed when the model was `loaded`."""
    for stored in loaded:
        if has_codes(stored) and is_of_mtp(stored.name, layers) and files.tensors.get(stored.name) != stored:
            raise ValueError(
                f"the source has been overwritten and no longer has {stored}, so its layers for multi-token prediction "
                "cannot be written in its packed format: leave expert_format out, or name another format"
            )


def decoded(
    files: Files, names: list[str], settings: dict[str, Any] | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors as an unquantised checkpoint in `dtype` has them. `settings` is the `quantization_config`."""
    quantised = [files.tensors[name] for name in names if settings is not None and has_codes(files.tensors[name])]
    schemes = schemes_of(settings) if settings and quantised else []
    encodings = {
        weight_name(codes): recognise(codes, files, schemes)
        for codes in quantised
        if weight_name(codes).endswith((".weight", "_proj"))  # Scales may have one byte each too.
    }
    for name, encoding in encodings.items():
        yield name, encoding.read_all_values(files, torch.device("cpu")).to(dtype)
    used = {stored.name for encoding in encodings.values() for stored in encoding.tensors}
    usual = main_dtype(files.tensors.values())
    for name in names:
        if name not in used and not (settings and is_of_activations(name)):
            tensor = files.read(name)
            # What the source has singled out keeps its dtype, and so does a router's bias, as in the built layers.
            is_usual = tensor.dtype == usual and not name.endswith("correction_bias")
            yield name, tensor.to(dtype) if is_usual else tensor


def write_copies(tensors: Iterator[tuple[str, Tensor]], draft: Path, suffix: str) -> dict[str, tuple[str, int]]:
    """Writes the tensors, a few at a time, to files whose stems end in `suffix`. Returns each one's file and size."""
    entries: dict[str, tuple[str, int]] = {}
    for number, batch in enumerate(_in_batches(tensors), 1):
        file = f"model-unbuilt-{number:05}{suffix}.safetensors"
        save_file(batch, draft / file, metadata={"format": "pt"})
        entries |= {name: (file, tensor.nbytes) for name, tensor in batch.items()}
        batch.clear()
    return entries


def _in_batches(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        batch[name] = tensor.clone(memory_format=torch.contiguous_format)  # A view would keep its file mapped.
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
