"""Stacks to which PEFT has added LoRA's matrices. A pass gets those as factors, beside the unchanged stacks.

PEFT puts a wrapper around the experts' module for each stack. Its `lora_A` is `[experts * rank, in]`, with one expert
after another. Its `lora_B` is `[out, rank * experts]`, in which the experts take turns.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.layout import Layout
from ...kernels import accumulation_dtype
from ..weights import Factors, Projection, Stacked
from .base import ExpertStore, Owner, replace_data
from .lora_matrices import ColumnStore, RowStore
from .merging import sums_with_factors
from .stack import StackStore

#: The stacks that can have factors, by the names that transformers gives them.
PROJECTIONS: dict[str, Projection] = {"gate_up_proj": "up", "up_proj": "up", "down_proj": "down"}


class LoraStore(StackStore):
    """PEFT's wrappers, with their matrices and the stacks inside them."""

    def __init__(self, layer: Owner, module: nn.Module) -> None:
        super().__init__(layer, module)
        self._wrappers = peft_wrappers(module)
        self._inner: nn.Module = self._wrappers[-1].base_layer

    def of(self, parameter: Tensor) -> ExpertStore:
        for wrapper in self._wrappers:
            for adapter in wrapper.lora_A:
                for matrix, store in _matrices(self.layer, wrapper, adapter):
                    if matrix is parameter:
                        return store
        return super().of(parameter)

    # Computing

    def for_pass(self, tokens: Tensor) -> Stacked | None:
        stacked = self.layer.store_type(self.layer, self._inner).for_pass(tokens)
        assert stacked is not None
        up_a, up_b = self._for_gemms("up", tokens.dtype)
        down_a, down_b = self._for_gemms("down", tokens.dtype)
        weights = stacked.weights._replace(up_a=up_a, up_b=up_b, down_a=down_a, down_b=down_b)
        return Stacked(weights, stacked.activation, stacked.packings)

    def _for_gemms(self, projection: Projection, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
        factors = self.factors(projection, dtype)
        if factors is None:
            return None, None
        if self.layout.held_experts == 0:  # The stacks have one expert that is all zeros, and so do their factors.
            return factors.a.sum(0, keepdim=True, dtype=dtype), factors.b.sum(0, keepdim=True, dtype=dtype)
        return factors

    def factors(self, projection: Projection, dtype: torch.dtype) -> Factors | None:
        for wrapper in self._wrappers:
            if PROJECTIONS.get(wrapper.parameter_name) == projection and (adapters := self._in_use(wrapper)):
                a, b = self._factors_of(wrapper, adapters, dtype)
                return Factors(a.detach(), b.detach()) if wrapper.merged_adapters else Factors(a, b)
        return None

    def adapters_in_use(self) -> str:
        words = []
        for wrapper in self._wrappers:
            for adapter in self._in_use(wrapper):
                rank, scaling = wrapper.r[adapter], wrapper.scaling[adapter]
                words.append(f"{adapter!r} on {wrapper.parameter_name} (r={rank}, scaling {scaling:g})")
        return ", ".join(words)

    def _in_use(self, wrapper: Any) -> list[str]:
        """Returns the adapters that a pass must add to the wrapper's stack."""
        if wrapper.disable_adapters:
            return []
        if wrapper.merged_adapters:  # A packed stack cannot hold a sum, so its merged adapters stay factors.
            return [] if self.layer.packings is None else wrapper.merged_adapters
        return [adapter for adapter in wrapper.active_adapters if adapter in wrapper.r]

    def _factors_of(self, wrapper: Any, adapters: Sequence[str], dtype: torch.dtype) -> Factors:
        """Several adapters act as one whose rank is the sum of theirs."""
        if len(adapters) == 1:
            return self._factors_of_one(wrapper, adapters[0], dtype)
        each = [self._factors_of_one(wrapper, adapter, dtype) for adapter in adapters]
        return Factors(torch.cat([a for a, _ in each], dim=1), torch.cat([b for _, b in each], dim=1))

    def _factors_of_one(self, wrapper: Any, adapter: str, dtype: torch.dtype) -> Factors:
        a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        experts, scaling = wrapper.num_experts, wrapper.scaling[adapter]
        # A hot swap may change the rank without telling the wrapper, which only unsharded matrices can follow.
        rank = wrapper.r[adapter] if experts < self.layout.num_experts else a.shape[0] // experts
        if a.shape[0] != experts * rank or b.shape[1] != experts * rank:
            raise ValueError(
                f"the matrices of the adapter {adapter!r} are {list(a.shape)} and {list(b.shape)}, which does not fit "
                f"this rank's {experts} experts and r={rank}: load an adapter with load_adapter or load_state_dict"
            )
        if scaling != 1:
            b = b * scaling
        a = a.reshape(experts, rank, a.shape[1])
        # A CPU transposes a matrix in blocks that fit its cache, so two copies can take half as long there as one.
        by_column = b.T.contiguous() if b.is_cpu else b.T
        b = by_column.reshape(rank, experts, b.shape[0]).transpose(0, 1)
        if self.layer.is_transposed and not getattr(self._inner, "is_transposed", False):
            a, b = b, a  # PEFT takes such stacks, as Llama 4's are, for `[out, in]`.
        if experts != self.layout.held_experts:  # A framework keeps whole adapters on every rank.
            own = self._first_slot, self.layout.held_experts
            a, b = a.narrow(0, *own), b.narrow(0, *own)
        return Factors(_dense(a, dtype), _dense(b, dtype))

    @property
    def _first_slot(self) -> int:
        """Where this rank's experts begin in a tensor that has those of all ranks, one rank's after another."""
        return self.layout.hierarchy.flat.rank * self.layout.experts_per_rank if self.layout.held_experts else 0

    # Merging

    @torch.no_grad()
    def add_adapters(self, wrapper: Any, adapters: Sequence[str], sign: int = 1) -> None:
        """Adds `adapters` to the stack of floats in `wrapper`, or takes them off. The sum is rounded once."""
        for part, total in self._sums(wrapper, adapters, sign):
            part.copy_(total)

    @torch.no_grad()
    def sum_is_finite(self, wrapper: Any, adapters: Sequence[str]) -> bool:
        """Returns whether this rank's part of the stack would have neither a NaN nor an infinity once merged."""
        if self.layer.packings is not None:
            return all(factor.isfinite().all() for factor in self._factors_of(wrapper, adapters, torch.float32))
        return all(total.to(part.dtype).isfinite().all() for part, total in self._sums(wrapper, adapters, 1))

    def _sums(self, wrapper: Any, adapters: Sequence[str], sign: int) -> Iterator[tuple[Tensor, Tensor]]:
        stack = getattr(self.layer.stacked(), PROJECTIONS[wrapper.parameter_name])
        a, b = self._factors_of(wrapper, adapters, accumulation_dtype(stack.dtype))
        return sums_with_factors(stack, Factors(a, sign * b), self._first_slot)

    # Changing the layout

    def check_layout(self, layout: Layout) -> None:
        for wrapper in self._wrappers:
            require_stack(wrapper.parameter_name)
        super().check_layout(layout)

    # FSDP

    @property
    def fsdp_unit(self) -> nn.Module:
        return self._inner  # The wrappers go when PEFT unloads its adapters.

    def fsdp_cannot_shard(self) -> list[nn.Parameter]:
        # No DTensor can describe columns that take turns, and the matrices are small.
        return [
            linear.weight
            for wrapper in self._wrappers
            for linear in (*wrapper.lora_A.values(), *wrapper.lora_B.values())
        ]


def peft_wrappers(module: nn.Module) -> list[Any]:
    """Returns `module` and the wrappers inside it, from the outside in, or nothing if it is not one of PEFT's."""
    wrappers = []
    while (inner := getattr(module, "base_layer", None)) is not None:
        wrappers.append(module)
        module = inner
    return wrappers


def require_stack(parameter_name: str) -> None:
    """Raises if LoRA on the experts' parameter of that name could not be sharded."""
    if parameter_name not in PROJECTIONS:
        raise ValueError(
            f"LoRA on {parameter_name} has a matrix that all experts share, so it cannot be sharded with them: leave "
            "it out of target_parameters, and train it directly with requires_grad_(True)"
        )


def keep_local_matrices(layer: Owner, wrapper: Any, adapter: str) -> None:
    """Drops the other ranks' experts from an adapter that PEFT has just drawn for all."""
    for matrix, store in _matrices(layer, wrapper, adapter):
        replace_data(matrix, store.local(matrix.detach()))


def _dense(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `factor` contiguous and in `dtype`, with one copy at most."""
    return factor.contiguous() if factor.dtype == dtype else factor.to(dtype, memory_format=torch.contiguous_format)


def _matrices(layer: Owner, wrapper: Any, adapter: str) -> list[tuple[nn.Parameter, ExpertStore]]:
    """Returns the adapter's two matrices, each with its store."""
    a, b, rank = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.r[adapter]
    return [(a, RowStore(layer, wrapper, rank)), (b, ColumnStore(layer, wrapper, rank))]
