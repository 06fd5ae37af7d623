"""Replaces the parts of transformers' Trainer that assume that every rank holds the same parameters."""

import functools
import logging
import warnings
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.accelerate import forget_preparation
from .._compat.transformers import TrainerOverrides
from .._util.files import FilePath, resolved
from ..checkpoint.pickling import pickled
from ..checkpoint.state import load_checkpoint, save_checkpoint
from ..comm.groups import world_group
from ..comm.topology import Topology
from ..dispatch.placement.placement import Placement
from ..experts.stores.packed import warn_if_experts_cannot_learn
from ..integrations.accelerate import adapt_gradients
from ..layer.moe import MoE
from ..parallel.accumulation import Accumulation, warn_of_plain_loop
from ..parallel.counting import count_parameters
from ..parallel.discovery import (
    has_unused_parameters,
    layers,
    refuse_if_back_end,
    stages,
    topology_of,
    unconverted_experts,
)
from ..parallel.gradients import clip_grad_norm_
from ..parallel.job_layers import sizes_in
from ..parallel.parallelize import parallelize
from ..parallel.router_training import attach_aux_loss, require_correction_biases, update_routers
from ..parallel.sharding import shard_all
from ..parallel.trained import note_trained
from ..tools.record.window import DEFAULT_STEPS
from .conversion import convert
from .families import NotExpressibleError
from .fsdp_arguments import apply_fsdp, hidden_from_accelerate, prepare_without_ddp, reshard, split_groups_by_mesh
from .output_folder import RESUME, training_in
from .rollouts import ReplayedRollouts
from .saving import check_adapters, save_pretrained
from .serving.companions import ProcessingClass, save_processing_class
from .trainer_health import HealthLoggingTrainer
from .trainer_routes import ReplayingTrainer
from .weight_sync import WeightSync
from .writing import Writer, on_first_rank

#: Their trainers and callbacks do not look at the gradients between micro-batches.
_KNOWN_PACKAGES = ("moe_comm", "transformers", "trl")
_LOGGED_COUNT = "  Number of trainable parameters = "


