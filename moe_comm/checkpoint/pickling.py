"""Pickling the values in a checkpoint that are not tensors, and loading them with or without permission to run code.

A pickle names each class and function by its module, and a later release may keep it in another. So one of this
package's that is not where the pickle says is looked for by its name, and moving it needs no change here.
"""

import functools
import io
import pickle
import re
import warnings
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._compat.pickles import IN_METADATA
from .harmless import harmless, harmless_results

_PACKAGE = Path(__file__).parent.parent
#: A class that a public value holds needs an entry here when it gets another name.
_RENAMED = {"Team": "Group", "Teams": "HierarchicalGroup"}
_REMEDY = "if you trust the checkpoint, load it with weights_only=False"


class UnsafeValueError(pickle.UnpicklingError):
    """A pickle holds something that cannot be loaded without running code."""


def pickled(value: Any) -> bytes:
    """Returns what `torch.save` would write, but refuses a sharded tensor, of which that would hold only a part."""
    buffer = io.BytesIO()
    torch.serialization.save(value, buffer, SimpleNamespace(__name__=__name__, Pickler=_Pickler))
    return buffer.getvalue()


def unpickled(data: bytes, *, weights_only: bool) -> Any:
    """Loads what `torch.save` wrote under any release. Tensors from a GPU come to this rank's, if it has one.

    Raises:
        UnsafeValueError: With `weights_only`, if the pickle calls anything that is not known to be harmless.
    """
    if not weights_only:
        module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
        return torch.load(io.BytesIO(data), _on_this_ranks_device, module, weights_only=False)
    with suppress(pickle.UnpicklingError):  # Most values need no more than torch allows.
        return torch.load(io.BytesIO(data), _on_this_ranks_device, weights_only=True)
    try:
        with torch.serialization.safe_globals(_harmless_globals(data)):
            return torch.load(io.BytesIO(data), _on_this_ranks_device, weights_only=True)
    except UnsafeValueError:
        raise
    except pickle.UnpicklingError as error:
        raise UnsafeValueError(f"it holds an object that torch cannot load without running code: {_REMEDY}") from error


def check_loadable(what: str, data: bytes) -> None:
    """Raises if `data` could not be loaded again, and warns if that will need the caller's permission."""
    try:
        unpickled(data, weights_only=True)
    except UnsafeValueError as error:
        unpickled(data, weights_only=False)
        warnings.warn(f"{what} is saved, but a load will refuse it by default, since {error}", stacklevel=2)


def _harmless_globals(data: bytes) -> list[Any]:
    """Returns what `torch.load` must allow in order to load `data`, or raises if some of that might run code."""
    found = {name: harmless(name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))}
    if unsafe := sorted(name for name, function in found.items() if function is None):
        raise UnsafeValueError(
            f"it holds {', '.join(unsafe)}, and loading that could run code: {_REMEDY}, or allow each class with "
            "torch.serialization.add_safe_globals"
        )
    # A pickle can call only what has a dot in its name, so it can set the state of these types, but not call them.
    found |= {f"result {number}": kind for number, kind in enumerate(harmless_results())}
    return [(function, name) for name, function in found.items()]


def _on_this_ranks_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage


def unpickled_metadata(content: bytes) -> Any:
    """Loads the `.metadata` of a distributed checkpoint, in which nothing but torch's own records may stand."""
    return _MetadataUnpickler(io.BytesIO(content)).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and f"{module}.{name}" not in IN_METADATA:
            raise UnsafeValueError(f"it names {module}.{name}, which no save writes, and which could run code")
        return super().find_class(module, name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            raise pickle.PicklingError(
                "a sharded tensor inside an object cannot be saved whole: give the object a state_dict and a "
                "load_state_dict, or keep the tensor in a dict or a list"
            )
        # Without running code, torch adds items only to plain lists and dicts, so these two get theirs as arguments.
        if type(value) is deque:
            return deque, (list(value), value.maxlen)
        if type(value) is defaultdict:
            return defaultdict, (value.default_factory, dict(value))
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            if module.partition(".")[0] != _PACKAGE.name:
                raise
        name = _RENAMED.get(name, name)
        return super().find_class(_module_that_has(name, module), name)


def _module_that_has(name: str, former: str) -> str:
    """Returns the module that defines `name` today. If several do, the one whose path is most like `former` wins."""
    former_parts = former.split(".")

    def likeness(module: str) -> tuple[bool, int]:
        parts = module.split(".")
        return parts[-1] == former_parts[-1], len(set(parts) & set(former_parts))

    candidates = _modules_by_name().get(name, [])
    closest = [module for module in candidates if likeness(module) == max(map(likeness, candidates))]
    if len(closest) != 1:
        raise pickle.UnpicklingError(
            f"it holds {former}.{name}, which this release does not have: load it with the release that saved it, "
            "and save that value's state_dict or its settings instead"
        )
    return closest[0]


@functools.cache
def _modules_by_name() -> dict[str, list[str]]:
    """Indexes the package's classes and functions from its source, since some modules need optional libraries."""
    modules = defaultdict(list)
    for file in _PACKAGE.rglob("*.py"):
        module = ".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for name in set(re.findall(r"^(?:class|def) (\w+)", file.read_text("utf-8"), re.MULTILINE)):
            modules[name].append(module)
    return modules
