"""The time of a training step under a layout: its compute, and the traffic that does not hide behind that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...pricing.dispatch import can_hide_exchanges
from ...pricing.experts import ExpertWork
from .routes import Skew
from .stage import Parameters, Stage
from .step_memory import Memory, step_memory
from .step_traffic import Traffic, chunks_of, exchanges_per_layer, step_traffic
from .workload import Job, Strategy

# Clipping reads the gradients twice and writes them. AdamW reads four tensors, and writes three.
_OPTIMIZER_ACCESSES = 10


@dataclass(frozen=True)
class StepPrice:
    """The predicted cost of one step. The fields' names are keys of `layouts` in the commands' JSON.

    Attributes:
        seconds: The time with no overlap.
        seconds_overlapped: The time with the overlap inside a micro-batch, as in a plain loop.
        seconds_interleaved: The time if passes are also paired, by `accumulate_gradients` or DualPipeV.
        compute_seconds: The compute of the forward and backward passes, on the busiest rank of each call.
        waiting_seconds: The traffic that does not hide. With the compute, the bubble and the optimizer, it makes up
            `seconds_interleaved`.
        bubble: The share of the passes' time in which a pipeline stage is idle.
        memory: The peak on a rank, in bytes.
    """

    layout: Strategy
    recompute: str
    skew: Skew | None
    seconds: float
    seconds_overlapped: float
    seconds_interleaved: float
    compute_seconds: float
    waiting_seconds: float
    bubble_seconds: float
    optimizer_seconds: float
    bubble: float
    memory: float
    memory_parts: Memory
    traffic: list[Traffic]

    @property
    def is_placed(self) -> bool:
        return self.skew is not None and self.skew.is_placed

    @property
    def has_redundant_experts(self) -> bool:
        return self.skew is not None and self.skew.redundant_share > 0


class _Work(NamedTuple):
    """The seconds that a part of the model takes in all of a step's passes."""

    forward: float
    recomputed: float
    input_gradients: float
    weight_gradients: float

    @property
    def backward(self) -> float:
        return self.recomputed + self.input_gradients + self.weight_gradients

    @property
    def total(self) -> float:
        return self.forward + self.backward


class _Parts(NamedTuple):
    """The work of the routed experts, of the shared ones, and of everything else."""

    routed: _Work
    shared: _Work
    rest: _Work


