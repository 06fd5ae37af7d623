"""What GEMMs need to know about a GPU: its kind, and how many of its streaming multiprocessors (SMs) they may use."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.cuda import sm_carveout

#: NCCL runs one block for each channel, and each needs an SM to itself. Between nodes it seldom opens more than these.
SMS_FOR_NCCL = 16

_free_sms: ContextVar[int] = ContextVar("moe_comm_free_sms", default=0)


class Gpu(NamedTuple):
    name: str
    architecture: int  # the compute capability, as in sm90
    sms: int


#: Stands in where there is no GPU: on the meta device, and in Triton's interpreter.
ASSUMED_GPU = Gpu("H100, assumed", 90, 132)


def gpu_of(device: torch.device) -> Gpu:
    return _properties(device) if device.type == "cuda" else ASSUMED_GPU


@functools.cache
def _properties(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    architecture = 0 if torch.version.hip else 10 * found.major + found.minor
    return Gpu(found.name, architecture, found.multi_processor_count)


@contextmanager
def leaving_sms_for_nccl(device: torch.device) -> Iterator[None]:
    """A GEMM that shares its tiles out among all SMs takes twice as long if NCCL holds even one of them."""
    token = _free_sms.set(min(SMS_FOR_NCCL, gpu_of(device).sms // 4))
    try:
        yield
    finally:
        _free_sms.reset(token)


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Torch's own, on the SMs that GEMMs may use."""
    with sm_carveout(free) if (free := _free_sms.get()) else nullcontext():
        return F.grouped_mm(left, right, offs=offsets)


def grid_size(device: torch.device, tiles: int, blocks_per_sm: int) -> int:
    """How many programs share `tiles` tiles. That is a bound, and for static shapes far more than there will be."""
    sms, free = gpu_of(device).sms, _free_sms.get()
    # Otherwise many waves, so that the hardware evens the work out round any other kernel that is running.
    return min(tiles, blocks_per_sm * (sms - free if free else 16 * sms))
