"""What `--model` names: a preset, a config.json, a folder that has one, or a model on the Hugging Face Hub."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..._util.edited_files import read_edited_text
from ..._util.files import resolved
from ..._util.units import format_size
from ...pricing.limits import MOST_CONFIG_BYTES
from ...pricing.presets import MODEL_CONFIGS
from .families import Architecture, architecture_of


class Source(NamedTuple):
    """A model, and where the printed code can load it from. A preset has no such place."""

    architecture: Architecture
    config: str | None = None  # a file, or a hub name
    weights: str | None = None  # a folder, or a hub name


def find_model(name: str) -> Source:
    """Returns the model that `name` stands for. A preset comes before a path, and a path before the hub."""
    if name in MODEL_CONFIGS:
        return Source(architecture_of(MODEL_CONFIGS[name]))
    path = resolved(name)
    if not name or not path.exists():
        return Source(_read(_download(name), name), config=name, weights=name)
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"{name} is not a config.json, or a folder that has one")
    has_weights = file.name == "config.json" and any(file.parent.glob("*.safetensors"))
    return Source(_read(file, str(file)), config=str(file), weights=str(file.parent) if has_weights else None)


def _read(file: Path, name: str) -> Architecture:
    size = file.stat().st_size
    if size > MOST_CONFIG_BYTES:
        raise ValueError(f"{name} has {format_size(size)}, and a config.json at most {format_size(MOST_CONFIG_BYTES)}")
    text = read_edited_text(file)
    try:
        config = json.loads(text)  # This is as strict as transformers, which has to load the same file.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    try:
        return architecture_of(config)
    except ValueError as error:
        raise ValueError(
            f"cannot count the parameters of {name}: {error}. To price it anyway, leave --model out, and give its "
            "shape with --layers, --hidden and the other flags"
        ) from None


def _download(name: str) -> Path:
    """Only a name with an owner goes to the hub, so that a mistyped preset or file is refused at once."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or name.endswith(".json"):
        raise ValueError(
            f"--model {name!r} is not a file, a folder, a hub name such as Qwen/Qwen3-30B-A3B, or one of the presets "
            f"{', '.join(MODEL_CONFIGS)}"
        )
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError(
            f"there is no folder {name}. To read it from the hub, install huggingface_hub, or download its config.json"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # The classes differ between its releases, and those of its HTTP client do too.
        cause = " ".join(str(error).split())
        raise ValueError(f"there is no folder {name}, and the hub did not give its config.json: {cause}") from None
