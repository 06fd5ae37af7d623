"""Makes a transformers router choose given experts. It still computes their gates, in its family's own way."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..._compat.tensors import assert_async
from ...layer.base import ChooseRoutes, ExpertLayer
from ...routing.routing import missing_routes
from ..discovery import has_experts_interface

#: ZAYA's and LongCat's routers can also choose no expert, by further ids. These attributes count all their choices.
_CHOICES = ("num_router_classes", "n_routed_experts")

#: The choice as the last of several nested modes has left it, so that a recording sees what is being replayed.
_latest_choice: ContextVar[Tensor] = ContextVar("moe_comm_latest_choice")


def block_of(experts: nn.Module, model: nn.Module) -> nn.Module:
    """Returns the module that holds the router beside `experts`, and beside any of PEFT's wrappers around them."""
    path = next(path for path, module in model.named_modules() if module is experts)
    return model.get_submodule(path.replace(".base_layer", "").rpartition(".")[0])


def router_sizes(block: nn.Module, num_experts: int) -> tuple[int, int | None]:
    """Returns how many choices the router in `block` has, and how many it takes."""

    def numbers(*names: str) -> list[int]:
        found = [vars(module).get(name) for module in block.modules() for name in names]
        return [number for number in found if isinstance(number, int)]

    return max([num_experts, *numbers(*_CHOICES)]), next(iter(numbers("top_k")), None)


class _Choice(TorchFunctionMode):
    """Puts the given ids in the place of a router's choice.

    Routers differ in their scores and their normalisation, but nearly all choose by one `topk` over the experts.
    DeepSeek-V4's first layers look the token up in one of the `tables` instead. Without ids, the mode only watches.
    """

    def __init__(self, ids: Tensor | None, choices: int, tables: list[Tensor]) -> None:
        self.chosen: Tensor | None = None
        self.top_k = None if ids is None else ids.shape[1]
        self._given = None if ids is None else (ids, missing_routes(ids)[:, None])
        self._choices = choices
        self._tables = tables
        self._masked: Tensor | None = None
        self._unmasked: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.masked_fill, Tensor.masked_fill):
            self._masked, self._unmasked = result, args[0]
        elif function in (torch.topk, Tensor.topk) and args[0].shape[-1] == self._choices:
            indices = self._replaced(result.indices)
            if indices is not result.indices:
                # A router that limits its groups masks the others' scores, and the given experts may be among those.
                scores: Any = self._unmasked if args[0] is self._masked else args[0]
                return type(result)((scores.gather(-1, indices), indices))
        elif function is Tensor.__getitem__ and any(args[0] is table for table in self._tables):
            return self._replaced(result)
        return result

    def _replaced(self, own: Tensor) -> Tensor:
        if self._given is not None:
            ids, is_missing = self._given
            if own.shape[-1] != ids.shape[1] or own.numel() != ids.numel():
                return own
            own = own.reshape(ids.shape).where(is_missing, ids).view(own.shape)
        self.chosen = own
        _latest_choice.set(own)
        return own


class _SparseMixerChoice(_Choice):
    """Steers Phi-MoE's router, which takes one expert after the other.

    For each, it takes the `max` of the scores, and masks those that are far below it. In training, it then draws from
    the rest by a `max` without `keepdim`. A `scatter` takes the chosen expert out of the next round.
    """

    _column = 0
    _has_masked = False

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        assert self._given is not None
        ids, is_missing = self._given
        given = ids[:, self._column : self._column + 1]
        if function is Tensor.masked_fill and ids.shape[1] == 2:
            self._has_masked = True
            is_given = (torch.arange(self._choices, device=ids.device) == given) & ~is_missing
            return function(args[0], args[1] & ~is_given, *args[2:])
        result = function(*args, **(kwargs or {}))
        if function is torch.scatter:
            self._column, self._has_masked = 1, False
        elif function is Tensor.max and ids.shape[1] == 2 and (result.indices.dim() == 1 or not self._has_masked):
            indices = result.indices.view(given.shape).where(is_missing, given).view(result.indices.shape)
            return type(result)((result.values, indices))
        elif function is torch.concat and ids.shape[1] == 2 and not result.is_floating_point():
            self.chosen = result
        return result


