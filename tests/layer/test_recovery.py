"""An exception that all ranks raise and catch at one point leaves nothing in flight, and the next step is right."""

import gc
import itertools
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, in_flight, own_tokens, sharded_layer, thorough
from models import Model, batch, task_loss, whole
from ranks import topology
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.comm.exchange import AllToAll
from moe_comm.experts.blocked import BlockedExperts


class Tripwire:
    """Counts the points that all ranks pass alike, and runs out of memory at one of them."""

    def __init__(self):
        self.passed, self.trips_at = 0, None

    def __call__(self, *_):
        self.passed += 1
        if self.passed == self.trips_at:
            raise torch.OutOfMemoryError("mock")

    @contextmanager
    def before(self, owner, name):
        method = getattr(owner, name)
        with mock.patch.object(owner, name, lambda *args, **kwargs: self() or method(*args, **kwargs)):
            yield

    def after(self, module):
        """In forward, and at the same place in backward."""

        def hook(module, inputs, output):
            self()
            if output.requires_grad:
                output.register_hook(self)

        module.register_forward_hook(hook)

    def each_failure(self, step, stride=1):
        """Runs `step` with a failure at each point in turn, and yields after each."""
        self.passed, self.trips_at = 0, None
        step()
        points = self.passed
        assert points >= 4
        for self.trips_at in range(1, points + 1, stride):
            self.passed = 0
            with pytest.raises(torch.OutOfMemoryError):
                step()
            yield


