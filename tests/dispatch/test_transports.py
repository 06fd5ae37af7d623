"""Transports that use public names only: the example's, and the one in the manual."""

import ast
import copy
import dataclasses
import random
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    assert_matches_reference,
    empty_means_nan,
    exchange_log,
    needs_interpreter,
    own_tokens,
    sharded_layer,
    small_layer,
    started,
)
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ranks import topology
from recordings import report
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.comm.exchange import Exchange
from moe_comm.tools.diagnostics.parity import Case, Trial
from moe_comm.transports import Delivery

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/all_gather_transport.py"
sys.path.append(str(EXAMPLE.parent))  # The ranks import the example by its name too.
from aligned_gemms import AlignedGemms  # noqa: E402
from all_gather_transport import AllGatherTransport, compare  # noqa: E402

manual = {"__name__": __name__}
exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/transports.md").read_text(), re.DOTALL)[1], manual)
SimpleAllToAll = manual["SimpleAllToAll"]


class Blocking(AllGatherTransport):
    """Waits for its exchanges itself, and so never yields."""

    def _blocking(name):
        def transfer(self, *arguments):
            steps = getattr(AllGatherTransport, name)(self, *arguments)
            try:
                while True:
                    next(steps).wait()
            except StopIteration as stop:
                return stop.value
            yield

        return transfer

    dispatch, combine_backward = _blocking("dispatch"), _blocking("combine_backward")
    dispatch_backward = _blocking("dispatch_backward")
    combine = _blocking("combine")


class LeavesOwnRows(AllGatherTransport):
    """Delivers its own rank's part as padding."""

    leaves_own_rows = True

    def dispatch(self, network, handle, tokens, ids, gates):
        delivery = yield from super().dispatch(network, handle, tokens, ids, gates)
        delivery.ids.view(network.size, -1)[network.rank] = -1
        return delivery

    def combine(self, network, handle, results, out):
        yield from self.dispatch_backward(network, handle, results, out, None)

    def dispatch_backward(self, network, handle, grads, *outs):
        sums = [None if out is None else out.new_empty(grads.count, out.shape[1]) for out in outs]
        grads.sum_into(*sums)
        for out, whole in zip(outs, sums, strict=True):
            if out is not None:
                part = out.new_empty(handle.rows_per_rank, out.shape[1])
                yield network.reduce_scatter([part], [whole[len(out) :]])
                out.copy_(whole[: len(out)] + part[: len(out)])


class OneBuffer(AllGatherTransport):
    """Delivers all rows in one buffer, and overwrites that in the next transfer."""

    supports_chunks = supports_lending = False

    def __init__(self):
        self.buffer, self.is_busy = torch.empty(1 << 16, dtype=torch.uint8), False

    def through_buffer(self, transfer):
        assert not self.is_busy
        self.is_busy = True
        self.buffer.data.fill_(255)
        result = yield from transfer
        self.is_busy = False
        return result

    def in_buffer(self, rows):
        return self.buffer.data[: rows.nbytes].view(rows.dtype).view(rows.shape).copy_(rows)

    def dispatch(self, *arguments):
        delivery = yield from self.through_buffer(super().dispatch(*arguments))
        return delivery._replace(rows=self.in_buffer(delivery.rows))

    def combine_backward(self, *arguments):
        return self.in_buffer((yield from self.through_buffer(super().combine_backward(*arguments))))

    def combine(self, *arguments):
        return self.through_buffer(super().combine(*arguments))

    def dispatch_backward(self, *arguments):
        return self.through_buffer(super().dispatch_backward(*arguments))


