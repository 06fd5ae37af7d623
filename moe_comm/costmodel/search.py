"""The layouts that fit a job, in order of speed."""

import dataclasses
import itertools
import math

from ..units import format_size
from .limits import MOST_LAYOUTS, MOST_RANKS
from .stage import Stage
from .step_cost import StepPrice, price_step
from .step_memory import step_memory
from .workload import Job, Strategy

_SAVINGS = {"--recompute full": {"recompute": "full"}, "--optimizer-precision bf16": {"optimizer_precision": "bf16"}}


def rank_layouts(job: Job, **fixed: int) -> list[StepPrice]:
    """The layouts that fit in memory and have the `fixed` fields, fastest first when interleaved.

    Those that moe_comm cannot run are left out, unless there are no others.
    """
    possible = _possible(job, fixed)
    fitting = [layout for layout in possible if _need(job, layout) <= job.cluster.usable_memory]
    if not fitting:
        raise ValueError(_why_none_fits(job, possible))
    fitting = [layout for layout in fitting if not layout.obstacle(job)] or fitting
    if len(fitting) > MOST_LAYOUTS:
        raise ValueError(_too_many())
    prices = [price_step(job, layout) for layout in fitting]
    return sorted(prices, key=lambda found: (round(found.seconds_interleaved, 9), found.seconds))


def _possible(job: Job, fixed: dict[str, int]) -> list[Strategy]:
    ranks, model = job.cluster.ranks, job.model
    divisors = sorted(
        {n for small in range(1, math.isqrt(ranks) + 1) if ranks % small == 0 for n in (small, ranks // small)}
    )

    def choices(name: str, most: int, multiple: int) -> list[int]:
        return [fixed[name]] if name in fixed else [n for n in divisors if n <= most and multiple % n == 0]

    layouts = (
        Strategy(fixed.get("data", max(ranks // (tensor * pipeline), 1)), tensor, pipeline, expert, fsdp)
        for tensor in choices("tensor", ranks, model.heads)
        for pipeline in choices("pipeline", model.layers, max(ranks // tensor, 1))
        if "data" not in fixed
        or tensor == pipeline == 1
        or fixed.keys() >= {"tensor", "pipeline"}
        or fixed["data"] * tensor * pipeline == ranks
        for expert in choices("expert", max(model.experts, 1), max(ranks // pipeline, 1))
        for fsdp in ([bool(fixed["fsdp"])] if "fsdp" in fixed else [False, True][: 1 + (pipeline < ranks)])
    )
    faults = {layout: _fault(job, layout) for layout in itertools.islice(layouts, 10 * MOST_LAYOUTS + 1)}
    if len(faults) > 10 * MOST_LAYOUTS:
        raise ValueError(_too_many())
    if all(faults.values()):
        # The nearest miss is one that at least uses all ranks.
        nearest = min(faults, key=lambda layout: layout.data * layout.tensor * layout.pipeline != ranks)
        raise ValueError(f"no layout is possible. For {nearest}: {faults[nearest]}")
    return [layout for layout, fault in faults.items() if not fault]


def _fault(job: Job, layout: Strategy) -> str | None:
    widest = max(layout.data, layout.tensor, layout.expert, layout.replicas if job.model.experts else 1)
    return layout.fault(job) or (
        f"the cost model takes groups of up to {MOST_RANKS} ranks" if widest > MOST_RANKS else None
    )


def _too_many() -> str:
    return f"this cluster has more than {MOST_LAYOUTS:,} layouts to compare: set --tp, --pp or --ep"


def _need(job: Job, layout: Strategy) -> float:
    return step_memory(Stage(job, layout)).peak


def _why_none_fits(job: Job, possible: list[Strategy]) -> str:
    cluster, leanest = job.cluster, min(possible, key=lambda layout: _need(job, layout))
    remedy = "Use more ranks, a shorter sequence, a smaller micro-batch" + (
        "" if job.training.lora_rank else ", or LoRA"
    )
    for flags in (*([flag] for flag in _SAVINGS), list(_SAVINGS)):
        changes: dict = {name: value for flag in flags for name, value in _SAVINGS[flag].items()}
        if job.training.dtype == "bf16" or "optimizer_precision" not in changes:
            leaner = dataclasses.replace(job, training=dataclasses.replace(job.training, **changes))
            if any(_need(leaner, layout) <= cluster.usable_memory for layout in possible[:MOST_LAYOUTS]):
                remedy = f"One fits with {' '.join(flags)}"
                break
    room = f"{format_size(cluster.memory)} with {100 * cluster.headroom:g}% headroom"
    return f"no layout fits in {room}: the leanest, {leanest}, needs {format_size(_need(job, leanest))}. {remedy}"
