"""Putting a new model in the place of the one that a folder holds, so that no loader finds a mix of the two."""

import json
import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

from .._util.drafts import drafts_in, flush_to_disk, publish
from .._util.writer_lock import WriterLock
from .serving.stale import INDEX, set_aside, stale_files, warn_of_mistral_weights

_WEIGHT_FILE = re.compile(r"model(-(\d{5}-of|unbuilt)-\d{5}(-[0-9a-f]{8})?)?\.safetensors")
DRAFT_PREFIX = ".draft-"
#: While weights are being replaced, this file lists the old and the new ones, for the next export after a kill.
_IN_TRANSIT = ".weights-in-transit"
#: A loader finds a model through these, so they are the last to arrive.
_ENTRY_FILES = (INDEX, "adapter_model.safetensors")


def begin(draft: Path) -> None:
    """Makes the draft's folder, and removes the drafts that killed jobs left beside it."""
    for abandoned in drafts_in(draft.parent, DRAFT_PREFIX):
        shutil.rmtree(abandoned, ignore_errors=True)
    draft.mkdir(parents=True)


def _weights_in_transit(folder: Path, new: list[Path]) -> set[str]:
    """Lists and returns the files of the model that is being replaced, and of the new one. Others are the user's."""
    names = {"model.safetensors", *map(str, new)}  # transformers would prefer an older single file to the index.
    with suppress(FileNotFoundError, ValueError, KeyError):
        names.update(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    with suppress(FileNotFoundError):
        names.update((folder / _IN_TRANSIT).read_text().split())
    names = set(filter(_WEIGHT_FILE.fullmatch, names))
    with (folder / _IN_TRANSIT).open("a") as file:
        print("", *names, file=file)
    return names


def move_in(draft: Path, lock: WriterLock) -> None:
    """Moves a draft's files into the folder that holds it.

    If the settings are the same, one rename turns the old model into the new. If not, the folder holds no model for a
    moment, so that the old weights are never loaded with the new settings. Files that would change what loads move
    to a subfolder in that moment.
    """
    folder = draft.parent
    new = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    entries = [file for file in new if file.name in _ENTRY_FILES]
    weights = [file for file in new if _WEIGHT_FILE.fullmatch(file.name)]
    others = [file for file in new if file not in (*entries, *weights)]
    flush_to_disk(*(draft / file for file in new))  # A full disk must show before anything old is removed.

    def move(files: list[Path]) -> None:
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
        publish({draft / file: folder / file for file in files})

    def is_changed(file: Path) -> bool:
        return not (folder / file).is_file() or (folder / file).read_bytes() != (draft / file).read_bytes()

    lock.require()
    in_transit = _weights_in_transit(folder, weights) if weights else set()
    stale = stale_files(draft)
    move(weights)
    if stale or len(entries) > 1 or any(is_changed(file) for file in others if file.suffix == ".json"):
        for file in entries:
            (folder / file).unlink(missing_ok=True)
        if weights:
            (folder / "model.safetensors").unlink(missing_ok=True)
    place = set_aside(folder, stale) if stale else None
    move(others)
    move(entries)
    if weights:
        for name in in_transit - set(map(str, weights)):
            (folder / name).unlink(missing_ok=True)
        (folder / _IN_TRANSIT).unlink()
        warn_of_mistral_weights(folder)
    if stale:
        names = ", ".join(stale[:4]) + (f" and {len(stale) - 4} more" if len(stale) > 4 else "")
        warnings.warn(f"{names} would change what loads from {folder}, and so moved to {place}", stacklevel=2)
