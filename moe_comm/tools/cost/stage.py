"""One rank's share of a step, in the busiest pipeline stage. Its time, traffic and memory all start from this."""

import math
from typing import NamedTuple

from .workload import Job, Strategy


class Parameters(NamedTuple):
    """Of one kind, on a rank, before FSDP shards them."""

    name: str
    total: float
    trained: float  # all of them, or their adapters
    ranks: int  # that hold the same ones
    stride: int  # from one of those ranks to the next
    shards_trained: bool  # whether FSDP shards those that train. It leaves the adapters of experts whole.


class Stage:
    def __init__(self, job: Job, layout: Strategy) -> None:
        model, batch, rank = job.model, job.batch, job.training.lora_rank
        self.job, self.layout = job, layout
        self.passes = batch.sequences // (layout.data * batch.micro)
        self.tokens = batch.micro * batch.length / layout.tensor  # in a pass
        self.layers = math.ceil(model.layers / layout.pipeline)
        self.dense_layers = self.layers - math.ceil((model.layers - model.dense_layers) / layout.pipeline)
        self.moe_layers = self.layers - self.dense_layers if model.experts else 0
        self.held_experts = math.ceil(model.experts / layout.expert)
        # The rows that the rank's experts get for each of its tokens. With more experts than others, it gets more.
        self.expert_rows = model.top_k * self.held_experts * layout.expert / max(model.experts, 1)

        # DualPipeV pairs passes as `accumulate_gradients` does. It gives a rank two stages, and so both embeddings.
        can_pair = 1 < layout.pipeline <= min(self.passes, model.layers) // 2 and layout.expert > 1
        self.is_dual_pipe = can_pair and not job.training.recomputes  # Its split backward would recompute twice.
        has_both = (layout.pipeline == 1 and not model.tied_embeddings) or self.is_dual_pipe
        self.embeddings = (1 + has_both) * model.per_embedding / layout.tensor
        self.in_layers = model.outside_experts(self.layers, self.dense_layers) / layout.tensor

        dense, experts = self.in_layers + self.embeddings, self.moe_layers * self.held_experts
        on_attention, on_expert = model.adapters(rank or 0)
        trained = self.layers * on_attention / layout.tensor if rank else dense
        self.dense = Parameters("dense", dense, trained, layout.data, layout.tensor, layout.fsdp)
        count, shards = experts * model.per_expert, layout.fsdp and not rank
        trained = experts * on_expert if rank else count
        self.experts = Parameters("experts", count, trained, layout.replicas, layout.expert, shards)

    @property
    def runs_passes_in_turn(self) -> bool:
        """A recomputation would see the next micro-batch's adapters, so passes are then not paired."""
        return bool(self.job.training.lora_rank and self.job.training.recomputes)

    @property
    def trained_after_sharding(self) -> float:
        return sum(part.trained / (part.ranks if part.shards_trained else 1) for part in (self.dense, self.experts))

    def share_for_one_of(self, places: int) -> float:
        """The share of the tokens that choose an expert in one of so many places, under uniform routing."""
        experts, top_k = self.job.model.experts, self.job.model.top_k
        elsewhere = experts - math.ceil(experts / places)
        if top_k > elsewhere:
            return 1.0
        log_choices = [math.lgamma(count + 1) - math.lgamma(count - top_k + 1) for count in (elsewhere, experts)]
        return -math.expm1(log_choices[0] - log_choices[1])