class Shuffled(AllGatherTransport):
    """Delivers rows in a new order each time, which an opaque handle holds. Earlier chunks take more exchanges."""

    def prepare(self, network, batch):
        handles = super().prepare(network, batch)
        return [(handle, 2 * (len(handles) - number)) for number, handle in enumerate(handles)]

    def dispatch(self, network, handle, tokens, ids, gates):
        handle, detours = handle
        for _ in range(detours):
            yield network.all_gather([torch.empty(network.size, 1)], [torch.zeros(1, 1)])
        *parts, _ = yield from super().dispatch(network, handle, tokens, ids, gates)
        order = torch.tensor(random.sample(range(len(parts[0])), len(parts[0])), dtype=torch.int64)
        return Delivery(*(part[order] for part in parts), SimpleNamespace(order=order, inner=handle))

    def combine(self, network, handle, results, out):
        yield from self.dispatch_backward(network, handle, results, out, None)

    def combine_backward(self, network, handle, grad):
        return (yield from super().combine_backward(network, handle.inner, grad))[handle.order]

    def dispatch_backward(self, network, handle, grads, *outs):
        def sum_into(*sums):
            grads.sum_into(*sums)
            for tensor in filter(torch.is_tensor, sums):
                tensor[handle.order] = tensor.clone()

        in_order = SimpleNamespace(count=grads.count, sum_into=sum_into)
        yield from super().dispatch_backward(network, handle.inner, in_order, *outs)


TRANSPORTS = [AllGatherTransport, SimpleAllToAll, Blocking, LeavesOwnRows, OneBuffer, Shuffled]
CASES = {
    "plain": (Case(tokens=(7, 3)), {}),
    "bf16 under autocast": (Case(dtype=torch.bfloat16, autocast=True), {}),
    "an empty rank, masks": (Case(tokens=(13, 0), masked=True), {}),
    "no tokens": (Case(tokens=(0,)), {}),
    "a rank with no expert": (Case(experts_per_rank=1, fewer_experts=1), {}),
    "capacity": (Case(tokens=(21, 9)), {"capacity_factor": 0.7}),
    "placed, with copies": (Case(spare_slots=2, bias=True), {}),
    "rounds": (Case(collapsed=True), {"max_rows": 12}),
    "modules": (Case(activation="modules", tokens=(9, 0)), {}),
    "only the router's gradient returns": (Case(frozen=("x",)), {}),
    "only the tokens' gradient returns": (Case(frozen=("router",)), {}),
    "nothing returns": (Case(frozen=("x", "router")), {}),
}


def plugged(case, transport, **options):
    return dataclasses.replace(case, dispatch=mc.DispatchConfig(transport=transport, **options))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(two_ranks, transport, name):
    case, options = CASES[name]
    two_ranks.run(assert_matches_reference, plugged(case, transport, **options))


@pytest.mark.parametrize("activation", ["swiglu", "modules"])
def test_a_chunk_that_arrives_early_waits_for_its_turn(two_ranks, activation):
    two_ranks.run(assert_matches_reference, plugged(Case(activation=activation), Shuffled, chunks=4))


def test_deferred_weight_gradients_do_not_read_a_reused_buffer(two_ranks):
    two_ranks.run(assert_matches_reference, plugged(Case(), OneBuffer, gemm=AlignedGemms(4)))


@st.composite
def any_options(draw):
    padded = draw(st.booleans())
    max_tokens = draw(st.sampled_from([None, 21])) if padded else None
    return {
        "capacity_factor": draw(st.sampled_from([None, 0.25, 1.0])),
        "padded": padded,
        "max_tokens": max_tokens,
        "chunks": draw(st.sampled_from([None, 2, 5])),
        "max_rows": draw(st.sampled_from([None, None, 16])),
        "rebalance": draw(st.sampled_from([None, True])) if max_tokens is None else None,
    }


any_case = st.builds(
    Case,
    tokens=st.tuples(st.integers(8, 21), *[st.integers(0, 21)] * 3).flatmap(st.permutations).map(tuple),
    experts_per_rank=st.integers(1, 4),
    top_k=st.integers(1, 4),
    masked=st.booleans(),
    skew=st.sampled_from([0, 3]),
    spare_slots=st.sampled_from([None, 1]),
    seed=st.integers(0, 1000),
)


@settings(max_examples=30, phases=[Phase.generate])
@given(any_case, any_options(), st.sampled_from([(None, 2), (2, None)]))
def test_the_example_with_every_capability(four_ranks, case, options, layout):
    four_ranks.run(assert_matches_reference, plugged(case, AllGatherTransport, **options), *layout)


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize("transport", [AllGatherTransport, LeavesOwnRows])
def test_triton_kernels_leave_no_sum_unwritten(two_ranks, transport):
    two_ranks.run(assert_matches_reference, plugged(Case(tokens=(6, 3), masked=True), transport, kernels="triton"))


