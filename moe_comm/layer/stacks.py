"""The experts that a rank runs in one pass: its own, and in a call that lends, those that it has borrowed."""

from collections.abc import Callable, Iterator
from contextlib import closing

from ..dispatch.lending.loans import Loans
from ..dispatch.placement.redundancy import sum_redundant_gradients
from ..experts.interface import LocalExperts
from .call import LayerCall, Tensors


class Stacks:
    """Going through it gives each stack of experts, in the order of an arrival's permutations. It must be closed."""

    def __init__(self, call: LayerCall, tag: int, weights: Tensors) -> None:
        self._call, self._tag, self._weight_count = call, tag, len(weights)
        self._stacks = [call.experts(weights)]
        self._loans = None if call.plan.lending is None else Loans(call.layout, call.plan.lending, weights)
        self._awaits_weights = False

    def close(self) -> None:
        if self._loans is not None:
            self._loans.close()

    def lend(self) -> None:
        if self._loans is not None:
            self._loans.send_weights(self._tag)
            self._awaits_weights = True

    def __iter__(self) -> Iterator[LocalExperts]:
        yield self._stacks[0]  # The rank's own experts compute while the borrowed weights travel.
        if self._loans is not None and self._awaits_weights:
            self._awaits_weights = False
            borrowed = self._loans.wait()
            if borrowed[0] is not None and len(borrowed[0]) > 0:
                self._stacks.append(self._call.experts(borrowed))
        yield from self._stacks[1:]

    def weight_gradients(self) -> Tensors:
        """Returns the gradients of the rank's own experts. Those of borrowed ones come first, and travel meanwhile."""
        if self._loans is not None:
            with self._call.computing():
                borrowed = self._stacks.pop().weight_gradients() if len(self._stacks) > 1 else None
            self._loans.send_gradients(self._tag, borrowed, self._call.plan.needs.of_weights(self._weight_count))
        with self._call.computing():
            return self._stacks[0].weight_gradients()

    def add_others_gradients(self, grads: Tensors) -> None:
        """Adds the gradients that other ranks have computed for the same experts, as borrowed or redundant ones."""
        if self._loans is not None:
            self._loans.add_gradients(grads)
        if self._call.layout.has_redundant_experts:
            sum_redundant_gradients(self._call.layout, self._tag, [grad for grad in grads if grad is not None])

    def postponed_gradients(self, check: Callable[[], int]) -> Tensors:
        """Returns the whole gradients after the pass has ended. `check` sees that the ranks are in step."""
        if self._call.sends_weight_gradients:
            self._tag = check()
        with closing(self):
            grads = self.weight_gradients()
            self.add_others_gradients(grads)
        return grads
