"""Plain tensors that hold this rank's experts one after another, and the whole that state dicts show of them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer

from ..._compat.pytree import tree_leaves
from ...comm.activity import Activity
from ...comm.span import Span
from ...dispatch.layout import Layout
from ...dispatch.placement.expert_map import ExpertMap, contiguous_map
from ...dispatch.placement.migration import migrate
from ..modules import Experts
from .base import ExpertStore, State, replace_data
from .fsdp import FsdpStore, inner_dimensions, must_cut_inside
from .sharded import require_of_this_rank

_REPLICATED: list[Placement] = [Replicate(), Replicate()]


class StackStore(ExpertStore):
    """Plain tensors in which each of this rank's experts has one or more indices of the first dimension.

    The whole is a DTensor with all experts in order. Without a placement, it shares this rank's memory. Under a
    placement, converting is a collective, and makes a copy.
    """

    #: The dimension of the whole that runs over experts.
    _expert_dim = 0

    def of(self, parameter: Tensor) -> ExpertStore:
        if isinstance(parameter, DTensor):  # Where the experts are not spread, users may apply FSDP themselves.
            return FsdpStore(self.layer, self.module).of(parameter)
        return StackStore(self.layer, self.module)

    # Where the experts lie in a tensor. A store whose experts lie otherwise overrides these.

    def _experts_first(self, tensor: Tensor, experts: int) -> Tensor:
        """Returns a view of `tensor` with one of its `experts` at each index of the first dimension."""
        return tensor.unflatten(0, (experts, -1 if experts else 1))

    def _joined(self, experts_first: Tensor) -> Tensor:
        """Undoes `_experts_first`."""
        return experts_first.flatten(0, 1).contiguous()

    def _in_shown_shape(self, part: Tensor, experts: int) -> Tensor:
        """Returns a view of `part` that can be cut between its `experts`. `in_published_shape` undoes it."""
        return part

    def _has_one_index_each(self, part: Tensor, experts: int) -> bool:
        """Returns whether each of the `experts` in `part` has one index of the whole's dimension of experts."""
        return len(part) == experts

    def _runs_over_experts(self, value: object, parameter: Tensor) -> bool:
        """Returns whether `value`, a part of `parameter`'s optimizer state, is laid out by expert too."""
        return isinstance(value, Tensor) and value.shape[:1] == parameter.shape[:1]

    def stacked_ids(self, parameter: Tensor) -> Sequence[int] | None:
        return self.layout.local_experts if parameter.shape[:1] == (self.layout.held_experts,) else None

    def empty_state(self, parameter: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor | None:
        if not self.converts():
            return None
        rows = self._experts_first(parameter, self.layout.held_experts).shape[1]
        if size[0] != rows * self.layout.num_experts:
            return None
        return self._shown(parameter.new_empty(rows * self._contiguous_count, *size[1:], dtype=dtype))

    def _check_shape(self, name: str, parameter: Tensor, layout: Layout) -> None:
        held = self.layout.held_experts
        if parameter.shape[:1] == (held,):
            return
        _require_experts_on_all_ranks(layout, name)
        if parameter.dim() == 0 or len(parameter) % held:
            raise ValueError(
                f"{layout.name}: {name} has shape {list(parameter.shape)}, but a parameter of stacked experts needs a "
                f"first dimension of {held}, to be sharded along"
            )

    # Converting

    @property
    def _contiguous(self) -> ExpertMap:
        return contiguous_map(self.layout.num_experts, self.layout.ranks)

    @property
    def _contiguous_count(self) -> int:
        return len(self._contiguous[self.layout.hierarchy.flat.rank])

    @property
    def _placements(self) -> list[Placement]:
        return [Replicate(), Shard(self._expert_dim)]

    def by_expert(self, tensor: Tensor) -> Sequence[Tensor]:
        return self._experts_first(tensor, self.layout.held_experts).unbind()

    def converts(self) -> bool:
        return self.layer.spread_over is not None

    def whole(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor) or not self.converts():
            return tensor
        return self._shown(self._moved(tensor, self.layout.experts_by_rank, self._contiguous))

    def whole_is_collective(self, parameter: Tensor) -> bool:
        layout, held = self.layout, self.layout.held_experts
        is_gathered = layout.num_experts % layout.ranks != 0 and not self._has_one_index_each(parameter, held)
        return self.converts() and (is_gathered or layout.experts_by_rank != self._contiguous)

    def _shown(self, part: Tensor) -> Tensor:
        """Returns the whole, given the `part` with the experts that this rank would hold without a placement."""
        topology = self.layer.spread_over
        experts, held = self.layout.num_experts, self._contiguous_count
        part = self._in_shown_shape(part, held)
        if topology is None or not topology.is_distributed:
            return part
        mesh = topology.expert_mesh(topology.device.type if part.is_meta else part.device.type)
        if self._has_one_index_each(part, held):
            return _from_uneven_parts(part, mesh, self._placements, experts)
        if experts % self.layout.ranks == 0:
            return DTensor.from_local(part, mesh, self._placements)
        # With several rows for each expert, DTensor would cut elsewhere than between the ranks' experts.
        stack = _from_uneven_parts(self._experts_first(part, held), mesh, self._placements, experts)
        return stack.redistribute(mesh, _REPLICATED).flatten(0, 1)

    def local(self, whole: Tensor) -> Tensor:
        if isinstance(whole, DTensor):
            assert self.layer.spread_over is not None
            mesh = self.layer.spread_over.expert_mesh(whole.device_mesh.device_type)
            require_of_this_rank(whole, mesh)
            if whole.device_mesh == mesh and list(whole.placements) != _REPLICATED:
                part = self.in_published_shape(whole.redistribute(mesh, self._placements).to_local())
                return self._moved(part, self._contiguous, self.layout.experts_by_rank)
            whole = whole.full_tensor()
        experts = self._experts_first(self.in_published_shape(whole), self.layout.num_experts)
        return self._joined(experts[list(self.layout.local_experts)])

    def is_whole(self, value: Tensor, parameter: Tensor) -> bool:
        held, experts = self.layout.held_experts, self.layout.num_experts
        if held == 0:
            return value.shape[:1] == (experts,)
        return value.numel() * held == parameter.numel() * experts

    def whole_state(self, state: State, parameter: Tensor) -> State:
        if not self.converts():
            return {}
        return {key: self.whole(state[key]) for key in self._keys_over_experts(state, parameter)}

    def local_state(self, state: State, parameter: Tensor) -> State:
        # Converting may be a collective, so all ranks take the keys in one order.
        keys = [key for key in sorted(state, key=str) if self._is_whole_state(state[key], parameter)]
        return state | {key: self.local(state[key]) for key in keys}

    def _is_whole_state(self, value: object, parameter: Tensor) -> bool:
        if isinstance(value, DTensor):
            return True
        return isinstance(value, Tensor) and value.numel() != parameter.numel() and self.is_whole(value, parameter)

    def _keys_over_experts(self, state: State, parameter: Tensor) -> list[str]:
        return [key for key in sorted(state, key=str) if self._runs_over_experts(state[key], parameter)]

    def check_state(self, optimizer: Optimizer, parameter: Tensor) -> None:
        if self.layout.ranks == 1:
            return
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.numel() > 1]
            if tensors and not self._runs_over_experts(value, parameter):
                raise ValueError(
                    f"{self.layout.name}: {type(optimizer).__name__}'s {key} of shape {list(tensors[0].shape)} cannot "
                    "be split by expert: use an optimizer whose state has the parameters' shape, such as AdamW"
                )

    # Changing the layout

    def check_layout(self, layout: Layout) -> None:
        refuse_copying_wrapper(self.module)
        for name, parameter in self.module.named_parameters("experts"):
            store = self.of(parameter)
            if isinstance(store, StackStore):
                store._check_shape(name, parameter, layout)

    def follow_layout(self) -> None:
        if isinstance(self.module, Experts):
            self.module.local_experts = list(self.layout.local_experts)

    def equalise_redundant(self, parameter: Tensor) -> None:
        current = self.layout.experts_by_rank
        one_of_each = self._moved(parameter.detach(), current, self._contiguous)
        parameter.detach().copy_(self._moved(one_of_each, self._contiguous, current))

    @torch.no_grad()
    def move(self, parameter: nn.Parameter, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        old, new = self.layout.experts_by_rank, layout.experts_by_rank
        for optimizer in optimizers:
            state = optimizer.state.get(parameter, {})
            for key in self._keys_over_experts(state, parameter):
                state[key] = self._moved(state[key], old, new)
        grad = None if parameter.grad is None else self._moved(parameter.grad, old, new)
        replace_data(parameter, self._moved(parameter.detach(), old, new))
        parameter.grad = grad

    def _moved(self, tensor: Tensor, old: ExpertMap, new: ExpertMap) -> Tensor:
        if old == new:
            return tensor
        group = self.layout.hierarchy.flat
        span = Span(self.layout.name, Activity.EXPERTS, "changing ranks", None)
        return self._joined(migrate(self._experts_first(tensor, len(old[group.rank])), old, new, group, span))

    # FSDP

    def check_fsdp(self, layout: Layout, replicas: int) -> None:
        if not must_cut_inside(layout):
            return
        if layout.num_experts % layout.ranks:
            reason = f"{layout.num_experts} experts do not divide among {layout.ranks} ranks"
            remedy = "change expert_parallel"
        else:
            reason, remedy = "the placement has redundant experts", "make it with --spare-slots 0"
        left_out = set(self.fsdp_cannot_shard())
        for stack in self.module.parameters():
            can_cut = len(stack) == self.layout.held_experts and inner_dimensions(stack, replicas)
            if not can_cut and stack not in left_out:
                raise ValueError(
                    f"{layout.name}: {reason}, so FSDP must cut each expert's {list(stack.shape[1:])} into {replicas} "
                    f"equal parts, and cannot: {remedy}, or use data_parallel='ddp'"
                )

    def prepare_for_fsdp(self, mesh: DeviceMesh) -> None:
        held, left_out = self.layout.held_experts, set(self.fsdp_cannot_shard())
        for module in self.module.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in left_out:
                    rows_per_expert = len(parameter) // held if held else 1
                    rows = rows_per_expert * self.layout.used_slots
                    whole = _from_uneven_parts(parameter.detach(), mesh, [Shard(0)], rows)
                    module.register_parameter(name, nn.Parameter(whole, parameter.requires_grad))
        self.layer.store_type = FsdpStore


def _require_experts_on_all_ranks(layout: Layout, name: str) -> None:
    """Raises if a rank has no expert. Its empty part would not tell how many rows or columns `name` has for each."""
    if not all(layout.experts_by_rank):
        raise ValueError(
            f"{layout.name}: {name} needs an expert on every rank, but {layout.num_experts} experts leave the last of "
            f"{layout.ranks} ranks without one: use a smaller expert_parallel"
        )


def refuse_copying_wrapper(wrapper: nn.Module) -> None:
    """Raises if `wrapper` keeps a copy of the experts that it wraps."""
    if type(wrapper).__name__ == "ModulesToSaveWrapper":
        raise ValueError(
            "PEFT's modules_to_save copies the experts, which cannot then be sharded: put them in "
            "target_parameters, or train without PEFT and freeze the rest with requires_grad_(False)"
        )


def _from_uneven_parts(part: Tensor, mesh: DeviceMesh, placements: list[Placement], size: int) -> DTensor:
    """Returns a DTensor that the last of `placements` cuts along a dimension of `size`, which no one part tells."""
    cut = placements[-1]
    assert isinstance(cut, Shard)
    shape = list(part.shape)
    shape[cut.dim] = size
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())
