"""Quantile balancing: each step sets the bias that would have given every expert its share of that step's tokens.

A token's threshold is its best biased score that it did not choose, and its margin for an expert is that expert's
plain score minus the threshold. With a share of `tokens * k / experts`, an expert's next bias is minus the margin that
just misses the share. The margins stay on their ranks, which agree on the quantile by counting.
"""

import itertools
import warnings
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.autograd import is_in_backward
from ..comm.groups import Group

_MANY_TOKENS = 2**22
_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, "Margins"] = weakref.WeakValueDictionary()


class Margins:
    """One router's margins on this rank since the last `update_routers`, as an fp32 `[tokens, experts]` a call."""

    def __init__(self) -> None:
        self.calls: list[Tensor] = []
        number = next(_numbers)
        _by_number[number] = self
        self._number = torch.tensor(number, device="cpu")  # An int would give each layer a compiled graph of its own.

    def __reduce__(self) -> tuple:
        return Margins, ()

    def add(self, scores: Tensor, bias: Tensor, top_k: int, mask: Tensor | None, load: Tensor) -> None:
        thresholds = (scores + bias).topk(top_k + 1).values[:, -1:]
        margins = (scores - thresholds).float()
        counted = margins.isfinite().all(1)
        if mask is not None:
            counted = counted & mask
        keep = _keep_op if torch.compiler.is_compiling() else _keep
        keep(load.data, margins.where(counted[:, None], -torch.inf), self._number)


def _keep(load: Tensor, margins: Tensor, number: Tensor) -> None:
    if is_in_backward():  # A recomputation must not count its tokens again.
        return
    if margins.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot keep the scores that quantile_balancing needs: use bias_update_rate")
    calls = _by_number[int(number)].calls
    before = sum(map(len, calls))
    if before < _MANY_TOKENS <= before + len(margins):
        warnings.warn(
            f"quantile_balancing holds the scores of {_MANY_TOKENS:,} tokens: call update_routers after each step",
            stacklevel=2,
        )
    calls.append(margins)


def _keep_copy(load: Tensor, margins: Tensor, number: Tensor) -> None:
    _keep(load, margins.clone(), number)  # The compiler reuses an argument's memory.


# The operation claims to change the load, since the compiler would drop one that has no effect that it knows of.
_keep_op = torch.library.custom_op("moe_comm::keep_margins", _keep_copy, mutates_args=("load",))


def update_biases(routers: Sequence[tuple[Margins, Tensor, int]], group: Group) -> None:
    """Sets each router's bias from its margins and its top k, and uses the margins up. It never waits for the device.

    Five all-reduces serve all the routers: one counts the tokens, and each other finds a byte of the exact quantiles.
    """
    keys = []  # For each router, these are `[experts, tokens]`: integers in the order of the margins, sorted.
    for margins, bias, _ in routers:
        joined = torch.cat([bias.new_empty(0, len(bias)), *margins.calls])
        margins.calls = []
        keys.append(_flipped(joined.view(torch.int32)).T.contiguous().sort().values)
    sizes = [len(of_router) for of_router in keys]
    device = keys[0].device

    def count_at_least(bounds: Tensor) -> Tensor:
        """Counts, over all ranks, how many of each expert's keys reach each of its `bounds`."""
        by_router = zip(keys, bounds.int().split(sizes), strict=True)
        counts = torch.cat([rows.shape[1] - torch.searchsorted(rows, bound) for rows, bound in by_router])
        if group.size > 1:
            dist.all_reduce(counts, group=group.process_group)
        return counts

    # Tokens that do not count have margins of -inf, which are below the least float.
    least = torch.full((sum(sizes), 1), torch.finfo(torch.float32).min, dtype=torch.float32, device=device)
    tokens = count_at_least(_flipped(least.view(torch.int32))).split(sizes)
    shares = torch.cat([count * top_k // len(count) for count, (*_, top_k) in zip(tokens, routers, strict=True)])
    found = torch.full_like(shares, -(2**31))
    for shift in (24, 16, 8, 0):
        counts = count_at_least(found + (torch.arange(1, 256, device=device) << shift))
        found += (counts > shares).sum(1, keepdim=True) << shift
    quantiles = _flipped(found.int()).view(torch.float32).split(sizes)
    for (_, bias, _), count, quantile in zip(routers, tokens, quantiles, strict=True):
        bias.copy_(torch.where(count[:, 0] > 0, -quantile[:, 0], bias))


def _flipped(bits: Tensor) -> Tensor:
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
