"""The layouts that fit a job, each with the least recomputation that it needs."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..._util.units import format_size
from ...pricing.limits import MOST_GROUP_RANKS, MOST_LAYOUTS
from .routes import Routes, skew_in
from .stage import Stage
from .step_memory import step_memory
from .workload import RECOMPUTATIONS, Job, Strategy

_MOST_TRIED = 10 * MOST_LAYOUTS  # Most candidates are quickly found impossible, or too large for the memory.


class NoLayout(ValueError):
    """No layout can be named for a job. The prices of its dispatch settings need none, and can still be shown."""


class Choices(NamedTuple):
    """What the user has left to the search.

    Attributes:
        fixed: The fields of `Strategy` that are not searched.
        picks_recomputation: Whether a layout gets the least recomputation that fits, in place of the job's.
        may_drop_headroom: Whether layouts without headroom will do if there are no others.
    """

    fixed: Mapping[str, int] = {}
    picks_recomputation: bool = False
    may_drop_headroom: bool = False


class Candidate(NamedTuple):
    """A layout, and the job as it fits in that layout."""

    job: Job
    layout: Strategy


def fitting_layouts(job: Job, choices: Choices, routes: Routes | None = None) -> list[Candidate]:
    """Returns the layouts that fit in memory. Those that moe_comm cannot run are left out, unless there are no others.

    With `routes`, a layout has a size that they cover, and must hold the redundant experts of a given placement too.
    """
    possible = _possible(job, choices.fixed, None if routes is None else routes.expert_sizes)
    jobs = [job]
    if choices.picks_recomputation and job.trains:
        jobs = [_recomputing(job, recompute) for recompute in RECOMPUTATIONS]
    runnable = [layout for layout in possible if not layout.obstacle(job)]
    attempts = [jobs]
    if choices.may_drop_headroom:
        attempts.append([dataclasses.replace(jobs[-1], cluster=dataclasses.replace(job.cluster, headroom=0))])
    others = [layout for layout in possible if layout.obstacle(job)]
    for layouts, variants in itertools.product([runnable, others], attempts):
        fitting = list(_fitting(layouts, variants, routes))
        if len(fitting) > MOST_LAYOUTS:
            raise NoLayout(_too_many())
        if fitting:
            return fitting
    raise NoLayout(_why_none_fits(jobs[-1], possible, routes))


def _recomputing(job: Job, recompute: str) -> Job:
    return dataclasses.replace(job, training=dataclasses.replace(job.training, recompute=recompute))


def _fitting(layouts: list[Strategy], jobs: list[Job], routes: Routes | None) -> Iterator[Candidate]:
    """Yields each layout with the first of `jobs` that fits in it."""
    for layout in layouts:
        job = next((job for job in jobs if _fits(job, layout, routes)), None)
        if job is not None:
            yield Candidate(job, layout)


def _possible(job: Job, fixed: Mapping[str, int], expert_sizes: Collection[int] | None) -> list[Strategy]:
    ranks = job.cluster.ranks
    candidates = itertools.islice(_candidates(job, fixed), _MOST_TRIED + 1)
    faults = {layout: _fault(job, layout, expert_sizes) for layout in candidates}
    if len(faults) > _MOST_TRIED:
        raise NoLayout(_too_many())
    if all(faults.values()):
        # The nearest miss is one that at least uses all ranks.
        nearest = min(faults, key=lambda layout: layout.data * layout.tensor * layout.pipeline != ranks)
        raise NoLayout(f"no layout is possible. For {nearest}: {faults[nearest]}")
    return [layout for layout, fault in faults.items() if not fault]


def _candidates(job: Job, fixed: Mapping[str, int]) -> Iterator[Strategy]:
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


def _fault(job: Job, layout: Strategy, expert_sizes: Collection[int] | None) -> str | None:
    if fault := layout.fault(job):
        return fault
    if expert_sizes is not None and layout.expert not in expert_sizes:
        return "with a trace, an expert-parallel group must divide a node or fill whole nodes"
    widest = max(layout.data, layout.tensor, layout.expert, layout.replicas if job.model.experts else 1)
    return f"the cost model takes groups of up to {MOST_GROUP_RANKS} ranks" if widest > MOST_GROUP_RANKS else None


def _too_many() -> str:
    return f"this cluster has more than {MOST_LAYOUTS:,} layouts to compare: set --tp, --pp or --ep"


def _need(job: Job, layout: Strategy, routes: Routes | None) -> float:
    return step_memory(Stage(job, layout, skew_in(layout, routes))).peak


def _fits(job: Job, layout: Strategy, routes: Routes | None) -> bool:
    return _need(job, layout, routes) <= job.cluster.usable_memory


def _why_none_fits(job: Job, possible: list[Strategy], routes: Routes | None) -> str:
    leanest = min(possible, key=lambda layout: _need(job, layout, routes))
    need = format_size(_need(job, leanest, routes))
    remedy = _remedy(job, possible, routes)
    return f"no layout fits in {job.cluster.room}: the leanest, {leanest}, needs {need}. {remedy}"


def _remedy(job: Job, possible: list[Strategy], routes: Routes | None) -> str:
    if routes is not None and any(_fits(job, layout, None) for layout in possible[:MOST_LAYOUTS]):
        return "One fits without the placement's redundant experts: make it with --spare-slots 0"
    if not job.trains:
        return "Use more ranks or fewer tokens, or pack the experts with --expert-format"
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
        if any(_fits(leaner, layout, routes) and not layout.obstacle(leaner) for layout in possible[:MOST_LAYOUTS]):
            return f"One fits with {flags}"
    return "Use more ranks, shorter sequences or a smaller micro-batch, or train fewer parameters with LoRA"
