"""Stands between a layer and a user's transport, so that a mistake in the transport is an error and no wrong number."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.tensors import assert_async
from ..comm.exchange import Exchange
from ..kernels import dense_rows
from .network import Network
from .plan import Chunk
from .results import ExpertResults
from .transport import Batch, Delivery, Transfer, Transport

T = TypeVar("T")

#: A chunk, and the user's handle for it.
Prepared = tuple[Chunk, Any]
#: The number of delivered rows, and the user's handle for them.
Dispatched = tuple[int, Any]


class PlugInTransport(Transport):
    """Calls the user's transport, and checks all that it returns, since the kernels read raw memory."""

    def __init__(self, kind: type[Transport]) -> None:
        self.users = kind()
        self.supports_chunks = kind.supports_chunks
        self.supports_lending = kind.supports_lending
        self.leaves_own_rows = kind.leaves_own_rows

    def while_counting(self, network: Network, ids: Tensor, length: int, chunks: int) -> Any:
        return self.users.while_counting(network, ids, length, chunks)

    def prepare(self, network: Network, batch: Batch) -> Sequence[Prepared]:
        handles = self.users.prepare(network, batch)
        if not isinstance(handles, list | tuple) or len(handles) != len(batch.chunks):
            raise TypeError(
                f"{self._name(network)}.prepare must return a handle for each of {len(batch.chunks)} chunks"
            )
        self._require_no_exchange(network)
        return list(zip(batch.chunks, handles, strict=True))

    def dispatch(
        self, network: Network, handle: Prepared, tokens: Tensor, ids: Tensor, gates: Tensor
    ) -> Transfer[Delivery]:
        chunk, users_handle = handle
        delivery = yield from self._watched(network, self.users.dispatch(network, users_handle, tokens, ids, gates))
        if not isinstance(delivery, Delivery):
            found = type(delivery).__name__
            raise TypeError(f"{self._name(network)}.dispatch must return a moe_comm.transports.Delivery, not {found}")
        count = len(delivery.rows)
        rows = self._kept_rows(network, delivery.rows, count, tokens)
        their_ids = delivery.ids.int() if delivery.ids.dtype == torch.int64 else delivery.ids
        their_ids = self._checked(network, "ids", their_ids, count, ids)
        their_gates = self._checked(network, "gates", delivery.gates, count, gates)
        self._check_expert_rows(network, chunk, [ids, their_ids] if self.leaves_own_rows else [their_ids])
        if self.leaves_own_rows:
            # Triton leaves the sum of a received row unwritten if its ids are all -1, but not for a large id.
            their_ids = their_ids.masked_fill(their_ids < 0, network.size * network.experts_per_rank)
        return Delivery(rows, their_ids, their_gates, handle=(count, delivery.handle))

    def combine(self, network: Network, handle: Dispatched, results: ExpertResults, out: Tensor) -> Transfer[None]:
        return self._watched(network, self.users.combine(network, handle[1], results, out))

    def combine_backward(self, network: Network, handle: Dispatched, grad: Tensor) -> Transfer[Tensor]:
        count, users_handle = handle
        rows = yield from self._watched(network, self.users.combine_backward(network, users_handle, grad))
        if not isinstance(rows, Tensor):
            raise TypeError(f"{self._name(network)}.combine_backward must return the gradients that it has delivered")
        return self._kept_rows(network, rows, count, grad)

    def dispatch_backward(
        self,
        network: Network,
        handle: Dispatched,
        grads: ExpertResults,
        out_tokens: Tensor | None,
        out_gates: Tensor | None,
    ) -> Transfer[None]:
        return self._watched(network, self.users.dispatch_backward(network, handle[1], grads, out_tokens, out_gates))

    def _watched(self, network: Network, transfer: Transfer[T]) -> Transfer[T]:
        """Runs `transfer`, and leaves none of its exchanges in flight."""
        if not hasattr(transfer, "__next__"):
            raise TypeError(
                f"{self._name(network)}: {network.activity} must be a generator, which yields its exchanges"
            )
        try:
            while True:
                try:
                    exchange = next(transfer)
                except StopIteration as stop:
                    self._require_no_exchange(network)
                    return stop.value
                if not isinstance(exchange, Exchange):
                    raise TypeError(
                        f"{self._name(network)} must yield an Exchange from its network, not {exchange!r}: "
                        "pass any other communication through network.track"
                    )
                yield exchange
        finally:
            while network.started:
                network.started.pop(0).close()

    def _require_no_exchange(self, network: Network) -> None:
        if any(exchange.is_in_flight for exchange in network.started):
            raise RuntimeError(
                f"{self._name(network)} has started an exchange in {network.activity}, and not yielded it"
            )

    def _kept_rows(self, network: Network, rows: Tensor, count: int, like: Tensor) -> Tensor:
        """The layer reads delivered rows long after their transfer, when a transport's one buffer holds others."""
        if rows.dim() == 2:
            rows = rows[:, : like.shape[1]]
        rows = self._checked(network, "rows", rows, count, like)
        return rows if self.supports_chunks else rows.clone()

    def _checked(self, network: Network, name: str, matrix: Tensor, count: int, like: Tensor) -> Tensor:
        if (matrix.shape, matrix.dtype, matrix.device) != ((count, like.shape[1]), like.dtype, like.device):
            raise ValueError(
                f"{self._name(network)} must deliver {name} as {like.dtype} [{count}, {like.shape[1]}] on "
                f"{like.device}, not as {matrix.dtype} {list(matrix.shape)} on {matrix.device}"
            )
        return dense_rows(matrix)

    def _check_expert_rows(self, network: Network, chunk: Chunk, held_ids: list[Tensor]) -> None:
        found = torch.stack([(ids // network.experts_per_rank == network.rank).sum() for ids in held_ids]).sum()
        expected = chunk.expert_rows + chunk.borrowed_rows
        is_right = found <= expected if chunk.counts is None else found == expected  # Padding gives only a bound.
        problem = f"{self._name(network)} must deliver each token that has an expert on this rank exactly once"
        if not found.is_cpu:
            assert_async(is_right, f"moe_comm: {problem}")
        elif not is_right:
            raise ValueError(f"{problem}, and give padding the id -1: {int(found)} ids came, and not {expected}")

    def _name(self, network: Network) -> str:
        return f"{network.layer}: the transport {type(self.users).__name__}"
