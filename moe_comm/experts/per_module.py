"""Experts that are any modules.

They run in the model's own autograd graph, so hooks, wrappers and tensors from outside all work as they do for any
module. Autograd therefore computes the gradients, and the backward methods here only collect what it has found.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn

from .._util.derivatives import scale_gradient
from ..kernels import ExpertInput


class Autograd(Protocol):
    """The way into the model's graph from a pass that is otherwise written by hand."""

    def record(self, function: Callable[[Tensor, Tensor], Tensor], rows: ExpertInput) -> Tensor:
        """Calls `function` on the gathered rows and their gates, under autograd, and returns its result detached."""

    def gradients(self) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the rows and the gates of the function that autograd has just differentiated."""


class ModuleExperts:
    """Implements `LocalExperts` by calling each expert's module on its rows.

    Args:
        scale: Multiplies the gradients of the modules' parameters.
        autocast: The dtype of the autocast that the layer was called under. The pass itself runs without one.
    """

    def __init__(
        self, modules: Sequence[nn.Module], scale: float, autocast: torch.dtype | None, autograd: Autograd
    ) -> None:
        self._modules = modules
        self._scale = scale
        self._autocast = autocast
        self._autograd = autograd

    def forward(self, rows: ExpertInput) -> tuple[Tensor, None]:
        offsets = [0, *rows.offsets.tolist(), len(rows.gather_index)]  # Modules need their sizes on the host.
        counts = [end - start for start, end in itertools.pairwise(offsets)]
        # The graph keeps `call_modules`, which therefore must not refer to `self`, and through it back to the graph.
        modules, scale, autocast = self._modules, self._scale, self._autocast

        def call_modules(tokens: Tensor, gates: Tensor) -> Tensor:
            # The gradient is scaled on its way into the modules, and scaled back on its way out of them.
            # Unlike `split`, the unsafe split lets a module change its rows in place.
            *parts, padding = scale_gradient(tokens, 1 / scale).unsafe_split_with_sizes(counts)
            # Idle experts run too, on no rows, so that their gradients are zeros and not None.
            with torch.autocast(tokens.device.type, autocast) if autocast else nullcontext():
                results = [_checked(module, module(part), part) for module, part in zip(modules, parts, strict=True)]
            return (scale_gradient(torch.cat([*results, padding]), scale) * gates[:, None]).to(tokens.dtype)

        return self._autograd.record(call_modules, rows), None

    def input_gradients(
        self,
        rows: ExpertInput,
        activations: Tensor | None,
        grad: ExpertInput,
        *,
        for_tokens: bool,
        defer: bool,
        is_last: bool,
    ) -> tuple[Tensor, Tensor]:
        return self._autograd.gradients()

    def weight_gradients(self) -> list[Tensor | None]:
        return []  # Autograd has delivered them to the parameters.


def _checked(module: nn.Module, result: object, rows: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != rows.shape:
        found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise ValueError(
            f"an expert must return a tensor shaped like its input, {list(rows.shape)}, "
            f"but {type(module).__name__} returned {found}"
        )
    return result
