"""What GEMMs need to know about a GPU: its kind, and how many of its streaming multiprocessors (SMs) they may use."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.cuda import sm_carveout

#: NCCL runs one block for each channel, and each block needs an SM. Between nodes it seldom opens more channels.
SMS_FOR_NCCL = 16

_free_sms: ContextVar[int] = ContextVar("moe_comm_free_sms", default=0)


class Gpu(NamedTuple):
    name: str
    architecture: int  # the compute capability, as in sm90
    sms: int


#: This GPU is assumed where there is none, as on the meta device and in Triton's interpreter.
ASSUMED_GPU = Gpu(name="H100, assumed", architecture=90, sms=132)


def gpu_of(device: torch.device) -> Gpu:
    return _properties(device) if device.type == "cuda" else ASSUMED_GPU


@functools.cache
def _properties(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    architecture = 0 if torch.version.hip else 10 * found.major + found.minor
    return Gpu(name=found.name, architecture=architecture, sms=found.multi_processor_count)


@contextmanager
def leaving_sms_for_nccl(device: torch.device) -> Iterator[None]:
    """Makes the GEMMs inside the block leave some SMs free.

    A GEMM that shares its tiles out among all SMs takes twice as long if NCCL holds even one of them.
    """
    token = _free_sms.set(min(SMS_FOR_NCCL, gpu_of(device).sms // 4))
    try:
        yield
    finally:
        _free_sms.reset(token)


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Calls torch's `grouped_mm` on the SMs that GEMMs may use."""
    free = _free_sms.get()
    if not free:
        return F.grouped_mm(left, right, offs=offsets)
    with sm_carveout(free):
        return F.grouped_mm(left, right, offs=offsets)


def grid_size(device: torch.device, tiles: int, blocks_per_sm: int) -> int:
    """Returns how many programs share a GEMM's tiles. `tiles` is an upper bound, and a loose one for static shapes."""
    sms = gpu_of(device).sms
    free = _free_sms.get()
    if free:
        return min(tiles, blocks_per_sm * (sms - free))
    # With many waves of programs, the hardware evens the work out round any other kernel that is running.
    return min(tiles, blocks_per_sm * 16 * sms)
