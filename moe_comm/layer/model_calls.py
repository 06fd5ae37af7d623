"""Tells which runs of a layer belong to the latest call of a model, so that `aux_loss` can add up their losses.

A layer may run several times in one call, as in a looped transformer. So each module that holds a layer with a router
loss has a pair of hooks, which note when its calls begin and end. A module gets them when such a layer is put into it,
or when it is given to `parallelize`, `aux_loss` or `attach_aux_loss`. Since `model.forward(x)` runs no hooks, the
outermost of these modules also has its `forward` method watched.
"""

import functools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import is_in_backward
from .._compat.modules import WRAPPER_NAMES
from ..routing.router_loss import RouterLoss, clock
from .base import ExpertLayer
from .watched_forward import WatchedForward, is_watched

_ATTRIBUTE = "_moe_comm_calls"
_by_number: weakref.WeakValueDictionary[int, "_Calls"] = weakref.WeakValueDictionary()


class _Call(NamedTuple):
    """The ticks of `clock` between which a module's call ran."""

    began: int = 0
    ended: float = 0


class _Calls:
    """Notes the calls of one module, and tells the layers inside it to keep their losses during each."""

    def __init__(self) -> None:
        self.losses: dict[RouterLoss, bool] = {}  # with whether the layer has static shapes
        self.latest = _Call()
        self._under_way: list[int] = []  # when each began, since a module may call itself
        self.is_model = False  # whether the module was given to `parallelize` or `attach_aux_loss`
        self.number = next(clock)  # A compiled graph finds this object by its number.
        _by_number[self.number] = self

    def __reduce__(self) -> tuple:
        """A copy has not been called yet, and has a number of its own."""
        return _Calls, (), {"losses": self.losses, "is_model": self.is_model}

    @torch.compiler.disable
    def begin(self, *_: object) -> None:
        if is_in_backward():  # A recomputation is not a call of its own.
            return
        # torch runs no hook after a KeyboardInterrupt. Such a call is over at the latest when its losses were used.
        if self._under_way and any(loss.was_used_since(self._under_way[0]) for loss in self.losses):
            self._under_way.clear()
        self._under_way.append(next(clock))
        self.latest = _Call(self._under_way[-1], math.inf)
        for loss in self.losses:
            loss.open_calls[self] = self._under_way[0]

    @torch.compiler.disable
    def end(self, *_: object) -> None:
        if is_in_backward() or not self._under_way:
            return
        self.latest = _Call(self._under_way.pop(), next(clock))
        if not self._under_way:
            for loss in self.losses:
                loss.open_calls.pop(self, None)

    def begin_unless_in_graph(self, module: nn.Module, *_: object) -> None:
        if not _is_compiled_whole(module):
            self.begin()
        elif self.is_model and (figures := _attached_figures(module)):
            _mark_call(figures, self.number, True)

    def end_unless_in_graph(self, module: nn.Module, *_: object) -> None:
        if not _is_compiled_whole(module):
            self.end()
        elif self.is_model and (figures := _attached_figures(module)):
            _mark_call(figures, self.number, False)


@torch.library.custom_op("moe_comm::mark_call", mutates_args=("figures",))
def _mark_call(figures: list[Tensor], number: int, has_begun: bool) -> None:
    """Notes a call from inside its graph. Claiming to change the `figures` keeps it in order with the layers."""
    if (calls := _by_number.get(number)) is None:
        return
    if has_begun:
        calls.begin()
    else:
        calls.end()


def _attached_figures(module: nn.Module) -> list[Tensor]:
    """Returns the tensors in which the compiled layers of `module` add up their attached losses."""
    losses = [part.router_loss for part in module.modules() if isinstance(part, ExpertLayer)]
    return [loss.compiled.data for loss in losses if loss.scale is not None and loss.compiled is not None]


class _Hooks(NamedTuple):
    """What a module keeps of its hooks."""

    calls: _Calls
    handles: list[RemovableHandle]
    can_be_traced: bool


def _is_compiled_whole(module: nn.Module) -> bool:
    """Whether `module` is being traced into one graph, which its hooks must not break."""
    if not torch.compiler.is_compiling():
        return False
    return all(part.compiles_whole() for part in module.modules() if isinstance(part, ExpertLayer))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _calls_of(module: nn.Module) -> _Calls | None:
    hooks = vars(module).get(_ATTRIBUTE)
    return None if hooks is None else hooks.calls


