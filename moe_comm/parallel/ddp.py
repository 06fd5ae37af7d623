"""The DDP wrappers, which keep the dense parameters alike on all ranks and leave the experts alone."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.ddp import ignore_in_ddp, ignored_in_ddp
from .._compat.join import stop_joining, waits_in_join
from ..collectives import BucketAverager, ReductionConfig, ddp_hook
from ..comm.groups import world_group
from ..comm.topology import Topology
from ..layer.base import ExpertLayer


class Unreplicated(nn.Module):
    """Stands in for DDP where it has nothing to do, so that one script serves any number of ranks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self.require_backward_grad_sync
        self.require_backward_grad_sync = False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(self, divide_by_initial_world_size: bool = True, enable: bool = True, **_: bool) -> nullcontext[None]:
        if enable and world_group().size > 1:
            _refuse_join()
        return nullcontext()


class CopyableDDP(DistributedDataParallel):
    """A DDP that can be deep-copied. A copy of torch's loses its hook, and fails on any group but the default one."""

    def __init__(
        self, module: nn.Module, topology: Topology, reduction: ReductionConfig | None, options: dict[str, Any]
    ) -> None:
        super().__init__(module, **{"process_group": topology.stage.flat.process_group, **options})
        self._arguments = topology, reduction, options
        # DDP takes one hook only, so its place stays free for the caller's unless ours has something to add.
        if "process_group" not in options and (reduction is not None or topology.links is not None):
            self.register_comm_hook(BucketAverager(topology.stage, reduction), ddp_hook)

    @property
    def join_process_group(self) -> Any:
        """`Join` asks for this as it is built. A rank that has joined stands in for DDP's collectives only."""
        is_waiting = waits_in_join(self) and self.process_group.size() > 1
        if is_waiting and any(isinstance(module, ExpertLayer) for module in self.modules()):
            stop_joining(self)
            _refuse_join()
        return super().join_process_group

    def __deepcopy__(self, memo: dict) -> nn.Module:
        topology, reduction, options = self._arguments
        twin = CopyableDDP(copy.deepcopy(self.module, memo), topology, reduction, options | {"init_sync": False})
        twin.training = self.training
        ignore_in_ddp(twin, ignored_in_ddp(self))
        return twin


def _refuse_join() -> NoReturn:
    raise RuntimeError(
        "join() cannot work with MoE layers, since a rank that has run out of data must still serve its experts: have "
        "it go on with empty batches, give every rank the same number of batches, or pass "
        "throw_on_early_termination=True to DDP's join"
    )


def hide_from_ddp(model: nn.Module, tensors: Iterable[Tensor]) -> None:
    """Keeps DDP from copying rank 0's `tensors` over every other rank's, and from averaging their gradients."""
    hidden = set(tensors)
    names: set[str] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        held = [*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)]
        names.update(name for name, tensor in held if tensor in hidden)
    # A checkpoint wrapper at the root leaves its own part out of the names that DDP will see.
    names.update(name for name, tensor in model.named_parameters() if tensor in hidden)
    ignore_in_ddp(model, names)
