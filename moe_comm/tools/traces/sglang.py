"""SGLang's dumps of the experts' loads, and the placements that it takes."""

import json
import pickle
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._util.drafts import write_text
from ..._util.files import FilePath, resolved
from ..._util.json_files import read_json
from ..._util.units import format_size
from ...pricing import limits
from .foreign import Call, ForeignTrace, Recording, check_size, has_text, numbered_layers
from .trace import Trace

_KEY = "logical_count"
_MOST_CHOICES = 2**32 - 1  # of a layer in one step, which is what a record holds
_LOADS_ALONE = (
    "SGLang's dump holds only how often each expert was chosen, summed over all ranks. It does not tell the bytes "
    "sent, the time taken, which rank held which expert, or which experts a token chooses together."
)
_ONE_SUM = "These loads are summed over many batches, so a single batch may be much less even than they are."
_IN_A_RING = "SGLang overwrites its oldest steps when its buffer is full, so the steps may not be in the order of time."


def has_written(file: Path) -> bool:
    if file.suffix.lower() == ".json":
        return has_text(file, f'"{_KEY}"', within=min(file.stat().st_size, limits.MOST_JSON_BYTES))
    # `torch.save` writes the keys first, and uncompressed.
    return file.name.startswith("expert_distribution_recorder") or has_text(file, _KEY)


def read(files: list[Path]) -> Recording:
    dumps = []
    caveats = [_LOADS_ALONE]
    for file in files:
        counts = _counts(file)
        caveats.append(_ONE_SUM if counts.ndim == 2 else _IN_A_RING)
        counts = counts.reshape(-1, *counts.shape[-2:])
        dumps.append(counts[counts.any((1, 2))])  # The buffer is dumped whole, also if few steps have run.
        if counts.shape[1:] != dumps[0].shape[1:]:
            raise ValueError(
                f"{file} has {list(counts.shape[1:])} layers and experts, but {files[0].name} has "
                f"{list(dumps[0].shape[1:])}: give the dumps of one model"
            )
        check_size(file.parent, 1, sum(map(len, dumps)), *counts.shape[1:])
    sparse = np.flatnonzero(np.any([dump.any((0, 2)) for dump in dumps], 0))  # Dense layers are rows of zeros.
    if not len(sparse):
        raise ValueError(f"{files[0]} has only zeros: start SGLang's recording, send requests, and then dump it")
    layers = numbered_layers(sparse)

    def calls() -> Iterator[Call]:
        for step, load in enumerate(load for dump in dumps for load in dump):
            yield Call(rank=0, step=step, layers=layers, load=load[sparse])

    return Recording([calls], list(dict.fromkeys(caveats)), model_layers=dumps[0].shape[1])


def _counts(file: Path) -> np.ndarray:
    is_json = file.suffix.lower() == ".json"
    size = file.stat().st_size
    most = limits.MOST_JSON_BYTES if is_json else limits.MOST_TORCH_BYTES
    if size > most:
        raise ValueError(f"{file} has {format_size(size)}, but up to {format_size(most)} can be read: dump fewer steps")
    content = read_json(file) if is_json else _from_torch(file)
    if not isinstance(content, dict) or _KEY not in content:
        raise ValueError(
            f'{file} is neither a trace nor a dump of SGLang\'s expert loads: it has no "{_KEY}". '
            "SGLang writes that with --expert-distribution-recorder-mode stat"
        )
    wanted = f'{file}: "{_KEY}" must be numbers in the shape [layers, experts] or [steps, layers, experts]'
    try:
        counts = np.asarray(content[_KEY])
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{wanted}, with rows of one length") from None
    if counts.ndim not in (2, 3) or not counts.size or counts.dtype.kind not in "iuf":
        raise ValueError(f"{wanted}, but is {counts.dtype.name} in the shape {list(counts.shape)}")
    check_size(file, 1, len(counts) if counts.ndim == 3 else 1, *counts.shape[-2:])
    wrong = counts[~((counts >= 0) & (counts < np.inf) & (counts == counts.round()))]
    if wrong.size:
        raise ValueError(f'{file}: "{_KEY}" must be counts, which are whole and not negative, but has {wrong[0]}')
    if counts.max() > np.float64(_MOST_CHOICES) or counts.sum(-1, np.float64).max() > _MOST_CHOICES:
        raise ValueError(f"{file} has over {_MOST_CHOICES:,} choices in one step of a layer: scale all counts down")
    return counts.astype(np.uint32)


def _from_torch(file: Path) -> Any:
    import torch  # Only this kind of file needs it.

    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors and numbers. It is not loaded, since that could run code"
        ) from None
    except Exception as error:  # A damaged file raises whatever the unpickler stumbles over.
        raise ValueError(f"{file} is damaged, or is not from torch.save: {type(error).__name__}") from None


def layer_rows(trace: Trace, model_layers: int | None) -> list[str | None]:
    """Returns, for each of the model's layers, its name in the trace, or None if it is dense."""
    limits.require_count("--model-layers", model_layers, limits.MOST_LAYERS)
    if isinstance(trace, ForeignTrace):
        if trace.model_layers is None:
            raise ValueError("Megatron-Core's traces do not say where a layer is in the model: use a dump from SGLang")
        if model_layers not in (None, trace.model_layers):
            raise ValueError(
                f"the file has {trace.model_layers} layers, not {model_layers}. If it leaves out the model's dense "
                "layers, insert a layer of zeros for each"
            )
        model_layers = trace.model_layers
    if model_layers is None:
        raise ValueError(
            "SGLang wants a row for every layer, dense ones too: give --model-layers, as num_hidden_layers"
        )
    rows: list[str | None] = [None] * model_layers
    for name in trace.layers:
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        if len(numbers) != 1:
            raise ValueError(f"the name {name!r} does not tell the layer's number, as 'model.layers.3.mlp' would")
        if numbers[0] >= model_layers:
            raise ValueError(f"the trace has the layer {name!r}, so the model has more than {model_layers} layers")
        if rows[numbers[0]] is not None:
            raise ValueError(f"{rows[numbers[0]]!r} and {name!r} have one number, but SGLang has one row for each")
        rows[numbers[0]] = name
    return rows


def write_placement(path: FilePath, maps: Mapping[str, Sequence[Sequence[int]]], rows: list[str | None]) -> int:
    """Writes the file for `--init-expert-location`. Returns a layer's redundant experts, which SGLang must be told."""
    slots = {name: [expert for held in ranks for expert in held] for name, ranks in maps.items()}
    first = next(iter(slots.values()))
    experts = max(first) + 1
    default = [slot % experts for slot in range(len(first))]  # as SGLang fills them
    # SGLang passes every key on as an argument, so the file can have no other.
    content = {"physical_to_logical_map": [default if name is None else slots[name] for name in rows]}
    write_text(path, json.dumps(content) + "\n")
    return len(first) - experts


def server_flags(path: FilePath, redundant: int, ranks: int, nodes: int) -> str:
    """Returns the options with which SGLang runs the placement in `path` as it was priced."""
    flags = [
        f"--init-expert-location {shlex.quote(str(resolved(path)))}",
        f"--ep-size {ranks}",
        f"--ep-num-redundant-experts {redundant}",
    ]
    if redundant:  # By default, all of a rank's tokens for an expert go to one instance, which loads them unevenly.
        flags.append("--ep-dispatch-algorithm dynamic")
    flags.append(f"--tp-size {ranks}")  # With an all-to-all back end, this overrides --ep-size.
    if nodes > 1:
        flags.append(f"--nnodes {nodes}")
    return " ".join(flags)
