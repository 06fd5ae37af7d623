"""Outputs and every gradient against the reference, on real ranks."""

import dataclasses

import pytest
import torch
from helpers import FP8, HAS_CPP, THOROUGH, assert_matches_reference, needs_interpreter, thorough
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from moe_comm import DispatchConfig
from moe_comm.tools.diagnostics.parity import Case

# name: (ranks, expert_parallel, ranks_per_node, hierarchical)
LAYOUTS = {
    "one rank": (1, None, None, None),
    "flat 2": (2, None, None, None),
    "flat 4": (4, None, 2, False),
    "hierarchical 2x2": (4, None, 2, True),
    "two replicas": (4, 2, None, None),
}
MODES = {
    "variable": {},
    "chunks": {"chunks": 3},
    "capacity": {"capacity_factor": 0.7},
    "padded capacity": {"capacity_factor": 0.3, "padded": True, "chunks": 2},
    "static": {"padded": True, "max_tokens": 24, "chunks": 2},
    "rounds": {"max_rows": 12},
}
CASES = {
    "fp32": Case(),
    "fp64": Case(dtype=torch.float64),
    "bf16": Case(dtype=torch.bfloat16),
    "fp16": Case(dtype=torch.float16),
    "autocast": Case(dtype=torch.bfloat16, autocast=True),
    "7 and 3 tokens": Case(tokens=(7, 3)),
    "5 and 0 tokens": Case(tokens=(5, 0)),
    "tokens on one rank only": Case(tokens=(13, 0, 0, 0), shared=False),
    "0 and 0 tokens": Case(tokens=(0,)),
    "all on rank 0": Case(collapsed=True),
    "masked": Case(masked=True),
    "hidden 6, ffn 10": Case(hidden=6, ffn=10),
    "placed, with copies": Case(spare_slots=2, bias=True),
    "top-1": Case(top_k=1),
    "input needs no gradient": Case(frozen=("x",)),
    "frozen experts": Case(frozen=("experts",)),
    "frozen router": Case(frozen=("router",)),
    "only experts train": Case(frozen=("x", "router", "shared_expert")),
    "only the shared expert trains": Case(frozen=("x", "router", "experts")),
    "all frozen, one rank empty": Case(tokens=(5, 0), frozen=("router", "experts", "shared_expert")),
    "geglu with bias": Case(activation="geglu", bias=True),
    "gelu": Case(activation="gelu"),
    "gelu_tanh": Case(activation="gelu_tanh"),
    "relu with bias": Case(activation="relu", bias=True),
    "modules": Case(activation="modules", tokens=(9, 0)),
    "modules under autocast": Case(activation="modules", dtype=torch.bfloat16, autocast=True),
}


def check(pools, layout, case, **dispatch):
    ranks, expert_parallel, ranks_per_node, hierarchical = LAYOUTS[layout]
    case = dataclasses.replace(case, dispatch=DispatchConfig(hierarchical=hierarchical, **dispatch))
    pools[ranks].run(assert_matches_reference, case, expert_parallel, ranks_per_node)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_default_settings(pools, layout, case):
    check(pools, layout, CASES[case])


@pytest.mark.parametrize("layout", ["flat 2", "hierarchical 2x2"])
@pytest.mark.parametrize("mode", list(MODES)[1:])
@pytest.mark.parametrize(
    "case", ["7 and 3 tokens", "5 and 0 tokens", "0 and 0 tokens", "all on rank 0", "only experts train", "modules"]
)
def test_every_mode(pools, layout, mode, case):
    check(pools, layout, CASES[case], **MODES[mode])


@pytest.mark.parametrize(("ranks", "ranks_per_node"), [(3, 2), (3, 1), (4, 3)])
def test_ranks_that_do_not_divide_among_nodes(pools, ranks, ranks_per_node):
    pools[ranks].run(assert_matches_reference, Case(), None, ranks_per_node)


@st.composite
def any_options(draw):
    padded = draw(st.booleans())
    return {
        "capacity_factor": draw(st.sampled_from([None, None, 0.25, 1.0, 3.0])),
        "padded": padded,
        "max_tokens": draw(st.sampled_from([None, 21, 40])) if padded else None,
        "wire_dtype": draw(st.sampled_from([None, None, torch.bfloat16, FP8])),
        "chunks": draw(st.sampled_from([None, 1, 2, 5])),
        "kernels": draw(st.sampled_from(["torch", "cpp" if HAS_CPP else None])),
        "max_rows": draw(st.sampled_from([None, None, 16, 50])),
    }


any_case = st.builds(
    Case,
    tokens=st.tuples(st.integers(8, 21), *[st.integers(0, 21)] * 3).flatmap(st.permutations).map(tuple),
    hidden=st.sampled_from([9, 16, 131]),
    ffn=st.sampled_from([7, 16]),
    experts_per_rank=st.integers(1, 4),
    top_k=st.integers(1, 4),
    activation=st.sampled_from(["swiglu", "swiglu", "geglu", "gelu", "modules"]),
    bias=st.booleans(),
    shared=st.booleans(),
    masked=st.booleans(),
    collapsed=st.booleans(),
    frozen=st.sampled_from([(), (), ("x",), ("experts",), ("x", "router")]),
    spare_slots=st.sampled_from([None, None, 0, 1, 5]),
    seed=st.integers(0, 1000),
)


# Shrinking would restart the ranks at each failure.
@settings(max_examples=250 if THOROUGH else 80, phases=[Phase.generate])
@given(st.sampled_from(list(LAYOUTS)), any_case, any_options())
@pytest.mark.slow
def test_any_shape_layout_and_options(pools, layout, case, options):
    check(pools, layout, case, **options)


@needs_interpreter
@pytest.mark.parametrize(
    ("layout", "case", "options"),
    [
        *thorough(("flat 4", Case(tokens=(9, 0, 5, 7)), {})),
        ("hierarchical 2x2", Case(tokens=(9, 4), hidden=6, ffn=10, bias=True), {"chunks": 2}),
        ("hierarchical 2x2", Case(tokens=(9,), dtype=torch.bfloat16), {"padded": True, "max_tokens": 10}),
        ("flat 2", Case(tokens=(9,), hidden=130), {"wire_dtype": FP8, "capacity_factor": 1.0}),
        ("flat 2", Case(tokens=(6, 0), collapsed=True, activation="gelu"), {"max_rows": 40}),
        *thorough(("hierarchical 2x2", Case(tokens=(9,), hidden=130), {"wire_dtype": FP8, "capacity_factor": 1.0})),
        *thorough(("flat 4", Case(tokens=(6,), collapsed=True, activation="gelu"), {"max_rows": 40})),
    ],
)
@pytest.mark.slow
def test_triton_kernels(pools, layout, case, options):
    check(pools, layout, case, kernels="triton", **options)
