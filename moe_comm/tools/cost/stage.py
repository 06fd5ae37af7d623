"""One rank's share of a step, in the busiest pipeline stage. Its time, traffic and memory all start from this."""

import math
from typing import NamedTuple

from ...pricing.dispatch import share_reaching
from .routes import Skew
from .workload import Job, Strategy


class Parameters(NamedTuple):
    """A rank's dense parameters or its experts', before FSDP shards them.

    Attributes:
        trained: How many train. That is all of them, or else their adapters, if they have any.
        is_frozen: Whether the parameters themselves stay as they are.
        item_bytes: The size of one, as a pass reads it.
        ranks: How many ranks hold the same parameters.
        stride: The distance from one of those ranks to the next.
        shards_trained: Whether FSDP shards those that train. It leaves the adapters of experts whole.
    """

    name: str
    total: float
    trained: float
    is_frozen: bool
    item_bytes: float
    ranks: int
    stride: int
    shards_trained: bool

    @property
    def nbytes(self) -> float:
        return self.total * self.item_bytes

    @property
    def trained_after_sharding(self) -> float:
        return self.trained / self.ranks if self.shards_trained else self.trained


class Stage:
    def __init__(self, job: Job, layout: Strategy, skew: Skew | None = None) -> None:
        model, batch = job.model, job.batch
        self.job = job
        self.layout = layout
        #: What a trace's routes do. Without it, routing is even.
        self.skew = skew
        self.micro_batches = batch.sequences // (layout.data * batch.micro)
        #: A rank's tokens in one micro-batch.
        self.tokens = batch.micro * batch.length / layout.tensor
        self.layers = math.ceil(model.layers / layout.pipeline)
        self.dense_layers = self.layers - math.ceil((model.layers - model.dense_layers) / layout.pipeline)
        self.moe_layers = self.layers - self.dense_layers if model.experts else 0
        self.held_experts = math.ceil(model.experts / layout.expert)
        #: The rows that the rank's experts get for each of its tokens. With more experts than others, it gets more.
        self.expert_rows = model.top_k * self.held_experts * layout.expert / max(model.experts, 1)

        # DualPipeV pairs passes as `accumulate_gradients` does, but its split backward pass would recompute twice.
        can_pair = 1 < layout.pipeline <= min(self.micro_batches, model.layers) // 2 and layout.expert > 1
        self.is_dual_pipe = can_pair and not job.training.recomputes
        # DualPipeV gives a rank the first stage and the last, and so both the embedding and the output layer.
        has_both_ends = (layout.pipeline == 1 and not model.tied_embeddings) or self.is_dual_pipe
        self.embeddings = ((2 if has_both_ends else 1) * model.per_embedding + model.inactive) / layout.tensor
        self.in_layers = model.outside_experts(self.layers, self.dense_layers) / layout.tensor
        self.dense = self._dense_parameters()
        self.experts = self._expert_parameters()

    def _dense_parameters(self) -> Parameters:
        model, layout, training = self.job.model, self.layout, self.job.training
        total = self.in_layers + self.embeddings
        adapters = self.layers * model.attention_adapters(training.dense_lora_rank) / layout.tensor
        is_frozen = bool(training.lora_rank) or not (self.job.trains and training.trains_dense)
        return Parameters(
            name="dense",
            total=total,
            trained=adapters if is_frozen else total,
            is_frozen=is_frozen,
            item_bytes=training.item_bytes,
            ranks=layout.data,
            stride=layout.tensor,
            shards_trained=layout.fsdp,
        )

    def _expert_parameters(self) -> Parameters:
        model, layout, training = self.job.model, self.layout, self.job.training
        redundant_share = self.skew.redundant_share if self.skew else 0
        experts = self.moe_layers * self.held_experts * (1 + redundant_share)
        total = experts * model.per_expert + self.moe_layers * model.inactive_experts / layout.expert
        is_frozen = not (self.job.trains and training.trains_stacks)
        return Parameters(
            name="experts",
            total=total,
            trained=experts * model.expert_adapters(training.experts_lora_rank) if is_frozen else total,
            is_frozen=is_frozen,
            item_bytes=training.expert_bytes,
            ranks=layout.replicas,
            stride=layout.expert,
            shards_trained=layout.fsdp and not is_frozen,
        )

    @property
    def pairs_passes(self) -> bool:
        """Whether a backward pass and the next forward pass take turns."""
        return self.job.trains and (self.layout.pipeline == 1 or self.is_dual_pipe)

    @property
    def trained_after_sharding(self) -> float:
        return self.dense.trained_after_sharding + self.experts.trained_after_sharding

    def share_reaching(self, places: int) -> float:
        """Returns the share of the tokens that go to one of so many ranks or nodes, under even routing."""
        return share_reaching(places, self.job.model.top_k, self.job.model.experts)
