"""ERNIE-4.5-VL, whose blocks have one MoE layer for text and another for images.

Its own block skips the second in a batch without images, but a rank must serve its experts to the ranks that have some.
Here both layers always run. Each routes all tokens, and sends only those of its own modality.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..layer.forward import SharedExpert


def route_by_modality(model: nn.Module) -> None:
    """Replaces the `forward` of each block in `model` that has a layer for each modality."""
    blocks: list[Any] = [module for module in model.modules() if "vision_moe" in dict(module.named_children())]
    for block in blocks:
        block.forward = functools.partial(_block_forward, block)
        for part in (block.text_moe, block.vision_moe):
            part.forward = functools.partial(_part_forward, part)


def _block_forward(
    block: Any, hidden_states: Tensor, moe_mm_token_type_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.flatten(0, -2)
    if moe_mm_token_type_ids is None:
        is_vision = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
    else:
        is_vision = moe_mm_token_type_ids.flatten().bool()

    def shared() -> Tensor | None:
        return None if block.shared_experts is None else block.shared_experts(tokens)

    of_text, text_logits = block.text_moe(tokens, ~is_vision, shared)
    of_vision, vision_logits = block.vision_moe(tokens, is_vision, lambda: None)
    logits = torch.where(is_vision[:, None], vision_logits, text_logits)
    return (of_text + of_vision).view(hidden_states.shape), logits


def _part_forward(part: Any, tokens: Tensor, only: Tensor, shared: SharedExpert) -> tuple[Tensor, Tensor]:
    logits, gates, ids = part.gate(tokens)
    return part.experts(tokens, ids, gates, shared=shared, only=only), logits
