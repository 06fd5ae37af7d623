"""A router in which the experts choose their tokens."""

import torch
from torch import Tensor

from .._util.random_draws import Initialiser
from .._util.validation import require_positive_int
from ..pricing.dispatch import capacity
from . import losses
from .base import LinearRouter
from .routing import Routing


class ExpertChoiceRouter(LinearRouter):
    """Each expert takes its `ceil(tokens * top_k / num_experts)` best tokens of the rank's batch, so loads are even.

    **It is not causal**: a token's route depends on later tokens. Do not use it in a model that generates.

    Args:
        hidden_size: The width of a token.
        num_experts: The number of experts over all ranks.
        top_k: The number of experts that a token has on average.
        max_per_token: The most experts that a token keeps, best first. A bound is needed because the ids travel with
            the token. By default, it is `4 * top_k`.
        jitter: In training, multiplies the input by uniform noise within `1 +- jitter`.
        init: Fills the weight, `[experts, hidden]`, in place, as the functions of `torch.nn.init` do.

    Raises:
        ValueError: If a value is out of range, or `top_k` is more than there are experts to choose from.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        max_per_token: int | None = None,
        jitter: float = 0.0,
        init: Initialiser | None = None,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k, jitter, init)
        max_per_token = 4 * top_k if max_per_token is None else max_per_token
        require_positive_int(max_per_token=max_per_token)
        self.max_per_token = min(max_per_token, num_experts)
        self.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None) -> Routing:
        """Takes `x`, `mask` and `expert_ids` as `TopKRouter` does. Returns a `Routing` with k = `max_per_token`."""
        logits, mask = self.logits(x, mask)
        scores = logits.softmax(1)
        if expert_ids is None:
            appeal = scores.detach().nan_to_num(nan=-1.0)  # Masked and non-finite tokens come last.
            if mask is not None:
                appeal = appeal.masked_fill(~mask[:, None], -2.0)
            taken = appeal.topk(capacity(1.0, len(scores), self.top_k, self.num_experts), dim=0).indices
            offers = torch.full_like(appeal, -torch.inf).scatter(0, taken, appeal.gather(0, taken))
            best, expert_ids = offers.topk(self.max_per_token)
            expert_ids = expert_ids.masked_fill(best == -torch.inf, -1)
        return self.routing(expert_ids, losses.scores_of(scores, expert_ids), mask, logits, "softmax")