def wrapped(transport):
    wrappers = [
        lambda layer: lambda x, mask: checkpoint(layer, x, use_reentrant=False),
        lambda layer: lambda x, mask: checkpoint(layer, x, use_reentrant=False, context_fn=mc.keep_exchanged_rows),
        lambda layer: torch.compile(layer, backend="aot_eager"),
    ]
    for wrap in wrappers:
        trial = Trial(plugged(Case(tokens=(9, 5)), transport), topology())
        with empty_means_nan():
            assert max(trial.errors(wrap(trial.layer)).values()) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("transport", [AllGatherTransport, Shuffled])
def test_checkpointed_and_compiled(two_ranks, transport):
    two_ranks.run(wrapped, transport)


def accumulated(transport):
    torch.manual_seed(0)
    model = mc.parallelize(torch.nn.Sequential(*(small_layer(transport=transport) for _ in range(2))), topology())
    batches = [own_tokens(9, 16, seed=seed) for seed in range(4)]
    mc.accumulate_gradients(model, batches, lambda x: model(x).square().mean())
    return [parameter.grad for parameter in model.parameters()]


def dispatched(transport):
    dispatcher = mc.Dispatcher(8, topology(), mc.DispatchConfig(transport=transport))
    router, narrow = mc.TopKRouter(16, 8, 2), torch.randn(16, 5)
    x = own_tokens(7 + dist.get_rank(), 16).requires_grad_()
    plan = dispatcher.plan(router(x))
    first, second = plan.dispatch(x), dispatcher.plan(router(-x)).dispatch(-x)
    batch, other = first.wait(), second.wait()
    y = plan.combine(batch.tokens.tanh() @ narrow * batch.weights[:, None]).wait()
    (y.square().sum() + other.tokens.square().sum()).backward()
    return y.detach(), batch.counts, x.grad, router.weight.grad


def agrees_with_the_default(function, transport):
    torch.manual_seed(0)
    expected = function(None)
    torch.manual_seed(0)
    assert_close(function(transport), expected)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("function", [accumulated, dispatched])
def test_accumulation_and_a_dispatcher(two_ranks, function, transport):
    two_ranks.run(agrees_with_the_default, function, transport)


def with_one_faulty_rank():
    layer, x = sharded_layer(transport=AllGatherTransport), own_tokens(6, 16)
    with pytest.raises(ValueError, match="hidden_size"):
        layer(x[:, :15] if dist.get_rank() == 1 else x)
    routing = mc.Routing(torch.full((6, 1), 8 * dist.get_rank()), torch.ones(6, 1))
    with pytest.raises(ValueError, match="rank 1 routes to expert 8"):
        layer(x, routing=routing)
    with pytest.raises(ValueError, match="transport must be the same on every rank"):
        sharded_layer(transport=TRANSPORTS[dist.get_rank()])
    assert layer(x).shape == x.shape


def test_a_fault_reaches_every_rank(two_ranks):
    two_ranks.run(with_one_faulty_rank)


def recorded(folder):
    layer = sharded_layer(transport=AllGatherTransport)
    with mc.record_traffic(layer, folder) as recorder:
        layer(own_tokens(10, 16).requires_grad_()).sum().backward()
        recorder.step()


def test_traffic_is_recorded(two_ranks, command, tmp_path):
    two_ranks.run(recorded, tmp_path)
    # Four transfers carry 10 rows of 16 floats. Dispatch adds two ids and two gates, and its backward two gradients.
    in_rows = 10 * 4 * (4 * 16 + 4 + 2)
    sent = report(command, tmp_path)["byte_matrix"][0][1]
    assert in_rows < sent < in_rows + 200  # The rest is the message of counts.


def instances():
    layer = sharded_layer(transport=SimpleAllToAll)
    transport = layer.layout.transport
    with exchange_log() as events:
        layer(own_tokens(4096, 16))
    mc.move_experts(layer, mc.Placement({"": [[4, 5, 6, 7], [0, 1, 2, 3]]}), None)
    assert len(started(events, "combine")) == 1
    assert type(transport.users) is SimpleAllToAll
    assert layer.layout.transport is transport
    assert sharded_layer(transport=SimpleAllToAll).layout.transport is not transport
    assert copy.deepcopy(layer).layout.transport is not transport


