"""Reading a config.json, and refusing one that would keep transformers busy, before that is even imported."""

import json
import re
from pathlib import Path
from typing import Any

from ..._util.edited_files import read_edited_text
from ..._util.units import format_size
from ...pricing.limits import LIMITS, MOST_CONFIG_BYTES, require_count

#: The most for each kind of number, by the end of its key. Reading a config makes lists of that length.
_MOST_BY_KEY = {
    re.compile(r"(layers?|depths?|blocks|labels)$"): int(LIMITS["layers"][1]),
    re.compile(r"experts$"): int(LIMITS["experts"][1]),
}


def read_settings(file: Path) -> dict[str, Any]:
    """Returns the parsed `file`. An error's message calls the file "it"."""
    size = file.stat().st_size
    if size > MOST_CONFIG_BYTES:
        raise ValueError(f"it has {format_size(size)}, and a config.json at most {format_size(MOST_CONFIG_BYTES)}")
    text = read_edited_text(file, MOST_CONFIG_BYTES)
    try:
        # This is as strict as transformers, which has to load the same file.
        settings = json.loads(text, object_hook=_within_limits)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError("it does not hold a JSON object")
    if not isinstance(settings.get("model_type"), str):
        raise ValueError('it has no "model_type", so it is not a config of transformers')
    return settings


def transformers_can_decode(file: Path) -> bool:
    """Returns whether a config is in UTF-8 without a byte order mark. `read_settings` takes other encodings too."""
    try:
        json.loads(file.read_text("utf-8"))
    except ValueError:
        return False
    return True


def _within_limits(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        numbers = [number for number in (value if isinstance(value, list) else [value]) if type(number) is int]
        for pattern, most in _MOST_BY_KEY.items():
            if numbers and pattern.search(key):
                require_count(json.dumps(key[:100]), max(1, *numbers), most)
    return settings
