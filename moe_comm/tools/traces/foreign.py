"""Other programs' files, rewritten as a trace of ours. They hold routes or loads alone: no sizes, bytes or times."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...pricing import limits
from .records import MOST_EXPERTS, Header, TraceWriter, sampled_tokens
from .trace import MOST_EXPERTS_IN_ALL, MOST_RANKS, Trace

#: The parts of a layer's name, by which layers are also ordered. A part that is -1 is left out of the name.
Layer = tuple[str | int, ...]


class Call(NamedTuple):
    """One batch's way through some layers. It has either their routes or their loads."""

    rank: int
    step: int
    layers: Sequence[Layer]
    ids: np.ndarray | None = None  # [layer, token, k], with -1 for no expert
    load: np.ndarray | None = None  # [layer, expert]


@dataclass
class Recording:
    """What a reader has found. Each of `parts` yields calls, and can do so again."""

    parts: list[Callable[[], Iterator[Call]]]
    caveats: list[str]
    is_training: bool = False
    model_layers: int | None = None  # with the dense ones, if layers are numbered as in the model
    cut: set[str] = field(default_factory=set)  # what turned out to be cut off, in sentences


class ForeignTrace(Trace):
    model_layers: int | None = None


def numbered_layers(numbers: np.ndarray) -> list[Layer]:
    """Named as in most transformers models, so that a placement fits those."""
    return [("model.layers", number, "mlp.experts") for number in numbers.tolist()]


def rewrite(recording: Recording, path: Path, folder: Path, steps: range | None, experts: int | None) -> ForeignTrace:
    """Writes the `recording` that is at `path` into `folder`, and opens it."""
    limits.require_count("the number of experts", experts, MOST_EXPERTS)
    layers: dict[int, set[Layer]] = defaultdict(set)
    seen, parts_of, needed, is_guess = set(), defaultdict(set), 1, experts is None
    for number, part in enumerate(recording.parts):
        for call in part():
            limits.require_count(f"{path}: the number of ranks in the job", call.rank + 1, MOST_RANKS)
            seen.add(call.step)
            layers[call.rank].update(call.layers)
            parts_of[call.rank].add(number)
            if call.ids is not None:
                limits.require_count(f"{path}: top-k", call.ids.shape[2], limits.MOST_TOP_K)
                needed = max(needed, int(call.ids.max(initial=0)) + 1)
            elif call.load is not None:
                needed, is_guess = call.load.shape[1], False
                if experts not in (None, needed):
                    raise ValueError(f"{path} has the loads of {needed} experts, not {experts}: leave --experts out")
    if not seen:
        raise ValueError(f"{path} has no router records")
    if needed > (experts or MOST_EXPERTS):
        raise ValueError(f"{path} routes to expert {needed - 1}, but there are at most {experts or MOST_EXPERTS}")
    experts = experts or needed
    check_size(path, len(layers), len(seen), len(set().union(*layers.values())), experts)

    numbers, writers = {step: number for number, step in enumerate(sorted(seen))}, []
    for rank, own in layers.items():
        names = {layer: ".".join(str(part) for part in layer if part != -1) for layer in sorted(own)}
        header = Header(rank, [0] * (max(layers) + 1), [rank], dict.fromkeys(names.values(), experts))
        calls = (call for part in sorted(parts_of[rank]) for call in recording.parts[part]() if call.rank == rank)
        writers.append(_write_rank(folder, header, calls, list(names), numbers, recording.is_training))
    for writer in writers[:-1]:  # Once more, since a rank that ended long before another began is from an earlier job.
        writer.close()
    try:
        trace = ForeignTrace(folder, steps)
    except ValueError as error:
        raise ValueError(str(error).replace(str(folder), str(path))) from None
    trace.model_layers = recording.model_layers
    trace.remarks += sorted(recording.cut)
    trace.caveats += recording.caveats
    if is_guess:
        trace.caveats.append(f"The highest id suggests {experts} experts. If the model has more, give --experts.")
    return trace


def check_size(path: Path, ranks: int, steps: int, layers: int, experts: int) -> None:
    sizes = {
        "ranks": (ranks, limits.MOST_RECORDED_RANKS),
        "steps": (steps, limits.MOST_STEPS),
        "layers": (layers, limits.MOST_LAYERS),
        "experts": (experts, MOST_EXPERTS),
        "experts in all layers": (layers * experts, MOST_EXPERTS_IN_ALL),
        "counts (ranks x steps x layers x experts)": (ranks * steps * layers * experts, limits.MOST_COUNTS),
    }
    for name, (size, most) in sizes.items():
        if size > most:
            raise ValueError(f"{path} has {size:,} {name}, but up to {most:,} can be read: give a part of it")


def _write_rank(
    folder: Path, header: Header, calls: Iterator[Call], layers: list[Layer], steps: dict[int, int], is_training: bool
) -> TraceWriter:
    writer, experts = TraceWriter(folder, header), max(header.layers.values())
    # On disk, since calls may come in any order.
    records = np.asarray(np.memmap(folder / "scratch", header.step_type, "w+", shape=len(steps)))
    records["step"], records["steps"] = np.arange(len(steps)), 1
    place_of = {layer: place for place, layer in enumerate(layers)}
    for call in calls:
        places, figures = [place_of[layer] for layer in call.layers], records["layers"][steps[call.step]]
        ids = np.empty((len(places), 0, 0), int) if call.ids is None else call.ids
        load = _load(ids, experts) if call.load is None else call.load
        tokens, top_k = ids.shape[1:]
        counters = {"calls": 1, "tokens": tokens, "load": load, "kept": load, "work": load.sum(1, keepdims=True)}
        if is_training:
            counters |= {"trained": 1, "returned": 1, "trained_tokens": tokens}
        for name, more in counters.items():
            figures[name][places] = figures[name][places] + more
        figures["top_k"][places], figures["longest"][places] = top_k, np.maximum(figures["longest"][places], tokens)
        if tokens:
            count, start, stride = sampled_tokens(tokens, top_k, steps[call.step])
            ids = ids[:, (start + stride * np.arange(count)) % tokens]
        for place, routes, own in zip(places, ids, load, strict=True):
            if (tokens or own.any()) and (slot := writer.draw_slot(place)) is not None:
                writer.write_sample(place, slot, steps[call.step], tokens, routes, own)
    for number in range(len(records)):
        writer.write_step(np.array(records[number : number + 1]))
    writer.close()
    return writer


def _load(ids: np.ndarray, experts: int) -> np.ndarray:
    return np.array([np.bincount(own.ravel().astype(int) + 1, minlength=experts + 1)[1:] for own in ids])
