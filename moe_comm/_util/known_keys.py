"""Checking the keys of a file that a person has typed, so that none is dropped in silence."""

import difflib
import warnings
from collections.abc import Collection, Mapping

_NOTES = ("note", "notes", "comment", "comments", "description", "name")


def require_known_keys(fields: Mapping[str, object], known: Collection[str]) -> None:
    """Raises `ValueError` for a key that is not `known`, unless it may be a person's note.

    A note that is not named as one gets a warning, since it could also be a setting under a wrong name.
    """
    for key, value in fields.items():
        if key in known or key.lower() in _NOTES:
            continue
        if difflib.get_close_matches(key.lower(), known) or not isinstance(value, str):
            raise unknown("field", key, known)
        warnings.warn(f'the unknown field "{key}" has no effect. If it is a note, call it "note"', stacklevel=2)


def unknown(kind: str, key: str, known: Collection[str]) -> ValueError:
    """Returns the error for an unknown key, which names the one that was probably meant."""
    meant = difflib.get_close_matches(key.lower(), known, n=1)
    advice = f'did you mean "{meant[0]}"?' if meant else f"take it out, or use one of {', '.join(known)}"
    return ValueError(f'unknown {kind} "{key}": {advice}')
