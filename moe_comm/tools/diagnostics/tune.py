"""Measures the fused GEMMs' tiles, and those GEMMs against `grouped_mm`, on one GPU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.pytree import tree_leaves
from ..._util.option_values import GEMMS, Shape
from ..._util.validation import require_positive_int
from ...dispatch.wire import Wire
from ...experts.choice import shape_key, stacked_experts
from ...experts.weights import ExpertWeights
from ...kernels import Activation, Buckets, ExpertInput, select_kernels
from ...kernels.gpu import gpu_of
from ...kernels.tiles import BATCHES, Problem, batch_of, default_tile
from ...kernels.torch_gemms import has_native_kernel
from ...kernels.tuning import Tile, Tuning, trying
from .layer_bench import check_room
from .measure import median_seconds

_SWIGLU = Activation("silu", True)
_CANDIDATES = {
    "large": [
        Tile(128, 256, 64, 8, 3, 1),
        Tile(128, 256, 64, 8, 4, 1),
        Tile(128, 128, 64, 8, 4, 1),
        Tile(128, 128, 64, 4, 3, 2),
        Tile(256, 128, 64, 8, 3, 1),
        Tile(64, 128, 64, 4, 4, 2),
        Tile(128, 128, 32, 4, 4, 2),
        Tile(128, 64, 32, 4, 3, 2),
    ],
    "small": [Tile(64, 64, 64, 4, 4, 2), Tile(32, 128, 64, 4, 4, 2), Tile(64, 256, 64, 8, 3, 1)],
    "decode": [Tile(16, 32, 128, 2, 4, 4), Tile(16, 128, 64, 4, 4, 2), Tile(16, 128, 128, 4, 3, 2)],
}
_WORTH_A_CHANGE = 0.98  # A smaller gain over the default is noise.


class Winner(NamedTuple):
    key: str
    choice: Tile | str
    seconds: float
    gain: float  # in speed, over the default tile or over the other kind of GEMM


class Tuner:
    """One rank's SwiGLU experts in a job of `ranks`, with the rows that even routing would bring them."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, wire_dtype: torch.dtype | None, ranks: int, device: torch.device
    ) -> None:
        require_positive_int(**shape._asdict(), ranks=ranks)
        self._shape, self._ranks, self._device, self._groups = shape, ranks, device, -(-shape.experts // ranks)
        self._kernels: Any = select_kernels("triton", device)
        self._wire = Wire(dtype, shape.hidden, shape.top_k, torch.float32, wire_dtype)
        self._random = functools.partial(torch.randn, dtype=dtype, device=device)
        check_room(9 * self._groups * shape.hidden * shape.ffn * dtype.itemsize, device)
        sides = (2 * shape.ffn, shape.hidden), (shape.hidden, shape.ffn)
        self._weights = ExpertWeights(*(self._random(self._groups, n, k).div_(k**0.5) for n, k in sides))

    def improve(self, tuning: Tuning, rounds: int) -> Iterator[Winner]:
        """Enters each winner in `tuning` as it is found, beginning with those of the shape's own batch."""
        require_positive_int(rounds=rounds)
        size = self._shape.tokens * self._shape.top_k
        own_batch, rows = batch_of(size / self._groups), self._rows(size)
        yield from self._tiles(tuning, rows, own_batch, rounds)
        if has_native_kernel(self._groups, self._weights.up, self._weights.down):
            with trying(tuning):
                seconds = self._time({gemm: functools.partial(self._step, rows, gemm) for gemm in GEMMS}, rounds)
            best = tuning.gemms[shape_key(self._weights)] = min(seconds, key=seconds.__getitem__)
            yield Winner(shape_key(self._weights), best, seconds[best], max(seconds.values()) / seconds[best])
        for batch in ("small", "decode"):
            if BATCHES[batch] < BATCHES[own_batch]:
                yield from self._tiles(tuning, self._rows(self._groups * BATCHES[batch] // 2), batch, rounds)

    def _tiles(self, tuning: Tuning, rows: ExpertInput, batch: str, rounds: int) -> Iterator[Winner]:
        from triton.runtime.errors import OutOfResources

        gpu = gpu_of(self._device)
        for problem, run in self._gemms(rows, with_weight_gradients=batch == "large").items():
            key, default = problem.key(gpu, batch), default_tile(problem, gpu, batch)
            expected, steps = _with_tile(key, default, run), {}
            for tile in dict.fromkeys([default, *_CANDIDATES[batch]]):
                with suppress(OutOfResources):
                    _require_near(_with_tile(key, tile, run), expected, f"{key} with {tile}")
                    steps[tile] = functools.partial(_with_tile, key, tile, run)
            seconds = self._time(steps, rounds)
            best = min(seconds, key=seconds.__getitem__)
            best = tuning.tiles[key] = best if seconds[best] < _WORTH_A_CHANGE * seconds[default] else default
            yield Winner(key, best, seconds[best], seconds[default] / seconds[best])

    def _time(self, steps: dict[Any, Any], rounds: int) -> dict[Any, float]:
        # Several launches in a row, so that the host's share hides behind the device's.
        repeats = 4 if self._device.type == "cuda" else 1

        def repeated(step: Callable[[], object]) -> None:
            for _ in range(repeats):
                step()

        steps = {name: functools.partial(repeated, step) for name, step in steps.items()}
        return {
            name: took / repeats for name, took in median_seconds(steps, self._device, rounds, repeats // 2).items()
        }

    def _rows(self, size: int) -> ExpertInput:
        kernels, device, form = self._kernels, self._device, self._wire.to_experts(with_metadata=True)
        held = max(size // max(self._shape.top_k // self._ranks, 1), 1)
        tokens, own, received = self._random(held, self._shape.hidden), max(held // self._ranks, 1), None
        if self._ranks > 1:
            received = form.payload(form.empty(held - own, device))
            kernels.gather(tokens, None, torch.arange(own, held, dtype=torch.int32, device=device), received)
        ids = torch.randint(self._groups, (size, 1), dtype=torch.int32, device=device)
        order = kernels.permute(ids, Buckets(0, 1, self._groups), size, 0, torch.rand(size, 1, device=device))
        index = (order.gather_index.long() * held // size).int()
        return ExpertInput(kernels, tokens[:own], received, index, order.offsets, order.gates)

    def _gemms(self, rows: ExpertInput, with_weight_gradients: bool) -> dict[Problem, Callable[[], Any]]:
        fused, (up, down, *_), dtype = self._kernels.fused_gemms, self._weights, rows.own.dtype
        arrives, hidden, ffn = dtype if rows.received is None else rows.received.dtype, *down.shape[1:]
        pre, narrow = self._random(len(rows.gates), 2 * ffn), self._random(len(rows.gates), ffn)
        gradient = functools.partial(fused.sum_weight_gradients, scale=1.0, total=None, is_last=True)
        gemms = {
            ("up", arrives, hidden, 2 * ffn): lambda: fused.project_up(rows, up.mT, None, _SWIGLU, keeps_pre=True),
            ("plain", dtype, ffn, hidden): lambda: fused.project(rows, down.mT, narrow),
            ("down backward", arrives, hidden, ffn): lambda: fused.project_down_backward(rows, down, _SWIGLU, pre),
            ("plain", dtype, 2 * ffn, hidden): lambda: fused.project(rows, up, pre),
        }
        if with_weight_gradients:  # They have one tile for all batches.
            gemms["weight gradient", arrives, 2 * ffn, hidden] = lambda: gradient([(rows, pre)], rows_first=False)
            gemms["weight gradient", arrives, hidden, ffn] = lambda: gradient([(rows, narrow)], rows_first=True)
        return {Problem(kind, dtype, source, (k, n)): run for (kind, source, k, n), run in gemms.items()}

    def _step(self, rows: ExpertInput, gemm: str) -> None:
        experts = stacked_experts(_SWIGLU, [True, True], 1.0, self._weights, kernels=self._kernels, gemm=gemm)
        experts.input_gradients(rows, experts.forward(rows)[1], rows, for_tokens=True, defer=False, is_last=True)


def _with_tile(key: str, tile: Tile, run: Callable[[], Any]) -> list[Tensor]:
    with trying(Tuning({key: tile})):
        return tree_leaves(run())


def _require_near(actual: list[Tensor], expected: list[Tensor], what: str) -> None:
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    if not all(norm(ours - theirs) <= 0.02 * norm(theirs) for ours, theirs in zip(actual, expected, strict=True)):
        raise ValueError(f"{what} gives another result than the default tile: run `moe-comm check`, and report this")
