"""A whole trace added up, a block at a time."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...comm.activity import Activity
from .figures import bytes_sent, layer_totals, ratio
from .records import EXCHANGES, Header
from .totals import Totals
from .trace import Trace

_PASS_KEYS = {Activity.REDUNDANT_GRADIENTS: "copies"}  # Programs read reports by this key.
_BLOCK_BYTES = 16 << 20
_MOST_PERIODS = 200
_HOPS = ("inter_node", "intra_node")
_UNITS = ("rows", "bytes")
_BUSIEST = ("busiest_expert", "busiest_rank", "busiest_rank_before")


class Summary(Totals):
    """The totals with the bytes and the times.

    Here, `totals` also has the figures of `layer_totals`, "work" and "transfer_seconds".
    """

    def __init__(self, trace: Trace) -> None:
        layers, ranks = len(trace.layers), len(trace.node_of_rank)
        peers = max(len(header.group) for header in trace.headers)
        self.lent = np.zeros((layers, max(trace.layers.values())), np.int64)
        self.sent_by_layer = np.zeros((layers, ranks, peers), np.int64)  # to each member of the sender's group
        self._sent = np.zeros((len(EXCHANGES), ranks, peers), np.int64)
        self._by_pass = np.zeros((len(EXCHANGES), len(_HOPS), len(_UNITS)), np.int64)
        self.seconds = np.zeros(ranks)
        #: For each record, a step's time on the rank that took longest. It is 0 where no time is known.
        self.step_seconds = np.zeros(len(trace.records))
        self.step_trains = np.zeros(len(trace.records), bool)

        periods = min(len(trace.records), _MOST_PERIODS)
        self._period_of = np.arange(len(trace.records)) * periods // len(trace.records)
        first_records = trace.records.start + np.searchsorted(self._period_of, np.arange(periods))
        self.period_starts = first_records * trace.headers[0].steps_per_record
        #: Loads as [period, layer], summed over the period's steps.
        self.over_time: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((periods, layers)))
        super().__init__(trace)

    def _add_records(self) -> None:
        trace = self.trace
        size = max(trace.headers[0].step_type.itemsize, 8 * len(self.names) * (self.experts.max() + len(self.nodes)))
        length = max(_BLOCK_BYTES // size, 1)
        for start in range(0, len(trace.records), length):
            self._add_block(slice(start, start + length))

    def _add_block(self, part: slice) -> None:
        """Adds the same records of every rank, since the busiest rank and the waits depend on all of them."""
        block = self.trace.records[part]
        shape = len(block), len(self.names)
        load = np.zeros((*shape, self.experts.max()))
        rows = np.zeros((2, *shape, len(self.nodes)))
        before, work = rows  # These views have each rank's rows before lending, and after.
        kept = np.zeros(shape)
        busy = np.zeros((len(self.names), len(self.nodes)), bool)
        groups = defaultdict(list)
        for header in self.trace.headers:
            groups[tuple(header.group), tuple(header.layers)].append(header)
        for (group, names), headers in groups.items():
            held = [self.names.index(name) for name in names]
            least = np.full((len(block), len(held), len(EXCHANGES)), np.inf)
            group_work = np.zeros((2, len(block), len(held), len(group)))
            for header in headers:
                records = self.trace.read(header, block)
                figures = records["layers"]
                self._add_rank(header, np.array(held), records)
                self.step_trains[part] |= figures["trained"].any(1)
                np.fmax(self.step_seconds[part], ratio(records["seconds"], records["steps"]), self.step_seconds[part])
                load[:, held, : figures["load"].shape[2]] += figures["load"]
                kept[:, held] += figures["kept"].sum(2)
                group_work += figures["work"]
                group_work[1] += figures["moved"]
                waits = figures["seconds"][..., : len(EXCHANGES)]
                np.fmin(least, np.where(records["steps"][:, None, None], waits, np.inf), out=least)
            # The last rank to arrive waits for the link alone. Whatever the others wait beyond that, they wait for it.
            transfer = np.nan_to_num(least, posinf=0).sum((0, 2))
            self.totals["transfer_seconds"][np.ix_(held, [header.rank for header in headers])] += transfer[:, None]
            rows[np.ix_(range(2), range(len(block)), held, group)] += group_work
            busy[np.ix_(held, group)] = True

        self.totals["work"] += work.sum(0)
        series = {
            "busiest_expert": load.max(2) * self.experts,
            "busiest_rank": work.max(2) * busy.sum(1),
            "busiest_rank_before": before.max(2) * busy.sum(1),
            "choices": load.sum(2),
            "kept": kept,
        }
        for name, values in series.items():
            np.add.at(self.over_time[name], self._period_of[part], values)

    def _add_rank(self, header: Header, held: np.ndarray, records: np.ndarray) -> None:
        super()._add_rank(header, held, records)
        figures, rank = records["layers"], header.rank
        sent = bytes_sent(records)
        self.seconds[rank] += records["seconds"].sum(dtype=np.float64)
        for name, values in layer_totals(header, records, sent).items():
            self.totals[name][held, rank] += values
        self.lent[held, : figures["lent"].shape[2]] += figures["lent"].sum(0, dtype=np.int64)
        self.sent_by_layer[held, rank, : len(header.group)] += sent.sum(1)
        self._sent[:, rank, : len(header.group)] += sent.sum(0)
        is_remote = self.nodes[header.group] != self.nodes[rank]
        both = np.stack([figures["rows"].sum((0, 1), dtype=np.int64), sent.sum(0)], 2)
        self._by_pass += np.stack([both[:, is_remote].sum(1), both[:, ~is_remote].sum(1)], 1)

    def byte_matrix(self, exchange: Activity | None = None) -> np.ndarray:
        """Returns the bytes of one exchange, or of all, over the recording, as [from rank, to rank]."""
        sent = self._sent.sum(0) if exchange is None else self._sent[EXCHANGES.index(exchange)]
        matrix = np.zeros((len(self.nodes), len(self.nodes)), np.int64)
        for header in self.trace.headers:
            matrix[header.rank, header.group] = sent[header.rank, : len(header.group)]
        return matrix

    def sent(self, exchange: Activity, unit: str = "bytes") -> int:
        """Returns what one exchange sent over the recording, in "rows" or in "bytes"."""
        return int(self._by_pass[EXCHANGES.index(exchange), :, _UNITS.index(unit)].sum())

    def per_step(self, name: str) -> float:
        """Returns one of `totals` for a mean step, summed over all layers and ranks."""
        return float(ratio(self.totals[name].sum(0), self.steps).sum())

    @property
    def lacks_members(self) -> bool:
        """Whether a group is recorded in part. The last rank to arrive, whose wait is the link's, may be missing."""
        return not all(self.recorded[header.group].all() for header in self.trace.headers)

    @property
    def late_seconds(self) -> np.ndarray:
        """The time spent waiting for ranks that came later, as [layer, rank]."""
        return np.maximum(self.totals["exposed_seconds"] - self.totals["transfer_seconds"], 0)

    @property
    def times(self) -> dict[str, np.ndarray]:
        """The seconds that went to each part of the layers' work, as [layer, rank]."""
        measured = {name: self.totals[f"{name}_seconds"] for name in ("compute", "hidden", "transfer")}
        return {**measured, "waiting": self.late_seconds}

    def load_over_mean(self) -> np.ndarray:
        """Returns each expert's load over its layer's mean in the whole recording, as [layer, expert]."""
        return ratio(self.load, (self.load.sum(1) / self.experts)[:, None])

    def imbalance(self, of: str) -> np.ndarray:
        """Returns, for each layer, the load of one of `_BUSIEST` over the mean, taken step by step."""
        whole = self.over_time["choices" if of == "busiest_expert" else "kept"]
        return ratio(self.over_time[of].sum(0), whole.sum(0))

    def as_dict(self) -> dict[str, Any]:
        """Returns the JSON keys. Bytes and seconds are totals, and a layer's seconds are the mean over its ranks."""
        sizes = [name for name in self.totals if name.endswith("_bytes")]
        holders = (self.totals["calls"] > 0).sum(1)
        exact = {f"{hop}_bytes": int(self._by_pass[:, place, 1].sum()) for place, hop in enumerate(_HOPS)}
        total = {name: sum(map(round, self.totals[name].sum(1))) for name in sizes} | exact
        times = self.times
        layers = [
            {
                "name": name,
                "load": self.load[number, : self.experts[number]].tolist(),
                "kept": self.kept[number, : self.experts[number]].tolist(),
                "lent": self.lent[number, : self.experts[number]].tolist(),
                "dropped": int(self.totals["dropped"][number].sum()),
                **{of: float(self.imbalance(of)[number]) for of in _BUSIEST},
                **{key: round(self.totals[key][number].sum()) for key in sizes},
                **{f"{key}_seconds": float(ratio(v[number].sum(), holders[number])) for key, v in times.items()},
            }
            for number, name in enumerate(self.names)
        ]
        by_rank = {f"{key}_seconds": value.sum(0) for key, value in times.items()}
        by_rank |= {"node": self.nodes, "expert_rows": self.totals["work"].sum(0).astype(np.int64)}
        return {
            "partial": bool(self.trace.gaps or self.trace.remarks),
            "gaps": [*self.trace.gaps, *self.trace.remarks],
            "steps": int(self.steps.max()),
            "seconds": float(self.seconds.max()),
            "ranks": len(self.nodes),
            "nodes": int(self.nodes.max()) + 1,
            **total,
            "saved_inter_node_bytes": total["plain_inter_node_bytes"] - total["inter_node_bytes"],
            "dropped_share": float(ratio(self.totals["dropped"].sum(), self.totals["choices"].sum())),
            "by_pass": {
                _PASS_KEYS.get(exchange, exchange.name.lower()): {
                    f"{hop}_{unit}": int(self._by_pass[number, row, column])
                    for row, hop in enumerate(_HOPS)
                    for column, unit in enumerate(_UNITS)
                }
                for number, exchange in enumerate(EXCHANGES)
            },
            "by_layer": layers,
            "by_rank": [
                {"rank": int(rank), **{key: values[rank].item() for key, values in by_rank.items()}}
                for rank in np.flatnonzero(self.recorded)
            ],
            "byte_matrix": self.byte_matrix().tolist(),
        }
