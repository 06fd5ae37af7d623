"""The activation times the gates, and its backward pass. The fused GEMMs use the same pieces on their tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import torch_kernels
from ..interface import Activation
from .launching import cdiv, launch, power_of_two, row_stride

_TILE = 2048  # elements per program at a time


@triton.jit
def value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if FUNCTION == "silu":
        sigmoid = 1 / (1 + tl.exp(-x))
        value, slope = x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
    elif FUNCTION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif FUNCTION == "gelu_tanh":
        near = tl.minimum(tl.maximum(x, -20.0), 20.0)  # The sigmoid is flat beyond, and the cube could overflow.
        sigmoid = 1 / (1 + tl.exp(-near * (1.5957691216 + 0.0713548163 * near * near)))
        rate = 1.5957691216 + 0.2140644488 * near * near
        value, slope = x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * rate)
    else:
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    return value, slope


@triton.jit
def product_and_slopes(
    first: tl.tensor, second: tl.tensor, FUNCTION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the activation and its slopes for `first` and for `second`. `second` counts only if `GATED`."""
    first, second = first.to(tl.float32), second.to(tl.float32)
    if CLAMP is not None:
        limit: tl.constexpr = CLAMP[0]
        alpha: tl.constexpr = CLAMP[1]
        # The clamps use `where`, because `minimum` would swallow a NaN.
        value, slope = value_and_slope(tl.where(first > limit, limit, first) * alpha, FUNCTION)
        up = tl.where(second > limit, limit, tl.where(second < -limit, -limit, second)) + CLAMP[2]
        value *= 1 / alpha
        product = value * up
        by_first = tl.where(first <= limit, slope * up, 0.0)
        by_second = tl.where(tl.abs(second) <= limit, value, 0.0)
    else:
        by_second, by_first = value_and_slope(first, FUNCTION)
        product = by_second
        if GATED:
            product, by_first = product * second, by_first * second
    return product, by_first, by_second


