"""What a trace notes of a transformers model: its shape, and where it can be loaded from.

Nothing is copied from the config but what `cost step` counts, so no secret in a config reaches a trace.
"""

from pathlib import Path
from typing import Any

from ..._compat.model_initialisers import is_transformers_model
from ...parallel.discovery import Model, stages, topology_of


def transformers_model_in(model: Model) -> Any:
    """Returns the outermost transformers model inside any wrappers, or None."""
    return next(filter(is_transformers_model, stages(model)[0].modules()), None)


def published_fields(model: Model, moe_layers: int) -> dict[str, Any]:
    """Returns those fields of `RecordedModel`, or none if no config describes the model as it was built."""
    inner = transformers_model_in(model)
    if inner is None:
        return {}
    published = _published_config(inner.config)
    try:
        from ...hf.counting import architecture_of

        architecture = architecture_of(inner.config, type(inner)) if published is None else architecture_of(published)
    except Exception:  # The model or its release of transformers may be any, and a trace is of use without the shape.
        return {}
    topology = topology_of(model)
    is_one_stage = topology is None or topology.stage.flat.size == topology.world_size
    is_cut_short = is_one_stage and moe_layers < len(architecture.expert_modules)
    if is_cut_short or not architecture.expert_modules:  # An upcycled model keeps its dense config.
        return {}
    fields: dict[str, Any] = {"architecture": architecture._asdict() | {"model": vars(architecture.model)}}
    if published is None:
        return fields
    name = inner.config.name_or_path
    if not Path(name).exists():
        return fields | {"name": name, "has_weights": True}
    return fields | {"name": str(Path(name).absolute()), "has_weights": any(Path(name).glob("*.safetensors"))}


def _published_config(config: Any) -> Any:
    """Returns the config that `config` was read from, or None if there is none, or if its sizes have been changed."""
    import transformers

    name = config.name_or_path
    if not name:
        return None
    try:
        from ...hf.configs import family_option

        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        published = transformers.AutoConfig.from_pretrained(name, **options, **family_option(name, **options))
        return published if _sizes(published) == _sizes(config) else None
    except Exception:  # The classes differ between the releases of transformers and of the hub's client.
        return None


def _sizes(config: Any) -> dict[str, int]:
    """Returns the whole numbers in the language model's config. A trainer may change the ids of special tokens."""
    values = config.get_text_config().to_dict()
    return {key: value for key, value in values.items() if type(value) is int and not key.endswith("token_id")}
