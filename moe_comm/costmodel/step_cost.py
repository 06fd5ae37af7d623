"""The time and memory of a training step under a layout, and the layouts in order of speed."""

import itertools
import math
from dataclasses import dataclass

from ..units import format_size
from ..validation import require_positive_int
from .alpha_beta import MOST_RANKS
from .step_traffic import ITEM_BYTES, Traffic, stage_parameters, step_traffic
from .workload import Batch, Cluster, Model, Strategy

_STATE_BYTES = 16  # for a parameter: itself and its gradient in bf16, and a master copy and two moments in fp32


@dataclass(frozen=True)
class StepPrice:
    layout: Strategy
    seconds: float  # with no overlap
    seconds_overlapped: float  # with all the overlap that is possible inside a micro-batch
    seconds_interleaved: float  # and between them, by `accumulate_gradients` or DualPipeV
    compute_seconds: float
    bubble: float  # the share of the passes' time in which a pipeline stage is idle
    memory: float  # bytes on a rank
    traffic: list[Traffic]


def price_step(model: Model, batch: Batch, cluster: Cluster, layout: Strategy) -> StepPrice:
    if fault := layout.fault(model, batch, cluster):
        raise ValueError(f"{layout}: {fault}")
    layers, passes = math.ceil(model.layers / layout.pipeline), batch.sequences // (layout.data * batch.micro)
    # Six operations for each token and parameter, and as many for each earlier token in causal attention.
    per_parameter = 6 * passes * batch.micro * batch.length / layout.tensor / cluster.flops
    in_experts = per_parameter * layers * model.top_k * model.per_expert
    dense = layers * (model.dense_per_layer + batch.length * model.hidden) + model.per_embedding / layout.pipeline
    compute = in_experts + per_parameter * dense

    traffic = list(step_traffic(model, batch, cluster, layout))
    tensor, pipeline, expert, fsdp, data = (
        sum(item.seconds for item in traffic if item.parallelism.startswith(kind))
        for kind in ("tensor", "pipeline", "expert", "fsdp", "data")
    )
    # Tensor traffic is always waited for. Dispatch can hide behind the experts, and the rest behind any compute,
    # except that gradients are only averaged during the last backward pass.
    busy, stretch = compute + tensor + pipeline + expert + fsdp, (passes + layout.pipeline - 1) / passes

    def seconds(hidden_dispatch: float) -> float:
        hidden = min(hidden_dispatch + pipeline + fsdp, compute)
        return (busy - hidden) * stretch + data - min(data, 2 / 3 * compute / passes, compute - hidden)

    # A pair of passes waits four times in a layer. Two exchanges hide behind the dense part's forward and backward
    # passes, and two behind the experts. Only the passes that begin and end a step, or fill a pipeline, have no pair.
    in_dense, share = compute - in_experts, max(passes - layout.pipeline, 0) / passes
    paired = min(expert / 4, in_dense / 3) + min(expert / 4, 2 * in_dense / 3) + min(expert / 2, in_experts)
    chunked = min(expert, in_experts)
    times = busy * stretch + data, seconds(chunked), seconds(chunked + share * max(paired - chunked, 0))
    return StepPrice(layout, *times, compute, 1 - 1 / stretch, memory(model, batch, layout), traffic)


def memory(model: Model, batch: Batch, layout: Strategy) -> float:
    """A rough figure for the first pipeline stage, with Adam and no recomputation."""
    layers, passes = math.ceil(model.layers / layout.pipeline), batch.sequences // (layout.data * batch.micro)
    dense, experts = stage_parameters(model, layout)
    state = (dense + experts) * _STATE_BYTES
    if layout.fsdp:  # Two layers are whole at a time, with their gradients.
        state = (dense / layout.data + experts / layout.replicas) * _STATE_BYTES
        state += 4 * (dense + experts) / layers * ITEM_BYTES
    kept = (8 + model.top_k) * model.hidden + 2 * (model.dense_ffn + model.top_k * model.expert_ffn)  # by a token
    tokens = min(passes, layout.pipeline) * batch.micro * batch.length / layout.tensor
    return state + layers * tokens * kept * ITEM_BYTES


def rank_layouts(model: Model, batch: Batch, cluster: Cluster, **fixed: int) -> list[StepPrice]:
    """The layouts that fit in memory and have the `fixed` fields, fastest first when interleaved."""
    require_positive_int(**{name: value for name, value in fixed.items() if name != "fsdp"})
    divisors = [n for n in range(1, cluster.ranks + 1) if cluster.ranks % n == 0]
    choices = [[fixed[name]] if name in fixed else divisors for name in ("tensor", "pipeline", "expert")]
    layouts = [
        Strategy(fixed.get("data", max(cluster.ranks // (tensor * pipeline), 1)), tensor, pipeline, expert, fsdp)
        for tensor, pipeline, expert in itertools.product(*choices)
        for fsdp in ([bool(fixed["fsdp"])] if "fsdp" in fixed else [False, True])
    ]
    faults = {
        layout: layout.fault(model, batch, cluster)
        or (_widest(model, layout) > MOST_RANKS and f"the cost model takes groups of up to {MOST_RANKS} ranks")
        for layout in layouts
        if "fsdp" in fixed or not layout.fsdp or _widest(model, layout) > 1
    }
    needs = {layout: memory(model, batch, layout) for layout, fault in faults.items() if not fault}
    if not needs:
        # The nearest miss is one that at least uses all ranks.
        nearest = min(faults, key=lambda layout: layout.data * layout.tensor * layout.pipeline != cluster.ranks)
        raise ValueError(f"no layout is possible. For {nearest}: {faults[nearest]}")
    if min(needs.values()) > cluster.memory:
        leanest = min(needs, key=needs.__getitem__)
        room, need = format_size(cluster.memory), format_size(needs[leanest])
        raise ValueError(f"no layout fits in {room}: the leanest, {leanest}, needs {need}")
    prices = [price_step(model, batch, cluster, layout) for layout, need in needs.items() if need <= cluster.memory]
    return sorted(prices, key=lambda found: (round(found.seconds_interleaved, 9), found.seconds))


def _widest(model: Model, layout: Strategy) -> int:
    """The most ranks that hold the same parameters."""
    return max(layout.data, layout.replicas if model.experts else 1)
