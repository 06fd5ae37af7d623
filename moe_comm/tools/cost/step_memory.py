"""The peak memory of a rank in a training step with AdamW, in bytes."""

from typing import NamedTuple

from ...pricing.experts import MOST_DECODED_BYTES
from .stage import Stage
from .workload import BYTES


class Memory(NamedTuple):
    """The parts of a rank's memory.

    Attributes:
        state: The weights, their gradients and the optimizer's moments.
        working_copies: Weights and gradients that FSDP gathers or autocast casts, and experts that are decoded.
        activations: What the forward passes keep, and what the backward pass works on.
        loading: The weights before the first step, when none of the other parts is there yet.
    """

    state: float
    working_copies: float
    activations: float
    loading: float

    @property
    def peak(self) -> float:
        return max(self.state + self.working_copies + self.activations, self.loading)


def step_memory(stage: Stage) -> Memory:
    return Memory(
        state=_state(stage),
        working_copies=_working_copies(stage),
        activations=_activations(stage),
        loading=_loading(stage),
    )


def _state(stage: Stage) -> float:
    training = stage.job.training
    state = 4 * training.state_bytes * stage.trained_after_sharding
    for part in (stage.dense, stage.experts):
        if part.is_frozen:
            state += part.nbytes / (part.ranks if stage.layout.fsdp else 1)
    return state


def _loading(stage: Stage) -> float:
    if not stage.job.loads_whole or stage.layout.tensor > 1 or stage.layout.pipeline > 1:
        return 0
    training = stage.job.training
    experts = stage.experts.nbytes if training.expert_format else BYTES[training.weights] * stage.experts.total
    return BYTES[training.weights] * stage.dense.total + experts


def _working_copies(stage: Stage) -> float:
    training, experts = stage.job.training, stage.experts
    item_bytes, state_bytes = training.item_bytes, training.state_bytes
    moe_layers = max(stage.moe_layers, 1)
    dense_layer = stage.in_layers / stage.layers
    trained = stage.dense.trained + experts.trained
    trained_in_layer = dense_layer + experts.trained / moe_layers

    copies = 0.0
    if training.expert_format:
        copies += min(MOST_DECODED_BYTES, item_bytes * experts.total / moe_layers)
    if not stage.job.trains:
        return copies + (2 * (item_bytes * dense_layer + experts.nbytes / moe_layers) if stage.layout.fsdp else 0)
    if training.lora_rank:
        # A pass copies the experts' adapters into factors, and keeps those until they have their gradients.
        layers_kept = 1 if training.recomputes else moe_layers * _in_flight(stage)
        copies += item_bytes * experts.trained / moe_layers * (layers_kept + 1)
    else:
        # A gradient exists twice between being computed and being added to the others.
        copies += item_bytes * max(trained_in_layer, stage.job.model.per_embedding / stage.layout.tensor)

    if not stage.layout.fsdp:
        if training.is_mixed:  # Each forward pass keeps the weights that it has cast.
            copies += item_bytes * (stage.dense.trained if training.lora_rank else trained) * _in_flight(stage)
    elif stage.layout.pipeline > 1:
        copies += stage.dense.nbytes + experts.nbytes + state_bytes * trained
    else:
        # The embeddings, a layer and the next one are whole. Two layers' gradients are on their way to be reduced.
        copies += item_bytes * (stage.embeddings + 2 * dense_layer) + 2 * experts.nbytes / moe_layers
        if not training.lora_rank:
            copies += state_bytes * max(2 * trained_in_layer, stage.embeddings)
    return copies


def _in_flight(stage: Stage) -> int:
    """Returns how many micro-batches the first stage has begun and not finished."""
    return min(stage.micro_batches, stage.layout.pipeline)


def _activations(stage: Stage) -> float:
    """Returns what transformers' layers keep without compilation, with attention that keeps no scores."""
    model, training, layout = stage.job.model, stage.job.training, stage.layout
    item_bytes = training.item_bytes
    row = item_bytes * model.hidden

    # All of these are for one token. A norm keeps its input in fp32, the normalised values, and its output.
    norms = model.attention_blocks + 1 if model.attention_blocks >= 1 else 1
    attention = norms * (4 + 2 * item_bytes) * model.hidden + 5 * item_bytes * (model.attention_width or model.hidden)
    if model.experts_only:
        attention = row
    sent_row = item_bytes * model.expert_hidden
    received = sent_row * layout.expert * stage.share_reaching(layout.expert) if model.experts else 0
    inner = item_bytes * (model.matrices - 1)  # A gated block has two inner vectors, and another has one.
    routed = received + inner * stage.expert_rows * model.expert_ffn + 4 * model.experts
    usual_block = 2 * inner * model.dense_ffn + routed
    dense_block = 2 * inner * model.dense_layer_ffn

    # The peak also holds the layer that the backward pass is in, or else the loss.
    in_layer = attention + max(usual_block, dense_block)
    if not stage.job.trains:
        return stage.tokens * max(in_layer, item_bytes * model.vocabulary)
    in_loss = (item_bytes + 12) * model.vocabulary  # These are the logits, their fp32 log-softmax, and two gradients.
    if training.recomputes:
        in_layer *= 2
        kept: float = stage.layers * row
        if training.recompute == "keep-rows":
            kept += stage.moe_layers * (received + sent_row)
    else:
        usual_layers = stage.layers - stage.dense_layers
        kept = stage.layers * attention + usual_layers * usual_block + stage.dense_layers * dense_block

    # In a pipeline, the stage that has the loss keeps one micro-batch, unless its rank also has the first stage.
    kept_by_first = _in_flight(stage) * kept
    kept_by_last = kept_by_first if stage.is_dual_pipe else kept
    return stage.tokens * max(kept_by_first + in_layer, kept_by_last + in_loss)
