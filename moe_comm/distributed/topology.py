"""Which ranks share experts, which replicate them, and which sit on one node."""

import atexit
import functools
import itertools
import math
import os
import threading
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..links import LinkProfile
from ..stored import FilePath

Dimensions = str | Sequence[str]


@dataclass
class Backlog:
    """Where a group's collectives run beside the caller, so that the next one can queue behind them."""

    thread: threading.Thread | None = None  # of the latest one on a CPU
    stream: torch.cuda.Stream | None = None


@dataclass(frozen=True)
class Group:
    """A process group and this rank's place in it. A rank that is alone needs no group."""

    process_group: dist.ProcessGroup | None = None
    ranks: tuple[int, ...] = (0,)  # in the default group's numbering
    rank: int = 0  # index into `ranks`
    downward: dist.ProcessGroup | None = None  # On gloo, a twin group for tokens that go to a lower rank.

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> Self:
        return cls(group, tuple(dist.get_process_group_ranks(group)), group.rank())

    @property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def uses_gloo(self) -> bool:
        """For CPU tensors."""
        return self.process_group is not None and "cpu:gloo" in dist.get_backend_config(self.process_group)

    @functools.cached_property
    def backlog(self) -> Backlog:
        return Backlog()

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def gather_objects(self, value: Any) -> list[Any]:
        """Every member's `value`. Slow: for set-up and for errors."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def require_same(self, subject: str, settings: dict[str, Any]) -> None:
        """Raises on every member unless all of them pass the same settings."""
        everyone = self.gather_objects(settings)
        for field in dict.fromkeys(itertools.chain(*everyone)):
            self.require_equal(subject, field, [theirs.get(field) for theirs in everyone])

    def require_equal(self, subject: str, field: str, values: Sequence[Any]) -> None:
        """Raises unless the members' `values` are all equal."""
        if any(value != values[0] for value in values):
            holders: dict[str, list[int]] = {}
            for rank, value in zip(self.ranks, values, strict=True):
                holders.setdefault(repr(value), []).append(rank)
            found = "; ".join(f"{value} on ranks {ranks}" for value, ranks in holders.items())
            raise ValueError(f"{subject}: {field} must be the same on every rank, but is {found}")


@dataclass(frozen=True)
class HierarchicalGroup:
    """A group, and the two smaller ones that reach all of it in two hops.

    `across_nodes` joins the members with the same local index, and `inside_node` those of one node. Where two
    hops make no sense, `across_nodes` is everyone and each rank is alone in `inside_node`.
    """

    flat: Group = Group()
    across_nodes: Group = Group()
    inside_node: Group = Group()
    node_sizes: tuple[int, ...] = (1,)  # how many members each node holds
    links: LinkProfile | None = None

    @property
    def has_two_hops(self) -> bool:
        return self.inside_node.size > 1


