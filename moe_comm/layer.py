"""The Mixture-of-Experts layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .dispatch.config import DispatchConfig
from .dispatch.counts import check_dtype
from .dispatch.layout import Layout
from .dispatch.planner import report_failure
from .dispatch.trip import dense_rows
from .execution import compiled, eager
from .experts.compute import ExpertWeights
from .experts.modules import ACTIVATIONS, Experts
from .kernels import accumulation_dtype
from .routing.aux_loss import LatestLoss
from .routing.base import check_tokens
from .routing.routing import Routing, check_routing, distinct_choices
from .topology import Teams
from .torch_state import autocast_dtype


class MoE(nn.Module):
    """Routes each token to some experts, and sums their weighted results and the shared expert's.

    Args:
        router: Any module that is called as `router(x, mask=None)` and returns a `Routing`.
        experts: `Experts`, or a list with any module for each expert.
        shared_expert: Any module. It sees every token, while the routed ones are on the wire.
        dispatch: How tokens travel.

    It works as it is in one process. `parallelize` spreads its experts over the ranks.
    """

    def __init__(
        self,
        router: nn.Module,
        experts: Experts | nn.ModuleList | Sequence[nn.Module],
        shared_expert: nn.Module | None = None,
        dispatch: DispatchConfig = DispatchConfig(),
    ) -> None:
        super().__init__()
        if isinstance(experts, list | tuple):
            experts = nn.ModuleList(experts)
        if not isinstance(experts, Experts | nn.ModuleList) or (isinstance(experts, nn.ModuleList) and not experts):
            raise TypeError(f"experts must be a moe_comm.Experts or a list of modules, not {experts!r}")
        if not isinstance(dispatch, DispatchConfig):
            raise TypeError(f"dispatch must be a moe_comm.DispatchConfig, not {type(dispatch).__name__}")
        self.router, self.experts, self.shared_expert = router, experts, shared_expert
        self.num_experts = experts.num_experts if isinstance(experts, Experts) else len(experts)
        self.hidden_size = experts.hidden_size if isinstance(experts, Experts) else None
        for field in ("num_experts", "hidden_size"):
            ours, routers = getattr(self, field), getattr(router, field, None)
            if None not in (ours, routers) and ours != routers:
                raise ValueError(f"{field} is {routers} in the router but {ours} in the experts")
        self.layout = Layout(self.num_experts, Teams(), dispatch)
        self.latest_loss = LatestLoss()

    @property
    def dispatch(self) -> DispatchConfig:
        return self.layout.config

    def forward(self, x: Tensor, *, mask: Tensor | None = None, routing: Routing | None = None) -> Tensor:
        """`x` is `[..., hidden]`. `mask` is true for real tokens. `routing` stands in for the router."""
        try:
            check_tokens(x, mask, self.hidden_size)
            tokens = self._flatten(x)
            stacked = self._stacked_weights(tokens) if isinstance(self.experts, Experts) else None
            if routing is None:
                routing = self.router(x, mask=mask)
            check_routing(routing, tokens)
        except (TypeError, ValueError, IndexError, RuntimeError) as failure:
            report_failure(self.layout, failure, x.device)
        ids, weights = distinct_choices(routing, mask)
        weights = self.latest_loss.record(routing.loss, weights.to(accumulation_dtype(tokens.dtype)))

        def run_shared() -> Tensor | None:
            return None if self.shared_expert is None else self.shared_expert(x)

        if isinstance(self.experts, nn.ModuleList):
            local = [expert for expert in self.experts if expert is not None]
            routed, shared = eager.run_modules(self.layout, local, tokens, ids, weights, run_shared)
        else:
            assert stacked is not None
            arguments = (self.layout, stacked, ACTIVATIONS[self.experts.activation], tokens, ids, weights)
            if torch.compiler.is_compiling() and self.layout.config.max_tokens is not None:
                routed, shared = compiled.run_static(*arguments), run_shared()
            else:
                routed, shared = eager.run_stacked(*arguments, run_shared)
        routed = routed.view(x.shape)
        return routed if shared is None else routed + shared

    def _flatten(self, x: Tensor) -> Tensor:
        """`[tokens, hidden]`, in the dtype that the experts compute in."""
        if isinstance(x, DTensor):
            raise TypeError("x is a DTensor, but each rank must bring its own tokens: pass x.to_local()")
        check_dtype(x.dtype)
        dtype = x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype
        return dense_rows(x.reshape(x.shape[:-1].numel(), x.shape[-1]).to(dtype))

    def _stacked_weights(self, tokens: Tensor) -> ExpertWeights:
        assert isinstance(self.experts, Experts)
        weights = self.experts.weights()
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
        return weights
