"""The adapter: a layer that lives inside a transformers experts module, and runs that module's own weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._compat.autograd import is_reentrant_first_pass
from .._compat.transformers import gated_activation
from ..dispatch.config import DispatchConfig
from ..dispatch.layout import Layout
from ..experts.weights import AnyActivation, ExpertWeights
from ..layer import compiled
from ..layer.base import ChooseRoutes, ExpertLayer
from ..layer.forward import SharedExpert, forward
from ..layer.tally import count_choices
from ..parallel.routes import steering
from ..routing.base import count_once
from ..routing.losses import expert_counts
from ..routing.notes import RouterNotes
from ..routing.routing import Routing
from .activations import known_activation
from .lora import fit_wrappers, watch_peft
from .padding import Masks, RealTokens
from .peft_saving import before_state_dict
from .router_watch import router_in, score_of, take_logits, watch_logits

#: The name of the experts implementation, and of the layer inside the experts' module.
IMPLEMENTATION = "moe_comm"
_CORRECTION_BIASES = ("e_score_correction_bias", "expert_bias")


def weight_names(module: Any) -> tuple[str, ...]:
    """Returns the names of the stacks in a transformers experts `module`, in the order of `ExpertWeights`."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    if module.has_bias:
        return up, "down_proj", f"{up}_bias", "down_proj_bias"
    return up, "down_proj"


