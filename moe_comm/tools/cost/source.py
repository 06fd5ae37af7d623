"""What `--model` names: a preset, a config.json, a folder that has one, or a model on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ..._util.files import resolved
from ...pricing.model import Architecture
from ...pricing.presets import MODELS
from .config_file import read_settings, transformers_can_decode


class Source(NamedTuple):
    """A model, and where the printed code can load it from. A preset has no such place."""

    architecture: Architecture
    config: str | None = None  # a file, or a hub name
    weights: str | None = None  # a folder, or a hub name
    is_decodable: bool = True  # whether transformers can read the config in the encoding that it has


def find_model(name: str) -> Source:
    """Returns the model that `name` stands for. A preset comes before a path, and a path before the hub."""
    if name in MODELS:
        return Source(MODELS[name])
    path = resolved(name)
    if not name or not path.exists():
        return Source(_read(_download(name), name), config=name, weights=name)
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"{name} is not a config.json, or a folder that has one")
    has_weights = file.name == "config.json" and any(file.parent.glob("*.safetensors"))
    return Source(
        _read(file, str(file)),
        config=str(file),
        weights=str(file.parent) if has_weights else None,
        is_decodable=transformers_can_decode(file),
    )


def _read(file: Path, name: str) -> Architecture:
    try:
        return _count(read_settings(file))
    except ValueError as error:
        raise ValueError(
            f"cannot count the parameters of {name}: {error}. To price it anyway, leave --model out, and give its "
            "shape with --layers, --hidden and the other flags"
        ) from None


def _count(settings: dict[str, Any]) -> Architecture:
    try:
        from ...hf.counting import architecture_of, read_config  # Presets and flags do without torch and transformers.
    except ImportError as error:
        raise ValueError(f"a config is counted by transformers, and {error}") from None
    return architecture_of(read_config(settings))


def _download(name: str) -> Path:
    """Only a name with an owner goes to the hub, so that a mistyped preset or file is refused at once."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or name.endswith(".json"):
        raise ValueError(
            f"--model {name!r} is not a file, a folder, a hub name such as Qwen/Qwen3-30B-A3B, or one of the presets "
            f"{', '.join(MODELS)}"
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
