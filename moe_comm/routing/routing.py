"""What a router returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._compat.pytree import register_pytree_node
from ..kernels import accumulation_dtype, routing_kernels
from .notes import RouterNotes


@dataclass
class Routing:
    """What a router returns: each token's experts, and how much each of them counts.

    The layer checks it, and raises a `ValueError` if the shapes, dtypes or ids do not fit.

    Args:
        expert_ids: Integers `[tokens, k]`, where -1 means no expert. An id that is repeated in a row counts once,
            with its weights added.
        weights: Floats `[tokens, k]`, which multiply the experts' results.
        loss: A scalar for `aux_loss` to collect, if the router has one.
    """

    expert_ids: Tensor
    weights: Tensor
    loss: Tensor | None = None
    # Only this package's routers set this. It has no annotation, so it is no field, and an edited copy lacks it.
    notes = cast(RouterNotes | None, None)


# FSDP and compiled graphs look for a module's output tensors by flattening it.
register_pytree_node(
    Routing,
    lambda routing: ([routing.expert_ids, routing.weights, routing.loss], None),
    lambda fields, _: Routing(*fields),
    serialized_type_name="moe_comm.Routing",
)


class GivenRoutes(NamedTuple):
    """The experts that a router is to take in one pass."""

    ids: Tensor  # [tokens, k]
    has_gaps: bool  # whether some tokens are known to have no route


def missing_routes(ids: Tensor) -> Tensor:
    """Returns `[tokens]`, which is true where `ids` are all -1, or name expert 0 several times and no other."""
    is_missing = (ids < 0).all(1)
    return is_missing if ids.shape[1] == 1 else is_missing | (ids == 0).all(1)


def check_routing(routing: Routing, tokens: Tensor | None = None) -> None:
    """Checks shapes and types, also against `[tokens, hidden]` if given. The ids' range is checked later."""
    if not isinstance(routing, Routing):
        raise TypeError(f"expected a moe_comm.Routing, got {type(routing).__name__}")
    ids, weights = routing.expert_ids, routing.weights
    if ids.dim() != 2 or ids.shape != weights.shape or ids.shape[1] == 0:
        raise ValueError(
            "expert_ids and weights must both be [tokens, k] with k >= 1, "
            f"not {list(ids.shape)} and {list(weights.shape)}"
        )
    if ids.is_floating_point() or ids.dtype == torch.bool or not weights.is_floating_point():
        raise ValueError(f"expert_ids must be integers and weights floats, not {ids.dtype} and {weights.dtype}")
    if tokens is not None and tokens.shape[0] != ids.shape[0]:
        raise ValueError(f"the routing is for {ids.shape[0]} tokens, but there are {tokens.shape[0]}")
    if weights.device != ids.device or (tokens is not None and tokens.device != ids.device):
        devices = [tensor.device for tensor in (ids, weights, tokens) if tensor is not None]
        raise ValueError(f"expert_ids, weights and tokens must be on one device, not on {devices}")


def notes_of(routing: Routing, is_unedited: bool) -> RouterNotes:
    """Returns the router's notes with its whole loss, and without what a hook's edit may have made untrue."""
    notes = routing.notes
    if notes is None or (notes.logits is not None and len(notes.logits) != len(routing.expert_ids)):
        notes = RouterNotes({})
    losses = notes.losses if routing.loss is None else {**notes.losses, "router_loss": routing.loss.detach()}
    return RouterNotes(losses, notes.logits, notes.score, notes.counted, notes.counts if is_unedited else None)


def distinct_choices(routing: Routing, mask: Tensor | None = None, kernels: str | None = None) -> tuple[Tensor, Tensor]:
    """Returns the ids, with -1 for repeats and masked tokens, and the gates in at least fp32, with repeats' added."""
    if (fused := routing_kernels(kernels, routing.weights)) is not None:
        return _Distinct.apply(routing.expert_ids, routing.weights, mask, fused)
    ids = routing.expert_ids.long()
    gates = routing.weights.to(accumulation_dtype(routing.weights.dtype))
    if mask is not None:
        ids = ids.masked_fill(~mask.reshape(-1, 1), -1)
    if ids.shape[1] == 1:
        return ids, gates
    same = ids[:, :, None] == ids[:, None, :]
    is_repeat = same.tril(-1).any(2)
    return ids.masked_fill(is_repeat, -1), torch.where(same, gates[:, None, :], 0).sum(2)


class _Distinct(torch.autograd.Function):
    """Does what `distinct_choices` does, in one kernel."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, gates: Tensor, mask: Tensor | None, kernels: Any) -> tuple[Tensor, Tensor]:
        ids, gates, firsts = kernels.distinct(ids, gates, mask)
        ctx.save_for_backward(firsts)
        ctx.set_materialize_grads(False)
        return ids, gates

    @staticmethod
    def backward(ctx: Any, _: None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            (firsts,) = ctx.saved_tensors  # For each choice, this is where its expert first comes in the row.
            grad = grad.gather(1, firsts)
        return None, grad, None, None
