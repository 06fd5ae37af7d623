"""Other programs' files, rewritten as a trace of ours. They hold routes or loads alone: no sizes, bytes or times."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._util.files import read_bytes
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


def has_text(file: Path, text: str, within: int = 2**16) -> bool:
    """Returns whether an ASCII `text` is among a file's first bytes, in UTF-8 or UTF-16."""
    return text.encode() in read_bytes(file, within).replace(b"\0", b"")


def numbered_layers(numbers: np.ndarray) -> list[Layer]:
    """Names layers by their numbers as most transformers models do, so that a placement fits those models."""
    return [("model.layers", number, "mlp.experts") for number in numbers.tolist()]


def rewrite(recording: Recording, path: Path, folder: Path, steps: range | None, experts: int | None) -> ForeignTrace:
    """Writes the `recording` that is at `path` into `folder`, and opens it."""
    limits.require_count("the number of experts", experts, MOST_EXPERTS)
    layers: dict[int, set[Layer]] = defaultdict(set)
    parts_of: dict[int, set[int]] = defaultdict(set)  # the parts that have each rank's calls
    seen_steps = set()
    needed = 1  # the fewest experts that fit the calls
    is_guess = experts is None
    for number, part in enumerate(recording.parts):
        for call in part():
            limits.require_count(f"{path}: the number of ranks in the job", call.rank + 1, MOST_RANKS)
            seen_steps.add(call.step)
            layers[call.rank].update(call.layers)
            parts_of[call.rank].add(number)
            if call.ids is not None:
                limits.require_count(f"{path}: top-k", call.ids.shape[2], limits.MOST_TOP_K)
                needed = max(needed, int(call.ids.max(initial=0)) + 1)
            elif call.load is not None:
                needed = call.load.shape[1]
                is_guess = False
                if experts not in (None, needed):
                    raise ValueError(f"{path} has the loads of {needed} experts, not {experts}: leave --experts out")
    if not seen_steps:
        raise ValueError(f"{path} has no router records")
    if needed > (experts or MOST_EXPERTS):
        raise ValueError(f"{path} routes to expert {needed - 1}, but there are at most {experts or MOST_EXPERTS}")
    experts = experts or needed
    check_size(path, len(layers), len(seen_steps), len(set().union(*layers.values())), experts)

    numbers = {step: number for number, step in enumerate(sorted(seen_steps))}
    writers = []
    for rank, held in layers.items():
        names = {layer: ".".join(str(part) for part in layer if part != -1) for layer in sorted(held)}
        header = Header(
            rank, node_of_rank=[0] * (max(layers) + 1), group=[rank], layers=dict.fromkeys(names.values(), experts)
        )
        calls = (call for part in sorted(parts_of[rank]) for call in recording.parts[part]() if call.rank == rank)
        writers.append(_write_rank(folder, header, calls, list(names), numbers, recording.is_training))
    # Closing again renews each rank's end. One that ended long before another began would pass for an earlier job's.
    for writer in writers[:-1]:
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
    writer = TraceWriter(folder, header)
    experts = max(header.layers.values())
    # All records stay open, on disk, since calls may come in any order.
    records = np.asarray(np.memmap(folder / "scratch", header.step_type, "w+", shape=len(steps)))
    records["step"] = np.arange(len(steps))
    records["steps"] = 1
    place_of = {layer: place for place, layer in enumerate(layers)}
    for call in calls:
        places = [place_of[layer] for layer in call.layers]
        figures = records["layers"][steps[call.step]]
        ids = np.empty((len(places), 0, 0), int) if call.ids is None else call.ids
        load = _load(ids, experts) if call.load is None else call.load
        tokens, top_k = ids.shape[1:]
        counters = {"calls": 1, "tokens": tokens, "load": load, "kept": load, "work": load.sum(1, keepdims=True)}
        if is_training:
            counters |= {"trained": 1, "returned": 1, "trained_tokens": tokens}
        for name, more in counters.items():
            figures[name][places] = figures[name][places] + more
        figures["top_k"][places] = top_k
        figures["longest"][places] = np.maximum(figures["longest"][places], tokens)
        if tokens:
            count, start, stride = sampled_tokens(tokens, top_k, steps[call.step])
            ids = ids[:, (start + stride * np.arange(count)) % tokens]
        for place, routes, layer_load in zip(places, ids, load, strict=True):
            slot = writer.draw_slot(place) if tokens or layer_load.any() else None
            if slot is not None:
                writer.write_sample(place, slot, steps[call.step], tokens, routes, layer_load)
    for number in range(len(records)):
        writer.write_step(np.array(records[number : number + 1]))
    writer.close()
    return writer


def _load(ids: np.ndarray, experts: int) -> np.ndarray:
    """Counts each layer's choices of each expert, and leaves out those that are -1."""
    return np.array([np.bincount(routes.ravel().astype(int) + 1, minlength=experts + 1)[1:] for routes in ids])
