"""Quantile balancing: each step sets the bias that would have given every expert its share of that step's tokens.

A token's threshold is its best biased score that it did not choose, and its margin for an expert is that expert's
plain score minus the threshold. With a share of `tokens * k / experts`, an expert's next bias is minus the margin that
just misses the share. The margins stay on their ranks: those agree on the quantile by counting.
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
        _by_number[number := next(_numbers)] = self
        self._number = torch.tensor(number, device="cpu")  # As a tensor, so that layers share a compiled graph.

    def __reduce__(self) -> tuple:
        return Margins, ()

    def add(self, scores: Tensor, bias: Tensor, top_k: int, mask: Tensor | None, load: Tensor) -> None:
        margins = (scores - (scores + bias).topk(top_k + 1).values[:, -1:]).float()
        counted = margins.isfinite().all(1) if mask is None else margins.isfinite().all(1) & mask
        keep = _keep_op if torch.compiler.is_compiling() else _keep
        keep(load.data, margins.where(counted[:, None], -torch.inf), self._number)


def _keep(load: Tensor, margins: Tensor, number: Tensor) -> None:
    if is_in_backward():  # A recomputation must not count its tokens again.
        return
    if margins.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot keep the scores that quantile_balancing needs: use bias_update_rate")
    calls = _by_number[int(number)].calls
    if (before := sum(map(len, calls))) < _MANY_TOKENS <= before + len(margins):
        warnings.warn(
            f"quantile_balancing holds the scores of {_MANY_TOKENS:,} tokens: call update_routers after each step",
            stacklevel=2,
        )
    calls.append(margins)


def _keep_copy(load: Tensor, margins: Tensor, number: Tensor) -> None:
    _keep(load, margins.clone(), number)  # The compiler reuses an argument's memory.


# It claims to change the load, since the compiler would drop an operation that has no effect that it knows of.
_keep_op = torch.library.custom_op("moe_comm::keep_margins", _keep_copy, mutates_args=("load",))


def update_biases(routers: Sequence[tuple[Margins, Tensor, int]], group: Group) -> None:
    """Takes each router's margins, bias and top k, and uses the margins up. It never waits for the device.

    Five all-reduces serve all the routers: one counts the tokens, and each other finds a byte of the exact quantiles.
    """
    keys = []
    for margins, bias, _ in routers:
        joined, margins.calls = torch.cat([bias.new_empty(0, len(bias)), *margins.calls]), []
        keys.append(_flipped(joined.view(torch.int32)).T.contiguous().sort().values)
    sizes, device = [len(own) for own in keys], keys[0].device

    def count_at_least(bounds: Tensor) -> Tensor:
        by_router = zip(keys, bounds.int().split(sizes), strict=True)
        counts = torch.cat([own.shape[1] - torch.searchsorted(own, bound) for own, bound in by_router])
        if group.size > 1:
            dist.all_reduce(counts, group=group.process_group)
        return counts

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
