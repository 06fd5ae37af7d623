"""The library's JSON files, each of which names its format and its version."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .drafts import write_text
from .files import FilePath, read_bytes
from .known_keys import require_known_keys


def read_json(path: FilePath) -> Any:
    """Returns the value in a JSON file that a program wrote."""
    content = read_bytes(path)
    try:
        return json.loads(content, object_pairs_hook=without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key with two values, of which a parser would silently keep the last."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values')
        fields[key] = value
    return fields


@dataclass(frozen=True)
class JsonFormat:
    """A kind of file, and the version of it that this release writes. Earlier versions are read too."""

    kind: str
    version: int
    reader: Callable[[FilePath], Any] = read_json  # A file that people edit takes `read_edited_json`.
    max_bytes: int | None = None  # The reader's limit, beyond which nothing is written either.
    keys: tuple[str, ...] | None = None  # If they are given, a file's other keys are refused.

    @property
    def name(self) -> str:
        return f"moe_comm {self.kind}"

    def read(self, path: FilePath) -> dict[str, Any]:
        """Returns the file's object, whose "version" is an integer. Raises `ValueError` for any other file."""
        content = self.reader(path)
        if content == {}:
            raise ValueError(f"{path} is empty")
        name = content.get("format") if isinstance(content, dict) else None
        if not isinstance(name, str) or name.lower().split() != self.name.split():
            instead = "" if name is None else f", not {json.dumps(name)}"
            raise ValueError(f'{path} is not a {self.kind} file: it needs "format": "{self.name}"{instead}')
        number = re.fullmatch(r"\s*([1-9]\d*)(\.0*)?\s*", str(content.get("version")))
        if number is None:
            raise ValueError(f'{path}: "version" must be a positive integer, not {json.dumps(content.get("version"))}')
        version = int(number[1])
        if version > self.version:
            raise ValueError(
                f"{path} has version {version}, newer than {self.version}, which this moe_comm reads: upgrade it"
            )
        if self.keys is not None:
            try:
                require_known_keys(content, ("format", "version", *self.keys))
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None
        return {**content, "version": version}

    def write(self, path: FilePath, content: Mapping[str, Any]) -> None:
        """Writes the file whole or not at all, with one line for each field."""
        fields = {"format": self.name, "version": self.version, **content}
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        if self.max_bytes is not None and len(text) > self.max_bytes:
            raise ValueError(f"{path} would have {len(text):,} bytes, but a {self.kind} may have {self.max_bytes:,}")
        write_text(path, text)
