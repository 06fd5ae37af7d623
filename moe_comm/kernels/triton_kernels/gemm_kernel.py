"""The grouped GEMMs' kernel, which gathers rows as it loads them, and activates results as it stores them.

Offsets stay on the device, and no tile lies beyond the last row.
"""

import triton
import triton.language as tl

from .activation import activate_tile_backward, pairs_of, product_and_slopes, store_inputs
from .descriptors import load_weights
from .operands import load_rows
from .products import add_product, halves_of, quarters_of, tile_of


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
