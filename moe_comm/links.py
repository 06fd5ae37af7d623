"""How fast a cluster's links are: a latency and a bandwidth inside a node, and another pair between nodes."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ._util.edited_files import MAX_BYTES, read_edited_json
from ._util.files import FilePath
from ._util.json_files import JsonFormat, without_conflicts
from ._util.known_keys import require_known_keys, unknown
from ._util.option_values import ALGORITHMS_BY_COLLECTIVE
from ._util.units import parse_rate, parse_time
from ._util.validation import require_non_negative, require_one_of, require_positive_int

_FORMAT = JsonFormat("link profile", version=1, reader=read_edited_json, max_bytes=MAX_BYTES)
_MAX_QUANTITY = 100  # This bounds the characters of a latency or a bandwidth, whose parsing takes quadratic time.
_FACTORS = [f"{collective}.{name}" for collective, names in ALGORITHMS_BY_COLLECTIVE.items() for name in names]


@dataclass(frozen=True)
class Link:
    """A message of n bytes takes `latency + n / bandwidth` seconds. Both directions run at once, at that rate.

    Args:
        latency: In seconds.
        bandwidth: In bytes per second.

    Raises:
        ValueError: If either is negative or not finite, or the bandwidth is 0.
    """

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        require_non_negative(latency=self.latency, bandwidth=self.bandwidth)
        if self.bandwidth == 0:
            raise ValueError("bandwidth must be more than 0")


LINK_PRESETS = {
    "nvlink": Link(2e-6, 400e9),
    "nvlink4": Link(2e-6, 450e9),
    "nvlink5": Link(2e-6, 900e9),
    "pcie5": Link(5e-6, 64e9),
    "infiniband-ndr": Link(5e-6, 50e9),
    "ethernet-100g": Link(25e-6, 12e9),
}
"""A dict from the name of each preset to its `Link`.

The bandwidths are nominal rates in one direction, and the latencies are round guesses. NVLink is sold by the sum of
both directions.
"""
DEFAULT_INSIDE_NODE = "nvlink4"
DEFAULT_ACROSS_NODES = "infiniband-ndr"


@dataclass(frozen=True)
class LinkProfile:
    """The speed of a cluster's links, inside a node and between nodes.

    Args:
        inside_node: The `Link` that each rank has to the other ranks of its node.
        across_nodes: The `Link` of one network port. A rank uses one port at a time.
        ports_per_node: How many ports a node's ranks share. With 1, `across_nodes.bandwidth` is the whole node's.
            `None` gives each rank a port of its own.
        backend: The back end, `"nccl"` or `"gloo"`, whose algorithms the name `native` stands for.
        overlap: The share of a step's latency, or of its transfer if that is shorter, that passes during the other.
            The textbook model has 0. Buffers on the way, such as a socket's, bring it towards 1.
        factors: Pairs such as `("all_reduce.ring", 1.05)`: the measured time per byte, over the modelled one.
        factors_for: How many ranks each node held when they were measured. They apply to no other group.

    Raises:
        ValueError: If a value is of the wrong kind, or out of range.
    """

    inside_node: Link
    across_nodes: Link
    ports_per_node: int | None = 1
    backend: str = "nccl"
    overlap: float = 0.0
    factors: tuple[tuple[str, float], ...] = ()
    factors_for: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for level in ("inside_node", "across_nodes"):
            if not isinstance(getattr(self, level), Link):
                raise ValueError(f"{level} must be a Link(latency, bandwidth), not {getattr(self, level)!r}")
        if self.ports_per_node is not None:
            require_positive_int(ports_per_node=self.ports_per_node)
        require_one_of("backend", self.backend, ("nccl", "gloo"))
        factors = dict(self.factors)
        require_non_negative(overlap=self.overlap, **{f"factors.{case}": factor for case, factor in factors.items()})
        for case, factor in factors.items():
            if case not in _FACTORS:
                raise unknown("factor", case, _FACTORS)
            if factor == 0:
                raise ValueError(f"factors.{case} must be more than 0")
        if self.overlap > 1:
            raise ValueError(f"overlap must be from 0 to 1, not {self.overlap}")
        for size in self.factors_for:
            require_positive_int(**{"each of factors_for": size})
        object.__setattr__(self, "factors", tuple(sorted(factors.items())))
        object.__setattr__(self, "factors_for", tuple(self.factors_for))

    def factor(self, collective: str, algorithm: str, nodes: Sequence[int]) -> float | None:
        """Returns the measured factor of an algorithm on such a group, or None if it was not measured."""
        if tuple(nodes) != self.factors_for:
            return None
        return dict(self.factors).get(f"{collective}.{algorithm}")

    @classmethod
    def preset(cls, inside_node: str = DEFAULT_INSIDE_NODE, across_nodes: str = DEFAULT_ACROSS_NODES) -> Self:
        """Returns the profile of two names in `LINK_PRESETS`, for the links `inside_node` and `across_nodes`.

        InfiniBand has a port for each rank, and Ethernet one for the node.

        Raises:
            ValueError: If a name is unknown.
        """
        require_one_of("inside_node", inside_node, LINK_PRESETS)
        require_one_of("across_nodes", across_nodes, LINK_PRESETS)
        ports = 1 if across_nodes.startswith("ethernet") else None
        return cls(LINK_PRESETS[inside_node], LINK_PRESETS[across_nodes], ports)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Returns the profile in the JSON file `path`.

        Raises:
            ValueError: If the file is missing, is larger than 8 MiB, is no link profile, or is from a newer release.
        """
        content = _FORMAT.read(path)
        try:
            profile = cls.from_dict(content)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if profile.factors and not profile.factors_for:
            warnings.warn(f'{path}: "factors" has no effect without "factors_for", such as [8, 8]', stacklevel=2)
        return profile

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Returns the profile that `as_dict` gave, or that a person wrote."""
        fields = _known(content, ["format", "version", *(field.name for field in dataclasses.fields(cls))])
        factors = fields.get("factors") or {}
        nodes = fields.get("factors_for") or []
        if not isinstance(factors, dict) or not isinstance(nodes, list | tuple):
            raise ValueError("factors must be an object of numbers, and factors_for a list of rank counts")
        return cls(
            inside_node=_read_link(fields, "inside_node"),
            across_nodes=_read_link(fields, "across_nodes"),
            ports_per_node=_read_ports(fields.get("ports_per_node", 1)),
            backend=str(fields.get("backend") or "nccl").strip().lower(),
            overlap=_number(fields.get("overlap", 0.0)),
            factors=tuple((case, _number(factor)) for case, factor in _under_plain_keys(factors).items()),
            factors_for=tuple(map(_number, nodes)),
        )

    def save(self, path: FilePath) -> None:
        """Writes the JSON file `path`, whole or not at all. Raises `OSError` if it cannot."""
        _FORMAT.write(path, self.as_dict())

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields as the file holds them."""
        ports = self.ports_per_node or "one per rank"
        return {**dataclasses.asdict(self), "ports_per_node": ports, "factors": dict(self.factors)}


