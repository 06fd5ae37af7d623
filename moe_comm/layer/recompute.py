"""Lets activation checkpointing keep what crossed the network, so that recomputation sends nothing."""

from collections.abc import Generator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..dispatch.plan import Needs
from ..dispatch.planner import Choices
from .autograd import Operation, Tensors

_CURRENT: ContextVar["Memo | None"] = ContextVar("moe_comm_memo", default=None)


def keep_exchanged_rows() -> tuple["Memo", "Memo"]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`.

    MoE layers with built-in experts then keep the rows that they received and their routed output. Everything
    else is recomputed.
    """
    calls: list[tuple[Operation, Choices, Needs]] = []
    return Memo(calls, is_replaying=False), Memo(calls, is_replaying=True)


def current_memo() -> "Memo | None":
    return _CURRENT.get()


class Memo:
    """One pass over the layer calls of one checkpointed region, in their order."""

    def __init__(self, calls: list[tuple[Operation, Choices, Needs]], is_replaying: bool) -> None:
        self._calls, self.is_replaying = calls, is_replaying

    def __enter__(self) -> None:
        self._remaining = iter(self._calls)
        self._token = _CURRENT.set(self)

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)

    def record(self, operation: Operation, choices: Choices, needs: Needs) -> Operation:
        replay = _Replay()
        self._calls.append((replay, choices, needs))
        return _Record(operation, replay)

    def replay(self) -> tuple[Operation, Choices, Needs]:
        return next(self._remaining)


class _Replay:
    outputs: tuple[Tensor, ...]
    kept: Tensors

    def forward(self, *inputs: Any) -> Generator[None, None, tuple[tuple[Tensor, ...], Tensors]]:
        yield
        return tuple(output.clone() for output in self.outputs), [*inputs, *self.kept]

    def backward(self, saved: Any, *grads: Tensor) -> Generator[None, None, Tensors]:
        raise RuntimeError("backward follows the first pass's graph, never that of a recomputation")


@dataclass
class _Record:
    operation: Operation
    replay: _Replay | None

    def forward(self, *inputs: Any) -> Generator[None, None, tuple[tuple[Tensor, ...], Tensors]]:
        outputs, saved = yield from self.operation.forward(*inputs)
        # The graph holds this object for as long as the loss lives, and must not hold the rows too.
        replay, self.replay = self.replay, None
        assert replay is not None
        replay.outputs, replay.kept = tuple(output.clone() for output in outputs), saved[len(inputs) :]
        return outputs, saved

    def backward(self, saved: Any, *grads: Tensor) -> Generator[None, None, Tensors]:
        return self.operation.backward(saved, *grads)
