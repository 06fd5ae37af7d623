"""The time of a training step under a layout: its compute, and the traffic that does not hide behind that."""

from dataclasses import dataclass
from typing import NamedTuple

from .stage import Stage
from .step_memory import Memory, step_memory
from .step_traffic import Traffic, step_traffic
from .workload import Job, Strategy


@dataclass(frozen=True)
class StepPrice:
    layout: Strategy
    seconds: float  # with no overlap
    seconds_overlapped: float  # with the overlap inside a micro-batch, as in a plain loop
    seconds_interleaved: float  # and between them, by `accumulate_gradients` or DualPipeV
    compute_seconds: float  # of the forward and backward passes
    optimizer_seconds: float
    bubble: float  # the share of the passes' time in which a pipeline stage is idle
    memory: float  # bytes on a rank
    memory_parts: Memory
    traffic: list[Traffic]


class _Work(NamedTuple):
    """The seconds that a part of the model takes in all of a step's passes."""

    forward: float
    recomputed: float
    input_gradients: float
    weight_gradients: float

    @property
    def backward(self) -> float:
        return sum(self[1:])


def price_step(job: Job, layout: Strategy) -> StepPrice:
    if fault := layout.fault(job):
        raise ValueError(f"{layout}: {fault}")
    stage, is_cpu = Stage(job, layout), job.cluster.is_cpu
    experts, shared, rest = _work(stage)
    compute, backward = sum((*experts, *shared, *rest)), experts.backward + shared.backward + rest.backward
    # Clipping reads the gradients twice and writes them. Adam reads four tensors, and writes three.
    optimizer = 10 * job.training.state_bytes * stage.trained_after_sharding / job.cluster.memory_bandwidth

    traffic = list(step_traffic(stage))
    tensor, pipeline, exchanges, fsdp, data = (
        sum(item.seconds for item in traffic if item.parallelism.startswith(kind))
        for kind in ("tensor", "pipeline", "expert", "fsdp", "data")
    )
    # Between the ranks of one node, a CPU moves data with the cores that would compute, so nothing hides.
    can_hide = [item for item in traffic if item.crosses_nodes or not is_cpu]
    chunked = paired = in_last_pass = 0.0
    for item in can_hide:
        if item.parallelism == "expert":
            chunked, in_backward = _hidden_in_a_micro_batch(stage, item, experts, shared)
            paired, in_last_pass = _hidden_in_pairs(stage, item, experts, shared, rest), in_backward / stage.passes

    # Buckets of gradients travel during the last backward pass, while tokens do not. The last bucket is too late.
    buckets = [item for item in can_hide if item.parallelism.startswith("data")]
    idle, count = backward / stage.passes - in_last_pass, sum(item.calls for item in buckets)
    early = sum(item.seconds * (1 - 1 / item.calls) for item in buckets)
    exposed = data - min(early, idle * (1 - 1 / max(count, 1)))

    # In a pipeline, FSDP's traffic comes once in a step, and so is not stretched by the bubble.
    once, each_pass = (fsdp, 0.0) if layout.pipeline > 1 else (0.0, fsdp)
    busy, stretch = (
        compute + tensor + pipeline + exchanges + each_pass,
        (stage.passes + layout.pipeline - 1) / stage.passes,
    )

    # FSDP runs one layer ahead, so all but the first gather and the last reduction hide. A CPU has no streams for it.
    prefetched = 0 if is_cpu else each_pass * (1 - 1 / (stage.layers * stage.passes))

    def seconds(hidden_exchanges: float) -> float:
        hidden = min(hidden_exchanges + pipeline + prefetched, compute)  # Tensor traffic is always waited for.
        return (busy - hidden) * stretch + once + exposed + optimizer

    # The passes that begin and end a step, or fill a pipeline, have no pair.
    pairs = (layout.pipeline == 1 and not stage.runs_passes_in_turn) or stage.is_dual_pipe
    share = pairs * max(stage.passes - layout.pipeline, 0) / stage.passes
    unhidden, memory = busy * stretch + once + data + optimizer, step_memory(stage)
    times = unhidden, seconds(chunked), seconds(chunked + share * max(paired - chunked, 0))
    return StepPrice(layout, *times, compute, optimizer, 1 - 1 / stretch, memory.peak, memory, traffic)


