"""Reads the routes that inference servers return, for replay and for the profiler. It needs no torch.

A request's routes are expert ids `[tokens, layers, k]`. vLLM gives such an array, and over HTTP its `.npy` file in
base64. SGLang gives the same ids flat, as int32, and over HTTP their bytes in base64.
"""

import base64
import io
import tokenize
from pathlib import Path

import numpy as np

#: This many zeros in a row are taken to be a gap in top-1 routes, and no longer a choice of expert 0.
_ZEROS_IN_A_GAP = 8
_DAMAGED = (ValueError, TypeError, OverflowError, SyntaxError, EOFError, MemoryError, tokenize.TokenError)
_LISTS = (list, tuple)


def split_requests(routes: object) -> list[object]:
    """Returns the items of a list of requests' routes. One request's routes, even in nested lists, are one item."""
    if isinstance(routes, np.ndarray) and routes.dtype == object:
        routes = list(routes)
    if not isinstance(routes, _LISTS):
        return [routes]
    is_one_request = bool(routes) and _dimensions(routes[0]) in (0, 2)  # Its first item is an id, or a token.
    return [routes] if is_one_request else list(routes)


def _dimensions(value: object) -> int | None:
    if isinstance(value, _LISTS):
        inner = _dimensions(value[0]) if value else None
        return None if inner is None else inner + 1
    return 0 if isinstance(value, int | float) else getattr(value, "ndim", None)


def read_array(value: object, subject: str) -> np.ndarray | None:
    """Returns the integers in an array, in nested lists, in base64 or in a `.npy` file. None means no routes."""
    if value is None:
        return None
    try:
        array = _decoded(value)
    except _DAMAGED as error:
        raise ValueError(f"{subject} is truncated, or is not an array of numbers: {error}") from None
    if array.size == 0 and array.ndim == 1:
        return None
    if array.dtype.kind not in "iu":
        raise ValueError(
            f"{subject} must be expert ids in the shape [tokens, layers, k], but is {array.dtype.name} in the shape "
            f"{list(array.shape)}"
        )
    return array


def _decoded(value: object) -> np.ndarray:
    """Nothing here unpickles."""
    if isinstance(value, Path):
        return np.asarray(np.lib.format.open_memmap(value, "r"))
    if not isinstance(value, str | bytes):
        return np.asarray(value)
    content = base64.b64decode(value, validate=True)
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(content), allow_pickle=False)
    return np.frombuffer(content, "<i4")


def unflattened(array: np.ndarray, layers: int, top_k: int, subject: str) -> np.ndarray:
    """Gives SGLang's flat ids their shape."""
    if len(array) % (layers * top_k):
        raise ValueError(
            f"{subject} has {len(array)} ids, which are no whole number of tokens for {layers} layers with top-{top_k}"
        )
    return array.reshape(-1, layers, top_k)


def expert_ids(array: np.ndarray, subject: str) -> np.ndarray:
    """Returns the MoE layers' ids `[..., tokens, layers, k]` as int32, with a row of -1 wherever a route is missing.

    Servers mark a missing route by -1 or by zeros. No token chooses expert 0 twice, so only top-1 leaves a doubt.
    """
    if array.size and not -1 <= int(array.min()) <= int(array.max()) < 2**31:
        raise ValueError(f"{subject} has ids from {array.min()} to {array.max()}, which are not those of experts")
    ids = array.astype(np.int32, order="C")
    if ids.shape[-1] > 1:
        ids[~ids.any(-1)] = -1
    elif ids.size:
        ids[_gaps_in_top_1(ids)] = -1
    return ids


def _gaps_in_top_1(ids: np.ndarray) -> np.ndarray:
    """Finds the runs of tokens that have zero in every layer, and are too long for that to be the router's choice."""
    is_zero = np.count_nonzero(ids, axis=(-2, -1)) == 0
    begins_run = ~is_zero
    begins_run[..., 0] = True
    run = begins_run.cumsum().reshape(is_zero.shape)
    zeros_by_run = np.bincount(run.ravel(), is_zero.ravel()) * ids.shape[-2]
    return is_zero & (zeros_by_run[run] >= _ZEROS_IN_A_GAP)