def price_step(job: Job, layout: Strategy, skew: Skew | None = None) -> StepPrice:
    if fault := layout.fault(job):
        raise ValueError(f"{layout}: {fault}")
    stage = Stage(job, layout, skew)
    hardware, micro_batches = job.cluster.hardware, stage.micro_batches
    parts = _work(stage)
    compute = sum(work.total for work in parts)
    trained_bytes = job.training.state_bytes * stage.trained_after_sharding
    optimizer = _OPTIMIZER_ACCESSES * trained_bytes / hardware.memory_bandwidth

    traffic = list(step_traffic(stage))
    tensor, pipeline, exchanges, fsdp, gradients = (
        sum(item.seconds for item in traffic if item.kind == kind)
        for kind in ("tensor", "pipeline", "expert", "fsdp", "data")
    )
    can_hide = [item for item in traffic if can_hide_exchanges(hardware, crosses_nodes=item.crosses_nodes)]
    hidden_in_forward = hidden_in_backward = hidden_in_pairs = 0.0
    for item in can_hide:
        if item.kind == "expert":
            hidden_in_forward, hidden_in_backward = _hidden_by_own_layer(stage, item, parts)
            hidden_in_pairs = _hidden_in_pairs(item, parts)
    free_in_last_pass = (sum(work.backward for work in parts) - hidden_in_backward) / micro_batches
    buckets = [item for item in can_hide if item.kind == "data"]
    exposed_gradients = gradients - _hidden_gradients(buckets, free_in_last_pass)

    # In a pipeline, FSDP's traffic comes once in a step, and so is not stretched by the bubble.
    fsdp_once = fsdp if layout.pipeline > 1 else 0.0
    fsdp_in_passes = fsdp - fsdp_once
    in_passes = tensor + pipeline + exchanges + fsdp_in_passes
    stretch = (micro_batches + layout.pipeline - 1) / micro_batches

    # FSDP runs one layer ahead, so all but the first gather and the last reduction hide. A CPU has no streams for it.
    prefetched = 0 if hardware.is_cpu else fsdp_in_passes * (1 - 1 / (stage.layers * micro_batches))

    def exposed_in_passes(hidden_exchanges: float) -> float:
        hidden = min(hidden_exchanges + pipeline + prefetched, compute)  # Tensor traffic is always waited for.
        return max(in_passes - hidden, 0)

    def seconds_with(hidden_exchanges: float) -> float:
        return (compute + exposed_in_passes(hidden_exchanges)) * stretch + fsdp_once + exposed_gradients + optimizer

    hidden_alone = hidden_in_forward + hidden_in_backward
    hidden_when_paired = hidden_alone
    if stage.pairs_passes:
        # The passes that begin and end a step, or fill a pipeline, have no pair.
        paired_share = max(micro_batches - layout.pipeline, 0) / micro_batches
        hidden_when_paired += paired_share * max(hidden_in_pairs - hidden_alone, 0)
    exposed = exposed_in_passes(hidden_when_paired)
    memory = step_memory(stage)
    return StepPrice(
        layout=layout,
        recompute=job.training.recompute,
        skew=skew,
        seconds=(compute + in_passes) * stretch + fsdp_once + gradients + optimizer,
        seconds_overlapped=seconds_with(hidden_alone),
        seconds_interleaved=seconds_with(hidden_when_paired),
        compute_seconds=compute,
        waiting_seconds=exposed + fsdp_once + exposed_gradients,
        bubble_seconds=(compute + exposed) * (stretch - 1),
        optimizer_seconds=optimizer,
        bubble=1 - 1 / stretch,
        memory=memory.peak,
        memory_parts=memory,
        traffic=traffic,
    )


def _work(stage: Stage) -> _Parts:
    job, layout = stage.job, stage.layout
    model, training, length = job.model, job.training, job.batch.length
    # These are the seconds for each parameter in one sweep, which takes two operations for each token.
    per_parameter = 2 * stage.micro_batches * stage.tokens / job.cluster.hardware.flops(training.item_bytes)

    busiest_rows = model.top_k * stage.skew.busiest_rank if stage.skew else stage.expert_rows
    per_expert_parameter = per_parameter * stage.moe_layers * busiest_rows
    stacks = max(per_expert_parameter * model.per_expert, _reading_seconds(stage)) + _decoding_seconds(stage)
    factors = per_expert_parameter * model.expert_adapters(training.experts_lora_rank)
    shared = per_parameter * stage.moe_layers * model.matrices * model.hidden * model.dense_ffn
    matrices = per_parameter * stage.in_layers * layout.tensor - shared
    adapters = per_parameter * stage.dense.trained * layout.tensor if training.lora_rank else 0

    # Attention's two products each count as a matrix with a row for every token that is attended to.
    window = min(model.window, length)
    attended = (1 - model.windowed_share) * length / 2 + model.windowed_share * window * (1 - window / (2 * length))
    attention = per_parameter * stage.layers * 2 * attended * (model.attention_width or model.hidden)
    if model.experts_only:
        attention = 0
    in_layers = stacks + factors + shared + matrices + adapters + attention
    head = _head_seconds(stage, head=per_parameter * model.per_embedding, layer=in_layers / stage.layers)

    def work(part: Parameters, recomputable: float, *, if_frozen: float, never_recomputed: float = 0) -> _Work:
        """`if_frozen` is the share of the weights' gradients that is left if `part` is frozen."""
        sweep = recomputable + never_recomputed
        if not job.trains:
            return _Work(forward=sweep, recomputed=0, input_gradients=0, weight_gradients=0)
        return _Work(
            forward=sweep,
            recomputed=recomputable if training.recomputes else 0,
            input_gradients=sweep,
            weight_gradients=if_frozen if part.is_frozen else sweep,
        )

    return _Parts(
        routed=work(stage.experts, stacks + factors, if_frozen=factors),
        shared=work(stage.dense, shared, if_frozen=0),
        rest=work(stage.dense, matrices + attention + adapters, if_frozen=attention + adapters, never_recomputed=head),
    )