class ExpertParallelMixin(WeightSync, ReplayedRollouts, ReplayingTrainer, HealthLoggingTrainer, TrainerOverrides):
    """Makes a subclass of `transformers.Trainer` expert-parallel. List it first among your class's bases.

    It shards the model's experts, and makes clipping, saving and resuming cover the experts of all ranks. With
    `gradient_accumulation_steps`, micro-batches overlap as in `accumulate_gradients`. TRL's trainers send vLLM
    what `named_weights` gives. If the examples or the batches
    have `routed_experts`, those are replayed as by `replay_routes`.

    Args:
        model: A model from `convert`, `from_pretrained` or `upcycle`. It may have adapters, but no DDP wrapper.
        topology: The ranks to spread the experts over. By default, it is the topology that the model was loaded with,
            or else all ranks.
        placement: A `Placement`, or the path of one, which says which experts each rank holds. By default, it is the
            one that the model has.
        bias_update_rate: If this is above 0, `update_routers` moves the model's correction biases by it after each
            step.
        weights_only: As for `load_checkpoint`. Pass false to resume from a checkpoint that you trust, if its optimizer
            or its scheduler holds objects.
        log_routing: Whether `routing_health` is logged with each training loss.
        trace: A local folder into which `record_traffic` records, for `moe-comm report` and `plan`.
        trace_steps: How many steps are recorded, or a `range` of them. They count from 0 where training starts or
            resumes.
        more, options: The other arguments of the base class, such as `args` and `train_dataset`. With `fsdp=True` in
            `args`, the model is sharded by FSDP2.

    Raises:
        ValueError: For any other model, a placement that does not fit, and for `deepspeed`, `parallelism_config`,
            `auto_find_batch_size` or `model_init`.
        ImportError: If this release of transformers lacks a method that must be overridden.
    """

    model_wrapped: nn.Module
    _accumulation: Accumulation | None = None
    _is_training = False
    _uses_fsdp = False
    _reference: nn.Module | None = None

    def __init__(
        self,
        model: nn.Module,
        *more: Any,
        topology: Topology | None = None,
        placement: Placement | FilePath | None = None,
        bias_update_rate: float = 0.0,
        weights_only: bool = True,
        log_routing: bool = True,
        trace: FilePath | None = None,
        trace_steps: int | range = DEFAULT_STEPS,
        **options: Any,
    ) -> None:
        args = _training_arguments([*more, options.get("args")])
        _check(model, args, options)
        args.device  # noqa: B018  This joins the process group.
        self._topology = topology or topology_of(model) or Topology()
        self._weights_only = weights_only
        self._dispatch = layers(model)[0].dispatch
        optimizer, _ = options.get("optimizers") or (None, None)
        # Trainer moves the model to a device, which may have no room for all experts.
        self._placement = shard_all(model, self._topology, placement, optimizer)
        self._sizes = list(sizes_in(model).values())
        if args.ddp_find_unused_parameters is None and has_unused_parameters(model):
            args.ddp_find_unused_parameters = True  # Under activation checkpointing, Trainer's default is False.
        with hidden_from_accelerate(args) as fsdp:
            super().__init__(model, *more, log_routing=log_routing, trace=trace, trace_steps=trace_steps, **options)
        adapt_gradients(self.accelerator, lambda: [self.model])  # A subclass may clip through accelerate.
        self._uses_fsdp = fsdp is not None
        if self._uses_fsdp:
            prepare_without_ddp(self.accelerator)
        # A subclass may have added adapters. After this, Trainer's own DDP wrap is safe.
        self._parallelize(self.model, fsdp)
        if self._reference is not None and layers(self._reference):
            if fsdp is not None:  # The reference needs no master weights, and has no backward pass to reshard it.
                self._reference.requires_grad_(False)
                fsdp = fsdp | {"reshard_after_forward": True}
            self._parallelize(self._reference, fsdp)
        if bias_update_rate:
            require_correction_biases(self.model)
        self._has_builtin_routers = any(isinstance(layer, MoE) for layer in layers(model))
        if self._has_builtin_routers or bias_update_rate:
            self.add_callback(_RouterUpdate(bias_update_rate))
        self._check_weight_sync(args, updates_biases=bool(bias_update_rate))

    def _parallelize(self, model: nn.Module, fsdp: dict[str, Any] | None) -> None:
        if fsdp is None:
            parallelize(model, self._topology, data_parallel=None)
        else:
            apply_fsdp(model, self._topology, fsdp, self.accelerator.mixed_precision)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if not self._uses_fsdp or self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        reshard(self.model)
        optimizer = super().create_optimizer(*args, **kwargs)
        split_groups_by_mesh(optimizer)
        return optimizer

    @property
    def ref_model(self) -> nn.Module | None:
        """TRL's reference model. Its experts are sharded like the policy's as soon as TRL has loaded it."""
        return self._reference

    @ref_model.setter
    def ref_model(self, model: nn.Module | None) -> None:
        if model is not None:
            if unconverted_experts(model):
                convert(model, self._dispatch)
            is_built_alike = list(sizes_in(model).values()) == self._sizes  # The placement fits no other model.
            shard_all(model, self._topology, self._placement if is_built_alike else None)
        self._reference = model

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if not self._uses_fsdp:  # Under FSDP, `parallelize` has warned.
            warn_if_experts_cannot_learn(self.model, layers(self.model))
            self._expect_ddp()
        self._is_training = True
        log = logging.getLogger(transformers.Trainer.__module__)
        log.addFilter(self._correct_logged_count)
        try:
            saves = self.args.save_strategy != "no"
            with training_in(self.args.output_dir, resume_from_checkpoint, saves=saves) as start:
                return super().train(start, *args, **kwargs)
        finally:
            log.removeFilter(self._correct_logged_count)
            self._is_training = False
            self._end_accumulation()

    def _expect_ddp(self) -> None:
        """An evaluation prepares the model without DDP, and `Trainer` would then train it without averaging."""
        has_ddp = any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules())
        if self.args.world_size > 1 and not has_ddp:
            forget_preparation(self.model)
            self.model_wrapped = self.model

    def _correct_logged_count(self, record: logging.LogRecord) -> bool:
        """Puts the whole model's size into Trainer's log, for which it counts by a function and not by a method."""
        if str(record.msg).startswith(_LOGGED_COUNT):
            record.msg, record.args = f"{_LOGGED_COUNT}{self.get_num_trainable_parameters():,}", ()
        return True

    def get_num_trainable_parameters(self) -> int:
        """Returns the number of trainable parameters, with the experts of all ranks."""
        return count_parameters(self.model, only_trainable=True)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if self._has_builtin_routers:
            scale = 1 if self.accelerator.scaler is None else self.accelerator.scaler.get_scale()
            attach_aux_loss(self.model, scale / self.current_gradient_accumulation_steps)
        run_micro_batch = functools.partial(super().training_step, model, *args, **kwargs)
        is_last = self.accelerator.sync_gradients
        if self._accumulation is None:
            if is_last or not self._may_defer_backward():
                return run_micro_batch()
            self._accumulation = Accumulation(model, sync_each_batch=self._uses_fsdp)
        accumulation = self._accumulation
        backward = self.accelerator.backward

        def defer_backward(loss: Tensor, **options: Any) -> None:
            accumulation.defer(loss, lambda: backward(loss, **options))

        # Trainer's method runs as it is, but its backward pass waits for the next micro-batch's forward pass.
        self.accelerator.backward = defer_backward
        try:
            loss = accumulation.run(run_micro_batch, is_last=is_last)
        finally:
            self.accelerator.backward = backward
        if is_last:
            accumulation.finish()
            self._end_accumulation()
        return loss

    def _may_defer_backward(self) -> bool:
        """Whether it is certain that nothing reads a micro-batch's gradients, or changes weights, right after it."""
        if not self._is_training or self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
            return False
        overriders = [kind for kind in type(self).__mro__ if "training_step" in vars(kind)]
        callbacks = [type(callback).on_substep_end for callback in self.callback_handler.callbacks]
        for code in (*overriders, *callbacks):
            if code.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
                warn_of_plain_loop(f"{code.__qualname__} may need each micro-batch's gradients at once")
                return False
        if getattr(self.args, "activation_offloading", False):
            warn_of_plain_loop("TRL's activation offloading holds one micro-batch at a time")
            return False
        return not self.args.optim.endswith("lomo")  # LOMO changes the weights inside its backward pass.

    def _end_accumulation(self) -> None:
        if self._accumulation is not None:
            self._accumulation.close()
            self._accumulation = None

    def _clip_all_ranks(self, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(self.model, max_norm)

    def _export(self, output_dir: str, *, is_checkpoint: bool = False) -> None:
        folder = resolved(output_dir)
        if self._has_builtin_routers:
            # Only a checkpoint loads back into the upcycled model, and can hold it whatever its routers' settings.
            save_checkpoint(folder, self.model)
        try:
            # Training may go on from a checkpoint's files, so they keep the precision that the model has.
            save_pretrained(
                self.model, folder, processing_class=self._processor(), dtype="model" if is_checkpoint else None
            )
        except NotExpressibleError as problem:
            warnings.warn(f"{folder} is for moe_comm.load_checkpoint only, since {problem}", stacklevel=2)
        with Writer(self._topology).draft(folder) as draft:
            on_first_rank(world_group(), self._save_settings, draft)

    def _save_settings(self, folder: Path) -> None:
        (folder / "training_args.bin").write_bytes(pickled(self.args))
        save_processing_class(self._processor(), folder)

    def _processor(self) -> ProcessingClass | None:
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self.args.save_only_model:
            self._save_resumable(output_dir)

    def _save_run(self, checkpoint: str) -> None:
        self._save_resumable(checkpoint, self._plain_optimizer(), {"scheduler": self.lr_scheduler})

    def _save_resumable(self, checkpoint: str, optimizer: Any = None, extra: dict[str, Any] | None = None) -> None:
        """Saves what the stock Trainer would restore: all weights, or all adapters, even those that are frozen."""
        adapters = set(getattr(self.model, "peft_config", ()))
        named = self.model.named_parameters()
        note_trained(parameter for name, parameter in named if not adapters.isdisjoint(name.split(".")))
        save_checkpoint(Path(checkpoint, RESUME), self.model, optimizer, extra=extra, frozen=not adapters)

    def _resume_model(self, checkpoint: str) -> None:
        self._load_resumable(checkpoint)

    def _resume_run(self, checkpoint: str) -> None:
        if not self.args.save_only_model:
            self._load_resumable(checkpoint, self._plain_optimizer(), {"scheduler": self.lr_scheduler})

    def _load_resumable(self, checkpoint: str, optimizer: Any = None, extra: dict[str, Any] | None = None) -> None:
        folder = Path(checkpoint, RESUME)
        load_checkpoint(folder, self.model, optimizer, extra=extra, frozen=False, weights_only=self._weights_only)

    def _plain_optimizer(self) -> Any:
        """Returns the optimizer without accelerate's wrapper."""
        return getattr(self.optimizer, "optimizer", self.optimizer)


class Trainer(ExpertParallelMixin, transformers.Trainer):
    """`transformers.Trainer` with `ExpertParallelMixin` applied, for models whose experts are spread over ranks.

    Args:
        model: A model from `convert`, `from_pretrained` or `upcycle`. It may have adapters, but no DDP wrapper.
        topology: The ranks to spread the experts over. By default, it is the topology that the model was loaded with,
            or else all ranks.
        placement: A `Placement`, or the path of one, which says which experts each rank holds. By default, it is the
            one that the model has.
        bias_update_rate: If this is above 0, `update_routers` moves the model's correction biases by it after each
            step.
        weights_only: As for `load_checkpoint`. Pass false to resume from a checkpoint that you trust, if its optimizer
            or its scheduler holds objects.
        log_routing: Whether `routing_health` is logged with each training loss.
        trace: A local folder into which `record_traffic` records, for `moe-comm report` and `plan`.
        trace_steps: How many steps are recorded, or a `range` of them. They count from 0 where training starts or
            resumes.
        more, options: The other arguments of the base class, such as `args` and `train_dataset`. With `fsdp=True` in
            `args`, the model is sharded by FSDP2.

    Raises:
        ValueError: For any other model, a placement that does not fit, and for `deepspeed`, `parallelism_config`,
            `auto_find_batch_size` or `model_init`.
        ImportError: If this release of transformers lacks a method that must be overridden.
    """


class _RouterUpdate(transformers.TrainerCallback):
    def __init__(self, bias_update_rate: float) -> None:
        self._rate = bias_update_rate

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        update_routers(kwargs["model"], bias_update_rate=self._rate)


def _training_arguments(candidates: list[object]) -> transformers.TrainingArguments:
    """Finds them among a Trainer's arguments, since each subclass has its own order. Without any, the defaults hold."""
    for candidate in candidates:
        if isinstance(candidate, transformers.TrainingArguments):
            return candidate
    return transformers.TrainingArguments()


def _check(model: nn.Module, args: Any, options: dict[str, Any]) -> None:
    if options.get("model_init") is not None or not isinstance(model, nn.Module) or not layers(model):
        raise ValueError("this Trainer needs a model from moe_comm.hf.convert, from_pretrained or upcycle")
    refuse_if_back_end(model, "use transformers' own Trainer")
    check_adapters(model)
    resolved(args.output_dir)  # This refuses a URL, of which transformers would make a local folder.
    if stages(model)[0] is not model:
        raise ValueError("Trainer wraps the model itself: pass it without DDP, and compile it with torch_compile=True")
    for name in ("deepspeed", "parallelism_config", "auto_find_batch_size"):
        if getattr(args, name, None):
            raise ValueError(f"TrainingArguments.{name} does not work with sharded experts: leave it out")
    if getattr(args, "precompute_ref_log_probs", False) and args.world_size > 1:
        raise ValueError("TRL's precompute_ref_log_probs hashes the weights, which are sharded: leave it out")
    if args.n_gpu > 1:
        raise ValueError(f"one process sees {args.n_gpu} GPUs: start one for each, with torchrun --nproc-per-node gpu")
