"""What one training step of a layer costs a GPU, counted without one.

The layer runs at its real size on meta tensors, as one rank of a job whose other ranks do not exist. The counts
that it reads on the host are true ones, of random routes. The GPU is taken to be an H100.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat.process_groups import join_fake_job
from ..._util.validation import require_positive_int
from ...comm.topology import Topology
from ...dispatch.config import DispatchConfig
from ...dispatch.counts import count_message
from ...dispatch.layout import Layout
from ...dispatch.lending.balancing import rows_by_source
from ...dispatch.lending.decision import Compute, choose_moves, to_slots, with_borrowed_slots
from ...dispatch.plan import Needs
from ...dispatch.planner import Request, call_info, choose, finest_slicing
from ...dispatch.wire import Wire
from ...experts.modules import Experts, GatedMLP
from ...kernels import select_kernels
from ...layer.moe import MoE
from ...parallel.parallelize import parallelize
from ...parallel.router_training import aux_loss
from ...pricing.presets import PRESETS, Shape
from ...routing.top_k import TopKRouter
from .measure import LiveBytes
from .operations import OperationLog

_DEEPSEEK_ROUTER = {"score": "sigmoid", "groups": 8, "top_groups": 4, "bias_update_rate": 1e-3, "scale": 2.5}
_DISTINCT_BATCHES = 16  # Further ranks repeat them.
_MOST_RANKS = 4096


def dry_run(shape: Shape, dtype: torch.dtype, config: DispatchConfig, ranks: int, per_node: int = 8) -> dict[str, Any]:
    """Returns the figures for one rank, over both passes."""
    require_positive_int(**shape._asdict(), ranks=ranks, ranks_per_node=per_node)
    if config.kernels not in (None, "triton"):
        raise ValueError(f"a dry run counts Triton's kernels, which GPUs use: leave out kernels={config.kernels!r}")
    if config.max_rows is not None and not config.padded:
        raise ValueError("the rounds of max_rows depend on real routes: leave it out, or make the dry run padded")
    select_kernels("triton", torch.device("meta"))
    with fake_job(ranks, per_node) as topology:
        layer = meta_layer(shape, dtype, config, topology)
        log, peak = logged_step(layer, shape.tokens)

    def total(field: str, *kinds: str) -> int:
        return sum(getattr(operation, field) for operation in log.operations if operation.kind in kinds)

    by_name: dict[str, dict[str, float]] = {}
    for operation in log.operations:
        figures = by_name.setdefault(operation.name, {"launches": 0, "gb": 0.0})
        figures["launches"] += operation.launches
        figures["gb"] += operation.size / 1e9
    return {
        "shape": shape._asdict(),
        "dtype": str(dtype).removeprefix("torch."),
        "ranks": ranks,
        "device_operations": sum(operation.launches for operation in log.operations),
        "collectives": total("launches", "collective"),
        "host_waits": total("launches", "host copy"),
        "sent_gb": total("size", "collective") / 1e9,
        "gb_outside_gemms": total("size", "other") / 1e9,
        "peak_gb": peak / 1e9,
        "hazards": log.hazards,
        "by_operation": by_name,
    }


@contextmanager
def fake_job(ranks: int, per_node: int = 8) -> Iterator[Topology]:
    if dist.is_initialized() or ranks > _MOST_RANKS:
        raise ValueError(f"a dry run is one process that stands for at most {_MOST_RANKS} ranks, outside any job")
    join_fake_job(ranks // 2, ranks)
    try:
        yield Topology(ranks_per_node=per_node)
    finally:
        dist.destroy_process_group()


def meta_layer(shape: Shape, dtype: torch.dtype, config: DispatchConfig, topology: Topology) -> MoE:
    """Builds a layer with a balance loss. At DeepSeek-V3's shape, it has that model's router and shared expert."""
    is_deepseek = shape[1:] == PRESETS["deepseek-v3"][1:]
    settings: Any = _DEEPSEEK_ROUTER if is_deepseek else {}
    with torch.device("meta"):
        layer = MoE(
            TopKRouter(shape.hidden, shape.experts, shape.top_k, balance_loss=1e-3, **settings),
            Experts(shape.hidden, shape.ffn, shape.experts),
            GatedMLP(shape.hidden, shape.ffn) if is_deepseek else None,
            dataclasses.replace(config, kernels="triton"),
        )
    parallelize(layer.to(dtype), topology, data_parallel=None)
    return layer


def logged_step(layer: MoE, tokens: int, skew: float = 0) -> tuple[OperationLog, int]:
    """Returns the log of both passes, and the most memory that they hold at once, the weights' gradients included.

    The logit of the nth expert is lowered by `skew * log(n)`.
    """
    router: Any = layer.router
    x = router.weight.new_empty(tokens, router.hidden_size).requires_grad_()
    grads = torch.empty_like(x), torch.ones((), device=x.device)
    counts = _counts(layer, x, skew)
    log = OperationLog(lambda: counts.pop(0))
    layer.zero_grad()
    with log.recording(), LiveBytes() as live:
        torch.autograd.backward([layer(x), aux_loss(layer)], grads)
    return log, live.peak


def _counts(layer: MoE, x: Tensor, skew: float) -> list[Tensor]:
    """Returns, for each exchange of counts, what this rank would send to each rank and what it would receive."""
    layout, router = layer.layout, layer.router
    assert isinstance(router, TopKRouter)
    tokens, hidden = x.shape
    rank, slices = layout.hierarchy.flat.rank, finest_slicing(layout, whole=False)
    kernels = select_kernels("torch", torch.device("cpu"))
    weights = [weight for weight in layer.stacked() if weight is not None]
    size = sum(weight.shape[1:].numel() for weight in weights)
    needs = Needs(tokens=True, gates=True, experts=2 ** len(weights) - 1)
    wire = Wire(x.dtype, hidden, router.top_k, torch.float32)
    info = call_info(Request(wire, needs, expert_parameters=size), tokens, x.device)
    batches = _random_batches(layout, router, tokens, skew)

    def exchanged(layout: Layout, renumbered: list[Tensor], with_loads: bool) -> Tensor:
        id_range, length = batches[0].aminmax(), -(-tokens // max(slices, 1))
        messages = [
            count_message(layout, kernels, info, ids, id_range, length, slices, with_loads) for ids in renumbered
        ]
        by_source = [messages[source % len(messages)] for source in range(layout.ranks)]
        return torch.stack([by_source[rank], torch.stack([message[rank] for message in by_source])])

    first = exchanged(layout, batches, layout.may_lend)
    if not layout.may_lend:
        return [first]
    by_source = [batches[source % len(batches)] for source in range(layout.ranks)]
    loads = np.stack([np.bincount(ids[ids >= 0], minlength=layout.physical_experts) for ids in by_source])
    moves = choose_moves(layout, loads, Compute(size, x.dtype, needs), router.top_k)
    if not moves:
        return [first]
    wide = with_borrowed_slots(layout, router.top_k)
    shares = rows_by_source(loads, moves, layout.hierarchy.node_of_member).T.tolist()
    renumbered = [
        to_slots(wide, kernels, ids, load, moves, of_source)
        for ids, load, of_source in zip(by_source, loads, shares, strict=True)
    ]
    return [first, exchanged(wide, renumbered, False)]


@torch.no_grad()
def _random_batches(layout: Layout, router: TopKRouter, tokens: int, skew: float) -> list[Tensor]:
    """Returns the expert ids of several ranks' batches, as a router like `router` picks them from random logits."""
    experts = router.num_experts
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        stand_in = TopKRouter(experts, experts, router.top_k, groups=router.groups, top_groups=router.top_groups).eval()
        torch.nn.init.eye_(stand_in.weight)
        popularity = -skew * torch.arange(1, experts + 1).log()
        count = min(layout.ranks, _DISTINCT_BATCHES)
        routings = [stand_in(torch.randn(tokens, experts) + popularity) for _ in range(count)]
    return [choose(layout, routing.expert_ids, routing.weights, tokens).ids for routing in routings]
