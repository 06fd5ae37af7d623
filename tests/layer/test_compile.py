"""The layer under torch.compile."""

import pytest
import torch
import torch.distributed as dist
from helpers import FP8, exchange_log, own_tokens, sharded_layer, small_layer
from ranks import topology
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm import DispatchConfig
from moe_comm.layer import compiled
from moe_comm.tools.diagnostics.parity import Case, Trial

pytestmark = pytest.mark.slow


def static(**options):
    return DispatchConfig(padded=True, max_tokens=24, **options)


def whole_graph(case, backend):
    torch.compiler.reset()
    trial = Trial(case, topology(None, 2))
    errors = trial.errors(torch.compile(trial.layer, fullgraph=True, backend=backend))
    assert max(errors.values()) <= case.tolerance, errors


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        (1, Case(static())),
        (4, Case(static(chunks=2), tokens=(24, 0, 7, 1), masked=True)),
        (4, Case(static(capacity_factor=0.4, chunks=2, hierarchical=False), tokens=(20, 9), bias=True)),
        (2, Case(static(wire_dtype=FP8, max_rows=40), dtype=torch.bfloat16, autocast=True)),
        (2, Case(static(), tokens=(5, 0), frozen=("router", "experts", "shared_expert"))),
    ],
)
def test_static_shapes_compile_whole_in_both_passes(pools, ranks, case):
    pools[ranks].run(whole_graph, case, "aot_eager")


def test_static_shapes_compile_with_inductor(two_ranks):
    two_ranks.run(whole_graph, Case(static(chunks=2), tokens=(24, 9)), "inductor", limit=380)


def idle_rank(trains):
    torch.compiler.reset()
    layer = sharded_layer(padded=True, max_tokens=8).requires_grad_(False)
    x = own_tokens(5 * dist.get_rank(), 16).requires_grad_(trains)
    results = []
    for call in (torch.compile(layer, fullgraph=True), layer):
        with torch.set_grad_enabled(trains), exchange_log() as events:
            y = call(x)
            results.append([y, *(torch.autograd.grad(y.sum(), x) if trains else ()), len(events)])
    assert_close(*results)


@pytest.mark.parametrize("trains", [False, True])
def test_inductor_keeps_the_exchanges_of_a_rank_with_no_tokens(two_ranks, trains):
    two_ranks.run(idle_rank, trains)


def test_reentrant_checkpointing_cannot_lose_a_compiled_layers_loss():
    torch.compiler.reset()
    layer = small_layer(router={"balance_loss": 0.1})
    checkpoint(torch.compile(layer, backend="eager"), own_tokens(4, 16).requires_grad_(), use_reentrant=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        mc.aux_loss(layer)


def declared_shapes(options, trains):
    layer = sharded_layer(2, padded=True, max_tokens=12, **options)
    x = own_tokens(12, 16)
    routing = layer.router(x)
    floats = [x, routing.weights.detach(), *(w.detach() for w in layer.experts.parameters())]
    arguments = (floats, routing.expert_ids, layer.mark(), 12, layer.layout.key, "silu", True, trains)
    real, declared = compiled._forward(*arguments), compiled._forward_shapes(*arguments)
    assert [(t.shape, t.dtype, t.stride()) for t in real] == [(t.shape, t.dtype, t.stride()) for t in declared]
    assert len({tensor.untyped_storage().data_ptr() for tensor in real}) == len(real)


@pytest.mark.parametrize(
    "options", [{}, {"chunks": 3, "wire_dtype": FP8}, {"capacity_factor": 0.5, "kernels": "torch"}]
)
@pytest.mark.parametrize("trains", [False, True])
def test_the_operation_returns_the_shapes_that_it_declares(four_ranks, options, trains):
    four_ranks.run(declared_shapes, options, trains)


def changing_batches(options):
    torch.compiler.reset()
    layer = small_layer(shared=True, router={"balance_loss": 0.1}, **options)
    model = mc.parallelize(nn.Sequential(nn.Linear(16, 16), layer, nn.Linear(16, 16)), topology(), data_parallel=None)
    counter = CompileCounterWithBackend("aot_eager")
    fast, graphs = torch.compile(model, backend=counter, fullgraph=bool(options)), []
    for step in range(6):
        x = own_tokens(10 + step + dist.get_rank(), 16, seed=step)
        losses = [call(x).square().sum() + mc.aux_loss(model) for call in (fast, model)]
        assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
        graphs.append(counter.frame_count)
    assert graphs[1] == graphs[-1]  # The second batch makes the token count symbolic.
    return graphs[0], set(torch._dynamo.utils.counters.pop("graph_break", {}))


def test_variable_size_mode_breaks_the_graph_at_the_layer_only_and_does_not_recompile(two_ranks):
    graphs, reasons = two_ranks.run(changing_batches, {})[0]
    assert graphs >= 2
    # The hooks that mark a call of the model are outside its forward, in a frame that the layer would break anyway.
    allowed = ("dispatch_and_combine", "_Calls.begin", "_Calls.end")
    assert [reason for reason in reasons if not any(name in reason for name in allowed)] == []


def test_static_mode_does_not_recompile_when_token_counts_change(two_ranks):
    assert two_ranks.run(changing_batches, {"padded": True, "max_tokens": 20, "capacity_factor": 1.0})[0][0] == 1


def test_too_many_tokens_are_refused_when_compiled():
    torch.compiler.reset()
    layer = torch.compile(small_layer(padded=True, max_tokens=4), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="5 tokens, more than max_tokens=4"):
        layer(torch.ones(5, 16))
