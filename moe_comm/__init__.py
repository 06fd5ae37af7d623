"""Mixture-of-Experts all-to-all dispatch for PyTorch."""

import importlib
from types import ModuleType

from . import collectives
from .dispatch.config import DispatchConfig
from .dispatch.dispatcher import Dispatcher
from .execution.memo import keep_exchanged_rows
from .experts.modules import Experts, GatedMLP
from .layer import MoE
from .links import LinkProfile
from .routing.expert_choice import ExpertChoiceRouter
from .routing.routing import Routing
from .routing.sinkhorn import SinkhornRouter
from .routing.top_k import TopKRouter
from .topology import Topology
from .traffic.placing import place_experts
from .traffic.recorder import record_traffic
from .training.checkpoint import load_checkpoint, save_checkpoint
from .training.checkpoint_folder import CheckpointError
from .training.discovery import expert_parameters
from .training.gradients import GradScaler, clip_grad_norm_
from .training.meta import materialize
from .training.parallelize import parallelize
from .training.placement import Placement
from .training.replay import record_routes, replay_routes
from .training.routers import attach_aux_loss, aux_loss, update_routers
from .training.sharding import move_experts

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DispatchConfig",
    "Dispatcher",
    "ExpertChoiceRouter",
    "Experts",
    "GatedMLP",
    "GradScaler",
    "LinkProfile",
    "MoE",
    "Placement",
    "Routing",
    "SinkhornRouter",
    "TopKRouter",
    "Topology",
    "attach_aux_loss",
    "aux_loss",
    "clip_grad_norm_",
    "collectives",
    "expert_parameters",
    "keep_exchanged_rows",
    "load_checkpoint",
    "materialize",
    "move_experts",
    "parallelize",
    "place_experts",
    "record_routes",
    "record_traffic",
    "replay_routes",
    "save_checkpoint",
    "update_routers",
]


def __getattr__(name: str) -> ModuleType:
    """`moe_comm.hf` imports transformers, which is optional and slow to import."""
    if name != "hf":
        raise AttributeError(f"module 'moe_comm' has no attribute {name!r}")
    return importlib.import_module(".hf", __name__)
