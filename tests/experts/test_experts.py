"""Any module may be an expert, and `Experts` may be called like any module."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import empty_means_nan, exchange_log, in_flight, own_tokens
from hypothesis import given
from hypothesis import strategies as st
from models import whole
from ranks import topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.tools.diagnostics.reference import reference_forward


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)

    def forward(self, x):
        return self.function(self.linear, x)


EXPERTS = {
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.ReLU(inplace=True)),
    "identity": nn.Identity,
    "zeros": lambda: Calls(lambda _, x: torch.zeros_like(x)),
    "a constant": lambda: Calls(lambda linear, x: linear.bias.expand_as(x)),
    "transposed": lambda: Calls(lambda linear, x: (linear.weight @ x.T).T),
    "wider dtype": lambda: Calls(lambda linear, x: linear(x).double()),
    "checkpointed": lambda: Calls(lambda linear, x: checkpoint(linear, x, use_reentrant=False)),
}


def unusual_experts(kind, options):
    """Only the first rank's are unusual, so ranks build different graphs."""
    experts = [EXPERTS[kind](), EXPERTS[kind](), nn.Linear(8, 8), nn.Linear(8, 8)]
    alone = mc.MoE(mc.TopKRouter(8, 4, 2, z_loss=0.1), experts, dispatch=mc.DispatchConfig(**options))
    layer = mc.parallelize(copy.deepcopy(alone), topology(), data_parallel=None)
    mc.attach_aux_loss(layer, 0.0)
    x = own_tokens(7, 8).requires_grad_()
    y = layer(x)
    y.square().sum().backward()
    for rank in range(2):
        theirs = own_tokens(7, 8, rank=rank).requires_grad_()
        routing = alone.router(theirs)
        expected = sum(
            ((routing.expert_ids == number) * routing.weights).sum(1, keepdim=True) * expert(theirs.clone()).float()
            for number, expert in enumerate(alone.experts)
        )
        expected.square().sum().backward()
        if rank == dist.get_rank():
            assert_close((y, x.grad), (expected, theirs.grad))
    for name, parameter in layer.experts.named_parameters():
        grad = alone.experts.get_parameter(name).grad
        assert_close(parameter.grad, None if grad is None else grad / 2)


@pytest.mark.parametrize("kind", EXPERTS)
@pytest.mark.parametrize("options", [{}, {"chunks": 2, "padded": True}, {"max_rows": 6}])
def test_unusual_modules(two_ranks, kind, options):
    two_ranks.run(unusual_experts, kind, options, limit=30)


@pytest.mark.parametrize("options", [{}, {"max_rows": 4}])
def test_a_tensor_from_outside_gets_its_gradient_and_a_hook_runs_once(options):
    source = torch.ones(8, requires_grad=True)
    style, calls = 2 * source, []
    experts = [Calls(lambda linear, x: linear(x) * style) for _ in range(2)]
    layer, x = mc.MoE(mc.TopKRouter(8, 2, 2), experts, dispatch=mc.DispatchConfig(**options)), own_tokens(5, 8)
    expected = torch.autograd.grad(reference_forward(layer, x)[0].sum(), source, retain_graph=True)[0]
    experts[0].linear.weight.register_hook(calls.append)
    layer(x).sum().backward()
    assert_close(source.grad, expected)
    assert len(calls) == 1
    with pytest.raises(RuntimeError, match=r"no backward pass was planned: pass x\.requires_grad_"):
        layer.requires_grad_(False)(x)


@pytest.mark.parametrize(("result", "message"), [(lambda x: (x,), "a tuple"), (lambda x: x[:, :4], r"shape \[5, 4\]")])
def test_a_result_that_does_not_fit_is_named(result, message):
    with pytest.raises(ValueError, match=rf"shaped like its input, \[5, 8\], but Calls returned {message}"):
        mc.MoE(mc.TopKRouter(8, 1, 1), [Calls(lambda _, x: result(x))])(own_tokens(5, 8))


def overlap_and_partial_backward():
    layer = mc.MoE(mc.TopKRouter(8, 4, 2), [nn.Linear(8, 8) for _ in range(4)], nn.Linear(8, 8))
    layer, flying = mc.parallelize(layer, topology(), data_parallel=None), []
    x, own = own_tokens(7, 8).requires_grad_(), next(layer.experts.parameters())
    with exchange_log() as events:
        layer.shared_expert.register_forward_hook(lambda *_: flying.append(in_flight(events)))
        layer.shared_expert.weight.register_hook(lambda _: flying.append(in_flight(events)))
        layer(x).sum().backward()
        assert flying == [1, 1]
        assert_close(torch.autograd.grad(layer(x).sum(), own)[0], own.grad)
        assert_close(torch.autograd.grad(layer(x).sum(), x)[0], x.grad)
    assert in_flight(events) == 0


def test_the_shared_expert_overlaps_and_gradients_can_be_asked_for_alone(two_ranks):
    two_ranks.run(overlap_and_partial_backward)


