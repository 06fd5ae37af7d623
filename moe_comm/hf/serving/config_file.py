"""The fields of an export's config.json.

transformers 5 drops or renames keys that servers and transformers 4 still read. So an export begins with its source's
file, and takes over what has changed since. One test decides what may stand in it: transformers must read from the file
the config that the model has.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers import PreTrainedConfig

from .config_keys import keys_for_other_loaders

#: A field's key, after those of the configs that it is nested in, as in `("text_config", "rope_theta")`.
Key = tuple[str, ...]
Fields = dict[Key, Any]

#: These keys say how the weights are packed.
PACKING_KEYS = ("quantization_config", "compression_config", "expert_dtype")
#: These keys describe the source's files, and not its model.
_ABOUT_FILES = (*PACKING_KEYS, "auto_map", "transformers_weights", "_name_or_path", "torch_dtype")
_ABSENT = object()


def config_fields(config: PreTrainedConfig, stored: dict[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """Returns the fields for `config`, and the keys of the source's `stored` file that its changes have outdated."""
    kind = type(config)
    fields = _flat(json.loads(json.dumps(config.to_diff_dict())))
    outdated: list[Key] = []
    with _no_logged_warnings():
        wanted = _read(kind, fields)
        if wanted is None:
            return _nested(fields), []
        if stored is not None:
            original = _flat(stored)
            outdated = _outdated(kind, original, wanted)
            kept = {key: value for key, value in original.items() if key not in outdated}
            written = {key: value for key, value in fields.items() if key[-1] in ("transformers_version", "dtype")}
            fields = _patched(kind, kept | written, original, wanted) or fields
        for place, part in _parts(config):
            for keys in keys_for_other_loaders(part):
                extended = fields | {(*place, key): value for key, value in keys.items()}
                read = _read(kind, extended)
                if read is not None and _differing(read, wanted) <= {(*place, key) for key in keys}:
                    fields, wanted = extended, read  # transformers keeps a key that it does not know.
    return _nested(fields), [".".join(key) for key in outdated if key not in fields]


def _parts(config: PreTrainedConfig, place: Key = ()) -> Iterator[tuple[Key, PreTrainedConfig]]:
    """Yields `config` and each config that is nested in it."""
    yield place, config
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and name.endswith("_config"):
            yield from _parts(value, (*place, name))


def set_dtype(config: PreTrainedConfig, dtype: object) -> None:
    for _, part in _parts(config):
        part.dtype = dtype  # type: ignore[assignment]


def _outdated(kind: type[PreTrainedConfig], original: Fields, wanted: Fields) -> list[Key]:
    """Returns the keys that transformers turns into other fields, if one of those fields has changed."""
    loaded = _read(kind, original)
    if loaded is None:
        return list(original)
    changed = _differing(loaded, wanted)

    def feeds_a_change(key: Key) -> bool:
        trials = [{other: value for other, value in original.items() if other != key}]
        if type(original[key]) in (int, float):  # To leave a number out changes nothing if it is the default.
            trials.append(original | {key: 2 * original[key] + 1})
        results = (_read(kind, trial) for trial in trials)
        return any(result is not None and _differing(result, loaded) & changed for result in results)

    return [key for key in original if key not in loaded and feeds_a_change(key)]


def _patched(kind: type[PreTrainedConfig], kept: Fields, original: Fields, wanted: Fields) -> Fields | None:
    """Returns the `kept` fields with those that transformers needs to read `wanted`, or None if none will do."""
    fields, read = kept, _read(kind, original)
    for _ in range(4):  # A field that is set may change the default of another.
        if read is None:
            return None
        wrong = _differing(read, wanted)
        fields = {key: value for key, value in fields.items() if key not in wrong}
        fields |= {key: wanted[key] for key in wrong if key in wanted}
        read = _read(kind, fields)
        if read is not None and not _differing(read, wanted):
            return fields
    return None


def _read(kind: type[PreTrainedConfig], fields: Fields) -> Fields | None:
    """Returns the config that transformers reads from a file of these fields, or None if it refuses them."""
    try:
        return _flat(json.loads(json.dumps(kind(**_nested(fields)).to_dict())))
    except Exception:  # Each family's validation raises errors of its own.
        return None


def _differing(first: Fields, second: Fields) -> set[Key]:
    return {key for key in (*first, *second) if first.get(key, _ABSENT) != second.get(key, _ABSENT)}


def _flat(config: dict[str, Any], place: Key = ()) -> Fields:
    fields: Fields = {}
    for key, value in config.items():
        if key in _ABOUT_FILES:
            continue
        if key.endswith("_config") and key != "per_layer_config" and isinstance(value, dict) and value:
            fields |= _flat(value, (*place, key))
        else:
            fields[*place, key] = value
    return fields


def _nested(fields: Fields) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for (*place, key), value in fields.items():
        part = config
        for name in place:
            part = part.setdefault(name, {})
        part[key] = copy.deepcopy(value)  # transformers edits the dicts that it is given.
    return config


@contextmanager
def _no_logged_warnings() -> Iterator[None]:
    """Keeps transformers from complaining of configs that are only tried."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
