"""The audit, which checks the results of training, so that no tool has to be known to be found at fault.

This module decides when the ranks look. `audit_reports.py` says what each of them sees, and `audit_findings.py` what
their reports show together.

An audit takes place at the end of a layer's call, where the expert-parallel group is known to be together. A rank that
has stepped its optimizer raises a flag in that call's check, so all ranks count the same steps even if one has skipped
its own. On GPUs, a call with static shapes learns of the flag only when the model's forward pass ends.
"""

import copy
import functools
import math
import os
import uuid
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compat.autograd import is_in_backward, is_reentrant_first_pass
from .._compat.compiler import uses_cuda_graphs
from .._compat.modes import unseen_by_modes
from ..comm.topology import Topology
from ..layer.base import ExpertLayer, LayerAudit
from .audit_findings import finding
from .audit_meeting import Meetings
from .audit_reports import Observer, Report, origins_of
from .discovery import Model, layers, topology_of

_VARIABLE = "MOE_COMM_AUDIT"
#: The number of steps between audits, once the first few are over. One rank reads all reports, so large jobs take more.
PERIOD = 64
#: Where no optimizer is seen, as when a loop updates weights by hand, an audit follows this many calls of the model.
_UNSEEN_CALLS = 8
_audits: weakref.WeakSet["Audit"] = weakref.WeakSet()


def start_audit(model: nn.Module, topology: Topology, data_parallel: str | None) -> None:
    """Puts a model that has just been sharded under audit. Every rank calls it."""
    stage = topology.stage.flat
    if "fake" in stage.backends:  # A dry run has neither other ranks nor values.
        return
    # A restarted job may find the keys of its last attempt in the store.
    audit = Audit(model, topology, data_parallel, _Names(stage.gather_objects(uuid.uuid4().hex)[0]))
    for layer in layers(model):
        if layer.audit is None:
            _accept_experts(layer)
        layer.audit = audit


def audit_before_saving(model: Model) -> None:
    """Raises on every rank if the model is not fit to be saved. Every rank of every pipeline stage calls it."""
    topology = topology_of(model)
    if topology is None:
        return
    audits = dict.fromkeys(layer.audit for layer in layers(model))
    found = [audit.finding_now() for audit in audits if isinstance(audit, Audit)]
    for of_rank in topology.world.gather_objects(found):
        for problem in of_rank:
            _raise_if_found(problem)