def _plain(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _under_plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return without_conflicts([(_plain(key), value) for key, value in fields.items()])


def _known(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns the fields under plain keys, and refuses a slip in a key, which would silently bring in a default."""
    fields = _under_plain_keys(fields)
    require_known_keys(fields, names)
    return fields


def _number(value: Any) -> Any:
    """Returns a number, quoted or not, and as an int if it is whole. Anything else stays, for the checks to name."""
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        return value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _read_ports(value: object) -> int | None:
    if isinstance(value, str) and _plain(value) == "one_per_rank":
        return None
    count = _number(value)
    if type(count) is not int or count < 1:
        raise ValueError(f'ports_per_node must be a positive integer or "one per rank", not {value!r}')
    return count


def _read_link(profile: dict[str, Any], level: str) -> Link:
    given = profile.get(level)
    if isinstance(given, str) and given.strip().lower() in LINK_PRESETS:
        return LINK_PRESETS[given.strip().lower()]
    if not isinstance(given, dict):
        found = "is missing" if given is None else f"is {given!r}"
        raise ValueError(f"{level} needs a latency and a bandwidth, or one of {', '.join(LINK_PRESETS)}, but {found}")
    fields = _known(given, ("latency", "bandwidth"))

    def read(name: str, parse: Callable[[str], float], is_plausible: Callable[[float], bool]) -> float:
        value = _number(fields.get(name))
        if value is None:
            raise ValueError(f"{level}.{name}: it is missing")
        # A bare number is in seconds or bytes per second, but a latency of 5 or a bandwidth of 400 is not.
        if type(value) in (int, float) and is_plausible(value):
            return float(value)
        if len(str(value)) > _MAX_QUANTITY:
            raise ValueError(f"{level}.{name}: it must be a number and a unit, in at most {_MAX_QUANTITY} characters")
        try:
            return parse(str(value))
        except ValueError as error:
            raise ValueError(f"{level}.{name}: {error}") from None

    latency = read("latency", parse_time, lambda seconds: 0 <= seconds < 0.5)
    bandwidth = read("bandwidth", parse_rate, lambda rate: rate >= 1e4)
    try:
        return Link(latency, bandwidth)
    except ValueError as error:
        raise ValueError(f"{level}.{error}") from None
