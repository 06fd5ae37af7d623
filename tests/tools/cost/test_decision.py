"""Which layout is named: the fastest, unless a simpler one is about as fast."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_comm.cli.answer import about_too_large
from moe_comm.links import LinkProfile
from moe_comm.pricing.hardware import GPU
from moe_comm.tools.cost.decision import NEAR_TIE, PREDICTION_ERROR, decide
from moe_comm.tools.cost.routes import Skew
from moe_comm.tools.cost.search import Choices, NoLayout
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.cost.step_cost import price_step
from moe_comm.tools.cost.workload import Batch, Cluster, Job, Strategy, Training

MODELS = {name: find_model(name).architecture.model for name in ("mixtral", "qwen3-moe", "gpt-oss-120b")}
WHOLE = {"tensor": 1, "pipeline": 1}


def job_of(model="qwen3-moe", nodes=4, network="infiniband-ndr", passes=4, memory=80e9, **training):
    cluster = Cluster(nodes, 8, LinkProfile.preset(across_nodes=network), GPU, memory)
    return Job(MODELS[model], Batch(8 * nodes * passes, 4096), cluster, Training(**training))


@given(
    st.builds(
        job_of,
        model=st.sampled_from(list(MODELS)),
        nodes=st.sampled_from([4, 8]),
        network=st.sampled_from(["infiniband-ndr", "ethernet-100g"]),
        passes=st.sampled_from([1, 4, 32]),
        memory=st.sampled_from([141e9, 400e9]),
        lora_rank=st.sampled_from([None, 16]),
    )
)
def test_a_slower_layout_is_named_only_for_being_simpler(job):
    decision = decide(job, Choices(picks_recomputation=True))
    best = decision.best
    for price in (best, *decision.others):
        parts = price.compute_seconds, price.waiting_seconds, price.bubble_seconds, price.optimizer_seconds
        assert min(parts) >= 0
        assert sum(parts) == pytest.approx(price.seconds_interleaved)
        assert price.memory <= job.cluster.usable_memory
    for other in decision.others:
        ratio = other.seconds_interleaved / best.seconds_interleaved
        more_cuts = other.layout.cuts - best.layout.cuts
        assert ratio >= (1 - NEAR_TIE) * (1 - PREDICTION_ERROR if more_cuts > 0 else 1)
        if more_cuts < 0 and not other.layout.cuts:
            assert 1 / ratio < (1 - PREDICTION_ERROR) / (1 - NEAR_TIE)
        if best.layout.fsdp and not other.layout.fsdp and not more_cuts:
            assert ratio > 1
    is_fastest = all(other.seconds_interleaved > best.seconds_interleaved * (1 - 1e-8) for other in decision.others)
    assert (decision.passed_over is None) == is_fastest


def test_each_layout_gets_the_least_recomputation_that_it_needs():
    decision = decide(job_of(), Choices(WHOLE, picks_recomputation=True))
    prices = decision.best, *decision.others
    assert {price.recompute for price in prices} >= {"none", "keep-rows"}
    for price in prices:
        fits_without = price_step(job_of(), price.layout).memory <= 72e9
        assert (price.recompute == "none") == fits_without
    assert decision.job.training.recompute == decision.best.recompute


@dataclasses.dataclass
class MadeUpRoutes:
    """Contiguous experts leave one rank with `busiest` times the mean. A placement evens that out to `placed_to`."""

    busiest: float
    placed_to: float
    redundant_share: float = 0
    expert_sizes: tuple = (1, 2, 4, 8, 16, 32)

    def skew(self, expert):
        return Skew(self.busiest, False, 1e-6, 1, 0)

    def placed(self, expert, *, redundant):
        found = self.skew(expert)._replace(is_placed=True, busiest_rank=(self.busiest + self.placed_to) / 2)
        return found._replace(busiest_rank=self.placed_to, redundant_share=self.redundant_share) if redundant else found


def test_skew_can_make_replicated_experts_the_better_layout():
    job = job_of(nodes=1, memory=1e12, lora_rank=8)
    job = dataclasses.replace(job, batch=Batch(8, 256))  # With so few tokens, reading all experts takes long.
    assert decide(job, Choices(WHOLE), MadeUpRoutes(1, 1)).best.layout.expert > 1
    assert decide(job, Choices(WHOLE), MadeUpRoutes(50, 50)).best.layout.expert == 1


@pytest.mark.parametrize(
    ("routes", "fsdp", "placed", "redundant_share"),
    [
        (MadeUpRoutes(2, 1, 0.1), False, True, 0.1),
        (MadeUpRoutes(2, 1, 0.1), True, True, 0.1),
        (MadeUpRoutes(2, 1, 30), False, True, 0),  # So many redundant experts would not fit in memory.
        (MadeUpRoutes(1.02, 1), False, False, 0),
    ],
)
def test_a_placement_must_pay_and_fit_the_layout(routes, fsdp, placed, redundant_share):
    decision = decide(job_of(memory=141e9), Choices(WHOLE | {"expert": 32, "fsdp": fsdp}), routes)
    assert (decision.best.is_placed, decision.best.skew.redundant_share) == (placed, redundant_share)
    assert (decision.placement_saves > NEAR_TIE) == placed


def test_the_answer_names_redundant_experts_that_would_pay_but_do_not_fit():
    choices, routes = Choices(WHOLE | {"expert": 32, "fsdp": False}), MadeUpRoutes(8, 1, 0.5)
    roomy = decide(job_of(memory=400e9), choices, routes)
    assert (roomy.best.has_redundant_experts, list(about_too_large(roomy))) == (True, [])
    tight = decide(job_of(memory=0.99 * roomy.best.memory / 0.9), choices, routes)
    assert not tight.best.has_redundant_experts
    assert tight.too_large.seconds_interleaved == roomy.best.seconds_interleaved
    assert "give --memory" in next(about_too_large(tight))


@pytest.mark.parametrize(("nodes", "training"), [(12, {}), (8, {"lora_rank": 8, "expert_format": "nvfp4"})])
def test_no_expert_is_redundant_where_fsdp_could_not_cut_it(nodes, training):
    job, choices = job_of(nodes=nodes, **training), Choices(WHOLE | {"expert": 32, "fsdp": True})
    best = decide(job, choices, MadeUpRoutes(2, 1, 0.1)).best
    assert (best.is_placed, best.has_redundant_experts) == (True, False)

    routes = MadeUpRoutes(2, 1)
    routes.skew = lambda expert: Skew(1, False, 1e-6, 1, 0, is_placed=True, redundant_share=0.25)
    with pytest.raises(NoLayout, match="--spare-slots 0"):
        decide(job, choices, routes)


def test_a_layout_must_hold_the_redundant_experts_of_a_given_placement():
    fixed = WHOLE | {"expert": 32, "fsdp": False}
    routes = MadeUpRoutes(1, 1)
    routes.skew = lambda expert: Skew(1, False, 1e-6, 1, 0, is_placed=True, redundant_share=0.5)

    def room_for(recompute):
        """Returns a job that has just enough memory for contiguous experts."""
        return job_of(memory=price_step(job_of(recompute=recompute), Strategy(32, expert=32)).memory / 0.89)

    job = room_for("none")
    best = decide(job, Choices(fixed, picks_recomputation=True), routes).best
    assert best.memory <= job.cluster.usable_memory
    assert best.recompute != "none"
    with pytest.raises(NoLayout, match="One fits without the placement's redundant experts"):
        decide(room_for("full"), Choices(fixed, picks_recomputation=True), routes)


def test_the_last_stage_has_the_whole_output_layer():
    job = job_of(nodes=6, passes=1)

    def compute(stages):
        return price_step(job, Strategy(48 // stages, pipeline=stages)).compute_seconds

    # This model's output layer is as slow as four of its 48 layers, so a stage for each layer leaves most ranks idle.
    assert compute(2) == pytest.approx(compute(1), rel=0.03)
    assert compute(48) > 3 * compute(1)


def test_a_layout_that_cuts_the_model_comes_with_one_that_does_not(command):
    line = "cost", "step", "--model", "qwen3-moe", "--nodes", 4, "--across", "ethernet-100g"
    answer = json.loads(command(*line, "--json"))["answer"]
    assert answer["layout"]["pipeline"] > 1
    uncut = answer["uncut"]
    assert f"add {uncut['flags']}: the answer is then {Strategy(**uncut['layout'])}" in command(*line)
    whole = json.loads(command(*line, *uncut["flags"].split(), "--json"))["answer"]
    assert (whole["layout"], whole["seconds"], whole["uncut"]) == (uncut["layout"], uncut["seconds"], None)


def test_with_routes_a_group_must_have_a_size_that_they_cover():
    routes = MadeUpRoutes(1, 1, expert_sizes=(1, 32))
    decision = decide(job_of(), Choices(), routes)
    assert {price.layout.expert for price in (decision.best, *decision.others)} == {1, 32}
    with pytest.raises(NoLayout, match="must divide a node or fill whole nodes"):
        decide(job_of(), Choices({"expert": 8}), routes)


def test_inference_has_forward_passes_and_weights_alone():
    training = job_of(optimizer_precision="bf16")
    layout = Strategy(32, expert=8)
    trained, served = (price_step(job, layout) for job in (training, dataclasses.replace(training, trains=False)))
    assert served.compute_seconds == pytest.approx(trained.compute_seconds / 3)
    assert served.memory_parts.state == pytest.approx(trained.memory_parts.state / 4)
    assert [(item.kind, item.calls) for item in served.traffic] == [("expert", 2 * 48 * 4)]
    assert served.optimizer_seconds == 0


def test_a_layout_that_was_passed_over_is_mentioned(command):
    line = "cost", "step", "--model", "qwen3-moe", "--nodes", 4, "--batch", 512
    found = json.loads(command(*line, "--json"))
    named, fastest = found["layouts"][:2]
    assert found["answer"]["layout"] == named["layout"]
    assert named["layout"]["pipeline"] == 1 < fastest["layout"]["pipeline"]
    assert fastest["seconds_interleaved"] < named["seconds_interleaved"]
    (note,) = found["answer"]["notes"]
    assert "but you would have to cut the model for it" in note
    assert note in command(*line)