class Residual(nn.Module):
    def __init__(self, kind, in_place):
        super().__init__()
        torch.manual_seed(0)
        experts = [mc.GatedMLP(8, 8) for _ in range(4)] if kind == "modules" else mc.Experts(8, 8, 4)
        config = mc.DispatchConfig(padded=True, max_tokens=6) if kind == "compiled" else mc.DispatchConfig()
        self.linear, self.in_place = nn.Linear(8, 8), in_place
        self.moe = mc.MoE(mc.TopKRouter(8, 4, 2), experts, nn.Linear(8, 8) if kind == "shared" else None, config)
        if kind == "compiled":
            self.moe.forward = torch.compile(self.moe.forward, backend="eager")

    def forward(self, x):
        y = self.moe(x := self.linear(x))
        return (y.add_(x) if self.in_place else y + x).square().mean()


def in_place_under_fsdp(kind):
    torch.compiler.reset()
    grads = []
    for in_place in (False, True):
        model = mc.parallelize(Residual(kind, in_place), topology(2), data_parallel="fsdp")
        model(own_tokens(2, 3, 8)).backward()
        grads.append([whole(parameter.grad) for parameter in model.parameters()])
    assert_close(*grads)


@pytest.mark.parametrize("kind", ["stacked", "shared", "modules", "compiled"])
@pytest.mark.slow
def test_the_output_may_be_changed_in_place_under_fsdp(four_ranks, kind):
    four_ranks.run(in_place_under_fsdp, kind)


def test_a_dispatchers_results_may_be_changed_in_place():
    dispatcher, x = mc.Dispatcher(4, mc.Topology()), own_tokens(2, 3, 8).requires_grad_()
    plan = dispatcher.plan(mc.TopKRouter(8, 4, 2)(x))
    batch = plan.dispatch(x).wait()
    y = plan.combine(batch.tokens.mul_(2) * batch.weights.mul_(3)[:, None]).wait()
    assert not y._is_view()
    y.add_(x).sum().backward()
    assert_close(x.grad, torch.full_like(x, 7))


@given(st.lists(st.integers(0, 11), min_size=1, max_size=4), st.integers(0, 3), st.booleans(), st.booleans())
def test_experts_forward_equals_one_mlp_for_each_run_of_rows(counts, padding, bias, weighted):
    torch.manual_seed(0)
    experts, rows = mc.Experts(8, 6, len(counts), bias=bias), sum(counts) + padding
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.3)
    x, weights = own_tokens(rows, 8).requires_grad_(), torch.rand(rows, requires_grad=True)
    with empty_means_nan():
        y = experts(x, torch.tensor(counts), weights if weighted else None)
        inputs = [x, *experts.parameters(), *[weights] * weighted]
        grads = torch.autograd.grad(y.sin().sum(), inputs)
    *parts, rest = x.split([*counts, padding])
    results = []
    for number, part in enumerate(parts):
        up, down, up_bias, down_bias, *_ = experts.weights().map(lambda stack, number=number: stack[number])
        gate, value = F.linear(part, up, up_bias).chunk(2, dim=1)
        results.append(F.linear(F.silu(gate) * value, down, down_bias))
    expected = torch.cat([*results, 0 * rest]) * (weights[:, None] if weighted else 1)
    assert_close((y, grads), (expected, torch.autograd.grad(expected.sin().sum(), inputs)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3, 7), torch.tensor([1, 2])), r"hidden_size=8\], not torch.float32 \[3, 7\]"),
        ((torch.ones(3, 8), torch.tensor([3])), "counts must be a tensor of 2 integers"),
        ((torch.ones(3, 8), torch.tensor([2, 2])), r"more than the 3 rows: \[2, 2\]"),
        ((torch.ones(3, 8), torch.tensor([-1, 2])), "must not be negative"),
        ((torch.ones(3, 8), torch.tensor([1, 2]), torch.ones(3, 1)), r"weights must be \[3\]"),
        ((torch.ones(3, 8).double(), torch.tensor([1, 2])), "convert one of them"),
    ],
)
def test_experts_forward_names_what_does_not_fit(arguments, message):
    with pytest.raises(ValueError, match=message):
        mc.Experts(8, 8, 2)(*arguments)


class Doubled(mc.Experts):
    def forward(self, x, counts, weights=None):
        return 2 * super().forward(x, counts, weights)


def test_a_forward_that_the_layer_would_not_call_is_refused():
    remedies, x = r"a list with a module for each expert.*DispatchConfig\(gemm=", torch.randn(3, 4)
    with pytest.raises(TypeError, match=f"Doubled.*{remedies}"):
        mc.MoE(mc.TopKRouter(4, 2, 1), Doubled(4, 4, 2))
    layer = mc.MoE(mc.TopKRouter(4, 2, 1), type("Renamed", (mc.Experts,), {})(4, 4, 2))
    assert_close(layer(x), reference_forward(layer, x)[0])
    layer.experts.forward = lambda x, counts, weights=None: x
    with pytest.raises(TypeError, match=remedies):
        layer(x)
    layer.experts = Doubled(4, 4, 2)
    with pytest.raises(TypeError, match=remedies):
        layer(x)
    counts = torch.tensor([1, 2])
    assert_close(layer.experts(x=x, counts=counts), 2 * mc.Experts.forward(layer.experts, x, counts))
