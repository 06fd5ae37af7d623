"""The experts' grouped GEMMs, which gather their rows as they load them, and activate their results as they store them.

`kernels/projections.py` has the contracts. Offsets stay on the device, and no tile lies beyond the last row.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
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
from .activation import activate_tile_backward, constants_of, pairs_of, product_and_slopes, store_inputs
from .decoding import decoded_ranges
from .descriptors import describe_weights, load_weights
from .launching import cdiv, groups_block, launch, power_of_two
from .operands import load_rows, received_rows
from .products import HALF_PRECISION, add_product, compile_options, fp32_precision, halves_of, quarters_of, tile_of


@triton.jit(
    do_not_specialize=["local_rows", "experts", "first", "rank"],
    do_not_specialize_on_alignment=["index", "offsets", "gates"],
)
def gemm_kernel(
    local: tl.tensor,
    received: tl.tensor,
    index: tl.tensor,  # If None, `local` is in the order of the expert rows.
    offsets: tl.tensor,
    gates: tl.tensor,
    weights: tl.tensor,
    descriptor: tl.tensor_descriptor,  # of `weights`, or None to load them by their addresses
    bias: tl.tensor,
    narrow: tl.tensor,  # This and `factor` are the fields of a `LowRank`, or None.
    factor: tl.tensor,
    out: tl.tensor,  # the product; for "up" the pre-activations, and for "down backward" their gradient
    pre: tl.tensor,
    hidden: tl.tensor,
    gate_parts: tl.tensor,  # [expert rows, tiles across]: each tile's part of the gate's gradient
    local_rows: int,
    experts: int,  # in `weights`
    # This is the expert that `weights` begin with, or None for a whole stack. As an `int`, it could not be None.
    first: tl.tensor,
    rank: tl.tensor,  # `RANK` once more, or None without a `LowRank`
    KIND: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    RANK: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = weights.dtype.element_ty
    tiles_across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    halves: tl.constexpr = 2 if KIND == "up" and GATED and not INTERLEAVED else 1
    groups = tl.arange(0, GROUPS_BLOCK)
    owners = groups if first is None else first + groups
    starts = tl.load(offsets + owners - 1, (owners > 0) & (groups < experts), other=0)
    tiles = (tl.load(offsets + owners, groups < experts, other=0) - starts + BLOCK_M - 1) // BLOCK_M
    tiles_up_to, tiles_down = tl.cumsum(tiles, 0), tl.sum(tiles)

    # With LoRA's term, there are no registers left for addresses that would be computed before this loop.
    for number in tl.range(tl.program_id(0), tiles_down * tiles_across, tl.num_programs(0), disable_licm=RANK > 0):
        row_tile, column_tile = tile_of(number, tiles_down, tiles_across)
        group = tl.sum((tiles_up_to <= row_tile).to(tl.int32))
        within = row_tile - tl.max(tl.where(tiles_up_to <= row_tile, tiles_up_to, 0))
        expert = group if first is None else first + group
        row = tl.load(offsets + expert - 1, expert > 0, other=0) + within * BLOCK_M + tl.arange(0, BLOCK_M)
        real = row < tl.load(offsets + expert)
        source = tl.where(real, row, -1) if index is None else tl.load(index + row, real, other=-1)
        if halves == 2:  # A tile takes the same columns of both halves.
            column = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N) % (BLOCK_N // 2)
            exists = (column < N // 2)[None, :]
            column = (column + tl.arange(0, BLOCK_N) // (BLOCK_N // 2) * (N // 2))[None, :]
        else:
            column = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
            exists = column < N

        matrix = weights + group.to(tl.int64) * WEIGHT_STRIDES[0]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if bias is not None and KIND == "up":  # On sm100, the activation leaves no registers to add the bias later.
            total += tl.load(bias + expert * N + column, exists, other=0.0).to(tl.float32)
        for done in range(0, K, BLOCK_K):
            a = load_rows(local, received, local_rows, source, done, BLOCK_K, K, LOCAL_STRIDE, RECEIVED_STRIDE, dtype)
            if descriptor is None:
                inner = (done + tl.arange(0, BLOCK_K))[:, None]
                cells = matrix + (inner * WEIGHT_STRIDES[1] + column * WEIGHT_STRIDES[2])
                b = tl.load(cells, exists & (inner < K) if K % BLOCK_K else exists, other=0.0)
            else:
                b = load_weights(descriptor, group, done, column_tile, WEIGHT_STRIDES[1] == 1, halves, BLOCK_K, BLOCK_N)
            total = add_product(total, a, b, PRECISION)
        if narrow is not None:  # After the loop, its tiles can take the loop's shared memory.
            of_expert, in_order = factor + expert.to(tl.int64) * (RANK * N), tl.where(real, row, -1)
            total = _add_low_rank(
                total, narrow, of_expert, in_order, column, exists, rank, RANK, N, BLOCK_RANK, PRECISION
            )

        gate = tl.load(gates + row, real, other=0.0)[:, None]
        row, real = row.to(tl.int64)[:, None], real[:, None]
        if bias is not None and KIND != "up":
            total += gate * tl.load(bias + expert * N + column, exists, other=0.0).to(tl.float32)
        if KIND == "up" and INTERLEAVED:  # Taking a whole tile's pairs apart at once spills registers.
            quarters = quarters_of(total.to(dtype))
            for quarter in tl.static_range(4):
                at = 4 * column_tile + quarter
                _activate(quarters[quarter], gate, out, hidden, row, real, at, FUNCTION, GATED, CLAMP, INTERLEAVED, N)
        elif KIND == "up":
            _activate(
                total.to(dtype), gate, out, hidden, row, real, column_tile, FUNCTION, GATED, CLAMP, INTERLEAVED, N
            )
        elif KIND == "down backward":
            part = tl.zeros((BLOCK_M,), tl.float32)
            quarters = quarters_of(total.to(dtype))
            for quarter in tl.static_range(4):
                at, upstream = column_tile * BLOCK_N + quarter * (BLOCK_N // 4), quarters[quarter].to(tl.float32)
                cell, at_hidden = row * (2 * N if GATED else N), hidden + row * N
                terms = activate_tile_backward(
                    upstream, gate, pre + cell, out + cell, at_hidden, real, at, FUNCTION, GATED, CLAMP, INTERLEAVED, N
                )
                part += tl.sum(terms, 1)
            tl.store(gate_parts + row * tiles_across + column_tile, part[:, None], real)
        else:
            if KIND == "add":
                total += tl.load(out + row * N + column, real & exists, other=0.0).to(tl.float32)
            tl.store(out + row * N + column, total, real & exists)


@triton.jit
def _add_low_rank(
    total: tl.tensor,
    narrow: tl.tensor,
    factor: tl.tensor,  # one expert's
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    N: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """LoRA's term is a few more steps of the sum over k, so it needs no pass of its own over the product."""
    # The compiler would unroll a loop whose length it knows, and then spill registers.
    for done in range(0, RANK if RANK <= BLOCK_RANK else rank, BLOCK_RANK):
        a = load_rows(narrow, None, 0, row, done, BLOCK_RANK, RANK, RANK, 0, factor.dtype.element_ty)
        inner = (done + tl.arange(0, BLOCK_RANK))[:, None]
        b = tl.load(factor + (inner * N + column), exists & (inner < RANK), other=0.0)
        total = add_product(total, a, b, PRECISION)
    return total


@triton.jit
def _activate(
    pre: tl.tensor,  # It is rounded as the backward pass will find it.
    gate: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    column_tile: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    N: tl.constexpr,
) -> None:
    ffn: tl.constexpr = N // 2 if GATED else N
    width: tl.constexpr = pre.shape[1] // 2 if GATED else pre.shape[1]
    column = (column_tile * width + tl.arange(0, width))[None, :]
    if INTERLEAVED:
        first, second = pairs_of(pre)
    elif GATED:
        first, second = halves_of(pre)
    else:
        first, second = pre, pre
    if out is not None:
        store_inputs(out + row * N, real, column_tile * width, first, second, GATED, INTERLEAVED, ffn)
    if hidden is not None:
        value, _, _ = product_and_slopes(first, second, FUNCTION, GATED, CLAMP)
        tl.store(hidden + row * ffn + column, value * gate, real & (column < ffn))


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