def _head_seconds(stage: Stage, *, head: float, layer: float) -> float:
    """Returns what the output layer adds to the slowest stage, given its seconds and those of a layer.

    The last stage has it whole, and makes room by leaving whole layers to the other stages.
    """
    layers, others = stage.job.model.layers, stage.layout.pipeline - 1
    if not others:
        return head
    slowest = min(
        max(in_last * layer + head, math.ceil((layers - in_last) / others) * layer)
        for in_last in range(layers // stage.layout.pipeline + 1)
    )
    return max(slowest - stage.layers * layer, 0)


def _reading_seconds(stage: Stage) -> float:
    """Returns the time of reading the experts that get any rows in a sweep, which it takes however few those are."""
    model = stage.job.model
    if not stage.moe_layers:
        return 0
    share_in_use = 1 - (1 - model.top_k / model.experts) ** (stage.tokens * stage.layout.expert)
    one = ExpertWork(model.per_expert, stage.job.training.item_bytes).least_seconds(stage.job.cluster.hardware)
    return stage.micro_batches * stage.moe_layers * stage.held_experts * share_in_use * one


def _decoding_seconds(stage: Stage) -> float:
    """Returns the time that decoding adds to a sweep. Each chunk reads the packed experts and writes their values."""
    training = stage.job.training
    if training.expert_format is None or not stage.moe_layers:
        return 0
    moved = stage.experts.nbytes + training.item_bytes * stage.experts.total
    chunks = chunks_of(stage) if stage.layout.expert > 1 else 1
    return stage.micro_batches * chunks * moved / stage.job.cluster.hardware.memory_bandwidth


def _hidden_by_own_layer(stage: Stage, exchanges: Traffic, parts: _Parts) -> tuple[float, float]:
    """Returns the seconds of the exchanges that hide behind their own layer, in forward and in backward passes."""
    routed, shared = parts.routed, parts.shared
    chunks = chunks_of(stage)
    recomputation_sends = stage.job.training.recompute == "full"
    there_and_back = 2 * exchanges.seconds / exchanges_per_layer(stage)

    def hidden(*, before: float, between: float, after: float) -> float:
        """The first chunk's way out and the last one's way back hide only behind work that does not need them."""
        end = there_and_back / 2 / chunks
        work = before + after
        if chunks > 1:
            work += between
        return min(work, there_and_back - 2 * end + min(before, end) + min(after, end))

    forward = hidden(before=shared.forward, between=routed.forward, after=0)
    if not stage.job.trains:
        return forward, 0
    backward = hidden(
        before=shared.input_gradients + shared.weight_gradients,
        between=routed.input_gradients,
        after=routed.weight_gradients,
    )
    if recomputation_sends:
        backward += forward
    return forward, backward


def _hidden_in_pairs(exchanges: Traffic, parts: _Parts) -> float:
    """Returns the seconds of the exchanges that hide if every pass has a pair.

    A pair of passes waits four times in a layer: behind each pass's attention, and twice behind the experts.
    """
    quarter = exchanges.seconds / 4
    behind_attention = min(quarter, parts.rest.forward) + min(quarter, parts.rest.backward)
    return behind_attention + min(2 * quarter, parts.routed.total + parts.shared.total)


def _hidden_gradients(buckets: list[Traffic], free_seconds: float) -> float:
    """Returns the seconds of the gradients' traffic that hide behind the last backward pass.

    In that pass, the links are free of tokens for `free_seconds`. The last bucket is ready too late to hide.
    """
    early = sum(item.seconds * (1 - 1 / item.calls) for item in buckets)
    count = max(sum(item.calls for item in buckets), 1)
    return min(early, free_seconds * (1 - 1 / count))
