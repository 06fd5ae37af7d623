"""The two common forms of a block with a shared expert, reordered so that it runs while the tokens travel."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def _with_plain_shared_expert(block: Any, hidden_states: Tensor) -> Tensor:
    _, gates, ids = block.gate(hidden_states)
    tokens = hidden_states.flatten(0, -2)
    return block.experts(tokens, ids, gates, shared=lambda: block.shared_experts(tokens)).view(hidden_states.shape)


def _with_gated_shared_expert(block: Any, hidden_states: Tensor) -> Tensor:
    tokens = hidden_states.flatten(0, -2)
    _, gates, ids = block.gate(tokens)

    def shared() -> Tensor:
        return block.shared_expert_gate(tokens).sigmoid() * block.shared_expert(tokens)

    return block.experts(tokens, ids, gates, shared=shared).view(hidden_states.shape)


#: The known forms, by the names of a block's children.
_FORMS = {
    frozenset(("gate", "experts", "shared_experts")): _with_plain_shared_expert,
    frozenset(("gate", "experts", "shared_expert", "shared_expert_gate")): _with_gated_shared_expert,
}


def overlap_shared_expert(block: nn.Module, hidden_size: int) -> bool:
    """Reorders `block` if it computes what a known form does. Returns False if a shared expert still runs alone."""
    children = frozenset(name for name, _ in block.named_children())
    form = _FORMS.get(children)
    if form is not None and _computes_the_same(block, form, hidden_size):
        block.forward = functools.partial(form, block)
        return True
    return not any("shared" in name for name in children)


@functools.cache
def warn_of_no_overlap(block_class: str) -> None:
    warnings.warn(
        f"moe_comm does not know the form of {block_class}, so its shared expert will not run while tokens "
        "travel. Results are the same, and steps may be slower.",
        stacklevel=3,
    )


def _computes_the_same(block: nn.Module, form: Callable[[Any, Tensor], Tensor], hidden_size: int) -> bool:
    """Runs the block's `forward` and the `form` on stand-ins for its children, and compares every bit."""
    forward = type(block).forward
    if "forward" in vars(block) or len(inspect.signature(forward).parameters) != 2:
        return False
    noise = torch.randn(2, 8, hidden_size, device="cpu", generator=torch.Generator())
    x = noise * torch.logspace(-2, 4, 8, device="cpu")[:, None]  # Large values show a clamp.
    for training, dtype in itertools.product((True, False), (torch.float32, torch.bfloat16)):
        stand_in = SimpleNamespace(**{**vars(block), **_STAND_INS, "training": training})
        try:
            with torch.random.fork_rng([]), torch.device("cpu"):
                theirs = forward(stand_in, x.to(dtype, copy=True))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # The block needs other parts.
            return False
        ours = form(stand_in, x.to(dtype))
        if not (isinstance(theirs, Tensor) and theirs.dtype == ours.dtype and torch.equal(theirs, ours)):
            return False
    return True


def _gate(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Stands in for a router. Its gates depend on the shape of `x`, since a real one may tell sequences apart."""
    tokens = x.flatten(0, -2)
    return tokens, tokens[:, :2] / 3 + x.dim(), tokens[:, :2].argsort()


def _experts(tokens: Tensor, ids: Tensor, gates: Tensor, shared: Callable[[], Any] = lambda: 0) -> Tensor:
    return tokens * (gates * (ids + 1)).sum(1, keepdim=True) + shared()


_STAND_INS = {
    "gate": _gate,
    "experts": _experts,
    "shared_experts": lambda x: 3 * x.flip(-1),
    "shared_expert": lambda x: 3 * x.flip(-1),
    "shared_expert_gate": lambda x: x[..., :1] / 7,
}
