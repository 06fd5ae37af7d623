"""Recording a running model's token traffic."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..dispatch.activity import Activity
from ..dispatch.plan import Plan
from ..dispatch.wire import Wire
from ..distributed.discovery import Model, named_layers, topology_of
from ..distributed.groups import Group, world_group
from ..distributed.topology import Topology
from ..kernels import Buckets, select_kernels
from ..layer.base import ExpertLayer
from ..stored import FilePath, cause_of, resolved
from ..torch_compat import is_recomputing, is_reentrant_first_pass
from ..validation import require_positive_int
from .clock import Clock, CudaClock
from .figures import step_metrics
from .probes import RoutingProbe, routing_probes
from .records import IN_FLIGHT, Header, TraceWriter, sampled_tokens

_PLACE = {activity: place for place, activity in enumerate(Activity)}


@contextmanager
def record_traffic(model: Model, path: FilePath, *, steps_per_record: int = 1) -> Iterator["Recorder"]:
    """A context that writes a trace of every pass inside it, for `moe-comm report`. It calls no collective.

    If the trace cannot be written, it warns once and stops, and the run goes on.

    Args:
        model: One with MoE layers, a list of pipeline stages, or a transformers model that has not been converted.
        path: The folder. An earlier recording there moves into a subfolder.
        steps_per_record: Adds so many steps up into one record, for a smaller trace.

    Yields:
        A recorder. Call its `step()` after each step. Its `metrics()` has this rank's latest figures.

    Raises:
        ValueError: If the model has no layer to record, or is being recorded already.
    """
    require_positive_int(steps_per_record=steps_per_record)
    layers: dict[str, ExpertLayer] = named_layers(model) or {**routing_probes(model)}
    if not layers:
        raise ValueError("the model has no MoE layer, and no experts module that is called with each token's ids")
    if any(layer.layout.meter is not None for layer in layers.values()):
        raise ValueError("this model's traffic is being recorded already")
    recorder = Recorder(layers, topology_of(model), resolved(path), steps_per_record)
    for layer, meter in zip(layers.values(), recorder._meters, strict=True):
        layer.layout = dataclasses.replace(layer.layout, meter=meter)
    watchers = [layer for layer in layers.values() if isinstance(layer, RoutingProbe)]
    hooks = [layer.experts.register_forward_pre_hook(layer.watch, with_kwargs=True) for layer in watchers]
    try:
        yield recorder
    finally:
        for hook in hooks:
            hook.remove()
        for layer in layers.values():
            layer.layout = dataclasses.replace(layer.layout, meter=None)
        recorder._close()


class Recorder:
    def __init__(
        self, layers: dict[str, ExpertLayer], topology: Topology | None, folder: Path, steps_per_record: int
    ) -> None:
        first, world = next(iter(layers.values())), world_group()
        self._device = first.device_or(topology)
        self._header = Header(
            rank=world.rank,
            node_of_rank=[0] * world.size if topology is None else topology.node_of_rank,
            group=[world.rank] if topology is None else list(topology.experts.flat.ranks),
            layers={name: layer.num_experts for name, layer in layers.items()},
            expert_bytes=list(map(_trainable_bytes_per_expert, layers.values())),
            expert_parameters=list(map(_parameters_per_expert, layers.values())),
            device=self._device.type,
            links=None if topology is None or topology.links is None else topology.links.as_dict(),
            steps_per_record=steps_per_record,
        )
        self._type = self._header.step_type
        self._folder = folder
        self._writer: TraceWriter | None = None
        try:
            self._writer = TraceWriter(folder, self._header)
        except OSError as error:
            self._stop(error)
        self._clock = CudaClock(self._device) if self._device.type == "cuda" else Clock()
        self._meters = [_LayerMeter(self, number, layer) for number, layer in enumerate(layers.values())]
        self._step = 0
        self._latest: np.ndarray | None = None
        self._open_record()

    def step(self) -> None:
        """Ends a step."""
        self._step += 1
        if self._step % self._header.steps_per_record == 0:
            self._end_record(self._header.steps_per_record)
        self._clock.catch_up()

    def metrics(self) -> dict[str, float]:
        """This rank's figures for the latest step that the device has finished. Empty until there is one."""
        self._clock.catch_up()
        return {} if self._latest is None else step_metrics(self._header, self._latest)

    def _write(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._writer is not None:
                method(self._writer, *arguments)
        except OSError as error:
            self._stop(error)

    def _stop(self, error: OSError) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.abandon(cause_of(error))
        warnings.warn(f"recording has stopped, since {self._folder} cannot be written: {cause_of(error)}", stacklevel=2)

    def _open_record(self) -> None:
        self._record, self._since = np.zeros(1, self._type), self._clock.now()
        self._record["step"] = self._step
        self._counts = [self._record["layers"][field][0].reshape(len(self._meters), -1) for field in _COUNTED]
        widths = [counts.shape[1] for counts in self._counts]
        with torch.inference_mode(False):
            self._on_device = torch.zeros(len(self._meters), sum(widths), dtype=torch.int64, device=self._device)
        for meter, row in zip(self._meters, self._on_device, strict=True):
            meter.figures, meter.counts = self._record["layers"][0, meter.number], row.split(widths)

    def _end_record(self, steps: int) -> None:
        record, targets = self._record, self._counts

        def write(counts: np.ndarray) -> None:
            ends = np.cumsum([target.shape[1] for target in targets])
            for target, values in zip(targets, np.split(counts, ends[:-1], axis=1), strict=True):
                target[:] = values
            self._latest = record
            self._write(TraceWriter.write_step, record)

        record["steps"] = steps
        self._clock.add_time(record["seconds"], 0, self._since)
        self._clock.when_ready(write, self._on_device)
        self._open_record()

    def _close(self) -> None:
        left = self._step % self._header.steps_per_record
        if self._record["layers"]["calls"].any() or self._record["layers"]["bytes"].any():
            self._end_record(left or 1)
        self._clock.catch_up(wait=True)
        self._write(TraceWriter.close)
        self._writer = None


def _trainable_bytes_per_expert(layer: ExpertLayer) -> int:
    """Gradients reach the stacks whole, also where only adapters on them train."""
    parameters = list(layer.experts.parameters())
    size = sum(p.numel() * p.itemsize for p in parameters) if any(p.requires_grad for p in parameters) else 0
    return size // _experts_in(layer, parameters)


def _parameters_per_expert(layer: ExpertLayer) -> int:
    parameters = list(layer.experts.parameters())
    return sum(parameter.numel() for parameter in parameters) // _experts_in(layer, parameters)


def _experts_in(layer: ExpertLayer, parameters: Sequence[Tensor]) -> int:
    return layer.num_experts if isinstance(next(iter(parameters), None), DTensor) else max(layer.layout.held_experts, 1)


_COUNTED = ("load", "kept", "work", "padding")  # on the device


class _LayerMeter:
    """One layer's `Meter`. It adds to `figures`, its part of the open record, and to `counts` on the device."""

    figures: Any
    counts: Sequence[Tensor]

    def __init__(self, recorder: Recorder, number: int, layer: ExpertLayer) -> None:
        self._recorder, self.number, self._layer, self._clock = recorder, number, layer, recorder._clock
        self._place_of = {rank: place for place, rank in enumerate(recorder._header.group)}
        self._in_flight = 0

    def planned(self, plan: Plan, wire: Wire, ids: Tensor, kept: Tensor) -> None:
        figures, layout, tokens = self.figures, self._layer.layout, len(ids)
        if is_recomputing():
            figures["recomputed"] += 1
            return
        figures["calls"] += 1
        if any(plan.needs) or is_reentrant_first_pass():
            figures["trained"] += 1
            figures["trained_tokens"] += tokens
        figures["returned"] += plan.needs.tokens or is_reentrant_first_pass()
        figures["tokens"] += tokens
        figures["longest"] = max(figures["longest"], tokens)
        figures["top_k"], figures["hidden"], figures["itemsize"] = wire.top_k, wire.hidden, wire.dtype.itemsize
        if plan.lending is not None:
            figures["moved"] += np.array(plan.lending.moved, np.int32)
            np.add.at(figures["lent"], [layout.local_experts[expert] for expert in plan.lending.lent], 1)
        if tokens == 0:
            return

        def count(ids: Tensor, width: int, buckets: int) -> Tensor:
            kernels = select_kernels(layout.config.kernels, ids.device)
            return kernels.count(ids, Buckets(0, width, buckets), tokens, 1)[0, 1].to(self._recorder._device)

        ids, experts = ids.int().contiguous(), layout.num_experts
        load = served = count(ids, 1, experts)
        if layout.config.capacity_factor is not None:
            served = count(ids.masked_fill(kept < 0, -1), 1, experts)
        for total, part in zip(
            self.counts, (load, served, count(kept, layout.experts_per_rank, layout.ranks)), strict=False
        ):
            total[: len(part)].add_(part)
        self._sample(ids, load)

    def _sample(self, ids: Tensor, load: Tensor) -> None:
        writer, step = self._recorder._writer, self._recorder._step
        if writer is not None and (slot := writer.draw_slot(self.number)) is not None:
            count, start, stride = sampled_tokens(len(ids), ids.shape[1], step)
            chosen = ids[(start + stride * torch.arange(count, device=ids.device)) % len(ids)]
            write = functools.partial(
                self._recorder._write, TraceWriter.write_sample, self.number, slot, step, len(ids)
            )
            self._clock.when_ready(write, chosen, load)

    def padded(self, index: Tensor) -> None:
        self.counts[-1].add_((index < 0).sum().to(self._recorder._device))

    def started(self, activity: Activity, group: Group, send: Sequence[int], row_bytes: int) -> None:
        rows, size = self.figures["rows"][_PLACE[activity]], self.figures["bytes"][_PLACE[activity]]
        places, sent = [self._place_of[rank] for rank in group.ranks], np.array(send, dtype=np.uint64)
        sent[group.rank] = 0
        rows[places] += sent
        size[places] += sent * np.uint64(row_bytes)
        if not self._in_flight:
            self._since = self._clock.now()
        self._in_flight += 1

    def finished(self) -> None:
        self._in_flight -= 1
        if not self._in_flight:
            self._clock.add_time(self.figures["seconds"], IN_FLIGHT, self._since)

    def timing(self, activity: Activity) -> AbstractContextManager:
        return _Timing(self._clock, self.figures["seconds"], _PLACE[activity])


@dataclasses.dataclass
class _Timing(AbstractContextManager):
    clock: Clock
    seconds: np.ndarray
    place: int

    def __enter__(self) -> None:
        self._since = self.clock.now()

    def __exit__(self, *exception: object) -> None:
        self.clock.add_time(self.seconds, self.place, self._since)
