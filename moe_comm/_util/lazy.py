"""Importing torch takes seconds, which the commands that only read files or do arithmetic should not wait for."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def on_first_use(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns a package's `__getattr__` and `__dir__`, which give its submodules and its `public.__all__`."""
    names = vars(sys.modules[package])

    def load() -> dict[str, Any]:
        public = importlib.import_module(f"{package}.public")
        return {name: names.setdefault(name, getattr(public, name)) for name in ("__all__", *public.__all__)}

    def get(name: str) -> Any:
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if importlib.util.find_spec(f"{package}.{name}"):
                return importlib.import_module(f"{package}.{name}")
            if name in load():
                return names[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted({*load(), *names})
