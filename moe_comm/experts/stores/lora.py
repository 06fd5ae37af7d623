"""Stacks to which PEFT has added LoRA's matrices.

PEFT puts a wrapper around the experts' module for each stack. Its `lora_A` is `[experts * rank, in]`, with one expert
after another. Its `lora_B` is `[out, rank * experts]`, in which the experts take turns.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..._util.dtensors import local_shard
from ...dispatch.layout import Layout
from ..weights import ExpertWeights
from .base import ExpertStore, Owner, replace_data
from .stack import StackStore, require_experts_on_all_ranks


class LoraStore(StackStore):
    """PEFT's wrappers, with their matrices and the stacks inside them. A pass sees the sum of the two."""

    def of(self, parameter: Tensor) -> ExpertStore:
        for wrapper in peft_wrappers(self.module):
            if any(parameter is linear.weight for linear in wrapper.lora_B.values()):
                return ColumnStore(self.layer, self.module)
        return super().of(parameter)

    def local_stacks(self, weights: ExpertWeights) -> ExpertWeights:
        return self.layer.store_type(self.layer, self.module).local_stacks(weights)

    def shared_with_recomputation(self) -> str | None:
        return "the parametrization by which PEFT adds LoRA to the experts"

    def fsdp_cannot_shard(self) -> list[nn.Parameter]:
        # No DTensor can describe columns that take turns, and the matrices are small.
        return [
            linear.weight
            for wrapper in peft_wrappers(self.module)
            for linear in (*wrapper.lora_A.values(), *wrapper.lora_B.values())
        ]

    def check_fsdp(self, layout: Layout, replicas: int) -> None:
        super().check_fsdp(layout, replicas)
        stacks = set(self.module.parameters()) - set(self.fsdp_cannot_shard())
        if any(stack.requires_grad for stack in stacks):
            raise ValueError(f"{layout.name}: under FSDP, experts that have adapters must be frozen")

    def prepare_for_fsdp(self, mesh: DeviceMesh) -> None:
        stacks = _PlainStacks(peft_wrappers(self.module)[-1].base_layer)
        self.module.register_forward_pre_hook(stacks.put_in)
        self.module.register_forward_hook(stacks.take_out, always_call=True)
        super().prepare_for_fsdp(mesh)


class ColumnStore(StackStore):
    """A matrix `[rows, n * experts]` in whose columns the experts take turns. The whole is `[rows, n, experts]`."""

    expert_dimension = 1
    _expert_dim = 2

    def _experts_first(self, tensor: Tensor, experts: int) -> Tensor:
        return self._in_shown_shape(tensor, experts).movedim(2, 0)

    def _joined(self, experts_first: Tensor) -> Tensor:
        return experts_first.movedim(0, 2).flatten(1).contiguous()

    def _in_shown_shape(self, part: Tensor, experts: int) -> Tensor:
        return part.unflatten(1, (-1, experts))

    def in_published_shape(self, whole: Tensor) -> Tensor:
        return whole.flatten(1)

    def _runs_over_experts(self, value: object, parameter: Tensor) -> bool:
        return isinstance(value, Tensor) and value.shape == parameter.shape

    def _is_whole_state(self, value: object, parameter: Tensor) -> bool:
        return (isinstance(value, Tensor) and value.dim() == 3) or super()._is_whole_state(value, parameter)

    def stacked_ids(self, parameter: Tensor) -> Sequence[int] | None:
        return None

    def empty_state(self, parameter: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor | None:
        if len(size) != 3:
            return None
        return self._shown(parameter.new_empty(size[0], size[1] * self._contiguous_count, dtype=dtype))

    def _check_shape(self, name: str, parameter: Tensor, layout: Layout) -> None:
        require_experts_on_all_ranks(layout, name)


class _PlainStacks:
    """Shows PEFT plain stacks during a pass, since it cannot add its matrices to the DTensors that FSDP gathers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._gathered: dict[str, nn.Parameter] = {}

    def put_in(self, *_: object) -> None:
        for name, stack in list(self._module.named_parameters(recurse=False)):
            self._gathered[name] = stack
            setattr(self._module, name, nn.Parameter(local_shard(stack), requires_grad=False))

    def take_out(self, *_: object) -> None:
        for name in list(self._gathered):
            setattr(self._module, name, self._gathered.pop(name))


def peft_wrappers(module: nn.Module) -> list[Any]:
    """Returns `module` and the wrappers inside it, from the outside in, or nothing if it is not one of PEFT's."""
    wrappers = []
    while (inner := getattr(module, "base_layer", None)) is not None:
        wrappers.append(module)
        module = inner
    return wrappers


def keep_local_matrices(layer: Owner, wrapper: Any, adapter_name: str | None = None) -> None:
    """Drops the other ranks' experts from an adapter that PEFT has just drawn for all, by default from each adapter."""
    for name in list(wrapper.lora_A) if adapter_name is None else [adapter_name]:
        for store_type, linears in ((StackStore, wrapper.lora_A), (ColumnStore, wrapper.lora_B)):
            matrix = linears[name].weight
            replace_data(matrix, store_type(layer, wrapper).local(matrix.detach()))
