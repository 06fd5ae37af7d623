"""The DDP wrappers, which keep the dense parameters alike on all ranks and leave the experts alone."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.ddp import ignore_in_ddp, ignored_in_ddp
from ..collectives import BucketAverager, ReductionConfig, ddp_hook
from ..comm.topology import Topology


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

    def __deepcopy__(self, memo: dict) -> nn.Module:
        topology, reduction, options = self._arguments
        twin = CopyableDDP(copy.deepcopy(self.module, memo), topology, reduction, options | {"init_sync": False})
        twin.training = self.training
        ignore_in_ddp(twin, ignored_in_ddp(self))
        return twin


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
