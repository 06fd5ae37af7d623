"""vLLM's and SGLang's routed experts: an array of `[tokens, layers, k]` for each request, saved with `numpy.save`."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..._util.files import read_bytes
from ..._util.served_routes import expert_ids, read_array
from ...pricing import limits
from .foreign import Call, Recording, check_size, numbered_layers

TOKENS_PER_STEP = 1024
_CAVEAT = (
    "vLLM's arrays hold routes alone. They do not tell the bytes sent, the time taken, which rank held which expert, "
    f"or which requests shared a batch. Every {TOKENS_PER_STEP:,} tokens, in the order of the files, count as one step."
)


def has_written(file: Path) -> bool:
    """Returns whether a file may hold routes. One that is damaged may, and `read` then names its fault."""
    magic = np.lib.format.MAGIC_PREFIX
    if not magic.startswith(read_bytes(file, len(magic))):
        return False
    try:
        array = np.lib.format.open_memmap(file, "r")
    except (ValueError, EOFError, OverflowError):
        return True
    return array.ndim == 3 and array.dtype.kind in "iu"


def read(files: list[Path]) -> Recording:
    shapes = [_opened(file).shape for file in files]
    for file, shape in zip(files, shapes, strict=True):
        if shape[1:] != shapes[0][1:]:
            raise ValueError(
                f"{file} has {shape[1]} layers with top-{shape[2]}, but {files[0].name} has {shapes[0][1]} with "
                f"top-{shapes[0][2]}: give the routes of one model"
            )
    tokens = sum(shape[0] for shape in shapes)
    path = files[0] if len(files) == 1 else files[0].parent
    check_size(path, ranks=1, steps=math.ceil(tokens / TOKENS_PER_STEP), layers=shapes[0][1], experts=1)
    is_sparse = np.zeros(shapes[0][1], bool)
    for file in files:
        array = _opened(file)  # Its dense layers are 0 or -1. Anything else is checked as an id.
        is_sparse |= (array.max((0, 2), initial=0) > 0) | (array.min((0, 2), initial=0) < -1)
    routed = sum(map(len, _pieces(files, is_sparse, check=True)))
    if not is_sparse.any():
        raise ValueError(f"{path} has no routes: start vLLM with --enable-return-routed-experts")
    layers = numbered_layers(np.flatnonzero(is_sparse))

    def calls() -> Iterator[Call]:
        for step, ids in enumerate(_steps(_pieces(files, is_sparse))):
            yield Call(rank=0, step=step, layers=layers, ids=ids.swapaxes(0, 1))

    caveats = [_CAVEAT]
    if routed < tokens:
        caveats.append(f"{tokens - routed:,} of the {tokens:,} tokens have no routes in the files, and are left out.")
    return Recording([calls], caveats, model_layers=len(is_sparse))


def _opened(file: Path) -> np.ndarray:
    array = read_array(file, str(file))
    if array is None or array.ndim != 3 or 0 in array.shape[1:]:
        shape = [0] if array is None else list(array.shape)
        raise ValueError(f"{file} must be expert ids in the shape [tokens, layers, k], but has the shape {shape}")
    limits.require_count(f"{file}: top-k, which is the last dimension,", array.shape[2], limits.MOST_TOP_K)
    return array


def _pieces(files: list[Path], is_sparse: np.ndarray, check: bool = False) -> Iterator[np.ndarray]:
    """Yields the MoE layers' ids for the tokens that have routes."""
    for file in files:
        array = _opened(file)
        for start in range(0, len(array), TOKENS_PER_STEP):
            ids = expert_ids(array[start : start + TOKENS_PER_STEP, is_sparse], str(file))
            if check and _repeats(ids):
                raise ValueError(f"{file} has a token that chooses one expert twice: is its shape [tokens, layers, k]?")
            yield ids[(ids >= 0).any((1, 2))]


def _repeats(ids: np.ndarray) -> bool:
    """Returns whether some token chooses one expert twice."""
    ordered = np.sort(ids)
    return bool(((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any())


def _steps(pieces: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroups the pieces into steps of `TOKENS_PER_STEP` tokens."""
    waiting: list[np.ndarray] = []
    for piece in pieces:
        waiting.append(piece)
        if sum(map(len, waiting)) >= TOKENS_PER_STEP:
            ids = np.concatenate(waiting)
            yield ids[:TOKENS_PER_STEP]
            waiting = [ids[TOKENS_PER_STEP:]]
    if sum(map(len, waiting)):
        yield np.concatenate(waiting)
