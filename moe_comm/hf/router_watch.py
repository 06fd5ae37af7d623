"""Takes the logits of transformers' own routers, and the model's auxiliary loss, to the layers' tallies."""

import inspect
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._compat.autograd import is_in_backward
from .._compat.compiler import is_capturing
from .._compat.modes import unseen_by_modes
from .._compat.modules import children_of
from .._util.dtensors import local_shard
from ..layer.base import ExpertLayer
from ..layer.tally import Tally
from ..routing.notes import UNKNOWN_SCORE

_ROUTERS = ("gate", "router")  # Every family gives its router one of these names.
_LOGITS, _AUX_LOSS = "_moe_comm_logits", "_moe_comm_aux_loss"


@dataclass(eq=False)
class _Logits:
    """A router's hook, which keeps its logits for the moment until its experts run."""

    choices: int
    place: int | None
    is_static: bool
    latest: Tensor | None = None

    def keep(self, router: nn.Module, args: tuple, output: object) -> None:
        # A layer with static shapes may be inside a compiled checkpoint, which may not assign to an attribute.
        if not router.training or (self.is_static and torch.compiler.is_compiling()):
            return
        results = output if isinstance(output, tuple) else (output,)
        for result in results[self.place :]:
            if isinstance(result, Tensor) and result.is_floating_point() and result.shape[-1:] == (self.choices,):
                self.latest = result.detach()
                return


def router_in(block: nn.Module) -> nn.Module | None:
    children = children_of(block)
    for name in _ROUTERS:
        if name in children:
            return children[name]
    return None


def score_of(router: nn.Module) -> str:
    """Returns the function that turns `router`'s logits into scores, unless that is a softmax.

    Few configs say which it is, and a config's `scoring_func` may be unused. So this looks at what the router's
    `forward` calls, and that of any activation which it holds.
    """
    for module in router.modules():
        if getattr(module, "expert_selection_fn", None) == "softmax":  # Cohere's `forward` has a branch for each.
            break
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        called = set() if code is None else set(code.co_names)
        if "sigmoid" in called:
            return "sigmoid"
        if {"sqrt", "softplus"} <= called:
            return "sqrtsoftplus"
    return UNKNOWN_SCORE


def watch_logits(router: nn.Module, choices: int, place: int | None, *, is_static: bool) -> None:
    """Keeps the first of the router's results from `place` on that has a float for each of its `choices`."""
    vars(router)[_LOGITS] = hook = _Logits(choices, place, is_static)
    router.register_forward_hook(hook.keep)


def take_logits(router: nn.Module) -> Tensor | None:
    """Returns the latest logits, `[tokens, choices]`. PEFT may have wrapped the router, or be calling a copy of it."""
    for module in (router,) if _LOGITS in vars(router) else router.modules():
        hook = vars(module).get(_LOGITS)
        if hook is not None and hook.latest is not None:
            logits, hook.latest = hook.latest, None
            return local_shard(logits).reshape(-1, hook.choices)
    return None


@dataclass(eq=False)
class _AuxLoss:
    """Where a model's auxiliary loss goes. That loss is one number for all layers, so one of them keeps it."""

    tally: Tally
    is_static: bool


def watch_aux_loss(model: nn.Module, layer: ExpertLayer) -> None:
    """Prepares `model` for `note_aux_loss`."""
    vars(model)[_AUX_LOSS] = _AuxLoss(layer.tally, layer.dispatch.max_tokens is not None)


def hook_aux_loss(model: nn.Module, layer: ExpertLayer) -> None:
    """Has `note_aux_loss` called after each call of `model`, unless that is seen to already."""
    if _AUX_LOSS not in vars(model):
        watch_aux_loss(model, layer)
        model.register_forward_hook(note_aux_loss)


def note_aux_loss(model: nn.Module, args: tuple, output: object) -> None:
    """Adds the loss in a training pass's `output` to the tally. A model that is compiled whole cannot do that."""
    loss, watch = getattr(output, "aux_loss", None), getattr(model, _AUX_LOSS, None)
    if watch is None or not (isinstance(loss, Tensor) and model.training and torch.is_grad_enabled()):
        return
    if not (watch.is_static and torch.compiler.is_compiling()):
        _add(watch.tally, loss.detach())


@torch.compiler.disable
def _add(tally: Tally, loss: Tensor) -> None:
    if not is_in_backward() and not is_capturing(loss.device):
        with unseen_by_modes():  # The caller gets the same tensor, and may scale it in place.
            tally.losses["aux_loss"].add(local_shard(loss).clone())
