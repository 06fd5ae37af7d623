"""Undoes what a failed pass leaves behind in a model, so that a loop may catch the exception and go on.

The layers see to their own exchanges. This module sees to what lies around them: DDP's and FSDP's record of the step,
the routers' loads, and the graphs of their losses. Its hooks also tell the check that ranks are in step where a forward
pass begins and ends.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import after_backward, is_in_backward
from .._compat.ddp import active_ddp, forget_backward
from .._compat.fsdp import drop_unreduced_gradients
from .._compat.pytree import tree_leaves
from ..comm.groups import Group
from ..comm.ledger import begin_forward, end_forward, ledgers
from ..layer.base import ExpertLayer
from ..routing.base import LinearRouter


class _Loads:
    """What the routers had counted before a pass."""

    def __init__(self, routers: Sequence[LinearRouter]) -> None:
        self._routers = routers
        self._joined = torch.cat([router.load.to(routers[0].load.device) for router in routers])
        self._calls = [(router.margins, len(router.margins.calls)) for router in routers if router.margins is not None]

    def restore(self) -> None:
        loads = self._joined.split([router.num_experts for router in self._routers])
        for router, load in zip(self._routers, loads, strict=True):
            # The minimum is right even if several forward passes are undone, in any order.
            torch.minimum(router.load, load.to(router.load.device), out=router.load)
        for margins, count in self._calls:
            del margins.calls[count:]


class _Start(NamedTuple):
    """What a forward pass found when it began."""

    loads: _Loads | None
    ddp: weakref.ref[DistributedDataParallel] | None


class Recovery:
    """The hooks on a model that undo a failed pass. They do nothing in a compiled graph, or in a recomputation."""

    def __init__(self, layers: Sequence[ExpertLayer], routers: Sequence[LinearRouter], dense: Group) -> None:
        self._layers = layers
        self._routers = routers
        self._dense = dense
        self._start: _Start | None = None  # This is set while a forward pass is under way.
        self._must_drain_ddp = False
        self._is_beyond_repair = False
        self._reads_verdicts = bool(ledgers)

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        return [
            model.register_forward_pre_hook(self._begin, prepend=True),
            model.register_forward_hook(self._watch_backward, prepend=True),  # It must come before FSDP's hook.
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
        loads = _Loads(self._routers) if self._routers and torch.is_grad_enabled() else None
        self._start = _Start(loads, None if ddp is None else weakref.ref(ddp))
        if self._reads_verdicts:
            begin_forward()

    def _watch_backward(self, model: nn.Module, inputs: object, output: object) -> None:
        if torch.compiler.is_compiling() or is_in_backward() or self._start is None or not torch.is_grad_enabled():
            return
        start = self._start
        root = weakref.ref(model)

        def undo_if_backward_fails(_: object) -> None:
            after_backward(failed=lambda: self._undo_backward(root(), start))

        for tensor in [output] if isinstance(output, Tensor) else tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(undo_if_backward_fails)

    def _succeed(self, model: nn.Module, inputs: object, output: object) -> None:
        if not (torch.compiler.is_compiling() or is_in_backward()):
            if self._reads_verdicts:
                end_forward()
            self._start = None

    def _end(self, model: nn.Module, inputs: object, output: object) -> None:
        """Runs after every forward pass, and finds that it has failed if `_succeed` has not run."""
        if torch.compiler.is_compiling() or is_in_backward() or self._start is None:
            return
        loads = self._start.loads
        self._start = None
        end_forward(has_failed=True)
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

    def _undo_backward(self, model: nn.Module | None, start: _Start) -> None:
        self._undo_forward(model, start.loads)
        ddp = None if start.ddp is None else start.ddp()
        if ddp is not None:
            forget_backward(ddp)
            self._must_drain_ddp = True
        if isinstance(model, FSDPModule) and not self._is_beyond_repair:
            drop_unreduced_gradients(model)
