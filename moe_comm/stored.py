"""Versioned JSON files: written whole or not at all, and read back after a person has edited them."""

import codecs
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def read_text(path: FilePath) -> str:
    """The file's text, whichever encoding and line ends an editor gave it."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {(error.strerror or str(error)).lower()}") from error
    try:
        text = data.decode(json.detect_encoding(data))  # It knows UTF-8, 16 and 32, with or without a mark.
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def read_versioned(path: FilePath, kind: str, newest: int) -> dict[str, Any]:
    """The file's object, with its "format" and an integer "version". Comments and trailing commas may stay in."""
    content = _parse(read_text(path), path)
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, str) or found.lower().split() != f"moe_comm {kind}".lower().split():
        instead = "" if found is None else f", not {json.dumps(found)}"
        raise ValueError(f'{path} is not a {kind} file: it needs "format": "moe_comm {kind}"{instead}')
    version = re.fullmatch(r"\s*([1-9]\d*)(\.0*)?\s*", str(content.get("version")))
    if version is None:
        raise ValueError(f'{path}: "version" must be a positive integer, not {json.dumps(content.get("version"))}')
    if int(version[1]) > newest:
        raise ValueError(f"{path} has version {version[1]}, newer than {newest}, which this moe_comm reads: upgrade it")
    return {**content, "version": int(version[1])}


def write_versioned(path: FilePath, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """A reader, or a crash, finds the old file or the new one and never a part. Missing folders are made."""
    fields = {"format": f"moe_comm {kind}", "version": version, **content}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write("{\n" + ",\n".join(lines) + "\n}\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _parse(text: str, path: FilePath) -> Any:
    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) is not value and fields[key] != value:
                raise ValueError(f'{path}: "{key}" is given twice, with different values')
        return fields

    if not text.strip():
        raise ValueError(f"{path} is empty")
    try:
        return json.loads(text, object_pairs_hook=without_conflicts)
    except json.JSONDecodeError:
        for extra in (_COMMENT, _TRAILING_COMMA):  # Blanked, so that errors keep their line and column.
            text = extra.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        return json.loads(text, object_pairs_hook=without_conflicts)
    except json.JSONDecodeError as error:
        is_cut = text.lstrip().startswith("{") and text.count("{") > text.count("}")
        cause = "is truncated, or lacks a closing brace" if is_cut else "is not valid JSON"
        raise ValueError(f"{path} {cause}: line {error.lineno}, column {error.colno}: {error.msg}") from None
