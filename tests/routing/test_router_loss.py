"""`aux_loss` covers every call of a layer in the latest call of the model, and nothing else."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from helpers import own_tokens, small_layer
from ranks import topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc

pytestmark = pytest.mark.slow

STATIC = {"padded": True, "max_tokens": 6}


class Looped(nn.Module):
    def __init__(self, **dispatch):
        super().__init__()
        torch.manual_seed(0)
        self.block = nn.Sequential(nn.Linear(16, 16), small_layer(router={"balance_loss": 0.1}, **dispatch))
        self.call = lambda block, x: block(x)

    def forward(self, x, times=3):
        for _ in range(times):
            x = x + self.call(self.block, x)
        return x


def by_hand(x):
    """The sum of the losses, and the gradient of the router's weight."""
    model, losses = Looped(), []
    router = model.block[1].router
    router.register_forward_hook(lambda _, __, routing: losses.append(routing.loss))
    (model(x).square().mean() + sum(losses)).backward()
    return sum(losses).detach(), router.weight.grad


def compiled(module):
    return torch.compile(module, backend="aot_eager", fullgraph=module_is_static(module))


def module_is_static(module):
    return any(isinstance(part, mc.MoE) and part.dispatch.padded for part in module.modules())


def compiled_in_place(module):
    module.compile(backend="aot_eager", fullgraph=module_is_static(module))
    return module


def checkpointed(model):
    model.call = lambda block, x: checkpoint(block, x, use_reentrant=False)
    return model


def by_block(model):
    block = compiled(model.block)
    model.call = lambda _, x: block(x)
    return model


def parallelized(model):
    return mc.parallelize(model, mc.Topology(), data_parallel=None)


