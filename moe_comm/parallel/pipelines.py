"""Adapts those of torch's pipeline schedules that split the backward pass, or pair it with a forward pass."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._compat.ddp import arm_ddp
from .._compat.pipelines import PipelineRuntime
from ..layer.interleaving import Interleaver
from .discovery import layers, parallelism_of

S = TypeVar("S")


def prepare_schedule(schedule: S) -> S:
    """Adapts a zero-bubble or DualPipeV schedule of `torch.distributed.pipelining` to MoE layers.

    In DualPipeV, a paired forward and backward pass then take turns, so that one computes while the other's tokens
    travel. Zero-bubble schedules bypass the hooks by which DDP and the experts' replicas average their gradients, so
    the prepared schedule averages them at the end of a step. It also keeps FSDP's weights gathered after the forward
    pass, as those schedules need. A schedule with one stage on each rank is left as it is.

    Args:
        schedule: A schedule whose stages hold modules from `parallelize`.

    Returns:
        The same schedule.
    """
    if PipelineRuntime.serves(schedule):
        runtime = PipelineRuntime(schedule)
        runtime.on_paired_passes(functools.partial(_overlap, runtime.device))
        runtime.after_split_last_backward(_average_gradients)
        if runtime.splits_backward:
            for module in runtime.modules:
                if isinstance(module, FSDPModule):
                    module.set_reshard_after_forward(False)
        for layer in layers(runtime.modules):
            layer.order.replicas_need_hooks = False
    return schedule


def _overlap(device: torch.device, forward: Callable[[], None], backward: Callable[[], None]) -> None:
    """Has the two passes take turns. That is safe because they are of different stages, and share no module."""
    Interleaver(device).run(forward, backward)


def _average_gradients(stage: nn.Module) -> None:
    """Adds zeros to the gradients through autograd, which calls the hooks that average them. FSDP needs no help."""
    marks = [mark for module in stage.modules() if (mark := parallelism_of(module))]
    if any(mark.needs_gradient_hooks for mark in marks) or isinstance(stage, DistributedDataParallel):
        trained = [parameter for parameter in stage.parameters() if parameter.requires_grad]
        if isinstance(stage, DistributedDataParallel):
            arm_ddp(stage, [parameter.view_as(parameter) for parameter in trained])
        torch.autograd.backward(trained, [parameter.new_zeros(()).expand_as(parameter) for parameter in trained])
