"""The experts that a rank runs in one pass: its own, and in a call that lends, those that it has borrowed."""

from collections.abc import Iterator
from typing import Self

from ..experts.interface import LocalExperts
from ..placement.lending import Loans
from .call import LayerCall, Tensors


class Stacks:
    """Use it in a `with` block. Going through it gives each stack, in the order of a handle's expert inputs."""

    def __init__(self, call: LayerCall, weights: Tensors) -> None:
        self._call, self._stacks, lending = call, [call.experts(weights)], call.plan.lending
        self._loans = None if lending is None else Loans(call.layout, lending, call.backend.step, weights)
        self._trainable = call.plan.needs.of_weights(len(weights))
        self._awaits_weights = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._loans is not None:
            self._loans.__exit__()

    def lend(self) -> None:
        if self._loans is not None:
            self._loans.send_weights()
            self._awaits_weights = True

    def __iter__(self) -> Iterator[LocalExperts]:
        yield self._stacks[0]  # They compute while the others' weights travel.
        if self._loans is not None and self._awaits_weights:
            self._awaits_weights, borrowed = False, self._loans.wait()
            if borrowed[0] is not None and len(borrowed[0]):
                self._stacks.append(self._call.experts(borrowed))
        yield from self._stacks[1:]

    def weight_gradients(self) -> Tensors:
        """Of the own experts. The borrowed ones' come first, and return while these are computed."""
        if self._loans is not None:
            with self._call.computing():
                borrowed = self._stacks.pop().weight_gradients() if len(self._stacks) > 1 else None
            self._loans.send_gradients(borrowed, self._trainable)
        with self._call.computing():
            return self._stacks[0].weight_gradients()

    def add_returned(self, grads: Tensors) -> None:
        if self._loans is not None:
            self._loans.add_gradients(grads)
