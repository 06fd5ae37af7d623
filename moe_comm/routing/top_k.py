"""The token-choice router."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.lockstep import check_in_step
from ..kernels import TopK
from ..torch_compat import is_recomputing
from ..validation import require_non_negative, require_one_of, require_positive_int
from . import losses
from .base import LinearRouter
from .routing import Routing
from .scores import score


class TopKRouter(LinearRouter):
    """Sends each token to its `top_k` highest-scoring experts.

    Args:
        hidden_size: The width of a token.
        num_experts: Over all ranks.
        top_k: The experts for each token.
        score: `"softmax"` or `"sigmoid"`.
        normalize: Make the chosen weights sum to 1. `None` does so when `top_k > 1`: a single weight of 1
            would leave the router without a gradient.
        scale: Multiplies the weights.
        groups, top_groups: Split the experts into `groups` contiguous groups, and choose only within a token's
            best `top_groups`, ranked by the sum of their two highest scores.
        bias_update_rate: Above 0, a `bias` steers the choice but not the weights, and `update_routers` moves
            it by this much towards an even load.
        balance_loss, z_loss: Coefficients of the two auxiliary losses.
        balance_over: The tokens that the balance loss wants spread evenly: those of a `"micro_batch"`, of each
            `"sequence"`, or of the `"global_batch"`, which is all ranks' since the last `update_routers`.
        jitter: In training, multiplies the input by uniform noise within `1 +- jitter`.

    Raises:
        ValueError: If a value is out of range, or `top_k` is more than there are experts to choose from.
    """

    bias: Tensor | None
    kernels: str | None = None  # `MoE` hands its `DispatchConfig.kernels` down.

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        normalize: bool | None = None,
        scale: float = 1.0,
        groups: int | None = None,
        top_groups: int | None = None,
        bias_update_rate: float = 0.0,
        balance_loss: float = 0.0,
        z_loss: float = 0.0,
        balance_over: str = "micro_batch",
        jitter: float = 0.0,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k, jitter)
        require_one_of("score", score, ("softmax", "sigmoid"))
        require_one_of("normalize", normalize, (None, False, True))
        require_one_of("balance_over", balance_over, ("micro_batch", "sequence", "global_batch"))
        require_non_negative(scale=scale, bias_update_rate=bias_update_rate, balance_loss=balance_loss, z_loss=z_loss)
        _check_groups(num_experts, top_k, groups, top_groups)
        self.score, self.scale, self.groups, self.top_groups = score, scale, groups, top_groups
        self.normalize = top_k > 1 if normalize is None else normalize
        self.bias_update_rate, self.balance_loss, self.z_loss = bias_update_rate, balance_loss, z_loss
        self.balance_over = balance_over
        self.register_buffer("bias", torch.zeros(num_experts, dtype=torch.float32) if bias_update_rate else None)
        self.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None) -> Routing:
        """Chooses each token's experts, in at least fp32.

        Args:
            x: `[..., hidden]`.
            mask: Bool `[...]`, true for real tokens. The others get no expert, and count for nothing.
            expert_ids: `[tokens, k]`, in place of the choice. The weights still come from the scores.

        Returns:
            A `Routing` of `[tokens, top_k]`, with the leading dimensions of `x` flattened.

        Raises:
            ValueError: If the shape of `x`, or the shape or dtype of `mask`, does not fit.
        """
        logits, mask = self.logits(x, mask)
        sequences = x.shape[:-2].numel() if self.balance_loss and self.balance_over == "sequence" else 1
        wanted = bool(self.balance_loss) or self.training, bool(self.balance_loss), bool(self.z_loss)
        rule = TopK(self.top_k, self.score, self.normalize, self.scale, self.groups, self.top_groups, *wanted)
        ids, weights, counts, sums, partitions = score(
            logits, rule, self.bias, mask, sequences, expert_ids, self.kernels
        )

        terms = []
        if counts is not None:
            counts = self._count(counts)
        if counts is not None and sums is not None:
            terms.append(losses.balance_loss(self.balance_loss, sums, counts, mask, logits.shape[0]))
        if partitions is not None:
            terms.append(self.z_loss * losses.z_loss(partitions, mask))
        return Routing(ids, weights, sum(terms[1:], terms[0]) if terms else None)

    @property
    def load_is_global(self) -> bool:
        return bool(self.balance_loss) and self.balance_over == "global_batch"

    def end_step(self) -> Tensor:
        load = super().end_step()
        if self.bias is not None:
            self.bias += self.bias_update_rate * (load.sum() - load * self.num_experts).sign()
        return load

    def _count(self, counts: Tensor) -> Tensor:
        """Adds `[sequences, experts]` to the load, and returns the counts that the balance loss is to use."""
        if not (self.load_is_global and self.is_training_pass()):
            self.add_load(counts[0] if counts.shape[0] == 1 else counts.sum(0))
            return counts
        if self.group.size > 1 and not is_recomputing():
            for group in () if torch.compiler.is_compiling() else self.checked_groups:
                check_in_step(group, f"the count of the global batch by {self.title}", counts.device)
            dist.all_reduce(counts, group=self.group.process_group)
        self.add_load(counts[0])
        return self.load[None]

    @contextmanager
    def while_converting(self) -> Iterator[None]:
        """Keeps the bias in fp32 through `model.bfloat16()`, in which its small steps would vanish."""
        bias = self.bias
        yield
        if bias is not None and self.bias is not None and self.bias.dtype != bias.dtype:
            self.bias = bias.to(self.bias.device)


def _check_groups(num_experts: int, top_k: int, groups: int | None, top_groups: int | None) -> None:
    if groups is None and top_groups is None:
        return
    if groups is None or top_groups is None:
        raise ValueError(f"groups and top_groups go together, but are {groups} and {top_groups}")
    require_positive_int(groups=groups, top_groups=top_groups)
    if num_experts % groups:
        raise ValueError(f"groups={groups} does not divide num_experts={num_experts}")
    if not top_k <= top_groups * (num_experts // groups) <= num_experts:
        raise ValueError(
            f"top_groups={top_groups} must be at most groups={groups}, and hold top_k={top_k} experts "
            f"at {num_experts // groups} a group"
        )
