"""What one rank has seen of one layer's training since `routing_health` last read it. Nothing here waits."""

from collections import defaultdict

import torch
from torch import Tensor

from .._compat.autograd import is_in_backward, is_reentrant_first_pass
from .._compat.modes import unseen_by_modes
from ..dispatch.layout import Layout
from ..dispatch.plan import Plan
from ..kernels import Buckets, select_kernels
from ..routing.notes import RouterNotes, summed_entropy

_MOST_WAITING = 64
#: The entropy takes several launches, so only one call in so many measures it. The number is a prime, so that a layer
#: which runs several times in a model is measured in each of its places.
SAMPLING_PERIOD = 17


class Sum:
    """A sum of small tensors, in fp64 on their device. It adds many at a time, so that most calls launch nothing."""

    def __init__(self) -> None:
        self.terms = 0
        self._waiting: list[Tensor] = []
        self._total: Tensor | float = 0.0

    def add(self, term: Tensor) -> None:
        """Takes a tensor that nothing will change."""
        self.terms += 1
        self._waiting.append(term)
        if len(self._waiting) == _MOST_WAITING:
            self.total()

    def total(self) -> Tensor:
        """Returns the sum as a vector."""
        if self._waiting:
            with unseen_by_modes():
                stacked = torch.stack([term.reshape(-1) for term in self._waiting])
                self._total = stacked.sum(0, dtype=torch.float64) + self._total
            self._waiting = []
        assert isinstance(self._total, Tensor)
        return self._total


class Tally:
    """One layer's counts. A copy of the layer starts with none."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self.restart()

    def __reduce__(self) -> tuple:
        return Tally, ()

    def restart(self) -> None:
        self.calls = 0
        self.expert_rows = 0  # those that this rank has computed, in the calls whose rows the host has counted
        # The names are "load", "dropped", "entropy", "sampled_tokens", "rows_by_rank" and "rows_by_expert".
        self.sums = defaultdict[str, Sum](Sum)
        self.losses = defaultdict[str, Sum](Sum)

    def begin_call(self, layout: Layout, is_training: bool, has_gradients: bool) -> bool:
        """Tells the layout whether to count the call's bytes, and returns whether `note` should count its tokens.

        A recomputation sends bytes again, but it brings no new tokens.
        """
        is_counted = is_training and (has_gradients or is_reentrant_first_pass())
        layout.traffic.counts_forward = is_counted
        if has_gradients:
            layout.traffic.counts_backward = is_counted
        return is_counted and not is_in_backward()

    def note(self, layout: Layout, plan: Plan, ids: Tensor, kept: Tensor, notes: RouterNotes) -> None:
        """Counts a call. `ids` are the router's choices, and `kept` their slots after capacity, placement and loans."""
        if self._device is not None and ids.device != self._device:  # Tensors of two devices cannot be added up.
            self.restart()
        self._device = ids.device
        is_sampled = self.calls % SAMPLING_PERIOD == 0
        self.calls += 1
        has_capacity, counts_rows = layout.config.capacity_factor is not None, False
        is_padded = layout.ranks > 1 and plan.chunks[0].counts is None
        if is_padded:  # The host does not know the rows. Unless the choices have been changed, the load tells them.
            counts_rows = has_capacity or layout.expert_map is not None or plan.lending is not None
        elif layout.ranks > 1:
            for chunk in plan.chunks:
                self.expert_rows += chunk.expert_rows + chunk.borrowed_rows
        if notes.counts is None or is_sampled or has_capacity or counts_rows:
            with unseen_by_modes():
                if notes.counts is None:
                    notes = _completed(notes, layout, ids)
                if ids.numel() > 0:
                    self._measure(layout, ids, kept, notes, is_sampled, counts_rows)
        assert notes.counts is not None
        self.sums["load"].add(notes.counts)
        if is_padded and not counts_rows:
            self.sums["rows_by_expert"].add(notes.counts)
        for name, loss in notes.losses.items():
            self.losses[name].add(loss)

    def _measure(
        self, layout: Layout, ids: Tensor, kept: Tensor, notes: RouterNotes, is_sampled: bool, counts_rows: bool
    ) -> None:
        """Launches the work for the figures that neither the router nor the host has at hand."""
        if layout.config.capacity_factor is not None:
            self.sums["dropped"].add(((_of_counted(ids, notes.counted) >= 0) & (kept < 0)).sum())
        if counts_rows:
            self.sums["rows_by_rank"].add(_count(layout, kept, Buckets(0, layout.slots_per_rank, layout.ranks)))
        if is_sampled and notes.logits is not None:
            self.sums["entropy"].add(summed_entropy(notes.logits, notes.score, notes.counted))
            if notes.counted is None:
                self.sums["sampled_tokens"].add(torch.full((), len(notes.logits), device=ids.device))
            else:
                self.sums["sampled_tokens"].add(notes.counted.sum())


def count_choices(layout: Layout, ids: Tensor, counted: Tensor | None) -> Tensor:
    """Returns how often the `counted` tokens chose each expert. An id that is no expert's counts for none."""
    return _count(layout, _of_counted(ids, counted), Buckets(0, 1, layout.num_experts))


def _completed(notes: RouterNotes, layout: Layout, ids: Tensor) -> RouterNotes:
    """Serves a router that was compiled, or is the user's. Either may use its tensors' memory again."""
    losses = {name: loss.clone() for name, loss in notes.losses.items()}
    return notes._replace(losses=losses, counts=count_choices(layout, ids, notes.counted))


def _of_counted(ids: Tensor, counted: Tensor | None) -> Tensor:
    """Returns `ids` with -1 for padding. A token may have several rows of them, as in Llama 4."""
    if counted is None or ids.numel() == 0:
        return ids
    return ids.reshape(len(counted), -1).where(counted[:, None], -1).reshape(ids.shape)


def _count(layout: Layout, ids: Tensor, buckets: Buckets) -> Tensor:
    kernels = select_kernels(layout.config.kernels, ids.device)
    return kernels.count(ids.int().contiguous(), buckets, max(len(ids), 1), 1)[0, 1]
