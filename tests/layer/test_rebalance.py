"""Calls that lend experts, on real ranks."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    FP8,
    HAS_CPP,
    THOROUGH,
    empty_means_nan,
    exchange_log,
    in_flight,
    needs_interpreter,
    own_tokens,
    sharded_layer,
    small_layer,
    started,
)
from hf_models import small_model, with_lora
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ranks import topology
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.links import Link
from moe_comm.tools.diagnostics.measure import peak_bytes
from moe_comm.tools.diagnostics.parity import Case, Trial

LENDING, RETURNING = "lending experts", "gradients of borrowed"
# ranks, expert_parallel, ranks_per_node, hierarchical
LAYOUTS = [(2, None, None, None), (3, None, 2, None), (4, None, 2, False), (4, None, 2, True), (4, 2, None, None)]


def matches_reference_twice(case, expert_parallel=None, ranks_per_node=None):
    """Returns whether the call lent."""
    with empty_means_nan(), exchange_log() as events:
        trial = Trial(case, topology(expert_parallel, ranks_per_node))
        errors, first, second = trial.errors(), trial.run(), trial.run()
    assert max(errors.values()) <= case.tolerance, (errors, case)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert in_flight(events) == 0
    return bool(started(events, LENDING))


any_config = st.fixed_dictionaries(
    {
        "capacity_factor": st.sampled_from([None, None, 1.0, 3.0]),
        "padded": st.sampled_from([False, False, True]),
        "wire_dtype": st.sampled_from([None, None, torch.bfloat16, FP8]),
        "chunks": st.sampled_from([None, 1, 2, 5]),
        "kernels": st.sampled_from(["torch", "cpp" if HAS_CPP else None]),
        "max_rows": st.sampled_from([None, None, 16, 50]),
        "max_borrowed": st.sampled_from([None, None, 1, 2]),
    }
)
any_case = st.builds(
    Case,
    tokens=st.tuples(st.integers(8, 40), *[st.integers(0, 40)] * 3).flatmap(st.permutations).map(tuple),
    hidden=st.sampled_from([9, 16]),
    experts_per_rank=st.integers(1, 4),
    top_k=st.integers(1, 4),
    activation=st.sampled_from(["swiglu", "gelu"]),
    bias=st.booleans(),
    shared=st.booleans(),
    masked=st.booleans(),
    collapsed=st.booleans(),
    skew=st.sampled_from([0, 1, 4]),
    frozen=st.sampled_from([(), (), ("x",), ("experts",), ("x", "router"), ("experts.down",)]),
    spare_slots=st.sampled_from([None, None, 0, 1]),
    seed=st.integers(0, 1000),
)


@pytest.mark.slow
def test_any_loads_layout_and_options_match_the_reference_with_the_same_bits_twice(pools):
    lent = []

    # Shrinking would restart the ranks at each failure.
    @settings(max_examples=150 if THOROUGH else 20, phases=[Phase.generate])
    @given(st.sampled_from(LAYOUTS), any_case, any_config)
    def check(layout, case, options):
        ranks, expert_parallel, per_node, hierarchical = layout
        config = mc.DispatchConfig(rebalance=True, hierarchical=hierarchical, **options)
        lent.extend(
            pools[ranks].run(
                matches_reference_twice, dataclasses.replace(case, dispatch=config), expert_parallel, per_node
            )
        )

    check()
    assert sum(lent) > len(lent) / 2


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dtype": torch.bfloat16, "autocast": True}, {}])
def test_collapsed_routing_matches_the_reference(four_ranks, options):
    assert all(
        four_ranks.run(
            matches_reference_twice, Case(mc.DispatchConfig(rebalance=True), collapsed=True, **options), None, 2
        )
    )


@needs_interpreter
@pytest.mark.slow
def test_triton_kernels(two_ranks):
    config = mc.DispatchConfig(rebalance=True, kernels="triton", chunks=2)
    assert all(two_ranks.run(matches_reference_twice, Case(config, tokens=(9,), collapsed=True, bias=True)))


def routed_to(experts, tokens=32):
    ids = torch.tensor(experts).repeat(tokens // len(experts), 1)
    return mc.Routing(ids, torch.full(ids.shape, 0.5))


HOT, EVEN = routed_to([[0, 1]]), routed_to([[0, 1], [2, 3], [4, 5], [6, 7]])


def exchanges(routing, frozen=False, infers=False, **dispatch):
    layer = sharded_layer(**dispatch)
    layer.experts.requires_grad_(not frozen)
    before = {name: tensor.shape for name, tensor in layer.state_dict().items()}
    with exchange_log() as events, torch.inference_mode(infers):
        y = layer(own_tokens(32, 16).requires_grad_(), routing=routing)
        if not infers:
            y.sum().backward()
    assert {name: tensor.shape for name, tensor in layer.state_dict().items()} == before
    return events


def test_an_even_call_goes_as_without_rebalance(four_ranks):
    assert four_ranks.run(exchanges, EVEN, rebalance=True) == four_ranks.run(exchanges, EVEN, rebalance=False)


def test_the_default_lends_no_experts_that_are_too_small_to_pay(four_ranks):
    assert not any(started(events, LENDING) for events in four_ranks.run(exchanges, HOT))


def lends_by_default(bandwidth):
    links = mc.LinkProfile(Link(1e-5, bandwidth), Link(1e-5, bandwidth))
    layer = mc.MoE(mc.TopKRouter(512, 4, 2), mc.Experts(512, 256, 4))
    layer = mc.parallelize(layer, mc.Topology(links=links), data_parallel=None)
    with exchange_log() as events:
        layer(own_tokens(512, 512), routing=routed_to([[0, 1]], 512)).sum().backward()
    return bool(started(events, LENDING))


def test_the_default_prices_copies_with_the_link_profile(two_ranks):
    assert all(two_ranks.run(lends_by_default, 1e10))
    assert not any(two_ranks.run(lends_by_default, 1e6))


def test_weights_travel_beside_the_tokens_and_gradients_beside_other_work(four_ranks):
    for events in four_ranks.run(exchanges, HOT, rebalance=True):
        order = [f"{event[0]} {event[1]}" for event in events if "counts" not in event[1]]
        assert [line.split()[0] for line in order[:4]] == ["start", "start", "start", "wait"]
        assert "dispatch" in order[0]
        assert LENDING in order[1]
        assert RETURNING in order[-1]
        assert "wait MoE: the backward of dispatch" in order[-3]


@pytest.mark.parametrize("how", ["frozen", "infers"])
def test_nothing_returns_to_experts_that_do_not_train(two_ranks, how):
    for events in two_ranks.run(exchanges, HOT, rebalance=True, **{how: True}):
        assert started(events, LENDING)
        assert not started(events, RETURNING)


def test_max_borrowed_caps_the_copies(four_ranks):
    def copies(**cap):
        return sum(started(four_ranks.run(exchanges, HOT, rebalance=True, **cap)[0], LENDING)[0][2])

    assert copies() >= 3
    assert copies(max_borrowed=1) == 1


class Stack(nn.ModuleList):
    def forward(self, x, wrap=lambda layer, x, routing: layer(x, routing=routing)):
        for layer in self:
            x = x + wrap(layer, x, routing=HOT)
        return x


def extra_peak(layers):
    """Of lending, over the same model with even routing."""
    peaks = []
    for routing in (HOT, EVEN):
        config = mc.DispatchConfig(rebalance=True)
        model = Stack(mc.MoE(mc.TopKRouter(16, 8, 2), mc.Experts(16, 2048, 8), None, config) for _ in range(layers))
        mc.parallelize(model, topology(), data_parallel=None)

        def step(model=model, routing=routing):
            model(own_tokens(32, 16), lambda layer, x, **_: layer(x, routing=routing)).sum().backward()

        peaks.append(peak_bytes(step, torch.device("cpu")))
    return peaks[0] - peaks[1]


def test_borrowed_memory_does_not_grow_with_the_layers(two_ranks):
    one_copy = 3 * 16 * 2048 * 4
    for few, many in zip(two_ranks.run(extra_peak, 2), two_ranks.run(extra_peak, 8), strict=True):
        assert many < few + one_copy


def gradients_under(rebalance, data_parallel, context):
    torch.manual_seed(0)
    model = Stack(small_layer(rebalance=rebalance).requires_grad_() for _ in range(2))
    for layer in model:
        layer.router.requires_grad_(False)
    model = mc.parallelize(model, topology(2), data_parallel=data_parallel)

    def wrap(layer, x, routing):
        if context is None:
            return layer(x, routing=routing)
        return checkpoint(lambda x: layer(x, routing=routing), x, **context)

    with exchange_log() as events:
        model(own_tokens(32, 16).requires_grad_(), wrap).square().sum().backward()
    assert bool(started(events, RETURNING)) == rebalance
    return [getattr(p.grad, "to_local", p.grad.clone)() for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    ("data_parallel", "context"),
    [
        ("ddp", None),
        ("fsdp", None),
        ("fsdp", {"use_reentrant": False}),
        (None, {"use_reentrant": True}),
        ("ddp", {"use_reentrant": False, "context_fn": mc.keep_exchanged_rows}),
    ],
)
def test_under_data_parallelism_and_recomputation(four_ranks, data_parallel, context):
    lent, plain = (four_ranks.run(gradients_under, on, data_parallel, context) for on in (True, False))
    torch.testing.assert_close(lent, plain)


def transformers_gradients(rebalance, lora):
    model = mc.hf.convert(
        small_model("qwen3_moe" if lora else "gpt_oss"), dispatch=mc.DispatchConfig(rebalance=rebalance)
    )
    model = mc.parallelize(model, topology(), data_parallel=None)
    model = with_lora(model) if lora else model
    ids = torch.randint(3, (2, 12), generator=torch.Generator().manual_seed(dist.get_rank()))
    with exchange_log() as events:
        model(ids, labels=ids).loss.backward()
    assert bool(started(events, RETURNING)) == rebalance
    return [p.grad for p in model.parameters() if p.grad is not None]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_transformers_models(two_ranks, lora):
    lent, plain = (two_ranks.run(transformers_gradients, on, lora) for on in (True, False))
    torch.testing.assert_close(lent, plain, atol=5e-5, rtol=1e-5)  # Lending changes the order of the sums.


def fails_while_lending():
    layer = sharded_layer(rebalance=True, shared=True)
    failing = mock.patch.object(layer.shared_expert, "forward", side_effect=KeyError("mine"))
    with exchange_log() as events, failing, pytest.raises(KeyError, match="mine"):
        layer(own_tokens(32, 16), routing=HOT)
    assert started(events, LENDING)
    assert in_flight(events) == 0
    assert layer(own_tokens(32, 16), routing=HOT).isfinite().all()


def test_an_exception_leaves_no_weights_in_flight(two_ranks):
    two_ranks.run(fails_while_lending)


def test_where_lending_cannot_work_true_is_refused():
    with pytest.raises(ValueError, match="max_tokens nothing is read"):
        mc.DispatchConfig(rebalance=True, padded=True, max_tokens=8)
    with pytest.raises(ValueError, match="a module cannot be run on another rank"):
        mc.MoE(mc.TopKRouter(4, 2, 1), [nn.Identity(), nn.Identity()], dispatch=mc.DispatchConfig(rebalance=True))
    with pytest.raises(ValueError, match="Dispatcher never sees"):
        mc.Dispatcher(4, mc.Topology(), mc.DispatchConfig(rebalance=True))


def record(folder, rebalance):
    layer = sharded_layer(rebalance=rebalance)
    with mc.record_traffic(layer, folder) as recorder, exchange_log() as events:
        for first in (0, 2, 4):  # Over the run, three ranks are equally busy.
            layer(own_tokens(32, 16), routing=routed_to([[first, first + 1]])).sum().backward()
            recorder.step()
    return sum(sum(event[2]) * event[3] for name in (LENDING, RETURNING) for event in started(events, name))


def test_a_trace_has_what_was_lent_and_plan_predicts_it(four_ranks, tmp_path, command):
    sent = sum(four_ranks.run(record, tmp_path / "on", True))
    (layer,) = json.loads(command("report", tmp_path / "on", "--json"))["by_layer"]
    assert (layer["busiest_rank_before"], layer["busiest_rank"], layer["lent_bytes"]) == (4, 1, sent)
    assert [bool(copies) for copies in layer["lent"]] == [True] * 6 + [False] * 2
    assert "4.00x the mean load before, and 1.00x after" in command("report", tmp_path / "on")

    four_ranks.run(record, tmp_path / "off", False)
    default, forced = json.loads(command("plan", tmp_path / "off", "--ep", 4, "--json"))["rebalance"]
    assert (forced["busiest_rank_before"], forced["busiest_rank"], 3 * forced["lent_bytes"]) == (4, 1, sent)
    assert forced["seconds_saved"] < 0 == default["seconds_saved"]
    larger = ["--tokens", 16384, "--hidden", 4096, "--ffn", 2048]
    default, _ = json.loads(command("plan", tmp_path / "off", "--ep", 4, "--json", *larger))["rebalance"]
    assert default["busiest_rank"] < 1.1
    assert default["seconds_saved"] > 0
    assert "rebalance=True" in command("plan", tmp_path / "off", "--ep", 4)


def test_format_2_opens(command):
    (layer,) = json.loads(command("report", Path(__file__).parents[1] / "samples/trace-2", "--json"))["by_layer"]
    assert (layer["busiest_rank_before"], layer["busiest_rank"]) == (2, 1)
    assert layer["lent_bytes"] == 3 * sum(layer["lent"]) * 3 * 16 * 8 * 4 > 0
