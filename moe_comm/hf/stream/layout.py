"""Going from the names and shapes that transformers computes with to those of a model's published files."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightTransform, revert_weight_conversion

from ..._compat.published_files import loaded_by, rules_of_load
from ...parallel.discovery import plain_name


class FileLayout:
    """Undoes what transformers does to a checkpoint as it loads it, a few tensors at a time.

    `shapes` has the whole shape that each tensor should have, which some rules look up.
    """

    def __init__(self, model: PreTrainedModel, shapes: Mapping[str, Sequence[int]]) -> None:
        rules = rules_of_load(model)
        if rules is None:
            rules = _rules_of_family(model)
        self._converters = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightConverter)]
        self._model = loaded_by(rules, model.config, lambda name: torch.empty(shapes[name], device="meta"))

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Returns `names` in the smallest groups that can be converted, as the files may join several tensors."""
        by_result = defaultdict(list)
        for name in names:
            matches = (converter.rename_source_key(name) for converter in self._converters)
            by_result[next((result for result, pattern in matches if pattern is not None), name)].append(name)
        return list(by_result.values())

    def published(self, group: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the files' tensors for one group. They may be views of it."""
        return revert_weight_conversion(self._model, group)


def stock_class_of(model: PreTrainedModel) -> type[PreTrainedModel]:
    """Returns the class of transformers that `model` is of, without the subclasses of FSDP or the user."""
    kinds = type(model).__mro__
    stock = (kind for kind in kinds if kind.__module__.startswith("transformers.models."))
    return next(stock, next(kind for kind in kinds if not issubclass(kind, FSDPModule)))


def _rules_of_family(model: PreTrainedModel) -> list[WeightTransform]:
    """Returns the rules by which transformers saves a model that was never loaded."""
    inner = {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}
    # transformers finds rules by the classes and the names of these modules, which FSDP and wrappers change.
    if any(isinstance(module, FSDPModule) or plain_name(name) != name for name, module in inner.items()):
        with torch.device("meta"):
            model = stock_class_of(model)(copy.deepcopy(model.config))
    return [
        rule for rule in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(rule, PrefixChange)
    ]
