"""Groups of ranks, and the process groups behind them.

A `Group` is plain data. Its process group is made on first use, shared by every equal `Group`, and owned by torch
alone, so that `destroy_process_group` releases it.
"""

import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist

from .._compat.process_groups import count_process_groups, cpu_backend, default_timeout, set_timeout
from ..links import LinkProfile


@dataclass
class Backlog:
    """Where a group's collectives run beside the caller, so that the next one can queue behind them."""

    thread: threading.Thread | None = None  # of the latest one on a CPU
    stream: torch.cuda.Stream | None = None


@dataclass
class GroupState:
    """What lasts as long as a process group does. It must not refer to that group, or it would keep it alive."""

    backlog: Backlog = field(default_factory=Backlog)
    links: tuple[Any, Any] | None = None  # See `Group.gloo_links`.
    for_saving: Any = None  # See `checkpoint/connection.py`.
    lockstep: Any = None  # It is a `Lockstep` or a `Ledger`, whose modules import this one.
    # Only the default group uses the last two. See `roll_call.py`.
    roll_calls: dict[str, int] = field(default_factory=dict)
    listener: Any = None


@dataclass
class Breakdown:
    """Why this rank's process groups have been aborted, if they have. See `ledger.py`."""

    error: Exception | None = None


breakdown = Breakdown()
_made: dict[str, weakref.ref[dist.ProcessGroup]] = {}  # by `Group._key`
_states: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupState] = weakref.WeakKeyDictionary()
_options: list[Any] = [None]  # the back ends' options, by the numbers that `number_options` gave them


