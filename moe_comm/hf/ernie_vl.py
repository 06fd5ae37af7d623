"""ERNIE-4.5-VL, whose blocks have one MoE layer for text and another for images.

Its own block skips the second in a batch without images, but a rank must serve its experts to the ranks that have some.
Here both layers always run. Each routes all tokens, and sends only those of its own modality.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.autograd import at_end_of_backward
from .._util.dtensors import local_shard
from ..comm.lockstep import any_flag
from ..layer.base import ExpertLayer
from ..layer.forward import SharedExpert
from ..parallel.discovery import layers, parallelism_of


def route_by_modality(model: nn.Module) -> None:
    """Replaces the `forward` of each block in `model` that has a layer for each modality."""
    blocks: list[Any] = [module for module in model.modules() if "vision_moe" in dict(module.named_children())]
    for block in blocks:
        block.forward = functools.partial(_block_forward, block)
        for part in (block.text_moe, block.vision_moe):
            part.forward = functools.partial(_part_forward, part)
    for module in model.modules() if blocks else ():
        if "layers" in dict(module.named_children()) and layers(module):
            module.register_forward_hook(_after_decoder, with_kwargs=True)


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


@torch.compiler.disable
def _after_decoder(decoder: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    if output[0].requires_grad:
        output[0].register_hook(functools.partial(_before_backward, decoder, kwargs.get("moe_mm_token_type_ids")))


def _before_backward(decoder: nn.Module, token_types: Tensor | None, gradient: Tensor) -> None:
    """Has the layers for images end up without gradients if no rank has an image, as they do in the stock model.

    On zeros, an optimizer would apply momentum and weight decay, and training on text would wear these layers down.
    """
    parts = [module for name, module in decoder.named_modules() if name.endswith("vision_moe")]
    layer, device = layers(parts[0])[0], gradient.device
    # Unless FSDP joins them, replicas may have different numbers of backward passes, and so cannot be asked.
    topology = None if layer.order.fsdp is None else layer.spread_over
    group = layer.layout.hierarchy.flat if topology is None else topology.stage.flat
    had_gradients = not _is_accumulating(layer) and any(p.grad is not None for part in parts for p in part.parameters())

    def drop_zeros() -> None:
        trained = [parameter for part in parts for parameter in part.parameters() if parameter.requires_grad]
        if not trained:
            return
        is_used = had_gradients or _is_accumulating(layer) or (token_types is not None and bool(token_types.any()))
        # An image of a replica, or of an earlier micro-batch, shows only in the values.
        is_used = is_used or any(p.grad is not None and local_shard(p.grad).any() for p in trained)
        if not any_flag(group, "the end of the backward pass of the experts for images", device, is_used):
            for parameter in trained:
                parameter.grad = None

    # DDP and FSDP write gradients in callbacks, and a callback that is queued by another comes after those.
    at_end_of_backward(lambda: at_end_of_backward(drop_zeros))


def _is_accumulating(layer: ExpertLayer) -> bool:
    """Whether replicas have yet to average this step's gradients, of which they must all have the same ones."""
    mark = parallelism_of(layer)
    return mark is not None and mark.averager is not None and mark.averager.has_unreduced_gradients
