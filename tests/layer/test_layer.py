"""The layer's promises beyond equality with the reference: overlap, repeatability, memory and no hidden state."""

import copy
import gc
import math
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import FP8, empty_means_nan, exchange_log, in_flight, own_tokens, sharded_layer, small_layer, started
from ranks import topology
from torch.nn.utils import parametrize
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.comm.groups import Group, HierarchicalGroup
from moe_comm.dispatch.layout import Layout
from moe_comm.dispatch.planner import chunk_count
from moe_comm.dispatch.wire import Wire
from moe_comm.experts import blocked
from moe_comm.experts.blocked import BlockedExperts
from moe_comm.experts.blocks import Block
from moe_comm.links import Link
from moe_comm.tools.diagnostics.measure import peak_bytes
from moe_comm.tools.diagnostics.reference import reference_forward
from moe_comm.tools.plan.cluster import TargetCluster


def results(layer, x, **arguments):
    x = x.detach().requires_grad_()
    y = layer(x, **arguments)
    return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("shape", [(16,), (5, 16), (2, 3, 16), (2, 0, 16), (1, 2, 3, 16)])
def test_any_leading_shape_with_no_set_up(shape):
    layer, x = small_layer(shared=True), own_tokens(*shape)
    assert_close(layer(x), reference_forward(layer, x)[0])


def test_input_and_gradient_that_are_not_contiguous():
    layer = small_layer()
    for x in (own_tokens(16, 9).T, own_tokens(9, 40)[:, 3:19], own_tokens(1, 16).expand(9, 16)):
        assert_close(results(layer, x), results(layer, x.contiguous()))
    x = own_tokens(9, 16).requires_grad_()
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (layer(x), reference_forward(layer, x)[0])))


def test_given_routing_with_repeats_and_gaps():
    layer, x = small_layer().double(), own_tokens(3, 16).double().requires_grad_()
    ids = torch.tensor([[2, 2, 5], [-1, -1, -1], [7, -1, 7]], dtype=torch.int32)
    weights = torch.rand(3, 3, dtype=torch.float64, requires_grad=True)
    assert_close(
        layer(x, routing=mc.Routing(ids, weights)), reference_forward(layer, x, routing=mc.Routing(ids, weights))[0]
    )
    assert torch.autograd.gradcheck(lambda x, weights: layer(x, routing=mc.Routing(ids, weights)), (x, weights))


def one_bad_token(bad, options):
    layer, x = sharded_layer(2, shared=True, **options), own_tokens(12, 16)
    clean = layer(x)
    x[3] = bad
    y, grad_x, *_ = results(layer, x)
    others = torch.arange(12) != 3
    assert_close(y[others], clean[others])
    assert not y[3].isfinite().any()
    assert grad_x[others].isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"padded": True}, {"wire_dtype": FP8}])
def test_a_non_finite_token_touches_no_other(four_ranks, bad, options):
    four_ranks.run(one_bad_token, bad, options)


def nan_padding(options):
    layer, x = sharded_layer(2, router={"balance_loss": 0.1, "z_loss": 0.1}, **options), own_tokens(12, 16)
    mask = torch.arange(12) < 4 * dist.get_rank()
    x = x.masked_fill(~mask[:, None], math.nan).requires_grad_()
    with empty_means_nan():
        y = layer(x, mask=mask)
        (y.sum() + mc.aux_loss(layer)).backward()
    assert not y[~mask].any()
    assert not x.grad[~mask].any()
    assert all(tensor.isfinite().all() for tensor in (y, x.grad, *(p.grad for p in layer.parameters())))


@pytest.mark.parametrize("options", [{}, {"padded": True, "max_tokens": 20, "capacity_factor": 1.0}])
def test_padding_that_is_nan_reaches_no_output_or_gradient(four_ranks, options):
    four_ranks.run(nan_padding, options)


def one_job():
    return [tensor.tolist() for tensor in results(sharded_layer(2, top_k=4, shared=True, chunks=3), own_tokens(40, 16))]


def test_the_same_job_twice_gives_the_same_bits(four_ranks):
    first = four_ranks.run(one_job)
    four_ranks.stop()
    assert four_ranks.run(one_job) == first


