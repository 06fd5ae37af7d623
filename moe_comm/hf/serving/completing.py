"""Turning a draft that holds a model's tensors into a whole export."""

import copy
import inspect
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from ..formats.files import Files
from . import unbuilt
from .companions import (
    TOKENIZER,
    ProcessingClass,
    copy_code,
    copy_companions,
    files_in,
    read_json,
    save_processing_class,
    write_json,
)
from .config_file import PACKING_KEYS, config_fields, set_dtype
from .misreadings import misreadings
from .origin import Origin, origin_of
from .stale import INDEX, QUANTISER_FILES

Entries = dict[str, tuple[str, int]]
#: The names that families have for their number of layers for multi-token prediction (MTP).
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
#: The source's MTP layers fit only a model that still has these sizes.
_SIZES = ("num_hidden_layers", "hidden_size", "vocab_size", "n_routed_experts", "num_experts", "num_local_experts")
#: Under this key, the index's metadata lists the files that were copied from the source.
_COPIES = "copied_files"


def complete(
    model: PreTrainedModel,
    draft: Path,
    entries: Entries,
    dtype: torch.dtype,
    *,
    is_untied: bool = False,
    quantization_config: dict[str, Any] | None = None,
    processing_class: ProcessingClass | None = None,
    origin: nn.Module | None = None,
) -> None:
    """Writes all of an export but the model's own tensors. One rank calls it, once those are in `draft`.

    Args:
        model: Gives the config and the source. It need have no values.
        draft: The folder that is being written.
        entries: The file and the size in bytes of each tensor that was written.
        dtype: What the tensors were written in, unless they are packed.
        is_untied: Whether the head differs from the embedding, though the model's config ties them.
        quantization_config: What the config says of the packed tensors, if there are any.
        processing_class: A tokenizer or a processor, to write in place of the source's.
        origin: The user's model, if `model` only stands for it in another family.
    """
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    set_dtype(config, dtype)
    if is_untied:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(draft)  # This validates the config, and copies the code of a registered class.

    source = origin_of(model)
    stored = {} if source.folder is None else PreTrainedConfig.get_config_dict(source.folder)[0]
    fields, outdated = config_fields(config, stored if stored.get("model_type") == config.model_type else None)
    if outdated:
        _warn(f"the config has changed, so the export lacks {', '.join(outdated)}, which vLLM or SGLang may need")
    # Experts that were packed anew come with a config by which all other tensors are floats.
    is_packed_as_source = quantization_config is not None and quantization_config == source.quantization_config
    if source.gave_weights and _has_sizes_of(stored, config):
        entries = entries | _copy_unbuilt(source, stored, config, draft, entries, is_packed_as_source)
    _count_mtp_layers(fields, config, entries, source, stored)
    if is_packed_as_source and source.folder is not None:
        _copy_packing_settings(fields, source.folder, stored, draft)
    if quantization_config is not None and "quantization" in quantization_config:
        write_json(draft / "hf_quant_config.json", quantization_config)  # ModelOpt's own form is read only from here.
    elif quantization_config is not None:
        fields["quantization_config"] = quantization_config
        is_new_fp8 = not is_packed_as_source and quantization_config["quant_method"] == "fp8"
        if is_new_fp8 and config.model_type.startswith("deepseek_v4"):
            fields["expert_dtype"] = "fp8"  # Without this key, vLLM takes the experts for 4-bit ones.
    if auto_map := _copy_model_code(model, config, source, draft):
        fields["auto_map"] = auto_map
    write_json(draft / "config.json", fields)
    for sentence in misreadings(config.get_text_config()):
        _warn(f"only transformers 5 is sure to compute this model rightly. {sentence}")
    if model.can_generate():
        # `save_pretrained` would refuse settings that published models have, such as a temperature without sampling.
        model.generation_config.to_json_file(draft / "generation_config.json", keys_to_pop=["compile_config"])

    if origin is not None and origin_of(origin).name:
        source = origin_of(origin)
    metadata: dict[str, Any] = {"total_size": sum(size for _, size in entries.values())}
    if copies := _write_companions(processing_class, source, config, draft):
        metadata[_COPIES] = copies
    write_json(draft / INDEX, {"metadata": metadata, "weight_map": {key: file for key, (file, _) in entries.items()}})


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _text_part(fields: dict[str, Any]) -> dict[str, Any]:
    return fields.get("text_config") or fields


def _has_sizes_of(stored: dict[str, Any], config: PreTrainedConfig) -> bool:
    """Returns whether tensors that were made for the source's `stored` config fit the model's."""
    sizes = {name: size for name, size in _text_part(stored).items() if name in _SIZES and size is not None}
    return all(getattr(config.get_text_config(), name, size) == size for name, size in sizes.items())


