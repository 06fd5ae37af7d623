"""The audit stops each wrong training loop on every rank, and lets each right one be."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import topology
from torch import nn
from torch.distributed.algorithms import Join
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.parallel import audit_meeting

pytestmark = pytest.mark.slow

DRIFT, COPIES = "have drifted apart", "have become copies"


def build(experts=8, modules=False, dispatch=None, **router):
    torch.manual_seed(0)
    stacks = [mc.GatedMLP(16, 8) for _ in range(experts)] if modules else mc.Experts(16, 8, experts)
    layer = mc.MoE(mc.TopKRouter(16, experts, 2, **router), stacks, dispatch=dispatch or mc.DispatchConfig())
    return nn.Sequential(nn.Linear(16, 128), nn.Linear(128, 16), layer)


def spread(model=None, expert_parallel=None, **options):
    return mc.parallelize(build() if model is None else model, topology(expert_parallel), **options)


def tokens(step, count=12):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))


def loss_of(model, step):
    x = tokens(step).to(next(model.parameters()).dtype)
    return model(x).float().square().sum()


def loop(model, optimizer=None, steps=10, before=None, after=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(steps):
        loss_of(model, step).backward()
        if before is not None:
            before(step)
        optimizer.step()
        optimizer.zero_grad()
        if after is not None:
            after(step)


def upcycled(experts, different=1):
    model = build(experts)
    for stack in mc.expert_parameters(model):
        stack.data[:] = stack.data[:different].repeat(experts // different, 1, 1)
    return model


def torch_clips():
    model = spread()
    loop(model, before=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.01))


def torch_scales():
    model = spread(expert_parallel=2)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu")
    for step in range(10):
        scaler.scale(loss_of(model, step)).backward()
        if step == 2 and dist.get_rank() % 2:
            mc.expert_parameters(model)[0].grad.fill_(torch.inf)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


def bypasses_the_wrapper():
    loop(spread(expert_parallel=1).module)


def casts_late():
    loop(spread().bfloat16())


def unfreezes_late():
    model = build()
    model[0].requires_grad_(False)
    loop(spread(model).requires_grad_())


def one_rank_edits_one_value():
    model = spread(expert_parallel=2)
    loop(model, after=lambda step: model.module[0].weight.data[77, 3].add_(step == 5 and dist.get_rank() == 3))


def updates_by_hand():
    model = spread(data_parallel=None)
    for step in range(10):
        loss_of(model, step).backward()
        for parameter in model.parameters():
            parameter.data -= 1e-3 * parameter.grad


def moves_biases_by_local_loads():
    model = spread(build(bias_update_rate=0.1), data_parallel="fsdp")
    loop(model, after=lambda _: model[2].router.end_step())


def trains_a_copy():
    loop(copy.deepcopy(spread()).module)


def broadcasts_everything():
    model = spread(upcycled(8))
    loop(model, after=lambda _: [dist.broadcast(parameter.data, 0) for parameter in model.parameters()])


def averages_parameters():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = spread()
    loop(model, PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), 1e-3), PeriodicModelAverager(1)))


def averages_gradients():
    model = spread(data_parallel=None)
    loop(model, before=lambda _: [dist.all_reduce(parameter.grad) for parameter in model.parameters()])


def loads_one_ranks_parameters():
    model = spread()
    saved = [{name: parameter.detach().clone() for name, parameter in model.named_parameters()}]
    dist.broadcast_object_list(saved)
    model.load_state_dict(saved[0])
    with torch.no_grad():
        model(tokens(0))


def builds_the_optimizer_early():
    optimizer = torch.optim.AdamW((model := build()).parameters())
    loop(spread(model, data_parallel="fsdp"), optimizer, steps=3)


def leaves_the_experts_out():
    model = spread()
    loop(model, torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.dim() < 3]))


def only_logs_the_router_loss():
    model = spread(build(balance_loss=0.01))
    loop(model, before=lambda _: mc.aux_loss(model).item())


def never_updates_routers():
    loop(spread(build(bias_update_rate=0.01), expert_parallel=2))


WRONG = {
    torch_clips: f"0.weight {DRIFT}.*moe_comm.clip_grad_norm_",
    torch_scales: f"{DRIFT}.*moe_comm.GradScaler",
    bypasses_the_wrapper: f"{DRIFT}.*the wrapper",
    casts_late: f"{DRIFT}.*cast",
    unfreezes_late: f"0.weight {DRIFT}.*unfreeze",
    one_rank_edits_one_value: f"0.weight {DRIFT}: ranks 0 and 3",
    updates_by_hand: f"{DRIFT}.*average the dense gradients",
    moves_biases_by_local_loads: f"2.router.bias {DRIFT}.*update_routers",
    trains_a_copy: DRIFT,
    broadcasts_everything: f"{COPIES}.*expert_parameters",
    averages_parameters: f"{COPIES}.*gate_up_proj in MoE layer '2'.*expert_parameters",
    averages_gradients: "the same gradient.*expert_parameters",
    loads_one_ranks_parameters: f"{COPIES}.*save_checkpoint",
    builds_the_optimizer_early: "0.weight does not train.*after parallelize",
    leaves_the_experts_out: "2.experts.gate_up_proj does not train",
    only_logs_the_router_loss: "router loss of MoE layer '2'.*aux_loss",
    never_updates_routers: "'2.router' has not been updated.*update_routers",
}


def is_stopped(program):
    with pytest.raises(RuntimeError, match=f"{WRONG[program]}.*MOE_COMM_AUDIT=0"):
        program()


@pytest.mark.parametrize("program", WRONG)
def test_a_wrong_loop_raises_on_every_rank(four_ranks, program):
    four_ranks.run(is_stopped, program)


def upcycles():
    for experts, different in ((4, 1), (8, 1), (8, 2)):
        model = spread(upcycled(experts, different))
        loop(model, torch.optim.SGD(model.parameters(), 1e-9 * different), steps=3)
    loop(spread(upcycled(4), expert_parallel=2, data_parallel="fsdp"), steps=3)
    loaded = spread(build(4))
    loaded.module.load_state_dict(upcycled(4).state_dict())
    loop(loaded, steps=3)
    late = spread()
    for stack in mc.expert_parameters(late):
        stack.data[:] = torch.randn(stack.shape[1:], generator=torch.Generator().manual_seed(0))
    loop(late, steps=3)


def warms_up_from_zero():
    model = build(balance_loss=0.01, bias_update_rate=0.01)
    model[0].requires_grad_(False), model[2].router.requires_grad_(False)
    nn.init.zeros_(model[2].experts.down_proj)
    model = spread(model)
    loop(model, torch.optim.AdamW(model.parameters(), 0.0))


def has_idle_experts():
    model = spread(build(32, modules=True), expert_parallel=2)
    loop(model)


def skips_steps_together():
    model = spread(build(balance_loss=0.01, bias_update_rate=0.01), expert_parallel=2)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), mc.GradScaler("cpu", 2.0**127, backoff_factor=1e-4)
    for step in range(20):
        scaler.scale(loss_of(model, step) + mc.aux_loss(model)).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), mc.update_routers(model)


def accumulates_unevenly():
    model = spread(build(balance_loss=0.01), expert_parallel=2)
    mc.attach_aux_loss(model, 1.0)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        with model.no_sync():
            for _ in range(2 + 8 * (dist.get_rank() // 2)):
                loss_of(model, step).backward()
        loop(model, optimizer, steps=1)
        if dist.get_rank() < 2:
            with torch.no_grad():
                loss_of(model.module, step)


def only_benchmarks():
    model = spread(build(balance_loss=0.01, bias_update_rate=0.01), data_parallel=None)
    model[2].router.weight.data += dist.get_rank()
    other = nn.Linear(16, 16)
    loop(other, steps=20, before=lambda step: loss_of(model, step).backward())


def keeps_values_of_its_own():
    model = build()
    model.insert(0, nn.BatchNorm1d(16))
    model[1].weight.data += dist.get_rank()  # It stands for a shard that the caller has made.
    model = spread(model, data_parallel=None)
    shared = [p for name, p in model.named_parameters() if "experts" not in name and name != "1.weight"]
    loop(model, before=lambda _: [dist.all_reduce(parameter.grad) for parameter in shared])


def steps_experts_less_often():
    model = spread()
    experts = torch.optim.SGD(mc.expert_parameters(model), 1e-4)
    dense = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.dim() < 3])
    loop(model, dense, after=lambda step: experts.step() if step % 5 == 4 else None)


def steps_master_weights():
    model = spread(build().bfloat16())
    direct, *others = model.parameters()
    masters = [parameter.detach().float().requires_grad_() for parameter in others]

    def hand_over(_):
        for master, parameter in zip(masters, others, strict=True):
            master.grad = parameter.grad.float()

    loop(model, torch.optim.SGD([direct, *masters], 1e-12), before=hand_over)


def has_redundant_experts():
    loop(spread(placement=mc.Placement({"2": [[0, 1, 2], [0, 1, 3], [0, 4, 5], [0, 6, 7]]})), steps=3)
    loop(spread(build(2), placement=mc.Placement({"2": [[0, 1]] * 4})), steps=3)


def recomputes_under_fsdp():
    model = spread(build(balance_loss=0.01), expert_parallel=2, data_parallel="fsdp")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10):
        (checkpoint(model, tokens(step), use_reentrant=False).sum() + mc.aux_loss(model)).backward()
        optimizer.step(), optimizer.zero_grad()


def copies_the_model():
    model = spread()
    average = torch.optim.swa_utils.AveragedModel(model.module)
    loop(model, steps=3, after=lambda step: (average.update_parameters(model.module), loss_of(average, step)))
    loop(copy.deepcopy(model), steps=3)


def is_compiled_whole():
    model = spread(build(dispatch=mc.DispatchConfig(padded=True, max_tokens=12)))
    model.module.compile(fullgraph=True, backend="aot_eager")
    loop(model, steps=3)


def is_right(program):
    with mock.patch.object(audit_meeting.Meetings, "hold", autospec=True, side_effect=hold_meeting) as hold:
        program()
    assert hold.call_count >= 3


def hold_meeting(meetings, *arguments, hold=audit_meeting.Meetings.hold):
    verdict = hold(meetings, *arguments)
    assert not meetings._missed
    return verdict


@pytest.mark.parametrize(
    "program",
    [
        *(upcycles, warms_up_from_zero, has_idle_experts, skips_steps_together, accumulates_unevenly, only_benchmarks),
        *(keeps_values_of_its_own, steps_experts_less_often, steps_master_weights, has_redundant_experts),
        *(recomputes_under_fsdp, copies_the_model, is_compiled_whole),
    ],
)
def test_a_right_loop_passes_its_audits(four_ranks, program):
    four_ranks.run(is_right, program)


def loads_one_ranks_state(path):
    model, first = spread(), dist.get_rank() == 0
    state = model.state_dict()
    if first:
        with mock.patch.dict(os.environ, MOE_COMM_SAVE_WAIT="0"):
            torch.save({name: value.clone() for name, value in state.items()}, path)
        with pytest.raises(RuntimeError, match="size mismatch"):
            build().load_state_dict(dict(model.module.named_parameters()))
    dist.barrier()
    if not first:
        with pytest.raises(RuntimeError, match="experts of another rank"):
            model.load_state_dict(torch.load(path))


def test_a_file_with_one_ranks_experts_is_not_taken_for_the_model(four_ranks, tmp_path):
    four_ranks.run(loads_one_ranks_state, tmp_path / "state.pt")


def saves_after_drifting(folder):
    model = spread()
    loop(model, steps=1, before=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    with pytest.raises(RuntimeError, match=DRIFT):
        mc.save_checkpoint(folder / "state", model)
    assert not (folder / "state").exists()
    with mock.patch.dict(os.environ, MOE_COMM_AUDIT="0"):
        loop(model, steps=3)
        mc.save_checkpoint(folder / "state", model)


def test_a_save_is_audited_unless_the_audit_is_off(four_ranks, tmp_path):
    four_ranks.run(saves_after_drifting, tmp_path)


def steps_at_which_ranks_meet():
    model, seen = spread(expert_parallel=1), []
    with mock.patch.object(audit_meeting.Meetings, "hold", return_value=None) as hold:
        loop(model, steps=66, after=lambda _: seen.append(hold.call_count))
    return [step for step, count in enumerate(seen) if step == 0 or count > seen[step - 1]]


def test_ordinary_steps_have_no_audit(four_ranks):
    assert four_ranks.run(steps_at_which_ranks_meet) == [[0, 1, 2, 3, 4, 8, 16, 32, 64]] * 4


def trains_alone():
    model = spread(expert_parallel=1)
    if dist.get_rank() == 0:
        with mock.patch.object(audit_meeting, "_WAIT_SECONDS", 0.05), model.no_sync():
            loop(model, steps=5)
    dist.barrier()


def test_a_rank_that_trains_alone_does_not_wait_for_ever(four_ranks):
    four_ranks.run(trains_alone, limit=60)


def joins():
    model = spread()
    for join in (model.join, lambda: Join([model])):
        with pytest.raises(RuntimeError, match="empty batches"):
            join()
    with model.join(enable=False):
        loop(model, steps=1)
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        loop(model, steps=1 + dist.get_rank())


def test_join_is_refused_where_it_would_hang(four_ranks):
    four_ranks.run(joins)


def balances_under_plain_ddp():
    with pytest.raises(ValueError, match=r"'2\.router' would balance one rank's tokens.*parallelize"):
        mc.update_routers(nn.parallel.DistributedDataParallel(build(bias_update_rate=0.01)))


def test_a_bias_under_torchs_own_ddp_is_refused(four_ranks):
    four_ranks.run(balances_under_plain_ddp)


def publishes_after_drifting(folder):
    from hf_models import small_model

    model = spread(mc.hf.convert(small_model("qwen3_moe")))
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), torch.arange(8)[None] + dist.get_rank()
    model.module(ids, labels=ids).loss.backward()
    optimizer.step()
    for save in (mc.hf.save_pretrained, lambda *arguments: mc.hf.export(*arguments, model.module.config)):
        with pytest.raises(RuntimeError, match=DRIFT):
            save(model, folder / "model")
    assert not (folder / "model").exists()


def test_a_model_is_audited_before_it_is_published(four_ranks, tmp_path):
    four_ranks.run(publishes_after_drifting, tmp_path)
