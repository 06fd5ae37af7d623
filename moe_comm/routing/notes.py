"""What a router has computed on its way to a choice, for `routing_health`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import accumulation_dtype
from .scores import scores_and_logs

#: The `score` of another library's router, which may return its logits or their softmax.
UNKNOWN_SCORE = "unknown"
_ROUNDING_OF_SUM = 0.01  # Probabilities in bf16 add up to 1 within this much.


class RouterNotes(NamedTuple):
    """Tensors that the router had at hand anyway. None of them has a graph."""

    losses: dict[str, Tensor]  # by the figure's name
    logits: Tensor | None = None  # [tokens, experts]
    score: str = UNKNOWN_SCORE  # the function that turns the logits into scores
    counted: Tensor | None = None  # [tokens]: the real tokens, if there is padding
    counts: Tensor | None = None  # [experts]: how often the real tokens chose each


def summed_entropy(logits: Tensor, score: str, counted: Tensor | None) -> Tensor:
    """Returns the sum over the `counted` tokens of the entropy of their scores, once those are scaled to sum to 1."""
    logits = logits.to(accumulation_dtype(logits.dtype))
    logs = logits if score in ("softmax", UNKNOWN_SCORE) else scores_and_logs(logits, score)[1]
    probabilities = logs.softmax(1)
    if score == UNKNOWN_SCORE:
        is_softmax = (logits.amin(1) >= 0) & ((logits.sum(1) - 1).abs() < _ROUNDING_OF_SUM)
        if counted is not None:
            is_softmax |= ~counted
        probabilities = logits.where(is_softmax.all(), probabilities)
    terms = torch.special.entr(probabilities)
    return terms.sum() if counted is None else terms.sum(1).where(counted, 0).sum()
