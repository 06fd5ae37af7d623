"""What the built-in routers have in common: a projection, input jitter and a load counter."""

import torch
from torch import Tensor, nn

from .._compat.autograd import is_in_backward, is_reentrant_first_pass
from .._compat.modules import ConvertibleModule
from .._util.random_draws import Initialiser, fill_matrix
from .._util.validation import require_callable, require_non_negative, require_positive_int
from ..comm.groups import Group
from .logits import router_logits
from .losses import expert_counts
from .quantiles import Margins
from .routing import Routing


class LinearRouter(ConvertibleModule):
    """Scores tokens by `weight`, `[experts, hidden]`.

    `load` counts each expert's training tokens since the last `update_routers`.
    """

    load: Tensor
    margins: Margins | None = None  # under quantile balancing

    def __init__(self, hidden_size: int, num_experts: int, top_k: int, jitter: float, init: Initialiser | None) -> None:
        super().__init__()
        require_positive_int(hidden_size=hidden_size, num_experts=num_experts, top_k=top_k)
        require_non_negative(jitter=jitter)
        require_callable(init=init)
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}")
        self.hidden_size, self.num_experts, self.top_k, self.jitter = hidden_size, num_experts, top_k, jitter
        self.weight, self._init = nn.Parameter(torch.empty(num_experts, hidden_size)), init
        self.register_buffer("load", torch.zeros(num_experts, dtype=torch.int64), persistent=False)
        self.group = Group()  # The ranks whose tokens make up the global batch. `parallelize` sets it.
        self.sequence_group = Group()  # Those that hold the other parts of this rank's sequences.
        # Before it counts with those, it checks that they are in step: first the ones that may be in a layer's check.
        self.checked_groups: tuple[Group, ...] = ()
        self.title = "a router"  # for errors
        self.register_load_state_dict_post_hook(_restart_load)

    def reset_parameters(self) -> None:
        fill_matrix(self.weight, self._init)
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    def logits(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Logits `[tokens, experts]` in at least fp32, and the mask as `[tokens]`."""
        check_tokens(x, mask, self.hidden_size)
        tokens, mask = x.flatten(0, -2) if x.dim() > 1 else x[None], None if mask is None else mask.flatten()
        if self.jitter and self.training:
            # In fp32, since bf16 cannot tell 1.002 from 1.
            tokens = tokens * torch.empty_like(tokens, dtype=torch.float32).uniform_(1 - self.jitter, 1 + self.jitter)
        return router_logits(tokens, self.weight, mask), mask

    def is_training_pass(self) -> bool:
        return self.training and (torch.is_grad_enabled() or is_reentrant_first_pass(if_compiled=True))

    def add_load(self, counts: Tensor) -> None:
        if self.is_training_pass():
            count_once(self.load, counts)

    def routing(self, ids: Tensor, weights: Tensor, mask: Tensor | None) -> Routing:
        """The result of a router that has no loss. Counts it as load."""
        if mask is not None:
            ids = ids.masked_fill(~mask[:, None], -1)
        self.add_load(expert_counts(ids, self.num_experts))
        return Routing(ids, weights)

    @property
    def has_loss(self) -> bool:
        return False

    @property
    def load_is_global(self) -> bool:
        """Whether `load` counts all ranks' tokens already."""
        return False

    @property
    def joins_sequences(self) -> bool:
        """Whether its loss takes in other ranks' parts of each sequence."""
        return False

    def end_step(self) -> Tensor:
        """Returns the load, which the caller has summed over the ranks, and starts it again."""
        load = self.load.clone()
        self.load.zero_()
        return load

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}"


def _restart_load(router: LinearRouter, *_: object) -> None:
    """The load is not saved, and after `to_empty` or `assign=True` it has no values."""
    if router.load.is_meta:
        router.load = torch.empty_like(router.load, device=router.weight.device)
    router.load.zero_()
    if router.margins is not None:
        router.margins.calls = []


def count_once(load: Tensor, counts: Tensor) -> None:
    # Through `data`: a compiled checkpoint saves the load as an input, and would object to the change.
    _add_once_op(load.data, counts) if torch.compiler.is_compiling() else _add_once(load, counts)


def _add_once(load: Tensor, counts: Tensor) -> None:
    if not is_in_backward():  # A recomputation must not count its tokens again.
        load.add_(counts)


# As an operation, it decides each time that a compiled graph runs, and not once when it is traced.
_add_once_op = torch.library.custom_op("moe_comm::add_once", _add_once, mutates_args=("load",))


def check_tokens(x: Tensor, mask: Tensor | None, hidden_size: int | None) -> None:
    if x.dim() == 0 or (hidden_size is not None and x.shape[-1] != hidden_size):
        raise ValueError(f"x must be [..., hidden_size={hidden_size}], not {list(x.shape)}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:-1]):
        raise ValueError(
            f"mask must be a bool tensor of shape {list(x.shape[:-1])}, true for real tokens, "
            f"not {mask.dtype} of shape {list(mask.shape)}"
        )
