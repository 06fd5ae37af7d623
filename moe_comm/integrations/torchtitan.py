"""moe_comm as a back end of torchtitan, which then owns sharding, clipping and saving."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torchtitan.config import override
from torchtitan.models.common import moe
from torchtitan.models.common.token_dispatcher import (
    AllToAllTokenDispatcher,
    BaseEPTokenDispatcher,
    LocalTokenDispatcher,
)
from torchtitan.models.gpt_oss import moe as gpt_oss
from torchtitan.protocols.module import Module

from ..dispatch.config import DispatchConfig
from ..experts.modules import ACTIVATIONS, GPT_OSS
from ..experts.weights import AnyActivation, ExpertWeights
from ..kernels import Activation
from ..layer import compiled
from ..layer.base import ExpertLayer
from ..layer.forward import forward
from ..parallel.hosted import plan_for_hosts_experts, serve_host, shared_topology
from ..routing.routing import Routing


class _Layer(ExpertLayer, Module):
    """Has no parameters, so the model's names stay. torchtitan wants every module to be one of its own."""

    def __init__(self, config: Any) -> None:
        super().__init__(config.num_experts, None, config.dispatch)
        self.hosts: tuple[Any] = (nn.Module(),)  # In a tuple, the experts do not become a child.

    @property
    def experts(self) -> Any:  # type: ignore[override]
        return self.hosts[0]

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        return (compiled.forward if self.compiles_whole() else forward)(self, x, None, lambda: routing, lambda: None)

    def stacked(self) -> ExpertWeights:
        own = {name: w.to_local() if isinstance(w, DTensor) else w for name, w in self.experts.named_parameters()}
        if isinstance(self.experts, gpt_oss.GptOssGroupedExperts):
            return ExpertWeights(
                own["mlp1_weight_EGD"], own["mlp2_weight_EDF"], own["mlp1_bias_EG"], own["mlp2_bias_ED"]
            )
        return ExpertWeights(torch.cat([own["w1_EFD"], own["w3_EFD"]], dim=1), own["w2_EDF"])

    def activation(self) -> AnyActivation:
        if (limit := getattr(self.experts, "swiglu_limit", None)) is None:
            return ACTIVATIONS["swiglu"]
        return Activation("silu", True, GPT_OSS._replace(limit=limit, interleaved=True))


class TokenDispatcher(BaseEPTokenDispatcher, Module):
    """A token dispatcher for torchtitan that sends each token once to each destination. It computes no experts.

    Args:
        config: A `TokenDispatcher.Config`. Beside `num_experts` and `top_k`, it takes `dispatch`, a `DispatchConfig`,
            and `links`, the path of a link profile. With a pipeline, also give `expert_parallel`: a stage may have
            no MoE layer, and all ranks must make the process groups.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        dispatch: DispatchConfig = dataclasses.field(default_factory=DispatchConfig)
        links: str | None = None
        expert_parallel: int | None = None

    def __init__(self, config: Config) -> None:
        Module.__init__(self)
        BaseEPTokenDispatcher.__init__(self, config)
        self.moe_comm, self._links = _Layer(config), config.links
        self.topology: Any = config.expert_parallel and shared_topology(config.expert_parallel, config.links)

    def wire_meshes(self, *, ep_mesh: DeviceMesh | None) -> None:
        self.ep_mesh = ep_mesh
        if ep_mesh is not None:
            self.topology = self.topology or shared_topology(ep_mesh.size(), self._links)
            serve_host(self.moe_comm, ep_mesh, self.topology)

    def dispatch(self, x: Tensor, gates: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Returns the rows of this rank's experts, how many each has, and what `combine` needs."""
        if self.ep_mesh is None:
            return LocalTokenDispatcher.dispatch(self, x, gates, ids, counts)
        plan = plan_for_hosts_experts(self.moe_comm, self.topology, Routing(ids, gates))
        batch = plan.dispatch(x).wait()
        return batch.tokens, batch.counts, (plan, batch.weights, batch.counts)

    def combine(self, rows: Tensor, metadata: Any, x: Tensor) -> Tensor:
        """Returns the weighted sum of each token's `rows`."""
        if self.ep_mesh is None:
            return LocalTokenDispatcher.combine(self, rows, metadata, x)
        plan, gates, counts = metadata
        if self.moe_comm.dispatch.padded:  # `grouped_mm` leaves the rows of padding unwritten.
            rows = rows.masked_fill((torch.arange(len(rows), device=rows.device) >= counts.sum())[:, None], 0)
        return plan.combine(rows * gates[:, None]).wait()


class RoutedExperts(moe.RoutedExperts):
    """torchtitan's routed experts, dispatched and computed by moe_comm, which allows chunks and lending.

    torchtitan still computes experts that are neither its plain ones nor those of gpt-oss.

    Args:
        config: A `RoutedExperts.Config`, whose `token_dispatcher` is a `TokenDispatcher.Config`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(moe.RoutedExperts.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.token_dispatcher.moe_comm.hosts = (self.inner_experts,)
        self._computes = type(self.inner_experts) in (moe.GroupedExperts, gpt_oss.GptOssGroupedExperts)

    def forward(
        self, x_BLD: Tensor, topk_scores_BLK: Tensor, topk_expert_ids_BLK: Tensor, num_local_tokens_per_expert_E: Tensor
    ) -> Tensor:
        """Returns a tensor shaped like `x_BLD`. torchtitan shards the arguments by these names."""
        if not self._computes or self.token_dispatcher.ep_mesh is None:
            return super().forward(x_BLD, topk_scores_BLK, topk_expert_ids_BLK, num_local_tokens_per_expert_E)
        routing = Routing(topk_expert_ids_BLK.flatten(0, -2), topk_scores_BLK.flatten(0, -2))
        return self.token_dispatcher.moe_comm(x_BLD, routing)

    def parallelize(self, parallel_dims: Any) -> None:
        if parallel_dims.pp_enabled and parallel_dims.ep_enabled and not self.token_dispatcher.topology:
            raise ValueError(f"with a pipeline, moe_comm needs its option expert_parallel={parallel_dims.ep}")
        super().parallelize(parallel_dims)


@override(target=moe.RoutedExperts.Config, exact=True, description="Dispatch and compute the experts with moe_comm.")
def use_moe_comm(config: Any, *, links: str | None = None, expert_parallel: int | None = None, **dispatch: Any) -> Any:
    """The override to name in torchtitan's `--override.imports`. It puts in `RoutedExperts` and `TokenDispatcher`.

    Args:
        config: The config of a model's routed experts, which torchtitan passes in.
        links, expert_parallel: As for `TokenDispatcher`.
        dispatch: The arguments of `DispatchConfig`. `wire_dtype` may be a name, such as `"bfloat16"`.

    Returns:
        The config of `RoutedExperts`.

    Raises:
        ValueError: If the model does not use torchtitan's standard dispatcher, as is the case with quantised experts.
    """
    old = config.token_dispatcher
    if type(old) is not AllToAllTokenDispatcher.Config:
        raise ValueError(f"moe_comm replaces only the standard token dispatcher, not {type(old).__qualname__}")
    if isinstance(name := dispatch.get("wire_dtype"), str):
        dispatch["wire_dtype"] = getattr(torch, name, name)
    settings: Any = {"dispatch": DispatchConfig(**dispatch), "links": links, "expert_parallel": expert_parallel}
    settings |= {"num_experts": old.num_experts, "top_k": old.top_k}
    kept = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return RoutedExperts.Config(**kept | {"token_dispatcher": TokenDispatcher.Config(**settings)})