def _work(stage: Stage) -> tuple[_Work, _Work, _Work]:
    """That of the routed experts, of the shared ones, and of everything else."""
    model, training, length = stage.job.model, stage.job.training, stage.job.batch.length
    # A sweep takes two operations for each token and parameter.
    each = 2 * stage.passes * stage.tokens / stage.job.cluster.flops
    again, trains = training.recomputes, not training.lora_rank

    # PEFT trains the experts' adapters through the gradient of the whole stack, so LoRA saves no work there. It
    # adds that of forming the adapters' product in each pass.
    merging = (training.lora_rank or 0) * stage.experts.total / stage.tokens
    routed = each * (stage.moe_layers * stage.expert_rows * model.per_expert + merging)
    shared = each * stage.moe_layers * 3 * model.hidden * model.dense_ffn
    frozen = each * stage.in_layers * stage.layout.tensor - shared
    adapters = 0 if trains else each * stage.dense.trained * stage.layout.tensor
    head = each * model.per_embedding / stage.layout.pipeline

    # Attention's two products each count as a matrix with a row for every token that is attended to.
    window = min(model.window, length)
    attended = (1 - model.windowed_share) * length / 2 + model.windowed_share * window * (1 - window / (2 * length))
    always = each * stage.layers * 2 * attended * (model.attention_width or model.hidden) + adapters
    rest = frozen + always + head
    return (
        _Work(routed, again * routed, routed, routed),
        _Work(shared, again * shared, shared, trains * shared),
        _Work(rest, again * (frozen + always), rest, rest if trains else always),
    )


def _hidden_in_a_micro_batch(stage: Stage, exchanges: Traffic, experts: _Work, shared: _Work) -> tuple[float, float]:
    """The seconds of the exchanges that hide behind their own layer: in both passes, and in backward alone."""
    sweeps, chunks = exchanges.calls / (2 * stage.moe_layers * stage.passes), _chunks(stage, exchanges)
    both = exchanges.seconds / sweeps

    def hidden(before: float, between: float, after: float) -> float:
        """The first chunk's way out and the last one's way back hide only behind work that does not need them."""
        end = both / 2 / chunks
        return min(before + (chunks > 1) * between + after, both - 2 * end + min(before, end) + min(after, end))

    forward = hidden(shared.forward, experts.forward, 0)
    backward = hidden(sum(shared[2:]), experts.input_gradients, experts.weight_gradients) + (sweeps - 2) * forward
    return forward + backward, backward


def _hidden_in_pairs(stage: Stage, exchanges: Traffic, experts: _Work, shared: _Work, rest: _Work) -> float:
    """A pair of passes waits four times in a layer: behind each pass's attention, and twice behind the experts."""
    quarter = exchanges.seconds / 4
    return min(quarter, rest.forward) + min(quarter, rest.backward) + min(2 * quarter, sum((*experts, *shared)))


def _chunks(stage: Stage, exchanges: Traffic) -> int:
    """As `dispatch/defaults.py` chooses them, which cannot be imported without torch."""
    job, seconds = stage.job, exchanges.seconds / exchanges.calls
    least_rows, least_bytes, overhead = (64, 512 << 10, 3e-3) if job.cluster.is_cpu else (512, 4 << 20, 3e-4)
    rows = stage.tokens * job.model.top_k / stage.held_experts
    size = stage.tokens * job.model.hidden * job.training.item_bytes
    limit = min(rows / least_rows, size / least_bytes, (2 * seconds / overhead) ** 0.5)
    return max(chunks for chunks in (1, 2, 4, 8) if chunks <= max(limit, 1))
