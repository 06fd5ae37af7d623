"""What one training step of a layer costs a GPU, counted without one.

The layer runs at its real size on meta tensors, as one rank of a job whose other ranks do not exist. The counts
that it reads on the host are true ones, of random routes. The GPU is taken to be an H100.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._compat.process_groups import join_fake_job
from ..._util.validation import require_positive_int
from ...comm.topology import Topology
from ...dispatch.config import DispatchConfig
from ...dispatch.counts import message_form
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
from .fine_tuned import FineTunedExperts, FineTuning
from .host_work import HostWork, host_work
from .measure import LiveBytes
from .operations import OperationLog

_DEEPSEEK_ROUTER = {"score": "sigmoid", "groups": 8, "top_groups": 4, "bias_update_rate": 1e-3, "scale": 2.5}
_DISTINCT_BATCHES = 16  # Further ranks repeat them.
_MOST_RANKS = 4096
_SMALL_SIZE = 16


def dry_run(
    shape: Shape,
    dtype: torch.dtype,
    config: DispatchConfig,
    ranks: int,
    per_node: int = 8,
    data_parallel: str | None = None,
    fine_tuning: FineTuning | None = None,
) -> dict[str, Any]:
    """Returns the figures for one rank, over both passes. `data_parallel="fsdp"` adds FSDP's work for the host."""
    require_positive_int(**shape._asdict(), ranks=ranks, ranks_per_node=per_node)
    if config.kernels not in (None, "triton"):
        raise ValueError(f"a dry run counts Triton's kernels, which GPUs use: leave out kernels={config.kernels!r}")
    if config.max_rows is not None and not config.padded:
        raise ValueError("the rounds of max_rows depend on real routes: leave it out, or make the dry run padded")
    select_kernels("triton", torch.device("meta"))
    with fake_job(ranks, per_node) as topology:
        layer = meta_layer(shape, dtype, config, topology, fine_tuning)
        log, peak = logged_step(layer, shape.tokens)
        host = counted_step(layer, shape.tokens)
        python_calls, host_rounds = host.calls.total(), host.rounds
        if data_parallel == "fsdp":
            plain, sharded = (_small_step(shape, dtype, config, topology, kind, fine_tuning) for kind in (None, "fsdp"))
            python_calls += sharded.calls.total() - plain.calls.total()
            host_rounds += sharded.rounds - plain.rounds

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
        "python_calls": python_calls,
        "host_rounds": host_rounds,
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


def meta_layer(
    shape: Shape, dtype: torch.dtype, config: DispatchConfig, topology: Topology, fine_tuning: FineTuning | None = None
) -> MoE:
    """Builds a layer with a balance loss. At DeepSeek-V3's shape, it has that model's router and shared expert."""
    with torch.device("meta"):
        layer = _layer(shape, config, shape.hidden, shape.ffn, fine_tuning)
    parallelize(layer.to(dtype), topology, data_parallel=None)
    layer.tally.calls = 1  # A first call also measures the router's entropy, which a typical call does not.
    return layer


def _layer(shape: Shape, config: DispatchConfig, hidden: int, ffn: int, fine_tuning: FineTuning | None) -> MoE:
    is_deepseek = shape[1:] == PRESETS["deepseek-v3"][1:]
    settings: Any = _DEEPSEEK_ROUTER if is_deepseek else {}
    frozen = None if fine_tuning is None else FineTunedExperts(hidden, ffn, shape.experts, fine_tuning)
    layer = MoE(
        TopKRouter(hidden, shape.experts, shape.top_k, balance_loss=1e-3, **settings),
        frozen or Experts(hidden, ffn, shape.experts),
        GatedMLP(hidden, ffn) if is_deepseek else None,
        dataclasses.replace(config, kernels="triton"),
    )
    if frozen is not None:
        layer.packings = frozen.packings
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


