"""The experts that a rank runs in one pass: its own, and in a call that lends, those that it has borrowed."""

from collections.abc import Callable, Iterator
from typing import Self

from ..dispatch.lending.loans import Loans
from ..dispatch.placement.redundancy import sum_redundant_gradients
from ..experts.interface import LocalExperts
from .call import LayerCall, Tensors


class Stacks:
    """Use it in a `with` block. Going through it gives each stack, in the order of a handle's expert inputs."""

    def __init__(self, call: LayerCall, weights: Tensors) -> None:
        self._call, self._stacks, lending = call, [call.experts(weights)], call.plan.lending
        self._loans = None if lending is None else Loans(call.layout, lending, weights)
        self._trainable = call.plan.needs.of_weights(len(weights))
        self._awaits_weights = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._loans is not None:
            self._loans.__exit__()

    def lend(self) -> None:
        if self._loans is not None:
            self._loans.send_weights(self._call.backend.step)
            self._awaits_weights = True

    def __iter__(self) -> Iterator[LocalExperts]:
        yield self._stacks[0]  # They compute while the others' weights travel.
        if self._loans is not None and self._awaits_weights:
            self._awaits_weights, borrowed = False, self._loans.wait()
            if borrowed[0] is not None and len(borrowed[0]):
                self._stacks.append(self._call.experts(borrowed))
        yield from self._stacks[1:]

    def weight_gradients(self, step: int) -> Tensors:
        """Of the own experts. The borrowed ones' come first, and return while these are computed."""
        if self._loans is not None:
            with self._call.computing():
                borrowed = self._stacks.pop().weight_gradients() if len(self._stacks) > 1 else None
            self._loans.send_gradients(step, borrowed, self._trainable)
        with self._call.computing():
            return self._stacks[0].weight_gradients()

    def add_others_gradients(self, grads: Tensors, step: int) -> None:
        """Those that other ranks have computed for the same experts, as borrowed or as redundant ones."""
        if self._loans is not None:
            self._loans.add_gradients(grads)
        if self._call.layout.has_redundant_experts:
            sum_redundant_gradients(self._call.layout, step, [grad for grad in grads if grad is not None])

    def postponed_gradients(self, check: Callable[[], int]) -> Tensors:
        """Both of those steps, after the pass has ended. `check` sees that the ranks are in step."""
        step = check() if self._loans is not None or self._call.layout.has_redundant_experts else 0
        with self:
            grads = self.weight_gradients(step)
            self.add_others_gradients(grads, step)
        return grads
