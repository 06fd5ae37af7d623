"""Each kernel against its torch twin, and the twins against plain Python."""

import math
import sys
import threading
import time

import pytest
import torch
from helpers import HAS_CPP, needs_cpp, needs_triton
from hypothesis import given
from hypothesis import strategies as st
from operands import ACCELERATOR, activations, seeds, wire_rows
from torch.testing import assert_close

from moe_comm.experts.blocks import Block
from moe_comm.kernels import (
    Activation,
    Buckets,
    Destinations,
    ExpertInput,
    GateSum,
    MetadataGather,
    RoutingMetadata,
    cpp_arguments,
    fp8,
    select_kernels,
)
from moe_comm.kernels import torch_kernels as twin
from moe_comm.kernels.projections import UnfusedProjections
from moe_comm.kernels.torch_gemms import TorchGemms

FP8 = torch.float8_e4m3fn

widths = st.sampled_from([1, 6, 16, 127, 128, 130, 520])
floats = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])


@pytest.fixture(params=[pytest.param("cpp", marks=needs_cpp), pytest.param("triton", marks=needs_triton)])
def kernels(request):
    device = ACCELERATOR if request.param == "triton" else torch.device("cpu")
    with device:
        yield select_kernels(request.param, device)


@pytest.fixture
def cpp():
    if not HAS_CPP:
        pytest.skip("the C++ kernels are not built")
    return select_kernels("cpp", torch.device("cpu"))


def close(actual, expected):
    # Triton's interpreter rounds to bf16 one unit off.
    tolerance = {torch.bfloat16: 2**-7, torch.float16: 2**-10}.get(actual.dtype, 1e-5)
    assert_close(actual, expected, rtol=tolerance, atol=1e-5, equal_nan=True)


def plain(rows, width):
    return fp8.decode(rows, width) if rows.dtype == torch.uint8 else rows


@st.composite
def routed(draw):
    count = draw(st.sampled_from([1, 2, 5, 40]))
    buckets = Buckets(draw(st.integers(0, 5)), draw(st.integers(1, 3)), count, draw(st.integers(-1, count - 1)))
    rows, top_k = draw(st.sampled_from([0, 1, 7, 300])), draw(st.integers(1, 5))
    torch.manual_seed(draw(seeds))
    ids = torch.randint(-3, buckets.first + buckets.width * count + 3, (rows, top_k + 1), dtype=torch.int32)
    return ids[:, :top_k], buckets


def sizes(ids, buckets, padded):
    if padded and len(ids):
        return len(ids) * (buckets.count - (buckets.skip >= 0)), len(ids)
    return int(twin.count(ids, buckets, max(len(ids), 1), 1)[0, 0].sum()) + 3, 0


