"""Which saves a model has come from or gone into, in this process. That is how a job shows which run it is."""

import weakref
from dataclasses import dataclass, field

from torch import nn

from .._util.urls import Location
from .._util.writer_lock import WriterLock
from ..parallel.discovery import Model, stages
from .checksums import Stamp


@dataclass
class History:
    runs: set[str] = field(default_factory=set)  # those that the model's weights now belong to
    saves: dict[str, frozenset[str]] = field(default_factory=dict)  # By a save's id, `runs` as it was at that save.
    written: set[str] = field(default_factory=set)  # those of `runs` that the model has been saved as
    loaded: str | None = None  # the save that it has loaded last
    last_save: str | None = None  # the one that it has loaded or written last
    folders: set[Location] = field(default_factory=set)
    locks: dict[Location, WriterLock] = field(default_factory=dict)  # They end with the model.

    def note_save(self, folder: Location, save: str) -> None:
        self.folders.add(folder)
        self.saves[save] = frozenset(self.runs)
        self.last_save = save

    def note_load(self, folder: Location, save: str | None, stamp: Stamp | None) -> None:
        """Takes the model to where it was at that save. To load the weights that a run began with starts a new run."""
        if save in self.saves:
            self.runs = set(self.saves[save])
        elif stamp is None or stamp.run not in self.runs:
            self.runs.clear()
            self.saves.clear()
        if stamp is not None:
            self.runs |= {stamp.run, *stamp.siblings}
        self.written &= self.runs
        self.loaded = save
        self.folders.add(folder)
        if save is not None:
            self.note_save(folder, save)

    def add(self, other: "History") -> None:
        self.saves |= other.saves
        self.runs |= other.runs
        self.folders |= other.folders
        self.written |= other.written
        self.loaded, self.last_save = other.loaded, other.last_save

    def lock_for_saving(self, folder: Location) -> WriterLock:
        """Returns a lock for one save. A job that comes back to a folder stays its writer between saves too."""
        lock = WriterLock(folder)
        if folder in self.folders:
            self.locks[folder] = WriterLock(folder)
        return lock


_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


def history_of(model: Model) -> History:
    """Returns the model's history. A new wrapper, as for adapters, starts with that of the modules inside it."""
    first = stages(model)[0]
    if first not in _histories:
        history = History()
        for module in first.modules():
            if module in _histories:
                history.add(_histories[module])
        _histories[first] = history
    return _histories[first]