def _copy_unbuilt(
    source: Origin,
    stored: dict[str, Any],
    config: PreTrainedConfig,
    draft: Path,
    entries: Entries,
    is_packed_as_source: bool,
) -> Entries:
    """Copies the source's tensors that the model lacks."""
    if source.folder is None:
        return {}
    try:
        files = Files(unbuilt.weight_files(source.folder))
    except (OSError, ValueError) as error:
        _warn(f"the export has only the tensors that transformers builds, since the source cannot be read: {error}")
        return {}
    with files:
        is_same_class = stored.get("architectures") == config.architectures
        layers = config.get_text_config().num_hidden_layers
        names = unbuilt.unbuilt_names(files.tensors, entries, layers, is_same_class=is_same_class)
        if is_packed_as_source:
            unbuilt.require_packed_mtp(files, source.tensors, layers)
            tensors = unbuilt.as_stored(files, names)
        else:
            tensors = unbuilt.decoded(files, names, _quantization_config(source.folder, stored), config.dtype)
        is_taken = any(draft.parent.glob("model-unbuilt-*"))  # Old and new files lie side by side for a moment.
        return unbuilt.write_copies(tensors, draft, f"-{draft.name[-8:]}" if is_taken else "")


def _quantization_config(source: Path, stored: dict[str, Any]) -> dict[str, Any] | None:
    found = (part.get(key) for part in (stored, _text_part(stored)) for key in PACKING_KEYS[:2])
    return next(filter(None, found), None) or read_json(source / "hf_quant_config.json") or None


def _count_mtp_layers(
    fields: dict[str, Any], config: PreTrainedConfig, entries: Entries, source: Origin, stored: dict[str, Any]
) -> None:
    """Has the config declare no MTP layers if the export has none, since a server would run them unfilled."""
    text = config.get_text_config()
    if any(unbuilt.is_of_mtp(name, text.num_hidden_layers) for name in entries):
        return
    part = _text_part(fields)
    declared = [key for key in _MTP_COUNTS if part.get(key, text.to_dict().get(key))]
    part.update(dict.fromkeys(declared, 0))
    if not declared or not source.gave_weights:
        return
    if source.folder is None:
        _warn(f"the export has no layers for multi-token prediction, since {source.name} has gone")
    elif not _has_sizes_of(stored, config):
        _warn("the export has no layers for multi-token prediction, since the model's sizes are no longer the source's")


def _copy_packing_settings(fields: dict[str, Any], source: Path, stored: dict[str, Any], draft: Path) -> None:
    """Says how the weights are packed, in all the places where the source says it."""
    for part, stored_part in ((fields, stored), (_text_part(fields), _text_part(stored))):
        part.update({key: stored_part[key] for key in PACKING_KEYS if key in stored_part})
    for name in files_in(source, QUANTISER_FILES):
        shutil.copyfile(source / name, draft / name)


def _copy_model_code(model: PreTrainedModel, config: PreTrainedConfig, source: Origin, draft: Path) -> dict[str, Any]:
    """Returns the entries of the config's `auto_map` whose code could be copied."""
    folders = [draft, *filter(None, [source.folder])]
    folders += [Path(inspect.getfile(kind)).parent for kind in type(model).__mro__ if _is_remote(kind)]
    auto_map = getattr(config, "auto_map", None) or {}
    return {
        auto_class: name
        for auto_class, name in auto_map.items()
        if any(copy_code({auto_class: name}, folder, draft) for folder in folders)
    }


def _is_remote(kind: type) -> bool:
    """Returns whether transformers has loaded the class from a model's own code, which it keeps a copy of."""
    return kind.__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME)


def _write_companions(
    processing_class: ProcessingClass | None, source: Origin, config: PreTrainedConfig, draft: Path
) -> dict[str, str]:
    """Writes the tokenizer and the processor, and returns the digests of the files that are copies of the source's."""
    folder = draft.parent
    save_processing_class(processing_class, draft)
    earlier = read_json(folder / INDEX).get("metadata", {}).get(_COPIES, {})
    copies = {name: digest for name, digest in earlier.items() if not (draft / name).exists()}
    # Adapters may have been trained with further tokens, or with another chat template, so their folder comes first.
    for origin in filter(None, (source.adapter_folder, source.folder)):
        copies |= copy_companions(origin, draft, earlier)
    if files_in(draft, TOKENIZER):
        return copies
    remedy = "pass processing_class=tokenizer"
    if files_in(folder, TOKENIZER):
        family = read_json(folder / "config.json").get("model_type", config.model_type)
        if family != config.model_type and not (source.folder and source.folder.samefile(folder)):
            _warn(f"{folder} keeps the tokenizer that it had with a {family} model: to replace it, {remedy}")
    elif source.name and (source.folder is None or source.is_in_hub_cache):
        _warn(f"the export has no tokenizer, since that of {source.name} is not on this machine: {remedy}")
    return copies
