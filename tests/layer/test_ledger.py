"""The check that ranks are in step, as GPUs make it: it blocks no healthy step, and no slip goes unnoticed."""

import copy
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from like_nccl import like_nccl
from ranks import Ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.collectives import BucketAverager
from moe_comm.comm import ledger, lockstep
from moe_comm.comm.claims import host_rounds

STATIC = {"padded": True, "max_tokens": 6}
CPU = torch.device("cpu")


class Chooses(nn.Sequential):
    def forward(self, x, chosen=(0, 1)):
        for number in chosen:
            x = self[number](x)
        return x


def two_layers(expert_parallel=None, data_parallel=None, **options):
    model = Chooses(small_layer(**options), small_layer(**options))
    return mc.parallelize(model, mc.Topology(expert_parallel), data_parallel=data_parallel)


def tokens(seed=0, count=6):
    return own_tokens(count, 16, seed=seed).requires_grad_()


def is_odd_one_out():
    return dist.get_rank() == dist.get_world_size() - 1


def out_of_step(most, last):
    return pytest.raises(ValueError, match=rf"out of step: rank \d is in {most}.*, but rank \d is in {last}")


def run_then_see_abort(function, is_fatal, *args):
    with like_nccl() as aborted:
        result = function(*args)
        assert aborted.wait(10 if is_fatal else 0) == is_fatal
        return result


def run(size, function, *args, is_fatal=False, **options):
    """The process groups' timeout is far beyond the limit, so an error that waits for it fails the test."""
    with Ranks(size, timeout=600) as ranks:
        return ranks.run(run_then_see_abort, function, is_fatal, *args, limit=40, **options)


def healthy_steps():
    for expert_parallel, data_parallel, options in [(4, None, {}), (4, None, STATIC), (4, "fsdp", {}), (2, "fsdp", {})]:
        alone = Chooses(small_layer(**options), small_layer(**options))
        model = mc.parallelize(copy.deepcopy(alone), mc.Topology(expert_parallel), data_parallel=data_parallel)
        rounds = []
        for seed in range(3):
            before, x, y = host_rounds(), tokens(seed), tokens(seed)
            out, expected = model(x), alone(y)
            out.square().sum().backward(), expected.square().sum().backward()
            assert_close((out, x.grad), (expected, y.grad))
            rounds.append(host_rounds() - before)
        assert rounds[0] > 0  # The first step has yet to learn where its passes end.
        assert rounds[1:] == [0, 0]


def test_a_healthy_step_is_right_and_waits_for_no_round():
    run(4, healthy_steps)


def ahead_of_a_late_rank():
    group, store = mc.Topology().experts.flat, dist.group.WORLD.get_group_store()
    lockstep.connect_hosts(group)
    if is_odd_one_out():
        store.wait(["ahead 0", "ahead 1"])
    ledger.begin_forward()
    for number in range(700):  # These are more than one comparison takes.
        lockstep.check_in_step(group, f"check {number}", CPU)
    store.set(f"ahead {dist.get_rank()}", "")
    ledger.end_forward()
    return len(group.state.lockstep._entries)


def test_checks_return_before_a_late_rank_has_made_any():
    assert run(3, ahead_of_a_late_rank) == [0] * 3


def another_layer_of_one_size():
    model = two_layers()
    expected = model(tokens())
    with out_of_step("the forward pass of MoE layer '0'", "the forward pass of MoE layer '1'"):
        model(tokens(), [is_odd_one_out()])
    assert_close(model(tokens()), expected)


def the_same_fault_on_all():
    model = two_layers(**STATIC)
    expected = model(tokens())
    with pytest.raises(ValueError, match=f"rank {dist.get_rank()} has 7 tokens"):
        model(tokens(count=7))
    assert_close(model(tokens()), expected)


def a_fault_outside_the_model():
    model = two_layers(**STATIC)
    expected = model(tokens())
    with pytest.raises(ValueError, match="rank 2 has 7 tokens"):
        model[0](tokens(count=6 + is_odd_one_out()))
    assert_close(model(tokens()), expected)


def a_fault_with_counts():
    model = two_layers()
    expected = model(tokens())
    with pytest.raises(ValueError, match="hidden"):
        model(tokens()[:, : 16 - is_odd_one_out()])
    assert_close(model(tokens()), expected)


def an_exception_in_backward():
    model, x = two_layers(), tokens()
    expected = torch.autograd.grad(model(x).sum(), x)
    between = model(x, [0])
    between.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(between, [1]).sum().backward()
    assert_close(torch.autograd.grad(model(x).sum(), x), expected)


def unequal_micro_batches():
    model = two_layers()
    with out_of_step(".* the end of 2 micro-batches", ".* the start of micro-batch 3"):
        mc.accumulate_gradients(model, [tokens()] * (2 + is_odd_one_out()), lambda x: model(x).sum())
    model.zero_grad()
    mc.accumulate_gradients(model, [tokens(0), tokens(1)], lambda x: model(x).sum())
    overlapped = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    model(tokens(0)).sum().backward(), model(tokens(1)).sum().backward()
    assert_close(overlapped, [parameter.grad for parameter in model.parameters()])


