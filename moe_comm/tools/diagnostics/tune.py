"""Measures the fused GEMMs' tiles, and those GEMMs against `grouped_mm`, on one GPU."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.pytree import tree_leaves
from ..._util.option_values import GEMMS
from ..._util.validation import require_positive_int
from ...dispatch.wire import Wire
from ...experts.choice import shape_key, stacked_experts
from ...experts.weights import ExpertWeights
from ...kernels import Activation, Buckets, ExpertInput, select_kernels
from ...kernels.gpu import gpu_of
from ...kernels.projections import Projections
from ...kernels.tiles import BATCHES, Problem, batch_of, default_tile
from ...kernels.torch_gemms import has_native_kernel
from ...kernels.tuning import Tile, Tuning, trying
from ...pricing.presets import Shape
from .layer_bench import check_room
from .measure import Name, Work, median_seconds

_SWIGLU = Activation("silu", gated=True)
#: The tiles to try for each size of batch, as (m, n, k, warps, stages, blocks_per_sm).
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
    """The fastest choice for one key of the tuning file."""

    key: str
    choice: Tile | str
    seconds: float
    gain: float  # the speed-up over the default tile or over the other kind of GEMM


class Tuner:
    """Times one rank's SwiGLU experts in a job of `ranks`, with the rows that even routing would bring them."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, wire_dtype: torch.dtype | None, ranks: int, device: torch.device
    ) -> None:
        require_positive_int(**shape._asdict(), ranks=ranks)
        self._shape = shape
        self._ranks = ranks
        self._device = device
        self._groups = -(-shape.experts // ranks)
        self._kernels = select_kernels("triton", device)
        self._fused: Projections = self._kernels.fused_gemms  # type: ignore[attr-defined]
        self._wire = Wire(dtype, shape.hidden, shape.top_k, torch.float32, wire_dtype)
        self._random = functools.partial(torch.randn, dtype=dtype, device=device)
        check_room(9 * self._groups * shape.hidden * shape.ffn * dtype.itemsize, device)
        self._weights = ExpertWeights(
            up=self._random(self._groups, 2 * shape.ffn, shape.hidden).div_(shape.hidden**0.5),
            down=self._random(self._groups, shape.hidden, shape.ffn).div_(shape.ffn**0.5),
        )

    def improve(self, tuning: Tuning, rounds: int) -> Iterator[Winner]:
        """Enters each winner in `tuning` as it is found, beginning with the batch size that the shape has."""
        require_positive_int(rounds=rounds)
        size = self._shape.tokens * self._shape.top_k
        main_batch = batch_of(size / self._groups)
        rows = self._rows(size)
        yield from self._tiles(tuning, rows, main_batch, rounds)
        if has_native_kernel(self._groups, self._weights.up, self._weights.down):
            with trying(Tuning(dict(tuning.tiles))):
                seconds = self._time({gemm: functools.partial(self._both_passes, rows, gemm) for gemm in GEMMS}, rounds)
            key = shape_key(self._weights)
            best = min(seconds, key=seconds.__getitem__)
            tuning.gemms[key] = best
            yield Winner(key=key, choice=best, seconds=seconds[best], gain=max(seconds.values()) / seconds[best])
        for batch in ("small", "decode"):
            if BATCHES[batch] < BATCHES[main_batch]:
                yield from self._tiles(tuning, self._rows(self._groups * BATCHES[batch] // 2), batch, rounds)

    def _tiles(self, tuning: Tuning, rows: ExpertInput, batch: str, rounds: int) -> Iterator[Winner]:
        from triton.runtime.errors import OutOfResources

        gpu = gpu_of(self._device)
        for problem, run in self._gemms(rows, with_weight_gradients=batch == "large").items():
            key = problem.key(gpu, batch)
            default = default_tile(problem, gpu, batch)
            expected = _with_tuning(Tuning({key: default}), run)
            functions: dict[Tile, Work] = {}
            for tile in dict.fromkeys([default, *_CANDIDATES[batch]]):
                trial = functools.partial(_with_tuning, Tuning({key: tile}), run)
                with suppress(OutOfResources):
                    _require_near(trial(), expected, f"{key} with {tile}")
                    functions[tile] = trial
            seconds = self._time(functions, rounds)
            best = min(seconds, key=seconds.__getitem__)
            if seconds[best] >= _WORTH_A_CHANGE * seconds[default]:
                best = default
            tuning.tiles[key] = best
            yield Winner(key=key, choice=best, seconds=seconds[best], gain=seconds[default] / seconds[best])

    def _time(self, functions: dict[Name, Work], rounds: int) -> dict[Name, float]:
        # A GPU gets several launches in a row, so that the host's share of the time hides behind the device's.
        repeats = 4 if self._device.type == "cuda" else 1

        def repeat(work: Work) -> None:
            for _ in range(repeats):
                work()

        repeated = {name: functools.partial(repeat, work) for name, work in functions.items()}
        seconds = median_seconds(repeated, self._device, rounds, warm_up=repeats // 2)
        return {name: took / repeats for name, took in seconds.items()}

    def _rows(self, size: int) -> ExpertInput:
        """Returns `size` random expert rows, whose tokens come from all ranks alike."""
        kernels, device = self._kernels, self._device
        rows_per_token = max(self._shape.top_k // self._ranks, 1)
        held = max(size // rows_per_token, 1)
        local = max(held // self._ranks, 1)
        tokens = self._random(held, self._shape.hidden)
        received = None
        if self._ranks > 1:
            form = self._wire.to_experts(with_metadata=True)
            received = form.payload(form.empty(held - local, device))
            kernels.gather(tokens, None, torch.arange(local, held, dtype=torch.int32, device=device), received)
        ids = torch.randint(self._groups, (size, 1), dtype=torch.int32, device=device)
        experts = Buckets(first=0, width=1, count=self._groups)
        order = kernels.permute(ids, experts, size, gates=torch.rand(size, 1, device=device))
        assert order.gates is not None
        index = (order.gather_index.long() * held // size).int()
        return ExpertInput(kernels, tokens[:local], received, index, order.offsets, order.gates)

    def _gemms(self, rows: ExpertInput, with_weight_gradients: bool) -> dict[Problem, Work]:
        """Returns a function for each fused GEMM of both passes."""
        fused = self._fused
        up, down = self._weights.up, self._weights.down
        _, hidden, ffn = down.shape
        pre = self._random(len(rows.gates), 2 * ffn)
        narrow = self._random(len(rows.gates), ffn)
        gradient = functools.partial(fused.sum_weight_gradients, scale=1.0, total=None, is_last=True)
        gemms: dict[tuple[str, int, int], Work] = {
            ("up", hidden, 2 * ffn): lambda: fused.project_up(rows, up.mT, None, _SWIGLU, keeps_pre=True),
            ("plain", ffn, hidden): lambda: fused.project(rows, down.mT, narrow),
            ("down backward", hidden, ffn): lambda: fused.project_down_backward(rows, down, _SWIGLU, pre),
            ("plain", 2 * ffn, hidden): lambda: fused.project(rows, up, pre),
        }
        if with_weight_gradients:  # A weight gradient has one tile for all sizes of batch.
            gemms["weight gradient", 2 * ffn, hidden] = lambda: gradient([(rows, pre)], rows_first=False)
            gemms["weight gradient", hidden, ffn] = lambda: gradient([(rows, narrow)], rows_first=True)
        return {Problem(kind=kind, dtype=down.dtype, shape=(k, n)): run for (kind, k, n), run in gemms.items()}

    def _both_passes(self, rows: ExpertInput, gemm: str) -> None:
        experts = stacked_experts(_SWIGLU, [True, True], 1.0, self._weights, kernels=self._kernels, gemm=gemm)
        # As in a layer, each pass has inputs of its own, which have yet to be decoded.
        _, activations = experts.forward(replace(rows))
        experts.input_gradients(replace(rows), activations, replace(rows), for_tokens=True, defer=False, is_last=True)


def _with_tuning(tuning: Tuning, run: Work) -> list[Tensor]:
    with trying(tuning):
        return tree_leaves(run())


def _require_near(actual: list[Tensor], expected: list[Tensor], what: str) -> None:
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    if not all(norm(ours - theirs) <= 0.02 * norm(theirs) for ours, theirs in zip(actual, expected, strict=True)):
        raise ValueError(f"{what} gives another result than the default tile: run `moe-comm check`, and report this")