def test_each_layer_keeps_one_instance(two_ranks):
    two_ranks.run(instances)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"chunks": 2}, ValueError, "chunks=2 needs a transport with supports_chunks"),
        ({"rebalance": True}, ValueError, "supports_lending"),
        ({"padded": True, "max_tokens": 8}, ValueError, "supports_padding"),
        ({"wire_dtype": torch.bfloat16}, ValueError, "supports_wire_dtype"),
        ({"hierarchical": True}, ValueError, "built-in transport"),
        ({"transport": AllGatherTransport()}, TypeError, "pass the class itself"),
        ({"transport": "deepep"}, TypeError, "subclass of moe_comm.Transport"),
        ({"transport": mc.Transport}, TypeError, r"lacks \['combine', "),
    ],
)
def test_what_a_transport_cannot_do_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        mc.DispatchConfig(**{"transport": SimpleAllToAll, **options})


def with_mistakes():
    def delivering(change):
        def dispatch(self, *arguments):
            return change((yield from AllGatherTransport.dispatch(self, *arguments)))

        return {"dispatch": dispatch}

    def combine_by(function):
        return {"combine": lambda self, network, handle, results, out: iter([function(network, results, out)])}

    def forgets_to_return(self, *arguments):
        yield from AllGatherTransport.combine_backward(self, *arguments)

    def forgets_to_yield(self, *arguments):
        list(AllGatherTransport.combine(self, *arguments))
        yield from ()

    mistakes = {
        "and not yielded it": {"combine": forgets_to_yield},
        "must be a generator": {"combine": lambda *arguments: None},
        "give padding the id -1": delivering(lambda found: found._replace(ids=found.ids * 0 + 4 * dist.get_rank())),
        "unit stride": combine_by(lambda network, results, out: results.sum_into(out.new_empty(16, 12).T)),
        "a handle for each": {"prepare": lambda self, network, batch: None},
        "must return a moe_comm.transports.Delivery": delivering(tuple),
        "must deliver rows as torch.float32": delivering(lambda found: found._replace(rows=found.rows.double())),
        r"must deliver gates as .* \[12, 2\]": delivering(lambda found: found._replace(gates=found.gates[1:])),
        "exactly once": delivering(lambda found: found._replace(ids=torch.full_like(found.ids, -1))),
        r"sum_into needs rows of \[12, 16\]": combine_by(lambda network, results, out: results.sum_into(out)),
        r"matrix \[12, 16\]": combine_by(lambda network, results, out: network.reduce_scatter([out], [out])),
        "must yield an Exchange": combine_by(lambda network, results, out: None),
        "must return the gradients": {"combine_backward": forgets_to_return},
    }
    for words, methods in mistakes.items():
        layer = sharded_layer(transport=type("Faulty", (AllGatherTransport,), methods))
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            layer(own_tokens(6, 16)).sum().backward()


def test_a_mistake_in_a_transport_is_named(two_ranks):
    two_ranks.run(with_mistakes)


def test_the_example_is_short_public_and_runs(two_ranks):
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    imported = {(node.module, name.name) for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}
    assert {module for module, _ in imported if "moe_comm" in module} == {"moe_comm.transports"}
    assert {name for module, name in imported if "moe_comm" in module} <= set(mc.transports.__all__)
    attributes = [(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
    assert {name for owner, name in attributes if owner == "mc"} <= set(mc.__all__)
    used = {name for owner, name in attributes if owner == "network"}
    assert used == {"size", "all_gather", "reduce_scatter"}
    assert len(EXAMPLE.read_text().splitlines()) < 200
    two_ranks.run(compare)


def frames_at_exchanges():
    """Returns the package's frames at each token exchange of a forward pass."""
    layer, stacks, begin = sharded_layer(ranks_per_node=2, chunks=2, shared=True), [], Exchange.begin

    def noted(self, *arguments):
        stacks.append([frame.name for frame in traceback.extract_stack() if "/moe_comm/" in frame.filename])
        return begin(self, *arguments)

    with mock.patch.object(Exchange, "begin", noted):
        layer(own_tokens(8, 16))
    return stacks


def test_the_way_to_a_collective_is_short(four_ranks):
    stacks = four_ranks.run(frames_at_exchanges)[0]
    assert len(stacks) == 8
    # On gloo, one more frame posts the messages.
    assert max(map(len, stacks)) + 1 <= 8, stacks
