"""The list of checks that tell whether the library works on a cluster."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...comm.topology import Topology
from ...dispatch.config import DispatchConfig
from ...kernels import select_kernels
from . import streams
from .parity import Case, Trial


class Finding(NamedTuple):
    layout: str
    name: str
    passed: bool | None  # None if the check cannot run here
    detail: str


def run_checks(topology: Topology, only: str | None = None) -> Iterator[Finding]:
    """Yields the same findings on every rank. `only` is one of `choices.LAYOUTS`."""
    layouts = _layouts(topology)
    if only is not None and only not in layouts:
        raise ValueError(f"{topology.world_size} ranks have no layout {only!r}: use an even number of at least 4")
    if only is not None:
        layouts = {only: layouts[only]}
    for layout, where, settings in layouts.values():
        cases = {name: _with(case, **settings) for name, case in _cases(where.expert_parallel).items()}
        for name, case in cases.items():
            tensor, error = max(Trial(case, where).errors().items(), key=lambda item: item[1])
            detail = f"error {error:.1e} in {tensor}, limit {case.tolerance:.0e}"
            yield Finding(layout, name, error <= case.tolerance, detail)
        for name in ("4 chunks", "static shapes", "FP8 wire"):
            passed = all(where.world.gather_objects(streams.survives_delays(Trial(cases[name], where))))
            yield Finding(layout, f"delays: {name}", passed, "the same bits" if passed else "the result changed")
        if where.expert_parallel == where.world_size:
            yield from _cuda_checks(layout, where, cases)


def _layouts(topology: Topology) -> dict[str, tuple[str, Topology, dict[str, Any]]]:
    ranks = topology.world_size
    layouts = {"flat": ("flat" if ranks > 1 else "one rank", topology, {"hierarchical": False})}
    if topology.experts.has_two_hops:
        layouts["hierarchical"] = "hierarchical", topology, {"hierarchical": True}
    elif ranks >= 4 and ranks % 2 == 0:
        layouts["hierarchical"] = "as if 2 nodes", Topology(ranks_per_node=ranks // 2), {"hierarchical": True}
    if ranks % 2 == 0:
        layouts["replicas"] = "2 replicas", Topology(expert_parallel=ranks // 2), {}
    return layouts


def _with(case: Case, **settings: Any) -> Case:
    return dataclasses.replace(case, dispatch=dataclasses.replace(case.dispatch, **settings))


def _cases(ranks: int) -> dict[str, Case]:
    plain, half = Case(tokens=(24, 17)), Case(tokens=(24, 17), dtype=torch.bfloat16)
    return {
        "fp32": plain,
        "bf16": half,
        "fp16": Case(dtype=torch.float16),
        "autocast": Case(dtype=torch.bfloat16, autocast=True),
        "several tiles": Case(tokens=(200,), hidden=192, ffn=136, experts_per_rank=2, top_k=2, dtype=torch.bfloat16),
        "odd sizes": Case(hidden=6, ffn=10, dtype=torch.bfloat16),
        "masks, empty ranks": Case(tokens=(19, 0), masked=True),
        "idle experts": Case(collapsed=True, dtype=torch.bfloat16),
        "GeGLU with bias": Case(activation="geglu", bias=True, dtype=torch.bfloat16),
        "redundant experts": Case(spare_slots=1),
        "ReLU": Case(activation="relu"),
        "modules as experts": Case(activation="modules"),
        "torch kernels": _with(plain, kernels="torch"),
        "capacity": _with(plain, capacity_factor=0.8),
        "padded capacity": _with(plain, capacity_factor=0.8, padded=True, chunks=2),
        "static shapes": _with(half, padded=True, max_tokens=32, chunks=2),
        "4 chunks": _with(half, chunks=4),
        "fused GEMMs": _with(half, gemm="fused", chunks=2),
        "grouped_mm": _with(half, gemm="grouped_mm", chunks=2),
        "bf16 wire": _with(plain, wire_dtype=torch.bfloat16),
        "FP8 wire": _with(Case(hidden=200, dtype=torch.bfloat16), wire_dtype=torch.float8_e4m3fn, chunks=2),
        "bounded rows": _with(Case(collapsed=True), max_rows=20 * ranks),
    }


def _cuda_checks(layout: str, topology: Topology, cases: dict[str, Case]) -> Iterator[Finding]:
    device = topology.device
    if device.type != "cuda" or select_kernels(None, device).NAME != "triton":
        yield Finding(layout, "host syncs, CUDA graph", None, "they need CUDA and Triton")
        return
    static_fp32 = Case(DispatchConfig(padded=True, max_tokens=32, capacity_factor=1.0))
    variable = int(topology.world_size > 1)
    for name, case, limit in (
        ("4 chunks", cases["4 chunks"], variable),
        ("capacity", cases["capacity"], variable),
        ("static shapes", cases["static shapes"], 0),
        ("static fp32", static_fp32, 0),
    ):
        syncs = max(topology.world.gather_objects(streams.count_host_syncs(Trial(case, topology))))
        yield Finding(layout, f"host syncs: {name}", syncs <= limit, f"{syncs}, limit {limit}")
    passed = all(topology.world.gather_objects(streams.graph_replays_exactly(Trial(cases["static shapes"], topology))))
    yield Finding(layout, "CUDA graph", passed, "the same bits" if passed else "the replay differs")