def shared_expert_overlap(hierarchical):
    layer = sharded_layer(2, shared=True, hierarchical=hierarchical)
    flying = []
    with exchange_log() as events:
        layer.shared_expert.register_forward_hook(lambda *_: flying.append(in_flight(events)))
        for parameter in layer.shared_expert.parameters():
            parameter.register_hook(lambda _: flying.append(in_flight(events)))
        overlapped = results(layer, own_tokens(20, 16))
    assert flying == [1] * 4
    assert in_flight(events) == 0

    shared, layer.shared_expert = layer.shared_expert, None
    x = own_tokens(20, 16).requires_grad_()
    y = layer(x) + shared(x)
    apart = y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters(), *shared.parameters()])
    assert_close(overlapped, apart)


@pytest.mark.parametrize("hierarchical", [False, True])
def test_the_shared_expert_runs_while_rows_are_in_flight_in_both_passes(four_ranks, hierarchical):
    four_ranks.run(shared_expert_overlap, hierarchical)


def pipelining():
    layer, seen = sharded_layer(2, chunks=4), []

    def spy(name):
        method = getattr(BlockedExperts, name)

        def noted(*args, **kwargs):
            starts = [event[1] for event in started(events)]
            waits = [event[1] for event in events if event[0] == "wait"]
            seen.append({stage.split()[-1] for stage in starts if starts.count(stage) > waits.count(stage)})
            return method(*args, **kwargs)

        return mock.patch.object(BlockedExperts, name, noted)

    with exchange_log() as events, spy("forward"), spy("input_gradients"):
        results(layer, own_tokens(40, 16))
    assert len(seen) == 8
    assert all(seen)
    assert seen[1] == seen[5] == {"nodes", "node"}  # Both hops are busy while the second chunk computes.
    return [event[:2] for event in events]


def test_chunks_compute_while_both_hops_are_busy_and_all_ranks_keep_one_order(four_ranks):
    first, *others = four_ranks.run(pipelining)
    assert others == [first] * 3


def test_the_default_chunk_count_follows_size_and_topology():
    def chunks(tokens, node_sizes, device, hidden=512):
        group = HierarchicalGroup(Group(ranks=tuple(range(sum(node_sizes)))), node_sizes=node_sizes)
        layout = Layout(64, group, mc.DispatchConfig())
        return chunk_count(layout, Wire(torch.float32, hidden, 8, torch.float32), torch.device(device), tokens)

    assert chunks(16, (2, 2), "cpu") == chunks(128, (2, 2), "cuda", 7168) == chunks(2048, (4,), "cpu") == 1
    assert chunks(2048, (2, 2), "cpu") > 1
    assert chunks(2048, (8,) * 8, "cuda", 7168) > chunks(2048, (8,), "cuda", 7168) == 1
    assert chunks(16384, (8,), "cuda", 7168) > 1


def test_a_link_profile_steers_the_defaults():
    def defaults(across_bandwidth, top_k=8):
        links = mc.LinkProfile(Link(0, 1e9), Link(0, across_bandwidth), ports_per_node=None)
        layout = TargetCluster(2, 2, 4).layout(0, 64, mc.DispatchConfig(), links)
        wire = Wire(torch.float32, 512, top_k, torch.float32)
        return len(layout.levels(top_k)), chunk_count(layout, wire, torch.device("cpu"), 4096)

    assert [defaults(bandwidth) for bandwidth in (1e7, 3e8, 1e10)] == [(2, 8), (2, 4), (1, 2)]
    assert defaults(1e7, top_k=1)[0] == 1


def collapse(max_rows, options):
    layer, x = sharded_layer(2, hidden=64, max_rows=max_rows, **options), own_tokens(400, 64)
    routing = mc.Routing(torch.tensor([[0, 1]]).repeat(400, 1), torch.full((400, 2), 0.5))
    sizes, split = [], blocked.split_into_blocks

    with mock.patch.object(blocked, "split_into_blocks", lambda rows: sizes.append(len(rows.gates)) or split(rows)):
        peak = peak_bytes(lambda: layer(x.requires_grad_(), routing=routing).sum().backward(), x.device)
    return max(sizes), peak, x.grad.tolist()


