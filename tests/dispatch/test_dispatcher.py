"""The two verbs, and what they put on the wire."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from helpers import FP8, empty_means_nan, exchange_log, own_tokens, sharded_layer, small_layer, started
from hypothesis import given
from hypothesis import strategies as st
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.routing.capacity import positions_in_expert


def random_routing(tokens, top_k, num_experts, seed=0):
    """With repeated ids and -1s."""
    noise = torch.Generator().manual_seed(seed + dist.get_rank())
    ids = torch.randint(-1, num_experts, (tokens, top_k), generator=noise)
    return mc.Routing(ids, torch.rand(tokens, top_k, generator=noise, dtype=torch.float64))


def total(value):
    dist.all_reduce(value)
    return value


def transposes(tokens, top_k, per_rank, seed, options):
    count, num_experts = tokens[dist.get_rank()], 4 * per_rank
    dispatcher = mc.Dispatcher(num_experts, topology(None, 2), mc.DispatchConfig(**options))
    plan = dispatcher.plan(random_routing(count, top_k, num_experts, seed))
    x = own_tokens(count, 5, seed=seed).double().requires_grad_()
    with empty_means_nan():
        batch = plan.dispatch(x).wait()
        rows = own_tokens(*batch.tokens.shape, seed=seed + 1).double().requires_grad_()
        y = plan.combine(rows).wait()
        assert_close(total((batch.tokens * rows).sum().detach()), total((x * y).sum().detach()))
        # So each is the other's backward pass, to the bit.
        assert torch.equal(torch.autograd.grad(batch.tokens, x, rows)[0], y)
        assert torch.equal(torch.autograd.grad(y, rows, x)[0], batch.tokens)
    assert options["padded"] or batch.counts.sum() == len(batch.tokens)


@given(
    st.lists(st.integers(0, 12), min_size=4, max_size=4),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(0, 1000),
    st.fixed_dictionaries(
        {"hierarchical": st.booleans(), "padded": st.booleans(), "capacity_factor": st.sampled_from([None, 0.5])}
    ),
)
def test_combine_is_the_transpose_of_dispatch(four_ranks, tokens, top_k, per_rank, seed, options):
    four_ranks.run(transposes, tokens, top_k, per_rank, seed, options)


def own_experts(dtype, options):
    """Expert e multiplies by e + 1, so the result is known without any communication."""
    dispatcher = mc.Dispatcher(8, topology(None, 2), mc.DispatchConfig(**options))
    tokens = 6 * (dist.get_rank() != 1)
    routing = random_routing(tokens, 3, 8)
    weights = routing.weights = routing.weights.float().requires_grad_()
    x = own_tokens(2, tokens // 2, 4).to(dtype).requires_grad_(tokens > 0)
    plan = dispatcher.plan(routing)
    batch = plan.dispatch(x).wait()
    factors = (torch.tensor(dispatcher.local_experts) + 1).repeat_interleave(batch.counts)
    factors = torch.cat([factors, torch.full((len(batch.tokens) - len(factors),), math.nan)])
    y = plan.combine(batch.tokens * factors[:, None] * batch.weights[:, None]).wait()
    expected = (x * ((routing.expert_ids + 1) * weights).sum(1).view(2, tokens // 2, 1)).to(dtype)
    inputs, tolerance = [weights, x][: 1 + x.requires_grad], 1e-5 if dtype == torch.float32 else 0.1
    assert_close(
        (y, torch.autograd.grad(y.sum(), inputs)),
        (expected, torch.autograd.grad(expected.sum(), inputs)),
        rtol=tolerance,
        atol=tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"hierarchical": False}, {}, {"padded": True, "max_tokens": 8}])
def test_with_the_users_own_experts(four_ranks, dtype, options):
    four_ranks.run(own_experts, dtype, options)


def rows_between_nodes(chunks):
    layer, x = sharded_layer(2, num_experts=16, top_k=6, chunks=chunks), own_tokens(50, 16).requires_grad_()
    with exchange_log() as events:
        layer(x).sum().backward()
    remote = (layer.router(x).expert_ids // 8 != dist.get_rank() // 2).any(1).sum()
    sent = torch.tensor(sum(sum(event[2]) for event in started(events, "across nodes")))
    assert total(sent) == 4 * total(remote)
    assert len(started(events)) == 8 * chunks  # On CPUs, the counts travel with the check that ranks are in step.
    assert all(event[2][dist.get_rank() % 2] == 0 for event in started(events, "inside the node"))


@pytest.mark.parametrize("chunks", [1, 4])
def test_a_token_crosses_to_a_node_once_in_each_of_four_exchanges(four_ranks, chunks):
    four_ranks.run(rows_between_nodes, chunks)


def padding(hierarchical, factor, chunks):
    tokens = [40, 25, 0, 31][dist.get_rank()]
    options = {"capacity_factor": factor, "hierarchical": hierarchical, "chunks": chunks}
    torch.manual_seed(0)
    variable = sharded_layer(2, **options)
    torch.manual_seed(0)
    padded, x = sharded_layer(2, padded=True, **options), own_tokens(tokens, 16)
    with exchange_log() as events:
        y = padded(x)
    assert_close(y, variable(x))
    capacity = math.ceil((factor or 100) * 40 * 2 / 8)
    bounds = {"between ranks": min(40, 2 * capacity)}
    if hierarchical:  # A relay holds the rows of both nodes.
        bounds = {"across nodes": min(40, 4 * capacity), "inside the node": 2 * min(40, 2 * capacity)}
    for stage, bound in bounds.items():
        splits = [sorted(event[2]) for event in started(events, f"dispatch {stage}")]
        assert all(own == 0 and len(set(others)) == 1 for own, *others in splits)
        assert sum(split[-1] for split in splits) == bound


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("factor", [None, 0.5, 1.25, 4.0])
@pytest.mark.parametrize("chunks", [1, 3])
def test_padded_splits_are_equal_and_no_larger_than_either_bound(four_ranks, hierarchical, factor, chunks):
    four_ranks.run(padding, hierarchical, factor, chunks)


def narrow_wire(wire_dtype, share, error):
    torch.manual_seed(0)
    exact = sharded_layer(2, hidden=512, top_k=4)
    narrow = copy.deepcopy(exact)
    narrow.layout = sharded_layer(2, hidden=512, top_k=4, wire_dtype=wire_dtype).layout
    results = []
    for layer in (exact, narrow):
        x = own_tokens(64, 512).requires_grad_()
        with exchange_log() as events:
            y = layer(x)
            y.backward(1e-20 * own_tokens(64, 512, seed=1))  # Far below anything that FP8 holds unscaled.
        results.append((y.double(), x.grad.double(), layer.experts.down_proj.grad.double()))
    for wanted, got in zip(*results, strict=True):
        assert 0 < (got - wanted).norm() < error * wanted.norm()
    exchanges = started(events, "across nodes")
    assert sum(sum(e[2]) * e[3] for e in exchanges) <= share * sum(sum(e[2]) * 512 * 4 for e in exchanges)

    x = own_tokens(64, 512).requires_grad_()
    narrow.zero_grad()
    narrow(x).backward(torch.ones(64, 512).index_fill(1, torch.tensor(7), math.inf if dist.get_rank() == 0 else 1))
    assert not narrow.experts.down_proj.grad.isfinite().all()


@pytest.mark.parametrize(("wire_dtype", "share", "error"), [(torch.bfloat16, 0.52, 0.01), (FP8, 0.4, 0.06)])
def test_narrow_wires_save_bytes_and_keep_tiny_and_infinite_gradients(four_ranks, wire_dtype, share, error):
    four_ranks.run(narrow_wire, wire_dtype, share, error)


def test_capacity_keeps_the_largest_weights_with_ties_by_position_and_non_finite_last():
    weights = torch.tensor([[math.nan], [0.5], [math.inf], [0.9], [0.5], [-1.0], [0.7]])
    ids = torch.tensor([[0]] * 6 + [[1]])
    assert positions_in_expert(ids, weights).flatten().tolist() == [4, 1, 5, 0, 2, 3, 0]


def test_capacity_counts_masked_tokens_and_adds_repeated_ids():
    layer, x = small_layer(num_experts=4, capacity_factor=1.0), own_tokens(4, 16)  # 2 for each expert
    ids = torch.tensor([[0, 0], [0, -1], [0, -1], [0, 1]])
    weights = torch.tensor([[0.3, 0.3], [0.4, 9.0], [0.5, 9.0], [9.0, 9.0]])
    y = layer(x, mask=torch.tensor([True, True, True, False]), routing=mc.Routing(ids, weights))
    assert y.any(1).tolist() == [True, False, True, False]


def test_misuse_is_explained():
    dispatcher = mc.Dispatcher(4, mc.Topology())
    plan = dispatcher.plan(mc.Routing(torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1)))
    with pytest.raises(RuntimeError, match=r"call dispatch\(x\).wait\(\) first"):
        plan.combine(torch.ones(3, 2))
    with pytest.raises(ValueError, match=r"for 3 tokens .* shape \[4, 2\]"):
        plan.dispatch(torch.ones(4, 2))
    pending = plan.dispatch(torch.ones(3, 2))
    assert pending.wait() is pending.wait()
    with pytest.raises(ValueError, match=r"batch's 3, but got shape \[2, 2\]"):
        plan.combine(torch.ones(2, 2))
    with pytest.raises(ValueError, match="max_rows=5 needs several rounds"):
        mc.Dispatcher(4, mc.Topology(), mc.DispatchConfig(max_rows=5))