class CallsForward(nn.Module):
    """Calls its model as PEFT does."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model.forward(x)


SETUPS = {
    "plain": ({}, lambda model: model),
    "inside a wrapper that calls its forward method": ({}, CallsForward),
    "by its forward method": ({}, lambda model: model.forward),
    "by its compiled forward method": ({}, lambda model: torch.compile(model.forward, backend="aot_eager")),
    "compiled in place": ({}, compiled_in_place),
    "compiled whole in place": (STATIC, lambda model: compiled_in_place(parallelized(model))),
    "parallelized": ({}, lambda model: mc.parallelize(model, mc.Topology())),
    "checkpointed": ({}, checkpointed),
    "compiled": ({}, compiled),
    "compiled whole": (STATIC, lambda model: compiled(parallelized(model))),
    "compiled whole by block": (STATIC, lambda model: parallelized(by_block(model))),
}


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_layer_that_is_called_several_times_counts_each_time(setup, attached):
    torch.compiler.reset()
    model = Looped(**SETUPS[setup][0])
    call = SETUPS[setup][1](model)
    asked = call if isinstance(call, CallsForward) else model
    mc.attach_aux_loss(model, 1.0 if attached else None)
    for seed in range(3):
        model.zero_grad()
        x = own_tokens(6, 16, seed=seed)
        call(2 * x)  # An earlier call of the model, whose losses nobody wants.
        (call(x).square().mean() + mc.aux_loss(asked)).backward()
        assert_close((mc.aux_loss(asked), model.block[1].router.weight.grad), by_hand(x))


def test_aux_loss_inside_the_compiled_graph():
    torch.compiler.reset()
    model, x = parallelized(Looped(**STATIC)), own_tokens(6, 16)
    step = torch.compile(lambda x: (model(x), mc.aux_loss(model))[1], backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_close(step(x), by_hand(x)[0])


def test_a_compiled_loop_that_cannot_be_followed_is_refused():
    torch.compiler.reset()
    model = Looped(**STATIC)
    compiled(model)(own_tokens(6, 16))
    with pytest.raises(RuntimeError, match=r"called 3 times.* call moe_comm\.parallelize"):
        mc.aux_loss(model)


def on_ranks(data_parallel):
    model, x = mc.parallelize(Looped(), topology(), data_parallel=data_parallel), own_tokens(6, 16)
    for _ in range(2):
        (model(x).square().mean() + mc.aux_loss(model)).backward()
        assert_close(mc.aux_loss(model), by_hand(x)[0])


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_under_data_parallel_wrappers(two_ranks, data_parallel):
    two_ranks.run(on_ranks, data_parallel)


def test_the_model_is_the_one_that_is_asked_about():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Looped()

        def forward(self, *batches):
            return [(self.inner(x), mc.aux_loss(self.inner))[1] for x in batches]

    outer, batches = Twice(), [own_tokens(6, 16, seed=seed) for seed in range(2)]
    expected = [by_hand(x)[0] for x in batches]
    assert_close(outer(*batches), expected)
    assert_close(mc.aux_loss(outer), sum(expected))


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_layer_that_the_latest_call_skipped_adds_nothing(method):
    class Drops(nn.Sequential):
        def forward(self, x, layers):
            return nn.Sequential(*list(self)[:layers])(x)

    model, x = Drops(*(small_layer(router={"z_loss": 0.1}) for _ in range(2))), own_tokens(6, 16)
    getattr(model, method)(x, 2).sum().backward()
    getattr(model, method)(x, 1)
    assert_close(mc.aux_loss(model), model[0].router(x).loss)


class Marks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, marker):
        ctx.marker = marker
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize("how", ["added", "never read", "attached", "compiled whole"])
def test_a_finished_graph_is_let_go(how):
    torch.compiler.reset()
    model, marker = Looped(**STATIC), nn.Identity()
    call = compiled(parallelized(model)) if how == "compiled whole" else model
    mc.attach_aux_loss(model, 1.0 if how == "attached" else None)
    call(2 * own_tokens(6, 16).requires_grad_())  # The compiler holds on to its first inputs.
    y = call(Marks.apply(own_tokens(6, 16).requires_grad_(), marker))
    (y.square().mean() + (0 if how == "never read" else mc.aux_loss(model))).backward()
    marker, y = weakref.ref(marker), None
    assert marker() is None
    assert_close(mc.aux_loss(model), by_hand(own_tokens(6, 16))[0])


def test_a_graph_that_is_retained_still_serves():
    model, x = Looped(), own_tokens(6, 16)
    model(x).square().mean().backward(retain_graph=True)
    mc.aux_loss(model).backward()
    assert_close(model.block[1].router.weight.grad, by_hand(x)[1])


def test_a_loop_whose_call_was_not_seen_is_refused():
    outer, x = CallsForward(Looped()), own_tokens(6, 16)
    model = outer.model
    model.forward(x)
    with pytest.raises(RuntimeError, match=r"'block\.1' has run several times.*not model\.forward"):
        mc.aux_loss(model)
    model(x)
    assert_close(mc.aux_loss(model), by_hand(x)[0])


def test_the_latest_call_of_a_part_counts():
    model, x = Looped(), own_tokens(6, 16)
    model.block(2 * x), model.block(x)
    assert_close(mc.aux_loss(model), model.block[1].router(model.block[0](x)).loss)


def test_a_watched_forward_method_passes_for_the_models_own():
    model, x = nn.Sequential(small_layer(router={"z_loss": 0.1})), own_tokens(6, 16)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    assert model.forward.__func__ is nn.Sequential.forward
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.forward.__self__ is twin
        assert_close(twin.forward(x), model(x))
    model = weakref.ref(model)
    assert model() is None


@pytest.mark.parametrize("attached", [False, True])
def test_a_model_without_a_loop_may_be_called_by_its_forward_method(attached):
    model = Looped()
    mc.attach_aux_loss(model, 1.0 if attached else None)
    for seed in range(3):
        x = own_tokens(6, 16, seed=seed)
        with torch.no_grad():
            model.forward(2 * x, times=1)
        model.forward(3 * x, times=1).sum().backward()
        model.forward(x, times=1)
        assert_close(mc.aux_loss(model), model.block[1].router(model.block[0](x)).loss)


def test_the_latest_call_of_each_part_of_a_list_counts():
    parts, x = nn.ModuleList([Looped(), Looped()]), own_tokens(6, 16)
    parts[0](3 * x), parts[0](x), parts[1](2 * x)
    assert_close(mc.aux_loss(parts), by_hand(x)[0] + by_hand(2 * x)[0])


@pytest.mark.parametrize("is_parallelized", [False, True])
def test_a_layer_that_is_put_into_a_finished_model(is_parallelized):
    class Late(Looped):
        def __init__(self):
            nn.Module.__init__(self)
            self.block, self.call = nn.Sequential(), lambda block, x: block(x)
            self.block.extend(Looped().block)

    model, x = Late(), own_tokens(6, 16)
    if is_parallelized:
        parallelized(model)
    else:
        model(x)
        with pytest.raises(RuntimeError, match=r"call moe_comm\.parallelize first"):
            mc.aux_loss(model)
    model(2 * x), model(x)
    assert_close(mc.aux_loss(model), by_hand(x)[0])


def test_a_copy_follows_its_own_calls():
    model, x = Looped(), own_tokens(6, 16)
    model(x)
    twin = copy.deepcopy(model)
    assert mc.aux_loss(twin) == 0
    twin(3 * x), twin(2 * x)
    assert_close([mc.aux_loss(model), mc.aux_loss(twin)], [by_hand(x)[0], by_hand(2 * x)[0]])


def test_a_model_that_calls_itself_counts_its_outermost_call():
    class Recursive(Looped):
        def forward(self, x, times=3):
            return self(x + self.block(x), times - 1) if times else x

    model, x = Recursive(), own_tokens(6, 16)
    for _ in range(2):
        model(2 * x), model(x)
        assert_close(mc.aux_loss(model), by_hand(x)[0])


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_call_that_was_cut_short_leaves_nothing_behind(failure):
    def fail(block, x):
        block(x)
        raise failure

    model, x = Looped(), own_tokens(6, 16)
    plain, model.call = model.call, fail
    with pytest.raises(failure):
        model(2 * x)
    model.call = plain
    for _ in range(2):
        model(x)
        assert_close(mc.aux_loss(model), by_hand(x)[0])
    assert len(model.block[1].router_loss._runs) == 3


def test_a_loss_that_a_pass_without_gradients_has_replaced_is_refused():
    model, x = Looped(), own_tokens(6, 16)
    model(2 * x)
    with torch.no_grad():
        model(x)
    with pytest.raises(RuntimeError, match="call aux_loss before that pass"):
        mc.aux_loss(model)
    model(2 * x).sum().backward()
    with torch.no_grad():
        model(x)
    assert_close(mc.aux_loss(model), by_hand(x)[0])


def test_a_layer_may_be_replaced_by_one_that_compiles_whole():
    torch.compiler.reset()
    model, x = Looped(), own_tokens(6, 16)
    model.block[1] = Looped(**STATIC).block[1]
    compiled(parallelized(model))(x)
    assert_close(mc.aux_loss(model), by_hand(x)[0])
