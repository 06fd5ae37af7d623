"""A trace's calls and loads, added up. Predictions need no more, and these are a small part of a record."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .records import Header
from .trace import Trace

_BLOCK_BYTES = 16 << 20
_READERS = 4  # Reading and checking the records is most of the work, and lets other threads run.
_SUMMED = ("calls", "recomputed", "trained", "returned", "tokens", "trained_tokens", "interleaved")
_LARGEST = ("top_k", "hidden", "itemsize", "longest")


class Totals:
    """The totals, as arrays. Ranks are numbered as in the job, and layers as in `trace.layers`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes = np.array(trace.node_of_rank)
        self.names = list(trace.layers)
        self.experts = np.array(list(trace.layers.values()))
        layers, ranks = len(self.names), len(self.nodes)
        self.recorded = np.zeros(ranks, bool)
        self.recorded[[header.rank for header in trace.headers]] = True
        self.load, self.kept = np.zeros((2, layers, self.experts.max()), np.int64)
        #: A record's counters, as [layer, rank].
        self.totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((layers, ranks)))
        self.steps = np.zeros(ranks)
        self._add_records()
        if not self.steps.any():
            raise ValueError(f"no step of the trace in {trace.folder} can be read: {'; '.join(trace.gaps)}")

    def _add_records(self) -> None:
        records = self.trace.records
        number_of = {name: number for number, name in enumerate(self.names)}
        adding = threading.Lock()

        def add(header: Header) -> None:
            held = np.array([number_of[name] for name in header.layers])
            length = max(_BLOCK_BYTES // header.step_type.itemsize, 1)
            for start in range(0, len(records), length):
                block = self.trace.read(header, records[start : start + length])
                with adding:
                    self._add_rank(header, held, block)

        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(add, self.trace.headers))

    def _add_rank(self, header: Header, held: np.ndarray, records: np.ndarray) -> None:
        """Adds one rank's records. `held` gives the numbers of its layers."""
        figures, rank = records["layers"], header.rank
        self.steps[rank] += records["steps"].sum()
        for name in _SUMMED:
            self.totals[name][held, rank] += figures[name].sum(0)
        for name in _LARGEST:
            self.totals[name][held, rank] = np.maximum(self.totals[name][held, rank], figures[name].max(0))
        for total, name in ((self.load, "load"), (self.kept, "kept")):
            total[held, : figures[name].shape[2]] += figures[name].sum(0, dtype=np.int64)
