"""Stacks that are DTensors, because FSDP or a framework has sharded them.

Such a DTensor has the ranks' experts one after another, which is called slot order. Under a placement, that is not the
order of their numbers, which state dicts show.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from ..._compat.fsdp import replace_shard
from ..._compat.pytree import tree_leaves
from ..._util.dtensors import gathered, local_shard, placements_between_matrices, shard_like
from ...comm.activity import Activity
from ...comm.groups import Group
from ...comm.span import Span
from ...dispatch.layout import Layout
from ...dispatch.placement.expert_map import ExpertMap, contiguous_map, sizes
from ...dispatch.placement.migration import migrate
from ..modules import Experts
from ..weights import ExpertWeights
from .base import ExpertStore, Owner, State
from .sharded import require_of_this_rank

#: The wholes of placed stacks lie on a mesh with these names. Their copies keep it, and torch refuses to compute with
#: two meshes at once, so tensors in the two orders cannot be mixed by accident.
_REORDERED = ("replica, reordered", "expert")
#: A tensor on the parameters' own mesh has one of the two orders in this attribute, if it is known.
_ORDER = "_moe_comm_order"
_BY_NUMBER, _BY_SLOT = "by number", "by slot"


class FsdpStore(ExpertStore):
    """Stacks that are cut between experts over the expert-parallel group, and cut again by FSDP over the replicas."""

    def of(self, parameter: Tensor) -> ExpertStore:
        if isinstance(parameter, DTensor) and self.layer.spread_over is not None and self.layout.ranks > 1:
            return _SpreadStackStore(self.layer, self.module, parameter)
        return self

    @property
    def hidden_parts(self) -> int:
        return 1

    def local_stacks(self, weights: ExpertWeights) -> ExpertWeights:
        if isinstance(weights.up, DTensor) and weights.up.device_mesh.mesh_dim_names == ("expert",):
            return weights.map(DTensor.to_local)  # type: ignore[arg-type]
        return super().local_stacks(weights)

    def by_expert(self, tensor: Tensor) -> Sequence[Tensor]:
        return local_shard(tensor).split(len(tensor) // self.layout.used_slots)

    def stacked_ids(self, parameter: Tensor) -> Sequence[int] | None:
        if not isinstance(parameter, DTensor) or parameter.shape[:1] != (self.layout.used_slots,):
            return None
        ids = torch.tensor([expert for held in self.layout.experts_by_rank for expert in held], device="cpu")
        placements = placements_between_matrices(parameter)
        return distribute_tensor(ids, parameter.device_mesh, placements, src_data_rank=None).to_local().tolist()

    def follow_layout(self) -> None:
        if isinstance(self.module, Experts):
            self.module.local_experts = list(self.layout.local_experts)

    def check_new_adapter(self) -> None:
        raise ValueError("these experts are under FSDP already: add adapters before parallelize, or before Trainer")

    def fsdp_dimension(self, parameter: Tensor, replicas: int) -> int:
        if isinstance(parameter, DTensor) and must_cut_inside(self.layout):
            return inner_dimensions(parameter, replicas)[0]
        return super().fsdp_dimension(parameter, replicas)


class FrameworkStore(FsdpStore):
    """Stacks that transformers or torchtitan has sharded, and which it also reduces, clips and saves.

    The framework's state dicts and optimizers see them as they are, and the layer gets this rank's experts from it.
    """

    def check_new_adapter(self) -> None:
        """Does nothing. The framework keeps an adapter whole on every rank, and averages its gradients."""


def must_cut_inside(layout: Layout) -> bool:
    """Returns whether FSDP must cut each expert, since no DTensor could describe a second cut between them."""
    return layout.num_experts % layout.ranks != 0 or layout.has_redundant_experts


def inner_dimensions(stack: Tensor, replicas: int) -> list[int]:
    """Returns the dimensions inside an expert along which FSDP can cut `stack`."""
    return [dim for dim in range(1, stack.dim()) if stack.shape[dim] % replicas == 0]


class _SpreadStackStore(FsdpStore):
    """One sharded stack of experts that are spread over several ranks, and so may have a placement now or later.

    The whole is sharded as the stack is. Without a placement, it shares the stack's memory. Under a placement,
    converting is a collective, and makes a copy of this rank's shard.
    """

    def __init__(self, layer: Owner, module: nn.Module, stack: DTensor) -> None:
        super().__init__(layer, module)
        assert layer.spread_over is not None
        self._topology = layer.spread_over
        self._stack = stack

    # Clipping makes a store for each parameter at each step, so these are worked out only when they are needed.

    @functools.cached_property
    def _contiguous(self) -> ExpertMap:
        return contiguous_map(self.layout.num_experts, self.layout.ranks)

    @functools.cached_property
    def _is_placed(self) -> bool:
        return self.layout.expert_map not in (None, self._contiguous)

    @property
    def _rows_each(self) -> int:
        return len(self._stack) // self.layout.used_slots

    @property
    def _whole_shape(self) -> torch.Size:
        return torch.Size((self._rows_each * self.layout.num_experts, *self._stack.shape[1:]))

    # Converting

    def converts(self) -> bool:
        return True

    def whole_is_collective(self, parameter: Tensor) -> bool:
        return self._is_placed

    @property
    def converting_group(self) -> Group:
        return self._topology.stage.flat if self._is_cut_between else self.layout.hierarchy.flat

    def whole(self, tensor: Tensor) -> Tensor:
        if self.layout.expert_map is None:
            return _in_order(_BY_NUMBER, tensor.detach())
        # A layer that a placement leaves contiguous is shown likewise, or its copies would look like placed parameters.
        return self._shown(self._moved(tensor, self.layout.experts_by_rank, self._contiguous))

    def _shown(self, shard: Tensor) -> Tensor:
        """Returns the whole, given the `shard` that this rank would hold without a placement."""
        mesh = self._topology.expert_mesh(self._stack.device_mesh.device_type, _REORDERED)
        return self._from_shards(shard, mesh, self._whole_shape)

    def local(self, whole: Tensor) -> Tensor:
        mesh = self._stack.device_mesh
        if isinstance(whole, DTensor):
            if not self._is_placed and whole.device_mesh.mesh_dim_names != _REORDERED:
                return whole
            require_of_this_rank(whole, mesh)
        if self._is_sharded_alike(whole):
            shard = self._moved(whole, self._contiguous, self.layout.experts_by_rank)
        else:
            slots = [row for held in self._rows(self.layout.experts_by_rank) for row in held]
            shard = shard_like(gathered(whole)[slots], self._stack)
        return _in_order(_BY_SLOT, self._from_shards(shard, mesh, self._stack.shape))

    def _is_sharded_alike(self, value: Tensor) -> bool:
        if not isinstance(value, DTensor) or value.placements != self._stack.placements:
            return False
        return value.device_mesh.mesh.equal(self._stack.device_mesh.mesh)

    def is_whole(self, value: Tensor, parameter: Tensor) -> bool:
        return value.shape == self._whole_shape and vars(value).get(_ORDER) != _BY_SLOT

    def may_be_in_slot_order(self, value: object) -> bool:
        if not self._is_placed or not isinstance(value, DTensor) or value.shape != self._stack.shape:
            return False
        names = value.device_mesh.mesh_dim_names
        if names == _REORDERED or vars(value).get(_ORDER) == _BY_NUMBER:
            return False
        return names == ("expert",) or value.placements == self._stack.placements

    def whole_state(self, state: State, parameter: Tensor) -> State:
        return {key: self.whole(state[key]) for key in self._keys_over_experts(state)}

    def local_state(self, state: State, parameter: Tensor) -> State:
        converted = {}
        for key in sorted(state, key=str):  # Converting may be a collective, so all ranks take the keys in one order.
            value = state[key]
            if isinstance(value, DTensor) and self.is_whole(value, parameter) and not self.may_be_in_slot_order(value):
                converted[key] = self.local(value)
        return state | converted

    def empty_state(self, parameter: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor | None:
        if not self._is_placed or size != self._whole_shape:
            return None
        shard = self._stack.to_local()
        rows = len(self._contiguous[self.layout.hierarchy.flat.rank]) * self._rows_each
        return self._shown(shard.new_empty(len(shard) if self._is_cut_between else rows, *shard.shape[1:], dtype=dtype))

    def _keys_over_experts(self, state: State) -> list[str]:
        return [key for key in sorted(state, key=str) if self._is_like_stack(state[key])]

    def _is_like_stack(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self._stack.shape and self._is_sharded_alike(value)

    def check_state(self, optimizer: Optimizer, parameter: Tensor) -> None:
        if self._is_placed:
            self._require_state_like_stack(optimizer)

    def _require_state_like_stack(self, optimizer: Optimizer) -> None:
        for key, value in optimizer.state.get(self._stack, {}).items():
            has_arrays = any(isinstance(leaf, Tensor) and leaf.numel() > 1 for leaf in tree_leaves(value))
            if has_arrays and not self._is_like_stack(value):
                raise ValueError(
                    f"{self.layout.name}: {type(optimizer).__name__}'s {key} is not sharded as FSDP shards the "
                    "parameter, so it cannot be split by expert: use an optimizer such as AdamW"
                )

    # Changing the layout

    @torch.no_grad()
    def equalise_redundant(self, parameter: Tensor) -> None:
        local_shard(parameter).copy_(local_shard(self.local(self.whole(parameter))))

    def check_move(self, parameter: Tensor, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        now, then = sizes(self.layout.experts_by_rank), sizes(layout.experts_by_rank)
        if now != then:
            spare = (self.layout.used_slots - layout.num_experts) // layout.ranks
            raise ValueError(
                f"{layout.name}: FSDP has sharded {now} experts for the ranks, and cannot change that to {then}: make "
                f"the placement with --spare-slots {spare}, or save a checkpoint and give the placement to parallelize"
            )
        for optimizer in optimizers:
            self._require_state_like_stack(optimizer)

    @torch.no_grad()
    def move(self, parameter: nn.Parameter, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        old, new = self.layout.experts_by_rank, layout.experts_by_rank

        def moved(tensor: Tensor) -> Tensor:
            return self._from_shards(self._moved(tensor, old, new), self._stack.device_mesh, self._stack.shape)

        for optimizer in optimizers:
            state = optimizer.state.get(parameter, {})
            for key in self._keys_over_experts(state):
                state[key] = moved(state[key])
        if parameter.grad is not None:
            parameter.grad = moved(parameter.grad)
        # The shard gets new memory, since an earlier state dict shares the old, and must keep its order.
        replace_shard(self._stack, self._moved(parameter, old, new))

    @property
    def _is_cut_between(self) -> bool:
        """Whether each replica holds some of a rank's experts, and not a part of each."""
        return getattr(self._stack.placements[0], "dim", None) == 0

    def _rows(self, expert_map: ExpertMap) -> ExpertMap:
        """Returns the indices of the whole's first dimension that each rank of an expert-parallel group holds."""
        count = self._rows_each
        return tuple(tuple(expert * count + row for expert in held for row in range(count)) for held in expert_map)

    def _rows_in_stage(self, expert_map: ExpertMap) -> ExpertMap:
        """Returns those indices for each rank of the stage, where FSDP cuts between experts."""
        grid: list[list[int]] = self._stack.device_mesh.mesh.tolist()
        by_rank = {}
        for column, rows in enumerate(self._rows(expert_map)):
            for group, places in zip(grid, contiguous_map(len(rows), len(grid)), strict=True):
                by_rank[group[column]] = tuple(rows[place] for place in places)
        return tuple(by_rank[rank] for rank in self._topology.stage.flat.ranks)

    def _moved(self, tensor: Tensor, old: ExpertMap, new: ExpertMap) -> Tensor:
        """Returns this rank's shard of `tensor` under `new`. Every rank of `converting_group` calls it."""
        shard = local_shard(tensor.detach())
        if old == new:
            return shard
        rows = self._rows_in_stage if self._is_cut_between else self._rows
        # FSDP may have offloaded the shard.
        travelling = shard if shard.is_meta else shard.to(self._stack.device_mesh.device_type)
        span = Span(self.layout.name, Activity.EXPERTS, "changing ranks", None)
        return migrate(travelling, rows(old), rows(new), self.converting_group, span).to(shard.device)

    def _from_shards(self, shard: Tensor, mesh: DeviceMesh, shape: torch.Size) -> Tensor:
        stride = torch.empty(shape, device="meta").stride()
        on_mesh = DTensor.from_local(shard, mesh, self._stack.placements, shape=shape, stride=stride)
        return on_mesh.to(shard.device)  # Torch has taken an offloaded shard to the mesh's device.


def _in_order(order: str, tensor: Tensor) -> Tensor:
    vars(tensor)[_ORDER] = order
    return tensor
