"""Which GEMMs serve stacked experts on a device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import Kernels, unfused_gemms
from ..kernels.gpu import gpu_of
from ..kernels.tuning import stored_tuning
from .blocked import BlockedExperts
from .grouped import GroupedExperts
from .interface import LocalExperts
from .weights import AnyActivation, ExpertWeights

#: Gathers and activations cost less beside the GEMMs as experts get wider, while CUTLASS's lead over Triton stays.
#: On an H100, published figures favour fusion up to about this ffn size. None do on compute capability 10.
_WIDEST_FUSED = 1024


def stacked_experts(
    activation: AnyActivation,
    trainable: Sequence[bool],
    scale: float,
    weights: Sequence[Any],
    *,
    kernels: Kernels,
    gemm: str | None = None,
    is_padded: bool = False,
    saves: bool = True,
) -> LocalExperts:
    """See `GroupedExperts` for the arguments, and `DispatchConfig` for `gemm`."""
    up: Tensor = weights[0]
    if up.is_cpu and kernels.NAME != "triton":
        return BlockedExperts(activation, trainable, scale, weights)
    can_fuse = kernels.NAME == "triton" and up.dtype != torch.float64
    fuses = can_fuse and _prefers_fusion(ExpertWeights(*weights), gemm, is_padded)
    gemms = kernels.fused_gemms if fuses else unfused_gemms  # type: ignore[attr-defined]
    return GroupedExperts(activation, trainable, scale, weights, gemms, saves)


def shape_key(weights: ExpertWeights) -> str:
    """What `moe-comm tune` stores its choice under."""
    return "{}, hidden {}, ffn {}".format(gpu_of(weights.down.device).name, *weights.down.shape[1:])


def _prefers_fusion(weights: ExpertWeights, gemm: str | None, is_padded: bool) -> bool:
    if weights.up_bias is not None or not unfused_gemms.has_native_kernel(len(weights.up), weights.up, weights.down):
        return True
    if gemm is None and is_padded:  # Separate gathers and activations would sweep the padding.
        return True
    if gemm := gemm or stored_tuning().gemms.get(shape_key(weights)):
        return gemm == "fused"
    return gpu_of(weights.up.device).architecture == 90 and weights.down.shape[2] <= _WIDEST_FUSED
