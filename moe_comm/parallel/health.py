"""Adds up all ranks' tallies, and turns them into the figures that a training loop logs."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from ..comm.groups import world_group
from ..dispatch.placement.expert_map import contiguous_map
from ..layer.base import ExpertLayer
from .discovery import Model, named_layers, stages, unconverted_experts
from .job_layers import JobLayer, distinct_names, job_layers

PREFIX = "routing/"
_LOSSES = ("router_loss", "balance_loss", "z_loss", "aux_loss")
_BYTES = ("intra_node_bytes", "inter_node_bytes")


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


#: How the whole job's figure follows from those of its layers.
_OVER_LAYERS: dict[str, Callable[[list[float]], float]] = {
    "expert_skew": max,
    "rank_skew": max,
    "entropy": _mean,
    "aux_loss": _mean,
    **dict.fromkeys(("idle_experts", "choices", "dropped", "router_loss", "balance_loss", "z_loss"), sum),
    **dict.fromkeys(("sent_bytes", *_BYTES), sum),
}


def routing_health(model: Model) -> dict[str, float]:
    """Measures how the whole job has routed its tokens since the last call. Every rank calls it.

    It needs no setup, and makes one small all-reduce, for which it waits. Only passes in training mode with gradients
    count. Padding, recomputed tokens and CUDA graphs do not.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds, even if those have no MoE layer.

    Returns:
        The same floats on every rank. The whole job's are under keys such as `"routing/expert_skew"`, and each layer's
        under `"routing/<layer>/expert_skew"`. The figures are `expert_skew`, `rank_skew`, `idle_experts`, `choices`,
        `dropped`, `dropped_fraction`, `entropy`, `balance_loss`, `z_loss`, `router_loss`, `aux_loss`, `sent_bytes`,
        `intra_node_bytes` and `inter_node_bytes`. One that is not known, or not finite, is left out.

    Raises:
        ValueError: On every rank, if no rank has an MoE layer.
    """
    parts = stages(model)
    layers = job_layers(parts) if parts else []
    if not layers:
        raise ValueError(unconverted_experts(model) or "routing_health needs a model with MoE layers")
    records = [np.zeros((), _record_type(layer)) for layer in layers]
    own, rank = list(map(named_layers, parts)), world_group().rank
    for layer, record in zip(layers, records, strict=True):
        if rank in layer.ranks:
            _move_tally(own[layer.part][layer.name], layer.ranks, record)
    for part, by_name in zip(parts, own, strict=True):
        for held in by_name.values():
            held.watch_framework(part)

    by_layer = list(map(_figures, _add_up(records)))
    figures = {PREFIX + key: value for key, value in _of_job(by_layer).items()}
    for name, of_layer in zip(distinct_names(layers), by_layer, strict=True):
        # The first layer only keeps the `aux_loss`, which transformers computes over all of them.
        figures |= {f"{PREFIX}{name}/{key}": value for key, value in of_layer.items() if key != "aux_loss"}
    return {key: value for key, value in figures.items() if math.isfinite(value)}


def is_of_a_layer(key: str) -> bool:
    """Whether one of the keys that `routing_health` returns is a layer's, and not the whole job's."""
    return "/" in key.removeprefix(PREFIX)


def _record_type(layer: JobLayer) -> np.dtype:
    """Returns the fields that the ranks add up. In fp64, counts are exact up to 9e15."""
    scalars = [(name, float) for name in ("calls", "dropped", "entropy", "sampled_tokens", *_BYTES)]
    losses = [(name, float, (2,)) for name in _LOSSES]  # the sum, and the number of its terms
    return np.dtype([("load", float, (layer.experts,)), ("rows", float, (len(layer.ranks),)), *scalars, *losses])


def _move_tally(layer: ExpertLayer, ranks: tuple[int, ...], record: np.ndarray) -> None:
    """Writes this rank's counts into `record`, and starts them again. `ranks` are all that run the layer."""
    tally, traffic, group = layer.tally, layer.layout.traffic, layer.layout.hierarchy.flat
    places = np.searchsorted(ranks, group.ranks)
    record["calls"] = tally.calls
    for name, summed in tally.sums.items():
        total = summed.total().cpu().numpy()
        if name == "rows_by_rank":
            record["rows"][places] += total
        elif name == "rows_by_expert":
            record["rows"][places] += [total[list(held)].sum() for held in contiguous_map(len(total), group.size)]
        else:
            record[name] = total.reshape(record[name].shape)
    record["rows"][ranks.index(world_group().rank)] += tally.expert_rows
    for name, summed in tally.losses.items():
        record[name] = summed.total().sum().item(), summed.terms
    record["intra_node_bytes"], record["inter_node_bytes"] = traffic.intra_node_bytes, traffic.inter_node_bytes
    traffic.intra_node_bytes = traffic.inter_node_bytes = 0
    tally.restart()


def _add_up(records: list[np.ndarray]) -> list[np.ndarray]:
    """Sums each record over all ranks, with one all-reduce."""
    world = world_group()
    if world.size == 1:
        return records
    vectors = [record.reshape(1).view(float) for record in records]
    joined = torch.from_numpy(np.concatenate(vectors))
    if torch.cuda.is_available() and "cuda:nccl" in world.backends:
        joined = joined.cuda()
    dist.all_reduce(joined)
    totals = joined.cpu().split(list(map(len, vectors)))
    return [total.numpy().view(record.dtype).reshape(()) for total, record in zip(totals, records, strict=True)]


def _figures(record: np.ndarray) -> dict[str, float]:
    """Returns the figures of one layer that are known."""
    load, rows, figures = record["load"], record["rows"], {}
    choices, sent = load.sum(), record["intra_node_bytes"] + record["inter_node_bytes"]
    if choices > 0:
        figures["expert_skew"] = load.max() / load.mean()
        figures["idle_experts"] = np.count_nonzero(load == 0)
        figures["dropped_fraction"] = record["dropped"] / choices
    if rows.any():
        figures["rank_skew"] = rows.max() / rows.mean()
    if record["sampled_tokens"] > 0:
        figures["entropy"] = record["entropy"] / record["sampled_tokens"]
    if record["calls"] > 0:
        figures |= {"choices": choices, "dropped": record["dropped"]}
    if record["calls"] > 0 or sent > 0:
        figures |= {"sent_bytes": sent, **{name: record[name] for name in _BYTES}}
    for name in _LOSSES:
        total, terms = record[name]
        if terms > 0:
            figures[name] = total / terms
    return {name: float(value) for name, value in figures.items()}


def _of_job(by_layer: list[dict[str, float]]) -> dict[str, float]:
    figures = {}
    for name, over_layers in _OVER_LAYERS.items():
        if values := [of_layer[name] for of_layer in by_layer if name in of_layer]:
            figures[name] = over_layers(values)
    if figures.get("choices"):
        figures["dropped_fraction"] = figures["dropped"] / figures["choices"]
    return figures
