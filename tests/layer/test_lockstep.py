"""Calls that are out of step between ranks raise on all of them at once, and name both sides."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from ranks import Ranks, topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.comm import lockstep
from moe_comm.comm.claims import host_rounds

STATIC = {"padded": True, "max_tokens": 6}


def is_odd_one_out():
    return dist.get_rank() == dist.get_world_size() - 1


def out_of_step(most, last):
    return pytest.raises(ValueError, match=rf"out of step: rank \d is in {most}.*, but rank \d is in {last}")


def two_layers(expert_parallel=None, data_parallel=None, **options):
    model = nn.Sequential(small_layer(**options), small_layer(**options))
    return mc.parallelize(model, topology(expert_parallel, 2), data_parallel=data_parallel)


def tokens(seed=0):
    return own_tokens(6, 16, seed=seed).requires_grad_()


def another_layer(model, call):
    with out_of_step("the forward pass of MoE layer '0'", "the forward pass of MoE layer '1'"):
        call(model[is_odd_one_out()])(tokens())


def another_copy(model, call):
    models = copy.deepcopy(model), copy.deepcopy(model)
    with out_of_step("the forward pass of copy 1 of", "the forward pass of copy 2 of"):
        call(models[is_odd_one_out()][0])(tokens())


def another_model(model, call):
    other = mc.parallelize(
        nn.Sequential(small_layer(model[0].num_experts, **vars(model[0].dispatch))), topology(None, 2)
    )
    with pytest.raises(ValueError, match=r"layer '0' of model (\d+), but .* layer '0' of model (?!\1\.)"):
        call((model, other.module)[is_odd_one_out()][0])(tokens())


def another_micro_batch(model, call):
    losses = [call(model[0])(tokens(seed)).sum() for seed in range(2)]
    with out_of_step("the backward pass of call 3 ", "the backward pass of call 4 "):
        losses[is_odd_one_out()].backward()


def another_pass(model, call):
    loss = call(model[0])(tokens()).sum()
    with out_of_step("the forward pass of MoE layer '0'", "the backward pass of call 3 of MoE layer '0'"):
        loss.backward() if is_odd_one_out() else call(model[0])(tokens())


def another_recomputation(model, call):
    def block(x):
        return call(model[0])(x).sin()

    losses = [checkpoint(block, tokens(seed), use_reentrant=False).sum() for seed in range(2)]
    with out_of_step("the recomputation of .* for call 3", "the recomputation of .* for call 4"):
        losses[is_odd_one_out()].backward()


def slips_and_goes_on(slip, options, compiled=False):
    torch.compiler.reset()
    model = two_layers(**options)

    def gradient():
        x = tokens()
        return torch.autograd.grad(model[0](x).square().sum(), x)

    expected = gradient()
    gradient()
    slip(model, lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)
    assert_close(gradient(), expected)


SLIPS = [another_layer, another_copy, another_model, another_micro_batch, another_pass, another_recomputation]


@pytest.mark.parametrize("slip", SLIPS)
@pytest.mark.parametrize(
    ("ranks", "options"), [(2, {}), (4, {"padded": True}), (4, STATIC), (4, {"chunks": 2}), (3, {"num_experts": 6})]
)
def test_every_rank_raises_and_the_job_can_go_on(pools, slip, ranks, options):
    pools[ranks].run(slips_and_goes_on, slip, options, limit=30)


@pytest.mark.parametrize("slip", [another_layer, another_micro_batch])
@pytest.mark.slow
def test_also_where_layers_share_a_compiled_graph(two_ranks, slip):
    two_ranks.run(slips_and_goes_on, slip, STATIC, True, limit=90)


def with_snapshots_on_one_rank():
    model, kept = two_layers(), []
    for place in range(2):
        copies = [copy.deepcopy(model) for _ in range(1 + is_odd_one_out())]
        kept.append(copies[place % len(copies)])
        assert_close(kept[-1](tokens()), model(tokens()))
    with out_of_step("the forward pass of a copy of", "the forward pass of a copy of"):
        kept[is_odd_one_out()](tokens())


def test_a_copy_that_one_rank_makes_and_never_runs_does_not_count(two_ranks):
    two_ranks.run(with_snapshots_on_one_rank, limit=30)


def before_a_routers_collective():
    model = two_layers(1, router={"balance_loss": 0.1, "balance_over": "global_batch"})
    with out_of_step(r"the count of the global batch by router '0\.router'", r".* router '1\.router'"):
        model[dist.get_rank()](tokens())


def a_routers_collective_beside_a_backward_pass():
    model = two_layers(router={"balance_loss": 0.1, "balance_over": "global_batch"})
    loss = model(tokens()).sum()
    with out_of_step("the count of the global batch", "the backward pass"):
        loss.backward() if is_odd_one_out() else model(tokens())


def test_a_router_does_not_wait_for_a_rank_that_is_in_backward(two_ranks):
    two_ranks.run(a_routers_collective_beside_a_backward_pass, limit=30)


def test_replicas_do_not_mix_the_loads_of_different_routers(two_ranks):
    two_ranks.run(before_a_routers_collective, limit=30)


class Chooses(nn.Sequential):
    def forward(self, x, chosen):
        for number in chosen:
            x = self[number](x)
        return x


def replicas_skip(data_parallel, chosen, options):
    model = mc.parallelize(Chooses(small_layer(), small_layer()), topology(1), data_parallel=data_parallel, **options)
    with pytest.raises(ValueError, match=r"out of step: rank 0 is in .*, but rank 1 is in"):
        model(tokens(), chosen[dist.get_rank()]).sum().backward()


@pytest.mark.parametrize(
    ("data_parallel", "chosen", "options"),
    [
        (None, ([0], [1]), {}),
        (None, ([0, 1], [1]), {}),
        ("ddp", ([0, 1], [1]), {"bucket_cap_mb": 0.001}),
        ("ddp", ([0], [1]), {}),
    ],
)
def test_replicas_that_skip_different_layers_unannounced(two_ranks, data_parallel, chosen, options):
    two_ranks.run(replicas_skip, data_parallel, chosen, options, limit=30)
    two_ranks.stop()  # DDP's own buckets are left unmatched.


def replicas_in_other_layers_under_fsdp(in_blocks):
    layers = [nn.Sequential(nn.Linear(16, 16), small_layer()) if in_blocks else small_layer() for _ in range(2)]
    model = mc.parallelize(Chooses(*layers), topology(1), data_parallel="fsdp")
    with out_of_step("the forward pass of .*MoE layer '0", "the forward pass of .*MoE layer '1"):
        model(tokens(), [dist.get_rank()])


@pytest.mark.parametrize("in_blocks", [False, True])
def test_fsdp_does_not_gather_one_layer_from_parts_of_two(two_ranks, in_blocks):
    two_ranks.run(replicas_in_other_layers_under_fsdp, in_blocks, limit=30)


def replicas_in_other_models():
    models = two_layers(1), two_layers(1)
    with pytest.raises(ValueError, match=r"out of step: rank 0 is in the averaging of .*, but rank 1 is in the aver"):
        models[dist.get_rank()](tokens()).sum().backward()


def test_replicas_do_not_average_the_gradients_of_different_models(two_ranks):
    two_ranks.run(replicas_in_other_models, limit=30)


def all_skip_alike():
    alone = Chooses(small_layer(), small_layer())
    model = mc.parallelize(copy.deepcopy(alone), topology(2), data_parallel=None)
    for chosen in ([1], [0, 0], [1, 0]):
        model.zero_grad(), alone.zero_grad()
        model(tokens(), chosen).sum().backward()
        (sum(alone(own_tokens(6, 16, rank=rank), chosen).sum() for rank in range(4)) / 4).backward()
        own = model[chosen[0]].experts
        assert_close(own.down_proj.grad, alone[chosen[0]].experts.down_proj.grad[own.local_experts])


def test_ranks_may_skip_or_repeat_layers_together(four_ranks):
    four_ranks.run(all_skip_alike)


def dispatchers_out_of_step():
    dispatcher, router, x = mc.Dispatcher(8, topology(None, 2)), mc.TopKRouter(16, 8, 2), tokens()
    plans = [dispatcher.plan(router(tokens(seed))) for seed in range(2)]
    with out_of_step("the dispatch for call 1 of Dispatcher", "the dispatch for call 2 of Dispatcher"):
        plans[is_odd_one_out()].dispatch(x)
    pending = [plan.dispatch(x) for plan in plans]
    with out_of_step("the wait for the dispatch for call 1", "the wait for the dispatch for call 2"):
        pending[is_odd_one_out()].wait()
    rows = [each.wait().tokens for each in pending]
    with out_of_step(r"the backward pass of call 3 \(dispatch", r"the backward pass of call 4 \(dispatch"):
        rows[is_odd_one_out()].sum().backward()


def test_a_dispatchers_verbs(four_ranks):
    four_ranks.run(dispatchers_out_of_step, limit=30)


def long_claims():
    with pytest.raises(ValueError, match="out of step: rank 0 is in éé"):
        lockstep.check_in_step(topology().experts.flat, "é" * 500 + str(dist.get_rank()), torch.device("cpu"))


def test_names_that_differ_only_after_the_part_that_is_sent(two_ranks):
    two_ranks.run(long_claims)


def backward_does_not_wait_for_its_check():
    model = two_layers()
    before = host_rounds()
    model(tokens()).sum().backward()
    return host_rounds() - before, len(lockstep.unread_checks)


def test_a_step_on_cpus_has_no_round_of_messages_but_those_of_its_exchanges():
    with Ranks(2) as ranks:
        assert ranks.run(backward_does_not_wait_for_its_check) == [(0, 0)] * 2
