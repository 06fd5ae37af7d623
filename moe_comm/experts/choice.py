"""Chooses the GEMMs that compute stacked experts."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..comm.exchange import between_nodes
from ..kernels import Kernels
from ..kernels.gemms import CheckedGemms, Gemms
from ..kernels.gpu import gpu_of
from ..kernels.packing import Packings
from ..kernels.projections import Projections, UnfusedProjections
from ..kernels.torch_gemms import TorchGemms, clear_idle_experts, has_native_kernel
from ..kernels.tuning import stored_tuning
from .blocked import BlockedExperts
from .grouped import GroupedExperts
from .interface import LocalExperts
from .weights import AnyActivation, ExpertWeights

#: Gathers and activations cost less beside the GEMMs as experts get wider, while CUTLASS's lead over Triton stays.
#: On an H100, published figures favour fusion up to about this ffn size. On compute capability 10, none favour it.
_WIDEST_FUSED = 1024


def stacked_experts(
    activation: AnyActivation,
    trainable: Sequence[bool],
    scale: float,
    weights: Sequence[Tensor | None],
    *,
    kernels: Kernels,
    packings: Packings | None = None,
    dtype: torch.dtype | None = None,
    gemm: str | Gemms | None = None,
    is_padded: bool = False,
    saves: bool = True,
) -> LocalExperts:
    """Returns one stack of experts, ready for one pass.

    Args:
        trainable: For each of the weights, whether it wants a gradient.
        scale: Multiplies the weights' gradients.
        weights: The fields of an `ExpertWeights`.
        packings: The formats of `up` and `down`, if they are packed.
        dtype: The tokens' dtype, to which packed stacks are decoded. Other stacks have it already.
        gemm: The option of `DispatchConfig`.
        is_padded: Whether the expert rows have room for the worst case, so that most of them may be padding.
        saves: Whether the backward pass wants the pre-activations.
    """
    stack = ExpertWeights(*weights)  # type: ignore[arg-type]
    if stack.up.is_cpu and kernels.NAME != "triton" and (gemm is None or isinstance(gemm, str)):
        return BlockedExperts(activation, trainable, scale, stack, packings)
    dtype = dtype or stack.up.dtype
    fused: Projections | None = None
    if kernels.NAME == "triton" and dtype != torch.float64:
        fused = kernels.fused_gemms  # type: ignore[attr-defined]
    clear_idle = getattr(kernels, "clear_idle_experts", clear_idle_experts)  # Only Triton has a kernel for it.
    thin_projections, is_aligned = fused or _grouped_mm(clear_idle), False
    projections: Projections
    if gemm is not None and not isinstance(gemm, str):
        projections, is_aligned = UnfusedProjections(CheckedGemms(gemm), thin_projections), gemm.row_alignment > 1
    elif fused is not None and _prefers_fusion(stack, packings, dtype, gemm, is_padded):
        projections = fused
    else:
        projections = _grouped_mm(clear_idle, fused)  # type: ignore[arg-type]
    return GroupedExperts(
        activation,
        trainable,
        scale,
        stack,
        packings=packings,
        projections=projections,
        thin_projections=thin_projections,
        is_aligned=is_aligned,
        saves=saves,
    )


@functools.cache
def _grouped_mm(clear_idle: Callable[[Tensor, Tensor], None], thin: Projections | None = None) -> Projections:
    # An exchange inside a node is over too soon to be worth SMs of its own.
    return UnfusedProjections(TorchGemms(between_nodes, clear_idle), thin)


def shape_key(weights: ExpertWeights) -> str:
    """Returns the key under which `moe-comm tune` stores its choice of GEMMs for these experts, which are floats."""
    _, hidden, ffn = weights.down.shape
    return f"{gpu_of(weights.down.device).name}, hidden {hidden}, ffn {ffn}"


def _prefers_fusion(
    weights: ExpertWeights, packings: Packings | None, dtype: torch.dtype, gemm: str | None, is_padded: bool
) -> bool:
    if packings is not None:
        # `grouped_mm` would need each range's rows copied, and could not skip the decoding of experts without rows.
        if gemm != "grouped_mm":
            return True
        decoded = [weights.up.new_empty(0, packing.rows, packing.columns, dtype=dtype) for packing in packings]
        return weights.up_bias is not None or not has_native_kernel(weights.up.shape[0], *decoded)
    if weights.up_bias is not None or not has_native_kernel(weights.up.shape[0], weights.up, weights.down):
        return True
    if gemm is None and is_padded:  # Separate gathers and activations would sweep the padding.
        return True
    choice = gemm
    if choice is None and (measured := stored_tuning().gemms):
        choice = measured.get(shape_key(weights))
    if choice is not None:
        return choice == "fused"
    return gpu_of(weights.up.device).architecture == 90 and weights.down.shape[2] <= _WIDEST_FUSED
