"""A Lightning strategy for models with MoE layers."""

import importlib
import importlib.util
import sys
from typing import Any

import torch

from .._util.files import FilePath
from ..checkpoint.state import load_checkpoint, save_checkpoint
from ..comm.topology import Topology
from ..parallel.discovery import topology_of
from ..parallel.gradients import GradScaler, clip_grad_norm_
from ..parallel.parallelize import parallelize
from ..parallel.sharding import shard_all

# Lightning comes under two names, and each takes only its own strategies.
_IS_UNIFIED = "pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning") is not None
_PACKAGE = "lightning.pytorch" if _IS_UNIFIED else "pytorch_lightning"
_DDPStrategy: Any = importlib.import_module(_PACKAGE).strategies.DDPStrategy


class ExpertParallelStrategy(_DDPStrategy):
    """Lightning's DDP strategy, extended to shard the experts, and to clip, save and resume across all ranks.

    A checkpoint is a folder that `load_checkpoint` reads too. Import Lightning before this module.

    Args:
        expert_parallel: The number of ranks that one copy of the experts is spread over. By default, it is all ranks.
        options: Further arguments for `DDPStrategy`.
    """

    # `load_checkpoint` restores the model and the optimizers, once the experts are sharded and the optimizers exist.
    restore_checkpoint_after_setup = True
    lightning_restore_optimizer = False

    def __init__(self, expert_parallel: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._expert_parallel = expert_parallel

    def model_to_device(self) -> None:
        model = self.lightning_module
        topology = topology_of(model) or Topology(self._expert_parallel, self.num_processes)
        placement = shard_all(model, topology)  # The device may have no room for all experts.
        super().model_to_device()
        parallelize(model, topology, data_parallel=None, placement=placement)
        self.precision_plugin.clip_grad_by_norm = self._clip
        if getattr(self.precision_plugin, "scaler", None) is not None:
            self.precision_plugin.scaler.__class__ = GradScaler

    def _clip(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if any(p.grad is not None and p not in trained for p in self.lightning_module.parameters()):
            raise ValueError("sharded experts are clipped with the whole model: use one optimizer")
        clip_grad_norm_(self.lightning_module, max_norm)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Returns nothing, since `save_checkpoint` writes the model's state itself."""
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Returns nothing, since `save_checkpoint` writes the optimizers' state itself."""
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: FilePath, storage_options: Any = None) -> None:
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        save_checkpoint(filepath, self.lightning_module, optimizers, extra={"lightning": self.broadcast(checkpoint)})

    def load_checkpoint(self, checkpoint_path: FilePath, weights_only: bool | None = None) -> dict[str, Any]:
        optimizers = self.optimizers if self.lightning_module.trainer.state.fn == "fit" else None
        return load_checkpoint(checkpoint_path, self.lightning_module, optimizers)["lightning"]

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """Does nothing, since `load_checkpoint` has loaded the model's state."""
