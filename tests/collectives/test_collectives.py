"""The collectives, on real processes."""

import copy
import dataclasses
import functools
import itertools
import os
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import empty_means_nan, needs_cuda, own_tokens, sharded_layer
from hypothesis import given
from hypothesis import strategies as st
from ranks import Ranks, topology
from torch.nn.parallel import DistributedDataParallel

import moe_comm as mc
from moe_comm import collectives
from moe_comm.collectives import ALGORITHMS, BucketAverager, ReductionConfig, background, ddp_hook, executor
from moe_comm.collectives.rounding import round_stochastically
from moe_comm.links import Link, LinkProfile
from moe_comm.pricing.algorithms import steps_of

pytestmark = pytest.mark.slow

BF16 = torch.bfloat16
STEPPED = [(name, algorithm) for name, algorithms in ALGORITHMS.items() for algorithm in algorithms[1:]]
SLOW_NETWORK = LinkProfile(Link(1e-5, 2e9), Link(1e-4, 5e7), backend="gloo")
REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "min": torch.amin, "max": torch.amax}


@given(
    st.one_of(
        st.lists(st.integers(1, 4), min_size=1, max_size=5),
        st.builds(lambda size, count: [size] * count, st.integers(1, 4), st.integers(1, 5)),
    ),
    st.integers(0, 100),
)
def test_on_any_cluster_the_steps_deliver_each_share_exactly_once(nodes, root):
    ranks = sum(nodes)
    root, own = root % ranks, np.arange(ranks)
    start = np.eye(ranks * ranks, dtype=np.int8).reshape(ranks, ranks, -1)  # [rank, block, whose shares it holds]
    for name, algorithm in STEPPED:
        held = start.copy()
        steps = steps_of(name, algorithm, tuple(nodes), root)
        for step in steps:
            before, pairs = held.copy(), list(zip(step.source, step.target, strict=True))
            assert len(set(pairs)) == len(pairs)
            for (source, target), first, count, into in zip(pairs, step.first, step.count, step.into, strict=True):
                assert source != target
                blocks = np.arange(count) * step.stride
                held[target, into + blocks] = (
                    before[source, first + blocks] + step.reduces * held[target, into + blocks]
                )
        found, expected = {
            "broadcast": (held, start[root]),
            "reduce": (held[root], start.sum(0)),
            "all_reduce": (held, start.sum(0)),
            "all_gather": (held, start[own, own]),
            "reduce_scatter": (held[own, own], start.sum(0)),
            "all_to_all": (held, start.swapaxes(0, 1)),
        }[name]
        assert (found == expected).all(), (name, algorithm)
        reducing = [step.reduces for step in steps]
        assert reducing == sorted(reducing, reverse=True)  # The executor averages where the sums end.
        if algorithm == "tree":
            assert len(steps) == (ranks - 1).bit_length() * (2 if name == "all_reduce" else 1)


