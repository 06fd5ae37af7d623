"""Telling apart the layers of a pipeline in Megatron-Core's router traces.

Megatron-Core numbers a layer within its stage, or within its virtual chunk, and records neither of those. But a stage
is a run of ranks, its chunks take turns in a fixed order, and different layers favour different experts.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .foreign import Call, Layer

#: One forward pass of a chunk: how often each of its layers chose each expert.
Pass = dict[Layer, np.ndarray]

SURVEYED_STEPS = 4
_MOST_PASSES = 256  # of a step, that are compared
_MOST_CHUNKS = 16
_BEYOND_CHANCE = 8  # Two loads differ if their squared distance is so many times what chance would give.
_BINS = 256  # Experts beyond this share their counts with earlier ones, which bounds the memory.


@dataclass
class _Turns:
    """Numbers the forward passes of one rank's step. A pass ends where the layers' numbers stop rising."""

    recomputes: bool
    count: int = 0
    _last: Layer | None = None
    _by_routes: dict[int, int] = field(default_factory=dict)

    def of(self, call: Call) -> int:
        """Returns the number of a call's pass. A recomputation repeats the routes of its pass, and gets its number."""
        if self.recomputes and _fingerprint(call) in self._by_routes:
            return self._by_routes[_fingerprint(call)]
        (layer,) = call.layers
        if self._last is None or (layer[0] == "decoder" and layer <= self._last):
            self.count += 1
        self._last = layer
        if self.recomputes:
            self._by_routes[_fingerprint(call)] = self.count - 1
        return self.count - 1


def _fingerprint(call: Call) -> int:
    assert call.ids is not None
    return hash((call.layers[0], call.ids.tobytes()))


class Survey:
    """The passes in the first steps of one rank."""

    def __init__(self, calls: list[Call]) -> None:
        by_step = defaultdict(list)
        for call in calls:
            by_step[call.step].append(call)
        in_steps = [set(map(_fingerprint, step)) for step in by_step.values()]
        distinct = len(set().union(*in_steps))
        # Routes that also recur in other steps are forced, and not recomputed.
        self.recomputes = len(calls) > distinct == sum(map(len, in_steps))
        self.layers = {call.layers[0] for call in calls}
        self.steps: list[list[Pass]] = []
        self.common_passes = 0  # The number of passes in every step is a multiple of this.
        for step in by_step.values():
            turns = _Turns(self.recomputes)
            passes: dict[int, Pass] = defaultdict(dict)
            for call in step:
                assert call.ids is not None
                if (turn := turns.of(call)) < _MOST_PASSES:
                    passes[turn][call.layers[0]] = np.bincount(call.ids[call.ids >= 0] % _BINS, minlength=_BINS)
            self.steps.append(list(passes.values()))
            self.common_passes = math.gcd(self.common_passes, turns.count)

    def passes(self, chunk: int = 0, chunks: int = 1, stages: int = 1) -> list[Pass]:
        """Returns the passes of one chunk, if the rank has so many `chunks` in a pipeline of so many `stages`."""
        turns = (turn for step in self.steps for turn in enumerate(step))
        return [loads for turn, loads in turns if _chunk_of(turn, chunks, stages) == chunk]


def _chunk_of(turn: int, chunks: int, stages: int) -> int:
    """The interleaved schedule gives each chunk as many micro-batches in a row as there are stages."""
    return turn // stages % chunks


@dataclass(frozen=True)
class Pipeline:
    """Which stage each rank belongs to, and which chunk each of its calls."""

    stages: int
    ranks_per_stage: int
    chunks: dict[int, int]  # of each stage that has several
    recomputing_ranks: frozenset[int]

    @classmethod
    def shown_by(cls, surveys: dict[int, Survey], ranks: int, stages: int | None) -> "Pipeline":
        """Returns the pipeline of a job of so many `ranks`. `stages` is the user's word, which decides."""
        if stages is None:
            stages = _stages(surveys, ranks)
        elif ranks % stages:
            raise ValueError(
                f"the files are of {ranks} ranks, which do not make {stages} pipeline stages: check "
                "--recorded-stages, and give the files of every rank"
            )
        size = ranks // stages
        first_of_stage = {rank // size: surveys[rank] for rank in sorted(surveys, reverse=True)}
        chunks = {stage: _chunks(survey, stages) for stage, survey in first_of_stage.items()} if stages > 1 else {}
        return cls(
            stages=stages,
            ranks_per_stage=size,
            chunks={stage: count for stage, count in chunks.items() if count > 1},
            recomputing_ranks=frozenset(rank for rank, survey in surveys.items() if survey.recomputes),
        )

    def renamed(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Yields the calls of one file, with the stage and the chunk in front of each layer's name."""
        turns: dict[int, tuple[int, _Turns]] = {}
        for call in calls:
            stage = call.rank // self.ranks_per_stage
            place = f"stage{stage}"
            if stage in self.chunks:
                if call.rank not in turns or turns[call.rank][0] != call.step:
                    turns[call.rank] = call.step, _Turns(call.rank in self.recomputing_ranks)
                place += f".chunk{_chunk_of(turns[call.rank][1].of(call), self.chunks[stage], self.stages)}"
            yield call._replace(layers=[(place, *call.layers[0])]) if self.stages > 1 else call


def _stages(surveys: dict[int, Survey], ranks: int) -> int:
    """Returns the fewest equal runs of ranks that put a border wherever two neighbours hold different layers."""
    held = [set(layers) for layers, _ in itertools.groupby(surveys[rank].layers for rank in sorted(surveys))]
    if len(held) > 1 and all(max(first) < min(second) for first, second in itertools.pairwise(held)):
        return 1  # The layers are numbered through the whole model, so their names keep them apart.
    borders = [
        rank for rank in surveys if rank - 1 in surveys and _differ(surveys[rank - 1].passes(), surveys[rank].passes())
    ]
    return ranks // math.gcd(ranks, *borders)


def _chunks(survey: Survey, stages: int) -> int:
    """Returns the most virtual chunks that a rank's passes fall into, such that any two hold different layers."""
    for chunks in range(_MOST_CHUNKS, 1, -1):
        if survey.common_passes % (chunks * stages) == 0:
            by_chunk = [survey.passes(chunk, chunks, stages) for chunk in range(chunks)]
            if all(itertools.starmap(_differ, itertools.combinations(by_chunk, 2))):
                return chunks
    return 1


def _differ(first: list[Pass], second: list[Pass]) -> bool:
    """Returns whether two sets of passes are clearly of different layers."""
    layers = set().union(*first)
    if layers != set().union(*second):
        return True
    distance = chance = skew = 0.0
    for layer in layers:
        counts = [
            [loads[layer] for loads in passes if layer in loads and loads[layer].any()] for passes in (first, second)
        ]
        if min(map(len, counts)) < 2:  # One batch alone may differ from another by its text.
            continue
        means = []
        for side in map(np.array, counts):
            shares = side / side.sum(1, keepdims=True)
            means.append(shares.mean(0))
            # Most passes follow one of the same chunk, so the median change between them is that of the text alone.
            variance = np.quantile((np.diff(shares, axis=0) ** 2).sum(1), 0.5, method="lower") / 2
            chance += max(variance / len(side), 1 / side.sum())
        experts = np.flatnonzero(sum(means)).max() + 1
        distance += ((means[0] - means[1]) ** 2).sum()
        skew += sum((mean**2).sum() - 1 / experts for mean in means)
    # Unrelated routers are about as far from each other as from an even load. One router on other data is much nearer.
    return distance > _BEYOND_CHANCE * chance and distance > skew / 2