@dataclass(frozen=True)
class Group:
    """Some ranks, and this rank's place among them."""

    ranks: tuple[int, ...] = (0,)  # in the default group's numbering
    rank: int = 0  # index into `ranks`
    #: The whole job, divided into groups like this one. Torch has every rank take part in making each of them.
    #: Without it there is no process group, as in a single process or on a cluster that is only being planned.
    partition: tuple[tuple[int, ...], ...] = ()
    purpose: str = ""  # NCCL's watchdog and flight recorder call the group by it.
    options: int = 0  # from `number_options`
    #: This is no property, which would cost every exchange a call, nor a cached one, which the compiler cannot trace.
    size: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        vars(self)["size"] = len(self.ranks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # An earlier release's pickle lacks the size.

    @functools.cached_property
    def carries_tokens(self) -> bool:
        """Whether the group is for tokens. NCCL runs a group's collectives in turn, so gradients must use another."""
        return self.purpose.startswith("experts") and self.size > 1

    @functools.cached_property
    def _key(self) -> str:
        """A text that is equal for groups that can share a process group, and empty where the default one serves."""
        options = self.options if self.size > 1 else 0
        is_default = len(self.partition) == 1 and not (self.carries_tokens or options)
        return "" if is_default else repr((self.carries_tokens, options, self.partition))

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The process group, if there is one. If it is yet to be made, all ranks of the job must ask together."""
        if not self.partition:
            return None
        world = dist.group.WORLD
        if world is None:
            destroyed = "the default process group has been destroyed, and the Topology's groups with it"
            raise breakdown.error or RuntimeError(destroyed)
        if not self._key:
            return world
        reference = _made.get(self._key)
        made = None if reference is None else reference()
        return self._make() if made is None else made

    def _make(self) -> dist.ProcessGroup:
        settings: dict[str, Any] = {"timeout": default_timeout(), "group_desc": f"moe_comm.{self.purpose}"}
        if self.size == 1:  # This takes one call on each rank, where the other way takes one for every rank.
            made = dist.new_group(list(self.ranks), use_local_synchronization=True, **settings)
        else:
            options = _options[self.options]
            if hasattr(options, "__copy__"):  # NCCL writes the group's name and ranks into them.
                options = copy.copy(options)
            elif options is None and self.carries_tokens and "cuda:nccl" in self.backends:
                # Every rank waits for an exchange, so its blocks should get an SM before a GEMM's next ones do.
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                set_timeout(options, settings["timeout"])
            members = list(map(sorted, self.partition))
            if _can_split():
                made = dist.split_group(split_ranks=members, pg_options=options, **settings)
            else:
                made, _ = dist.new_subgroups_by_enumeration(members, pg_options=options, **settings)
        _made[self._key] = weakref.ref(made)
        return made

    def connect(self) -> None:
        """Makes the process group now, unless it exists. Every rank of the job calls it."""
        _ = self.process_group

    @property
    def state(self) -> GroupState:
        process_group = self.process_group if self.size > 1 else None
        if process_group is None:
            return self._unshared_state
        state = _states.get(process_group)
        if state is None:
            state = _states.setdefault(process_group, GroupState())
        return state

    @functools.cached_property
    def _unshared_state(self) -> GroupState:
        return GroupState()

    @functools.cached_property
    def backends(self) -> str:
        """The back end for each type of device, such as "cpu:gloo,cuda:nccl"."""
        return dist.get_backend_config() if self.partition else ""

    @functools.cached_property
    def uses_gloo(self) -> bool:
        """Whether gloo carries the group's CPU tensors."""
        return "cpu:gloo" in self.backends

    def gloo_links(self) -> tuple[Any, Any]:
        """Returns the process group's gloo back end, and a second connection, its twin. Each has `send` and `recv`.

        The members alone must first ask for them at the same point. The twin does not come from `new_group`, which
        needs every rank, and hangs on gloo if the default group is bound to a GPU: the other ranks then wait in a
        split of NCCL's communicator that the members never join.
        """
        state = self.state
        if state.links is None:
            process_group = self.process_group
            assert process_group is not None
            store = dist.PrefixStore("moe_comm twin", process_group.get_group_store())
            twin = dist.ProcessGroupGloo(store, self.rank, self.size, default_timeout())
            state.links = cpu_backend(process_group), twin
        return state.links

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def gather_objects(self, value: Any) -> list[Any]:
        """Returns every member's `value`. It is slow, so it is for setting up and for errors."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def require_same(self, subject: str, settings: dict[str, Any]) -> None:
        """Raises on every member unless all of them pass the same settings."""
        gathered = self.gather_objects(settings)
        for name in dict.fromkeys(itertools.chain(*gathered)):
            self.require_equal(subject, name, [theirs.get(name) for theirs in gathered])

    def require_equal(self, subject: str, name: str, values: Sequence[Any]) -> None:
        """Raises unless the members' `values` are all equal."""
        if any(value != values[0] for value in values):
            ranks_by_value: dict[str, list[int]] = {}
            for rank, value in zip(self.ranks, values, strict=True):
                ranks_by_value.setdefault(repr(value), []).append(rank)
            found = "; ".join(f"{value} on ranks {ranks}" for value, ranks in ranks_by_value.items())
            raise ValueError(f"{subject}: {name} must be the same on every rank, but is {found}")

    def lost_rank(self, during: object, error: Exception) -> Exception:
        """Returns the error to raise for a back end's `error`, which does not say what was under way."""
        return breakdown.error or dist.DistError(
            f"{during} failed among ranks {list(self.ranks)}; one of them may have died or never arrived: {error}"
        )


@dataclass(frozen=True)
class HierarchicalGroup:
    """A group, and the two smaller ones that reach all of it in two hops.

    `across_nodes` joins the members with the same local index, and `inside_node` those of one node. Where two
    hops make no sense, `across_nodes` is the flat group, and each rank is alone in `inside_node`.
    """

    flat: Group = Group()
    across_nodes: Group = Group()
    inside_node: Group = Group()
    node_sizes: tuple[int, ...] = (1,)  # how many members each node holds
    links: LinkProfile | None = None

    @property
    def has_two_hops(self) -> bool:
        return self.inside_node.size > 1

    @functools.cached_property
    def node_of_member(self) -> list[int]:
        return [node for node, size in enumerate(self.node_sizes) for _ in range(size)]


def world_group() -> Group:
    if not dist.is_initialized():
        return Group()
    ranks = tuple(range(dist.get_world_size()))
    return Group(ranks, dist.get_rank(), (ranks,), "world")


def _can_split() -> bool:
    """Returns whether one split of NCCL's communicator can make all groups of a partition. Every rank calls it.

    If the default group is bound to a GPU, `new_group` splits the whole job once for each of those groups.
    """
    world = world_group()
    default: Any = world.process_group
    # Beside NCCL, gloo would be split with NCCL's options, and lose its timeout.
    if world.backends != "cuda:nccl" or default.bound_device_id is None:
        return False
    # Torch names a split after the number of groups that the rank is in, and its members must find the same name.
    return len(set(world.gather_objects(count_process_groups()))) == 1


def number_options(pg_options: Any) -> int:
    """Returns a number for this very object, since a back end's options can be neither compared nor saved."""
    if not any(pg_options is known for known in _options):
        _options.append(pg_options)
    return next(number for number, known in enumerate(_options) if known is pg_options)


def forget_destroyed_groups() -> None:
    """Forgets the groups of an earlier default group. They no longer work, but DDP or a mesh may keep them alive."""
    world: Any = dist.group.WORLD
    if "" not in _made or _made[""]() is not world:
        _made.clear()
        if world is not None:
            _made[""] = weakref.ref(world)
            breakdown.error = None