def counted_step(layer: MoE, tokens: int) -> HostWork:
    """Returns the host's work for both passes, with `zero_grad` and `aux_loss`."""
    router: Any = layer.router
    x = router.weight.new_empty(tokens, router.hidden_size).requires_grad_()
    return host_work(_step(layer, x), itertools.cycle(_counts(layer, x, skew=0)).__next__)


def _step(model: nn.Module, x: Tensor) -> Callable[[], None]:
    grads = torch.empty_like(x), torch.ones((), device=x.device)

    def step() -> None:
        model.zero_grad()
        x.grad = None
        torch.autograd.backward([model(x), aux_loss(model)], grads)

    return step


def _small_step(
    shape: Shape,
    dtype: torch.dtype,
    config: DispatchConfig,
    topology: Topology,
    data_parallel: str | None,
    fine_tuning: FineTuning | None,
) -> HostWork:
    """Counts a small model of one block. FSDP refuses meta tensors, so these are on a CPU and say that they are not."""
    config = DispatchConfig(chunks=1, gemm="fused", rebalance=False, padded=config.padded, max_tokens=config.max_tokens)
    layer = _layer(shape, config, _SMALL_SIZE, _SMALL_SIZE, fine_tuning)
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(_SMALL_SIZE), layer)).to(dtype)
    x = torch.zeros(1, _SMALL_SIZE, dtype=dtype, requires_grad=True)
    with mock.patch("moe_comm.parallel.parallelize.start_audit"):  # The audit would wait for the other ranks.
        parallelize(model, topology, data_parallel=data_parallel)
    (counts,) = _counts(layer, x, skew=0)
    rows = counts.numpy()
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch("moe_comm.kernels.triton_kernels.INTERPRETED", True),
        mock.patch("moe_comm.dispatch.counts._to_host", lambda *_: rows),  # noqa: PT008 (a mock would add calls)
    ):
        return host_work(_step(model, x), lambda: counts)


def _counts(layer: MoE, x: Tensor, skew: float) -> list[Tensor]:
    """Returns the buffer that this rank would read after each exchange of counts."""
    layout, router = layer.layout, layer.router
    assert isinstance(router, TopKRouter)
    tokens, hidden = x.shape
    rank, slices = layout.hierarchy.flat.rank, finest_slicing(layout, whole=False)
    kernels = select_kernels(None, torch.device("cpu"))
    weights = [weight for weight in layer.stacked() if weight is not None]
    size = sum(weight.shape[1:].numel() for weight in weights)
    trains = [weight is not None and weight.requires_grad for weight in layer.stacked()]
    needs = Needs(tokens=True, gates=True, experts=sum(flag << bit for bit, flag in enumerate(trains)))
    wire = Wire(x.dtype, hidden, router.top_k, torch.float32, layout.config.wire_dtype)
    info = call_info(Request(wire, needs, expert_parameters=size), tokens, x.device)
    batches = _random_batches(layout, router, tokens, skew)

    def exchanged(layout: Layout, renumbered: list[Tensor], with_loads: bool) -> Tensor:
        form, length = message_form(layout, slices, with_loads), -(-tokens // max(slices, 1))
        sent, message = torch.empty(2, layout.ranks, form.width, dtype=torch.int32)
        rows = []
        for source, ids in enumerate(renumbered):
            kernels.count_message(info, ids, batches[0], form.to, length, slices, message)
            rows.append(message[rank].clone())
            if source == rank % len(renumbered):
                sent.copy_(message)
        received = torch.stack([rows[source % len(rows)] for source in range(layout.ranks)])
        return torch.cat([sent, received, received.sum(0, keepdim=True, dtype=torch.int32)])

    first = exchanged(layout, batches, layout.may_lend)
    if not layout.may_lend:
        return [first]
    by_source = [batches[source % len(batches)] for source in range(layout.ranks)]
    loads = np.stack([np.bincount(ids[ids >= 0], minlength=layout.physical_experts) for ids in by_source])
    moves = choose_moves(layout, loads, Compute(size, x.dtype, needs), wire)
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
