"""Bad input and lost ranks give errors that name the cause, on every rank."""

import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, sharded_layer, small_layer
from ranks import Ranks, topology
from torch import nn

import moe_comm as mc


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capacity_factor": 0}, "capacity_factor must be .* above 0, not 0: use None"),
        ({"capacity_factor": float("nan")}, "not nan"),
        ({"capacity_factor": "1.25"}, "not '1.25'"),
        ({"max_tokens": 8}, "max_tokens=8 .* set padded=True"),
        ({"padded": True, "max_tokens": 0}, "max_tokens must be a positive integer, not 0"),
        ({"chunks": 1.5}, "chunks must be a positive integer, not 1.5"),
        ({"chunks": True}, "not True"),
        ({"max_rows": -1}, "max_rows must be a positive integer, not -1"),
        ({"wire_dtype": torch.int8}, "torch.bfloat16, torch.float8_e4m3fn, not torch.int8"),
        ({"kernels": "cuda"}, "'torch', 'cpp', 'triton', not 'cuda'"),
        ({"hierarchical": "yes"}, "hierarchical must be one of None, False, True, not 'yes'"),
    ],
)
def test_settings_that_make_no_sense(settings, message):
    with pytest.raises(ValueError, match=message):
        mc.DispatchConfig(**settings)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mc.TopKRouter(8, 4, 5), "top_k=5 is more than num_experts=4"),
        (lambda: mc.TopKRouter(8, 4, 1, score="tanh"), "score must be one of 'softmax', 'sigmoid'"),
        (lambda: mc.TopKRouter(8, 4, 1, groups=2), "go together"),
        (lambda: mc.TopKRouter(8, 4, 1, groups=3, top_groups=1), "groups=3 does not divide num_experts=4"),
        (lambda: mc.TopKRouter(8, 4, 3, groups=2, top_groups=1), "hold top_k=3 experts at 2 a group"),
        (lambda: mc.TopKRouter(8, 4, 1, z_loss=-1), "z_loss must be"),
        (lambda: mc.Experts(8, 0, 4), "ffn_size must be a positive integer, not 0"),
        (lambda: mc.Experts(8, 8, 4, activation="tanh"), "activation must be one of"),
        (lambda: mc.MoE(mc.TopKRouter(8, 4, 1), mc.Experts(8, 8, 6)), "num_experts is 4 in the router but 6"),
        (lambda: mc.MoE(mc.TopKRouter(8, 4, 1), nn.Linear(8, 8)), "a list of modules"),
        (lambda: mc.Topology(expert_parallel=2), "does not divide the 1 ranks .*not initialised"),
        (lambda: mc.Topology(ranks_per_node=0), "ranks_per_node must be a positive integer"),
        (lambda: mc.parallelize(small_layer(), mc.Topology(), data_parallel="zero"), "'ddp', 'fsdp', None"),
        (lambda: mc.parallelize(mc.parallelize(small_layer(), mc.Topology()), mc.Topology()), "already"),
        (
            lambda: small_layer()(torch.ones(2, 16).bfloat16()),
            "torch.bfloat16 on cpu, but the experts are torch.float32",
        ),
        (lambda: small_layer()(torch.ones(2, 16).long()), "not torch.int64"),
        (lambda: small_layer(padded=True, max_tokens=4)(torch.ones(5, 16)), "5 tokens, more than max_tokens=4: raise"),
        (lambda: small_layer(max_rows=1)(torch.ones(5, 16)), "max_rows=1 .* at least 2"),
        (lambda: small_layer()(torch.ones(1, 16), routing=routed_to(8)), "routes to expert 8, but there are 8"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def routed_to(*experts):
    return mc.Routing(torch.tensor([experts]), torch.ones(1, len(experts)))


DIFFERENCES = {
    "num_experts.* 8 on ranks \\[0\\]; 4 on ranks \\[1\\]": lambda: small_layer(num_experts=4),
    "top_k.* 2 on ranks \\[0\\]; 3 on": lambda: small_layer(top_k=3),
    "hidden_size.* 16 on ranks \\[0\\]; 8 on": lambda: small_layer(hidden=8),
    "dtype.* torch.float32 on ranks \\[0\\]; torch.bfloat16 on": lambda: small_layer().bfloat16(),
    "chunks.* None on ranks \\[0\\]; 2 on": lambda: small_layer(chunks=2),
    "list of MoE layers": lambda: nn.Sequential(small_layer()),
}


def differing_set_up(message):
    layer = DIFFERENCES[message]() if dist.get_rank() == 1 else small_layer()
    with pytest.raises(ValueError, match=message):
        mc.parallelize(layer, topology())


@pytest.mark.parametrize("message", DIFFERENCES)
def test_ranks_that_differ_at_set_up(two_ranks, message):
    two_ranks.run(differing_set_up, message)


def under(context, call):
    with context:
        return call()


BAD_CALLS = {
    "rank 1 routes to expert 8, but there are 8 experts": lambda f, x: f(x, routing=routed_to(0, 8)),
    "rank 1 routes to expert -2": lambda f, x: f(x, routing=routed_to(0, -2)),
    "rank 1 routes to expert 2147483647": lambda f, x: f(x, routing=routed_to(0, 2**32)),
    "top_k .* 2 on ranks \\[0\\]; 1 on ranks \\[1\\]": lambda f, x: f(x, routing=routed_to(0)),
    "hidden_size=16\\], not \\[1, 15\\]": lambda f, x: f(x[:, 1:]),
    "mask must be a bool tensor of shape \\[1\\]": lambda f, x: f(x, mask=torch.ones(1)),
    "routing is for 1 tokens, but there are 2": lambda f, x: f(x.repeat(2, 1), routing=routed_to(0, 1)),
    "dtype .* torch.float32 on ranks \\[0\\]; torch.bfloat16": lambda f, x: under(torch.autocast("cpu"), lambda: f(x)),
    "is_grad_enabled.* True on ranks \\[0\\]; False": lambda f, x: under(torch.no_grad(), lambda: f(x)),
}


def bad_call(message, options):
    layer, x = sharded_layer(**options), own_tokens(1, 16)
    before = layer(x)
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](layer, x) if dist.get_rank() == 1 else layer(x)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.parametrize("options", [{}, {"padded": True}, {"padded": True, "max_tokens": 2}])
def test_one_ranks_bad_call_raises_on_all_and_the_job_can_go_on(two_ranks, message, options):
    two_ranks.run(bad_call, message, options, limit=30)


