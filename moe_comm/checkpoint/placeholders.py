"""What stands in a pickled value of `extra` for the tensors that are entries of their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """Stands for the entry of this name."""

    name: str
    #: Whether it may have placed experts in the order of their ranks, and so fits no other layout.
    is_in_slot_order: bool = False


@dataclass(frozen=True)
class ModuleState:
    """Stands for a module's state dict, which is all entries that begin with this prefix."""

    prefix: str
