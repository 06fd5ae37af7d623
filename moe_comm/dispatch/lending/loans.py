"""Lent experts' weights on their way out, and their gradients on the way back.

Nothing is kept between passes: backward sends the weights again. So only one layer's copies exist at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...comm.activity import Activity
from ...comm.exchange import AllToAll
from ...kernels import accumulation_dtype
from ..layout import Layout
from ..plan import Lending

Tensors = Sequence[Tensor | None]


class Loans:
    """The loans of one pass. Every rank of the group calls each method, also one that neither lends nor borrows."""

    def __init__(self, layout: Layout, lending: Lending, weights: Tensors) -> None:
        self._layout, self._lending, self._weights = layout, lending, weights
        self._in_flight: list[tuple[int, AllToAll]] = []  # Each has the number of its weight beside it.

    def send_weights(self, tag: int) -> None:
        lending = self._lending
        for number, weight in enumerate(self._weights):
            if weight is not None:
                outgoing = torch.stack([weight[expert] for expert in lending.lent]) if lending.lent else weight[:0]
                self._start(Activity.LENT_WEIGHTS, tag, number, outgoing, lending.lend, lending.borrow)

    def send_gradients(self, tag: int, grads: Tensors | None, trainable: Sequence[bool]) -> None:
        """Starts returning `grads`, the gradients of the borrowed weights, which are None if this rank borrows none."""
        for number, weight in enumerate(self._weights):
            if weight is not None and trainable[number]:
                outgoing = weight[:0] if grads is None else grads[number]
                assert outgoing is not None
                self._start(Activity.LENT_GRADIENTS, tag, number, outgoing, self._lending.borrow, self._lending.lend)

    def wait(self) -> Tensors:
        """Returns what the latest exchanges have brought, stacked like the weights."""
        arrived: list[Tensor | None] = [None] * len(self._weights)
        while self._in_flight:
            number, exchange = self._in_flight.pop(0)
            like = self._weights[number]
            assert like is not None
            arrived[number] = exchange.received().unflatten(1, like.shape[1:])
        return arrived

    def add_gradients(self, grads: Tensors) -> None:
        """Adds the gradients of the lent copies to `grads`, in the order of the ranks and in at least fp32."""
        for grad, returned in zip(grads, self.wait(), strict=False):
            if grad is None or returned is None:
                continue
            for expert in sorted(set(self._lending.lent)):
                *others, last = (returned[n] for n, lent in enumerate(self._lending.lent) if lent == expert)
                grad[expert].add_(sum(others, last.to(accumulation_dtype(grad.dtype))) if others else last)

    def _start(
        self, activity: Activity, tag: int, number: int, outgoing: Tensor, send: list[int], receive: list[int]
    ) -> None:
        rows, group = outgoing.flatten(1).contiguous(), self._layout.hierarchy.flat
        incoming, span = rows.new_empty(sum(receive), rows.shape[1]), self._layout.span(activity)
        exchange = AllToAll(group, incoming, receive, span, tag, self._lending.crosses_nodes)
        self._in_flight.append((number, exchange.start(rows, send)))

    def close(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)[1].close()
