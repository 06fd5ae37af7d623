"""Describing a config's model for `cost step`, by having transformers build it without weights."""

import contextlib
import copy
import difflib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from .._compat.transformers import built_plainly
from ..pricing.limits import MOST_BUILDING_CALLS
from ..pricing.model import Architecture
from .anatomy import describe
from .configs import concrete_class, default_class, family_option
from .conversion import experts_in, problem_with_experts
from .formats.settings import format_of_experts, take_settings


def read_config(settings: dict[str, Any]) -> transformers.PreTrainedConfig:
    """Returns the config that `from_pretrained` makes of a parsed config.json. It runs none of the model's own code."""
    with tempfile.TemporaryDirectory() as folder, _quietly():
        # Only transformers' reader of files knows all that older releases have written.
        Path(folder, transformers.CONFIG_NAME).write_text(json.dumps(settings))
        with _failing_as("read it"):
            renaming = family_option(folder)
        family = renaming.get("model_type", settings["model_type"])
        if family not in transformers.CONFIG_MAPPING:
            raise ValueError(_unknown_family(family))
        with _failing_as("read it"):
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **renaming)


def architecture_of(config: transformers.PreTrainedConfig, model_class: Any = None) -> Architecture:
    """Returns what `model_class` makes of `config`. By default, the class is the one that `from_pretrained` loads.

    Raises:
        ValueError: If transformers cannot build the model, or it has experts that `convert` refuses.
    """
    config = copy.deepcopy(config)
    with _quietly(), _failing_as("build it"):
        quantisation = take_settings(config)
        model = _on_meta_device(config, model_class)
    experts = experts_in(model)
    if problem := problem_with_experts(model, experts):
        raise ValueError(f"moe_comm cannot convert {type(model).__name__}: {problem}")
    expert_dtype = getattr(config.get_text_config(decoder=True), "expert_dtype", None)
    return describe(model, experts)._replace(stored_format=format_of_experts(quantisation, expert_dtype))


def _on_meta_device(config: transformers.PreTrainedConfig, model_class: Any) -> transformers.PreTrainedModel:
    # A config that has no class with a head, as an encoder's has not, stands for the bare model.
    model_class = concrete_class(model_class or default_class(config) or transformers.AutoModel, config, "the config")
    model_class = next(kind for kind in model_class.__mro__ if not kind.__module__.startswith("torch."))  # FSDP's goes.
    text_config = config.get_text_config(decoder=True)
    if not isinstance(config, model_class.config_class) and isinstance(text_config, model_class.config_class):
        config = text_config
    with torch.device("meta"), _Sketching():
        return built_plainly(model_class, config)


class _Sketching(TorchFunctionMode):
    """Stops a model that would take too long to build, and skips initialisation, which is slow on the meta device."""

    calls = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.calls += 1
        if self.calls > MOST_BUILDING_CALLS:
            raise ValueError(f"it takes more than {MOST_BUILDING_CALLS:,} calls of torch, which is the limit")
        if getattr(function, "__module__", None) == torch.nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keeps back transformers' advice about running a model, since this one never runs."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def _failing_as(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A wrong value raises whatever the line that first uses it raises.
        cause = " ".join(str(error).split())[:500]
        hint = ". A key that the model needs may be null, or missing" if "NoneType" in cause else ""
        raise ValueError(f"transformers cannot {task} ({type(error).__name__}: {cause}){hint}") from error


def _unknown_family(family: str) -> str:
    near = difflib.get_close_matches(family[:100], transformers.CONFIG_MAPPING.keys(), n=3, cutoff=0.8)
    hint = f" (similar names: {', '.join(near)})" if near else ""
    return (
        f"transformers {transformers.__version__} has no family {family[:100]!r}{hint}, and a model's own code is "
        "never run. A newer transformers may have it"
    )
