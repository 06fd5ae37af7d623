"""Launches the experts' fused GEMMs. `kernels/projections.py` has the contracts."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._compat.tensors import FakeTensor
from ..._compat.triton_launch import rebased
from ..expert_input import ExpertInput
from ..gpu import Gpu, gpu_of, most_programs
from ..interface import Activation
from ..packed_weights import PackedWeights
from ..projections import LowRank, Matrices
from ..tiles import BATCHES, Problem, tile_for
from ..tuning import Tuning, stored_tuning
from .activation import constants_of
from .decoding import decoded_ranges
from .descriptors import describe_weights
from .gemm_kernel import gemm_kernel
from .launching import cdiv, groups_block, launch, power_of_two
from .operands import received_rows
from .products import HALF_PRECISION, compile_options, fp32_precision


class _Variant(NamedTuple):
    """How a GEMM is launched for one size of batch."""

    most_rows: int  # for each expert
    tile_rows: int
    tiles_across: int
    most_programs: int
    descriptor: TensorDescriptor | None
    constants: dict[str, object]


@dataclass
class _Setup:
    """All about a GEMM that stays the same from call to call."""

    variants: list[_Variant]  # from the smallest batch to the largest
    compiled: set[tuple]  # for which devices and optional arguments


@functools.lru_cache(maxsize=1024)
def _setup(
    kind: str,
    activation: Activation | None,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    is_aligned: bool,
    rank: int,
    local_stride: int,
    received_stride: int,
    precision: str,
    gpu: Gpu,
    tuning: Tuning,
) -> _Setup:
    groups, k, n = shape
    if (k - 1) * strides[1] + (n - 1) * strides[2] >= (1 << 31) - 1:
        raise ValueError(f"an expert's matrix must have fewer than 2^31 elements, but is {k} x {n}: use more experts")
    shared = {
        "KIND": kind,
        **constants_of(activation),
        "GROUPS_BLOCK": groups_block(groups),
        "K": k,
        "N": n,
        "RANK": rank,
        "LOCAL_STRIDE": local_stride,
        "RECEIVED_STRIDE": received_stride,
        "WEIGHT_STRIDES": strides,
    }
    halves = 2 if kind == "up" and shared["GATED"] and not shared["INTERLEAVED"] else 1
    variants = []
    for batch, most_rows in BATCHES.items():
        tile = tile_for(Problem(kind, dtype, (k, n)), gpu, batch, tuning)
        block_n, block_k = power_of_two(n, 32, tile.n), power_of_two(k, 16, tile.k)
        # Decoding is limited by the host, which has to encode a descriptor for each launch.
        uses_tma = gpu.architecture >= 90 and dtype.itemsize == 2 and is_aligned and batch != "decode"
        block_rank = power_of_two(max(rank, 1), 16, max(tile.k // 2, 16))  # Longer steps would spill registers.
        blocks = {"BLOCK_M": tile.m, "BLOCK_N": block_n, "BLOCK_K": block_k, "BLOCK_RANK": block_rank}
        variant = _Variant(
            most_rows=most_rows,
            tile_rows=tile.m,
            tiles_across=cdiv(n, block_n),
            most_programs=most_programs(gpu, tile.blocks_per_sm),
            descriptor=describe_weights(dtype, shape, strides, block_k, block_n, halves) if uses_tma else None,
            constants=shared | blocks | compile_options(precision, tile),
        )
        variants.append(variant)
    return _Setup(variants, compiled=set())


def _run(
    kind: str,
    rows: ExpertInput,
    weights: Matrices,
    *,
    left: Tensor | None = None,
    bias: Tensor | None = None,
    low_rank: LowRank | None = None,
    activation: Activation | None = None,
    out: Tensor | None = None,
    pre: Tensor | None = None,
    hidden: Tensor | None = None,
) -> Tensor | None:
    """Returns the parts of the gates' gradients, if `kind` has any."""
    if left is None:
        local, received, index = rows.local, received_rows(rows), rows.gather_index
    else:
        local, received, index = left, None, None
    bias = None if bias is None else bias.contiguous()
    narrow, factor = low_rank or (None, None)
    rank = None if factor is None else factor.shape[1]
    ranges: Iterable[tuple[int | None, Tensor]]
    if isinstance(weights, PackedWeights):
        ranges = decoded_ranges(weights, local.dtype, rows.offsets)
    else:
        ranges = [(None, weights)]

    experts, size, parts = rows.offsets.shape[0], rows.gather_index.shape[0], None
    for first, matrices in ranges:
        dtype, device, groups = matrices.dtype, matrices.device, matrices.shape[0]
        setup = _setup(
            kind,
            activation,
            dtype,
            matrices.shape,
            matrices.stride(),
            isinstance(matrices, FakeTensor) or matrices.data_ptr() % 16 == 0,
            rank or 0,
            local.stride(0),
            0 if received is None else received.stride(0),
            fp32_precision() if dtype == torch.float32 else HALF_PRECISION,
            gpu_of(device),
            stored_tuning(),
        )
        for chosen in setup.variants:
            if (rows.even_load or size) <= chosen.most_rows * experts:
                break
        if pre is not None and parts is None:
            parts = rows.gates.new_empty(size, chosen.tiles_across)
        # Each group may end in a partial tile.
        tiles = (size // chosen.tile_rows + min(groups, size)) * chosen.tiles_across

        # The first call compiles for every size of batch, so that no later one stalls all ranks.
        arguments_given = (device, index is None, bias is None, out is None, first is None)
        for variant in (chosen,) if arguments_given in setup.compiled else setup.variants:
            launch(
                gemm_kernel,
                min(tiles, variant.most_programs) if variant is chosen else 0,
                *(local, received, index, rows.offsets, rows.gates, matrices),
                None if variant.descriptor is None else rebased(variant.descriptor, matrices),
                *(bias, narrow, factor, out, pre, hidden, parts, local.shape[0], groups, first, rank),
                **variant.constants,
            )
        setup.compiled.add(arguments_given)
    return parts


def project_up(
    rows: ExpertInput,
    weights: Matrices,
    bias: Tensor | None,
    activation: Activation | None,
    *,
    keeps_pre: bool,
    low_rank: LowRank | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    size, n = rows.gather_index.shape[0], weights.shape[2]
    pre = rows.local.new_empty(size, n) if keeps_pre else None
    hidden = None if activation is None else rows.local.new_empty(size, n // 2 if activation.gated else n)
    _run("up", rows, weights, bias=bias, low_rank=low_rank, activation=activation, out=pre, hidden=hidden)
    return pre, hidden


def gemm(
    rows: ExpertInput,
    weights: Matrices,
    left: Tensor | None = None,
    bias: Tensor | None = None,
    low_rank: LowRank | None = None,
) -> Tensor:
    out = rows.local.new_empty(rows.gather_index.shape[0], weights.shape[2])
    _run("plain", rows, weights, left=left, bias=bias, low_rank=low_rank, out=out)
    return out


def project_down_backward(
    grad: ExpertInput, weights: Matrices, activation: Activation, pre: Tensor, low_rank: LowRank | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    pre = pre.contiguous()
    grad_pre, hidden = pre.new_empty(pre.shape), pre.new_empty(pre.shape[0], weights.shape[2])
    parts = _run(
        "down backward", grad, weights, low_rank=low_rank, activation=activation, out=grad_pre, pre=pre, hidden=hidden
    )
    assert parts is not None
    return grad_pre, parts[:, 0] if parts.shape[1] == 1 else parts.sum(1), hidden


def narrow(rows: ExpertInput, factor: Tensor, left: Tensor | None = None) -> Tensor:
    out = factor.new_empty(rows.gather_index.shape[0], factor.shape[1])
    _run("narrow", rows, factor.mT, left=left, out=out)
    return out


def add_low_rank(rows: ExpertInput, low_rank: LowRank, out: Tensor) -> None:
    _run("add", rows, low_rank.factor, left=low_rank.narrow, out=out)
