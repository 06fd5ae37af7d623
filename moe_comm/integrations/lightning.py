"""A Lightning strategy for models with MoE layers."""

import importlib
import importlib.util
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._compat.lightning import ddp_options, logger_step
from .._util.files import FilePath
from .._util.validation import require_non_negative
from ..checkpoint.errors import CheckpointError
from ..checkpoint.per_rank import refuse_copies_of_experts
from ..checkpoint.state import load_checkpoint, save_checkpoint
from ..comm.groups import world_group
from ..comm.topology import Topology
from ..dispatch.placement.placement import Placement
from ..parallel.ddp import Unreplicated
from ..parallel.discovery import layers, named, parallelism_of, topology_of
from ..parallel.gradients import GradScaler, clip_grad_norm_
from ..parallel.health import routing_health
from ..parallel.optimizers import parameters_of
from ..parallel.parallelize import parallelize, stand_in_for_ddp, trains_dense_parameters, with_ddp_defaults
from ..parallel.router_training import update_routers
from ..parallel.sharding import shard_all
from ..routing.base import LinearRouter
from ..tools.record.window import DEFAULT_STEPS, TraceWindow

# Lightning comes under two names, and each takes only its own strategies.
_IS_UNIFIED = "pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning") is not None
_PACKAGE = "lightning.pytorch" if _IS_UNIFIED else "pytorch_lightning"
_DDPStrategy: Any = importlib.import_module(_PACKAGE).strategies.DDPStrategy
_Callback: Any = importlib.import_module(_PACKAGE).Callback


