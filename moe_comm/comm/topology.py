"""Which ranks share experts, which replicate them, and which sit on one node."""

import itertools
import math
import os
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from einops import rearrange
from torch.distributed.device_mesh import DeviceMesh

from .._compat.process_groups import flatten_mesh
from .._util.files import FilePath
from ..links import LinkProfile
from .failures import raising_together
from .groups import Group, HierarchicalGroup, forget_destroyed_groups, number_options, world_group

Dimensions = str | Sequence[str]

_PURPOSES = ("experts", "replicas", "stage", "all_ranks")


class Topology:
    """Describes the job's ranks. Each run of `expert_parallel` consecutive ranks holds one copy of the experts.

    Every rank must build it, in the same order relative to its other process groups. If `torch.distributed` has not
    been initialised, the topology is a single rank. Equal topologies share their process groups, which last until
    `torch.distributed.destroy_process_group`.

    Args:
        expert_parallel: The number of ranks that one copy of the experts is spread over. By default, it is all ranks.
        ranks_per_node: The number of ranks on each node. By default, it is torchrun's `LOCAL_WORLD_SIZE`.
        context_parallel: The number of consecutive ranks that each hold a part of the same sequences.
        links: A `LinkProfile` or the path of one. The library chooses algorithms, hops and chunks by it.
        pg_options: The back end's options for the process groups, such as `ProcessGroupNCCL.Options`. A dict gives
            them to some groups only, by the keys `"experts"`, `"replicas"`, `"stage"` and `"all_ranks"`.

    Attributes:
        experts: The ranks that hold one copy of the experts between them. Their groups carry the tokens.
        replicas: The ranks that hold the same experts as this one.
        stage: The ranks that run the same layers as this one, each on its own tokens.
        all_ranks: The ranks of all pipeline stages. The collectives take any of these four in place of a topology.

    Raises:
        ValueError: On every rank, if the ranks pass different values, if a size does not divide the number of ranks, or
            if the link profile cannot be read.
    """

    #: The ranks that hold parts of the same sequences. A topology that the first release pickled has this default.
    sequence = Group()

    def __init__(
        self,
        expert_parallel: int | None = None,
        ranks_per_node: int | None = None,
        *,
        context_parallel: int = 1,
        links: LinkProfile | FilePath | None = None,
        pg_options: Any = None,
    ) -> None:
        world = world_group()
        if world.process_group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn("this Topology is one rank: call torch.distributed.init_process_group first", stacklevel=2)
        sizes = {"expert_parallel": expert_parallel, "context_parallel": context_parallel}
        world.require_same("Topology", {**sizes, "ranks_per_node": ranks_per_node})
        ranks = torch.arange(world.size, device="cpu")
        experts, sequences = (ranks.view(-1, _divisor(name, size, world.size)) for name, size in sizes.items())
        self._build(experts[None], sequences, ranks_per_node, links, pg_options)

    @classmethod
    def from_mesh(
        cls,
        mesh: DeviceMesh,
        *,
        expert: Dimensions,
        replica: Dimensions | None = None,
        pipeline: Dimensions | None = None,
        tensor: str | None = None,
        context: Dimensions | None = None,
        ranks_per_node: int | None = None,
        links: LinkProfile | FilePath | None = None,
        pg_options: Any = None,
    ) -> Self:
        """Builds a topology from a device mesh. Each role takes the name of a dimension, or a tuple of names.

        Args:
            mesh: A `DeviceMesh` with named dimensions, which holds all ranks in order.
            expert: The dimensions that experts are spread along.
            replica: The dimensions that experts are replicated along. A dimension with no role counts as one of these.
            pipeline: The dimensions along which ranks run different layers.
            tensor: The one tensor-parallel dimension, which may also be named in `expert` or `replica`. Its ranks share
                one loss, and each passes a slice of the sequence to the layer.
            context: Any other dimensions along which sequences are split, as in context parallelism. They may also be
                named in `expert` or `replica`. Their ranks' gradients are averaged.
            ranks_per_node, links, pg_options: As for `Topology`.

        Returns:
            The topology. Every rank must build it.

        Raises:
            ValueError: If a name is not the mesh's, a dimension has two roles, or the mesh lacks some ranks.
        """
        names = mesh.mesh_dim_names or ()
        along_expert, along_replica, along_pipeline, along_tensor, along_context = (
            [] if given is None else [given] if isinstance(given, str) else list(given)
            for given in (expert, replica, pipeline, tensor, context)
        )
        roles, splits = along_expert + along_replica + along_pipeline, {*along_tensor, *along_context}
        if unknown := {*roles, *splits} - set(names):
            raise ValueError(f"the mesh's dimensions are {names}, not {sorted(unknown)}")
        if len(set(roles)) < len(roles) or not splits.isdisjoint(along_pipeline):
            raise ValueError(
                f"a mesh dimension has two roles: {expert=}, {replica=}, {pipeline=}, {tensor=}, {context=}"
            )
        if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
            raise ValueError(f"the mesh must hold all {dist.get_world_size()} ranks in order, not {mesh.mesh.tolist()}")
        along_replica = [name for name in names if name not in along_expert + along_pipeline]

        def arranged(*alongs: Collection[str]) -> torch.Tensor:
            axes = [sorted(map(names.index, along)) for along in alongs]
            sizes = [math.prod(mesh.shape[axis] for axis in group) for group in axes]
            return mesh.mesh.permute(*itertools.chain(*axes)).reshape(sizes)

        topology, grid = cls.__new__(cls), arranged(along_pipeline, along_replica, along_expert)
        topology._build(grid, arranged(set(names) - splits, splits), ranks_per_node, links, pg_options)
        if tensor is not None and mesh.size(names.index(tensor)) > 1:
            topology.tensor_parallel = mesh.size(names.index(tensor))
            topology._data_dimensions = mesh, tuple(n for n in names if n != tensor and n not in along_pipeline)
        return topology

    def _build(
        self,
        grid: torch.Tensor,
        sequences: torch.Tensor,
        ranks_per_node: int | None,
        links: LinkProfile | FilePath | None,
        pg_options: Any,
    ) -> None:
        """`grid` holds the ranks as [pipeline stage, replica, expert shard], and `sequences` as [batch, part]."""
        forget_destroyed_groups()
        self.world = world_group()
        self.node_of_rank = _nodes(self.world, ranks_per_node)
        self.links = agreed_links(self.world, links)
        self._options = _numbered_options(self.world, pg_options)
        self.experts = self._hierarchy("experts", rearrange(grid, "stage replica shard -> (stage replica) shard"))
        self.replicas = self._hierarchy("replicas", rearrange(grid, "stage replica shard -> (stage shard) replica"))
        self.stage = self._hierarchy("stage", rearrange(grid, "stage replica shard -> stage (replica shard)"))
        self.all_ranks = self._hierarchy("all_ranks", grid.reshape(1, -1))
        self.sequence = self._group("stage.sequence", sequences)
        self._grid = next(stage for stage in grid if self.rank in stage)
        self._meshes: dict[tuple[str, str], Any] = {}
        self.tensor_parallel = 1
        self._data_dimensions: tuple[DeviceMesh, tuple[str, ...]] | None = None

        # Whatever all ranks use together is made on first use. A part of the job may be alone in using its group,
        # and could not make it then.
        for group in (self.experts.flat, self.replicas.flat, self.stage.flat, self.sequence):
            if 1 < group.size < self.world_size:
                group.connect()
        if self.expert_parallel < self.world_size and self.experts.has_two_hops:
            self.experts.across_nodes.connect()
            self.experts.inside_node.connect()

    @property
    def is_distributed(self) -> bool:
        """Whether there was a default process group when this was built, if only of one rank."""
        return bool(self.world.partition)

    @property
    def rank(self) -> int:
        """This process's rank in the default group."""
        return self.world.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.world.size

    @property
    def expert_parallel(self) -> int:
        """The number of ranks that one copy of the experts is spread over."""
        return self.experts.flat.size

    @property
    def num_nodes(self) -> int:
        """The number of nodes in the job."""
        return self.node_of_rank[-1] + 1

    @property
    def ranks_per_node(self) -> int:
        """The number of ranks on this rank's node."""
        return self.node_of_rank.count(self.node_of_rank[self.rank])

    @property
    def device(self) -> torch.device:
        """Where this rank computes: on its current GPU, unless the process group can only reach CPUs."""
        reaches_gpus = not self.is_distributed or "cuda:nccl" in self.world.backends
        if torch.cuda.is_available() and reaches_gpus:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def expert_mesh(self, device_type: str) -> DeviceMesh:
        """This pipeline stage's ranks as a ("replica", "expert") mesh."""
        groups: list[Any] = [self.replicas.flat.process_group, self.experts.flat.process_group]
        return self._mesh("expert", groups, device_type, self._grid, mesh_dim_names=("replica", "expert"))

    def stage_mesh(self, device_type: str) -> DeviceMesh:
        """This pipeline stage's ranks in one dimension."""
        return self._mesh("stage", self.stage.flat.process_group, device_type)

    def _mesh(self, name: str, groups: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        """Cached weakly, since a mesh keeps its process groups alive."""
        if (reference := self._meshes.get((name, device_type))) is None or (mesh := reference()) is None:
            mesh = DeviceMesh.from_group(groups, device_type, *args, **kwargs)
            self._meshes[name, device_type] = weakref.ref(mesh)
        return mesh

    def data_mesh(self, device_type: str) -> DeviceMesh:
        """The ranks of this stage that have losses of their own, over which dense gradients are averaged."""
        if self._data_dimensions is None:
            return self.stage_mesh(device_type)
        mesh, names = self._data_dimensions
        if not names:
            raise ValueError("FSDP needs a mesh dimension beside the tensor-parallel one, if only of size 1")
        return mesh[names] if len(names) == 1 else flatten_mesh(mesh[names])

    def gather_by_stage(self, value: Any) -> list[Any]:
        """The `value` of each pipeline stage, whose ranks must all pass the same. Every rank calls it."""
        if self.stage.flat.size == self.world_size:
            return [value]
        values = self.world.gather_objects(value if self.stage.flat.rank == 0 else None)
        return [values[ranks[0]] for ranks in self.stage.flat.partition]

    def _group(self, purpose: str, members: torch.Tensor) -> Group:
        """The row of `members` that this rank is in."""
        if not self.is_distributed:
            return Group()
        partition = tuple(sorted(map(tuple, members.tolist())))
        own = next(ranks for ranks in partition if self.rank in ranks)
        return Group(own, own.index(self.rank), partition, purpose, self._options[purpose.partition(".")[0]])

    def _hierarchy(self, purpose: str, members: torch.Tensor) -> HierarchicalGroup:
        members = members.sort().values
        flat = self._group(purpose, members)
        sizes, own = {self._node_sizes(ranks) for ranks in members.tolist()}, self._node_sizes(flat.ranks)
        if len(sizes) > 1 or len(set(own)) > 1 or len(own) == 1 or own[0] == 1:
            return HierarchicalGroup(flat, flat, Group((self.rank,)), own, self.links)
        across = rearrange(members, "group (node local) -> (group local) node", node=len(own))
        inside = rearrange(members, "group (node local) -> (group node) local", node=len(own))
        hops = self._group(f"{purpose}.across_nodes", across), self._group(f"{purpose}.inside_node", inside)
        return HierarchicalGroup(flat, *hops, own, self.links)

    def _node_sizes(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(list(run)) for _, run in itertools.groupby(ranks, self.node_of_rank.__getitem__))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        return (
            f"Topology(world_size={self.world_size}, expert_parallel={self.expert_parallel}, "
            f"ranks_per_node={self.ranks_per_node})"
        )


def _divisor(name: str, size: int | None, ranks: int) -> int:
    size = ranks if size is None and name == "expert_parallel" else size
    if not isinstance(size, int) or size < 1 or ranks % size:
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        hint = "" if dist.is_initialized() else " (torch.distributed is not initialised)"
        raise ValueError(f"{name}={size!r} does not divide the {ranks} ranks{hint}: use one of {divisors}")
    return size


def _numbered_options(world: Group, pg_options: Any) -> dict[str, int]:
    given = dict(pg_options) if isinstance(pg_options, Mapping) else dict.fromkeys(_PURPOSES, pg_options)
    numbers = {purpose: number_options(options) for purpose, options in given.items()}
    # Groups are shared by these numbers, so ranks that differed in them would make different groups.
    world.require_same("Topology", {f"pg_options for {purpose!r}": number for purpose, number in numbers.items()})
    if unknown := [purpose for purpose in given if purpose not in _PURPOSES]:
        raise ValueError(f"pg_options has the key {unknown[0]!r}, but the groups are {', '.join(_PURPOSES)}")
    return dict.fromkeys(_PURPOSES, 0) | numbers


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
    """Returns the profile, and raises on every rank unless all can read it and have the same one.

    Ranks with different profiles would choose different algorithms, and hang.
    """
    with raising_together(world, ValueError, subject="Topology: links"):
        if not isinstance(links, LinkProfile | str | os.PathLike | None):
            raise ValueError(f"it must be a LinkProfile or the path of one, not {links!r}")
        profile = links if isinstance(links, LinkProfile | None) else LinkProfile.load(links)
    world.require_same("Topology", {"links": profile})
    return profile
