"""The package's public names. They import torch, so `moe_comm` loads them on first use."""

from . import collectives
from .checkpoint.background import wait_for_checkpoint
from .checkpoint.errors import CheckpointError
from .checkpoint.series import Checkpoints
from .checkpoint.state import load_checkpoint, save_checkpoint
from .dispatch.config import DispatchConfig
from .distributed.accumulation import accumulate_gradients
from .distributed.discovery import expert_parameters
from .distributed.gradients import GradScaler, clip_grad_norm_
from .distributed.initialisation import materialize
from .distributed.muon import Muon
from .distributed.parallelize import parallelize
from .distributed.pipelines import prepare_schedule
from .distributed.sharding import move_experts
from .distributed.topology import Topology
from .experts.modules import Experts, GatedMLP
from .layer.dispatcher import Dispatcher
from .layer.moe import MoE
from .layer.recompute import keep_exchanged_rows
from .links import LinkProfile
from .placement.placement import Placement
from .placement.solver import place_experts
from .profiling.recorder import record_traffic
from .routing.expert_choice import ExpertChoiceRouter
from .routing.replay import record_routes, replay_routes
from .routing.routing import Routing
from .routing.sinkhorn import SinkhornRouter
from .routing.top_k import TopKRouter
from .routing.training import attach_aux_loss, aux_loss, update_routers

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "DispatchConfig",
    "Dispatcher",
    "ExpertChoiceRouter",
    "Experts",
    "GatedMLP",
    "GradScaler",
    "LinkProfile",
    "MoE",
    "Muon",
    "Placement",
    "Routing",
    "SinkhornRouter",
    "TopKRouter",
    "Topology",
    "accumulate_gradients",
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
    "prepare_schedule",
    "record_routes",
    "record_traffic",
    "replay_routes",
    "save_checkpoint",
    "update_routers",
    "wait_for_checkpoint",
]
