"""The weighted activation and its backward."""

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
def activate_tile_backward(
    upstream: tl.tensor,
    gate: tl.tensor,
    pre: tl.tensor,  # These three point at the tile's cells, in the first half if gated.
    grad_pre: tl.tensor,
    hidden: tl.tensor,
    inside: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    FFN: tl.constexpr,
) -> tl.tensor:
    """Stores the gradient of `pre`, and the output once more. Returns terms that add up to the gate's gradient."""
    value, slope = value_and_slope(tl.load(pre, inside, other=0.0).to(tl.float32), FUNCTION)
    if GATED:
        up = tl.load(pre + FFN, inside, other=0.0).to(tl.float32)
        tl.store(grad_pre + FFN, upstream * gate * value, inside)
        value, slope = value * up, slope * up
    tl.store(grad_pre, upstream * gate * slope, inside)
    tl.store(hidden, value * gate, inside)
    return value * upstream


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["gates"])
def activate_kernel(
    pre: tl.tensor,
    gates: tl.tensor,
    hidden: tl.tensor,
    rows: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    FFN: tl.constexpr,
    PRE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (FFN + COLUMNS - 1) // COLUMNS
    row = ((tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < FFN)
    first_half = pre + row * PRE_STRIDE + column
    value, _ = value_and_slope(tl.load(first_half, inside, other=0.0).to(tl.float32), FUNCTION)
    if GATED:
        value *= tl.load(first_half + FFN, inside, other=0.0).to(tl.float32)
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
        at_pre, at_hidden = pre + row * PRE_STRIDE + column, hidden + row * FFN + column
        at_grad = grad_pre + row * (2 * FFN if GATED else FFN) + column
        products += activate_tile_backward(upstream, gate, at_pre, at_grad, at_hidden, inside, FUNCTION, GATED, FFN)
    tl.store(grad_gates + number, tl.sum(products, 1), number < rows)


def _constants(activation: Activation, pre: Tensor) -> dict:
    ffn = activation.output_width(pre)
    columns = power_of_two(ffn, 16, 512)
    shape = {"FFN": ffn, "PRE_STRIDE": row_stride(pre), "ROWS": _TILE // columns, "COLUMNS": columns}
    return {"FUNCTION": activation.function, "GATED": activation.gated, **shape}


def activate(activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
    if pre.dtype == torch.float64:
        return torch_kernels.activate(activation, pre, gates)
    constants, rows = _constants(activation, pre), len(pre)
    hidden = pre.new_empty(rows, constants["FFN"])
    programs = cdiv(rows, constants["ROWS"]) * cdiv(constants["FFN"], constants["COLUMNS"])
    launch(activate_kernel, programs, pre, gates, hidden, rows, **constants)
    return hidden


def activate_backward(
    activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if pre.dtype == torch.float64:
        return torch_kernels.activate_backward(activation, grad, pre, gates)
    constants, rows = _constants(activation, pre), len(pre)
    results = pre.new_empty(pre.shape), gates.new_empty(rows), pre.new_empty(rows, constants["FFN"])
    programs = cdiv(rows, constants["ROWS"])
    launch(
        activate_backward_kernel,
        programs,
        grad,
        pre,
        gates,
        *results,
        rows,
        GRAD_STRIDE=row_stride(grad),
        **constants,
    )
    return results