@pytest.mark.parametrize("options", [{}, {"padded": True}])
def test_collapsed_routing_stays_within_max_rows_and_drops_nothing(four_ranks, options):
    rows, peak, grad = four_ranks.run(collapse, None, options)[0]
    bounded_rows, bounded_peak, bounded_grad = four_ranks.run(collapse, 300, options)[0]
    assert rows == 3200
    assert 200 < bounded_rows <= 300
    assert bounded_peak < peak / 4
    assert_close(bounded_grad, grad, rtol=1e-4, atol=1e-6)


def two_passes_before_backward():
    layer = sharded_layer(2, shared=True, chunks=2)
    a, b = own_tokens(9, 16), own_tokens(4 + dist.get_rank(), 16, seed=1)
    one_by_one = [sum(pair) for pair in zip(results(layer, a)[2:], results(layer, b)[2:], strict=True)]
    loss = layer(a).square().sum() + layer(b).square().sum()
    for _ in range(2):
        assert_close(list(torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)), one_by_one)
    with exchange_log() as events:
        torch.autograd.grad(loss, layer.experts.down_proj)
    assert started(events)
    assert in_flight(events) == 0


def test_two_forward_passes_may_precede_whole_repeated_or_partial_backward_passes(four_ranks):
    four_ranks.run(two_passes_before_backward)


def nothing_is_left_behind():
    layer = sharded_layer(shared=True, chunks=2, router={"balance_loss": 0.1})
    gc.disable()  # A reference cycle would hold activations until a collection.
    try:
        x = own_tokens(30, 16).requires_grad_()

        def passes(count):
            for _ in range(count):
                layer(x)
                layer.tally.restart()  # The tally keeps a few numbers for each of up to 64 calls.

        assert peak_bytes(lambda: passes(20), x.device) == peak_bytes(lambda: passes(3), x.device)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: kept.append(weakref.ref(t)) or t):
            y = layer(x)
        y.sum().backward()
        assert len(kept) > 20
        assert not any(reference() is not None for reference in kept)
    finally:
        gc.enable()


def test_memory_is_freed_without_the_garbage_collector(two_ranks):
    two_ranks.run(nothing_is_left_behind)


def test_a_thousand_unread_losses_leave_one_alive():
    layer, x, losses = small_layer(router={"balance_loss": 0.1}), own_tokens(4, 16), []
    layer.router.register_forward_hook(lambda _, __, routing: losses.append(weakref.ref(routing.loss)))
    for _ in range(1000):
        layer(x)
    assert sum(loss() is not None for loss in losses) == 1


def copies():
    layer, x = mc.parallelize(small_layer(router={"z_loss": 0.1}), topology(2), data_parallel=None), own_tokens(5, 16)
    layer(x).sum().backward()
    twin = copy.deepcopy(layer)
    twin.zero_grad()
    twin(x).sum().backward()
    assert torch.equal(twin.experts.down_proj.grad, layer.experts.down_proj.grad)


def test_deepcopy_and_pickle_work_after_a_forward_pass(four_ranks):
    four_ranks.run(copies)
    layer, x = small_layer(router={"z_loss": 0.1}), own_tokens(5, 16)
    y = layer(x)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), y)


def test_no_gradient_is_computed_for_frozen_weights():
    layer = small_layer()
    layer.experts.gate_up_proj.requires_grad_(False)
    method = Block.weight_gradient_into
    with mock.patch.object(Block, "weight_gradient_into", autospec=True, side_effect=method) as calls:
        layer(own_tokens(5, 16)).sum().backward()
    assert [(call.args[2].shape[1], call.args[3].shape[1]) for call in calls.call_args_list] == [(16, 8)]


def test_parametrized_weights_are_read_at_each_call():
    layer, x = small_layer(), own_tokens(5, 16)
    parametrize.register_parametrization(layer.experts, "down_proj", torch.nn.Tanh())
    original = layer.experts.parametrizations.down_proj.original
    assert_close(*(torch.autograd.grad(y.sum(), original) for y in (layer(x), reference_forward(layer, x)[0])))


def test_inference_mode_and_in_place_use_of_the_output():
    layer, x = small_layer(), own_tokens(5, 16)
    with torch.inference_mode():
        expected = layer(x)
    y = layer(x)
    y += x
    y.sum().backward()
    assert_close(y, expected + x)
