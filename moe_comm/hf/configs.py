"""Which config and which model class of transformers stand for a checkpoint. Loading and counting share this."""

import inspect
from typing import Any

import transformers

from .._compat.transformers import classes_by_config
from .._util.files import FilePath

#: These publishers give a family that transformers has a name of their own, under which it does not know the model.
_RENAMED_FAMILIES = {"kimi_k2": "deepseek_v3"}
#: If a checkpoint names no class that transformers has, it gets that of the first of these that knows its config.
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def family_option(path: FilePath, **hub_options: Any) -> dict[str, str]:
    """Returns the option with which transformers reads the config of a renamed family, or else no option."""
    hub_options.pop("trust_remote_code", None)  # Only auto classes take it.
    settings, _ = transformers.PreTrainedConfig.get_config_dict(path, **hub_options)
    family = _RENAMED_FAMILIES.get(settings.get("model_type"))
    return {} if family is None else {"model_type": family}


def default_class(config: transformers.PreTrainedConfig) -> Any:
    """Returns the class that the checkpoint names, or else one that predicts text, or else None."""
    named = getattr(transformers, config.architectures[0], None) if config.architectures else None
    # A text model that was cut out of a larger one may still name that.
    if isinstance(config, getattr(named, "config_class", None) or ()):
        return named
    known = (classes_by_config(getattr(transformers, name)) for name in _AUTO_CLASSES)
    return next((classes[type(config)] for classes in known if type(config) in classes), None)


def auto_class_of(model: transformers.PreTrainedModel) -> str:
    """Returns the name of the auto class that builds `model`, or "" unless that predicts each next token."""
    arguments = inspect.signature(model.forward).parameters
    if "input_ids" not in arguments or "decoder_input_ids" in arguments:
        return ""
    known = {name: classes_by_config(getattr(transformers, name)) for name in _AUTO_CLASSES}
    return next((name for name, classes in known.items() if classes.get(type(model.config), None) is type(model)), "")


def concrete_class(model_class: Any, config: transformers.PreTrainedConfig, path: FilePath) -> Any:
    """Returns the model class to build: the one asked for, or the one that an auto class or the checkpoint names."""
    model_class = model_class or default_class(config) or transformers.AutoModelForCausalLM
    classes = classes_by_config(model_class)
    if classes is None:
        return model_class
    if type(config) not in classes:
        raise ValueError(f"{path} holds a {config.model_type} model, which {model_class.__name__} does not know")
    return classes[type(config)]


def config_class_for(model_class: Any, config: transformers.PreTrainedConfig) -> Any:
    """Returns the class with which `model_class` must read the file that `config` came from.

    Some families, such as Sarvam's, have only a config of their own, and run on another family's model class. That
    family's config would fill in other defaults.
    """
    usual = default_class(config)
    is_own = usual is not None and usual.config_class is model_class.config_class and not config.sub_configs
    return type(config) if is_own else model_class.config_class
