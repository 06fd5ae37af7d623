"""A few operations, each written in torch, in C++ and in Triton, behind one interface."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import cast

import torch

from .._compat.autograd import is_in_dual_level, is_under_func_transform
from . import torch_kernels
from .expert_input import ExpertInput, dense_rows
from .interface import (
    Activation,
    Buckets,
    Clamp,
    Destinations,
    GateSum,
    Kernels,
    MetadataGather,
    Permutation,
    RoutingKernels,
    RoutingMetadata,
    TopK,
    accumulation_dtype,
)

__all__ = [
    "Activation",
    "Buckets",
    "Clamp",
    "Destinations",
    "ExpertInput",
    "GateSum",
    "Kernels",
    "MetadataGather",
    "Permutation",
    "RoutingKernels",
    "RoutingMetadata",
    "TopK",
    "accumulation_dtype",
    "dense_rows",
    "routing_kernels",
    "select_kernels",
]

_FASTEST = {"cpu": "cpp", "cuda": "triton"}
_REMEDIES = {
    "cpp": "reinstall moe_comm on a machine with a C++17 compiler",
    "triton": "install the triton package",
}


@functools.cache
def select_kernels(name: str | None, device: torch.device) -> Kernels:
    """Returns the kernels that `name` forces, or the fastest that are installed for `device`."""
    if name is None:
        return cast(Kernels, _load_or_fall_back(_FASTEST.get(device.type, "torch")))
    kernels = _load(name)
    if name == "cpp" and device.type != "cpu":
        raise ValueError(f"kernels='cpp' runs on a CPU, but the tokens are on {device}: use kernels=None")
    if name == "triton" and device.type == "cpu" and not kernels.INTERPRETED:
        raise ValueError(
            "kernels='triton' needs a GPU, but the tokens are on the CPU: use kernels=None, "
            "or set TRITON_INTERPRET=1 to run Triton's slow interpreter"
        )
    return cast(Kernels, kernels)


def routing_kernels(name: str | None, values: torch.Tensor) -> RoutingKernels | None:
    """Returns Triton's kernels for a router's `values`, or None if the router should use plain torch."""
    wants_triton = values.is_cuda if name is None else name == "triton"
    if not wants_triton or torch.compiler.is_compiling():
        return None
    if type(values) is not torch.Tensor or values.dtype == torch.float64:
        return None
    if is_under_func_transform() or is_in_dual_level():
        return None
    kernels = _load_or_fall_back("triton")
    if kernels.NAME != "triton" or (values.is_cpu and not kernels.INTERPRETED):
        return None
    return kernels.routing


@functools.cache
def _load_or_fall_back(name: str) -> ModuleType:
    try:
        return _load(name)
    except ImportError as error:
        warnings.warn(f"{error}. Using the slower torch kernels.", stacklevel=2)
        return torch_kernels


def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{name}_kernels")
    except ImportError as error:
        raise ImportError(f"moe_comm's {name} kernels are not available ({error}): {_REMEDIES[name]}") from error