def expected_result(name, inputs, rank, op="sum", root=0):
    def own_rows(tensor):
        rows = -(-len(tensor) // len(inputs))
        return tensor[rank * rows : (rank + 1) * rows]

    if name == "broadcast":
        return inputs[root]
    if name == "all_gather":
        return torch.cat([torch.atleast_1d(tensor) for tensor in inputs])
    if name == "all_to_all":
        return torch.cat([own_rows(tensor) for tensor in inputs])
    if name == "reduce" and rank != root:
        return inputs[rank]
    total = REDUCTIONS[op](torch.stack(inputs).double(), 0).to(inputs[0].dtype)
    return own_rows(total) if name == "reduce_scatter" else total


def every_algorithm(ranks_per_node):
    layout, rank, ranks = topology(None, ranks_per_node), dist.get_rank(), dist.get_world_size()
    shapes = [(7, 3), (1, 2), (0, 2), (60,), (), (13,)]
    ops, dtypes = ["sum", "avg", "min", "max", "avg", "sum"], [torch.float32, torch.float16, torch.int64]
    for name, (number, shape) in itertools.product(ALGORITHMS, enumerate(shapes)):
        if not shape and name in ("reduce_scatter", "all_to_all"):
            continue
        options = {"op": ops[number]} if "reduce" in name else {}
        options |= {"root": (number + 1) % ranks} if name in ("broadcast", "reduce") else {}
        dtype = dtypes[number % 3] if "reduce" in name else (torch.float32, torch.int16, torch.bool)[number % 3]
        # Small multiples of the rank count, so that every order of summing and dividing is exact.
        inputs = [(own_tokens(shape, rank=r).mul(3).round() * ranks).to(dtype) for r in range(ranks)]
        expected = expected_result(name, inputs, rank, **options)
        for algorithm in ALGORITHMS[name]:
            tensor = inputs[rank].clone().t().contiguous().t()
            with empty_means_nan():
                result = getattr(collectives, name)(tensor, layout, algorithm=algorithm, async_op=number % 2, **options)
                result = result.wait() if number % 2 else result
            torch.testing.assert_close(result, expected, rtol=0, atol=0, msg=f"{name} {algorithm} {shape}")
            assert result is tensor if name in ("broadcast", "reduce", "all_reduce") else tensor.equal(inputs[rank])


@pytest.mark.parametrize(("ranks", "ranks_per_node"), [(1, None), (2, 1), (3, None), (3, 2), (4, 2), (5, 2)])
def test_every_algorithm_equals_native_and_the_definition(pools, ranks, ranks_per_node):
    pools[ranks].run(every_algorithm, ranks_per_node)


def in_segments():
    layout, rank = topology(None, 2), dist.get_rank()
    inputs = [own_tokens(1_600_003, rank=r).mul(3).round() * layout.world_size for r in range(layout.world_size)]
    for name, options in (
        ("all_reduce", {"op": "avg"}),
        ("all_reduce", {"op": "max", "wire_dtype": BF16}),
        ("reduce", {"op": "avg", "root": 3}),
        ("broadcast", {"root": 1}),
    ):
        with mock.patch.object(executor, "_exchange", wraps=executor._exchange) as exchange:
            result = getattr(collectives, name)(inputs[rank].clone(), layout, algorithm="hierarchical", **options)
        size = result.nbytes // 2 if options.pop("wire_dtype", None) else result.nbytes
        assert result.equal(expected_result(name, inputs, rank, **options)), (name, options)
        price = collectives.price(name, "hierarchical", size, layout.stage.node_sizes, SLOW_NETWORK)
        assert exchange.call_count == price.steps > len(steps_of(name, "hierarchical", layout.stage.node_sizes))


@pytest.mark.parametrize("ranks", [4, 5])
def test_large_hierarchical_collectives_run_in_the_staggered_segments_that_are_priced(pools, ranks):
    pools[ranks].run(in_segments)


def test_without_a_process_group_there_is_nothing_to_do():
    for name in ALGORITHMS:
        tensor = torch.arange(5.0)
        assert getattr(collectives, name)(tensor, mc.Topology(), async_op=True).wait().tolist() == [0, 1, 2, 3, 4]


@contextmanager
def sent_bytes():
    """Yields the bytes that this rank sends to each member of its group."""
    sent, exchange = np.zeros(dist.get_world_size()), executor._exchange

    def counting(incoming, outgoing, group):
        for peer, values in outgoing:
            sent[peer] += values.nbytes
        exchange(incoming, outgoing, group)

    with mock.patch.object(executor, "_exchange", counting):
        yield sent


def bytes_of_every_algorithm():
    found = {}
    for name, algorithm in STEPPED:
        with sent_bytes() as found[name, algorithm]:
            tensor = torch.ones(25 if name == "all_gather" else 100)
            getattr(collectives, name)(tensor, topology(None, 2), algorithm=algorithm)
    with sent_bytes() as found["narrow"]:
        collectives.all_reduce(torch.ones(100), topology(None, 2), wire_dtype=BF16)
    return found


def test_the_model_counts_the_bytes_that_are_sent(four_ranks):
    ranks = four_ranks.run(bytes_of_every_algorithm)
    sent = {key: np.stack([found[key] for found in ranks]) for key in ranks[0]}
    between_nodes = {key: max(table[:2, 2:].sum(), table[2:, :2].sum()) for key, table in sent.items()}
    for key in STEPPED:
        price = collectives.price(*key, 400, (2, 2), SLOW_NETWORK)
        assert price.bytes_per_rank == sent[key].sum(1).max(), key
        assert price.bytes_through_busiest_rank == (sent[key].sum(0) + sent[key].sum(1)).max(), key
        assert price.bytes_per_node == between_nodes[key], key
    keys = ("all_reduce", "ring"), ("all_reduce", "hierarchical"), "narrow"
    assert [between_nodes[key] / 400 for key in keys] == [1.5, 1.0, 0.5]


def follows_the_profile(path):
    measured, rank = mc.Topology(2, 2, links=path), dist.get_rank()
    assert measured.links == measured.replicas.links == SLOW_NETWORK
    for hierarchy, numbers, stepped, total in (
        (measured, 100_000, True, 6),
        (topology(None, 2), 100_000, False, 6),
        (measured.replicas, 100_000, False, 2 + 2 * (rank % 2)),
        (measured.experts, 10, False, 1 + 4 * (rank // 2)),
    ):
        with sent_bytes() as sent:
            assert collectives.all_reduce(torch.full((numbers,), float(rank)), hierarchy).eq(total).all()
        assert sent.any() == stepped
    assert collectives.broadcast(torch.tensor(rank), measured.replicas, algorithm="tree", root=1) == 2 + rank % 2


def test_auto_leaves_native_only_where_the_profile_shows_a_gain(four_ranks, tmp_path):
    SLOW_NETWORK.save(tmp_path / "links.json")
    four_ranks.run(follows_the_profile, tmp_path / "links.json")


def narrow_wire():
    layout, rank = topology(None, 2), dist.get_rank()
    inputs = [own_tokens(4001, rank=r).to(BF16) for r in range(layout.world_size)]
    exact = torch.stack(inputs).double().sum(0)

    def error(**options):
        total = collectives.all_reduce(inputs[rank].clone(), layout, **options)
        return ((total.double() - exact).norm() / exact.norm()).item()

    rounded_once = ((exact.to(BF16).double() - exact).norm() / exact.norm()).item()
    assert error(algorithm="pairwise", wire_dtype=BF16) == pytest.approx(rounded_once, rel=1e-3)
    assert error(algorithm="native") > 1.2 * rounded_once

    for name in ("reduce", "all_reduce", "reduce_scatter"):
        for algorithm, dtype in itertools.product(ALGORITHMS[name][1:], (torch.float32, BF16)):
            options = {"algorithm": algorithm, "op": "avg", "wire_dtype": BF16, "stochastic_rounding": dtype == BF16}
            result = getattr(collectives, name)(inputs[rank].to(dtype, copy=True), layout, **options)
            expected = expected_result(name, [tensor.to(dtype) for tensor in inputs], rank, "avg")
            torch.testing.assert_close(result, expected, rtol=0.02, atol=0.03)
            if name == "all_reduce":
                assert all(theirs.equal(result) for theirs in collectives.all_gather(result[None], layout))

    # A quarter of the way from 1 to the next bf16: rounding to nearest loses it every time.
    between = functools.partial(torch.full, (20_000,), 1 + 2**-9)
    options = {"op": "avg", "wire_dtype": BF16, "algorithm": "pairwise"}
    assert collectives.all_reduce(between(), layout, **options).eq(1).all()
    first, second = (collectives.all_reduce(between(), layout, stochastic_rounding=True, **options) for _ in range(2))
    assert first.double().mean().item() - 1 == pytest.approx(2**-9, rel=0.06)
    assert not first.equal(second)


@pytest.mark.parametrize("ranks", [4, 5])
def test_a_bf16_wire_sums_in_fp32_and_leaves_the_same_bits_everywhere(pools, ranks):
    pools[ranks].run(narrow_wire)


@given(st.lists(st.floats(width=32), min_size=1, max_size=20))
def test_stochastic_rounding_picks_a_neighbour_and_keeps_what_bf16_holds(numbers):
    values, noise = torch.tensor(numbers).repeat(8), torch.Generator().manual_seed(0)
    rounded = round_stochastically(values, noise)
    assert rounded.isnan().equal(values.isnan())
    lower = (values.view(torch.int32) >> 16).short()
    assert torch.isin(rounded.view(torch.int16) - lower, torch.tensor([0, 1]))[~values.isnan()].all()
    torch.testing.assert_close(round_stochastically(rounded.float(), noise), rounded, rtol=0, atol=0, equal_nan=True)


def in_the_background():
    layout, rank = topology(None, 2), dist.get_rank()
    if rank == 0:  # The others start only after this rank's call has returned.
        future = collectives.all_reduce(torch.ones(9), layout, algorithm="ring", async_op=True)
        assert not future.done()
    dist.barrier()
    if rank != 0:
        future = collectives.all_reduce(torch.ones(9), layout, algorithm="ring", async_op=True)
    finished = threading.Event()
    future.add_done_callback(lambda _: finished.set())
    assert finished.wait(60)  # Nobody has called `wait` to push it on.
    assert future.value().eq(4).all()

    layer, x = sharded_layer(2), own_tokens(30, 16)
    undisturbed, futures = layer(x), []
    for number, algorithm in enumerate(ALGORITHMS["all_reduce"] * 2):
        hierarchy = layout.experts if number % 2 else layout
        with torch.inference_mode(number == 3):
            tensor = torch.full((50_001,), float(number))
            futures.append(collectives.all_reduce(tensor, hierarchy, algorithm=algorithm, async_op=True))
        assert layer(x).equal(undisturbed)
        dist.all_reduce(other := torch.ones(3), group=layout.all_ranks.flat.process_group)
        assert other.eq(4).all()
    assert collectives.all_gather(torch.tensor(rank), layout, algorithm="ring").tolist() == [0, 1, 2, 3]
    assert all(future.wait().eq(4 * number).all() for number, future in reversed(list(enumerate(futures))))


def test_asynchronous_calls_go_on_unattended_and_among_other_traffic(four_ranks):
    four_ranks.run(in_the_background)


def small_ddp(layout, config=None, sparse=False):
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(9, 32, sparse=sparse), *(torch.nn.Linear(32, 32) for _ in range(4))]
    group = layout.stage.flat.process_group
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group, bucket_cap_mb=0.004)
    if config is not None:
        model.register_comm_hook(BucketAverager(layout, config), ddp_hook)
    return model


def gradients(model):
    for _ in range(2):  # DDP makes its real buckets after the first pass.
        model.zero_grad()
        model(torch.arange(3) + dist.get_rank()).square().sum().backward()
    return torch.cat([parameter.grad.to_dense().flatten() for parameter in model.parameters()])


def hooked():
    layout = topology(None, 2)
    expected = gradients(small_ddp(layout))
    for config, sparse, tolerance in (
        (ReductionConfig(), True, 1e-6),
        (ReductionConfig(algorithm="hierarchical"), False, 1e-6),
        (ReductionConfig(wire_dtype=BF16, stochastic_rounding=True), False, 1e-2),
    ):
        model = small_ddp(layout, config, sparse)
        state = torch.get_rng_state()
        with sent_bytes() as sent:
            found = gradients(model)
        assert (found - expected).norm() / expected.norm() < tolerance
        assert sent.any() == (config != ReductionConfig())
        assert torch.get_rng_state().equal(state)
    assert copy.deepcopy(BucketAverager(layout.replicas)).start(torch.ones(2)).wait().tolist() == [1, 1]

    model, events = small_ddp(layout, ReductionConfig(algorithm="ring")), []
    gradients(model)
    model.module[0].weight.register_hook(lambda _: events.append("last gradient"))
    start = BucketAverager.start
    with mock.patch.object(BucketAverager, "start", lambda *given: events.append("bucket") or start(*given)):
        gradients(model)
    assert events.index("last gradient") >= 2


def test_the_ddp_hook_gives_ddps_gradients_and_starts_during_backward(four_ranks):
    four_ranks.run(hooked)


@pytest.mark.parametrize(
    ("name", "tensor", "options", "message"),
    [
        ("all_reduce", torch.ones(2), {"algorithm": "rnig"}, "must be one of 'auto', 'native', 'ring'"),
        ("all_to_all", torch.ones(2), {"algorithm": "tree"}, "algorithm of all_to_all"),
        ("all_reduce", torch.ones(2), {"op": "mean"}, "op must be one of"),
        ("all_reduce", torch.ones(2).long(), {"op": "avg"}, "need floating point"),
        ("all_reduce", torch.ones(2).bool(), {}, "not torch.bool"),
        ("all_reduce", torch.ones(2), {"wire_dtype": torch.float16}, "wire_dtype must be"),
        ("all_reduce", torch.ones(2), {"wire_dtype": BF16, "algorithm": "native"}, "sums in the dtype that it sends"),
        ("all_reduce", torch.ones(2), {"stochastic_rounding": True}, "needs wire_dtype"),
        ("all_reduce", torch.ones(2).to_sparse(), {}, "not torch.sparse_coo"),
        ("all_gather", [1.0], {}, "not list"),
        ("broadcast", torch.ones(2), {"root": 1}, "root must be from 0 to 0"),
        ("reduce_scatter", torch.tensor(1.0), {}, "first dimension"),
    ],
)
def test_bad_arguments_are_named(name, tensor, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(collectives, name)(tensor, mc.Topology(), **options)


def disagreements(folder):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"shape must be the same on every rank.*\[3\]\) on ranks \[1\]"):
        collectives.all_reduce(torch.ones(2 + rank), topology(), check=True)
    with pytest.raises(ValueError, match="algorithm must be the same"):
        BucketAverager(topology(), ReductionConfig(algorithm=("ring", "tree")[rank]))
    with pytest.raises(ValueError, match="links must be the same"):
        mc.Topology(links=dataclasses.replace(SLOW_NETWORK, ports_per_node=1 + rank))
    with pytest.raises(ValueError, match=r"on ranks \[1\]: cannot read .*1.json: no such file"):
        mc.Topology(links=folder / f"{rank}.json")


def test_ranks_that_disagree_all_raise(two_ranks, tmp_path):
    SLOW_NETWORK.save(tmp_path / "0.json")
    two_ranks.run(disagreements, tmp_path)


def a_peer_dies():
    model = small_ddp(topology(), ReductionConfig(algorithm="ring"))
    loss = model(torch.arange(3)).sum()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"all_reduce \(ring\) failed among ranks \[0, 1\]"):
        loss.backward()


