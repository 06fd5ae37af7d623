"""The first hop's permutations. They depend on nothing that arrives, so all chunks' are made at once, and early."""

from collections.abc import Sequence

from torch import Tensor

from ..kernels import Kernels, Permutation
from .plan import Chunk, Level, Plan


class FirstHop:
    def __init__(self, kernels: Kernels, levels: Sequence[Level]) -> None:
        self._kernels, self._levels = kernels, levels
        self._cut: tuple[int, int, int] | None = None
        self._by_first_token: dict[int, Permutation] = {}

    def permute(self, ids: Tensor, step: int, chunks: int, spacing: int = 0) -> None:
        """For chunks of `step` tokens. Their sizes need not be known yet: there is room for any routing."""
        if self._cut == (step, chunks, spacing):
            return
        buckets = self._levels[0].buckets
        size = spacing * (buckets.count - 1) or step * min(ids.shape[1], buckets.count - 1)
        orders = self._kernels.permute_slices(ids, buckets, step, chunks, size, spacing)
        self._cut = step, chunks, spacing
        self._by_first_token = {number * step: order for number, order in enumerate(orders)}

    def follow(self, plan: Plan, ids: Tensor) -> None:
        """Permutes again, if the plan cuts the tokens otherwise than was foreseen."""
        first = plan.chunks[0]
        if not first.hops or plan.in_rounds or first.positions is not None:
            self._by_first_token = {}
            return
        spacing = first.hops[0].spacing  # A shorter chunk at the end may have another.
        alike = sum(chunk.hops[0].spacing == spacing for chunk in plan.chunks)
        self.permute(ids, first.tokens.stop, alike, spacing)

    def take(self, chunk: Chunk) -> Permutation | None:
        """Each is given once, so that no tensor stays here."""
        order = self._by_first_token.pop(chunk.tokens.start, None)
        return order and order._replace(gather_index=order.gather_index[: sum(chunk.hops[0].send)])
