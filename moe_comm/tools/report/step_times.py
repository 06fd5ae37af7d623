"""Which steps are typical, and where each rank's time went in some of them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..traces.figures import ratio
from ..traces.records import Header, Phase
from ..traces.trace import Trace

#: The parts of a step. They add up to it.
PARTS = ("experts", "other", "transfer", "waiting", "before", "between", "after")
OUTSIDE = PARTS[4:]
_WARM_UP, _OUTLIER = 1.25, 1.5  # Both are multiples of the typical step.
_USUAL_DEVIATIONS = 6  # Six median absolute deviations are about four standard ones.
_FEWEST_SAMPLED, _MOST_SAMPLED = 7, 100
_SAMPLED_BYTES = 2**28


def work_parts(routes_only: bool) -> tuple[str, ...]:
    """Returns the parts in which a rank works. Under another library, all but a step's start may hide waiting."""
    return ("before",) if routes_only else ("experts", "other", *OUTSIDE)


class StepKinds(NamedTuple):
    """The steps of each kind, as places in `trace.records`."""

    typical: np.ndarray
    warm_up: np.ndarray
    outliers: np.ndarray
    evaluation: np.ndarray  # steps that train nothing, in a run that trains


def sort_steps(seconds: np.ndarray, trains: np.ndarray, starts_run: bool) -> StepKinds:
    """Sorts steps by kind. One with 0 `seconds` was not read. The later half sets the norm, as warm-up can be long."""
    is_evaluation = (seconds > 0) & ~trains & (trains & (seconds > 0)).any()
    places = np.flatnonzero((seconds > 0) & ~is_evaluation)
    if not len(places):
        return StepKinds(places, places, places, places)
    times = seconds[places]

    def usual(times: np.ndarray) -> tuple[float, float]:
        median = np.quantile(times, 0.5, method="lower")
        return median, _USUAL_DEVIATIONS * np.quantile(abs(times - median), 0.5, method="lower")

    median, spread = usual(times[len(times) // 2 :])
    warm = int(np.argmin(times > max(_WARM_UP * median, median + spread))) if starts_run else 0
    rest = times[warm:]
    median, spread = usual(rest)
    is_outlier = (abs(rest - median) > spread) & ((rest > _OUTLIER * median) | (rest < median / _OUTLIER))
    return StepKinds(
        typical=places[warm:][~is_outlier],
        warm_up=places[:warm],
        outliers=places[warm:][is_outlier],
        evaluation=np.flatnonzero(is_evaluation),
    )


def spread_over(places: np.ndarray, trace: Trace) -> np.ndarray:
    """Returns as many of `places` as can be read quickly, drawn at random so as not to fall in with any period."""
    affordable = _SAMPLED_BYTES // (len(trace.headers) * trace.headers[0].step_type.itemsize)
    count = min(max(affordable, _FEWEST_SAMPLED), _MOST_SAMPLED, len(places))
    return np.sort(np.random.default_rng(0).choice(places, count, replace=False))


def _stage_of(header: Header) -> Hashable:
    """Returns a key that is equal for the ranks of one pipeline stage."""
    stage = str(header.setups[0].get("pipeline_stage")) if header.setups else None
    return tuple(header.layers), stage


class StepTimes:
    """Where the time of some steps went, in seconds as `[step, header]`, masked where a rank lacks the step."""

    def __init__(self, trace: Trace, places: Sequence[int] | np.ndarray) -> None:
        self.trace = trace
        self._records = [trace.records[place] for place in places]
        #: Earlier versions did not note where the time outside the layers lay. They have it all as "between".
        self.places_outside = all(header.version > 2 for header in trace.headers)
        shape = len(places), len(trace.headers)
        self._values: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape))
        self._is_missing = np.zeros(shape, bool)
        #: The seconds that a rank's rows, over or under its group's mean, cost or saved it, as [step, layer, rank].
        self.by_load = np.zeros((len(places), len(trace.layers), len(trace.headers)), np.float32)
        #: The parts that lie in the layers, by layer, summed over steps and ranks.
        self._by_layer: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(trace.layers)))
        groups = self._columns_by(lambda header: (tuple(header.group), tuple(header.layers)))
        for columns in groups:
            self._add_group(columns)
        self.stages = self._columns_by(_stage_of)
        # Under FSDP, the other groups' waiting for a slow rank passes for work, but its own group's does not.
        self._peers = list(groups)
        if self.places_outside:
            self._peers += self.stages
            for columns in self.stages:
                self._find_waiting_for_replicas([group for group in groups if group[0] in columns])

    def __getitem__(self, name: str) -> np.ma.MaskedArray:
        """Returns one of `PARTS`, or "tokens", or the transfer time of one `Phase` by its name."""
        return np.ma.array(self._values[name], mask=self._is_missing)

    def total(self, *names: str) -> np.ma.MaskedArray:
        return np.ma.stack([self[name] for name in names]).sum(0)

    def mean(self, *names: str) -> float:
        return float(sum(self[name].mean() for name in names))

    def by_layer(self) -> dict[str, np.ndarray]:
        """Returns each layer's share of the parts that lie in the layers, as means over all steps and ranks."""
        present = int(np.count_nonzero(~self._is_missing))
        return {name: ratio(self._by_layer[name], present) for name in PARTS if name not in OUTSIDE}

    def _columns_by(self, key: Callable[[Header], Hashable]) -> list[list[int]]:
        columns = defaultdict(list)
        for column, header in enumerate(self.trace.headers):
            columns[key(header)].append(column)
        return list(columns.values())

    def _add_group(self, columns: list[int]) -> None:
        """Adds the ranks of one expert-parallel group."""
        headers = [self.trace.headers[column] for column in columns]
        values = self._values
        by_member = []
        rows = np.zeros(())
        for column, header in zip(columns, headers, strict=True):
            records = self.trace.read(header, self._records)
            layers = records["layers"]
            share = ratio(1, records["steps"])
            self._is_missing[:, column] = share == 0
            by_member.append(layers["seconds"] * share[:, None, None])
            rows = rows + layers["work"] + layers["moved"]
            values["tokens"][:, column] = layers["tokens"].max(1) * share
            for name, seconds in zip(OUTSIDE, records["outside"].T, strict=True):
                values[name][:, column] = np.maximum(seconds, 0) * share
        seconds = np.stack(by_member, 2)  # [step, layer, member, phase]
        is_there = ~self._is_missing[:, None, columns]

        # The last rank to arrive waits for the link alone. Whatever the others wait beyond that, they wait for it.
        exposed = seconds[..., : Phase.EXPERTS]
        transfer = np.nan_to_num(np.where(is_there[..., None], exposed, np.inf).min(2), posinf=0)
        for phase, by_step in zip(Phase, transfer.sum(1).T, strict=False):
            values[phase.name][:, columns] = by_step[:, None]
        least = transfer.sum(2, keepdims=True) * is_there
        numbers = [list(self.trace.layers).index(name) for name in headers[0].layers]
        inside = {
            "experts": seconds[..., Phase.EXPERTS],
            "other": seconds[..., Phase.OTHER],
            "transfer": least,
            "waiting": exposed.sum(3) - least,
        }
        for name, part in inside.items():
            values[name][:, columns] = part.sum(1)
            self._by_layer[name][numbers] += part.sum((0, 2))

        # Load explains only a difference that was measured, and no more of it than the rows would predict.
        busy = inside["experts"] + inside["other"]
        rows = rows[..., [headers[0].group.index(header.rank) for header in headers]]
        mean = ratio(busy.sum(2, keepdims=True), is_there.sum(2, keepdims=True))
        predicted = mean * ratio(rows - rows.mean(2, keepdims=True), rows.mean(2, keepdims=True))
        explained = np.clip(busy - mean, np.minimum(predicted, 0), np.maximum(predicted, 0)) * is_there
        self.by_load[np.ix_(range(len(busy)), numbers, columns)] = explained

    def _find_waiting_for_replicas(self, groups: list[list[int]]) -> None:
        """Moves to "waiting" the time that an early group waits for the others to average gradients."""
        after = self["after"]
        least = np.ma.stack([after[:, group].min(1) for group in groups], 1)
        for group, waited in zip(groups, (least - least.min(1)[:, None]).filled(0).T, strict=True):
            self._values["after"][:, group] -= waited[:, None]
            self._values["waiting"][:, group] += waited[:, None]

    def excess(self, *names: str, beyond_load: bool = False) -> np.ma.MaskedArray:
        """Returns how much longer each rank spent on these parts than the quickest quarter of its peers did."""
        spent = self.total(*names)
        if beyond_load:
            spent = spent - self.by_load.sum(1)
        usual = np.full(spent.shape, np.inf)
        for columns in self._peers:
            if len(columns) == 1:
                continue
            ordered = np.ma.sort(spent[:, columns], 1).filled(0)
            quartile = np.maximum(spent[:, columns].count(1) - 1, 0) // 4
            usual[:, columns] = np.minimum(usual[:, columns], ordered[np.arange(len(spent)), quartile, None])
        return spent - np.where(np.isfinite(usual), usual, spent.filled(0))
