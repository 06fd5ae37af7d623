"""Llama 4, whose experts lack transformers' interface, and whose gates multiply an expert's input, not its result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.config import DispatchConfig
from ..layer.forward import SharedExpert
from ..routing.notes import RouterNotes
from .adapter import ExpertsAdapter, call_layer


class Llama4Adapter(ExpertsAdapter):
    """The layer for Llama 4's experts. A token travels once for each of its experts, already multiplied by its gate."""

    is_transposed = True
    logits_at = 1

    def compute(
        self,
        x: Tensor,
        ids: Tensor,
        gates: Tensor,
        mask: Tensor | None,
        shared: SharedExpert,
        notes: Callable[[], RouterNotes],
    ) -> Tensor:
        top_k = ids.shape[1]
        rows = x[:, None] * gates[..., None]
        row_ids = ids[..., None]
        ones = torch.ones_like(row_ids, dtype=torch.float32)
        row_mask = None if mask is None else mask[:, None].expand(-1, top_k)
        # The shared expert has one result for each token and not for each row, so the pass cannot add it.
        of_shared: list[Any] = []
        results = super().compute(rows, row_ids, ones, row_mask, lambda: of_shared.append(shared()), notes)
        out = results.squeeze(1) if top_k == 1 else results.sum(1)
        return out + of_shared[0]

    def own_activation(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(_gated, self.unwrapped.act_fn)


def describe_llama4(experts: Any) -> None:
    """Gives the `experts` the attributes by which the interface names their stacks.

    They must not get `is_transposed`. PEFT would read it, and lay out their adapters otherwise than in a stock model.
    """
    experts.has_gate = True
    experts.has_bias = False


def convert_llama4(block: nn.Module, attribute: str, dispatch: DispatchConfig) -> ExpertsAdapter:
    """Returns a layer for the experts in `block`'s `attribute`, and has the block call it."""
    layer = Llama4Adapter(block, attribute, dispatch)
    layer.unwrapped.forward = functools.partial(call_layer, layer.unwrapped)
    block.forward = functools.partial(_block_forward, block)
    return layer


def _block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.flatten(0, -2)
    scores, logits = block.router(tokens)
    # The router keeps its choice to itself. Its scores cannot tell it, since a chosen one may have rounded to zero.
    ids = logits.detach().topk(block.router.top_k, dim=1).indices
    return block.experts(tokens, ids, scores.gather(1, ids), shared=lambda: block.shared_expert(tokens)), logits


def _gated(function: Callable[[Tensor], Tensor], projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return function(gate) * up
