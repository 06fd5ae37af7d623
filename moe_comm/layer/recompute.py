"""The recompute cache: activation checkpointing keeps what crossed the network, and its second pass sends nothing."""

from contextlib import AbstractContextManager, closing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from .._compat.autograd import innermost_pack_hook
from .._compat.compiler import is_being_traced
from .randomness import random_state, set_random_state
from .schedule import Pass, Pause, Phase

_ACTIVE: ContextVar[tuple["RecomputeCache", ...]] = ContextVar("moe_comm_recompute_caches", default=())

_is_being_traced = torch.compiler.disable(is_being_traced)


def keep_exchanged_rows() -> tuple[AbstractContextManager, AbstractContextManager]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`.

    The MoE layers and dispatchers in the checkpointed region then keep the rows that they received, and their routed
    output, so that the recomputation sends no tokens. Everything else is recomputed. A layer that is compiled without a
    graph break also keeps its experts' pre-activations. If regions are nested, pass this to each of them, since a
    region without it sends its tokens again.

    Returns:
        The contexts for the first pass and for the recomputation.

    Raises:
        RuntimeError: In the recomputation, if that calls more layers than the first pass did.
    """
    if _is_being_traced():  # The compiler decides what to recompute, and takes only its own kind of context.
        return create_selective_checkpoint_contexts([torch.ops.moe_comm.routed_experts.default])
    entries: list[Entry] = []
    return RecomputeCache(entries, is_replaying=False), RecomputeCache(entries, is_replaying=True)


@dataclass
class Entry:
    """What one call leaves for its recomputation."""

    #: False if a checkpoint without the cache, or an offloading hook, lies between. What the call saves goes there.
    keeps_rows: bool
    is_filled: bool = False
    plan: Any = None
    output: Any = None
    saved: Any = None
    random_state: Any = None

    def fill(self, *, plan: Any = None, output: Any = None, saved: Any = None) -> None:
        self.plan, self.output, self.saved, self.is_filled = plan, output, saved, True


class RecomputeCache(AbstractContextManager):
    """One pass over the calls of one checkpointed region, in their order."""

    def __init__(self, entries: list[Entry], is_replaying: bool) -> None:
        self.entries, self.is_replaying = entries, is_replaying

    def __enter__(self) -> None:
        self.remaining, self.pack_hook = iter(self.entries), innermost_pack_hook()
        self._token = _ACTIVE.set((self,) if self.is_replaying else (*_ACTIVE.get(), self))

    def __exit__(self, *exception: object) -> None:
        _ACTIVE.reset(self._token)
        self.pack_hook = None  # The hook leads to the checkpoint, which leads back to this cache.


def next_entry() -> Entry | None:
    """Returns the entry of the call that is about to be made: a filled one to replay, or an empty one to fill."""
    active = _ACTIVE.get()
    if not active:
        return None
    if active[0].is_replaying:
        entry = next(active[0].remaining, None)
    else:
        entry = Entry(keeps_rows=innermost_pack_hook() is active[-1].pack_hook)
    if entry is None:
        raise RuntimeError("a recomputation calls more MoE layers than its first pass: make the region deterministic")
    for cache in active:  # Each region round the call will recompute it.
        if not cache.is_replaying:
            cache.entries.append(entry)
    return entry


def through(
    entry: Entry, a_pass: Pass[tuple[Tensor, Any]], plan: Any, device: torch.device
) -> Pass[tuple[Tensor, Any]]:
    """Runs the forward pass `a_pass` and fills `entry`, or stands in for that pass if `entry` is filled."""
    if entry.is_filled:
        yield Pause(Phase.SENDING)
        if entry.random_state is not None:
            set_random_state(entry.random_state, device)
        return entry.output.clone(), entry.saved
    with closing(a_pass):
        for following in a_pass:
            yield following
            if isinstance(following, Pause):  # This pause is the first, in which the shared expert has run.
                break
        before = random_state(device)  # A recomputation runs the shared expert again, so its draws are left out.
        output, saved = yield from a_pass
    # Dropout after the layer must find the generator where the experts' own dropout left it.
    after = random_state(device)
    entry.random_state = None if all(map(torch.equal, before, after)) else after
    entry.fill(plan=plan, output=output.clone(), saved=saved if entry.keeps_rows else [])
    return output, saved