def harmless_slips():
    another_layer_of_one_size()
    the_same_fault_on_all()
    a_fault_outside_the_model()
    a_fault_with_counts()
    an_exception_in_backward()
    unequal_micro_batches()


def test_the_job_goes_on_if_its_collectives_still_pair_up():
    run(3, with_six_experts, harmless_slips)


def with_six_experts(function):
    with mock.patch(f"{__name__}.small_layer", lambda small=small_layer, **options: small(6, **options)):
        return function()


def another_layer_of_another_size():
    model = mc.parallelize(Chooses(small_layer(chunks=1), small_layer(chunks=2)), mc.Topology(), data_parallel=None)
    with out_of_step("the forward pass of MoE layer '0'", "the forward pass of MoE layer '1'"):
        model(tokens(), [is_odd_one_out()])


def another_static_layer_in_inference():
    """The sizes match, so the rows are mixed up, and nothing hangs."""
    model = two_layers(**STATIC)
    with torch.inference_mode(), out_of_step("the forward pass of MoE layer '0'", "the forward pass of MoE layer '1'"):
        model(tokens(), [is_odd_one_out()])


def another_micro_batch(options=None):
    model = two_layers(**options or {})
    losses = [model(tokens(seed), [0]).sum() for seed in range(2)]
    with out_of_step("the backward pass of call 1 ", "the backward pass of call 2 "):
        losses[is_odd_one_out()].backward()
    with out_of_step("the backward pass", "the backward pass"):
        torch.optim.SGD(model.parameters(), 1.0).step()


def another_micro_batch_of_one_size():
    another_micro_batch(STATIC)


def an_optimizer_inside_backward():
    model = two_layers(**STATIC)
    weight = model[0].experts.down_proj
    before, optimizer = weight.detach().clone(), torch.optim.SGD([weight], 1.0)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    losses = [model(tokens(seed), [0]).sum() for seed in range(2)]
    with out_of_step("the backward pass of call 1 ", "the backward pass of call 2 "):
        losses[is_odd_one_out()].backward()
    assert torch.equal(weight, before)


def another_pass():
    model = two_layers()
    loss = model(tokens()).sum()
    with out_of_step("the forward pass of MoE layer '0'", "the backward pass of call 1 of MoE layer '1'"):
        loss.backward() if is_odd_one_out() else model(tokens())


def another_recomputation():
    model = two_layers(**STATIC)
    losses = [checkpoint(lambda x: model(x).sin(), tokens(seed), use_reentrant=False).sum() for seed in range(2)]
    with out_of_step("the recomputation of .* for call 1", "the recomputation of .* for call 2"):
        losses[is_odd_one_out()].backward()


def a_fault_in_a_static_call():
    model = two_layers(**STATIC)
    with pytest.raises(ValueError, match=r"rank 3 has a fault \(ValueError: .* has 7 tokens, more than max_tokens=6"):
        model(tokens(count=6 + is_odd_one_out()))


