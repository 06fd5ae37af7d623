"""Stand-ins for the layers of a transformers model that has not been converted. They only watch its routes."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.config import DispatchConfig
from ..dispatch.plan import Needs, Plan
from ..dispatch.wire import Wire
from ..distributed.discovery import Model, named
from ..layer.base import ExpertLayer
from ..routing.routing import Routing, distinct_choices


class RoutingProbe(ExpertLayer):
    """`watch` is a forward pre-hook for `experts`, which is called with tokens, their expert ids and their weights."""

    def __init__(self, experts: Any) -> None:
        super().__init__(experts.num_experts, None, DispatchConfig())
        self.experts = experts

    def watch(self, experts: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        x, *rest = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        ids = next((value for value in rest if not value.is_floating_point()), None)
        if ids is None or ids.shape[:-1].numel() != x.shape[:-1].numel():
            raise ValueError(f"{type(experts).__name__} is not given each token's expert ids, so cannot be recorded")
        ids = ids.flatten(0, -2)
        ids, _ = distinct_choices(Routing(ids, torch.ones_like(ids, dtype=torch.float32)))
        needs = Needs(x.requires_grad, experts=any(p.requires_grad for p in experts.parameters()))
        assert self.layout.meter is not None
        plan = Plan([], needs if torch.is_grad_enabled() else Needs())
        self.layout.meter.planned(plan, Wire(x.dtype, x.shape[-1], ids.shape[1], torch.float32), ids, ids.int())


def routing_probes(model: Model) -> dict[str, RoutingProbe]:
    return {
        name: RoutingProbe(module)
        for name, module in named(model, nn.Module)
        if name.rpartition(".")[2] == "experts"
        and isinstance(getattr(module, "num_experts", None), int)
        and len(inspect.signature(module.forward).parameters) >= 3
    }