def too_many_tokens(compiled):
    layer, x = sharded_layer(padded=True, max_tokens=4), own_tokens(5, 16)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with torch.no_grad():
        before = call(x[:4])
        with pytest.raises(ValueError, match="rank 1 has 5 tokens, more than max_tokens=4"):
            call(x[: 4 + dist.get_rank()])
        assert torch.equal(call(x[:4]), before)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_more_than_max_tokens_on_one_rank_raises_on_all(two_ranks, compiled):
    two_ranks.run(too_many_tokens, compiled, limit=90)


def bad_call_beside_a_routers_collective():
    layer = sharded_layer(router={"balance_loss": 0.1, "balance_over": "global_batch"})
    with pytest.raises(ValueError, match=r"not \[3, 15\]"):
        layer(own_tokens(3, 16 - dist.get_rank()))


def test_a_bad_call_does_not_leave_the_others_in_the_routers_collective(two_ranks):
    two_ranks.run(bad_call_beside_a_routers_collective, limit=30)


def bad_dispatches():
    dispatcher, routing = mc.Dispatcher(8, topology()), routed_to(0, 7)
    with pytest.raises((TypeError, ValueError), match=r"expected a moe_comm\.Routing, got tuple"):
        dispatcher.plan(routing if dist.get_rank() else (routing.expert_ids, routing.weights))
    with pytest.raises(ValueError, match=r"hidden_size must be the same .* 4 on ranks \[0\]; 5 on"):
        dispatcher.plan(routing).dispatch(torch.ones(1, 4 + dist.get_rank()))


