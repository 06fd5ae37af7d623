"""What every expert-parallel layer does once it has routes, whoever owns its router and its weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..dispatch.all_to_all import dense_rows
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import check_dtype
from ..dispatch.layout import Layout
from ..dispatch.planner import report_failure
from ..distributed.topology import HierarchicalGroup
from ..experts.grouped import AnyActivation, ExpertWeights
from ..kernels import Activation, accumulation_dtype
from ..routing.aux_loss import LatestLoss
from ..routing.base import check_tokens
from ..routing.routing import Routing, check_routing, distinct_choices
from ..torch_compat import autocast_dtype
from . import compiled, eager


class ExpertLayer(nn.Module):
    """The base of `MoE`, and of the layers that `hf.convert` puts into a transformers model."""

    #: Holds every parameter that is sharded by expert, and no other.
    experts: nn.Module

    def __init__(self, num_experts: int, hidden_size: int | None, dispatch: DispatchConfig) -> None:
        super().__init__()
        if not isinstance(dispatch, DispatchConfig):
            raise TypeError(f"dispatch must be a moe_comm.DispatchConfig, not {type(dispatch).__name__}")
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.layout = Layout(num_experts, HierarchicalGroup(), dispatch)
        self.latest_loss = LatestLoss()
        self.label: str | None = None  # Stands for the layer's path in the model, where wrappers may change that.
        self.on_new_parameters: Callable[[ExpertLayer], None] | None = None
        self.register_load_state_dict_post_hook(_announce_new_parameters)

    @property
    def dispatch(self) -> DispatchConfig:
        return self.layout.config

    @property
    def unit(self) -> nn.Module:
        """The smallest module whose forward spans every use of the experts' weights."""
        return self

    @property
    def keeper(self) -> nn.Module:
        """A module whose state dict will hold the experts, however they are wrapped later."""
        return self.experts

    def stacked(self) -> tuple[ExpertWeights, AnyActivation]:
        """The experts as two products and what lies between them, unless they are a list of modules."""
        raise NotImplementedError

    def interleaves_experts(self, parameter: nn.Parameter) -> bool:
        """Whether the experts take turns along `parameter`'s columns. If not, they follow each other in its rows."""
        return False

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        _announce_new_parameters(self)
        return self

    def run(
        self,
        x: Tensor,
        mask: Tensor | None,
        route: Callable[[], Routing],
        shared: eager.Meanwhile,
        instead_of_route: Callable[[], None] | None = None,
    ) -> Tensor:
        """The routed output, plus that of `shared`, which runs while the tokens travel.

        If the call is too faulty to route, `instead_of_route` makes the collectives that other ranks wait in.
        """
        modules = self.experts if isinstance(self.experts, nn.ModuleList) else None
        try:
            check_tokens(x, mask, self.hidden_size)
            tokens = _flatten(x)
            stacked = self._usable_stacks(tokens) if modules is None else None
            instead_of_route = None
            routing = route()
            check_routing(routing, tokens)
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as failure:
            if instead_of_route is not None:
                instead_of_route()
            report_failure(self.layout, failure, next(self.experts.parameters(), x).device)
        ids, weights = distinct_choices(routing, mask)
        weights = self.latest_loss.record(routing.loss, weights.to(accumulation_dtype(tokens.dtype)), self.training)

        if stacked is None:
            local = [expert for expert in modules or () if expert is not None]
            routed, extra = eager.run_modules(self.layout, local, tokens, ids, weights, shared)
        elif self._compiles_whole() and isinstance(stacked[1], Activation):
            routed, extra = compiled.run_static(self.layout, stacked[0], stacked[1], tokens, ids, weights), shared()
        else:
            routed, extra = eager.run_stacked(self.layout, *stacked, tokens, ids, weights, shared)
        routed = routed.view(x.shape)
        return routed if extra is None else routed + extra

    def _compiles_whole(self) -> bool:
        return torch.compiler.is_compiling() and self.layout.config.max_tokens is not None and self.layout.meter is None

    def _usable_stacks(self, tokens: Tensor) -> tuple[ExpertWeights, AnyActivation]:
        weights, activation = self.stacked()
        if isinstance(weights.up, DTensor):
            if weights.up.device_mesh.mesh_dim_names != ("expert",):
                raise TypeError("the experts' weights are DTensors: shard experts with moe_comm.parallelize only")
            weights = weights.map(DTensor.to_local)  # type: ignore[arg-type]
        if weights.up.shape[0] != self.layout.experts_per_rank:
            raise ValueError(
                f"this rank should hold {self.layout.experts_per_rank} experts, but holds {weights.up.shape[0]}"
            )
        if autocast_dtype(tokens.device):
            weights = weights.map(lambda weight: weight.to(tokens.dtype))
        if (weights.up.dtype, weights.up.device) != (tokens.dtype, tokens.device):
            raise ValueError(
                f"x is {tokens.dtype} on {tokens.device}, but the experts are {weights.up.dtype} on "
                f"{weights.up.device}: convert one of them, or use torch.autocast"
            )
        return weights, activation


def _announce_new_parameters(layer: ExpertLayer, *_: object) -> None:
    if layer.on_new_parameters is not None:
        layer.on_new_parameters(layer)


def _flatten(x: Tensor) -> Tensor:
    """`[tokens, hidden]`, in the dtype that the experts compute in."""
    if isinstance(x, DTensor):
        raise TypeError("x is a DTensor, but each rank must bring its own tokens: pass x.to_local()")
    check_dtype(x.dtype)
    dtype = x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype
    return dense_rows(x.reshape(x.shape[:-1].numel(), x.shape[-1]).to(dtype))
