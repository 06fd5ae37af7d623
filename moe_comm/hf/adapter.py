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
from ..layer.base import ExpertLayer
from ..layer.forward import SharedExpert, forward
from ..routing.base import count_once
from ..routing.losses import expert_counts
from ..routing.routing import Routing
from .activations import known_activation
from .lora import fit_wrapper
from .padding import RealTokens
from .steering import steer

#: The name of the experts implementation, and of the layer in its host.
IMPLEMENTATION = "moe_comm"
_CORRECTION_BIASES = ("e_score_correction_bias", "expert_bias")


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
        self._known = known_activation(_activation(host), width, host.has_gate, host)
        # Not a buffer, which transformers would take for one that it must load, and DDP would broadcast.
        self._load = torch.zeros(experts, dtype=torch.int64, device="cpu")
        self._gathered: dict[str, Tensor] = {}
        self.real_tokens = RealTokens()

    @property
    def experts(self) -> nn.Module:  # type: ignore[override]
        return getattr(*self._place)

    @property
    def state_owner(self) -> nn.Module:
        return self._place[0]

    @property
    def fsdp_unit(self) -> nn.Module:
        return self.experts

    @property
    def host(self) -> Any:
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
        run, masks = compiled.forward if self.compiles_whole() else forward, self.real_tokens.of(x)
        out = run(self, x, masks.computed, lambda: Routing(ids.flatten(0, -2), gates.flatten(0, -2)), shared)
        self.count_load(ids, masks.counted)
        return out

    def count_load(self, ids: Tensor, mask: Tensor | None = None) -> None:
        if self.training and (torch.is_grad_enabled() or is_reentrant_first_pass(if_compiled=True)):
            if self._load.device != ids.device:
                self._load = self._load.to(ids.device)
            ids = ids.flatten(0, -2).long()
            count_once(
                self._load, expert_counts(ids if mask is None else ids.where(mask.view(-1, 1), -1), self.num_experts)
            )

    def hosts_router(self, model: nn.Module) -> tuple[Tensor, Tensor | None]:
        block = self._block_in(model)
        tensors = (*block.named_buffers(), *block.named_parameters())
        biases = (t for name, t in tensors if name.endswith(_CORRECTION_BIASES) and not isinstance(t, DTensor))
        return self._load, next((bias for bias in biases if bias.numel() == self.num_experts), None)

    def watch_routes(self, note: Callable[[Tensor], None]) -> RemovableHandle:
        return self.register_forward_hook(torch.compiler.disable(lambda _, args, __: note(args[1])))

    def steer_routes(self, model: nn.Module, choose: Callable[[Tensor], Tensor | None]) -> list[RemovableHandle]:
        return steer(self._block_in(model), self, choose)

    def _block_in(self, model: nn.Module) -> nn.Module:
        return self._place[0]

    def stacked(self) -> ExpertWeights:
        host = self.host
        up, down, *biases = (getattr(host, name) for name in weight_names(host))
        if host.is_transposed:
            up, down = up.mT, down.mT
        return ExpertWeights(up, down, *biases)

    def activation(self) -> AnyActivation:
        return self._known or _activation(self.host)

    def interleaves_experts(self, parameter: nn.Parameter) -> bool:
        return any(
            parameter is linear.weight for wrapper in self._peft_wrappers() for linear in wrapper.lora_B.values()
        )

    def shared_with_recomputation(self) -> str | None:
        return (
            "the parametrization by which PEFT adds LoRA to the experts"
            if self._peft_wrappers()
            else super().shared_with_recomputation()
        )

    def set_layout(self, layout: Layout) -> None:
        super().set_layout(layout)
        for wrapper in self._peft_wrappers():
            fit_wrapper(wrapper, self)

    def check_wrapper(self, wrapper: nn.Module) -> None:
        if type(wrapper).__name__ == "ModulesToSaveWrapper":
            raise ValueError(
                "PEFT's modules_to_save copies the experts, which cannot then be sharded: put them in "
                "target_parameters, or train without PEFT and freeze the rest with requires_grad_(False)"
            )

    def fsdp_cannot_shard(self) -> list[nn.Parameter]:
        """LoRA's matrices interleave the experts. They are small, and are averaged as under DDP."""
        linears = [linear for own in self._peft_wrappers() for linear in (*own.lora_A.values(), *own.lora_B.values())]
        return [linear.weight for linear in linears]

    def prepare_for_fsdp(self) -> None:
        if self._peft_wrappers():
            self.experts.register_forward_pre_hook(self._show_plain_weights)
            self.experts.register_forward_hook(self._show_gathered_weights, always_call=True)

    def _show_plain_weights(self, *_: object) -> None:
        """PEFT adds its plain tensors to the frozen weights, which FSDP has just gathered as DTensors."""
        for name, weight in list(self.host.named_parameters(recurse=False)):
            self._gathered[name] = weight
            setattr(self.host, name, nn.Parameter(weight.to_local(), False))

    def _show_gathered_weights(self, *_: object) -> None:
        for name in list(self._gathered):
            setattr(self.host, name, self._gathered.pop(name))


def _activation(host: Any) -> Any:
    return gated_activation(host) if host.has_gate else host.act_fn


def _forward(host: nn.Module, *args: Tensor, shared: SharedExpert = lambda: None, **kwargs: Tensor) -> Tensor:
    """Models name the tokens, ids and gates as they like, but keep them in that order."""
    return getattr(host, IMPLEMENTATION)(*args, *kwargs.values(), shared)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
