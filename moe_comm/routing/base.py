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
from .notes import RouterNotes
from .quantiles import Margins
from .routing import Routing


class LinearRouter(ConvertibleModule):
    """The base of the built-in routers, which score tokens by `weight`, `[experts, hidden]`.

    `load` counts each expert's training tokens since the last `update_routers`.
    """

    load: Tensor
    margins: Margins | None = None  # Only quantile balancing keeps these.
    has_ended_a_step = False

    def __init__(self, hidden_size: int, num_experts: int, top_k: int, jitter: float, init: Initialiser | None) -> None:
        super().__init__()
        require_positive_int(hidden_size=hidden_size, num_experts=num_experts, top_k=top_k)
        require_non_negative(jitter=jitter)
        require_callable(init=init)
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} is more than num_experts={num_experts}")
        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.top_k = top_k
        self.jitter = jitter
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))
        self._init = init
        self.register_buffer("load", torch.zeros(num_experts, dtype=torch.int64), persistent=False)
        # `parallelize` sets the next four.
        self.group = Group()  # the ranks whose tokens make up the global batch
        self.sequence_group = Group()  # the ranks that hold the other parts of this rank's sequences
        # The router checks that these groups are in step before it counts with other ranks. The expert-parallel group
        # comes first, since its ranks may be waiting in a layer's check.
        self.checked_groups: tuple[Group, ...] = ()
        self.title = "a router"  # its name in errors
        self.register_load_state_dict_post_hook(_restart_load)

    def reset_parameters(self) -> None:
        fill_matrix(self.weight, self._init)
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    def logits(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the logits `[tokens, experts]` in at least fp32, and the mask as `[tokens]`."""
        check_tokens(x, mask, self.hidden_size)
        tokens = x.flatten(0, -2) if x.dim() > 1 else x[None]
        if mask is not None:
            mask = mask.flatten()
        if self.jitter and self.training:
            # The noise is in fp32, since bf16 cannot tell 1.002 from 1.
            tokens = tokens * torch.empty_like(tokens, dtype=torch.float32).uniform_(1 - self.jitter, 1 + self.jitter)
        return router_logits(tokens, self.weight, mask), mask

    def is_training_pass(self) -> bool:
        return self.training and (torch.is_grad_enabled() or is_reentrant_first_pass(if_compiled=True))

    def add_load(self, counts: Tensor) -> None:
        if self.is_training_pass():
            count_once(self.load, counts)

    def routing(self, ids: Tensor, gates: Tensor, mask: Tensor | None, logits: Tensor, score: str) -> Routing:
        """Counts `ids` as load, and returns the result of a router that has no loss."""
        if mask is not None:
            ids = ids.masked_fill(~mask[:, None], -1)
        self.add_load(expert_counts(ids, self.num_experts))
        routing = Routing(ids, gates)
        routing.notes = RouterNotes({}, logits.detach(), score, mask)
        return routing

    @property
    def has_loss(self) -> bool:
        return False

    @property
    def load_is_global(self) -> bool:
        """Whether `load` counts all ranks' tokens already."""
        return False

    @property
    def joins_sequences(self) -> bool:
        """Whether the router's loss takes in other ranks' parts of each sequence."""
        return False

    def end_step(self) -> Tensor:
        """Returns the load, which the caller has summed over the ranks, and starts it again."""
        self.has_ended_a_step = True
        load = self.load.clone()
        self.load.zero_()
        return load

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}"


def _restart_load(router: LinearRouter, *_: object) -> None:
    """Zeroes the load, which a state dict does not hold, and which has no values after `to_empty` or `assign=True`."""
    if router.load.is_meta:
        router.load = torch.empty_like(router.load, device=router.weight.device)
    router.load.zero_()
    if router.margins is not None:
        router.margins.calls = []


def count_once(load: Tensor, counts: Tensor) -> None:
    """Adds `counts` to `load`, unless this pass is a recomputation."""
    if torch.compiler.is_compiling():
        # A compiled checkpoint saves the load as an input, and would object to a change that did not go through `data`.
        _add_once_op(load.data, counts)
    else:
        _add_once(load, counts)


def _add_once(load: Tensor, counts: Tensor) -> None:
    if not is_in_backward():  # A recomputation must not count its tokens again.
        load.add_(counts)


# An operation decides each time that a compiled graph runs, where a function would decide once, when it is traced.
_add_once_op = torch.library.custom_op("moe_comm::add_once", _add_once, mutates_args=("load",))


def check_tokens(x: Tensor, mask: Tensor | None, hidden_size: int | None) -> None:
    if x.dim() == 0 or (hidden_size is not None and x.shape[-1] != hidden_size):
        raise ValueError(f"x must be [..., hidden_size={hidden_size}], not {list(x.shape)}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:-1]):
        raise ValueError(
            f"mask must be a bool tensor of shape {list(x.shape[:-1])}, true for real tokens, "
            f"not {mask.dtype} of shape {list(mask.shape)}"
        )