class ExpertParallelStrategy(_DDPStrategy):
    """Lightning's DDP strategy, extended to shard the experts, and to clip, save and resume across all ranks.

    It calls `update_routers` after each optimizer step. A checkpoint is a folder that `load_checkpoint` reads too.
    Import Lightning before this module.

    Args:
        expert_parallel: The number of ranks that one copy of the experts is spread over. By default, it is all ranks.
        placement: A `Placement`, or the path of one, which says which experts each rank holds. By default, it is the
            one that the model has.
        bias_update_rate: If this is above 0, `update_routers` moves a transformers model's correction biases by it.
        weights_only: As for `load_checkpoint`. Lightning 2.6 does not pass its own argument of this name on to a
            strategy that restores after setup, as this one does.
        log_routing: Whether the loggers get `routing_health`, every `log_every_n_steps` steps.
        trace: A local folder into which `record_traffic` records, for `moe-comm report` and `plan`.
        trace_steps: How many steps are recorded, or a `range` of them. They count from 0 where `fit` starts or resumes.
        options: Further arguments for `DDPStrategy`.
    """

    # `load_checkpoint` restores the model and the optimizers, once the experts are sharded and the optimizers exist.
    restore_checkpoint_after_setup = True
    lightning_restore_optimizer = False

    def __init__(
        self,
        expert_parallel: int | None = None,
        *,
        placement: Placement | FilePath | None = None,
        bias_update_rate: float = 0.0,
        weights_only: bool = True,
        log_routing: bool = True,
        trace: FilePath | None = None,
        trace_steps: int | range = DEFAULT_STEPS,
        **options: Any,
    ) -> None:
        require_non_negative(bias_update_rate=bias_update_rate)
        super().__init__(**options)
        self._expert_parallel = expert_parallel
        self._placement = placement
        self._bias_update_rate = bias_update_rate
        self._weights_only = weights_only
        self._has_stepped = False
        self._observer = _Observer(log_routing, TraceWindow(trace, trace_steps))

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        others = [callback for callback in trainer.callbacks if not isinstance(callback, _Observer)]
        trainer.callbacks[:] = [self._observer, *others]  # A strategy has no hook of its own at the end of a batch.

    def model_to_device(self) -> None:
        model = self.lightning_module
        topology = topology_of(model) or Topology(self._expert_parallel, self.num_processes)
        # This runs again for each fit or validation, by which time the job may have moved its experts.
        placement = self._placement if parallelism_of(model) is None else None
        shard_all(model, topology, placement)  # The device may have no room for all experts.
        super().model_to_device()
        parallelize(model, topology, data_parallel=None)
        self.precision_plugin.clip_grad_by_norm = self._clip
        if getattr(self.precision_plugin, "scaler", None) is not None:
            self.precision_plugin.scaler.__class__ = GradScaler

    def configure_ddp(self) -> None:
        if trains_dense_parameters(self.lightning_module):
            options = ddp_options(self, _PACKAGE)
            options.update(with_ddp_defaults(self.lightning_module, options))
            super().configure_ddp()
        else:
            self.model = stand_in_for_ddp(self.lightning_module)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return self.model.no_sync() if isinstance(self.model, Unreplicated) else super().block_backward_sync()

    def _clip(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        clip_grad_norm_(parameters_of(optimizer), max_norm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self._has_stepped = True
        return result

    def _update_routers(self) -> None:
        """Ends the routers' step as late as it can, so that a hook's own `update_routers` still finds the load."""
        model = self.lightning_module
        if self._has_stepped and (self._bias_update_rate or any(named(model, LinearRouter))):
            update_routers(model, bias_update_rate=self._bias_update_rate)
        self._has_stepped = False

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._update_routers()
        super().on_train_batch_start(*args, **kwargs)

    def on_validation_start(self) -> None:
        self._update_routers()
        super().on_validation_start()

    def on_train_end(self) -> None:
        self._update_routers()
        super().on_train_end()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Returns nothing, since `save_checkpoint` writes the model's state itself."""
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Returns nothing, since `save_checkpoint` writes the optimizers' state itself."""
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: FilePath, storage_options: Any = None) -> None:
        self._update_routers()
        refuse_copies_of_experts("the state of a callback or a hook", checkpoint, self.lightning_module, world_group())
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        save_checkpoint(filepath, self.lightning_module, optimizers, extra={"lightning": self.broadcast(checkpoint)})

    def load_checkpoint(self, checkpoint_path: FilePath, weights_only: bool | None = None) -> dict[str, Any]:
        optimizers = self.optimizers if self.lightning_module.trainer.state.fn == "fit" else None
        weights_only = self._weights_only if weights_only is None else weights_only
        try:
            extra = load_checkpoint(checkpoint_path, self.lightning_module, optimizers, weights_only=weights_only)
        except CheckpointError as error:
            if "weights_only" not in str(error):
                raise
            raise CheckpointError(f"{error}. Here that is ExpertParallelStrategy(weights_only=False)") from error
        return extra["lightning"]

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """Does nothing, since `load_checkpoint` has loaded the model's state."""


class _Observer(_Callback):
    """Logs routing health, and records the trace."""

    def __init__(self, logs_routing: bool, trace: TraceWindow) -> None:
        self._logs_routing = logs_routing
        self._trace = trace
        self._global_step = 0

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self._logs_routing = self._logs_routing and bool(layers(model))
        if self._logs_routing:
            routing_health(model)  # Earlier passes are not part of this run.
        self._global_step = trainer.global_step
        self._trace.begin_run(model)

    def on_train_batch_end(self, trainer: Any, model: Any, *_: object) -> None:
        if trainer.global_step == self._global_step:  # Gradients are being accumulated.
            return
        self._global_step = trainer.global_step
        self._trace.end_step(model)
        if not (self._logs_routing and trainer.log_every_n_steps):
            return
        step = logger_step(trainer)
        if (step + 1) % trainer.log_every_n_steps == 0:
            figures = routing_health(model)  # A rank without loggers must take part too.
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=step)

    def on_validation_end(self, *_: object) -> None:
        self._trace.end_evaluation()

    def on_train_end(self, *_: object) -> None:
        self._trace.close()

    def on_exception(self, *_: object) -> None:
        self._trace.close()
