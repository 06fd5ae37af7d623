"""Loading a folder of PEFT's adapters, which names the model that they belong to."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, find_adapter_config_file

from .._util.files import FilePath
from .source import remember_source, source_of

#: These say where in a repository the adapters are, and do not hold for the base model's.
_PLACE_OPTIONS = ("revision", "subfolder")
_DOWNLOAD_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download", "proxies")


@dataclass
class AdapterFolder:
    """The adapters that `from_pretrained` was pointed at, and the way to their base model."""

    path: str
    folder: Path  # on this machine
    name: str  # of the adapter in the model
    hub_options: dict[str, Any]
    base: FilePath
    base_options: dict[str, Any]  # for transformers' `from_pretrained`
    base_class: type | None  # This is None unless the adapters name it.

    def add_to(self, model: nn.Module) -> nn.Module:
        """Returns a PEFT model round the sharded base `model`. Its adapters are trainable, as loaded weights are."""
        import peft

        if (source := source_of(model)) is not None:
            remember_source(model, replace(source, adapter_folder=self.folder))
        config = peft.PeftConfig.from_pretrained(self.path, **self.hub_options)
        return peft.PeftModel.from_pretrained(
            model,
            self.path,
            self.name,
            config=config,
            is_trainable=not config.is_prompt_learning,  # PEFT refuses to train a prompt further.
            strict_adapter_check="error",  # Otherwise, adapters for another class of the model would only warn.
            torch_device="cpu",  # Each rank moves only its own part to its device.
            **self.hub_options,
        ).eval()


def find_adapters(path: FilePath, options: dict[str, Any]) -> AdapterFolder | None:
    """Returns the adapters at `path`, if it has any. `options` are those of transformers' `from_pretrained`."""
    given = options | (options.get("adapter_kwargs") or {})
    hub_options = {name: given[name] for name in (*_PLACE_OPTIONS, *_DOWNLOAD_OPTIONS) if given.get(name) is not None}
    folder = Path(path, hub_options.get("subfolder", ""))
    if folder.is_dir():  # transformers 5.17 ignores the subfolder of a local path.
        file = find_adapter_config_file(str(folder))
    else:
        file = find_adapter_config_file(str(path), **hub_options)
    if file is None:
        return None
    settings = json.loads(Path(file).read_bytes())
    base_options = {name: value for name, value in options.items() if name not in ("adapter_name", "adapter_kwargs")}
    if (folder / CONFIG_NAME).is_file():  # The folder holds the base model too.
        base = path
        # transformers must not add the adapters itself, so it looks for them below a file, where nothing can be.
        base_options["adapter_kwargs"] = {"subfolder": ADAPTER_CONFIG_NAME}
        if find_adapter_config_file(str(path), subfolder=ADAPTER_CONFIG_NAME):  # transformers 5.17 finds them anyway.
            raise ValueError(f"{path} holds both a model and adapters: move the adapters to a folder of their own")
    elif base := settings.get("base_model_name_or_path"):
        base_options = {name: value for name, value in base_options.items() if name not in _PLACE_OPTIONS}
        if settings.get("revision"):
            base_options["revision"] = settings["revision"]
    else:
        raise ValueError(
            f"{path} holds adapters that do not name their base model: load that one, and pass it to "
            "peft.PeftModel.from_pretrained"
        )
    class_name = (settings.get("auto_mapping") or {}).get("base_model_class", "")
    return AdapterFolder(
        path=str(path),
        folder=Path(file).absolute().parent,
        name=options.get("adapter_name", "default"),
        hub_options=hub_options,
        base=base,
        base_options=base_options,
        base_class=getattr(transformers, class_name, None),
    )
