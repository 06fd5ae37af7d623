"""Reading the files that people edit: placements, link profiles and models' configs.

chardet and hjson are imported on first use, so that a job that reads no such file runs without them.
"""

import sys
from typing import Any

from .files import FilePath, read_bytes

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]


def read_edited_text(path: FilePath) -> str:
    """Returns a file's text, in whichever encoding an editor saved it."""
    import chardet

    content = read_bytes(path)
    encoding = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or cp1252")
    return content.decode(encoding, "replace")


def read_edited_json(path: FilePath) -> Any:
    """Returns the value in a JSON file, which may have comments and trailing commas."""
    import hjson

    text = read_edited_text(path)
    try:
        return hjson.loads(text, object_pairs_hook=_without_conflicts)
    except IndexError:  # Hjson looks for the end beyond the text.
        raise ValueError(f"{path} is truncated, or has a comment or a string that does not end") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key with two values, of which the parser would silently keep the last."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values')
        fields[key] = value
    return fields
