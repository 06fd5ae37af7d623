"""Which ranks share experts, which replicate them, and which sit on one node."""

import itertools
import math
import os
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
from .restarts import clear_addresses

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
            if the link profile cannot be read. Also if torchrun has started several ranks without a process group.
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
            raise ValueError(
                f"WORLD_SIZE says that this job has {os.environ['WORLD_SIZE']} ranks, but each would train alone: call "
                "torch.distributed.init_process_group first, or unset WORLD_SIZE in a process that is to work alone"
            )
        sizes = {"expert_parallel": expert_parallel, "context_parallel": context_parallel}
        world.require_same("Topology", {**sizes, "ranks_per_node": ranks_per_node})
        if expert_parallel is None:
            expert_parallel = world.size
        _require_divisor("expert_parallel", expert_parallel, world.size)
        _require_divisor("context_parallel", context_parallel, world.size)
        ranks = torch.arange(world.size, device="cpu")
        self._build(
            ranks.view(1, -1, expert_parallel), ranks.view(-1, context_parallel), ranks_per_node, links, pg_options
        )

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
        along_expert, along_pipeline = _as_list(expert), _as_list(pipeline)
        roles = along_expert + _as_list(replica) + along_pipeline
        splits = {*_as_list(tensor), *_as_list(context)}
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
            """Returns the mesh's ranks with one axis for each of `alongs`, which joins the dimensions that it names."""
            axes = [sorted(map(names.index, along)) for along in alongs]
            sizes = [math.prod(mesh.shape[axis] for axis in group) for group in axes]
            return mesh.mesh.permute(*itertools.chain(*axes)).reshape(sizes)

        topology = cls.__new__(cls)
        grid = arranged(along_pipeline, along_replica, along_expert)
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
        """Makes the groups from `grid`, [stage, replica, expert shard], and `sequences`, [batch, part], of ranks."""
        forget_destroyed_groups()
        self.world = world_group()
        clear_addresses(self.world)
        self.node_of_rank = _nodes(self.world, ranks_per_node)
        self.links = agreed_links(self.world, links)
        self._options = _numbered_options(self.world, pg_options)
        self.experts = self._hierarchy("experts", rearrange(grid, "stage replica shard -> (stage replica) shard"))
        self.replicas = self._hierarchy("replicas", rearrange(grid, "stage replica shard -> (stage shard) replica"))
        self.stage = self._hierarchy("stage", rearrange(grid, "stage replica shard -> stage (replica shard)"))
        self.all_ranks = self._hierarchy("all_ranks", grid.reshape(1, -1))
        self.sequence = self._group("stage.sequence", sequences)
        self._grid = next(stage for stage in grid if self.rank in stage)
        self._meshes: dict[tuple[str, str], weakref.ref[DeviceMesh]] = {}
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

    def expert_mesh(self, device_type: str, names: tuple[str, str] = ("replica", "expert")) -> DeviceMesh:
        """Returns this pipeline stage's ranks as a mesh with a row for each expert-parallel group."""
        groups: list[Any] = [self.replicas.flat.process_group, self.experts.flat.process_group]
        return self._mesh(" by ".join(names), groups, device_type, self._grid, mesh_dim_names=names)

    def stage_mesh(self, device_type: str) -> DeviceMesh:
        """Returns this pipeline stage's ranks as a mesh of one dimension."""
        return self._mesh("stage", self.stage.flat.process_group, device_type)

    def _mesh(self, name: str, groups: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        """Makes a mesh, and caches it only weakly, since a mesh keeps its process groups alive."""
        reference = self._meshes.get((name, device_type))
        mesh = None if reference is None else reference()
        if mesh is None:
            mesh = DeviceMesh.from_group(groups, device_type, *args, **kwargs)
            self._meshes[name, device_type] = weakref.ref(mesh)
        return mesh

    def data_mesh(self, device_type: str) -> DeviceMesh:
        """Returns the ranks of this stage that have losses of their own, over which dense gradients are averaged."""
        if self._data_dimensions is None:
            return self.stage_mesh(device_type)
        mesh, names = self._data_dimensions
        if not names:
            raise ValueError("FSDP needs a mesh dimension beside the tensor-parallel one, if only of size 1")
        return mesh[names] if len(names) == 1 else flatten_mesh(mesh[names])

    def gather_by_stage(self, value: Any) -> list[Any]:
        """Returns the `value` of each pipeline stage, whose ranks must all pass the same. Every rank calls it."""
        if self.stage.flat.size == self.world_size:
            return [value]
        values = self.world.gather_objects(value if self.stage.flat.rank == 0 else None)
        return [values[ranks[0]] for ranks in self.stage.flat.partition]

    def _group(self, purpose: str, members: torch.Tensor) -> Group:
        """Returns the group of the row of `members` that this rank is in."""
        if not self.is_distributed:
            return Group()
        partition = tuple(sorted(map(tuple, members.tolist())))
        ranks = next(row for row in partition if self.rank in row)
        options = self._options[purpose.partition(".")[0]]
        return Group(ranks, rank=ranks.index(self.rank), partition=partition, purpose=purpose, options=options)

    def _hierarchy(self, purpose: str, members: torch.Tensor) -> HierarchicalGroup:
        """Returns this rank's row of `members`, with two hops if all rows span several nodes of one size above 1."""
        members = members.sort().values
        flat = self._group(purpose, members)
        sizes = self._node_sizes(flat.ranks)
        groups_are_alike = all(self._node_sizes(ranks) == sizes for ranks in members.tolist())
        nodes_are_alike = len(set(sizes)) == 1
        if not (groups_are_alike and nodes_are_alike and len(sizes) > 1 and sizes[0] > 1):
            return HierarchicalGroup(
                flat, across_nodes=flat, inside_node=Group((self.rank,)), node_sizes=sizes, links=self.links
            )
        across = rearrange(members, "group (node local) -> (group local) node", node=len(sizes))
        inside = rearrange(members, "group (node local) -> (group node) local", node=len(sizes))
        return HierarchicalGroup(
            flat,
            across_nodes=self._group(f"{purpose}.across_nodes", across),
            inside_node=self._group(f"{purpose}.inside_node", inside),
            node_sizes=sizes,
            links=self.links,
        )

    def _node_sizes(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(list(run)) for _, run in itertools.groupby(ranks, self.node_of_rank.__getitem__))

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        return (
            f"Topology(world_size={self.world_size}, expert_parallel={self.expert_parallel}, "
            f"ranks_per_node={self.ranks_per_node})"
        )


def _as_list(dimensions: Dimensions | None) -> list[str]:
    if dimensions is None:
        return []
    return [dimensions] if isinstance(dimensions, str) else list(dimensions)


def _require_divisor(name: str, size: int, ranks: int) -> None:
    if not isinstance(size, int) or size < 1 or ranks % size:
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        hint = "" if dist.is_initialized() else " (torch.distributed is not initialised)"
        raise ValueError(f"{name}={size!r} does not divide the {ranks} ranks{hint}: use one of {divisors}")


def _numbered_options(world: Group, pg_options: Any) -> dict[str, int]:
    given = dict(pg_options) if isinstance(pg_options, Mapping) else dict.fromkeys(_PURPOSES, pg_options)
    numbers = {purpose: number_options(options) for purpose, options in given.items()}
    # Groups are shared by these numbers, so ranks that differed in them would make different groups.
    world.require_same("Topology", {f"pg_options for {purpose!r}": number for purpose, number in numbers.items()})
    if unknown := [purpose for purpose in given if purpose not in _PURPOSES]:
        raise ValueError(f"pg_options has the key {unknown[0]!r}, but the groups are {', '.join(_PURPOSES)}")
    return dict.fromkeys(_PURPOSES, 0) | numbers


def _nodes(world: Group, ranks_per_node: int | None) -> list[int]:
    """Returns each rank's node. torchrun numbers ranks node by node, and its nodes may differ in size."""
    if ranks_per_node is None:
        sizes = world.gather_objects(int(os.environ.get("LOCAL_WORLD_SIZE", world.size)))
    elif isinstance(ranks_per_node, int) and ranks_per_node >= 1:
        sizes = [ranks_per_node] * world.size
    else:
        raise ValueError(f"ranks_per_node must be a positive integer, not {ranks_per_node!r}")
    nodes: list[int] = []
    while len(nodes) < world.size:
        node = nodes[-1] + 1 if nodes else 0
        nodes += [node] * max(sizes[len(nodes)], 1)  # A node's first rank tells its size.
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
