"""`keep_exchanged_rows` for every way into the layer, nested and compiled."""

import functools

import pytest
import torch
import torch.distributed as dist
from helpers import THOROUGH, exchange_log, in_flight, own_tokens, started
from ranks import topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc

pytestmark = pytest.mark.slow

keeping = functools.partial(checkpoint, use_reentrant=False, context_fn=mc.keep_exchanged_rows)
plain = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def direct(function, x):
    return function(x)


class OwnExperts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.dispatcher = mc.Dispatcher(8, topology(None, 2), config)
        self.router, self.experts = mc.TopKRouter(16, 8, 2), mc.Experts(16, 8, len(self.dispatcher.local_experts))

    def forward(self, x):
        plan = self.dispatcher.plan(self.router(x))
        batch = plan.dispatch(x).wait()
        return plan.combine(self.experts(batch.tokens, batch.counts, batch.weights)).wait()


def block(kind, options):
    """Dropout after the layer shows if a recomputation has lost its place among the random numbers."""
    config = mc.DispatchConfig(**options)
    if kind == "dispatcher":
        return nn.Sequential(OwnExperts(config), nn.Dropout(0.3))
    modules = [nn.Sequential(mc.GatedMLP(16, 8), nn.Dropout(0.3)) for _ in range(8)]
    layer = mc.MoE(mc.TopKRouter(16, 8, 2), modules if kind == "modules" else mc.Experts(16, 8, 8), None, config)
    return nn.Sequential(mc.parallelize(layer, topology(None, 2), data_parallel=None), nn.Dropout(0.3))


def gradients_and_exchanges(model, call):
    torch.manual_seed(dist.get_rank())
    model.zero_grad()
    x = own_tokens(9 * (dist.get_rank() != 2), 16).requires_grad_()
    with exchange_log() as events:
        call(x).mul_(2).square().sum().backward()
    assert in_flight(events) == 0
    return [x.grad, *(parameter.grad for parameter in model.parameters())], len(started(events))


def nested(kind, options, outer, inner, sends_again):
    model = nn.Sequential(*(block(kind, options) for _ in range(3)))
    expected, exchanges = gradients_and_exchanges(model, lambda x: model[2](model[1](model[0](x)).sin()))
    grads, sent = gradients_and_exchanges(
        model, lambda x: outer(lambda x: model[2](inner(model[1], model[0](x)).sin()), x)
    )
    assert_close(grads, expected)
    assert (sent > exchanges) == sends_again


KINDS = ["stacked", "modules", "dispatcher"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("outer", "inner", "sends_again"),
    [
        (keeping, direct, False),
        (keeping, keeping, False),
        (keeping, plain, True),
        (keeping, reentrant, True),
        (plain, keeping, True),
        (reentrant, keeping, True),
    ],
)
def test_only_regions_without_it_send_their_tokens_again(pools, kind, outer, inner, sends_again):
    pools[4 if THOROUGH or inner is direct else 2].run(nested, kind, {"chunks": 2}, outer, inner, sends_again, limit=60)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("options", [{"max_rows": 8}, {"padded": True, "max_tokens": 9, "capacity_factor": 0.5}])
def test_with_other_options(two_ranks, kind, options):
    two_ranks.run(nested, kind, options, keeping, keeping, False)


def compiled(options, backend, compiles):
    torch.compiler.reset()
    model = block("stacked", options)[:1]
    mc.attach_aux_loss(model, 1.0)
    compile_ = functools.partial(torch.compile, backend=backend, fullgraph=bool(options))
    if compiles == "the region":
        call = functools.partial(keeping, compile_(lambda x: model(x).sin()))
    else:
        call = compile_(
            lambda x: checkpoint(lambda x: model(x).sin(), x, use_reentrant=False, context_fn=mc.keep_exchanged_rows)
        )
    expected = gradients_and_exchanges(model, lambda x: model(x).sin())
    for _ in range(2):
        assert_close(gradients_and_exchanges(model, call), expected)


@pytest.mark.parametrize(
    ("options", "backend", "compiles"),
    [
        ({}, "aot_eager", "the checkpoint"),
        ({"padded": True, "max_tokens": 9}, "eager", "the checkpoint"),
        ({"padded": True, "max_tokens": 9}, "aot_eager", "the checkpoint"),
        ({"padded": True, "max_tokens": 9}, "aot_eager", "the region"),
        ({"padded": True, "max_tokens": 9}, "inductor", "the checkpoint"),
    ],
)
def test_compiled(two_ranks, options, backend, compiles):
    two_ranks.run(compiled, options, backend, compiles)
