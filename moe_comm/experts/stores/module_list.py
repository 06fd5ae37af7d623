"""Experts that are a list with a module for each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..._util.dtensors import local_shard
from ..._util.random_draws import own_random_state
from ...dispatch.layout import Layout
from .base import ExpertStore

#: The list keeps the name, size and `requires_grad` of each parameter of the other ranks' experts in this attribute.
_DROPPED = "_moe_comm_dropped"


class ModuleListStore(ExpertStore):
    """A list in which the other ranks' experts are None.

    Each expert keeps its number, and so its name in a state dict. Nothing needs converting, with or without FSDP.
    """

    gives_stacks = False
    module: nn.ModuleList

    def for_pass(self, tokens: Tensor) -> None:
        return None

    def modules(self) -> list[nn.Module]:
        held = []
        for expert in self.module:
            if expert is not None:
                held.append(expert)
        return held

    def parameters_over_experts(self) -> list[nn.Parameter]:
        return []

    def _experts_in(self, parameter: Tensor) -> int:
        return self.layout.held_experts

    def values_elsewhere(self, only_trainable: bool) -> int:
        # A parameter of another rank's expert is taken to be frozen or unfrozen together with its namesakes here.
        trains = {name: p.requires_grad for expert in self.modules() for name, p in expert.named_parameters()}
        dropped = vars(self.module).get(_DROPPED, ())
        return sum(size for name, size, trained in dropped if trains.get(name, trained) or not only_trainable)

    def settings(self) -> dict[str, object]:
        return super().settings() if self.layout.ranks == 1 else {}  # Otherwise ranks hold different modules.

    def values_by_name(self, *, of_gradients: bool = False) -> dict[str, Sequence[Tensor]]:
        values: dict[str, list[Tensor]] = {}
        for expert in self.module.children():
            for name, parameter in expert.named_parameters():
                tensor = parameter.grad if of_gradients else parameter
                if tensor is not None:
                    values.setdefault(name, []).extend(self.by_expert(tensor.detach()))
        return dict(values)

    def by_expert(self, tensor: Tensor) -> Sequence[Tensor]:
        return [local_shard(tensor)]

    def check_layout(self, layout: Layout) -> None:
        would_move = self.layer.spread_over is not None and layout.expert_map != self.layout.expert_map
        if would_move or layout.has_redundant_experts:
            raise ValueError(
                f"{layout.name}: experts that are a list of modules can be placed only at the start, "
                "and cannot be redundant"
            )

    def is_on_all_ranks(self) -> bool:
        all_have_parameters = all(list(expert.parameters()) for expert in self.module.children())
        return all_have_parameters and all(self.layout.experts_by_rank)

    def keep_local(self) -> None:
        names = {p: name for expert in self.modules() for name, p in expert.named_parameters()}
        for expert in set(range(self.layout.num_experts)) - set(self.layout.local_experts):
            self.module.register_module(str(expert), None)
        kept = set(self.module.parameters())
        vars(self.module)[_DROPPED] = [(name, p.numel(), p.requires_grad) for p, name in names.items() if p not in kept]

    def draw(self, fill: Callable[[nn.Module], None], device: torch.device) -> None:
        # A rank has only its own experts, so one stream of numbers would give all ranks the same ones.
        seed = int(torch.randint(2**30, (), device="cpu"))
        for number, expert in self.module.named_children():
            with own_random_state(device) as reseed:
                reseed(seed + int(number))
                fill(expert)
