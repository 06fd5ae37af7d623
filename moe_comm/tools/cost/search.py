"""The layouts that fit a job, in order of speed."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from ..._util.units import format_size
from ...pricing.limits import MOST_GROUP_RANKS, MOST_LAYOUTS
from .stage import Stage
from .step_cost import StepPrice, price_step
from .step_memory import step_memory
from .workload import RECOMPUTATIONS, Job, Strategy

_MOST_TRIED = 10 * MOST_LAYOUTS  # Most candidates are quickly found impossible, or too large for the memory.


def rank_layouts(job: Job, **fixed: int) -> list[StepPrice]:
    """Returns the layouts that fit in memory and have the `fixed` fields, fastest first when interleaved.

    Those that moe_comm cannot run are left out, unless there are no others.
    """
    possible = _possible(job, fixed)
    fitting = [layout for layout in possible if _fits(job, layout)]
    if not fitting:
        raise ValueError(_why_none_fits(job, possible))
    runnable = [layout for layout in fitting if not layout.obstacle(job)]
    if runnable:
        fitting = runnable
    if len(fitting) > MOST_LAYOUTS:
        raise ValueError(_too_many())
    prices = [price_step(job, layout) for layout in fitting]
    return sorted(prices, key=lambda found: (round(found.seconds_interleaved, 9), found.seconds))


def with_least_recomputation(job: Job, **fixed: int) -> Job:
    """Returns the job with the cheapest kind of recomputation under which a layout fits, or else with the leanest."""
    possible = _possible(job, fixed)
    for recompute in RECOMPUTATIONS:
        job = dataclasses.replace(job, training=dataclasses.replace(job.training, recompute=recompute))
        if any(_fits(job, layout) for layout in possible):
            break
    return job


def any_fits(job: Job, **fixed: int) -> bool:
    return any(_fits(job, layout) for layout in _possible(job, fixed))


def _possible(job: Job, fixed: dict[str, int]) -> list[Strategy]:
    ranks = job.cluster.ranks
    faults = {layout: _fault(job, layout) for layout in itertools.islice(_candidates(job, fixed), _MOST_TRIED + 1)}
    if len(faults) > _MOST_TRIED:
        raise ValueError(_too_many())
    if all(faults.values()):
        # The nearest miss is one that at least uses all ranks.
        nearest = min(faults, key=lambda layout: layout.data * layout.tensor * layout.pipeline != ranks)
        raise ValueError(f"no layout is possible. For {nearest}: {faults[nearest]}")
    return [layout for layout, fault in faults.items() if not fault]


def _candidates(job: Job, fixed: dict[str, int]) -> Iterator[Strategy]:
    """Yields the layouts that use all ranks. The first comes even if it does not, so that an error can name it."""
    ranks, model = job.cluster.ranks, job.model
    small = [n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0]
    divisors = sorted({*small, *(ranks // n for n in small)})

    def degrees(name: str, *, most: int, dividing: int) -> list[int]:
        if name in fixed:
            return [fixed[name]]
        return [n for n in divisors if n <= max(most, 1) and dividing % n == 0]

    tensor_degrees = degrees("tensor", most=ranks, dividing=model.heads)
    pipeline_degrees = degrees("pipeline", most=model.layers, dividing=ranks)
    for number, (tensor, pipeline) in enumerate(itertools.product(tensor_degrees, pipeline_degrees)):
        data = fixed.get("data", max(ranks // (tensor * pipeline), 1))
        if data * tensor * pipeline != ranks and number > 0:
            continue
        if "fsdp" in fixed:
            shardings = [bool(fixed["fsdp"])]
        else:
            shardings = [False, True] if data * tensor > 1 else [False]
        for expert in degrees("expert", most=model.experts, dividing=data * tensor):
            for fsdp in shardings:
                yield Strategy(data=data, tensor=tensor, pipeline=pipeline, expert=expert, fsdp=fsdp)


def _fault(job: Job, layout: Strategy) -> str | None:
    if fault := layout.fault(job):
        return fault
    widest = max(layout.data, layout.tensor, layout.expert, layout.replicas if job.model.experts else 1)
    return f"the cost model takes groups of up to {MOST_GROUP_RANKS} ranks" if widest > MOST_GROUP_RANKS else None


def _too_many() -> str:
    return f"this cluster has more than {MOST_LAYOUTS:,} layouts to compare: set --tp, --pp or --ep"


def _need(job: Job, layout: Strategy) -> float:
    return step_memory(Stage(job, layout)).peak


def _fits(job: Job, layout: Strategy) -> bool:
    return _need(job, layout) <= job.cluster.usable_memory


def _why_none_fits(job: Job, possible: list[Strategy]) -> str:
    leanest = min(possible, key=lambda layout: _need(job, layout))
    need = format_size(_need(job, leanest))
    return f"no layout fits in {job.cluster.room}: the leanest, {leanest}, needs {need}. {_remedy(job, possible)}"


def _remedy(job: Job, possible: list[Strategy]) -> str:
    recomputing = dataclasses.replace(job.training, recompute="full")
    savings = {"--recompute full": recomputing}
    if job.training.dtype == "bf16":
        narrow = "--optimizer-precision bf16"
        savings[narrow] = dataclasses.replace(job.training, optimizer_precision="bf16")
        savings[f"--recompute full {narrow}"] = dataclasses.replace(recomputing, optimizer_precision="bf16")
    if job.training.lora_rank and job.model.moe_layers and job.training.expert_format in (None, "fp8"):
        savings["--recompute full --expert-format nvfp4"] = dataclasses.replace(recomputing, expert_format="nvfp4")
    for flags, training in savings.items():
        leaner = dataclasses.replace(job, training=training)
        if any(_fits(leaner, layout) and not layout.obstacle(leaner) for layout in possible[:MOST_LAYOUTS]):
            return f"One fits with {flags}"
    return "Use more ranks, shorter sequences or a smaller micro-batch, or train fewer parameters with LoRA"
