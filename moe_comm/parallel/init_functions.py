"""Running an init function that knows nothing of sharding, so that it gives the same values under every layout.

While it runs, each of the model's tensors that it touches is replaced by a stand-in: a sharded one by its whole, and a
stack by one expert. If it has touched a stack, it runs again for each of this rank's experts. The random generator is
seeded by the tensor's name, so no draw depends on what else the rank holds.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from .._compat.pytree import tree_map_only
from .._util.random_draws import own_random_state
from ..layer.base import ExpertLayer
from .discovery import layers, plain_name
from .gathering import gathered, own_part, placements_of_whole_experts

#: The name of a module, and a function that initialises it.
Call = tuple[str, Callable[[], object]]


class _StandIns(TorchFunctionMode):
    def __init__(
        self, names: dict[Tensor, str], make: Callable[[Tensor], Tensor], reseed: Callable[[str], None], title: str
    ) -> None:
        self._names, self._make, self._reseed, self._title = names, make, reseed, title
        self.touched: dict[Tensor, Tensor] = {}
        self._visits: Counter[str] = Counter()
        self._latest: Tensor | None = None
        self._start(title)

    def _start(self, stream: str) -> None:
        self._reseed(stream)
        self._stream, self._draws = stream, itertools.count()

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
    """Every rank calls it. Changes to other tensors than the `writable` ones are discarded."""
    names = {tensor: plain_name(name) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    stacks: dict[Tensor, ExpertLayer] = {
        own: layer for layer in layers(model) for own in layer.experts.parameters() if _is_stack(own, layer)
    }

    def scratch(tensor: Tensor) -> Tensor:
        shape = (1, *tensor.shape[1:]) if tensor in stacks else tensor.shape
        return torch.zeros(shape, dtype=tensor.dtype, device=device)

    def values(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return gathered(tensor.detach(), by_expert=tensor in stacks).clone()
        return tensor.detach() if tensor in writable else tensor.detach().clone()

    def store(tensor: Tensor, new: Tensor) -> None:
        if tensor in writable and isinstance(tensor, DTensor):
            tensor.to_local().copy_(own_part(new, tensor, by_expert=tensor in stacks))
        elif tensor in writable:
            tensor.copy_(new)

    def run(call: Call, expert: int | None, given: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        with own_random_state(device) as reseed:

            def seed_for(stream: str) -> None:
                reseed(zlib.crc32(f"{seed} {stream}".encode()))

            with _StandIns(names, given, seed_for, f"{call[0]} {expert} ") as mode:
                call[1]()
        return mode.touched

    def run_for_expert(call: Call, expert: int, rows: dict[Tensor, Tensor]) -> None:
        for stack, new in run(call, expert, lambda own: rows[own][:] if own in rows else scratch(own)).items():
            if stack in rows:
                rows[stack].copy_(new)  # It may have been given other memory, through `data`.

    for call in calls:
        touched = run(call, None, lambda tensor: scratch(tensor) if tensor in stacks else values(tensor))
        local = {stack: values(stack) for stack in touched if stack in stacks and stack in writable}
        rows: dict[int, dict[Tensor, Tensor]] = {}
        for stack, own in local.items():
            for number, expert in enumerate(_experts_in(stack, stacks[stack])):
                rows.setdefault(expert, {})[stack] = own[number : number + 1]
        for expert, own_rows in rows.items():
            run_for_expert(call, expert, own_rows)
        for tensor, new in (touched | local).items():
            store(tensor, new)


def _is_stack(parameter: Tensor, layer: ExpertLayer) -> bool:
    rows = layer.num_experts if isinstance(parameter, DTensor) else layer.layout.held_experts
    return not isinstance(layer.experts, nn.ModuleList) and parameter.shape[:1] == (rows,)


def _experts_in(stack: Tensor, layer: ExpertLayer) -> Iterable[int]:
    if not isinstance(stack, DTensor):
        return layer.layout.local_experts
    numbers, placements = torch.arange(len(stack), device="cpu"), placements_of_whole_experts(stack)
    return distribute_tensor(numbers, stack.device_mesh, placements, src_data_rank=None).to_local().tolist()
