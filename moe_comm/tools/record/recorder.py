"""Recording a running model's token traffic."""

import dataclasses
import math
import socket
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.files import FilePath, cause_of, resolved
from ..._util.validation import require_positive_int
from ..._util.writer_lock import BusyError, WriterLock
from ...comm.groups import world_group
from ...layer.base import ExpertLayer
from ...parallel.discovery import Model, named_layers, topology_of
from ..traces.figures import step_metrics
from ..traces.records import Header, TraceWriter, sampled_tokens
from .clock import Clock, CudaClock
from .description import FirstBatch, describe
from .layer_meter import COUNTED, LayerMeter
from .probes import RoutingProbe, experts_probes, over_stages, router_probes
from .setups import nodes_by_launcher, setups_of
from .stopwatch import Step, Stopwatch


@contextmanager
def record_traffic(
    model: Model,
    path: FilePath,
    *,
    steps_per_record: int = 1,
    routers: str | Sequence[str] | None = None,
    num_experts: int | None = None,
    expert_ids: Callable[[Any], Tensor] | None = None,
) -> Iterator["Recorder"]:
    """A context that writes a trace of every pass inside it, for `moe-comm report`. It calls no collective.

    If the trace cannot be written, it warns once and stops, and the run goes on.

    Args:
        model: A module with MoE layers, a list of pipeline stages, or a transformers model that has not been
            converted. With `routers`, it can be any model.
        path: A local folder, and not a URL. An earlier recording there moves into a subfolder.
        steps_per_record: Adds so many steps up into one record, for a smaller trace.
        routers: For a model that does not use moe_comm, the names of its router modules, in which `*` matches
            anything: `"*.feed_forward.router"`. Each must return its tokens' expert ids, or a boolean routing map.
        num_experts: How many experts such a router chooses from, if it has no attribute that says so.
        expert_ids: A function from such a router's result to the ids, `[tokens, k]`, if it returns neither form.

    Yields:
        A recorder. Call its `step()` after each step. Its `metrics()` has this rank's latest figures.

    Raises:
        ValueError: If the model has no layer to record, or is being recorded already.
        RuntimeError: If another job is recording into the folder.
    """
    require_positive_int(steps_per_record=steps_per_record)
    layers: dict[str, ExpertLayer]
    if routers is not None:
        layers = {**router_probes(model, routers, num_experts, expert_ids)}
    elif num_experts is not None or expert_ids is not None:
        raise ValueError("num_experts and expert_ids describe another library's routers: name those with routers=")
    else:
        layers = over_stages(model, named_layers) or {**over_stages(model, experts_probes)}
    if not layers:
        raise ValueError("the model has no MoE layer that moe_comm knows: name its routers, as in routers='*.router'")
    if any(layer.layout.meter is not None for layer in layers.values()):
        raise ValueError("this model's traffic is being recorded already")
    recorder = Recorder(model, layers, resolved(path), steps_per_record)
    for layer, meter in zip(layers.values(), recorder._meters, strict=True):
        layer.layout = dataclasses.replace(layer.layout, meter=meter)
    hooks = [layer.attach() for layer in layers.values() if isinstance(layer, RoutingProbe)]
    try:
        yield recorder
    finally:
        for hook in hooks:
            hook.remove()
        for layer in layers.values():
            layer.layout = dataclasses.replace(layer.layout, meter=None)
        recorder._close()


