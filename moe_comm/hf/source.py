"""What `from_pretrained` remembers of the checkpoint that a model came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from .formats.encoding import Encoding
from .formats.files import StoredTensor
from .formats.stacks import StoredStack

_ATTRIBUTE = "_moe_comm_source"


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A published checkpoint. It holds no values, and its files may have gone since it was loaded."""

    #: The local folder with the weights. For a model from the hub, it has only the files that have been downloaded.
    folder: Path
    #: The name or the path that the model was loaded by.
    name: str
    #: The files of weights, each with its `state_of` when it was read.
    files: dict[Path, tuple[int, int] | None]
    file_of: dict[str, Path]
    #: Every tensor in the files.
    tensors: dict[str, StoredTensor]
    #: The checkpoint's own, which the model's config no longer has. It is None unless a weight is quantised.
    quantization_config: dict[str, Any] | None
    #: The model's quantised weights, by the names that they would have in a 16-bit checkpoint.
    encodings: dict[str, Encoding]
    #: Where the files have each stack of experts, by its name in the model, without any wrapper's.
    stacks: dict[str, StoredStack]
    #: The tensors of modules that the model does not build, such as multi-token prediction's, with their scales.
    unbuilt: tuple[str, ...]
    #: The scales for activations and for the KV cache, which only a server uses.
    activation_scales: tuple[str, ...]
    #: The format into which the experts were packed as they loaded. It is None if they kept the files' bytes.
    packed_as: str | None
    #: The local folder of the adapters, if `from_pretrained` was pointed at those and this is their base model.
    adapter_folder: Path | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def is_intact(self) -> bool:
        """Returns whether the files are still the ones that were loaded."""
        return all(state_of(path) == state for path, state in self.files.items())


def state_of(path: Path) -> tuple[int, int] | None:
    """Returns the size of a file and the time of its last change, or None if it has gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def remember_source(model: nn.Module, source: Source) -> None:
    vars(model)[_ATTRIBUTE] = source


def source_of(model: nn.Module) -> Source | None:
    """Returns the source of `model`, or of the model that it wraps, if `from_pretrained` has loaded that."""
    return next((vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)), None)
