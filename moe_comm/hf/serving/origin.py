"""Finding the files that a model came from, without the network."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from torch import nn

from ..._compat.transformers import commit_of, has_loaded_weights
from ..formats.files import StoredTensor
from ..source import source_of


class Origin(NamedTuple):
    name: str = ""  # as the user gave it. It is empty for a model that was built from scratch.
    folder: Path | None = None  # It is None if the files have gone.
    gave_weights: bool = False  # A model may also have only its config from there.
    quantization_config: dict[str, Any] | None = None
    tensors: Collection[StoredTensor] = ()  # They are known only if moe_comm has loaded them.
    adapter_folder: Path | None = None

    @property
    def is_in_hub_cache(self) -> bool:
        """Whether the folder may lack files, because nobody has downloaded them."""
        return self.folder is not None and "snapshots" in (parent.name for parent in self.folder.parents)


def origin_of(model: nn.Module) -> Origin:
    """Returns where `model` was loaded from, by moe_comm or by transformers."""
    if (source := source_of(model)) is not None:
        return Origin(
            source.name,
            _if_present(source.folder),
            gave_weights=True,
            quantization_config=source.quantization_config,
            tensors=source.tensors.values(),
            adapter_folder=source.adapter_folder,
        )
    config = getattr(model, "config", None)
    if not (name := getattr(config, "name_or_path", "")):
        return Origin()
    return Origin(name, _if_present(Path(name)) or _cached(name, commit_of(config)), has_loaded_weights(model))


def _if_present(folder: Path) -> Path | None:
    return folder if (folder / "config.json").is_file() else None


def _cached(name: str, revision: str | None) -> Path | None:
    """Returns the hub's cached folder of the `revision`. If that is unknown, it is the only one, or else `main`."""
    try:
        repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        file = try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError:  # The name is the path of a folder that has gone.
        return None
    if isinstance(file, str):
        return Path(file).parent
    snapshots = list(repository.glob("snapshots/*"))
    return _if_present(snapshots[0]) if revision is None and len(snapshots) == 1 else None
