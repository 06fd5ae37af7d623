"""Undoing what a failed pass leaves behind in a model, so that a loop may catch the exception and go on.

The layers see to their own exchanges. What is left lies round them: DDP's and FSDP's record of the step, the routers'
loads, and the graphs of their losses.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import after_backward, is_in_backward
from .._compat.ddp import active_ddp, forget_backward
from .._compat.fsdp import drop_unreduced_gradients
from .._compat.pytree import tree_leaves
from ..comm.groups import Group
from ..layer.base import ExpertLayer
from ..routing.base import LinearRouter


class _Loads:
    """What the routers had counted before a pass."""

    def __init__(self, routers: Sequence[LinearRouter]) -> None:
        self._routers, self._joined = routers, torch.cat([router.load.to(routers[0].load.device) for router in routers])
        self._calls = [(router.margins, len(router.margins.calls)) for router in routers if router.margins is not None]

    def restore(self) -> None:
        for router, load in zip(self._routers, self._joined.split([r.num_experts for r in self._routers]), strict=True):
            # Not a copy: several forward passes may be undone, in any order.
            torch.minimum(router.load, load.to(router.load.device), out=router.load)
        for margins, count in self._calls:
            del margins.calls[count:]


class Recovery:
    """Hooks on a model. They do nothing in a graph that is compiled, or in a recomputation."""

    def __init__(self, layers: Sequence[ExpertLayer], routers: Sequence[LinearRouter], dense: Group) -> None:
        self._layers, self._routers, self._dense = layers, routers, dense
        self._before: tuple[_Loads | None, Any] | None = None  # the loads, and DDP, while a forward pass is under way
        self._must_drain_ddp = self._is_beyond_repair = False

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        return [
            model.register_forward_pre_hook(self._begin, prepend=True),
            model.register_forward_hook(self._watch_backward, prepend=True),  # So that it comes before FSDP's.
            model.register_forward_hook(self._succeed),
            model.register_forward_hook(self._end, always_call=True),
        ]

    def _begin(self, model: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or is_in_backward():
            return
        if self._is_beyond_repair:
            raise RuntimeError(
                f"an exception has interrupted FSDP, which torch {torch.__version__} cannot reset: "
                "restart from a checkpoint, or use torch 2.13 or later"
            )
        ddp = active_ddp()
        if self._must_drain_ddp and ddp is not None:
            # Buckets of the failed step may still be on their way, and would land on this step's.
            if (thread := self._dense.state.backlog.thread) is not None:
                thread.join()
            dist.barrier(ddp.process_group)
            self._must_drain_ddp = False
        counts_load = self._routers and torch.is_grad_enabled()
        self._before = _Loads(self._routers) if counts_load else None, ddp and weakref.ref(ddp)

    def _watch_backward(self, model: nn.Module, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling() or is_in_backward() or self._before is None:
            return
        (loads, ddp), root = self._before, weakref.ref(model)

        def undo_if_backward_fails(_: object) -> None:
            after_backward(failed=lambda: self._undo_backward(root(), loads, ddp and ddp()))

        for tensor in tree_leaves(output) if torch.is_grad_enabled() else ():
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(undo_if_backward_fails)

    def _succeed(self, model: nn.Module, inputs: object, output: object) -> None:
        if not (torch.compiler.is_compiling() or is_in_backward()):
            self._before = None

    def _end(self, model: nn.Module, inputs: object, output: object) -> None:
        if not (torch.compiler.is_compiling() or is_in_backward() or self._before is None):
            (loads, _), self._before = self._before, None
            self._undo_forward(model, loads)

    @torch.no_grad()
    def _undo_forward(self, model: nn.Module | None, loads: _Loads | None) -> None:
        for layer in self._layers:
            layer.router_loss.forget()
        if loads is not None:
            loads.restore()
        if isinstance(model, FSDPModule):
            if hasattr(model, "reset_iter_state"):
                model.reset_iter_state()
            else:
                self._is_beyond_repair = True

    def _undo_backward(self, model: nn.Module | None, loads: _Loads | None, ddp: Any) -> None:
        self._undo_forward(model, loads)
        if ddp is not None:
            forget_backward(ddp)
            self._must_drain_ddp = True
        if isinstance(model, FSDPModule) and not self._is_beyond_repair:
            drop_unreduced_gradients(model)