class _ModeAroundRouter:
    """Holds a mode from before a block's router runs until its experts do."""

    def __init__(self) -> None:
        self._mode: _Choice | None = None

    def enter(self, mode: _Choice) -> None:
        self._mode = mode.__enter__()

    def leave(self) -> _Choice | None:
        mode, self._mode = self._mode, None
        if mode is not None:
            mode.__exit__(None, None, None)
        return mode

    def hook(
        self, block: nn.Module, experts: nn.Module, begin: Callable[[Tensor], None], end: Callable[..., None]
    ) -> list[RemovableHandle]:
        # In Gemma 4, the block is the decoder layer, whose own hooks are outside its checkpoint.
        first = getattr(block, "router", block) if hasattr(block, "gradient_checkpointing") else block

        @torch.compiler.disable
        def before_router(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            begin(args[0] if args else kwargs["hidden_states"])

        @torch.compiler.disable
        def before_experts(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            end(self.leave(), *args, *kwargs.values())

        @torch.compiler.disable
        def after_block(*_: object) -> None:
            self.leave()

        return [
            first.register_forward_pre_hook(before_router, with_kwargs=True),
            experts.register_forward_pre_hook(before_experts, with_kwargs=True, prepend=True),
            block.register_forward_hook(after_block, always_call=True, prepend=True),
        ]


def steer(block: nn.Module, layer: ExpertLayer, choose: ChooseRoutes) -> list[RemovableHandle]:
    """Hooks `block`, so that its router takes the routes that `choose` gives for the block's input."""
    choices, _ = router_sizes(block, layer.num_experts)
    has_mixer = any(type(child).__name__ == "PhimoeTopKRouter" for child in block.modules())
    kind = _SparseMixerChoice if has_mixer else _Choice
    around, failures = _ModeAroundRouter(), []

    def begin(x: Tensor) -> None:
        try:
            if (routes := choose(x, None)) is not None:
                ids = routes.ids.long()
                assert_async(((ids < 0) == (ids[:, :1] < 0)).all(), "moe_comm: a route has -1 beside an expert")
                tables = [table for table in block.buffers() if table.dim() == 2 and not table.is_floating_point()]
                around.enter(kind(ids, choices, tables))
        except (RuntimeError, ValueError) as failure:
            failures.append(failure)  # The other ranks can be told only where they wait, which is in the layer.

    def end(mode: _Choice | None, x: Tensor, ids: Tensor, *_: object) -> None:
        if mode is not None and mode.chosen is None:
            failures.append(
                ValueError(
                    f"{type(block).__name__} cannot replay routes of {mode.top_k} experts: it takes {ids.shape[-1]}, "
                    "or does not choose them by topk"
                )
            )
        if failures:
            layer.report_failure(failures.pop(), x)
        if mode is not None and mode.chosen is not None:
            chosen = mode.chosen.view(ids.shape)
            is_followed = (ids == chosen) | (chosen >= layer.num_experts)
            assert_async(is_followed.all(), "moe_comm: the router changed the ids after its topk")

    return around.hook(block, layer, begin, end)


def watch(block: nn.Module, experts: Any, note: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """Has `note` called with the choices of the router in `block`. `experts` are converted, or not."""
    choices, _ = router_sizes(block, experts.num_experts)
    is_given_ids = isinstance(experts, ExpertLayer) or has_experts_interface(experts)
    if is_given_ids and choices == experts.num_experts:

        @torch.compiler.disable
        def after_experts(_: nn.Module, args: tuple, kwargs: dict[str, Any], __: object) -> None:
            note([*args, *kwargs.values()][1])

        return [experts.register_forward_hook(after_experts, with_kwargs=True)]

    # Experts never see the ids that choose none of them, and a stock Llama 4's see no ids, so the `topk` is watched.
    around = _ModeAroundRouter()
    return around.hook(
        block,
        experts,
        begin=lambda _: around.enter(_Choice(None, choices, [])),
        end=lambda *_: note(_latest_choice.get().flatten(0, -2)),
    )