@given(routed(), st.booleans())
def test_the_twin_sends_each_row_once_to_each_of_its_buckets(case, padded):
    ids, buckets = case
    size, spacing = sizes(ids, buckets, padded)
    permutation, counts = twin.permute(ids, buckets, size, spacing), twin.count(ids, buckets, max(len(ids), 1), 1)[0]
    targets = [[(expert - buckets.first) // buckets.width for expert in row] for row in ids.tolist()]
    expected = []
    for bucket in set(range(buckets.count)) - {buckets.skip}:
        members = [row for row, theirs in enumerate(targets) if bucket in theirs]
        assert counts[:, bucket].tolist() == [len(members), sum(row.count(bucket) for row in targets)]
        for position, row in enumerate(members, len(expected)):
            assert permutation.scatter_index[row, targets[row].index(bucket)] == position
        assert permutation.offsets[bucket] == len(expected) + len(members)
        expected += members + [-1] * (spacing - len(members))
    assert permutation.gather_index.tolist() == expected + [-1] * (size - len(expected))
    assert (permutation.scatter_index >= 0).sum() == (permutation.gather_index >= 0).sum()


@given(routed(), st.integers(1, 3), st.booleans(), st.booleans())
def test_planning(kernels, case, slices, padded, weighted):
    ids, buckets = case
    step = max(math.ceil(len(ids) / slices), 1)
    assert torch.equal(kernels.count(ids, buckets, step, slices), twin.count(ids, buckets, step, slices))
    weights = torch.rand(len(ids), ids.shape[1] + 2)[:, 2:] if weighted else None
    arguments = (ids, buckets, *sizes(ids, buckets, padded), weights)
    assert_same_order(kernels.permute(*arguments), twin.permute(*arguments))
    if weighted:  # The same rows, of which some have arrived from other ranks.
        own = len(ids) // 3
        split = (ids[:own], *arguments[1:4], weights[:own], RoutingMetadata(ids[own:], weights[own:]))
        assert_same_order(kernels.permute(*split), twin.permute(*arguments))
    arguments = (ids, buckets, step, slices, step * buckets.count, step * padded)
    for pair in zip(kernels.permute_slices(*arguments), twin.permute_slices(*arguments), strict=True):
        assert_same_order(*pair)


@st.composite
def messages(draw):
    nodes, per_node, slots = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    ranks = nodes * per_node
    loads = draw(st.sampled_from([0, ranks, ranks * slots]))
    to = Destinations(ranks, per_node, slots, draw(st.integers(1, slots)), loads)
    rows, top_k = draw(st.sampled_from([0, 1, 7, 600])), draw(st.integers(1, 5))
    torch.manual_seed(draw(seeds))
    ids, given_ids = torch.randint(-3, ranks * slots + 3, (2, rows, top_k), dtype=torch.int32)
    slices = draw(st.integers(0, 3))
    header = (0, 1, 16, 2**31 - 1, draw(st.integers(0, 2**31 - 1)))
    return header, ids, given_ids, to, max(math.ceil(rows / max(slices, 1)), 1), slices


def message_by(kernels, header, ids, given_ids, to, step, slices):
    out = torch.full((to.ranks, len(header) + 2 + to.loads + slices * (3 + to.per_node)), -7, dtype=torch.int32)
    kernels.count_message(header, ids, given_ids, to, step, slices, out)
    return out.tolist()


@given(messages())
def test_the_twin_tells_each_rank_what_it_will_get(case):
    header, ids, given_ids, to, step, slices = case
    rows, given = ids.tolist(), [0, *given_ids.flatten().tolist()]
    parts = [expert * to.loads // (to.ranks * to.slots) for row in rows for expert in row]
    for rank, message in enumerate(message_by(twin, *case)):
        expected = [*header, min(given), max(given), *map(parts.count, range(to.loads))]
        node = range(rank - rank % to.per_node, rank - rank % to.per_node + to.per_node)
        for number in range(slices):
            part = rows[number * step : (number + 1) * step]
            targets = [{expert // to.slots for expert in row} for row in part]
            slots = [expert % to.slots for row in part for expert in row if expert // to.slots == rank]
            expected += [sum(not theirs.isdisjoint(node) for theirs in targets), len(slots)]
            expected += [sum(slot < to.own_slots for slot in slots)]
            expected += [sum(other in theirs for theirs in targets) for other in node]
        assert message == expected


@given(messages())
def test_the_message_of_counts(kernels, case):
    assert message_by(kernels, *case) == message_by(twin, *case)


def assert_same_order(actual, expected):
    """Every negative index means "no row"."""
    assert_close(actual._replace(scatter_index=actual.scatter_index.clamp(min=-1)), expected, rtol=0, atol=0)


@given(seeds, widths, floats, st.sampled_from([None, torch.bfloat16, FP8]), st.booleans(), st.integers(0, 3))
def test_gather(kernels, seed, width, dtype, narrow, onto_wire, own):
    torch.manual_seed(seed)
    local, remote = torch.randn(own, width).to(dtype), wire_rows(torch.randn(seed % 5, width), narrow or dtype)
    index = torch.randint(-1, own + len(remote), (seed % 41,), dtype=torch.int32)
    out_dtype = (narrow or dtype) if onto_wire else dtype
    actual, expected = (wire_rows(torch.ones(len(index), width), out_dtype) for _ in range(2))
    kernels.gather(local, remote, index, actual)
    twin.gather(local, remote, index, expected)
    close(plain(actual, width), plain(expected, width))


@given(seeds, widths, floats, floats, st.integers(1, 9), st.booleans())
def test_gather_sum(kernels, seed, width, source_dtype, dtype, top_k, in_place):
    torch.manual_seed(seed)
    source = wire_rows(torch.randn(seed % 7, width), source_dtype)
    scatter_index = torch.randint(-1, len(source), (seed % 23, top_k), dtype=torch.int32)
    start = torch.randn(len(scatter_index), width)
    actual, expected = wire_rows(start, dtype), wire_rows(start, dtype)
    kernels.gather_sum(source, scatter_index, actual if in_place else None, actual)
    twin.gather_sum(source, scatter_index, expected if in_place else None, expected)
    close(actual, expected)


@given(seeds, widths, st.sampled_from([torch.float32, torch.bfloat16, FP8]), st.integers(1, 10), st.booleans())
def test_pack_moves_the_routing_metadata_with_the_rows(kernels, seed, width, wire, top_k, relays):
    torch.manual_seed(seed)

    def metadata(rows):
        return RoutingMetadata(torch.randint(9, (rows, top_k + 2)).int()[:, 2:], torch.rand(rows, top_k + 1)[:, 1:])

    local, remote = torch.randn(3, width), wire_rows(torch.randn(4, width), wire) if relays else None
    index, sources = (
        torch.randint(-1, 3 + 4 * relays, (seed % 41,)).int(),
        (metadata(3), metadata(4) if relays else None),
    )
    results = []
    for implementation in (kernels, twin):
        out, tails = wire_rows(torch.ones(len(index), width), wire), metadata(len(index))
        implementation.pack(local, remote, index, out, MetadataGather(*sources, tails))
        results.append([plain(out, width)[index >= 0], tails.ids, tails.gates[index >= 0]])
    for pair in zip(*results, strict=True):
        close(*pair)


@given(seeds, st.integers(1, 9), st.booleans(), st.booleans())
def test_gather_sum_takes_the_gates_along(kernels, seed, top_k, by_choice, with_rows):
    torch.manual_seed(seed)
    source, scatter_index = torch.randn(7, 130), torch.randint(-1, 7, (seed % 23, top_k)).int()
    gates, addend = (torch.randn(7), None) if by_choice else (torch.randn(7, top_k), torch.randn(scatter_index.shape))
    results = []
    for implementation in (kernels, twin):
        out, out_gates = torch.ones(len(scatter_index), 130), torch.ones(scatter_index.shape)
        rows = (source, scatter_index, None, out) if with_rows else (None, scatter_index, None, None)
        implementation.gather_sum(*rows, GateSum(gates, addend, out_gates))
        results.append((out, out_gates))
    assert_close(*results)


@needs_triton
def test_padding_is_neither_packed_nor_summed():
    with ACCELERATOR:
        kernels, ids = select_kernels("triton", ACCELERATOR), torch.tensor([[0], [-1], [-1], [1], [5]]).int()
        rows, out, gates = torch.ones(5, 8), torch.full((5, 8), 7.0), torch.ones(5, 1)
        kernels.pack(rows, None, ids[:4, 0].contiguous(), out[:4], None)
        assert out[:, 0].tolist() == [1, 7, 7, 1, 7]
        # A rank's own row with no expert needs its zeros, and so does one that it relays.
        order = kernels.permute(ids[:2], Buckets(0, 1, 2), 5, 0, gates[:2], RoutingMetadata(ids[2:], gates[2:]))
        kernels.gather_sum(rows, order.scatter_index, None, out.fill_(7))
        assert out[:, 0].tolist() == [1, 0, 7, 1, 0]


def test_sums_run_in_fp32(kernels):
    source = torch.tensor([[256.0], [1.0], [1.0]], dtype=torch.bfloat16)  # In bf16, 256 + 1 is 256.
    for implementation in (kernels, twin):
        out = source.new_empty(1, 1)
        implementation.gather_sum(source, torch.tensor([[0, 1, 2]], dtype=torch.int32), None, out)
        assert out.item() == 258


@given(seeds, widths, floats, activations, st.sampled_from([0, 1, 9]), st.sampled_from([1.0, 40.0]))
def test_activation(kernels, seed, ffn, dtype, activation, rows, spread):
    torch.manual_seed(seed)
    pre = (spread * torch.randn(rows, ffn * (1 + activation.gated))).to(dtype)
    grad = (torch.randn(rows, ffn) / spread**2).to(dtype)
    weights = torch.rand(rows, dtype=torch.promote_types(dtype, torch.float32)) / spread**2
    close(kernels.activate(activation, pre, weights), twin.activate(activation, pre, weights))
    arguments = (activation, grad, pre, weights)
    for pair in zip(kernels.activate_backward(*arguments), twin.activate_backward(*arguments), strict=True):
        close(*pair)


@given(seeds, activations)
def test_the_twins_backward_is_the_gradient(seed, activation):
    torch.manual_seed(seed)
    pre, weights = torch.randn(5, 8, requires_grad=True), torch.rand(5, requires_grad=True)
    out = twin.activate(activation, pre, weights)
    grad = torch.randn_like(out)
    expected = (*torch.autograd.grad(out, (pre, weights), grad), out)
    assert_close(twin.activate_backward(activation, grad, pre, weights), expected)


@pytest.mark.parametrize("function", ["silu", "gelu", "relu", "gelu_tanh"])
def test_activation_keeps_nan_and_infinity(kernels, function):
    out = kernels.activate(Activation(function, False), torch.tensor([[math.nan, math.inf, 1.0]]), torch.ones(1))
    assert out.isfinite().tolist() == [[False, False, True]]


def through_fp8(kernels, values):
    index, out = torch.arange(len(values), dtype=torch.int32), torch.empty_like(values)
    encoded = wire_rows(torch.zeros_like(values), FP8)
    kernels.gather(values, None, index, encoded)
    kernels.gather(values[:0], encoded, index, out)
    return out


def test_fp8_rounds_every_value_as_torch_does(kernels):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    rows = torch.stack([values, -values, torch.full_like(values, 448.0)], dim=1)
    assert torch.equal(through_fp8(kernels, rows), rows.to(FP8).float())


@pytest.mark.parametrize("magnitude", [1e-36, 1e-12, 1.0, 1e30])
def test_fp8_keeps_zeros_outliers_and_tiny_values(kernels, magnitude):
    torch.manual_seed(0)
    values = torch.randn(3, 300) * magnitude
    values[0], values[1, 5] = 0, 1e6 * magnitude
    for out in (through_fp8(kernels, values), through_fp8(twin, values)):
        error = (out - values).double()
        assert not out[0].any()
        assert abs(error[1, 5]) <= values[1, 5] / 16
        for part in ((1, slice(128, None)), (2,)):  # An outlier costs only its own block of 128.
            assert error[part].norm() < 0.04 * values[part].double().norm()


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_fp8_does_not_make_an_overflow_finite(kernels, bad):
    values = torch.ones(2, 200)
    values[0, 150] = bad
    for out in (through_fp8(kernels, values), through_fp8(twin, values)):
        assert not out[0, 150].isfinite()
        assert (out[0, :128] == 1).all()
        assert (out[1] == 1).all()


def test_offsets_beyond_two_to_the_31_elements(kernels):
    """Rows lie far apart in memory that is never touched, so this costs address space only."""

    def far_apart(values):
        rows = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided(values.shape, (2**30, 1))
        return rows.copy_(values)

    values, order = torch.arange(48.0).view(3, 16).bfloat16(), torch.tensor([2, 0, 1], dtype=torch.int32)
    source, out, weights = far_apart(values), far_apart(values), torch.ones(3)
    kernels.gather(source, source, order + 3, out)
    assert torch.equal(out, values[order])
    kernels.gather(source, None, order, out)
    kernels.gather_sum(source, order[:, None], out, out)
    assert torch.equal(out, 2 * values[order])
    relu = Activation("relu", False)
    assert torch.equal(kernels.activate(relu, source, weights), values)
    assert torch.equal(kernels.activate_backward(relu, source, source, weights)[0], values)
    if kernels.NAME == "triton":
        rows, matrices = (
            ExpertInput(kernels, source, source, order + 3, order.sort().values + 1, weights),
            source[..., None],
        )
        unfused = UnfusedProjections(TorchGemms())
        close(kernels.fused_gemms.project(rows, matrices), unfused.project(rows, values[..., None]))
        arguments = {"chunks": [(rows, source)], "scale": 1.0, "total": None, "rows_first": True, "is_last": True}
        close(kernels.fused_gemms.sum_weight_gradients(**arguments), unfused.sum_weight_gradients(**arguments))


def test_cpp_checks_indices_and_shapes(cpp):
    rows, out = torch.ones(3, 4), torch.zeros(1, 4)
    for bad in (3, -2):
        index = torch.tensor([bad], dtype=torch.int32)
        with pytest.raises(IndexError, match=f"index {bad} is out of range for 3 rows"):
            cpp.gather(rows, None, index, out)
        with pytest.raises(IndexError, match=f"index {bad} "):
            cpp.gather_sum(rows, index[None], None, out)
    ids = torch.zeros(3, 1, dtype=torch.int32)
    with pytest.raises(IndexError, match="no room"):
        cpp.permute(ids, Buckets(0, 1, 2), 2)
    with pytest.raises(IndexError, match="do not cover"):
        cpp.count(ids, Buckets(0, 1, 2), 1, 2)
    with pytest.raises(ValueError, match="dense rows of 4"):
        cpp.gather(rows, None, ids[0], torch.zeros(1, 3))
    with pytest.raises(ValueError, match="int32"):
        cpp.gather(rows, None, ids[0].long(), out)
    assert not out.any()


def test_cpp_gives_the_same_bits_on_every_instruction_set_and_thread_count(cpp, monkeypatch):
    torch.manual_seed(0)
    pre, grad, weights = torch.randn(700, 300), torch.randn(700, 150), torch.rand(700)
    scatter_index = torch.randint(-1, 700, (700, 4), dtype=torch.int32)

    def results(instruction_set, threads):
        monkeypatch.setattr(cpp_arguments, "INSTRUCTION_SET", instruction_set)
        torch.set_num_threads(threads)
        sums = torch.empty_like(pre, dtype=torch.bfloat16)
        cpp.gather_sum(pre, scatter_index, None, sums)
        backwards = [cpp.activate_backward(Activation(f, True), grad, pre, weights) for f in ("silu", "gelu")]
        return sums, through_fp8(cpp, pre), backwards

    for arguments in ((2, 3), (1, 2), (2, 1)):
        assert_close(results(*arguments), results(0, 1), rtol=0, atol=0)


def test_cpp_releases_the_gil(cpp):
    """With thread switches turned off, another thread can only run while the kernel does."""
    pre, weights, ran = torch.ones(4000, 1024), torch.ones(4000), []
    hidden = torch.empty_like(pre)
    arguments = ((1, 0), (0, False, None), cpp.matrix(pre, 1024), weights.data_ptr(), cpp.matrix(hidden, 1024), 1024)
    go = threading.Event()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        deadline = time.monotonic() + 20
        while not ran and time.monotonic() < deadline:
            cpp.native.activate(*arguments)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=5),
    st.sampled_from([1, 7, 8, 37]),
    st.sampled_from([1, 2, 9]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_cpp_gemms_of_a_few_rows(cpp, counts, depth, width, dtype, transposed):
    left, weights = torch.randn(sum(counts), depth).to(dtype), torch.randn(len(counts) + 1, depth, width).to(dtype)
    weights, out = weights.mT.contiguous().mT if transposed else weights, left.new_full((len(left), width), torch.nan)
    Block(cpp, 1, counts, slice(0, len(left)), len(left), len(weights)).gemm_into(out, left, weights)
    expected = torch.cat([rows.double() @ w.double() for rows, w in zip(left.split(counts), weights[1:], strict=True)])
    torch.testing.assert_close(out.double(), expected, rtol=1e-5 if dtype == torch.float32 else 1e-2, atol=1e-5)
    with pytest.raises(IndexError, match="the counts do not fit"):
        cpp.gemm_few_rows(left, weights, 0, [*counts, 1], out)


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=5),
    st.sampled_from([1, 7, 37]),
    st.sampled_from([1, 2, 19]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.booleans(),
)
def test_cpp_weight_gradients_of_a_few_rows(cpp, counts, height, width, dtype, adds):
    left, right = torch.randn(sum(counts), height).to(dtype), torch.randn(sum(counts), width).to(dtype)
    before = torch.randn(len(counts) + 1, height, width).to(dtype)
    if not adds:
        before[1:] = torch.nan
    out = Block(cpp, 1, counts, None, len(left), len(before)).weight_gradient_into(
        before.clone(), left, right, 0.5, adds
    )
    pairs = zip(left.double().split(counts), right.double().split(counts), strict=True)
    expected = torch.stack([0.5 * a.T @ b for a, b in pairs]) + (before[1:] if adds else 0)
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(out[1:].double(), expected, rtol=tolerance, atol=tolerance)
    assert torch.equal(out[0], before[0])
    with pytest.raises(IndexError, match="more counts than experts"):
        cpp.weight_gradient_few_rows(left.float(), right.float(), 1, [*counts, 0], out.float(), 1.0, adds)
