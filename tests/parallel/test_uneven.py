"""Experts that do not divide among the ranks. The last ones hold fewer, or none."""

import pytest
import torch
import torch.distributed as dist
from helpers import assert_matches_reference, needs_interpreter, own_tokens, thorough
from models import Model, optimizer_for, train, whole_state
from ranks import Ranks, topology
from torch import nn
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.tools.diagnostics.parity import Case, Trial

Config = mc.DispatchConfig


@pytest.mark.parametrize("fewer", [1, 3])
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (Config(), {"bias": True, "tokens": (24, 0, 7)}),
        (Config(rebalance=True, chunks=2), {"skew": 3}),
        (Config(rebalance=True, padded=True), {}),
        (Config(capacity_factor=1.0, padded=True, max_tokens=24, hierarchical=True), {}),
        (Config(max_rows=12), {"collapsed": True}),
        (Config(), {"activation": "modules"}),
        (Config(), {"spare_slots": 0}),
        pytest.param(Config(kernels="triton"), {"tokens": (5,)}, marks=needs_interpreter),
    ],
)
def test_both_passes_match_the_reference(four_ranks, fewer, config, options):
    four_ranks.run(assert_matches_reference, Case(config, experts_per_rank=2, fewer_experts=fewer, **options), None, 2)


def compiled_with_an_empty_rank():
    case = Case(Config(padded=True, max_tokens=24), experts_per_rank=1, fewer_experts=1)
    for trial in [Trial(case, topology()), Trial(case, topology())]:
        assert max(trial.errors(torch.compile(trial.layer, fullgraph=True, backend="aot_eager")).values()) < 2e-5


@pytest.mark.slow
def test_a_rank_without_experts_compiles_whole(two_ranks):
    two_ranks.run(compiled_with_an_empty_rank)


def trains_and_resumes(folder, count, modules, layouts):
    """Each layout takes a step, and hands over to the next by a checkpoint."""
    alone = Model(modules=modules, num_experts=count)
    parts, optimizer = dist.get_world_size(), optimizer_for(alone)
    expected = train(alone, optimizer, range(len(layouts) + 1), parts, alone=True)
    for step, (expert_parallel, data_parallel) in enumerate([*layouts, layouts[0]]):
        model = Model(seed=step, modules=modules, num_experts=count)
        model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
        optimizer = optimizer_for(model, fused=not modules)
        if step:
            mc.load_checkpoint(folder, model, optimizer)
        assert_close(train(model, optimizer, [step], parts), expected[[step]], rtol=1e-4, atol=1e-5)
        mc.save_checkpoint(folder, model, optimizer)
    state = whole_state(model)
    assert_close(state, {key: alone.state_dict()[key] for key in state}, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("count", "modules"), [(3, False), (5, True), (3, True), *thorough((7, False))])
def test_training_follows_one_process_from_layout_to_layout(four_ranks, tmp_path, count, modules):
    layouts = [(4, "fsdp"), (2, "fsdp"), (4, "ddp"), *thorough((2, "ddp"))]
    four_ranks.run(trains_and_resumes, tmp_path, count, modules, layouts)


@pytest.mark.slow
def test_sixty_experts_on_eight_ranks(tmp_path):
    with Ranks(8) as ranks:
        ranks.run(trains_and_resumes, tmp_path, 60, False, [(8, "fsdp")])


def recorded_and_placed(folder):
    alone, model = Model(num_experts=5), mc.parallelize(Model(num_experts=5), topology())
    expected, optimizer = train(alone, optimizer_for(alone), range(3), alone=True), optimizer_for(model)
    with mc.record_traffic(model, folder) as recorder:
        curve = [train(model, optimizer, [0])]
        recorder.step()
    dist.barrier()
    for step, placement in enumerate([mc.place_experts(folder), None], 1):
        mc.move_experts(model, placement, optimizer)
        curve.append(train(model, optimizer, [step]))
    assert_close(torch.cat(curve), expected, rtol=1e-4, atol=1e-5)


def test_a_trace_is_read_and_its_placement_taken(four_ranks, tmp_path, command):
    four_ranks.run(recorded_and_placed, tmp_path)
    assert "The trace has 1 step " in command("report", tmp_path, "--html", tmp_path / "page.html")
    assert "rebalance" in command("plan", tmp_path, "--nodes", 2, "--ranks-per-node", 4, "--expert-parallel", 8)


def own_experts():
    dispatcher, x = mc.Dispatcher(5, topology()), own_tokens(9, 4)
    plan = dispatcher.plan(mc.Routing(ids := torch.arange(9)[:, None] % 5, torch.ones(9, 1)))
    batch = plan.dispatch(x).wait()
    factors = torch.tensor(dispatcher.local_experts).repeat_interleave(batch.counts)
    assert_close(plan.combine(batch.tokens * factors[:, None]).wait(), x * ids)
    return list(dispatcher.local_experts)


def test_a_dispatcher(four_ranks):
    assert four_ranks.run(own_experts) == [[0, 1], [2, 3], [4], []]


def published(folder, count, lora, data_parallel):
    from hf_models import small_model, token_ids, with_lora

    def tuned(model, ranks):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.5)
        for step in range(2):
            for rank in ranks:
                (model(token_ids(rank), labels=token_ids(rank)).loss / len(ranks)).backward()
            optimizer.step(), optimizer.zero_grad()
            if len(ranks) == 1 and not step:
                mc.save_checkpoint(folder / "run", model, optimizer)
                mc.load_checkpoint(folder / "run", model, optimizer)
        return model

    adapt = with_lora if lora else nn.Identity()
    expected = tuned(adapt(small_model("qwen2_moe", num_experts=count)), range(4))
    model, report = mc.hf.from_pretrained(folder, topology(), output_loading_info=True)
    assert not any(report.values()), report
    model = tuned(mc.parallelize(adapt(model), topology(), data_parallel=data_parallel), [dist.get_rank()])
    mc.hf.save_pretrained(model, folder / "out")
    return expected(token_ids(9)).logits.detach()


@pytest.mark.parametrize(("count", "lora", "data_parallel"), [(6, False, "fsdp"), (7, True, "ddp")])
def test_a_published_model_is_loaded_tuned_and_saved(four_ranks, tmp_path, count, lora, data_parallel):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    from hf_models import small_model, token_ids

    (base := small_model("qwen2_moe", num_experts=count)).save_pretrained(tmp_path)
    expected = four_ranks.run(published, tmp_path, count, lora, data_parallel)[0]
    load = (
        (lambda path: peft.PeftModel.from_pretrained(base, path))
        if lora
        else transformers.AutoModelForCausalLM.from_pretrained
    )
    assert_close(load(tmp_path / "out")(token_ids(9)).logits, expected, atol=1e-4, rtol=1e-4)
