"""moe_comm as a back end of torchtitan, which then owns sharding, clipping and saving."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.torchtitan import importing_torchtitan
from .._util.dtensors import local_shard
from ..comm.topology import Topology
from ..dispatch.config import DispatchConfig
from ..experts.modules import ACTIVATIONS, GPT_OSS
from ..experts.weights import AnyActivation, ExpertWeights
from ..kernels import Activation
from ..layer import compiled
from ..layer.base import ExpertLayer
from ..layer.dispatcher import DispatchPlan
from ..layer.forward import forward
from ..parallel.back_end import plan_dispatch_only, serve_framework, shared_topology
from ..routing.routing import Routing

with importing_torchtitan():
    import torch_remat
    from torchtitan.config.override import derive, override
    from torchtitan.models.base.module import Module
    from torchtitan.models.common import moe
    from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe.token_dispatcher import (
        AllToAllTokenDispatcher,
        BaseEPTokenDispatcher,
        LocalTokenDispatcher,
    )
    from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear


class _Layer(ExpertLayer, Module):
    """The layer behind a dispatcher. It has no parameters, so the names in the model's state dict do not change."""

    def __init__(self, num_experts: int, dispatch: DispatchConfig) -> None:
        super().__init__(num_experts, None, dispatch)
        self._projections = (nn.ModuleDict(),)  # Inside a tuple, they do not become this module's children.
        self._activation = ACTIVATIONS["swiglu"]

    def use_experts(self, w13: nn.Module, w2: nn.Module, activation: Activation | None) -> None:
        """Takes the experts' two projections, and their activation if moe_comm is to compute them."""
        self.experts.update({"w13": w13, "w2": w2})
        if activation is not None:
            self._activation = activation

    @property
    def experts(self) -> nn.ModuleDict:  # type: ignore[override]
        return self._projections[0]

    def forward(self, x: Tensor, gates: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
        run = compiled.forward if self.compiles_whole() else forward
        return run(self, x, mask, lambda: Routing(ids, gates), lambda: None)

    def stacked(self) -> ExpertWeights:
        local = {name: local_shard(parameter) for name, parameter in self.experts.named_parameters()}
        # `w13` is `[experts, 2, ffn, hidden]`, with the gate before the up-projection, so flattening it copies nothing.
        up_bias = local["w13.bias"].flatten(1) if "w13.bias" in local else None
        return ExpertWeights(local["w13.weight"].flatten(1, 2), local["w2.weight"], up_bias, local.get("w2.bias"))

    def activation(self) -> AnyActivation:
        return self._activation


class _Dispatched(NamedTuple):
    """What `TokenDispatcher.combine` needs to know of the dispatch."""

    plan: DispatchPlan | None  # None in a recomputation that skips both exchanges
    gates: Tensor
    counts: Tensor


class TokenDispatcher(BaseEPTokenDispatcher):
    """A token dispatcher for torchtitan that sends each token once to each destination. It computes no experts.

    Args:
        config: A `TokenDispatcher.Config`. Beside `num_experts` and `top_k`, it takes `dispatch`, a `DispatchConfig`,
            and `links`, the path of a link profile. torchtitan's trainer builds a model with its meshes active. If
            you build a pipeline's model without them, also give `expert_parallel`: a stage may have no MoE layer,
            and all ranks must make the process groups.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        dispatch: DispatchConfig = dataclasses.field(default_factory=DispatchConfig)
        links: str | None = None
        expert_parallel: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.moe_comm = _Layer(config.num_experts, config.dispatch)
        self.topology: Topology | None = None
        self._links = config.links
        self._is_connected = False
        if config.expert_parallel is not None:
            self.topology = shared_topology(config.expert_parallel, config.links)
        self.init_buffer()  # Every rank builds the whole model, before a pipeline takes layers away.

    def init_buffer(self) -> None:
        """Connects the ranks of torchtitan's expert-parallel mesh, if there is one and they are not connected yet."""
        if self._is_connected:
            return
        with torch.device("cpu"):  # torchtitan builds its models on `meta`.
            mesh = self.ep_mesh
        if mesh is None:
            return
        if self.topology is None:
            self.topology = shared_topology(mesh.size(), self._links)
        serve_framework(self.moe_comm, mesh, self.topology)
        self._is_connected = True

    def is_expert_parallel(self) -> bool:
        """Whether the experts are spread over ranks. If they are not, torchtitan's local dispatch does the work."""
        self.init_buffer()
        return self._is_connected

    def dispatch(self, x: Tensor, gates: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Returns the rows of this rank's experts, how many each has, and what `combine` needs."""
        if not self.is_expert_parallel():
            return LocalTokenDispatcher.dispatch(self, x, gates, ids, counts)
        plan = None

        def send(x: Tensor, gates: Tensor, ids: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
            nonlocal plan
            assert self.topology is not None
            plan = plan_dispatch_only(self.moe_comm, self.topology, Routing(ids, gates))
            batch = plan.dispatch(x).wait()
            return batch.tokens, batch.weights, batch.counts

        rows, row_gates, row_counts = self._as_region(send, "dispatch")(x, gates, ids)
        torch_remat.recompute_needs_tensor(row_counts)
        return rows, row_counts, _Dispatched(plan, row_gates, row_counts)

    def combine(self, rows: Tensor, metadata: Any, x: Tensor) -> Tensor:
        """Returns the weighted sum of each token's `rows`."""
        if not self.is_expert_parallel():
            return LocalTokenDispatcher.combine(self, rows, metadata, x)

        def send_back(rows: Tensor, gates: Tensor, counts: Tensor) -> Tensor:
            if self.moe_comm.dispatch.padded:  # `grouped_mm` leaves the rows of padding unwritten.
                is_padding = torch.arange(len(rows), device=rows.device) >= counts.sum()
                rows = rows.masked_fill(is_padding[:, None], 0)
            return metadata.plan.combine(rows * gates[:, None]).wait()

        return self._as_region(send_back, "combine")(rows, metadata.gates, metadata.counts)

    def _as_region(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Lets torchtitan's remat policy save `function`. The two exchanges share a plan, so "dispatch" rules both."""
        recompute = self.remat_should_recompute("dispatch")
        return torch_remat.region(function, self.remat_region_name(name), recompute=recompute)


class RoutedExperts(moe.RoutedExperts):
    """torchtitan's routed experts, dispatched and computed by moe_comm, which allows chunks and lending.

    Padding tokens are not sent. torchtitan still computes experts that are neither its plain ones nor those of gpt-oss.

    Args:
        config: A `RoutedExperts.Config`, whose `token_dispatcher` is a `TokenDispatcher.Config`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(moe.RoutedExperts.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        activation = _known_activation(self.activation_fn)
        has_plain_projections = {type(self.w13), type(self.w2)} <= {GroupedLinear, GptOssGroupedLinear}
        self._computes = has_plain_projections and activation is not None and self.output_postprocess is None
        self.token_dispatcher.moe_comm.use_experts(self.w13, self.w2, activation)

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """Returns a tensor shaped like `x_TD`. torchtitan shards the arguments by these names."""
        if not self._computes or not self.token_dispatcher.is_expert_parallel():
            return super().forward(
                x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E, padding_mask_T=padding_mask_T
            )
        is_real = None if padding_mask_T is None else ~padding_mask_T
        layer = torch_remat.region(
            self.token_dispatcher.moe_comm,
            self.remat_region_name("moe_comm"),
            recompute=self.remat_should_recompute("moe_comm"),
        )
        return layer(x_TD, topk_scores_TK, topk_expert_ids_TK, is_real)


def _known_activation(function: Any) -> Activation | None:
    """Returns the kernels' equal of one of torchtitan's activations, or None if they have none."""
    if type(function) is SwiGLU:
        return ACTIVATIONS["swiglu"]
    if type(function) is ClampedSwiGLU:
        return Activation("silu", gated=True, clamp=GPT_OSS._replace(limit=function.limit, alpha=function.alpha))
    return None


@override(target=moe.RoutedExperts.Config, exact=True, description="Dispatch and compute the experts with moe_comm.")
def use_moe_comm(config: Any, *, links: str | None = None, expert_parallel: int | None = None, **dispatch: Any) -> Any:
    """The override to name in torchtitan's `--override`. It puts in `RoutedExperts` and `TokenDispatcher`.

    Args:
        config: The config of a model's routed experts, which torchtitan passes in.
        links, expert_parallel: As for `TokenDispatcher`.
        dispatch: The arguments of `DispatchConfig`. `wire_dtype` may be a name, such as `"bfloat16"`.

    Returns:
        The config of `RoutedExperts`.

    Raises:
        ValueError: If the model does not use torchtitan's standard dispatcher, as is the case with quantised experts.
    """
    standard = config.token_dispatcher
    if type(standard) is not AllToAllTokenDispatcher.Config:
        raise ValueError(f"moe_comm replaces only the standard token dispatcher, not {type(standard).__qualname__}")
    wire_dtype = dispatch.get("wire_dtype")
    if isinstance(wire_dtype, str):
        dispatch["wire_dtype"] = getattr(torch, wire_dtype, wire_dtype)  # `DispatchConfig` refuses an unknown name.
    dispatcher = derive(
        standard,
        TokenDispatcher.Config,
        dispatch=DispatchConfig(**dispatch),
        links=links,
        expert_parallel=expert_parallel,
    )
    return derive(config, RoutedExperts.Config, token_dispatcher=dispatcher)
