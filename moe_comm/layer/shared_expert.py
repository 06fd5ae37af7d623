"""Decides when in a call the shared expert runs."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dispatch.layout import Layout
from .autograd import Graph
from .schedule import Phase

SharedExpert = Callable[[], Tensor | None]


class SharedExpertRun:
    """Runs the shared expert once, at the first of the call's pauses that it can safely fill."""

    def __init__(self, shared_expert: SharedExpert, graph: Graph, layout: Layout, device: torch.device) -> None:
        self.output: Tensor | None = None
        self._shared_expert, self._graph, self._has_run = shared_expert, graph, False
        # Between the GPUs of a node, the first exchange takes no longer than the host needs to start it.
        self._has_short_exchanges = device.type != "cpu" and len(layout.hierarchy.node_sizes) == 1

    def at(self, phase: Phase) -> None:
        if self._has_run or (phase is Phase.COUNTING and not self._has_short_exchanges):
            return
        # A recomputation stops at the last tensor that its pass saves, which must not be the shared expert's while rows
        # are in flight. A graph that has started saves after it.
        if phase is Phase.FINISHED or self._graph.has_started or not torch.is_grad_enabled():
            self.output, self._has_run = self._shared_expert(), True
