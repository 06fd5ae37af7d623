"""moe_comm as an expert-parallel back end of transformers, which then owns sharding, clipping and saving."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import EPImplementationInterface

from .._util.files import FilePath
from ..dispatch.config import DispatchConfig
from ..layer.forward import SharedExpert
from ..links import LinkProfile
from ..parallel.discovery import has_experts_interface
from ..parallel.hosted import plan_for_hosts_experts, serve_host, shared_topology
from ..routing.routing import Routing
from .adapter import IMPLEMENTATION, ExpertsAdapter, weight_names

Links = LinkProfile | FilePath | None


def ep_implementation(dispatch: DispatchConfig, links: Links = None) -> str:
    """Registers moe_comm as an expert-parallel back end of transformers, with options of your choice.

    The name `"moe_comm"` is registered already, with the default options.

    Args:
        dispatch: The dispatch options, as a `DispatchConfig`.
        links: A `LinkProfile` or the path of one.

    Returns:
        The name to give as `ep_implementation` in transformers' `DistributedConfig`.

    Raises:
        TypeError: If `dispatch` has the wrong type.
    """
    if not isinstance(dispatch, DispatchConfig):
        raise TypeError(f"dispatch must be a moe_comm.DispatchConfig, not {type(dispatch).__name__}")
    name = f"{IMPLEMENTATION}_{len(EPImplementationInterface())}"
    EPImplementationInterface.register(name, functools.partial(_back_end, dispatch, links))
    return name


def _back_end(dispatch: DispatchConfig, links: Links, host: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> Any:
    if not has_experts_interface(host):
        raise ValueError(f"{type(host).__name__} is not behind the experts interface: use ep_implementation='auto'")
    layer = _HostedAdapter(host, dispatch, tp_mesh, shared_topology(ep_mesh.size(), links))
    serve_host(layer, ep_mesh, layer.topology)
    host.add_module(IMPLEMENTATION, layer.train(host.training))
    return lambda x, ids, gates: layer(x, ids, gates, lambda: None)


class _HostedAdapter(ExpertsAdapter):
    def __init__(self, host: Any, dispatch: DispatchConfig, tp_mesh: DeviceMesh, topology: Any) -> None:
        super().__init__(nn.ModuleDict({"experts": host}), "experts", dispatch)
        self.topology, self._tp_mesh, self._hosts_forward = topology, tp_mesh, host.forward

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor, shared: SharedExpert) -> Tensor:
        if (mesh := self._tp_mesh).size() == 1:
            return self._on_own_tokens(x, ids, gates, shared)
        # Tensor-parallel ranks hold the same tokens, and each sends an equal share of them.
        padding = (0, 0, 0, -len(x) % mesh.size())
        whole = F.pad(x, padding), F.pad(ids, padding, value=-1), F.pad(gates, padding)
        own = [DTensor.from_local(t, mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local() for t in whole]
        return DTensor.from_local(self._on_own_tokens(own[0], own[1], own[2], shared), mesh, [Shard(0)]).full_tensor()[
            : len(x)
        ]

    def _block_in(self, model: nn.Module) -> nn.Module:
        return next(module for module in model.modules() if self.experts in module.children())

    def _on_own_tokens(self, x: Tensor, ids: Tensor, gates: Tensor, shared: SharedExpert) -> Tensor:
        host = self.host
        is_plain = all(getattr(host, name).itemsize > 1 for name in weight_names(host))
        if is_plain and not getattr(host, "has_post_expert_norm", False):
            return super().forward(x, ids, gates, shared)
        self.count_load(ids)
        plan = plan_for_hosts_experts(self, self.topology, Routing(ids, gates))
        batch = plan.dispatch(x).wait()
        # One more row keeps a rank that got none in the graph. Like padding, it has no weight.
        rows, weights = F.pad(batch.tokens, (0, 0, 0, 1)), F.pad(batch.weights, (0, 1))
        experts = torch.searchsorted(batch.counts.cumsum(0)[:-1], torch.arange(len(rows), device=x.device), right=True)
        return plan.combine(self._hosts_forward(rows, experts[:, None], weights[:, None].to(x.dtype))[:-1]).wait()


EPImplementationInterface.register(IMPLEMENTATION, functools.partial(_back_end, DispatchConfig(), None))
