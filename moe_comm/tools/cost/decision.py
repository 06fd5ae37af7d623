"""The one layout that the commands name for a job. `plan`, `place` and `cost step` all ask `decide`."""

from collections.abc import Iterable
from typing import NamedTuple

from .routes import Routes, skew_in
from .search import Candidate, Choices, NoLayout, fitting_layouts
from .step_cost import StepPrice, price_step
from .workload import Job, Strategy

#: Predicted times have been off by this share. A model must be cut by hand for a tensor or a pipeline degree, so each
#: of those has to save more.
PREDICTION_ERROR = 0.2
#: FSDP, a placement, redundant experts under FSDP, and padding each have to save this share of a step.
NEAR_TIE = 0.02
# A placement is searched for only where it could change the answer, because the search takes long.
_LEAST_SEARCHES, _MOST_SEARCHES = 2, 6
_MOST_SEARCHED_EXPERTS = 512  # This bounds the searches times a layer's experts.
_LEAST_PLACED_TIME = 0.85  # This is a share of a step's time under even routing, which a placement can beat a little.


class Decision(NamedTuple):
    """The layouts that fit a job, and the one to use.

    Attributes:
        job: The job, with the recomputation that `best` needs.
        others: The other layouts, fastest first.
        passed_over: The fastest of those, if it is faster than `best`.
        uncut: If the user must cut the model for `best`, the layout to use without that, if there is one.
        placement_saves: The share of a step's time that a placement saves in the best layout, whether or not `best`
            has one. It is None if none was searched for.
        too_large: The best layout with redundant experts, if they would make it faster but do not fit in memory.
    """

    job: Job
    best: StepPrice
    others: list[StepPrice]
    passed_over: StepPrice | None
    uncut: StepPrice | None
    placement_saves: float | None
    too_large: StepPrice | None


def decide(job: Job, choices: Choices, routes: Routes | None = None) -> Decision:
    """Prices a whole step in each layout that fits, and names one. Raises `NoLayout` if there is none."""
    candidates = fitting_layouts(job, choices, routes)
    prices = {candidate: price_step(*candidate, skew_in(candidate.layout, routes)) for candidate in candidates}
    prices = {candidate: price for candidate, price in prices.items() if _takes_placement(candidate, price)}
    if not prices:
        raise NoLayout(
            "FSDP cannot take this placement's redundant experts in any layout that fits: make the placement with "
            "--spare-slots 0"
        )
    savings, too_large = {}, {}
    if routes is not None:
        for candidate in _contenders(prices)[: _searches(job)]:
            contiguous = prices[candidate]
            placed, too_large[candidate] = _with_placement(candidate, routes)
            savings[candidate] = 1 - _time(placed or contiguous) / _time(contiguous)
            if placed is not None and savings[candidate] > NEAR_TIE:
                prices[candidate] = placed
    best = _choose(prices.values())
    chosen = next(candidate for candidate, price in prices.items() if price is best)
    others = sorted((price for price in prices.values() if price is not best), key=_rank)
    whole = [price for price in others if not price.layout.cuts]
    is_passed_over = bool(others) and _rank(others[0])[0] < _rank(best)[0]
    missed = too_large.get(chosen)
    return Decision(
        job=chosen.job,
        best=best,
        others=others,
        passed_over=others[0] if is_passed_over else None,
        uncut=_choose(whole) if best.layout.cuts and whole else None,
        placement_saves=savings.get(chosen),
        too_large=missed if missed is not None and _time(missed) < (1 - NEAR_TIE) * _time(best) else None,
    )


def takes_redundant_experts(job: Job, layout: Strategy) -> bool:
    """Returns whether experts can be redundant. FSDP then cuts each of an expert's tensors among the replicas."""
    if not layout.fsdp or layout.replicas == 1:
        return True
    widths = job.model.expert_hidden, job.model.expert_ffn
    return job.training.expert_format is None and all(width % layout.replicas == 0 for width in widths)


def _takes_placement(candidate: Candidate, price: StepPrice) -> bool:
    return not price.has_redundant_experts or takes_redundant_experts(*candidate)


def _time(price: StepPrice) -> float:
    return price.seconds_interleaved


def _rank(price: StepPrice) -> tuple[float, float]:
    """Where all traffic hides, times are equal but for rounding, and the layout with less traffic comes first."""
    return float(f"{_time(price):.9g}"), price.seconds


def _contenders(prices: dict[Candidate, StepPrice]) -> list[Candidate]:
    """Returns the layouts that a placement could make the best, or keep the best, from the likeliest on."""
    whole = {candidate: price for candidate, price in prices.items() if not price.layout.cuts}
    if not whole:
        return []
    best = _choose(whole.values())
    hopes = {
        candidate: _LEAST_PLACED_TIME * min(_time(price), _time(price_step(*candidate)))
        for candidate, price in whole.items()
        if price.skew is not None and not price.is_placed
    }
    hopeful = [candidate for candidate, hope in hopes.items() if hope < _time(best)]
    return sorted(hopeful, key=lambda one: (whole[one] is not best, hopes[one] + _time(whole[one])))


def _searches(job: Job) -> int:
    return min(max(_MOST_SEARCHED_EXPERTS // job.model.experts, _LEAST_SEARCHES), _MOST_SEARCHES)


def _with_placement(candidate: Candidate, routes: Routes) -> tuple[StepPrice | None, StepPrice | None]:
    """Returns the price under a placement, and that with redundant experts if they do not fit in memory.

    The first has redundant experts only if they fit, and pay.
    """
    job, layout = candidate

    def placed(*, redundant: bool) -> StepPrice | None:
        skew = routes.placed(layout.expert, redundant=redundant)
        return None if skew is None else price_step(job, layout, skew)

    price = placed(redundant=takes_redundant_experts(job, layout))
    if price is None or not price.has_redundant_experts:
        return price, None
    if price.memory > job.cluster.usable_memory:
        return placed(redundant=False), price
    if not layout.fsdp:
        return price, None
    # FSDP gathers and reduces each redundant expert in each pass, which the search for a placement does not count.
    without = placed(redundant=False)
    pays = without is None or _time(price) < (1 - NEAR_TIE) * _time(without)
    return (price if pays else without), None


def _choose(prices: Iterable[StepPrice]) -> StepPrice:
    """Returns the simplest of the layouts that are about as fast as the fastest."""
    by_cuts: dict[int, list[StepPrice]] = {}
    for price in sorted(prices, key=lambda price: price.layout.cuts):
        by_cuts.setdefault(price.layout.cuts, []).append(price)
    pool, *with_more_cuts = by_cuts.values()
    for rivals in with_more_cuts:
        if min(map(_time, rivals)) < (1 - PREDICTION_ERROR) * min(map(_time, pool)):
            pool = rivals
    fastest = min(map(_time, pool))
    tied = [price for price in pool if (1 - NEAR_TIE) * _time(price) <= fastest]
    return min(tied, key=lambda price: (price.layout.fsdp, price.is_placed, _rank(price)))
