"""What GEMMs need to know about a GPU: its kind, and its number of streaming multiprocessors (SMs)."""

import functools
from typing import NamedTuple

import torch

#: NCCL runs one block for each channel, and each block needs an SM. Between nodes it seldom opens more channels.
SMS_FOR_NCCL = 16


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


def most_programs(gpu: Gpu, blocks_per_sm: int) -> int:
    """Returns the largest grid of a fused GEMM, whose programs take further tiles in a loop.

    The grid has many waves, so the hardware evens the work out round NCCL's kernels, and no SM need be left free. The
    limit is for static shapes, where the host knows only a loose bound on the number of tiles.
    """
    return 16 * blocks_per_sm * gpu.sms
