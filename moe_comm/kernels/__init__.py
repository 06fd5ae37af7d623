"""A few operations, each written in torch, in C++ and in Triton, behind one interface."""

import functools
import importlib
import warnings
from typing import Any

import torch

from .._compat.autograd import is_in_dual_level, is_under_func_transform
from . import torch_kernels
from .expert_input import ExpertInput, dense_rows
from .interface import (
    Activation,
    Buckets,
    Clamp,
    GateSum,
    Kernels,
    MetadataGather,
    Permutation,
    RoutingMetadata,
    TopK,
    accumulation_dtype,
)

__all__ = [
    "Activation",
    "Buckets",
    "Clamp",
    "ExpertInput",
    "GateSum",
    "Kernels",
    "MetadataGather",
    "Permutation",
    "RoutingMetadata",
    "TopK",
    "accumulation_dtype",
    "dense_rows",
    "routing_kernels",
    "select_kernels",
]

_REMEDIES = {
    "cpp": "reinstall moe_comm on a machine with a C++17 compiler",
    "triton": "install the triton package",
}


@functools.cache
def select_kernels(name: str | None, device: torch.device) -> Kernels:
    """The kernels that `name` forces, or the fastest that are installed for `device`."""
    if name is None:
        return _default({"cpu": "cpp", "cuda": "triton"}.get(device.type, "torch"))
    kernels = _load(name)
    if name == "cpp" and device.type != "cpu":
        raise ValueError(f"kernels='cpp' runs on a CPU, but the tokens are on {device}: use kernels=None")
    if name == "triton" and device.type == "cpu" and not kernels.INTERPRETED:
        raise ValueError(
            "kernels='triton' needs a GPU, but the tokens are on the CPU: use kernels=None, "
            "or set TRITON_INTERPRET=1 to run Triton's slow interpreter"
        )
    return kernels


def routing_kernels(name: str | None, values: torch.Tensor) -> Any:
    """Triton's kernels for a router's `values`, or None where plain torch serves, or must."""
    if name not in (None, "triton") or (name is None and not values.is_cuda) or torch.compiler.is_compiling():
        return None
    if type(values) is not torch.Tensor or values.dtype == torch.float64:
        return None
    if is_under_func_transform() or is_in_dual_level():
        return None
    kernels: Any = _default("triton")
    return kernels.routing if kernels.NAME == "triton" and (kernels.INTERPRETED or not values.is_cpu) else None


@functools.cache
def _default(name: str) -> Kernels:
    try:
        return _load(name)
    except ImportError as error:
        warnings.warn(f"{error}. Using the slower torch kernels.", stacklevel=2)
        return torch_kernels


def _load(name: str) -> Any:
    try:
        return importlib.import_module(f"{__name__}.{name}_kernels")
    except ImportError as error:
        raise ImportError(f"moe_comm's {name} kernels are not available ({error}): {_REMEDIES[name]}") from error
