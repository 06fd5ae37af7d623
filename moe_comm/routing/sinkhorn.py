"""A router that balances each batch by itself."""

import torch
from torch import Tensor

from .._util.random_draws import Initialiser
from .._util.validation import require_positive_int
from . import losses
from .base import LinearRouter
from .routing import Routing


class SinkhornRouter(LinearRouter):
    """In training, takes the top k of scores that were rescaled until every expert has the same total.

    A token's route then depends on the rest of its rank's batch. Evaluation takes the plain top k. Weights are
    the sigmoid of the logit for `top_k=1`, and the softmax otherwise.

    Args:
        hidden_size: The width of a token.
        num_experts: The number of experts over all ranks.
        top_k: The number of experts for each token.
        iterations: How often the scores are rescaled.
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
        iterations: int = 20,
        jitter: float = 0.0,
        init: Initialiser | None = None,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k, jitter, init)
        require_positive_int(iterations=iterations)
        self.iterations = iterations  # The number is fixed, since a test of convergence would wait for the device.
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        expert_ids: Tensor | None = None,
        chooses_for: Tensor | None = None,
    ) -> Routing:
        """Takes `x`, `mask`, `expert_ids` and `chooses_for` as `TopKRouter` does. Returns a `Routing`."""
        logits, mask = self.logits(x, mask)
        if expert_ids is None or chooses_for is not None:
            preferences = logits.detach()
            if self.training:
                preferences = preferences + self._offsets(preferences, mask)
            own = preferences.topk(self.top_k).indices
            if expert_ids is not None and chooses_for is not None:
                own = own.where(chooses_for[:, None], expert_ids)
            expert_ids = own
        score = "sigmoid" if self.top_k == 1 else "softmax"
        scores = logits.sigmoid() if score == "sigmoid" else logits.softmax(1)
        return self.routing(expert_ids, losses.scores_of(scores, expert_ids), mask, logits, score)

    def _offsets(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Returns what to add to each expert's logits. Masked and non-finite tokens have no say in it."""
        counted = logits.isfinite().all(1)
        if mask is not None:
            counted = counted & mask
        offsets = logits.new_zeros(self.num_experts)
        for _ in range(self.iterations):
            shares = (logits + offsets).log_softmax(1).masked_fill(~counted[:, None], -torch.inf)
            offsets = offsets - shares.logsumexp(0).nan_to_num(neginf=0.0)
        return offsets
