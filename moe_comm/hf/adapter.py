"""The adapter: a layer that lives inside a transformers experts module, and runs that module's own weights."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..dispatch.config import DispatchConfig
from ..dispatch.layout import Layout
from ..experts.weights import AnyActivation, ExpertWeights
from ..layer import compiled
from ..layer.base import ExpertLayer
from ..layer.forward import SharedExpert, forward
from ..routing.routing import Routing
from .activations import known_activation
from .compat import gated_activation

#: The name of the experts implementation, and of the layer in its host.
IMPLEMENTATION = "moe_comm"


def weight_names(host: Any) -> tuple[str, ...]:
    """In the order of `ExpertWeights`."""
    matrices = ("gate_up_proj" if host.has_gate else "up_proj", "down_proj")
    return (*matrices, *(f"{name}_bias" for name in matrices if host.has_bias))


class ExpertsAdapter(ExpertLayer):
    """Has no parameters, so the model's names stay. It finds its host through the block, since PEFT wraps hosts."""

    def __init__(self, block: nn.Module, attribute: str, dispatch: DispatchConfig) -> None:
        host = getattr(block, attribute)
        up = getattr(host, weight_names(host)[0])
        experts, width, hidden = (up.mT if host.is_transposed else up).shape
        super().__init__(experts, hidden, dispatch)
        self._place = block, attribute  # In a tuple, the block does not become a child.
        self._known = known_activation(_activation(host), width, host.has_gate)

    @property
    def experts(self) -> nn.Module:  # type: ignore[override]
        return getattr(*self._place)

    @property
    def state_owner(self) -> nn.Module:
        return self._place[0]

    @property
    def fsdp_unit(self) -> Any:
        wrappers = self._peft_wrappers()
        return wrappers[-1].base_layer if wrappers else self.experts

    def _peft_wrappers(self) -> list[Any]:
        """PEFT's wrappers around the host, from the outside in."""
        wrappers, module = [], self.experts
        while (inner := getattr(module, "base_layer", None)) is not None:
            wrappers.append(module)
            module = inner
        return wrappers

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor, shared: SharedExpert) -> Tensor:
        run = compiled.forward if self.compiles_whole() else forward
        return run(self, x, None, lambda: Routing(ids.flatten(0, -2), gates.flatten(0, -2)), shared)

    def stacked(self) -> ExpertWeights:
        host = self.fsdp_unit
        up, down, *biases = (getattr(host, name) for name in weight_names(host))
        if host.is_transposed:
            up, down = up.mT, down.mT
        return ExpertWeights(up, down, *biases)

    def activation(self) -> AnyActivation:
        return self._known or _activation(self.fsdp_unit)

    def interleaves_experts(self, parameter: nn.Parameter) -> bool:
        return any(
            parameter is linear.weight for wrapper in self._peft_wrappers() for linear in wrapper.lora_B.values()
        )

    def shared_with_recomputation(self) -> str | None:
        return "the parametrization by which PEFT adds LoRA to the experts" if self._peft_wrappers() else None

    def set_layout(self, layout: Layout) -> None:
        super().set_layout(layout)
        for wrapper in self._peft_wrappers():
            wrapper.num_experts = layout.experts_per_rank
            # PEFT takes a single expert for a plain Linear, whose matrix may lie the other way round.
            wrapper.fan_in_fan_out = layout.experts_per_rank == 1 and self.fsdp_unit.is_transposed


def _activation(host: Any) -> Any:
    return gated_activation(host) if host.has_gate else host.act_fn


def _forward(host: nn.Module, *args: Tensor, shared: SharedExpert = lambda: None, **kwargs: Tensor) -> Tensor:
    """Models name the tokens, ids and gates as they like, but keep them in that order."""
    return getattr(host, IMPLEMENTATION)(*args, *kwargs.values(), shared)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