def replicas_in_other_layers_under_fsdp():
    model = two_layers(2, "fsdp")
    with torch.no_grad(), out_of_step("the forward pass of MoE layer '0'", "the forward pass of MoE layer '1'"):
        model(tokens(), [dist.get_rank() // 2])


def replicas_in_other_models():
    models = two_layers(2), two_layers(2)
    with out_of_step("the averaging of", "the averaging of"):
        models[dist.get_rank() // 2](tokens()).sum().backward()


@pytest.mark.parametrize(
    "slip",
    [
        another_layer_of_another_size,
        another_static_layer_in_inference,
        another_micro_batch,
        another_micro_batch_of_one_size,
        an_optimizer_inside_backward,
        another_pass,
        another_recomputation,
        a_fault_in_a_static_call,
        replicas_in_other_layers_under_fsdp,
        replicas_in_other_models,
    ],
)
def test_every_rank_raises_and_aborts_once_collectives_have_gone_astray(slip):
    run(4, slip, is_fatal=True)


def one_replica_mixes_micro_batches():
    """All collectives have matching sizes, so the other replica is handed wrong gradients and nothing hangs."""
    model = two_layers(2, **STATIC)
    losses = [model(tokens(seed), [0]).sum() for seed in range(2)]
    lost = pytest.raises(dist.DistError, match="failed among ranks")
    error = out_of_step("the backward pass of call 1", "the backward pass of call 2") if dist.get_rank() > 1 else lost
    with error, mock.patch.object(BucketAverager, "start"):  # As on NCCL, the host does not wait for the averages.
        losses[is_odd_one_out()].backward()


def test_a_replica_does_not_keep_gradients_that_another_has_got_wrong():
    run(4, one_replica_mixes_micro_batches, is_fatal=True)


def one_rank_skips_its_exchanges():
    """The others' check of the stage follows a check of their tokens, which this rank never makes."""
    topology = mc.Topology(2)
    experts, stage = topology.experts.flat, topology.stage.flat
    lockstep.connect_hosts(experts), lockstep.connect_hosts(stage)

    def work():
        ledger.begin_forward()
        lockstep.check_in_step(experts, "an exchange", CPU)
        lockstep.check_in_step(stage, "a layer", CPU)
        ledger.end_forward()

    with out_of_step("a layer", "a save"):
        lockstep.check_in_step(stage, "a save", CPU) if is_odd_one_out() else work()


def test_a_stage_is_compared_although_a_check_of_tokens_goes_unanswered():
    run(4, one_rank_skips_its_exchanges, is_fatal=True)


def replicas_in_other_passes_under_fsdp():
    """Each replica is a group of its own, so only the stage's check can see this."""
    model = two_layers(1, "fsdp")
    model.set_requires_gradient_sync(False)
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):  # FSDP sends nothing then, so gloo has no mismatch.
            module.set_reshard_after_forward(False)
    loss = model(tokens()).sum()
    with out_of_step("the forward pass of MoE layer '0'", "the backward pass of MoE layer '1'"):
        loss.backward() if is_odd_one_out() else model(tokens())


def test_fsdps_stage_is_checked_in_the_backward_pass_too():
    run(2, replicas_in_other_passes_under_fsdp, is_fatal=True)


def one_rank_stops():
    model = two_layers()
    loss = model(tokens()).sum()
    dist.barrier()
    if is_odd_one_out():
        os._exit(0)
    with pytest.raises(dist.DistError, match=r"the backward pass of call 1 .* one of them may have died"):
        loss.backward()


def test_all_ranks_learn_of_one_that_has_stopped():
    assert run(4, one_rank_stops, is_fatal=True, may_die=[3]) == [None, None, None, "the process died"]


def audited(options):
    model = two_layers(**options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(tokens(step)).square().sum().backward()
        if step != 1 or not is_odd_one_out():
            optimizer.step()
    return model[0].audit._flags


def with_and_without_counts():
    flags = []
    for options in ({}, STATIC):
        with mock.patch("moe_comm.parallel.audit.Audit._is_due", return_value=False):
            flags.append(audited(options))
        with pytest.raises(RuntimeError, match="MOE_COMM_AUDIT"):  # Nothing averages the routers' gradients.
            audited(options)
    return flags


def test_the_audits_flag_reaches_a_rank_that_has_skipped_its_step():
    assert run(2, with_and_without_counts) == [[3, 3]] * 2


def one_rank_captures():
    model = two_layers()
    checks = model[0].layout.hierarchy.flat.state.lockstep
    expected = model(tokens())
    if is_odd_one_out():
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            checks.check("a call", torch.device("cuda", 0))
    else:
        checks.check("a call", CPU)
    assert not checks.is_on
    out = model(tokens())
    out.sum().backward()
    assert_close(out, expected)
    if dist.get_rank() == 0:  # The other ranks replay their graphs.
        checks.check("an eager call", CPU)


def test_all_ranks_stop_checking_when_one_captures_a_cuda_graph():
    run(4, one_rank_captures)


def without_gloo():
    refusal = mock.patch.object(lockstep, "sparse_gloo_group", side_effect=RuntimeError("connection refused"))
    with refusal, pytest.warns(UserWarning, match="cannot check .* GLOO_SOCKET_IFNAME .* connection refused"):
        model = two_layers()
    model(tokens()).sum().backward()


def test_a_job_whose_hosts_gloo_cannot_connect_runs_unchecked():
    run(2, without_gloo)


def sockets_of_a_ledger():
    def sockets():
        return sum(file.is_socket() for file in Path("/proc/self/fd").iterdir())

    group = mc.Topology().stage.flat
    before = sockets()
    lockstep.connect_hosts(group)
    lockstep.check_in_step(group, "a call", CPU)
    return sockets() - before


@pytest.mark.skipif(sys.platform != "linux", reason="it counts sockets in /proc")
def test_a_rank_connects_only_to_those_it_talks_to():
    # One listens. The others go to the ranks that are 1, 2 and 4 places away, on either side.
    assert run(8, sockets_of_a_ledger) == [1 + 5] * 8


def destroys_its_groups():
    group, store = mc.Topology().experts.flat, dist.group.WORLD.get_group_store()
    lockstep.connect_hosts(group)
    if dist.get_rank() == 0:  # Its thread is left waiting for an entry of the other rank's.
        ledger.begin_forward()
        lockstep.check_in_step(group, "a call", CPU)
        ledger.end_forward(has_failed=True)
        time.sleep(1)
    else:
        store.wait(["destroyed"])
    dist.destroy_process_group()
    store.set("destroyed", "")
    return [thread.name for thread in threading.enumerate() if "ledger" in thread.name], len(ledger.ledgers)


def test_the_thread_ends_with_its_process_group():
    assert run(2, destroys_its_groups) == [([], 0)] * 2
