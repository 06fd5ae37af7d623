"""Makes a transformers router choose given experts. It still computes their gates, in its family's own way."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from .._compat.tensors import assert_async
from ..layer.base import ExpertLayer

_current: ContextVar["_GivenTopK | None"] = ContextVar("moe_comm_given_top_k", default=None)


class _GivenTopK(TorchFunctionMode):
    """Makes a `topk` over the experts return the given ids.

    Routers differ in their scores and their normalisation, but nearly all choose by one such call.
    """

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        self.ids = ids
        self.was_asked = False
        self._num_experts = num_experts
        self._masked: Tensor | None = None
        self._unmasked: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.masked_fill, Tensor.masked_fill):
            self._masked, self._unmasked = result, args[0]
        is_choice = function in (torch.topk, Tensor.topk) and args[0].shape[-1] == self._num_experts
        if not is_choice or result.indices.shape[-1] != self.ids.shape[1] or result.indices.numel() != self.ids.numel():
            return result
        self.was_asked = True
        indices = self.ids.clamp(min=0).view(result.indices.shape)
        # A router that limits its groups masks the others' scores, and the given experts may be among those.
        scores: Any = self._unmasked if args[0] is self._masked else args[0]
        return type(result)((scores.gather(-1, indices), indices))


def steer(block: nn.Module, layer: ExpertLayer, choose: Callable[[Tensor], Tensor | None]) -> list[RemovableHandle]:
    """Hooks `block`, so that its router takes the ids that `choose` gives.

    `choose` takes the block's input, and returns ids `[tokens, k]`, or None to leave the router alone.
    """

    @torch.compiler.disable
    def begin(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        ids = choose(args[0] if args else kwargs["hidden_states"])
        if ids is not None:
            assert_async(((ids < 0) == (ids[:, :1] < 0)).all(), "moe_comm: a route has -1 beside an expert")
            _current.set(_GivenTopK(ids, layer.num_experts).__enter__())

    @torch.compiler.disable
    def end(*_: object) -> None:
        if (mode := _current.get()) is not None:
            mode.__exit__(None, None, None)
            _current.set(None)

    @torch.compiler.disable
    def before_experts(_: nn.Module, args: tuple) -> tuple | None:
        if (mode := _current.get()) is None:
            return None
        end()
        x, ids, *rest = args
        if not mode.was_asked:
            raise ValueError(
                f"{type(block).__name__} cannot replay routes of {mode.ids.shape[1]} experts: it takes "
                f"{ids.shape[-1]}, or does not choose them by topk"
            )
        given = mode.ids.view(ids.shape)
        assert_async((ids == given.clamp(min=0)).all(), "moe_comm: the router changed the ids after its topk")
        return x, given, *rest

    return [
        block.register_forward_pre_hook(begin, with_kwargs=True),
        layer.register_forward_pre_hook(before_experts, prepend=True),
        block.register_forward_hook(end, always_call=True),
    ]
