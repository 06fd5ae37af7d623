"""Every use of a private name of TRL. Nothing here imports it, since most users of transformers do not have it."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from .lookup import require

NamedWeights = Iterator[tuple[str, Tensor]]

#: The methods that read a model's parameters for a server: each one's module, class and name.
_SENDERS = (
    ("trl.generation.vllm_generation", "VLLMGeneration", "_iter_named_params"),
    ("trl.generation.vllm_client", "VLLMClient", "update_model_params"),
    ("trl.trainer.async_grpo_trainer", "AsyncGRPOTrainer", "_streaming_iter"),
    ("trl.experimental.async_distillation.async_distillation_trainer", "AsyncDistillationTrainer", "_streaming_iter"),
)


def imported_senders() -> Iterator[tuple[type, str]]:
    """Yields the class and the name of each method that sends weights, among the modules that have been imported."""
    for module, name, method in _SENDERS:
        owner = getattr(sys.modules.get(module), name, None)
        if owner is not None and hasattr(owner, method):
            yield owner, method


def read_weights_from(generation: Any, source: Callable[[], NamedWeights]) -> None:
    """Has a `VLLMGeneration` call `source`, on every rank, whenever it sends the model's weights."""
    require("trl", generation, "_iter_named_params")
    generation._iter_named_params = source


def announce_weights(transfer: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Replaces the list of tensors that a `WeightTransferClient` tells the server to expect."""
    require("trl", transfer, "_weight_update_info")
    listed = dict(weights)
    transfer._weight_update_info |= {
        "names": list(listed),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in listed.values()],
        "shapes": [list(tensor.shape) for tensor in listed.values()],
    }


def sends_adapters_alone(trainer: Any) -> bool:
    """Whether `trainer` sends a server its adapter's files, in place of the merged weights."""
    generation = getattr(trainer, "vllm_generation", None)
    return bool(getattr(generation, "lora_sync", False) or getattr(trainer, "_lora_sync", False))


class AsyncTrainerOverrides:
    """Hands the private method by which TRL's asynchronous trainers read the weights to a method of a subclass."""

    _weights_for_server: Callable[[], NamedWeights]

    def _streaming_iter(self) -> NamedWeights:
        return self._weights_for_server()


class GrpoOverrides:
    """Hands the two private methods of `GRPOTrainer` that see a rollout before its loss to methods of a subclass."""

    _scoring: Callable[[Any, Tensor], AbstractContextManager]
    _finish_rollout: Callable[[Callable[[], dict[str, Any]]], dict[str, Any]]

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        return self._finish_rollout(lambda: stock._generate_and_score_completions(*args, **kwargs))

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        stock: Any = super()
        with self._scoring(model, attention_mask[:, -logits_to_keep:]):
            return stock._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )


def require_overridden(trainer: Any, overrides: type) -> None:
    """Raises unless the class of TRL's that `trainer` derives from has the methods that `overrides` replaces."""
    methods = [name for name, member in vars(overrides).items() if inspect.isfunction(member)]
    require("trl", super(overrides, trainer), *methods)
