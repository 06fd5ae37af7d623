"""The package's public names. They import torch, so `moe_comm` loads them on first use."""

from . import collectives
from .checkpoint.background import wait_for_checkpoint
from .checkpoint.errors import CheckpointError
from .checkpoint.series import Checkpoints
from .checkpoint.state import load_checkpoint, save_checkpoint
from .comm.topology import Topology
from .dispatch.config import DispatchConfig
from .dispatch.placement.placement import Placement
from .dispatch.transport import Transport
from .experts.modules import Experts, GatedMLP
from .kernels.gemms import Gemms
from .layer.dispatcher import Dispatcher
from .layer.moe import MoE
from .layer.recompute import keep_exchanged_rows
from .links import LinkProfile
from .parallel.accumulation import accumulate_gradients
from .parallel.counting import count_parameters
from .parallel.discovery import expert_parameters
from .parallel.gradients import GradScaler, clip_grad_norm_
from .parallel.health import routing_health
from .parallel.initialisation import materialize
from .parallel.muon import Muon
from .parallel.parallelize import parallelize
from .parallel.pipelines import prepare_schedule
from .parallel.router_training import attach_aux_loss, aux_loss, update_routers
from .parallel.routes.recording import record_routes, split_routes
from .parallel.routes.replay import pad_routes, replay_routes
from .parallel.sharding import move_experts
from .routing.expert_choice import ExpertChoiceRouter
from .routing.routing import Routing
from .routing.sinkhorn import SinkhornRouter
from .routing.top_k import TopKRouter
from .tools.plan.solver import place_experts
from .tools.record.recorder import record_traffic

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "DispatchConfig",
    "Dispatcher",
    "ExpertChoiceRouter",
    "Experts",
    "GatedMLP",
    "Gemms",
    "GradScaler",
    "LinkProfile",
    "MoE",
    "Muon",
    "Placement",
    "Routing",
    "SinkhornRouter",
    "TopKRouter",
    "Topology",
    "Transport",
    "accumulate_gradients",
    "attach_aux_loss",
    "aux_loss",
    "clip_grad_norm_",
    "collectives",
    "count_parameters",
    "expert_parameters",
    "keep_exchanged_rows",
    "load_checkpoint",
    "materialize",
    "move_experts",
    "pad_routes",
    "parallelize",
    "place_experts",
    "prepare_schedule",
    "record_routes",
    "record_traffic",
    "replay_routes",
    "routing_health",
    "save_checkpoint",
    "split_routes",
    "update_routers",
    "wait_for_checkpoint",
]