class Recorder:
    """A recording that is under way. `record_traffic` makes it."""

    def __init__(self, model: Model, layers: dict[str, ExpertLayer], folder: Path, steps_per_record: int) -> None:
        first = next(iter(layers.values()))
        world = world_group()
        topology = topology_of(model)
        is_watched = isinstance(first, RoutingProbe)
        self._device = first.device_or(topology)
        self._header = Header(
            rank=world.rank,
            node_of_rank=nodes_by_launcher(world.size) if topology is None else topology.node_of_rank,
            group=[world.rank] if topology is None or is_watched else list(topology.experts.flat.ranks),
            layers={name: layer.num_experts for name, layer in layers.items()},
            expert_bytes=list(map(_trainable_bytes_per_expert, layers.values())),
            expert_parameters=list(map(_parameters_per_expert, layers.values())),
            device=self._device.type,
            links=None if topology is None or topology.links is None else topology.links.as_dict(),
            steps_per_record=steps_per_record,
            host=socket.gethostname(),
            setups=setups_of(list(layers.values()), model),
            model=describe(model, list(layers.values())),
        )
        self._type = self._header.step_type
        self._folder = folder
        self._writer: TraceWriter | None = None
        self._lock: WriterLock | None = None
        try:
            # Each rank locks its own files, since recording calls no collective.
            self._lock = WriterLock(folder, f".rank-{world.rank:05}.lock", is_shared=False)
            self._writer = TraceWriter(folder, self._header)
        except BusyError as error:
            raise RuntimeError(f"cannot record: {error}") from None
        except OSError as error:
            self._stop_for(error)
        self._clock = CudaClock(self._device) if self._device.type == "cuda" else Clock()
        self._stopwatch = Stopwatch(self._clock)
        self._meters = [
            LayerMeter(number, layer, self._header.group, self._stopwatch, self._sample)
            for number, layer in enumerate(layers.values())
        ]
        self._step = 0
        self._latest: np.ndarray | None = None
        self._first_batch = FirstBatch(model)
        self._make_counters()
        self._open_record()
        self._start_step()

    def step(self) -> None:
        """Ends a step. Call it once after each optimizer step, at the same place on every rank."""
        self._stopwatch.stop()
        if self._step == 0:
            self._note_first_batch()
        self._step += 1
        if self._step % self._header.steps_per_record == 0:
            self._end_record(self._header.steps_per_record)
        self._clock.catch_up()
        self._start_step()

    def metrics(self) -> dict[str, float]:
        """This rank's figures for the latest step that the device has finished. Empty until there is one."""
        self._clock.catch_up()
        return {} if self._latest is None else step_metrics(self._header, self._latest)

    def _note_first_batch(self) -> None:
        self._first_batch.end_first_step()
        if self._first_batch.shape is not None and self._header.model is not None:
            sequences, length = self._first_batch.shape
            model = dataclasses.replace(self._header.model, micro_batch=sequences, sequence_length=length)
            self._write(TraceWriter.write_model, model)

    def _write(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._writer is not None:
                method(self._writer, *arguments)
        except OSError as error:
            self._stop_for(error)

    def _stop_for(self, error: OSError) -> None:
        self._stop(cause_of(error), f"{self._folder} cannot be written: {cause_of(error)}")

    def _stop(self, cause: str, explanation: str) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.abandon(cause)
        warnings.warn(f"recording has stopped, since {explanation}", stacklevel=2)

    def _sample(self, layer: int, ids: Tensor, load: Tensor) -> None:
        """Writes some of a call's routes into the trace, if the call is drawn for the sample."""
        slot = None if self._writer is None else self._writer.draw_slot(layer)
        if slot is None:
            return
        step, tokens = self._step, len(ids)

        def write(chosen: np.ndarray, load: np.ndarray) -> None:
            if self._writer is not None and chosen.max() >= len(load):
                cause = f"a router chose expert {chosen.max()} of {len(load)}: pass the right num_experts"
                self._stop(cause, cause)
            self._write(TraceWriter.write_sample, layer, slot, step, tokens, chosen, load)

        count, start, stride = sampled_tokens(tokens, ids.shape[1], step)
        chosen = ids if count == tokens else ids[(start + stride * torch.arange(count, device=ids.device)) % tokens]
        self._clock.when_ready(write, chosen, load)

    def _start_step(self) -> None:
        """Starts timing a step. A record keeps the timeline of its last, which is the least likely to be a warm-up."""
        self._times = Step(self._record, keeps_spans=(self._step + 1) % self._header.steps_per_record == 0)
        self._stopwatch.start(self._times)

    def _make_counters(self) -> None:
        """Gives each layer a row of one tensor to count in, so that a record takes one copy from the device."""
        self._widths = [math.prod(self._type["layers"].base[field].shape) for field in COUNTED]
        with torch.inference_mode(False):
            self._on_device = torch.zeros(len(self._meters), sum(self._widths), dtype=torch.int64, device=self._device)
            for meter, row in zip(self._meters, self._on_device, strict=True):
                meter.counts = row.split(self._widths)

    def _open_record(self) -> None:
        self._record = np.zeros(1, self._type)
        self._record["step"] = self._step
        for meter, figures in zip(self._meters, self._record["layers"][0], strict=True):
            meter.figures = figures

    def _end_record(self, steps: int) -> None:
        record, times = self._record, self._times

        def write(counts: np.ndarray) -> None:
            layers = record["layers"][0]
            for field, width in zip(COUNTED, self._widths, strict=True):
                layers[field] = counts[:, :width].reshape(layers[field].shape)
                counts = counts[:, width:]
            self._latest = record
            self._write(TraceWriter.write_step, record, times.spans)

        for meter in self._meters:
            meter.add_up()
        record["steps"] = steps
        self._clock.when_ready(write, self._on_device)
        self._on_device.zero_()  # On a GPU, this follows the copy on the stream.
        self._open_record()

    def _close(self) -> None:
        self._first_batch.stop()
        if self._step == 0:
            self._note_first_batch()
        for meter in self._meters:
            meter.add_up()
        left = self._step % self._header.steps_per_record
        if self._record["layers"]["calls"].any() or self._record["layers"]["bytes"].any():
            self._stopwatch.stop()
            self._end_record(left or 1)
        self._clock.catch_up(wait=True)
        self._write(TraceWriter.close)
        self._writer = None
        if self._lock is not None:
            self._lock.release()


def _trainable_bytes_per_expert(layer: ExpertLayer) -> int:
    """Returns the size of one expert's gradients, which are only its adapters' if it is frozen."""
    return layer.store.per_expert(
        lambda parameter: parameter.numel() * parameter.itemsize if parameter.requires_grad else 0
    )


def _parameters_per_expert(layer: ExpertLayer) -> int:
    return layer.store.per_expert(lambda parameter: parameter.numel()) + layer.store.values_beyond_bytes()
