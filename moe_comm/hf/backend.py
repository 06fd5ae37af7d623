"""moe_comm as an expert-parallel back end of transformers, which then owns sharding, clipping and saving."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._util.files import FilePath
from ..comm.topology import Topology
from ..dispatch.config import DispatchConfig
from ..layer.forward import SharedExpert
from ..links import LinkProfile
from ..parallel.back_end import plan_dispatch_only, serve_framework, shared_topology
from ..parallel.discovery import has_experts_interface
from ..routing.routing import Routing
from .adapter import IMPLEMENTATION, ExpertsAdapter, weight_names
from .router_watch import hook_aux_loss

try:
    from transformers.distributed.expert_parallel import EPImplementationInterface
except ImportError:  # The rest of `moe_comm.hf` works with releases that have no such registry.
    EPImplementationInterface = None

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
        ImportError: If transformers is older than 5.27.
        TypeError: If `dispatch` has the wrong type.
    """
    if EPImplementationInterface is None:
        raise ImportError(
            f"ep_implementation needs transformers 5.27, and {transformers.__version__} has no expert-parallel back "
            "ends: upgrade transformers, or use moe_comm.hf.from_pretrained"
        )
    if not isinstance(dispatch, DispatchConfig):
        raise TypeError(f"dispatch must be a moe_comm.DispatchConfig, not {type(dispatch).__name__}")
    name = f"{IMPLEMENTATION}_{len(EPImplementationInterface())}"
    EPImplementationInterface.register(name, functools.partial(_back_end, dispatch, links))
    return name


def _back_end(dispatch: DispatchConfig, links: Links, module: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> Any:
    """transformers calls this once for each experts module, and then calls the result in place of its `forward`."""
    if not has_experts_interface(module):
        raise ValueError(f"{type(module).__name__} is not behind the experts interface: use ep_implementation='auto'")
    layer = _BackEndAdapter(module, dispatch, tp_mesh, shared_topology(ep_mesh.size(), links))
    serve_framework(layer, ep_mesh, layer.topology)
    module.add_module(IMPLEMENTATION, layer.train(module.training))
    return lambda x, ids, gates: layer(x, ids, gates, lambda: None)


class _BackEndAdapter(ExpertsAdapter):
    """The layer for an experts module whose weights transformers has sharded."""

    def __init__(self, module: Any, dispatch: DispatchConfig, tp_mesh: DeviceMesh, topology: Topology) -> None:
        super().__init__(nn.ModuleDict({"experts": module}), "experts", dispatch)
        self.topology = topology
        self._tp_mesh = tp_mesh
        self._original_forward = module.forward

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor, shared: SharedExpert) -> Tensor:  # type: ignore[override]
        mesh = self._tp_mesh
        if mesh.size() == 1:
            return self._on_local_tokens(x, ids, gates, shared)
        # Tensor-parallel ranks hold the same tokens, and each sends an equal share of them.
        padding = (0, 0, 0, -len(x) % mesh.size())
        share_of_x, share_of_ids, share_of_gates = (
            DTensor.from_local(whole, mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local()
            for whole in (F.pad(x, padding), F.pad(ids, padding, value=-1), F.pad(gates, padding))
        )
        share_of_out = self._on_local_tokens(share_of_x, share_of_ids, share_of_gates, shared)
        out = DTensor.from_local(share_of_out, mesh, [Shard(0)]).full_tensor()
        return out[: len(x)]

    def follow_wrapper(self, parent: nn.Module, name: str) -> None:
        if not self._is_plain():
            raise ValueError(
                "only transformers can compute these quantised or normalised experts, so they take no LoRA: load the "
                "model with moe_comm.hf.from_pretrained, or leave the experts out of target_parameters"
            )
        if self._tp_mesh.size() > 1:  # transformers would average gradients that those ranks must add up.
            raise ValueError("LoRA on the experts does not work with tp_size above 1: use fsdp_size in its place")
        if getattr(parent, name, None) is self.experts:  # transformers never said which block holds the experts.
            self._place = parent, name

    def watch_framework(self, model: nn.Module) -> None:
        """transformers shows a back end only the experts, so the rest is found when `routing_health` gets the model."""
        if not self._around_router:
            block = next((module for module in model.modules() if self.experts in module.children()), self.block)
            self._watch_router_in(block)
        hook_aux_loss(model, self)

    def _is_plain(self) -> bool:
        module = self.unwrapped
        has_floats = all(getattr(module, name).itemsize > 1 for name in weight_names(module))
        return has_floats and not getattr(module, "has_post_expert_norm", False)

    def _block_in(self, model: nn.Module) -> nn.Module:
        return next(module for module in model.modules() if self.experts in module.children())

    def _on_local_tokens(self, x: Tensor, ids: Tensor, gates: Tensor, shared: SharedExpert) -> Tensor:
        if self._is_plain():
            return super().forward(x, ids, gates, shared)
        # Only transformers can compute these experts, so moe_comm just moves their rows.
        self.count_load(ids)
        plan = plan_dispatch_only(self, self.topology, Routing(ids, gates))
        batch = plan.dispatch(x).wait()
        # One more row keeps a rank that got none in the graph. Like padding, it has a gate of 0.
        rows = F.pad(batch.tokens, (0, 0, 0, 1))
        row_gates = F.pad(batch.weights, (0, 1)).to(x.dtype)
        ends = batch.counts.cumsum(0)
        row_experts = torch.searchsorted(ends[:-1], torch.arange(len(rows), device=x.device), right=True)
        results = self._original_forward(rows, row_experts[:, None], row_gates[:, None])
        return plan.combine(results[:-1]).wait()


if EPImplementationInterface is not None:
    EPImplementationInterface.register(IMPLEMENTATION, functools.partial(_back_end, DispatchConfig(), None))
