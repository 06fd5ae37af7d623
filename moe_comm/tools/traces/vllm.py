"""vLLM's routed experts: an array of `[tokens, layers, k]` for each request, saved with `numpy.save`."""

import math
import tokenize
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...pricing import limits
from .foreign import Call, Recording, check_size, numbered_layers

TOKENS_PER_STEP = 1024
_CAVEAT = (
    "vLLM's arrays hold routes alone. They do not tell the bytes sent, the time taken, which rank held which expert, "
    f"or which requests shared a batch. Every {TOKENS_PER_STEP:,} tokens, in the order of the files, count as one step."
)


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
    routed = 0
    for ids in _pieces(files, check=True):
        is_sparse |= (ids > 0).any((0, 2))  # Some releases keep the dense layers, as zeros.
        routed += len(ids)
    if not is_sparse.any():
        raise ValueError(f"{path} has no routes: start vLLM with --enable-return-routed-experts")
    layers = numbered_layers(np.flatnonzero(is_sparse))

    def calls() -> Iterator[Call]:
        for step, ids in enumerate(_steps(_pieces(files))):
            yield Call(rank=0, step=step, layers=layers, ids=ids.swapaxes(0, 1)[is_sparse])

    caveats = [_CAVEAT]
    if routed < tokens:
        caveats.append(f"{tokens - routed:,} of the {tokens:,} tokens have no routes in the files, and are left out.")
    return Recording([calls], caveats, model_layers=len(is_sparse))


def _opened(file: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(file, "r")  # This never unpickles.
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{file} is truncated, or is not an array of numbers from numpy.save: {error}") from None
    if array.ndim != 3 or array.dtype.kind not in "iu" or 0 in array.shape[1:]:
        raise ValueError(
            f"{file} must be expert ids in the shape [tokens, layers, k], but is {array.dtype.name} in the shape "
            f"{list(array.shape)}"
        )
    limits.require_count(f"{file}: top-k, which is the last dimension,", array.shape[2], limits.MOST_TOP_K)
    return np.asarray(array)


def _pieces(files: list[Path], check: bool = False) -> Iterator[np.ndarray]:
    """Yields the tokens that have routes. vLLM leaves zeros or -1 for others, such as those of a cached prefix."""
    for file in files:
        array = _opened(file)
        for start in range(0, len(array), TOKENS_PER_STEP):
            piece = array[start : start + TOKENS_PER_STEP]
            if check and not -1 <= int(piece.min()) <= int(piece.max()) < 2**31:
                raise ValueError(f"{file} has ids from {piece.min()} to {piece.max()}, which are not those of experts")
            ids = piece.astype(np.int32, order="C")
            if ids.shape[2] > 1:
                ids[~ids.any(2)] = -1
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
