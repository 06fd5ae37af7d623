"""The seam between a layer and the network. Another way to move rows is another subclass of `Transport`."""

import abc
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..comm.exchange import Exchange
from .network import Network
from .plan import Chunk
from .results import ExpertResults

T = TypeVar("T")

#: Rows on their way. The generator yields each exchange that it starts, and is resumed once that has finished.
Transfer = Generator[Exchange, None, T]


class Batch(NamedTuple):
    """One call of a layer, as `Transport.prepare` sees it.

    Attributes:
        chunks: The call's parts, each a `Chunk`.
        ids: The expert ids of all this rank's tokens, `[tokens, k]`.
        in_rounds: Whether the chunks run one at a time to bound memory, so that little should be made in advance.
        foreseen: What `while_counting` has returned for these ids, or else `None`.
    """

    chunks: Sequence[Chunk]
    ids: Tensor
    in_rounds: bool = False
    foreseen: Any = None


class Delivery(NamedTuple):
    """What `Transport.dispatch` has brought to this rank.

    Each token that has an expert on this rank must be delivered exactly once, in any order. Other rows may be there
    too, and are ignored: tokens that have no expert here, and padding whose ids are all -1.

    Attributes:
        rows: The tokens, `[n, hidden]`, in the dtype that they were given in. Any further columns are ignored.
        ids: Each row's expert ids as they were given, `[n, k]`. The ids of other ranks' experts may be replaced by -1.
        gates: Each row's gates as they were given, `[n, k]`.
        handle: Anything that the transport needs again for this chunk. The layer passes it to the other three
            transfers. `MoE` saves the tensors that it holds in tuples, lists and dicts as autograd saves tensors, so
            activation checkpointing frees them.
    """

    rows: Tensor
    ids: Tensor
    gates: Tensor
    handle: Any


class Transport(abc.ABC):
    """Takes tokens to the ranks of their experts, and the experts' results back.

    Subclass it, and pass the class as `DispatchConfig(transport=)`. Each layer makes one instance, with no arguments,
    and keeps it, so it may hold buffers. A copy of the layer gets a new one. On a single rank, none is made.

    A transport only moves rows. Before it is called, the layer has checked the call on all ranks, dropped what exceeds
    a capacity, and renumbered the ids for a placement. After it, the layer orders the rows by expert.

    `dispatch` and `combine` run in the forward pass, and their transposes in the backward pass. These four transfers
    are generators: each starts an exchange on its `network`, and yields it. The layer does other work meanwhile, and
    resumes the generator when the exchange has finished. All ranks make the same calls in the same order. In each call,
    every rank must yield as often as the others do, even with no tokens. No tensor needs a gradient, and autocast
    is off.

    Several calls may await their backward passes at once, so what belongs to a call goes into its handle. A handle may
    serve more than one transfer of a kind, and must not be changed.

    The class attributes say what else a transport can do. An option that needs more is refused, and a default does
    without.

    Attributes:
        supports_chunks: Several of its transfers may be under way at once. A call is then cut into chunks, and may
            overlap with another micro-batch. The layer then keeps the rows that `dispatch` and `combine_backward`
            deliver, so each transfer needs new memory for them. Without this, the layer copies them, and one buffer
            may serve all transfers.
        supports_lending: It follows `network.experts_per_rank`, which may differ from call to call.
        supports_padding: It needs no counts but `chunk.most_tokens`, as `padded=True` and `max_tokens` require. With
            `max_tokens` it must not read the device, if the step is to be captured in a CUDA graph.
        supports_wire_dtype: It narrows rows while they travel, and delivers them in their own dtype again. They travel
            to the experts in `network.wire_dtype`, which for FP8 needs scales, and back in bf16.
        leaves_own_rows: It delivers only other ranks' tokens, and the experts read this rank's where they lie. The
            sums of `ExpertResults` then begin with one for each of this rank's tokens, and the transport adds those to
            what comes back.
    """

    supports_chunks: bool = False
    supports_lending: bool = False
    supports_padding: bool = False
    supports_wire_dtype: bool = False
    leaves_own_rows: bool = False

    def while_counting(self, network: Network, ids: Tensor, length: int, chunks: int) -> Any:
        """May queue work on the device while the host waits for the token counts. By default, it does nothing.

        The layer does not call this in every call, and it must not communicate.

        Args:
            network: The ranks of the group.
            ids: The expert ids of all this rank's tokens, `[tokens, k]`.
            length: The tokens that each chunk is likely to have. The plan may turn out otherwise.
            chunks: The likely number of chunks.

        Returns:
            Anything, which `prepare` finds as `batch.foreseen`.
        """
        return None

    @abc.abstractmethod
    def prepare(self, network: Network, batch: Batch) -> Sequence[Any]:
        """Returns a handle for each of `batch.chunks`, which is whatever `dispatch` needs to size its buffers.

        The backward pass prepares and dispatches again, if the forward pass has kept no rows.
        """

    @abc.abstractmethod
    def dispatch(self, network: Network, handle: Any, tokens: Tensor, ids: Tensor, gates: Tensor) -> Transfer[Delivery]:
        """Sends one chunk's tokens to the ranks of their experts, and returns the `Delivery` for this rank.

        Args:
            network: The ranks of the group.
            handle: The chunk's handle from `prepare`.
            tokens: `[tokens, hidden]`. Ranks have different numbers of tokens, and may have none.
            ids: `[tokens, k]` in int32: each token's distinct experts, with -1 for none.
            gates: `[tokens, k]` in at least fp32: the router's weights, which travel with the tokens.
        """

    @abc.abstractmethod
    def combine(self, network: Network, handle: Any, results: ExpertResults, out: Tensor) -> Transfer[None]:
        """Sends each delivered row's result back, and sums the results of all ranks for each token.

        Args:
            network: The ranks of the group.
            handle: The handle of the chunk's `Delivery`.
            results: Gives a row for each delivered row, in the same order, by `results.sum_into(rows)`.
            out: `[tokens, width]`, to be filled. A token with no expert gets zeros. Under a `Dispatcher`, the width may
                differ from that of the tokens.

        Yields:
            Each exchange that it starts.
        """

    @abc.abstractmethod
    def combine_backward(self, network: Network, handle: Any, grad: Tensor) -> Transfer[Tensor]:
        """Sends `grad`, the gradient of `combine`'s `out`, the way that the tokens went.

        Returns:
            A tensor `[n, width]`, with the gradient for each delivered row, in the same order.
        """

    @abc.abstractmethod
    def dispatch_backward(
        self, network: Network, handle: Any, grads: ExpertResults, out_tokens: Tensor | None, out_gates: Tensor | None
    ) -> Transfer[None]:
        """Sends the gradients of the delivered rows and gates back, and sums them for each token, as `combine` does.

        Args:
            network: The ranks of the group.
            handle: The handle of the chunk's `Delivery`.
            grads: Gives both gradients for each delivered row, by `grads.sum_into(rows, gates)`.
            out_tokens: `[tokens, hidden]`, to be filled. It is `None` on all ranks if none wants this gradient.
            out_gates: `[tokens, k]`, likewise. At least one of the two is given.

        Yields:
            Each exchange that it starts.
        """