class _Names:
    """Names a model and its copies in the order in which they first train, since one rank may make more copies."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._taken = 0

    def take(self) -> str:
        self._taken += 1
        return f"{self._job} {self._taken}"


class Audit(LayerAudit):
    """The audit of one model. Its layers own it, so it refers to the model only weakly."""

    def __init__(self, model: nn.Module, topology: Topology, data_parallel: str | None, names: _Names) -> None:
        self._model = weakref.ref(model)
        self._topology = topology
        self._data_parallel = data_parallel
        self._names = names
        self._name: str | None = None
        self._observer = Observer(topology, data_parallel)
        self._meetings = Meetings(topology.stage.flat)
        self._period = max(PERIOD, topology.stage.flat.size)
        self._calls = 0  # the training calls of all layers
        self._next_unseen: float = 0  # the call at which to look, for as long as no optimizer has been seen
        self._flags = 0  # The first call raises one, and so does each step. All ranks count alike.
        self._has_stepped = False  # since the latest flag
        # Every rank may have loaded one rank's experts, which even an evaluation must notice.
        self._doubts_load = False
        # Replicas may make different numbers of calls, so with those only steps tell when weights should be equal.
        self._is_one_group = topology.replicas.flat.size == 1
        _audits.add(self)
        _watch_steps()

    def __deepcopy__(self, memo: dict) -> "Audit | None":
        """A copy of the whole model gets an audit of its own, and a copy of a part gets none."""
        model = self._model()
        if model is None or id(model) not in memo:
            return None
        return Audit(memo[id(model)], copy.deepcopy(self._topology, memo), self._data_parallel, self._names)

    def __reduce__(self) -> tuple:
        return type(None), ()

    def after_load(self, layer: ExpertLayer) -> None:
        if layer.has_loaded_all_experts:
            _accept_experts(layer)
        elif layer.layout.ranks > 1 and self._is_one_group:
            self._doubts_load = True

    def before_call(self, layer: ExpertLayer, trains: bool) -> None:
        if is_in_backward():
            return
        trains = trains or torch.is_grad_enabled() or is_reentrant_first_pass()
        self._calls += trains
        is_unseen = self._calls > self._next_unseen and not self._observer.steps
        is_wanted = self._doubts_load or (trains and (self._has_stepped or is_unseen))
        layer.order.flag = is_wanted and _may_look(layer.device_or(None))
        layer.order.on_late_flag = self.after_flag

    def after_flagged_call(self, layer: ExpertLayer) -> None:
        if not is_in_backward():  # A recomputation may run while the next micro-batch is paused in the same layer.
            layer.order.flag = False
            self.after_flag()

    def before_step(self, optimizer: Optimizer) -> None:
        """Notes a step of any optimizer in the process."""
        model = self._model()
        if model is None or not self._flags or not self._observer.note_step(model, optimizer, self._has_stepped):
            return
        # The gradients are at hand only now, and are whole unless the optimizer runs inside the backward pass.
        if not self._has_stepped and self._is_due(self._flags) and not is_in_backward():
            found = layers(model)
            if found and found[0].audit is self and _may_look(found[0].device_or(None)):
                with unseen_by_modes(), torch.no_grad():
                    self._observer.note_gradients(model)
        self._has_stepped = True

    def after_flag(self) -> None:
        """Counts a call in which some rank has raised the flag, and audits the model if that is due."""
        steps = self._flags
        self._flags += 1
        self._has_stepped = self._doubts_load = False
        model = self._model()
        if model is not None and not self._observer.steps:
            later = max(2 * self._calls, _UNSEEN_CALLS * len(layers(model)))
            self._next_unseen = later if self._is_one_group else math.inf
        if model is None or not self._is_due(steps):
            return
        self._name = self._name or self._names.take()
        _raise_if_found(self._meetings.hold(f"{self._name} {steps}", self._report(model, in_training=True), finding))

    def finding_now(self) -> str | None:
        """Returns what is wrong with the model, on the first rank of its stage. Every rank of the stage calls it."""
        model, stage = self._model(), self._topology.stage.flat
        reports = stage.gather_objects(None if model is None else self._report(model, in_training=False))
        return finding(reports) if stage.rank == 0 else None

    def _is_due(self, steps: int) -> bool:
        return steps <= 4 or steps in (8, 16, 32) or steps % self._period == 0

    def _report(self, model: nn.Module, *, in_training: bool) -> Report | None:
        if _is_off():
            return None
        with unseen_by_modes(), torch.no_grad():
            return self._observer.report(model, in_training=in_training)


def _accept_experts(layer: ExpertLayer) -> None:
    """Notes that the experts now have values that the user chose, copies included."""
    if layer.layout.ranks > 1:
        with unseen_by_modes():
            layer.origins = origins_of(layer)


@functools.cache
def _watch_steps() -> None:
    """Hooks the steps of every optimizer in this process, since torch tells a model nothing of its optimizers."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for audit in list(_audits):
            audit.before_step(optimizer)


def _may_look(device: torch.device) -> bool:
    """Returns whether values may be read now. A CUDA graph forbids that, and a rank that replays one runs no Python."""
    return not (_is_off() or uses_cuda_graphs(device))


def _is_off() -> bool:
    return os.environ.get(_VARIABLE) == "0"


def _raise_if_found(problem: str | None) -> None:
    if problem is not None:
        raise RuntimeError(f"{problem} If you mean this to happen, set {_VARIABLE}=0, which turns the audit off.")