def test_a_dispatchers_bad_calls_raise_on_all(two_ranks):
    two_ranks.run(bad_dispatches, limit=30)


def test_layers_that_share_experts_are_refused():
    first = small_layer()
    with pytest.raises(ValueError, match="layers '0' and '1' share their experts"):
        mc.parallelize(nn.Sequential(first, mc.MoE(mc.TopKRouter(16, 8, 2), first.experts)), mc.Topology())


def things_that_do_not_divide():
    with pytest.raises(ValueError, match=r"expert_parallel=3 does not divide the 4 ranks: use one of \[1, 2, 4\]"):
        mc.Topology(3)
    with pytest.raises(ValueError, match=r"they hold \[3, 1\].*hierarchical=None"):
        sharded_layer(3, hierarchical=True)
    with pytest.raises(ValueError, match=r"expert_parallel must be the same .* 2 on ranks \[0, 2\]"):
        mc.Topology(2 if dist.get_rank() % 2 == 0 else 4)
    with pytest.raises(ValueError, match=r"num_experts must be the same"):
        mc.Dispatcher(4 + 4 * dist.get_rank(), topology())


def test_things_that_do_not_divide(four_ranks):
    four_ranks.run(things_that_do_not_divide)


def with_an_early_topology(early):
    with pytest.raises(ValueError, match="has 1 of the job's 2 ranks: build it after"):
        mc.parallelize(small_layer(), early)


def test_a_topology_from_before_the_process_group_is_refused(two_ranks):
    with mock.patch.dict(os.environ, WORLD_SIZE="2"), pytest.raises(ValueError, match="init_process_group first"):
        mc.Topology()
    two_ranks.run(with_an_early_topology, mc.Topology())


def lose_a_rank(how):
    model = mc.parallelize(nn.Sequential(small_layer(shared=True)), mc.Topology(), data_parallel=None)
    y = model(own_tokens(20, 16).requires_grad_())
    dist.barrier()
    if dist.get_rank() == 1 and how.startswith("falls silent"):
        model[0].shared_expert.down_proj.weight.register_hook(lambda _: time.sleep(6) or os._exit(1))
        return y.sum().backward()
    if dist.get_rank() == 1:
        return os._exit(1) if how == "dies" else time.sleep(6)
    with pytest.raises(dist.DistError) as error:
        model(y) if how == "never arrives" else y.sum().backward()
    return str(error.value)


@pytest.mark.parametrize(
    ("how", "stage"),
    [
        ("dies", "the backward pass of call 1 of MoE layer '0' of model 1"),
        (
            "falls silent between two exchanges, as behind a cut link",
            "MoE layer '0': the backward of dispatch between ranks",
        ),
        ("never arrives", "the forward pass of MoE layer '0' of model 1"),
    ],
)
@pytest.mark.slow
def test_a_lost_rank_is_reported_within_the_timeout_with_layer_and_stage(how, stage):
    ranks = Ranks(2, timeout=4)
    try:
        message = ranks.run(lose_a_rank, how, may_die=[1], limit=60)[0]
    finally:
        ranks.stop()
    assert f"{stage} failed among ranks [0, 1]" in message


WITHOUT_COMPILED_KERNELS = """
import sys, warnings
sys.modules["moe_comm._native"] = None
import pytest, torch, moe_comm as mc
warnings.simplefilter("always")
for kernels in (None, None, "cpp"):
    layer = mc.MoE(mc.TopKRouter(8, 4, 2), mc.Experts(8, 8, 4), dispatch=mc.DispatchConfig(kernels=kernels))
    try:
        layer(torch.ones(3, 8)).sum().backward()
        print("ran")
    except ImportError as error:
        print(error)
"""


@pytest.mark.slow
def test_without_the_cpp_kernels_it_works_and_says_so_once():
    run = subprocess.run([sys.executable, "-c", WITHOUT_COMPILED_KERNELS], capture_output=True, text=True, check=True)
    assert run.stderr.count("Using the slower torch kernels") == 1
    assert run.stdout.splitlines()[:2] == ["ran", "ran"]
    assert "C++17 compiler" in run.stdout.splitlines()[2]
