"""Running an init function that knows nothing of sharding, so that it gives the same values under every layout.

While it runs, each of the model's tensors that it touches is replaced by a stand-in: a sharded one by its whole, and a
stack by one expert. If it has touched a stack, it runs again for each of this rank's experts. The random generator is
seeded by the tensor's name, so no draw depends on what else the rank holds.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from .._compat.pytree import tree_map_only
from .._util.dtensors import gathered, local_shard, shard_like
from .._util.random_draws import own_random_state
from .discovery import plain_name, stores_by_parameter


class Call(NamedTuple):
    module_name: str
    initialise: Callable[[], object]


class _StandIns(TorchFunctionMode):
    """Replaces each tensor in `names` by `make(tensor)`, and starts a new stream of numbers for each in turn."""

    def __init__(
        self, names: dict[Tensor, str], make: Callable[[Tensor], Tensor], reseed: Callable[[str], None], title: str
    ) -> None:
        self._names = names
        self._make = make
        self._reseed = reseed
        self._title = title
        self.touched: dict[Tensor, Tensor] = {}
        self._visits: Counter[str] = Counter()
        self._latest: Tensor | None = None
        self._start(title)

    def _start(self, stream: str) -> None:
        self._reseed(stream)
        self._stream = stream
        self._draws = itertools.count()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs or {}))
        if (given := kwargs.get("generator")) is not None:  # Its state would depend on what else the rank has drawn.
            seed = zlib.crc32(f"{given.initial_seed()} {self._stream} {next(self._draws)}".encode())
            kwargs["generator"] = torch.Generator(given.device).manual_seed(seed)
        return function(*args, **kwargs)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if (name := self._names.get(tensor)) is None:
            return tensor
        if tensor is not self._latest:
            self._latest = tensor
            self._visits[name] += 1
            self._start(f"{self._title}{name} {self._visits[name]}")
        if tensor not in self.touched:
            self.touched[tensor] = self._make(tensor)
        return self.touched[tensor]


def run_calls(
    model: nn.Module, calls: Iterable[Call], writable: Collection[Tensor], seed: int, device: torch.device
) -> None:
    """Runs `calls`, and discards their changes to all but the `writable` tensors. Every rank calls it."""
    names = {tensor: plain_name(name) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    stacks = _experts_by_stack(model)

    def scratch(tensor: Tensor) -> Tensor:
        shape = (1, *tensor.shape[1:]) if tensor in stacks else tensor.shape
        return torch.zeros(shape, dtype=tensor.dtype, device=device)

    def values(tensor: Tensor) -> Tensor:
        if tensor in writable and not isinstance(tensor, DTensor):
            return tensor.detach()
        return gathered(tensor.detach(), by_matrix=tensor in stacks).clone()

    def run(call: Call, expert: int | None, stand_in: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """Returns the stand-in of each tensor that `call` has touched."""
        with own_random_state(device) as reseed:

            def seed_for(stream: str) -> None:
                reseed(zlib.crc32(f"{seed} {stream}".encode()))

            with _StandIns(names, stand_in, seed_for, f"{call.module_name} {expert} ") as mode:
                call.initialise()
        return mode.touched

    def run_for_expert(call: Call, expert: int, slices: dict[Tensor, Tensor]) -> None:
        touched = run(call, expert, lambda tensor: slices[tensor][:] if tensor in slices else scratch(tensor))
        for stack, stand_in in touched.items():
            if stack in slices:
                slices[stack].copy_(stand_in)  # The call may have given the stand-in other memory, through `data`.

    for call in calls:
        touched = run(call, None, lambda tensor: scratch(tensor) if tensor in stacks else values(tensor))
        slices_by_expert: dict[int, dict[Tensor, Tensor]] = {}
        for stack in [tensor for tensor in touched if tensor in stacks and tensor in writable]:
            touched[stack] = values(stack)
            for index, expert in enumerate(stacks[stack]):
                slices_by_expert.setdefault(expert, {})[stack] = touched[stack][index : index + 1]
        for expert, slices in slices_by_expert.items():
            run_for_expert(call, expert, slices)
        for tensor, new in touched.items():
            if tensor in writable:
                local_shard(tensor).copy_(shard_like(new, tensor, by_matrix=tensor in stacks))


def _experts_by_stack(model: nn.Module) -> dict[Tensor, Sequence[int]]:
    """Returns each stack with the experts of which this rank holds values in it."""
    stacks: dict[Tensor, Sequence[int]] = {}
    for parameter, store in stores_by_parameter(model).items():
        if (ids := store.stacked_ids(parameter)) is not None:
            stacks[parameter] = ids
    return stacks
