"""What stands in a pickled value of `extra` for the tensors that are entries of their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """Stands for the entry of this name."""

    name: str


@dataclass(frozen=True)
class ModuleState:
    """Stands for a module's state dict, which is all entries that begin with this prefix."""

    prefix: str