def _watch(module: nn.Module, losses: Mapping[RouterLoss, bool], shared: _Calls | None = None) -> None:
    """Adds `losses` to those that follow the calls of `module`, and gives it hooks if it has none that suit them."""
    hooks = vars(module).get(_ATTRIBUTE)
    calls = (shared or _Calls()) if hooks is None else hooks.calls
    calls.losses.update(losses)
    # A layer with variable shapes breaks the graph anyway, so the compiler need not even look at the hooks around it.
    must_be_traced = any(losses.values())
    if hooks is not None:
        if hooks.can_be_traced or not must_be_traced:
            return
        for handle in hooks.handles:
            handle.remove()
    handles = []
    if _has_forward(module) or not isinstance(module, nn.ModuleList | nn.ModuleDict):
        begin = calls.begin_unless_in_graph if must_be_traced else calls.begin
        end = calls.end_unless_in_graph if must_be_traced else calls.end
        handles.append(module.register_forward_pre_hook(begin, prepend=True))
        handles.append(module.register_forward_hook(end, always_call=True))
    vars(module)[_ATTRIBUTE] = _Hooks(calls, handles, must_be_traced)


def _watch_forward(module: nn.Module) -> None:
    """Watches the `forward` method of a module that has hooks, unless somebody else has replaced that method."""
    calls = _calls_of(module)
    if calls is not None and _has_forward(module) and "forward" not in vars(module):
        vars(module)["forward"] = WatchedForward(module, calls.begin_unless_in_graph, calls.end_unless_in_graph)


def _watch_layer(module: nn.Module, layer: ExpertLayer) -> None:
    _watch(module, {layer.router_loss: layer.dispatch.max_tokens is not None})


def expect_router_loss(layer: ExpertLayer) -> None:
    """Has the modules that a new layer is put into watch their calls, even if they are never parallelized."""
    layer.router_loss.is_expected = True
    _watch_new_holders()


@functools.cache
def _watch_new_holders() -> None:
    """torch tells a module nothing when it gets a parent, so this one hook has to be process-wide."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # The compiler traces this when a forward pass slices a list of layers. `aux_loss` looks through DDP.
    if child is None or torch.compiler.is_compiling() or isinstance(parent, DistributedDataParallel):
        return
    if (calls := _calls_of(child)) is not None:
        # A call of a compiled wrapper counts as one of its module, whose own hooks may be inside the graph.
        _watch(parent, calls.losses, shared=calls if name in WRAPPER_NAMES else None)
    if isinstance(child, ExpertLayer) and child.router_loss.is_expected:
        _watch_layer(parent, child)
    elif calls is None:
        return
    if _has_forward(parent):
        for part in filter(is_watched, child.modules()):
            del vars(part)["forward"]
        if name not in WRAPPER_NAMES:
            _watch_forward(parent)


def _layers_and_holders(model: nn.Module) -> Iterator[tuple[str, ExpertLayer, list[nn.Module]]]:
    """Yields each layer that has router losses, with the modules that hold it, from `model` inwards."""
    modules = dict(model.named_modules())
    for name, layer in modules.items():
        if isinstance(layer, ExpertLayer) and layer.router_loss.is_expected:
            parts = name.split(".") if name else []
            yield name, layer, [modules[".".join(parts[:depth])] for depth in range(len(parts))]


def watch_calls_of(model: nn.Module) -> None:
    """Gives the hooks to the modules that lack them, because a layer was put into a part that they held already."""
    is_new = _calls_of(model) is None
    for _, layer, holders in _layers_and_holders(model):
        for holder in holders:
            _watch_layer(holder, layer)
    if is_new:
        _watch_forward(model)
    if (calls := _calls_of(model)) is not None:
        calls.is_model = True


def latest_losses(model: nn.Module) -> list[Tensor]:
    """Returns the router losses of the latest call of `model`. Where only its parts were called, each part's counts."""
    found = list(_layers_and_holders(model))
    try:
        return [term for name, layer, holders in found for term in _latest_of(name, layer.router_loss, holders)]
    finally:
        for _, layer, holders in found:
            layer.router_loss.note_use()
            for holder in holders:
                _watch_layer(holder, layer)
        calls = _calls_of(model)
        if calls is not None and any(layer.router_loss.latest_tick > calls.latest.ended for _, layer, _ in found):
            _watch_forward(model)  # Its layers have run without its hooks, so this may be how it is called.


def _latest_of(name: str, loss: RouterLoss, holders: Sequence[nn.Module]) -> Iterator[Tensor]:
    """Finds the outermost call after which nothing inside it was called on its own, and yields that call's losses."""
    calls = [_Call() if noted is None else noted.latest for noted in map(_calls_of, holders)]
    calls.append(_Call(loss.latest_tick, math.inf))
    chosen, in_doubt_after = _Call(), math.inf
    for depth, call in enumerate(calls):
        if call.began > chosen.ended:
            if _may_have_run_unseen(holders[:depth], loss):
                in_doubt_after = min(in_doubt_after, chosen.ended)
            chosen = call
    return loss.since(chosen.began, in_doubt_after, name)


def _may_have_run_unseen(holders: Sequence[nn.Module], loss: RouterLoss) -> bool:
    """Whether the `forward` method of one of `holders` may have made several calls of the part inside them."""
    with_forward = [holder for holder in holders if _has_forward(holder)]
    return bool(with_forward) and (loss.ran_in_graph or not all(map(is_watched, with_forward)))