def test_a_dead_peer_is_an_error_in_backward():
    ranks = Ranks(2, timeout=20)
    try:
        ranks.run(a_peer_dies, may_die=[1])
    finally:
        ranks.stop()


def on_meta():
    """The meta device has no values, so any host read raises."""
    with mock.patch.object(executor, "_exchange") as exchange:
        for name, algorithm in STEPPED:
            options = {"op": "avg", "wire_dtype": BF16} if "reduce" in name else {}
            tensor = torch.empty(1001, 3, device="meta")
            future = getattr(collectives, name)(
                tensor, topology(None, 2), algorithm=algorithm, async_op=True, **options
            )
            assert future.wait().is_meta
    messages = [values for call in exchange.call_args_list for _, values in call.args[0] + call.args[1]]
    assert messages
    assert all(values.is_meta and values.is_contiguous() for values in messages)


def test_the_steps_read_nothing_on_the_host(four_ranks):
    four_ranks.run(on_meta)


def test_on_a_gpu_the_work_and_its_event_are_on_a_side_stream_that_waited_for_the_caller():
    log = mock.MagicMock()
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(background, "Future", log.Future))
        patches.enter_context(mock.patch.object(background.torch, "cuda", log.cuda))
        background.run_behind(log.start, log.tensor, mc.Topology().world)
    names = [name for name, *_ in log.mock_calls]
    order = ["cuda.Stream().wait_stream", "tensor.record_stream", "cuda.stream().__enter__", "start", "start()"]
    order += ["Future().set_result", "cuda.stream().__exit__"]
    assert [name for name in names if name in order] == order
    assert not any("synchronize" in name for name in names)


@needs_cuda
def test_on_cuda_a_future_is_ready_for_the_callers_stream():
    tensor = torch.ones(1 << 24, device="cuda").cumsum(0)
    assert collectives.all_gather(tensor, mc.Topology(), async_op=True).wait().equal(tensor)
