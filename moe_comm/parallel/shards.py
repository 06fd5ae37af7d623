"""A rank's part of a layer's stacked expert tensors, and the whole that state dicts show."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._compat.pytree import tree_leaves
from ..comm.activity import Activity
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..dispatch.meter import Span
from ..dispatch.placement.expert_map import ExpertMap, contiguous_map
from ..dispatch.placement.migration import migrate
from ..layer.base import ExpertLayer
from .discovery import parallelism_of
from .guards import check_is_own_part, guarded

_COPIES: list[Any] = [Replicate(), Replicate()]


def from_uneven_parts(part: Tensor, mesh: DeviceMesh, placements: list[Any], experts: int) -> DTensor:
    """The last of `placements` cuts the dimension of all `experts`, whose size no one rank's part tells."""
    shape = list(part.shape)
    shape[placements[-1].dim] = experts
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


@dataclass(frozen=True)
class ExpertShards:
    """Converts a tensor that runs over experts: a parameter, its gradient, or its optimizer state.

    The whole always has its experts in order, so under a placement, converting is a collective, and makes a copy.
    An `interleaved` `[rows, n * experts]` cannot be a DTensor, and is shown as `[rows, n, experts]`.
    """

    topology: Topology
    layout: Layout
    interleaved: bool = False

    @property
    def _contiguous(self) -> ExpertMap:
        return contiguous_map(self.layout.num_experts, self.layout.ranks)

    @property
    def _contiguous_count(self) -> int:
        return len(self._contiguous[self.layout.hierarchy.flat.rank])

    @property
    def _placements(self) -> list[Any]:
        return [Replicate(), Shard(2 if self.interleaved else 0)]

    def covers(self, value: Any, parameter: Tensor) -> bool:
        """Whether `value`, a part of `parameter`'s optimizer state, runs over experts too."""
        if not isinstance(value, Tensor):
            return False
        return value.shape == parameter.shape if self.interleaved else value.shape[:1] == parameter.shape[:1]

    def is_whole(self, value: Tensor, parameter: Tensor) -> bool:
        """Whether `value` is as large as `parameter` is over all experts."""
        if not (held := self.layout.held_experts):
            return value.shape[:1] == (self.layout.num_experts,)
        return value.numel() * held == parameter.numel() * self.layout.num_experts

    def check_state(self, optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
        """State that mixes a rank's experts cannot follow them to another layout."""
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors = [own for own in tree_leaves(value) if isinstance(own, Tensor) and own.numel() > 1]
            if tensors and not self.covers(value, parameter) and self.layout.ranks > 1:
                shape = list(tensors[0].shape)
                raise ValueError(
                    f"{self.layout.name}: {type(optimizer).__name__}'s {key} of shape {shape} cannot be "
                    "split by expert: use an optimizer whose state has the parameters' shape, such as AdamW"
                )

    def equalise_redundant(self, parameter: Tensor) -> None:
        """Ranks may have drawn different values for one expert. Equal gradients would keep those apart for ever."""
        current = self.layout.experts_by_rank
        parameter.detach().copy_(
            self.moved(self.moved(parameter.detach(), current, self._contiguous), self._contiguous, current)
        )

    def by_expert(self, tensor: Tensor, experts: int) -> Tensor:
        """A view of `tensor` with one of its `experts` at each index of the first dimension."""
        if self.interleaved:
            return tensor.unflatten(1, (-1, experts)).movedim(2, 0)
        return tensor.unflatten(0, (experts, -1 if experts else 1))

    def _merged(self, by_expert: Tensor) -> Tensor:
        return (by_expert.movedim(0, 2).flatten(1) if self.interleaved else by_expert.flatten(0, 1)).contiguous()

    def moved(self, local: Tensor, old: ExpertMap, new: ExpertMap) -> Tensor:
        if old == new:
            return local
        span = Span(self.layout.name, Activity.EXPERTS, "changing ranks", None)
        group = self.layout.hierarchy.flat
        return self._merged(migrate(self.by_expert(local, len(old[group.rank])), old, new, group, span))

    def whole(self, local: Tensor) -> Tensor:
        """A DTensor of all experts. Without a placement, it shares `local`'s memory."""
        if isinstance(local, DTensor):
            return local
        return self._shown(self.moved(local, self.layout.experts_by_rank, self._contiguous))

    def _shown(self, part: Tensor) -> Any:
        """`part` has this rank's contiguous experts."""
        group, experts, held = self.layout.hierarchy.flat, self.layout.num_experts, self._contiguous_count
        if self.interleaved:
            part = part.unflatten(1, (-1, held))
        if not self.topology.is_distributed:
            return part
        mesh = self.topology.expert_mesh(self.topology.device.type if part.is_meta else part.device.type)
        if self.interleaved or len(part) == held:
            return guarded(from_uneven_parts(part, mesh, self._placements, experts), group)
        if experts % group.size == 0:
            return guarded(DTensor.from_local(part, mesh, self._placements), group)
        # With several rows for each expert, DTensor would cut elsewhere than between the ranks' experts.
        return guarded(self._shown(part.unflatten(0, (held, -1))).redistribute(mesh, _COPIES).flatten(0, 1), group)

    def empty_whole(self, parameter: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor | None:
        """A place to load optimizer state of the whole `size` into, if that runs over `parameter`'s experts."""
        held, experts = self._contiguous_count, self.layout.num_experts
        if self.interleaved and len(size) == 3:
            return self._shown(parameter.new_empty(size[0], size[1] * held, dtype=dtype))
        rows = 1 if self.interleaved else self.by_expert(parameter, self.layout.held_experts).shape[1]
        if not self.interleaved and size[0] == rows * experts:
            return self._shown(parameter.new_empty(rows * held, *size[1:], dtype=dtype))
        return None

    def local(self, whole: Tensor) -> Tensor:
        """This rank's experts, from a DTensor or a plain tensor of all of them."""
        if isinstance(whole, DTensor):
            mesh = self.topology.expert_mesh(whole.device_mesh.device_type)
            if whole.device_mesh.mesh_dim_names == mesh.mesh_dim_names and whole.device_mesh.shape == mesh.shape:
                check_is_own_part(whole, mesh)
            if whole.device_mesh == mesh and list(whole.placements) != _COPIES:
                part = whole.redistribute(mesh, self._placements).to_local()
                return self.moved(
                    part.flatten(1) if self.interleaved else part, self._contiguous, self.layout.experts_by_rank
                )
            whole = whole.full_tensor()
        experts = self.by_expert(whole.flatten(1) if self.interleaved else whole, self.layout.num_experts)
        return self._merged(experts[list(self.layout.local_experts)])


def shards_of(layer: ExpertLayer) -> dict[nn.Parameter, ExpertShards]:
    """For each of a parallelized layer's stacked parameters, unless FSDP has made it a DTensor."""
    parallelism = parallelism_of(layer)
    if parallelism is None or isinstance(layer.experts, nn.ModuleList):
        return {}
    return {
        parameter: ExpertShards(parallelism.topology, layer.layout, layer.interleaves_experts(parameter))
        for parameter in layer.experts.parameters()
        if not isinstance(parameter, DTensor)
    }


@dataclass(eq=False)
class _StateDictHook:
    layer: ExpertLayer
    loads: bool

    def __call__(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        shards = shards_of(self.layer)
        for name, parameter in owner.named_parameters(prefix.removesuffix(".")):
            if parameter not in shards or name not in state:
                continue
            if not self.loads:
                state[name] = shards[parameter].whole(state[name])
            elif shards[parameter].is_whole(state[name], parameter):
                state[name] = shards[parameter].local(state[name])


def show_whole_in_state_dicts(layer: ExpertLayer) -> None:
    """Without this, a distributed save would take the ranks' slices for copies, and keep only one."""
    layer.state_owner.register_state_dict_post_hook(_StateDictHook(layer, loads=False))
    layer.state_owner.register_load_state_dict_pre_hook(_StateDictHook(layer, loads=True))


@dataclass(eq=False)
class _GuardHook:
    layer: ExpertLayer

    def __call__(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        experts = set(self.layer.experts.parameters())
        names = (name for name, own in owner.named_parameters(prefix.removesuffix(".")) if own in experts)
        # Only one, since the ranks count their arrivals, and modules may differ in their number of parameters.
        if name := next((name for name in names if name in state), None):
            state[name] = guarded(state[name].detach(), self.layer.layout.hierarchy.flat)


def guard_state_dicts(layer: ExpertLayer) -> None:
    """For experts that are a list of modules, or that FSDP holds: their state dicts need no converting."""
    layer.state_owner.register_state_dict_post_hook(_GuardHook(layer))
