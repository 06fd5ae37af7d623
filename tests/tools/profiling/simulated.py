"""Traces of jobs that run on paper, so that their times are exact and their size is free."""

import dataclasses

import numpy as np

from moe_comm.tools.record.clock import Clock
from moe_comm.tools.record.stopwatch import Step, Stopwatch
from moe_comm.tools.traces.records import Header, Phase, TraceWriter

SETUP = {"balancing": {"balance_loss": 0.0}, "dispatch": {}, "data_parallel": "ddp", "stacked": True}


class PaperClock(Clock):
    def __init__(self, times, rank):
        self._times, self._rank = times, rank

    def now(self):
        return self._times[self._rank]


@dataclasses.dataclass
class Job:
    """Times are in ms: a number, one for each rank, or a function of the step that gives either."""

    ranks: int = 4
    expert_parallel: int = 4
    per_node: int = 2
    names: tuple = ("blocks.0.moe", "blocks.1.moe")
    steps: int = 8
    popularity: np.ndarray = dataclasses.field(default_factory=lambda: np.full(8, 100))
    setup: dict = dataclasses.field(default_factory=lambda: SETUP)
    before: object = 2
    between: object = 2
    after: object = 2
    experts: object = 10  # for an even load
    link: object = 0.2
    fsdp: bool = False
    figures: dict = dataclasses.field(default_factory=dict)

    def write(self, folder):
        self._times, size = np.zeros(self.ranks), self.expert_parallel
        self._load = np.broadcast_to(self.popularity, (len(self.names), self.popularity.shape[-1]))
        self._work = self._load.reshape(len(self.names), size, -1).sum(2)
        nodes, layers = [rank // self.per_node for rank in range(self.ranks)], len(self.names)
        common = {"layers": dict.fromkeys(self.names, self._load.shape[1]), "setups": [self.setup] * layers}
        headers = [
            Header(rank, nodes, list(range(rank - rank % size, rank - rank % size + size)), device="cuda", **common)
            for rank in range(self.ranks)
        ]
        writers = [TraceWriter(folder, header) for header in headers]
        self._watches = [Stopwatch(PaperClock(self._times, rank)) for rank in range(self.ranks)]
        for number in range(self.steps):
            self._step = number
            steps = [Step(self._record(header), keeps_spans=True) for header in headers]
            for watch, step in zip(self._watches, steps, strict=True):
                watch.start(step)
            self._run_step()
            for watch, step, writer in zip(self._watches, steps, writers, strict=True):
                watch.stop()
                writer.write_step(step.record, step.spans)
        for writer in writers:
            writer.close()
        return folder

    def _record(self, header):
        record = np.zeros(1, header.step_type)
        record["step"], record["steps"], layers = self._step, 1, record["layers"][0]
        layers["load"], layers["kept"], layers["work"] = self._load, self._load, self._work
        usual = {"calls": 1, "trained": 1, "tokens": 400, "hidden": 1024, "itemsize": 2}
        for name, value in (usual | self.figures).items():
            value = value(self._step) if callable(value) else value
            layers[name] = value[header.rank] if isinstance(value, list) else value
        layers["rows"][:, 1:5] = (self._work * (np.array(header.group) != header.rank))[:, None]
        layers["bytes"] = layers["rows"] * 1024 * layers["itemsize"][0]
        return record

    def _spend(self, ms, scale=1):
        self._times += np.asarray(ms(self._step) if callable(ms) else ms) * scale / 1e3

    def _run_step(self):
        forward = (Phase.COUNTS, Phase.DISPATCH, Phase.EXPERTS, Phase.COMBINE)
        backward = (Phase.COMBINE_BACKWARD, Phase.EXPERTS, Phase.DISPATCH_BACKWARD)
        layers, groups = range(len(self.names)), self._times.reshape(-1, self.expert_parallel)
        self._spend(self.before)
        for layer, is_backward in [*((n, False) for n in layers), *((n, True) for n in reversed(layers))]:
            self._spend(self.between, layer > 0 or is_backward)
            if self.fsdp and (layer or is_backward):
                self._times[:] = self._times.max()
            for watch in self._watches:
                watch.enter(layer, is_backward)
            for phase in backward if is_backward else forward:
                self._mark(layer, phase, is_backward)
                if phase == Phase.EXPERTS:
                    self._spend(self.experts, np.resize(self._work[layer] / self._work[layer].mean(), self.ranks))
                else:
                    groups[:] = groups.max(1, keepdims=True)
                    self._spend(self.link, phase != Phase.COUNTS)
            self._mark(layer, Phase.BETWEEN_LAYERS, is_backward)
        self._times[:] = self._times.max()  # Gradients are averaged.
        self._spend(self.after)

    def _mark(self, *mark):
        for watch in self._watches:
            watch.mark(*mark)
