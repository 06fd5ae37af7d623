"""Stand-ins for the MoE layers of a model that does not use ours. They only watch its routes."""

import fnmatch
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._compat.modes import unseen_by_modes
from ..._compat.pytree import tree_flatten
from ..._util.dtensors import local_shard
from ..._util.validation import require_positive_int
from ...dispatch.config import DispatchConfig
from ...dispatch.plan import Needs, Plan
from ...dispatch.wire import Wire
from ...layer.base import ExpertLayer
from ...parallel.discovery import Model, named, stages
from ...routing.routing import Routing, distinct_choices

#: Where torchtitan, Megatron-Core and transformers keep these numbers in a router.
_NUM_EXPERTS = ("num_experts", "n_routed_experts", "config.num_moe_experts")
_TOP_K = ("top_k", "topk")

L = TypeVar("L", bound=ExpertLayer)


class RoutingProbe(ExpertLayer):
    """Watches `module` for expert ids: in its arguments if it holds the experts, or in its result if it is a router."""

    def __init__(
        self, name: str, module: nn.Module, num_experts: int, is_router: bool, expert_ids: Callable | None = None
    ) -> None:
        super().__init__(num_experts, None, DispatchConfig())
        self._name = name
        self._module = module
        self.is_router = is_router
        self._expert_ids = expert_ids
        self.experts = nn.Module() if is_router else module

    def device_or(self, x: object) -> torch.device:
        return super().device_or(next(self._module.parameters(), x))

    def attach(self) -> RemovableHandle:
        return self._module.register_forward_hook(torch.compiler.disable(self._watch), with_kwargs=True)

    def _watch(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        meter = self.layout.meter
        if meter is None or module is not self._module:  # A copy of the model has the hook too.
            return
        meter.entered()
        with unseen_by_modes():
            x, *rest = _tensors((args, kwargs))
            given = result if self._expert_ids is None else self._expert_ids(result)
            ids = self._ids_among(_tensors(given) if self.is_router else rest, x.shape[:-1].numel())
            ids = distinct_choices(Routing(ids, torch.ones_like(ids, dtype=torch.float32)))[0].int()
        needs = Needs(x.requires_grad, experts=any(p.requires_grad for p in module.parameters()))
        plan = Plan([], needs if torch.is_grad_enabled() else Needs())
        meter.planned(plan, Wire(x.dtype, x.shape[-1], ids.shape[1], torch.float32), ids, ids)
        meter.left()

    def _ids_among(self, tensors: list[Tensor], tokens: int) -> Tensor:
        """Returns `[tokens, k]` ids, from ids or a routing map. Scores would not do, as a bias may steer the choice."""
        found = [t for t in tensors if not t.is_floating_point() and t.dim() > 1 and t.shape[:-1].numel() == tokens]
        if self.is_router and any(t.dtype != torch.bool for t in found):  # torchtitan's gives both ids and a map.
            found = [t for t in found if t.dtype != torch.bool]
        if not self.is_router and not found:
            raise ValueError(f"{self._name!r} is not given each token's expert ids: name the model's routers=")
        if self.is_router and len(found) != 1:
            shapes = ", ".join(f"{t.dtype} {list(t.shape)}" for t in tensors) or "no tensor"
            raise ValueError(
                f"the router {self._name!r} gives {shapes}, and not one tensor of ids for its {tokens} tokens: "
                "pass expert_ids=, a function from the router's result to integers [tokens, k]"
            )
        ids = found[0].flatten(0, -2)
        if not self.is_router:
            return ids.masked_fill(ids == self.num_experts, -1)  # This is how transformers says "no expert".
        if ids.dtype != torch.bool:
            return ids
        top_k = _number(self._module, _TOP_K)
        if ids.shape[1] != self.num_experts or top_k is None:
            raise ValueError(
                f"the routing map of {self._name!r} needs {self.num_experts} columns, and its router a top_k: "
                "pass expert_ids=, a function from the router's result to integers [tokens, k]"
            )
        is_chosen, ids = ids.to(torch.int8).topk(top_k)
        return ids.masked_fill(is_chosen == 0, -1)


def experts_probes(model: Model) -> dict[str, RoutingProbe]:
    """Returns a probe for each experts module of a transformers model, which takes tokens, ids and gates."""
    probes = {}
    for name, module in named(model, nn.Module):
        if name.rpartition(".")[2] != "experts":
            continue
        experts = getattr(module, "num_experts", None)
        if isinstance(experts, int) and len(inspect.signature(module.forward).parameters) >= 3:
            probes[name] = RoutingProbe(name, module, experts, is_router=False)
    return probes


def router_probes(
    model: Model, routers: str | Sequence[str], num_experts: int | None, expert_ids: Callable | None
) -> dict[str, RoutingProbe]:
    """Returns a probe for each outermost module whose name matches one of `routers`."""
    patterns = [routers] if isinstance(routers, str) else list(routers)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"routers must be a module's name, such as '*.feed_forward.router', or a list, not {routers!r}")
    names = [name for name, _ in named(model, nn.Module)]
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            likely = [name for name in names if name.rpartition(".")[2] in ("router", "gate")] or names
            raise ValueError(f"no module is named like routers={pattern!r}. The model has {likely[-3:]}, among others")

    def probes_in(stage: nn.Module) -> dict[str, RoutingProbe]:
        probes = {}
        inside: set[nn.Module] = set()
        for name, module in named(stage, nn.Module):
            if module not in inside and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                experts = _number(module, _NUM_EXPERTS) if num_experts is None else num_experts
                if experts is None:
                    raise ValueError(f"the router {name!r} does not say how many experts it has: pass num_experts=")
                require_positive_int(num_experts=experts)
                probes[_global_name(name, module)] = RoutingProbe(
                    name, module, experts, is_router=True, expert_ids=expert_ids
                )
                inside.update(module.modules())
        return probes

    return over_stages(model, probes_in)


def over_stages(model: Model, find: Callable[[nn.Module], dict[str, L]]) -> dict[str, L]:
    """Joins what `find` gives for each pipeline stage. If stages use the same names, each gets its place in front."""
    found = [find(stage) for stage in stages(model)]
    joined = {name: layer for layers in found for name, layer in layers.items()}
    if len(joined) == sum(map(len, found)):
        return joined
    return {f"{place}.{name}": layer for place, layers in enumerate(found) for name, layer in layers.items()}


def _global_name(name: str, router: nn.Module) -> str:
    """Returns a router's name with its layer's number in the whole model.

    Megatron-Core numbers each pipeline stage's layers from 0, and tells a router its place in the whole from 1.
    """
    number = _number(router, ["layer_number"])
    return name if number is None else re.sub(r"(?<=decoder\.layers\.)\d+", str(number - 1), name, count=1)


def _tensors(tree: Any) -> list[Tensor]:
    leaves = tree_flatten(tree)[0]
    return [local_shard(leaf) for leaf in leaves if isinstance(leaf, Tensor)]


def _number(module: nn.Module, paths: Sequence[str]) -> int | None:
    """Returns the first of the attributes at `paths` that is an integer."""
    for path in paths:
        with suppress(AttributeError, TypeError):
            return operator.index(operator.attrgetter(path)(module))
    return None
