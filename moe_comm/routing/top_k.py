"""The token-choice router."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.autograd import is_recomputing
from .._util.random_draws import Initialiser
from .._util.validation import require_non_negative, require_one_of, require_positive_int
from ..comm.groups import Group
from ..comm.lockstep import check_in_step
from ..kernels import TopK
from ..kernels.interface import SCORES
from . import losses
from .base import LinearRouter, check_tokens
from .notes import RouterNotes
from .quantiles import Margins
from .routing import Routing
from .scores import Scored, score, scores_and_logs


class TopKRouter(LinearRouter):
    """Sends each token to its `top_k` highest-scoring experts.

    Args:
        hidden_size: The width of a token.
        num_experts: The number of experts over all ranks.
        top_k: The number of experts for each token.
        score: The function that turns logits into scores: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`.
        normalize: Whether the weights of a token's experts are scaled to sum to 1. `None` does so when `top_k > 1`,
            since a single weight of 1 would leave the router without a gradient.
        scale: A factor that multiplies the weights.
        groups, top_groups: The experts are split into `groups` contiguous groups, and a token chooses only within its
            best `top_groups`. Groups are ranked by the sum of their two highest scores.
        bias_update_rate: If this is above 0, the router has a `bias` that steers the choice but not the weights.
            `update_routers` moves each expert's bias by this amount towards an even load.
        quantile_balancing: An alternative to `bias_update_rate`, in which `update_routers` sets the bias that would
            have evened out the step's tokens. Until then, the router keeps 4 bytes for each token and expert.
        balance_loss, z_loss: The coefficients of the load-balancing loss and of the router z-loss.
        balance_over: The tokens over which the balance loss measures the load. They are those of the `"micro_batch"`,
            of each `"sequence"`, or of the `"global_batch"`, which means all ranks' tokens since the last
            `update_routers`.
        jitter: In training, multiplies the input by uniform noise within `1 +- jitter`.
        init: Fills the weight, `[experts, hidden]`, in place, as the functions of `torch.nn.init` do.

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
        quantile_balancing: bool = False,
        balance_loss: float = 0.0,
        z_loss: float = 0.0,
        balance_over: str = "micro_batch",
        jitter: float = 0.0,
        init: Initialiser | None = None,
    ) -> None:
        super().__init__(hidden_size, num_experts, top_k, jitter, init)
        require_one_of("score", score, SCORES)
        require_one_of("normalize", normalize, (None, False, True))
        require_one_of("balance_over", balance_over, ("micro_batch", "sequence", "global_batch"))
        require_non_negative(scale=scale, bias_update_rate=bias_update_rate, balance_loss=balance_loss, z_loss=z_loss)
        _check_groups(num_experts, top_k, groups, top_groups)
        require_one_of("quantile_balancing", quantile_balancing, (False, True))
        if quantile_balancing and (bias_update_rate or groups is not None or top_k == num_experts):
            raise ValueError(
                "quantile_balancing sets the bias itself, and ranks all experts together: leave bias_update_rate and "
                "groups out, and keep top_k below num_experts"
            )
        self.score = score
        self.scale = scale
        self.groups, self.top_groups = groups, top_groups
        self.normalize = top_k > 1 if normalize is None else normalize
        self.bias_update_rate = bias_update_rate
        self.balance_loss = balance_loss
        self.z_loss = z_loss
        self.balance_over = balance_over
        self.quantile_balancing = quantile_balancing
        self.margins = Margins() if quantile_balancing else None
        has_bias = bias_update_rate > 0 or quantile_balancing
        self.register_buffer("bias", torch.zeros(num_experts, dtype=torch.float32) if has_bias else None)
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        expert_ids: Tensor | None = None,
        chooses_for: Tensor | None = None,
        counted: Tensor | None = None,
    ) -> Routing:
        """Chooses each token's experts, in at least fp32.

        Args:
            x: The tokens, `[..., hidden]`.
            mask: A bool tensor `[...]` that is true for real tokens. The others get no expert, and count in no loss or
                load.
            expert_ids: Ids `[tokens, k]` to use in place of the router's choice. The weights still come from the
                scores.
            chooses_for: A bool tensor `[tokens]` that is true where the router chooses in spite of `expert_ids`.
            counted: A bool tensor `[...]` that says which of the routed tokens count in losses and loads. By default,
                all do.

        Returns:
            A `Routing` of `[tokens, top_k]`, with the leading dimensions of `x` flattened.

        Raises:
            ValueError: If the shape of `x`, or the shape or dtype of `mask`, does not fit.
        """
        logits, mask = self.logits(x, mask)
        sequences = x.shape[:-2].numel() if self.balance_loss and self.balance_over == "sequence" else 1
        # Scoring computes the balance loss too, unless that takes in other ranks or tells sequences apart.
        is_local = sequences == 1 and self.balance_over != "global_batch" and len(self.sequence_group.ranks) == 1
        rule = TopK(
            top_k=self.top_k,
            score=self.score,
            normalize=self.normalize,
            scale=self.scale,
            groups=self.groups,
            top_groups=self.top_groups,
            counts=bool(self.balance_loss) or self.training,
            sums=bool(self.balance_loss) and not is_local,
            partitions=bool(self.z_loss),
            balance=self.balance_loss if is_local else 0.0,
        )
        scored = totals = score(logits, rule, self.bias, mask, sequences, expert_ids, self.kernels, chooses_for)
        if counted is not None and (rule.counts or rule.partitions):
            check_tokens(x, counted, None)
            mask = counted.flatten() if mask is None else counted.flatten() & mask
            totals = score(logits, rule, self.bias, mask, sequences, expert_ids, self.kernels, chooses_for)
        if self.margins is not None and self.bias is not None and self.is_training_pass():
            scores, _ = scores_and_logs(logits.detach(), self.score)
            self.margins.add(scores, self.bias, self.top_k, mask, self.load)
        counts, global_counts = (None, None) if totals.counts is None else self._count(totals.counts)
        balance, z_loss = self._losses(totals, global_counts, mask, sequences)
        loss, noted = balance, {}
        if balance is not None:
            noted["balance_loss"] = balance.detach()
        if z_loss is not None:
            noted["z_loss"] = z_loss.detach()
            loss = z_loss if balance is None else balance + z_loss
        routing = Routing(scored.ids, scored.gates, loss)
        routing.notes = RouterNotes(noted, logits.detach(), self.score, mask, counts)
        return routing

    def _losses(
        self, scored: Scored, global_counts: Tensor | None, mask: Tensor | None, sequences: int
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the balance loss and the z-loss, with their coefficients, if the router has them."""
        ids, _, counts, sums, partitions, balance = scored
        if sums is None and partitions is None:
            return balance, None
        totals = losses.totals(counts, sums, partitions, mask, sequences, ids.shape[0])
        if self.joins_sequences:
            if not torch.compiler.is_compiling():
                self._check("the loss", self.checked_groups[:1], ids.device)
                self._check(f"the loss of {sequences} split sequences", [self.sequence_group], ids.device)
            totals = losses.over_ranks(totals, sequences, self.sequence_group)
        if totals.sums is not None:
            balance = losses.balance_loss(self.balance_loss, totals, global_counts)
        return balance, None if totals.squares is None else self.z_loss * losses.z_loss(totals, sequences)

    @property
    def has_loss(self) -> bool:
        return bool(self.balance_loss or self.z_loss)

    @property
    def joins_sequences(self) -> bool:
        return self.sequence_group.size > 1 and self.has_loss

    @property
    def load_is_global(self) -> bool:
        return bool(self.balance_loss) and self.balance_over == "global_batch"

    def end_step(self) -> Tensor:
        load = super().end_step()
        if self.bias is not None and self.bias_update_rate:
            self.bias += self.bias_update_rate * (load.sum() - load * self.num_experts).sign()
        return load

    def _count(self, counts: Tensor) -> tuple[Tensor, Tensor | None]:
        """Adds `counts`, `[sequences, experts]`, to the load.

        Returns their sum over the sequences, and the global batch's counts if the loss needs them.
        """
        own = counts[0] if counts.shape[0] == 1 else counts.sum(0)
        if not (self.load_is_global and self.is_training_pass()):
            self.add_load(own)
            return own, None
        of_all = own
        if self.group.size > 1:
            of_all = own.clone()
            if not is_recomputing():
                self._check("the count of the global batch", self.checked_groups, counts.device)
                dist.all_reduce(of_all, group=self.group.process_group)
        self.add_load(of_all)
        return own, self.load[None]

    def _check(self, doing: str, groups: Sequence[Group], device: torch.device) -> None:
        if torch.compiler.is_compiling() or is_recomputing():
            return
        for group in groups:
            check_in_step(group, f"{doing} by {self.title}", device)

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
