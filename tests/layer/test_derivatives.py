"""A derivative that the layer cannot give is an error, never a wrong number."""

import pytest
import torch
from helpers import own_tokens, sharded_layer, small_layer
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc


def through_a_dispatcher():
    router, dispatcher = mc.TopKRouter(16, 8, 2), mc.Dispatcher(8, mc.Topology())

    def call(x):
        plan = dispatcher.plan(router(x))
        batch = plan.dispatch(x).wait()
        return plan.combine(batch.tokens.tanh() * batch.weights[:, None]).wait()

    return call, router.weight


def with_parameter(layer, wrap=lambda layer: layer):
    return wrap(layer), next(layer.experts.parameters())


def experts_alone():
    experts = mc.Experts(16, 8, 2)
    return lambda x: experts(x, torch.tensor([2, 4])), experts.down_proj


WAYS_IN = {
    "stacked": lambda: with_parameter(small_layer(shared=True)),
    "rounds": lambda: with_parameter(small_layer(max_rows=4)),
    "modules": lambda: with_parameter(mc.MoE(mc.TopKRouter(16, 4, 2), [mc.GatedMLP(16, 8) for _ in range(4)])),
    "checkpointed": lambda: with_parameter(small_layer(), lambda f: lambda x: checkpoint(f, x, use_reentrant=False)),
    "compiled": lambda: with_parameter(
        small_layer(padded=True, max_tokens=6), lambda f: torch.compile(f, backend="eager", fullgraph=True)
    ),
    "dispatcher": through_a_dispatcher,
    "experts alone": experts_alone,
}


@pytest.fixture(params=WAYS_IN)
def way_in(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return WAYS_IN[request.param]()


@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.square().sum()], ids=["linear", "quadratic"])
@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_second_derivative_is_refused_and_the_first_is_still_right(way_in, loss, first, second):
    (call, parameter), x = way_in, own_tokens(6, 16).requires_grad_()
    targets = x, parameter
    (expected,) = torch.autograd.grad(loss(x + call(x)), targets[first])
    (grad,) = torch.autograd.grad(loss(x + call(x)), targets[first], create_graph=True)
    assert_close(grad, expected)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(grad.square().sum(), targets[second], allow_unused=True)


def test_a_jacobian_vector_product_by_double_backward_is_refused(way_in):
    x = own_tokens(6, 16)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.jvp(lambda v: v + way_in[0](v), x, torch.ones_like(x))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("dual", ["tokens", "gates", "weights"])
def test_a_tangent_is_not_dropped(grad_mode, dual):
    layer = small_layer().requires_grad_(False)
    values = {"tokens": own_tokens(3, 16), "gates": torch.rand(3, 1), "weights": layer.experts.down_proj.detach()}
    with grad_mode(), forward_ad.dual_level():
        values[dual] = forward_ad.make_dual(values[dual], torch.ones_like(values[dual]))
        routing = mc.Routing(torch.zeros(3, 1, dtype=torch.long), values["gates"])
        weights = {"experts.down_proj": values["weights"]}
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            torch.func.functional_call(layer, weights, values["tokens"], {"routing": routing})


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.grad(lambda v: f(v).sum())(x),
        lambda f, x: torch.func.vmap(f)(x.expand(2, 3, 16)),
    ],
)
def test_function_transforms_are_refused(transform):
    layer, routing = small_layer().requires_grad_(False), mc.Routing(torch.ones(3, 1).long(), torch.ones(3, 1))
    with pytest.raises(RuntimeError, match=r"torch\.func's transforms"):
        transform(lambda x: layer(x, routing=routing), own_tokens(3, 16))


def test_batched_gradients_are_refused_and_a_plain_jacobian_works():
    layer, x = small_layer().double(), own_tokens(2, 16).double()
    with pytest.raises(RuntimeError, match="one gradient at a time"):
        torch.autograd.functional.jacobian(layer, x, vectorize=True)
    step = 1e-6 * torch.ones_like(x)
    assert_close(torch.autograd.functional.jacobian(layer, x).sum((2, 3)), (layer(x + step) - layer(x - step)) / 2e-6)


def penalty_on_ranks():
    model, x = nn.Sequential(nn.Linear(16, 16), sharded_layer(chunks=2)), own_tokens(6, 16).requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        grad.square().sum().backward()
    assert_close(torch.autograd.grad(model(x).sum(), x)[0], grad)


def test_ranks_go_on_after_the_refusal(two_ranks):
    two_ranks.run(penalty_on_ranks)
