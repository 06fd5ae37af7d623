"""The two common forms of a block with a shared expert, reordered so that it runs while the tokens travel."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock


def _with_plain_shared_expert(block: Any, hidden_states: Tensor) -> Tensor:
    _, weights, ids = block.gate(hidden_states)
    tokens = hidden_states.flatten(0, -2)
    return block.experts(tokens, ids, weights, shared=lambda: block.shared_experts(tokens)).view(hidden_states.shape)


def _with_gated_shared_expert(block: Any, hidden_states: Tensor) -> Tensor:
    tokens = hidden_states.flatten(0, -2)
    _, weights, ids = block.gate(tokens)

    def shared() -> Tensor:
        return block.shared_expert_gate(tokens).sigmoid() * block.shared_expert(tokens)

    return block.experts(tokens, ids, weights, shared=shared).view(hidden_states.shape)


# A model of each form, and the names that its forward uses. If transformers changes those, the form is left alone.
_FORMS = (
    (DeepseekV3MoE, "shape gate view experts shared_experts", _with_plain_shared_expert),
    (
        Qwen2MoeSparseMoeBlock,
        "shape view shared_expert gate experts F sigmoid shared_expert_gate reshape",
        _with_gated_shared_expert,
    ),
)


def overlap_shared_expert(block: nn.Module) -> None:
    """Reorders `block` if its forward is, instruction for instruction, that of a known form."""
    for model, names, forward in _FORMS:
        ours, theirs = model.forward.__code__, getattr(block.forward, "__code__", None)
        same_names = theirs is not None and theirs.co_names == tuple(names.split())
        if same_names and all(getattr(ours, part) == getattr(theirs, part) for part in ("co_code", "co_consts")):
            block.forward = functools.partial(forward, block)
