"""The transport of a group of one rank, where nothing travels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .network import Network
from .results import ExpertResults
from .transport import Batch, Transfer, Transport


class LocalTransport(Transport):
    """Delivers nothing, which it says with `None`, so that the kernels read only the rank's own rows."""

    supports_chunks = supports_padding = leaves_own_rows = True

    def prepare(self, network: Network, batch: Batch) -> Sequence[None]:
        return [None] * len(batch.chunks)

    def dispatch(self, network: Network, handle: None, tokens: Tensor, ids: Tensor, gates: Tensor) -> Transfer[Any]:
        yield from ()

    def combine(self, network: Network, handle: None, results: ExpertResults, out: Tensor) -> Transfer[None]:
        results.sum_into(out)
        yield from ()

    def combine_backward(self, network: Network, handle: None, grad: Tensor) -> Transfer[Any]:
        yield from ()

    def dispatch_backward(
        self, network: Network, handle: None, grads: ExpertResults, out_tokens: Tensor | None, out_gates: Tensor | None
    ) -> Transfer[None]:
        grads.sum_into(out_tokens, out_gates)
        yield from ()
