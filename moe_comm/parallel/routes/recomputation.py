"""Gives a checkpointed layer the same routes when it is recomputed, however many passes wait for their backward.

A recomputation is started by a node of the graph, and autograd numbers its nodes in the order in which they were made.
So each first pass notes which numbers belong to its checkpoint, and a recomputation looks its node's number up.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..._compat.autograd import (
    after_backward,
    backward_id,
    backward_retains_graph,
    innermost_pack_hook,
    is_reentrant_first_pass,
    next_node_number,
    running_node_number,
)
from ...routing.routing import GivenRoutes


@dataclass(eq=False)
class _FirstPass:
    routes: GivenRoutes
    begin: int  # The nodes from `begin` to before `end` start its recomputation.
    end: float
    #: A checkpoint that is not reentrant has a hook for saved tensors, which lives as long as any of those.
    hook: weakref.ref | None
    is_done: bool = False

    @property
    def may_be_recomputed(self) -> bool:
        return not self.is_done if self.hook is None else self.hook() is not None


class _Recomputation(NamedTuple):
    backward: int
    node: int
    hook: object
    first_pass: _FirstPass | None


class WaitingPasses:
    """One layer's passes that may yet be recomputed. `on_end` is called after a backward pass that has recomputed."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.passes: list[_FirstPass] = []
        self._latest: _Recomputation | None = None
        self._on_end = on_end

    def drop_finished(self) -> None:
        if self._latest is None:
            self.passes = [each for each in self.passes if each.may_be_recomputed]

    def recomputed(self) -> GivenRoutes | None:
        """Returns the routes of the pass that is being recomputed, or None if it had none."""
        latest, node, hook = self._latest, running_node_number(), innermost_pack_hook()
        if latest is None:
            after_backward(self._end_backward, self._end_backward)
        if latest is not None and latest.backward != backward_id():
            # A reentrant checkpoint has made a new graph, and a checkpoint inside it now recomputes the same call.
            found = latest.first_pass
        else:
            is_same_recomputation = latest is not None and latest.node == node and latest.hook is hook
            found = self._after(latest.first_pass) if latest and is_same_recomputation else self._started_by(node)
            self._latest = _Recomputation(backward_id(), node, hook, found)
            if found is not None:
                found.is_done = not backward_retains_graph()
        return None if found is None else found.routes

    def _after(self, first_pass: _FirstPass | None) -> _FirstPass | None:
        """Returns the next pass, for a checkpoint that calls the layer several times."""
        if first_pass is None or first_pass is self.passes[-1]:
            return None
        return self.passes[self.passes.index(first_pass) + 1]

    def _started_by(self, node: int) -> _FirstPass | None:
        found = [each for each in self.passes if each.begin <= node < each.end]
        if len(found) > 1:
            raise RuntimeError(
                "a layer is being recomputed, and cannot tell which of its replayed passes this is, since both kinds "
                "of activation checkpointing are in use: give each forward pass its own replay_routes"
            )
        return found[0] if found else None

    def _end_backward(self) -> None:
        self._latest = None
        self._on_end()


class FirstPasses:
    """Adds a layer's checkpointed passes in one `with` block to those that wait."""

    def __init__(self, waiting: WaitingPasses) -> None:
        self._waiting = waiting
        self._since = next_node_number()  # the start of the block, or the layer's latest call in it
        self._open: _FirstPass | None = None  # the pass whose checkpoint may still be making nodes
        # A checkpoint around the whole block will enter the block again, and needs nothing from here.
        self._outer_hook, self._is_in_reentrant = innermost_pack_hook(), is_reentrant_first_pass()

    def add(self, routes: GivenRoutes) -> None:
        now, hook = next_node_number(), innermost_pack_hook()
        # A reentrant checkpoint has one node, which it makes first. The other kind is started by one of its last nodes.
        is_reentrant = is_reentrant_first_pass() and not self._is_in_reentrant
        first_pass = _FirstPass(routes, begin=self._since if is_reentrant else now, end=now, hook=None)
        self._since = now
        if hook is not None and hook is not self._outer_hook:
            first_pass.hook = weakref.ref(hook)
        if self._open is None or self._open.hook != first_pass.hook:
            self.close()
            if first_pass.hook is not None:
                first_pass.end, self._open = math.inf, first_pass
        if is_reentrant or first_pass.hook is not None:
            self._waiting.drop_finished()
            self._waiting.passes.append(first_pass)

    def close(self) -> None:
        if self._open is not None:
            self._open.end, self._open = next_node_number(), None