class Topology:
    """Splits the default process group: each `expert_parallel` consecutive ranks hold one copy of the experts.

    Every rank must build it, in the same order as its other process groups. `ranks_per_node` defaults to
    torchrun's LOCAL_WORLD_SIZE. With no process group, it is one rank. `links` is a link profile or the path of
    one, from which algorithms are chosen.
    """

    def __init__(
        self,
        expert_parallel: int | None = None,
        ranks_per_node: int | None = None,
        *,
        links: LinkProfile | FilePath | None = None,
    ) -> None:
        world = world_group()
        if world.process_group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn("this Topology is one rank: call torch.distributed.init_process_group first", stacklevel=2)
        world.require_same("Topology", {"expert_parallel": expert_parallel, "ranks_per_node": ranks_per_node})
        size = world.size if expert_parallel is None else expert_parallel
        if not isinstance(size, int) or size < 1 or world.size % size:
            divisors = [n for n in range(1, world.size + 1) if world.size % n == 0]
            hint = "" if dist.is_initialized() else " (torch.distributed is not initialised)"
            raise ValueError(
                f"expert_parallel={size!r} does not divide the {world.size} ranks{hint}: use one of {divisors}"
            )
        self._build(torch.arange(world.size, device="cpu").view(1, -1, size), ranks_per_node, links)

    @classmethod
    def from_mesh(
        cls,
        mesh: DeviceMesh,
        *,
        expert: Dimensions,
        replica: Dimensions | None = None,
        pipeline: Dimensions | None = None,
        tensor: str | None = None,
        ranks_per_node: int | None = None,
        links: LinkProfile | FilePath | None = None,
    ) -> Self:
        """Takes the layout from the dimensions of a mesh of all ranks, each a name or a tuple of names.

        Experts are spread along `expert`, and replicated along `replica` and any dimension that is not named.
        `tensor` may repeat one of those: its ranks share one loss, and each brings a slice of the sequence.
        """
        names = mesh.mesh_dim_names or ()
        along_expert, along_replica, along_pipeline, along_tensor = (
            [] if given is None else [given] if isinstance(given, str) else list(given)
            for given in (expert, replica, pipeline, tensor)
        )
        roles = along_expert + along_replica + along_pipeline
        if not set(roles + along_tensor) <= set(names):
            raise ValueError(f"the mesh's dimensions are {names}, not {sorted(set(roles + along_tensor) - set(names))}")
        if len(set(roles)) < len(roles) or tensor in along_pipeline:
            raise ValueError(f"a mesh dimension has two roles: {expert=}, {replica=}, {pipeline=}, {tensor=}")
        if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
            raise ValueError(f"the mesh must hold all {dist.get_world_size()} ranks in order, not {mesh.mesh.tolist()}")
        along_replica = [name for name in names if name not in along_expert + along_pipeline]
        axes = [sorted(map(names.index, along)) for along in (along_pipeline, along_replica, along_expert)]
        sizes = [math.prod(mesh.shape[axis] for axis in group) for group in axes]
        topology = cls.__new__(cls)
        topology._build(mesh.mesh.permute(*itertools.chain(*axes)).reshape(sizes), ranks_per_node, links)
        if tensor is not None and mesh.size(names.index(tensor)) > 1:
            topology.tensor_parallel = mesh.size(names.index(tensor))
            topology._data_dimensions = mesh, tuple(n for n in names if n != tensor and n not in along_pipeline)
        return topology

    def _build(self, grid: torch.Tensor, ranks_per_node: int | None, links: LinkProfile | FilePath | None) -> None:
        """`grid` holds the ranks as [pipeline stage, replica, expert shard]."""
        self.world = world_group()
        if self.world.uses_gloo:
            _pause_at_exit()
        self.node_of_rank = _nodes(self.world, ranks_per_node)
        self.links = agreed_links(self.world, links)
        self._teams: dict[tuple, Group] = {}
        #: The ranks that hold one copy of the experts between them.
        self.experts = self._with_hops("experts", grid.flatten(0, 1))
        #: The ranks that hold the same experts as this one.
        self.replicas = self._with_hops("replicas", grid.mT.flatten(0, 1))
        #: The ranks that run the same layers as this one, each on its own tokens.
        self.stage = self._with_hops("stage", grid.flatten(1))
        #: The ranks of all stages.
        self.all_ranks = self._with_hops("all_ranks", grid.reshape(1, -1))
        #: One rank of each pipeline stage.
        self.pipeline = self._group("pipeline", grid.flatten(1).T.tolist())
        self._grid = next(stage for stage in grid if self.rank in stage)
        self._meshes: dict[tuple[str, str], DeviceMesh] = {}
        self.tensor_parallel = 1
        self._data_dimensions: tuple[DeviceMesh, tuple[str, ...]] | None = None

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def expert_parallel(self) -> int:
        return self.experts.flat.size

    @property
    def num_nodes(self) -> int:
        return self.node_of_rank[-1] + 1

    @property
    def ranks_per_node(self) -> int:
        """The number of ranks on this rank's node."""
        return self.node_of_rank.count(self.node_of_rank[self.rank])

    @property
    def device(self) -> torch.device:
        """Where this rank computes: on its current GPU, unless the process group can only reach CPUs."""
        reaches_gpus = self.world.process_group is None or "cuda:nccl" in dist.get_backend_config()
        if torch.cuda.is_available() and reaches_gpus:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def expert_mesh(self, device_type: str) -> DeviceMesh:
        """This pipeline stage's ranks as a ("replica", "expert") mesh."""
        if ("expert", device_type) not in self._meshes:
            groups: list[Any] = [self.replicas.flat.process_group, self.experts.flat.process_group]
            self._meshes["expert", device_type] = DeviceMesh.from_group(
                groups, device_type, self._grid, mesh_dim_names=("replica", "expert")
            )
        return self._meshes["expert", device_type]

    def stage_mesh(self, device_type: str) -> DeviceMesh:
        """This pipeline stage's ranks in one dimension."""
        group: Any = self.stage.flat.process_group
        return self._meshes.setdefault(("stage", device_type), DeviceMesh.from_group(group, device_type))

    def data_mesh(self, device_type: str) -> DeviceMesh:
        """The ranks of this stage that have losses of their own, over which dense gradients are averaged."""
        if self._data_dimensions is None:
            return self.stage_mesh(device_type)
        mesh, names = self._data_dimensions
        if not names:
            raise ValueError("FSDP needs a mesh dimension beside the tensor-parallel one, if only of size 1")
        return mesh[names] if len(names) == 1 else mesh[names]._flatten()

    def _group(self, purpose: str, members: list[list[int]]) -> Group:
        """Makes a group of each list, or finds it made, and returns the one that this rank is in."""
        if not dist.is_initialized():
            return Group()
        # NCCL runs a group's collectives one after another, so tokens must not share a group with gradients.
        key = purpose.startswith("experts"), tuple(map(tuple, members))
        if key not in self._teams:
            group = Group.of(_new_groups(members, purpose))
            if purpose.startswith("experts") and group.size > 1 and group.uses_gloo:
                group = replace(group, downward=_new_groups(members, f"{purpose}.downward"))
            self._teams[key] = group
        return self._teams[key]

    def _with_hops(self, purpose: str, members: torch.Tensor) -> HierarchicalGroup:
        members = members.sort().values
        everyone = self._group(purpose, members.tolist())
        sizes = {self._node_sizes(ranks) for ranks in members.tolist()}
        mine = self._node_sizes(everyone.ranks)
        if len(sizes) > 1 or len(set(mine)) > 1 or len(mine) == 1 or mine[0] == 1:
            return HierarchicalGroup(everyone, everyone, Group(ranks=(self.rank,)), mine, self.links)
        by_node = members.unflatten(1, (len(mine), mine[0]))
        across = self._group(f"{purpose}.across_nodes", by_node.mT.flatten(0, 1).tolist())
        inside = self._group(f"{purpose}.inside_node", by_node.flatten(0, 1).tolist())
        return HierarchicalGroup(everyone, across, inside, mine, self.links)

    def _node_sizes(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(list(run)) for _, run in itertools.groupby(ranks, self.node_of_rank.__getitem__))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        return (
            f"Topology(world_size={self.world_size}, expert_parallel={self.expert_parallel}, "
            f"ranks_per_node={self.ranks_per_node})"
        )