class ExpertsAdapter(ExpertLayer):
    """The layer for the experts in `block`'s `attribute`. It has no parameters, so the model's names stay."""

    peft_may_wrap = True
    makes_its_routing = True
    #: The place of the logits among the router's results, where that is not the first of their shape.
    logits_at: int | None = None
    #: The block that holds the router, once that has been found. In a tuple, it does not become a child of the layer.
    _around_router: tuple[nn.Module, ...] = ()

    def __init__(self, block: nn.Module, attribute: str, dispatch: DispatchConfig) -> None:
        module = getattr(block, attribute)
        up = getattr(module, weight_names(module)[0])
        is_transposed = getattr(module, "is_transposed", self.is_transposed)
        experts, width, hidden = (up.mT if is_transposed else up).shape
        super().__init__(experts, hidden, dispatch)
        self.is_transposed = is_transposed
        # In tuples, these modules do not become children of the layer.
        self._place = block, attribute
        self._unwrapped = (module,)
        self._known = known_activation(self.own_activation(), width, module.has_gate, module)
        # This is not a buffer, which transformers would try to load, and DDP would broadcast.
        self._load = torch.zeros(experts, dtype=torch.int64, device="cpu")
        self.real_tokens = RealTokens()
        self._watch_router_in(block)
        self.register_state_dict_pre_hook(before_state_dict)
        watch_peft()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_peft()  # The model may be unpickled in a process that has never converted one.

    @property
    def block(self) -> nn.Module:
        return self._place[0]

    @property
    def experts(self) -> nn.Module:  # type: ignore[override]
        """The experts' module, with any wrappers that PEFT has put around it."""
        return getattr(*self._place)

    @property
    def unwrapped(self) -> Any:
        """The experts' module of transformers, without wrappers."""
        return self._unwrapped[0]

    def forward(
        self, x: Tensor, ids: Tensor, gates: Tensor, shared: SharedExpert, only: Tensor | None = None
    ) -> Tensor:
        """Returns the experts' result. With the mask `only`, it is zero for all other tokens."""
        masks = self.real_tokens.of(x)
        if only is not None:
            masks = Masks(*(only if mask is None else mask & only for mask in masks))
        counted = None if masks.counted is None else masks.counted.flatten()
        counts = None

        def notes() -> RouterNotes:
            """Counts the choices once, for the tally and for the load. The pass reports a failure to all ranks."""
            nonlocal counts
            if self._is_training_pass() and not torch.compiler.is_compiling():
                counts = count_choices(self.layout, ids.flatten(0, -2), counted)
            return RouterNotes({}, counted=counted, counts=counts)

        out = self.compute(x, ids, gates, masks.computed, shared, notes)
        self.count_load(ids, masks.counted, counts)
        return out

    def compute(
        self,
        x: Tensor,
        ids: Tensor,
        gates: Tensor,
        mask: Tensor | None,
        shared: SharedExpert,
        notes: Callable[[], RouterNotes],
    ) -> Tensor:
        def route() -> Routing:
            routing = Routing(ids.flatten(0, -2), gates.flatten(0, -2))
            routing.notes = notes()
            return routing

        run = compiled.forward if self.compiles_whole() else forward
        return run(self, x, mask, route, shared)

    def _is_training_pass(self) -> bool:
        return self.training and (torch.is_grad_enabled() or is_reentrant_first_pass(if_compiled=True))

    def count_load(self, ids: Tensor, mask: Tensor | None = None, counts: Tensor | None = None) -> None:
        """Adds the choices in `ids` to the load that `update_routers` reads, or their `counts` if those are known."""
        if not self._is_training_pass():
            return
        if self._load.device != ids.device:
            self._load = self._load.to(ids.device)
        if counts is None:
            ids = ids.flatten(0, -2).long()
            if mask is not None:
                ids = ids.where(mask.view(-1, 1), -1)
            counts = expert_counts(ids, self.num_experts)
        count_once(self._load, counts)

    def _watch_router_in(self, block: nn.Module) -> None:
        if (router := router_in(block)) is not None:
            self._around_router = (block,)
            self.framework_score = score_of(router)
            choices, _ = steering.router_sizes(block, self.num_experts)
            watch_logits(router, choices, self.logits_at, is_static=self.dispatch.max_tokens is not None)

    def take_framework_logits(self) -> Tensor | None:
        router = router_in(self._around_router[0]) if self._around_router else None
        return None if router is None else take_logits(router)

    def framework_router(self, model: nn.Module) -> tuple[Tensor, Tensor | None]:
        block = self._block_in(model)
        for name, tensor in (*block.named_buffers(), *block.named_parameters()):
            is_bias = name.endswith(_CORRECTION_BIASES) and tensor.numel() == self.num_experts
            if is_bias and not isinstance(tensor, DTensor):
                return self._load, tensor
        return self._load, None

    def watch_routes(self, model: nn.Module, note: Callable[[Tensor], None]) -> list[RemovableHandle]:
        return steering.watch(self._block_in(model), self, note)

    def steer_routes(self, model: nn.Module, choose: ChooseRoutes) -> list[RemovableHandle]:
        return steering.steer(self._block_in(model), self, choose)

    def router_sizes(self, model: nn.Module) -> tuple[int, int | None]:
        return steering.router_sizes(self._block_in(model), self.num_experts)

    def _block_in(self, model: nn.Module) -> nn.Module:
        """Returns the block in `model` that holds the router beside these experts."""
        return self.block

    def stacked(self) -> ExpertWeights:
        module = self.unwrapped
        up, down, *biases = [getattr(module, name) for name in weight_names(module)]
        if self.is_transposed and self.packings is None:
            up, down = up.mT, down.mT
        return ExpertWeights(up, down, *biases)

    def activation(self) -> AnyActivation:
        return self._known or self.own_activation()

    def own_activation(self) -> Callable[[Tensor], Tensor]:
        """Returns the function that the experts' module applies between its two projections."""
        module = self.unwrapped
        return gated_activation(module) if module.has_gate else module.act_fn

    def set_layout(self, layout: Layout) -> None:
        super().set_layout(layout)
        fit_wrappers(self)


def call_layer(
    module: nn.Module, *args: Tensor, shared: SharedExpert = lambda: None, only: Tensor | None = None, **kwargs: Tensor
) -> Tensor:
    """Calls the layer in `module`. Models name the tokens, ids and gates as they like, but keep them in that order."""
    return getattr(module, IMPLEMENTATION)(*args, *kwargs.values(), shared, only)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, call_layer)
