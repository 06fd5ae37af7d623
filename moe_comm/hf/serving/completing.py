"""Turning a draft that holds a model's tensors into a whole export."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..replacing import INDEX


def complete(
    model: PreTrainedModel,
    draft: Path,
    entries: dict[str, tuple[str, int]],
    dtype: torch.dtype,
    *,
    is_untied: bool = False,
    quantization_config: dict[str, Any] | None = None,
) -> None:
    """Writes all of an export but the model's own tensors. One rank calls it, once those are in `draft`.

    Args:
        model: Gives the config and the source. It need have no values.
        draft: The folder that is being written.
        entries: The file and the size in bytes of each tensor that was written.
        dtype: What the tensors were written in, unless they are packed.
        is_untied: Whether the head was written as a tensor of its own, though the model's config ties it.
        quantization_config: What the config says of the packed tensors, if there are any.
    """
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype
    if is_untied:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    if quantization_config is not None:
        config.quantization_config = quantization_config
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)
    files = {key: file for key, (file, _) in entries.items()}
    size = sum(size for _, size in entries.values())
    (draft / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2))
