"""Inputs that the tests of several kernels share."""

import torch
from hypothesis import strategies as st

from moe_comm.dispatch.wire import RowFormat
from moe_comm.kernels import Activation, Clamp, torch_kernels

ACCELERATOR = torch.device("cuda" if torch.cuda.is_available() else "cpu")

seeds = st.integers(0, 2**31)
activations = st.builds(
    Activation, st.sampled_from(["silu", "gelu", "relu", "gelu_tanh"]), st.booleans(), st.none()
) | st.builds(
    Activation,
    st.just("silu"),
    st.just(True),
    st.builds(
        Clamp, st.sampled_from([0.5, 7.0]), st.sampled_from([1.0, 1.702]), st.sampled_from([0.0, 1.0]), st.booleans()
    ),
)


def wire_rows(values, dtype):
    """`values` as they would lie in a buffer with tails, so that rows are not contiguous."""
    form = RowFormat(dtype, values.shape[1], 24)
    payload = form.payload(form.empty(len(values), values.device).zero_())
    torch_kernels.gather(values, None, torch.arange(len(values), dtype=torch.int32, device=values.device), payload)
    return payload