@triton.jit
def _load_inputs(
    rows: tl.tensor,  # [rows, 1]: the address of each row
    real: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FFN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the two inputs of `COLUMNS` outputs. Interleaved inputs are read as they lie, so that loads stay wide."""
    if INTERLEAVED:
        column = (2 * start + tl.arange(0, 2 * COLUMNS))[None, :]
        first, second = pairs_of(tl.load(rows + column, real & (column < 2 * FFN), other=0.0))
    else:
        column = (start + tl.arange(0, COLUMNS))[None, :]
        first = tl.load(rows + column, real & (column < FFN), other=0.0)
        second = tl.load(rows + FFN + column, real & (column < FFN), other=0.0) if GATED else first
    return first, second


@triton.jit
def pairs_of(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the even columns of `tile`, and the odd ones."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def store_inputs(
    rows: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FFN: tl.constexpr,
) -> None:
    """Stores two tiles where `_load_inputs` would read them."""
    if INTERLEAVED:
        column = (2 * start + tl.arange(0, 2 * first.shape[1]))[None, :]
        dtype: tl.constexpr = rows.dtype.element_ty
        tl.store(rows + column, tl.interleave(first.to(dtype), second.to(dtype)), real & (column < 2 * FFN))
    else:
        column = (start + tl.arange(0, first.shape[1]))[None, :]
        if GATED:
            tl.store(rows + FFN + column, second, real & (column < FFN))
        tl.store(rows + column, first, real & (column < FFN))


@triton.jit
def activate_tile_backward(
    upstream: tl.tensor,
    gate: tl.tensor,
    pre: tl.tensor,  # `pre`, `grad_pre` and `hidden` hold the addresses of the tile's rows.
    grad_pre: tl.tensor,
    hidden: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,  # the tile's first column
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FFN: tl.constexpr,
) -> tl.tensor:
    """Stores the gradient of `pre`, and the output once more. Returns terms that add up to the gate's gradient."""
    first, second = _load_inputs(pre, real, start, upstream.shape[1], GATED, INTERLEAVED, FFN)
    value, by_first, by_second = product_and_slopes(first, second, FUNCTION, GATED, CLAMP)
    weighted = upstream * gate
    column = (start + tl.arange(0, upstream.shape[1]))[None, :]
    store_inputs(grad_pre, real, start, weighted * by_first, weighted * by_second, GATED, INTERLEAVED, FFN)
    tl.store(hidden + column, value * gate, real & (column < FFN))
    return value * upstream


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["gates"])
def activate_kernel(
    pre: tl.tensor,
    gates: tl.tensor,
    hidden: tl.tensor,
    rows: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FFN: tl.constexpr,
    PRE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (FFN + COLUMNS - 1) // COLUMNS
    row = ((tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    start = tl.program_id(0) % tiles * COLUMNS
    column = (start + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < FFN)
    first, second = _load_inputs(pre + row * PRE_STRIDE, row < rows, start, COLUMNS, GATED, INTERLEAVED, FFN)
    value, _, _ = product_and_slopes(first, second, FUNCTION, GATED, CLAMP)
    tl.store(hidden + row * FFN + column, value * tl.load(gates + row, row < rows, other=0.0), inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["gates"])
def activate_backward_kernel(
    grad: tl.tensor,
    pre: tl.tensor,
    gates: tl.tensor,
    grad_pre: tl.tensor,
    grad_gates: tl.tensor,
    hidden: tl.tensor,
    rows: int,
    GRAD_STRIDE: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FFN: tl.constexpr,
    PRE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes whole rows, so that it can sum each gate's gradient without atomics."""
    number = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = number[:, None]
    gate = tl.load(gates + row, row < rows, other=0.0)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, FFN, COLUMNS):
        column = (start + tl.arange(0, COLUMNS))[None, :]
        inside = (row < rows) & (column < FFN)
        upstream = tl.load(grad + row * GRAD_STRIDE + column, inside, other=0.0).to(tl.float32)
        at_pre, at_hidden = pre + row * PRE_STRIDE, hidden + row * FFN
        at_grad = grad_pre + row * (2 * FFN if GATED else FFN)
        products += activate_tile_backward(
            upstream, gate, at_pre, at_grad, at_hidden, row < rows, start, FUNCTION, GATED, CLAMP, INTERLEAVED, FFN
        )
    tl.store(grad_gates + number, tl.sum(products, 1), number < rows)


def constants_of(activation: Activation | None) -> dict:
    """Returns the compile-time arguments by which a kernel knows `activation`."""
    constants: dict = {"FUNCTION": "", "GATED": False, "CLAMP": None, "INTERLEAVED": False}
    if activation is not None:
        constants.update(FUNCTION=activation.function, GATED=activation.gated)
        clamp = activation.clamp
        if clamp is not None:
            constants["CLAMP"] = float(clamp.limit), float(clamp.alpha), float(clamp.offset)
            constants["INTERLEAVED"] = bool(clamp.interleaved)
    return constants


def _constants(activation: Activation, pre: Tensor) -> dict:
    ffn = activation.output_width(pre)
    columns = power_of_two(ffn, 16, 512)
    shape = {"FFN": ffn, "PRE_STRIDE": row_stride(pre), "ROWS": _TILE // columns, "COLUMNS": columns}
    return constants_of(activation) | shape


def activate(activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
    if pre.dtype == torch.float64:
        return torch_kernels.activate(activation, pre, gates)
    constants = _constants(activation, pre)
    rows = pre.shape[0]
    hidden = pre.new_empty(rows, constants["FFN"])
    programs = cdiv(rows, constants["ROWS"]) * cdiv(constants["FFN"], constants["COLUMNS"])
    launch(activate_kernel, programs, pre, gates, hidden, rows, **constants)
    return hidden


def activate_backward(
    activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if pre.dtype == torch.float64:
        return torch_kernels.activate_backward(activation, grad, pre, gates)
    constants = _constants(activation, pre)
    rows = pre.shape[0]
    grad_pre = pre.new_empty(pre.shape)
    grad_gates = gates.new_empty(rows)
    hidden = pre.new_empty(rows, constants["FFN"])
    programs = cdiv(rows, constants["ROWS"])
    launch(
        activate_backward_kernel,
        programs,
        grad,
        pre,
        gates,
        grad_pre,
        grad_gates,
        hidden,
        rows,
        GRAD_STRIDE=row_stride(grad),
        **constants,
    )
    return grad_pre, grad_gates, hidden
