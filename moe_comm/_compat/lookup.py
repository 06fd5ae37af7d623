"""Finds the private names of other libraries, and reports those that the installed release lacks.

A name that is called or read goes through `private`, which never fails by itself: the error waits for the first use.
An attribute that is written, or a method that is overridden, would be ignored in silence once the library has dropped
it. So the feature calls `require` before it relies on one.
"""

import importlib
import pkgutil
from typing import Any, NoReturn

#: For each library, the newest release that is known to have every name.
KNOWN_RELEASES = {
    "torch": "2.16",
    "transformers": "5.27",
    "accelerate": "1.16",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "peft": "0.22",
    "torchtitan": "0.4",
    "trl": "1.21",
}


class MissingNameError(ImportError):
    """A library lacks a private name that the feature in use needs."""


def private(path: str) -> Any:
    """Returns the object at `path`, such as `"torch.cuda:_sleep"`, or else a stand-in that raises when it is used.

    Since the result is the object itself, using it costs no extra call, and `torch.compile` can trace it.
    """
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return _stand_in(path)


def private_owner(path: str) -> Any:
    """Returns the module before the colon in `path`, for a variable whose value must be read anew each time."""
    found = private(path)
    return found if is_missing(found) else importlib.import_module(path.partition(":")[0])


def is_missing(found: object) -> bool:
    """Whether `private` has returned a stand-in."""
    return isinstance(found, _StandIn)


def require(library: str, owner: object, *names: str) -> None:
    """Raises unless `owner`, a class or an instance that `library` defines, has all of these attributes."""
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            _refuse(library, f"{kind.__name__}.{name}")


def _refuse(library: str, name: str) -> NoReturn:
    installed = importlib.import_module(library).__version__
    raise MissingNameError(
        f"this feature of moe_comm needs {name}, which {library} {installed} does not have: upgrade moe_comm, or "
        f"install {library} {KNOWN_RELEASES[library]}"
    )


def _stand_in(path: str) -> type:
    return _StandIn("Missing", (), {"missing_name": path.replace(":", ".")})


class _StandIn(type):
    """The type of the stand-ins. Each is a class, so that a module which derives from one can still be imported."""

    missing_name: str

    def refuse(cls, *args: object, **kwargs: object) -> NoReturn:
        _refuse(cls.missing_name.partition(".")[0], cls.missing_name)

    __call__ = __instancecheck__ = refuse

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and its tools probe classes for these.
            raise AttributeError(name)
        cls.refuse()