def anywhere_in_the_layer(kind, options, placement=None):
    wire = Tripwire()
    experts = [mc.GatedMLP(16, 8) for _ in range(8)] if kind == "modules" else mc.Experts(16, 8, 8)
    layer = mc.MoE(mc.TopKRouter(16, 8, 3, z_loss=0.1), experts, mc.GatedMLP(16, 8), mc.DispatchConfig(**options))
    mc.parallelize(layer, topology(None, 2), data_parallel=None, placement=placement)
    wire.after(layer.shared_expert)
    if kind == "modules":
        wire.after(next(filter(None, layer.experts)))

    def step():
        layer.zero_grad()
        x = own_tokens(8, 16).requires_grad_()
        y = layer(x)
        (y.square().sum() + mc.aux_loss(layer)).backward()
        return y, x.grad, [parameter.grad for parameter in layer.parameters()]

    expected = step()
    with (
        exchange_log() as events,
        wire.before(AllToAll, "start"),
        wire.before(BlockedExperts, "forward"),
        wire.before(BlockedExperts, "input_gradients"),
        wire.before(BlockedExperts, "weight_gradients"),
    ):
        for _ in wire.each_failure(step):
            assert in_flight(events) == 0
            assert_close(step(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ranks", "kind", "options"),
    [
        (2, "stacked", {}),
        (4, "stacked", {"chunks": 2}),
        (2, "stacked", {"padded": True, "max_tokens": 8, "chunks": 2}),
        (2, "stacked", {"max_rows": 16}),
        (4, "modules", {"chunks": 2}),
        *thorough((2, "modules", {"max_rows": 16})),
    ],
)
def test_at_every_point_of_either_pass(pools, ranks, kind, options):
    pools[ranks].run(anywhere_in_the_layer, kind, options, limit=90)


def test_while_redundant_experts_sum_their_gradients(two_ranks):
    two_ranks.run(anywhere_in_the_layer, "stacked", {}, mc.Placement({"": [[0, 1, 2, 3, 7], [0, 4, 5, 6, 7]]}))


def anywhere_in_a_model(data_parallel, checkpointed):
    model, wire = Model(), Tripwire()
    routers = [block.moe.router for block in model.blocks.values()]
    model.head.register_forward_hook(wire), model.head.weight.register_hook(wire)
    for name, block in model.blocks.items():
        wire.after(block.attention), wire.after(block.moe.shared_expert)
        model.blocks[name] = checkpoint_wrapper(block) if checkpointed else block
    if data_parallel == "own ddp":
        model = DistributedDataParallel(mc.parallelize(model, topology(2), data_parallel=None), bucket_cap_mb=0.002)
    else:
        options = {"bucket_cap_mb": 0.002} if data_parallel == "ddp" else {}
        model = mc.parallelize(model, topology(2), data_parallel=data_parallel, **options)

    def step():
        model.zero_grad()
        inputs, targets = batch(0, dist.get_rank())
        (task_loss(model(inputs), targets) + mc.aux_loss(model)).backward()
        loads = [router.load.clone() for router in routers]
        for router in routers:
            router.load.zero_()
        return loads, [whole(parameter.grad).clone() for parameter in model.parameters()]

    expected = step()
    for _ in wire.each_failure(step):
        assert not mc.aux_loss(model).requires_grad
        assert_close(step(), expected)


@pytest.mark.parametrize(
    ("data_parallel", "checkpointed"), [*thorough(("ddp", False)), ("ddp", True), ("own ddp", False), ("fsdp", False)]
)
@pytest.mark.slow
def test_data_parallel_wrappers_and_router_loads_recover_too(four_ranks, data_parallel, checkpointed):
    if data_parallel == "fsdp" and not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot reset FSDP")
    four_ranks.run(anywhere_in_a_model, data_parallel, checkpointed, limit=90)


def fsdp_without_a_reset():
    model, wire = mc.parallelize(Model(), topology(), data_parallel="fsdp"), Tripwire()
    wire.after(model.head)
    wire.trips_at = 1
    with mock.patch.object(FSDPModule, "reset_iter_state", create=True):
        del FSDPModule.reset_iter_state
        with pytest.raises(torch.OutOfMemoryError):
            model(batch(0, 0)[0])
        FSDPModule.reset_iter_state = None
    with pytest.raises(RuntimeError, match="cannot reset: restart from a checkpoint"):
        model(batch(0, 0)[0])


@pytest.mark.slow
def test_a_torch_that_cannot_reset_fsdp_refuses_the_next_step(two_ranks):
    two_ranks.run(fsdp_without_a_reset)


def memory_comes_back():
    layer, wire, buffers = sharded_layer(shared=True, chunks=2, router={"z_loss": 0.1}), Tripwire(), []
    wire.after(layer.shared_expert)
    make = AllToAll.__init__

    def noted(self, group, incoming, *rest, **options):
        buffers.append(weakref.ref(incoming.untyped_storage()))
        make(self, group, incoming, *rest, **options)

    gc.disable()
    try:
        for wire.trips_at in (1, 3):  # In forward, and then in backward.
            with mock.patch.object(AllToAll, "__init__", noted):
                try:
                    layer(own_tokens(8, 16).requires_grad_()).sum().backward()
                except torch.OutOfMemoryError:
                    assert len(buffers) >= 4
            assert wire.passed == wire.trips_at
            assert [buffer for buffer in buffers if buffer() is not None] == []
    finally:
        gc.enable()


def test_a_failed_pass_frees_its_buffers_without_the_garbage_collector(two_ranks):
    two_ranks.run(memory_comes_back)


def a_dispatch_that_nobody_waits_for():
    dispatcher, router, x = mc.Dispatcher(8, topology(None, 2)), mc.TopKRouter(16, 8, 3), own_tokens(9, 16)

    def step(gives_up_at=None):
        plan = dispatcher.plan(router(x))
        pending = plan.dispatch(x)
        if gives_up_at != "dispatch":
            pending = plan.combine(pending.wait().tokens)
        return None if gives_up_at else pending.wait()

    for verb, _ in itertools.product(("dispatch", "combine"), range(2)):
        with exchange_log() as events:
            step(verb)
        assert in_flight(events) == 0
        assert_close(step(), 3 * x)


def test_a_dispatcher_goes_on_after_an_abandoned_exchange(four_ranks):
    four_ranks.run(a_dispatch_that_nobody_waits_for)
