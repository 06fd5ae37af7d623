"""Every use of a private name of transformers, each behind a public one of ours.

An override that transformers no longer calls would fail in silence: `Trainer` would go back to clipping by one rank's
norm, for one. So each name is checked before it is relied on.
"""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor, nn

from .lookup import require


def use_experts_implementation(config: Any, name: str) -> None:
    require("transformers", config, "_experts_implementation")
    config._experts_implementation = name


def gated_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """Returns the function that `experts` apply between their two projections."""
    require("transformers", experts, "_apply_gate")
    return experts._apply_gate


def keys_not_saved(model: Any) -> set[str]:
    require("transformers", model, "_keys_to_ignore_on_save")
    return set(model._keys_to_ignore_on_save or ())


def has_loaded_weights(model: nn.Module) -> bool:
    """Returns whether `from_pretrained` has filled `model`. A model from `from_config` has a `name_or_path` too."""
    return "_weight_conversions" in vars(model)


def commit_of(config: object) -> str | None:
    """Returns the revision on the hub that `config` came from. transformers 5.17 records it, and 5.27 does not."""
    return getattr(config, "_commit_hash", None)


def classes_by_config(model_class: Any) -> Any:
    """Returns the model classes that an auto class stands for, or None if `model_class` is a model class itself."""
    if issubclass(model_class, transformers.PreTrainedModel):
        return None
    require("transformers", model_class, "_model_mapping")
    return model_class._model_mapping


def built_plainly(model_class: Any, config: Any) -> Any:
    """Returns a model of `config` that uses no kernel which must be installed, or which comes from the hub."""
    require("transformers", model_class, "_from_config")
    return model_class._from_config(config, attn_implementation="eager", experts_implementation="eager")


def mark_as_loaded(parameter: nn.Parameter) -> None:
    """Keeps transformers from drawing new values for a parameter that it has not loaded itself."""
    vars(parameter)["_is_hf_initialized"] = True


def with_own_loading(model_class: Any, fill: Callable[..., None]) -> Any:
    """Returns a subclass whose `from_pretrained` builds a `model_class` on the meta device, and has `fill` fill it.

    `fill(model, files, load_config, load_state)` must call `load_state` once, with a state dict for transformers to
    load. That returns the set of missing names, from which `fill` removes those that it loads itself.
    """
    require("transformers", model_class, "_load_pretrained_model")

    def load(model: Any, state: Any, files: list[str], load_config: Any, *args: Any, **kwargs: Any) -> Any:
        model.__class__ = model_class
        results = []

        def load_state(local_state: dict[str, Any]) -> set[str]:
            results.extend(model_class._load_pretrained_model(model, local_state, files, load_config, *args, **kwargs))
            return results[0].missing_keys

        fill(model, files, load_config, load_state)
        return tuple(results)

    # transformers looks a model's rules up by its class's name and module.
    members = {"_load_pretrained_model": staticmethod(load), "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


_Base: Any = transformers.Trainer if TYPE_CHECKING else object


class TrainerOverrides(_Base):
    """Hands the private methods of `Trainer` that assume replicated parameters to methods of a subclass."""

    _has_exported = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", transformers.Trainer, *OVERRIDDEN_IN_TRAINER)
        super().__init__(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self._clip_all_ranks(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self._clip_all_ranks(float("inf")) if grad_norm is None else grad_norm

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # Every rank must take part in the export, but transformers 5.17 calls `_save` only on the rank that writes.
        self._export(output_dir or self.args.output_dir, is_checkpoint=_internal_call and output_dir is not None)
        self._has_exported = True
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            self._has_exported = False

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._has_exported:
            self._export(output_dir or self.args.output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_run(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._resume_model(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._resume_run(checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)


class BatchOverrides(_Base):
    """Lets a subclass take further columns from the data set to the step, past the private methods on their way."""

    _further_columns: tuple[str, ...] = ()

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        require("transformers", self, "_signature_columns")
        self._signature_columns: Any = list(dict.fromkeys([*self._signature_columns, *self._further_columns]))

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        collator = self.data_collator
        self.data_collator: Any = self._wrap_collator(collator)
        try:
            return super()._get_dataloader(*args, **kwargs)
        finally:
            self.data_collator = collator

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self._finish_inputs(super()._prepare_inputs(inputs))


class LoggingOverrides(_Base):
    """Gives a subclass a context around the logging of a step's loss, at which `Trainer` has all ranks meet."""

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", self, "_globalstep_last_logged")
        logs = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        with self._while_logging_step() if logs else nullcontext():
            super()._maybe_log_save_evaluate(*args, **kwargs)


OVERRIDDEN_IN_TRAINER = [
    name
    for overrides in (TrainerOverrides, BatchOverrides, LoggingOverrides)
    for name, member in vars(overrides).items()
    if callable(member) and re.match("_[a-z]", name)
]
