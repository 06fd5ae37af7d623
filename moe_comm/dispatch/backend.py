"""The seam between a layer and the network. Another way to move tokens is another class with these methods."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from torch import Tensor

from ..kernels import ExpertInput, Kernels
from .plan import Choices, Chunk, Needs, Plan

T = TypeVar("T")

#: Rows on their way. It starts at the first `next`, and pauses once for each of the plan's hops, with that hop's
#: exchange in flight. The following `next` waits for it. Closing it leaves nothing in flight.
Transfer = Generator[None, None, T]
Work = Callable[[], object]


class Check(Protocol):
    """Makes sure that all ranks are in the same call. Planning makes it once, before anything is sent."""

    step: int  # Once it is made: a number that tells this call's messages from all others.

    def check(self, counts: np.ndarray | None = None) -> np.ndarray | None:
        """If it can carry `counts`, `[ranks, n]`, to those ranks, it returns the rows that came from them."""


class Handle(Protocol):
    """All that a back end keeps about one chunk, from dispatch to combine and on to the backward pass."""

    def expert_inputs(self, tokens: Tensor) -> list[ExpertInput]:
        """What each stack of experts is to work on, given the `tokens` that were dispatched.

        A rank's own experts are the first stack. Any that it has borrowed are a second.
        """

    def without_rows(self) -> "Handle":
        """A handle that can still combine, but has let go of the rows that it received."""

    def tensors(self) -> list[Tensor]:
        """For autograd to save. `Backend.restore` takes them."""


class Backend(Protocol):
    """Serves one call of a layer, in one pass. All ranks of the group call the same methods in the same order.

    Dispatch is a linear map, and combine is its transpose. So each is the other's backward pass.
    """

    step: int

    @property
    def kernels(self) -> Kernels: ...

    def beside_exchanges(self) -> AbstractContextManager:
        """A context for the experts' GEMMs, in which they leave room for whatever is in flight."""

    def for_step(self, step: int) -> Self:
        """The back end for another pass of the same call. `step` is from `check_in_step`."""

    def plan(
        self,
        ids: Tensor,
        gates: Tensor,
        needs: Needs,
        check: Check,
        *,
        whole: bool = False,
        expert_parameters: int = 0,
        is_hidden: bool = False,
        overlap: Work | None = None,
    ) -> tuple[Plan, Choices]:
        """Agrees with the other ranks on chunks and sizes. `ids` and `gates` are `[tokens, k]`.

        `needs` is this rank's own. `whole` asks for one chunk, sized exactly unless it is padded. `overlap`
        queues other work on the device, and is called if the wait for the counts is the best place for that.
        `expert_parameters` is the size of one expert, if the caller can lend them. `is_hidden` says that another
        micro-batch computes while the tokens travel, so that chunks would only add launches.
        """

    def dispatch(
        self, chunk: Chunk, tokens: Tensor, ids: Tensor, gates: Tensor, *, combine_follows: bool = False
    ) -> Transfer[Handle]:
        """Sends the chunk's `tokens`, `[tokens, hidden]`, to the ranks of their experts.

        `combine_follows` promises that this very back end will combine the results.
        """

    def combine(self, handle: Any, results: Sequence[Tensor], out: Tensor) -> Transfer[None]:
        """Sums each stack's `results`, `[expert rows, hidden]`, into their tokens: `out`, `[tokens, hidden]`."""

    def combine_backward(self, handle: Any, grad: Tensor, needs: Needs = ...) -> Transfer[list[ExpertInput]]:
        """Sends the gradient of `out` after the tokens. `needs` promises what `dispatch_backward` will bring back."""

    def dispatch_backward(
        self,
        handle: Any,
        grads: Sequence[tuple[Tensor | None, Tensor]],
        out_tokens: Tensor | None,
        out_gates: Tensor | None,
    ) -> Transfer[None]:
        """Sums each stack's gradients, of expert rows and of gates, into those of the tokens and of their gates."""

    def restore(self, chunk: Chunk, tensors: Sequence[Tensor]) -> Handle:
        """The handle whose `tensors` these are."""

    def empty_handle(self, chunk: Chunk) -> Handle:
        """A handle with the shapes that dispatching a padded `chunk` gives, for `torch.compile`."""
