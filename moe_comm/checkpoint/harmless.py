"""The classes and functions that a load may call without permission, beyond those that `torch.load` allows.

Each only builds a value. A module is never imported because a file names it, since importing runs code too.
"""

import pkgutil
from collections.abc import Callable

import numpy as np

from .._compat.pickles import IN_ARRAYS, IN_GENERATORS
from ..collectives.gradients import ReductionConfig
from ..dispatch.config import DispatchConfig
from ..dispatch.placement.placement import Placement
from ..links import Link, LinkProfile
from .placeholders import Entry, ModuleState

_PLAIN_VALUES = {
    *(f"builtins.{name}" for name in ("bool", "bytes", "dict", "float", "frozenset", "int", "list", "str", "tuple")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    "argparse.Namespace",
    "builtins.range",
    "builtins.slice",
    "collections.defaultdict",
    "collections.deque",
    "decimal.Decimal",
    "fractions.Fraction",
    "random.Random",
    "torch.torch_version.TorchVersion",
    "types.SimpleNamespace",
}
_PATHS = ("pathlib.PosixPath", "pathlib._local.PosixPath")  # Python 3.13 writes the second.
#: The package's own classes go by their names alone, since earlier releases kept them in other modules.
_OURS = {
    kind.__name__: kind for kind in (DispatchConfig, Entry, Link, LinkProfile, ModuleState, Placement, ReductionConfig)
}


def harmless(name: str) -> Callable[..., object] | None:
    """Returns what a pickle means by a name such as `"collections.deque"`, or None if that might run code."""
    if name.startswith("moe_comm."):
        return _OURS.get(name.rpartition(".")[2])
    if name in _PATHS:
        return pkgutil.resolve_name(_PATHS[0])
    if name in _PLAIN_VALUES or name in IN_GENERATORS:
        return pkgutil.resolve_name(name)
    return IN_ARRAYS.get(name)


def harmless_results() -> list[type]:
    """Returns the types that the harmless functions build, and whose state a pickle then sets."""
    random = np.random
    generators: list[type] = [random.Generator, random.RandomState, *random.BitGenerator.__subclasses__()]
    return [np.ndarray, *generators, *(type(np.dtype(code)) for code in "?bhilqBHILQefdgFDGSUMm")]
