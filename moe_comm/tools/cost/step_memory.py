"""The peak memory of a rank in a training step with AdamW, in bytes."""

from typing import NamedTuple

from .stage import Stage
from .workload import BYTES


class Memory(NamedTuple):
    state: float  # weights, gradients and the optimizer's moments
    working_copies: float  # of weights and gradients: gathered by FSDP, cast for autocast, or merged with adapters
    activations: float
    loading: float  # before the first step, when none of the others is there yet

    @property
    def peak(self) -> float:
        return max(self.state + self.working_copies + self.activations, self.loading)


def step_memory(stage: Stage) -> Memory:
    job, parts = stage.job, (stage.dense, stage.experts)
    item = job.training.item_bytes
    state = 4 * job.training.state_bytes * stage.trained_after_sharding
    if job.training.lora_rank:
        state += item * sum(part.total / (part.ranks if stage.layout.fsdp else 1) for part in parts)
    loads_whole = job.loads_whole and stage.layout.tensor == stage.layout.pipeline == 1
    loading = loads_whole * BYTES[job.training.weights] * sum(part.total for part in parts)
    return Memory(state, _working_copies(stage), _activations(stage), loading)


def _working_copies(stage: Stage) -> float:
    training, whole = stage.job.training, stage.dense.total + stage.experts.total
    item, state, trained = training.item_bytes, training.state_bytes, stage.dense.trained + stage.experts.trained
    stack = stage.experts.total / max(stage.moe_layers, 1)
    layer = stage.in_layers / stage.layers + stack
    if training.lora_rank:
        # PEFT adds the adapters' product to a rank's whole stack of experts. Backward needs the sum, and forms its
        # gradient.
        stacks = min(stage.moe_layers, 1) if training.recomputes else stage.moe_layers * _passes_in_flight(stage)
        copies = item * stack * (stacks + 2)
    else:  # The gradient that is being computed, before it is added to the others.
        copies = item * max(layer, stage.job.model.per_embedding / stage.layout.tensor)
    if not stage.layout.fsdp:  # Each pass keeps the weights that it has cast.
        return copies + training.is_mixed * item * trained * _passes_in_flight(stage)
    if stage.layout.pipeline > 1:
        return copies + item * whole + state * trained
    # The embeddings, a layer and the next one are whole. Two layers' gradients are on their way to be reduced.
    reduced = 0 if training.lora_rank else state * max(2 * layer, stage.embeddings)
    return copies + item * (stage.embeddings + 2 * layer) + reduced


def _passes_in_flight(stage: Stage) -> int:
    return min(stage.passes, stage.layout.pipeline)


def _activations(stage: Stage) -> float:
    """As transformers' layers keep them without compilation, with attention that keeps no scores."""
    model, training, layout = stage.job.model, stage.job.training, stage.layout
    item = training.item_bytes
    # For one token. A norm keeps its input in fp32, the normalised values, and its output for the next projection.
    attention = 2 * (4 + 2 * item) * model.hidden + 5 * item * (model.attention_width or model.hidden)
    received = item * model.hidden * layout.expert * stage.share_for_one_of(layout.expert) if model.experts else 0
    experts = received + item * stage.expert_rows * 2 * model.expert_ffn + 4 * model.experts
    usual, dense = 4 * item * model.dense_ffn + experts, 4 * item * model.dense_layer_ffn
    kept = stage.layers * attention + (stage.layers - stage.dense_layers) * usual + stage.dense_layers * dense
    one_layer = attention + max(usual, dense)
    if training.recomputes:
        rows = stage.moe_layers * (received + item * model.hidden) if training.recompute == "keep-rows" else 0
        kept = stage.layers * item * model.hidden + rows

    # On top of that comes the layer that backward is in, or the loss: the logits, and in fp32 their log-softmax and
    # two gradients. In a pipeline, the stage that has the loss keeps one micro-batch, unless it is also the first.
    in_layer, in_loss = (1 + training.recomputes) * one_layer, (item + 12) * model.vocabulary
    first = _passes_in_flight(stage) * kept
    return stage.tokens * max(first + in_layer, (first if stage.is_dual_pipe else kept) + in_loss)
