"""Rounding matrices to the packed formats."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from moe_comm.kernels.packing import E2M1, FORMATS, decode
from moe_comm.kernels.quantising import quantise, usual_packing

_E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_E2M1 = torch.tensor(E2M1)
CODES = {
    "fp8": torch.cat([_E4M3, -_E4M3]),
    "mxfp4": torch.cat([_E2M1, -_E2M1]),
    "nvfp4": torch.cat([_E2M1, -_E2M1]),
    "int4": torch.arange(-8.0, 8.0),
}


def values_of(packed, packing):
    values = torch.empty(len(packed), packing.rows, packing.columns)
    decode(packed, packing, values)
    return values


def round_trip(stack, packing):
    return values_of(quantise(stack, packing), packing)


@given(st.sampled_from(FORMATS), st.integers(1, 9), st.integers(1, 70), st.integers(1, 2), st.integers(-60, 60))
def test_each_value_gets_the_nearest_code_and_keeps_it(format, rows, columns, parts, exponent):
    noise = torch.Generator().manual_seed(rows * columns)
    stack = torch.randn(2, rows * parts, columns, generator=noise) * 2.0**exponent
    stack *= 2 ** (4 * torch.rand(2, rows * parts, 1, generator=noise))
    packing = usual_packing(format, rows * parts, columns, parts)
    packed = quantise(stack, packing)
    values, ones = values_of(packed, packing), packed.clone()
    packing.sections(ones).codes.fill_({"fp8": 0x38, "int4": 0x99}.get(format, 0x22))
    steps = values_of(ones, packing)
    least = (stack[..., None] - steps[..., None] * CODES[format]).abs().amin(-1)
    assert ((values - stack).abs() <= least + 1e-4 * steps).all()
    assert_close(round_trip(values, packing), values, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.027), ("mxfp4", 0.113), ("int4", 0.089), ("nvfp4", 0.089)])
def test_the_error_on_normal_values(format, bound):
    """With the one scale that the largest magnitude gives, the 4-bit formats would have 0.115, 0.097 and 0.095."""
    stack = torch.randn(1, 256, 256, generator=torch.Generator().manual_seed(0))
    assert (round_trip(stack, usual_packing(format, 256, 256)) - stack).norm() < bound * stack.norm()


def test_ties_go_to_the_even_code_and_int4_uses_minus_eight():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.75, -2.5, -5, *[6] * 22])[None, None]
    assert round_trip(ties, usual_packing("mxfp4", 1, 32))[0, 0, :10].tolist() == [0, 1, 1, 2, 2, 4, 4, -1, -2, -4]
    integers = torch.arange(-8.0, 8.0).repeat(2)[None, None] / 4
    assert torch.equal(round_trip(integers, usual_packing("int4", 1, 32)), integers)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_what_is_not_finite_is_refused(format):
    packing, stack = usual_packing(format, 4, 64, parts=2), torch.zeros(2, 4, 64)
    stack[1, 0, 0] = 3
    packed = quantise(stack, packing)
    assert_close(values_of(packed, packing), stack, rtol=2**-7, atol=0)
    assert (packing.sections(packed).scales.float() > 0).all()
    for value in (torch.inf, -torch.inf, torch.nan):
        stack[1, 3, 5] = value
        with pytest.raises(ValueError, match="infinite or NaN"):
            quantise(stack, packing)


def test_gate_and_up_share_a_global_scale():
    packing, stack = usual_packing("nvfp4", 4, 32, parts=2), torch.randn(2, 4, 32)
    stack[:, 2:] *= 10
    gate, up = packing.sections(quantise(stack, packing)).global_scales.T
    assert torch.equal(gate, up)
