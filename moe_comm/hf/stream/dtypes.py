"""Which dtype each tensor is handed over in."""

import re
from collections.abc import Mapping
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from ..._compat.published_files import keys_kept_in_fp32
from ..formats.files import Files, StoredTensor, main_dtype
from ..serving.origin import origin_of
from ..serving.unbuilt import weight_files
from ..source import source_of
from .weights import Weight

#: A dtype, or "model" for those that the model holds, or None for those of the files that it was loaded from.
Dtype = torch.dtype | Literal["model"] | None


def check_dtype(dtype: object) -> None:
    if dtype not in (None, "model") and not (isinstance(dtype, torch.dtype) and _is_plain_float(dtype)):
        raise ValueError(
            f"dtype must be None, 'model' or a floating torch.dtype of 16 bits or more, not {dtype!r}: for fewer bits, "
            "use expert_format"
        )


def stored_tensors(model: nn.Module) -> dict[str, StoredTensor]:
    """Describes the tensors that `model` was loaded from, by moe_comm or by transformers, as far as they are known."""
    if (source := source_of(model)) is not None:
        return source.tensors
    origin = origin_of(model)
    if not origin.gave_weights or origin.folder is None:
        return {}
    try:
        with Files(weight_files(origin.folder)) as files:
            return files.tensors
    except (OSError, ValueError):  # The model can be saved without its source, in its own dtypes.
        return {}


class Dtypes:
    """The dtypes for the `weights` of `model`, whose source has the tensors `stored`."""

    def __init__(
        self, wanted: Dtype, model: PreTrainedModel, weights: Mapping[str, Weight], stored: Mapping[str, StoredTensor]
    ) -> None:
        self._model, self._stored = model, stored
        self._usual_in_model = main_dtype(StoredTensor(name, each.dtype, each.shape) for name, each in weights.items())
        self._usual_in_source = main_dtype(stored.values()) if stored else None
        self._wanted = "model" if wanted is None and self._usual_in_source is None else wanted
        #: What most tensors have, and the config names.
        self.usual = self._usual_in_model
        if self._wanted != "model":
            self.usual = self._wanted or self._usual_in_source or self.usual

    def of(self, name: str, weight: Weight, published_name: str) -> torch.dtype:
        if weight.keeps_dtype or self._wanted == "model":
            return weight.dtype
        stored = self._stored.get(published_name)
        in_source = stored.dtype if stored is not None and _is_plain_float(stored.dtype) else None
        is_kept = any(re.search(key, name) for key in keys_kept_in_fp32(self._model, self.usual))
        if self._wanted is None and in_source is not None:
            # In a model that is all fp32, no weight has been singled out, and the source says what each needs.
            is_kept = is_kept and self._usual_in_model != torch.float32
            return torch.float32 if is_kept and weight.dtype == torch.float32 else in_source
        is_kept = is_kept or in_source == torch.float32 != self._usual_in_source
        return torch.float32 if is_kept and weight.dtype == torch.float32 else self.usual


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize >= 2
