"""Finds the places in which a model's Python code can keep state between calls."""

import functools
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

#: Stands for the value of a key that is not there.
ABSENT = object()

_LARGEST = 1000  # A longer list or dict is data, such as a vocabulary, and would take too long to compare.
_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
# These hold a module's children, parameters and hooks, which torch itself changes in the middle of a pass.
_OF_TORCH = frozenset(vars(nn.Module())) - {"_buffers"}


class Namespace:
    """The entries of a dict, which may be the attributes of an object."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def copy(self) -> dict[Any, Any]:
        # A subclass's `copy` fails if its constructor needs arguments, as that of transformers' registries does.
        return self.owner.copy() if type(self.owner) is dict else dict(dict.items(self.owner))

    def get(self, key: Any) -> Any:
        return self.owner.get(key, ABSENT)

    def set(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value


class Items(Namespace):
    """The items of a list. Its length is part of each key, so a list that grows, such as a log, is left alone."""

    def copy(self) -> dict[Any, Any]:
        return {(len(self.owner), index): item for index, item in enumerate(self.owner)}

    def get(self, key: Any) -> Any:
        length, index = key
        return self.owner[index] if length == len(self.owner) else ABSENT

    def set(self, key: Any, value: Any) -> None:
        length, index = key
        if value is not ABSENT and length == len(self.owner):
            self.owner[index] = value


class Attribute(Namespace):
    """One attribute of an object: a global variable, a variable of a closure, or the attribute of a class."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner)
        self._name = name

    def copy(self) -> dict[Any, Any]:
        return {self._name: self.get(self._name)}

    def get(self, key: Any) -> Any:
        with suppress(AttributeError, ValueError):  # The second is for a closure's variable that has no value.
            return getattr(self.owner, key)
        return ABSENT

    def set(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.owner, key, value)


class Search:
    """Finds the namespaces that some modules read.

    Those are the modules' attributes, the variables that the user's code in them names, and the dicts, lists and plain
    objects that either of these holds.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.of_module: dict[nn.Module, Namespace] = {}
        self.namespaces: list[Namespace] = []
        self.tensors: dict[Tensor, str] = {}  # those that attributes and variables hold, with their names
        self._seen: set[object] = set()
        for module in modules:
            if not isinstance(module, DistributedDataParallel):
                self._add_module(module)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self.of_module[module] = Namespace(attributes)
        self.namespaces.append(self.of_module[module])
        if attributes["_buffers"]:
            self.namespaces.append(Namespace(attributes["_buffers"]))
        for hook in (*attributes["_forward_pre_hooks"].values(), *attributes["_forward_hooks"].values()):
            if isinstance(hook, FunctionType):
                self._add_function(hook)
        if _package_of(type(module)) != _PACKAGE:
            for name in attributes.keys() - _OF_TORCH - {"_buffers"}:
                self._add_value(name, attributes[name])
        for kind in type(module).__mro__:
            self._add_class(kind)

    def _add_class(self, kind: type) -> None:
        if self._is_new(id(kind)) and _is_users(sys.modules.get(kind.__module__)):
            for name, value in vars(kind).items():
                if name in ("__init__", "__dict__", "__annotations__"):
                    continue
                if isinstance(value, staticmethod | classmethod):
                    self._add_value(name, value.__func__)
                elif isinstance(value, property):
                    self._add_value(name, value.fget)
                else:
                    self._add_attribute(kind, name)

    def _add_function(self, function: FunctionType) -> None:
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        if not self._is_new(id(function)) or not _is_users(home):
            return
        names = _names_in(function.__code__)
        for name in names & function.__globals__.keys():
            self._add_attribute(home, name)
            if isinstance(imported := function.__globals__[name], ModuleType) and _is_users(imported):
                for inner in names & vars(imported).keys():
                    self._add_attribute(imported, inner)
        for cell in function.__closure__ or ():
            self._add_attribute(cell, "cell_contents")

    def _add_attribute(self, owner: Any, name: str) -> None:
        if self._is_new((id(owner), name)):
            self.namespaces.append(Attribute(owner, name))
            self._add_value(name, self.namespaces[-1].get(name))

    def _add_value(self, name: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, int | float | str | None | nn.Module | ModuleType) or not self._is_new(id(value)):
            return
        elif isinstance(value, Tensor):
            self.tensors[value] = name
        elif isinstance(value, dict | list):
            if len(value) <= _LARGEST:
                self.namespaces.append(Items(value) if isinstance(value, list) else Namespace(value))
        elif hasattr(value, "__dict__") and _package_of(type(value)) not in ("torch", "threading", _PACKAGE):
            self.namespaces.append(Namespace(vars(value)))


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_users(module: ModuleType | None) -> bool:
    if module is None:
        return False
    file = vars(module).get("__file__")
    if module.__name__ == "__main__":
        return True
    # An environment may also see the packages of another, such as the system's.
    return file is not None and not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """Returns the global names and the attribute names that `code` uses, with those of the functions inside it."""
    return frozenset(code.co_names).union(
        *[_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    )