def world_group() -> Group:
    return Group.of(dist.group.WORLD) if dist.group.WORLD is not None else Group()


@functools.cache
def _pause_at_exit() -> None:
    """A topology keeps its groups' threads alive past `destroy_process_group`.

    gloo's need the GIL to let go of their last tensors, and abort the process if Python is shutting down by then.
    """
    atexit.register(time.sleep, 0.1)


def _new_groups(members: list[list[int]], purpose: str) -> dist.ProcessGroup:
    # The description is what NCCL's watchdog and flight recorder call the group.
    return dist.new_subgroups_by_enumeration(members, timeout=_default_timeout(), group_desc=f"moe_comm.{purpose}")[0]


def _nodes(world: Group, ranks_per_node: int | None) -> list[int]:
    """Each rank's node. torchrun numbers ranks node by node, and its nodes may differ in size."""
    if ranks_per_node is None:
        sizes = world.gather_objects(int(os.environ.get("LOCAL_WORLD_SIZE", world.size)))
    elif isinstance(ranks_per_node, int) and ranks_per_node >= 1:
        sizes = [ranks_per_node] * world.size
    else:
        raise ValueError(f"ranks_per_node must be a positive integer, not {ranks_per_node!r}")
    nodes: list[int] = []
    while len(nodes) < world.size:
        nodes += [nodes[-1] + 1 if nodes else 0] * max(sizes[len(nodes)], 1)
    return nodes[: world.size]


def agreed_links(world: Group, links: LinkProfile | FilePath | None) -> LinkProfile | None:
    """Ranks with different profiles would choose different algorithms, and hang. A file may be on one node only."""
    profile, fault = None, None
    try:
        if not isinstance(links, LinkProfile | str | os.PathLike | None):
            raise ValueError(f"it must be a LinkProfile or the path of one, not {links!r}")
        profile = links if isinstance(links, LinkProfile | None) else LinkProfile.load(links)
    except ValueError as error:
        fault = str(error)
    profiles, faults = zip(*world.gather_objects((profile, fault)), strict=True)
    if at_fault := [rank for rank, fault in enumerate(faults) if fault]:
        raise ValueError(f"Topology: links, on ranks {at_fault}: {faults[at_fault[0]]}")
    world.require_equal("Topology", "links", profiles)
    return profile


def _default_timeout() -> timedelta | None:
    """The timeout given to `init_process_group`, which new groups do not inherit and torch does not expose."""
    world: Any = dist.group.WORLD
    for device in world._device_types:
        options = getattr(world._get_backend(device), "options", None)
        if options is not None:
            return options._timeout
    return None
