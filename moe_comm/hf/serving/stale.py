"""The files in a folder that would change what a loader makes of a new export there."""

import itertools
import warnings
from pathlib import Path

from .companions import PROCESSOR, TEMPLATES, TOKENIZER, files_in, read_json

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
#: vLLM loads Mistral's own format in place of any other, if it finds such a file in the folder or anywhere below.
_MISTRAL_WEIGHTS = "consolidated*.safetensors"
#: Servers take the weights for quantised if they find one of these.
QUANTISER_FILES = (
    *("hf_quant_config.json", "quant_config.json", "quantize_config.json", "quantization_config.json"),
    "quant_model_description.json",
)
#: Loaders find an earlier model through these, or add them to the files that the index lists.
_OF_A_MODEL = (
    *("pytorch_model.bin.index.json", "pytorch_model*.bin", "params.json", "consolidated.safetensors.index.json"),
    *(_MISTRAL_WEIGHTS, "mtp.safetensors", "generation_config.json", *QUANTISER_FILES),
)


def stale_files(draft: Path) -> list[str]:
    """Returns the files beside `draft` that must not stay with what it holds. A loader's first file comes first."""
    folder = draft.parent
    patterns: list[str] = []
    if (draft / INDEX).exists():
        patterns += [ADAPTER_CONFIG, "adapter_model.*", *_OF_A_MODEL]
    elif (draft / ADAPTER_CONFIG).exists() and not holds_base_model(draft):
        # transformers would put the adapters on this model, and SGLang takes any safetensors file for a part of them.
        patterns += ["config.json", INDEX, "*.safetensors", *_OF_A_MODEL]
    if files_in(draft, TOKENIZER):
        patterns += [*TOKENIZER, *TEMPLATES]
    if files_in(draft, PROCESSOR):
        patterns += PROCESSOR
    return [name for name in files_in(folder, patterns) if not (draft / name).exists()]


def holds_base_model(draft: Path) -> bool:
    """Returns whether the folder of a draft of adapters has a model that may be the one which they were trained on."""
    base = read_json(draft / ADAPTER_CONFIG).get("base_model_name_or_path")
    return (draft.parent / "config.json").exists() and (not base or Path(base).resolve() == draft.parent.resolve())


def new_earlier_folder(folder: Path) -> Path:
    """Makes and returns a subfolder for what must not stay in `folder`."""
    # `push_to_hub` leaves out names that begin with an underscore.
    places = (folder / f"_earlier-{number}" for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir()
    return place


def set_aside(folder: Path, names: list[str]) -> Path:
    """Moves these files into a new subfolder, and returns that."""
    place = new_earlier_folder(folder)
    for name in names:
        target = place / (f"earlier-{name}" if Path(name).match(_MISTRAL_WEIGHTS) else name)
        target.parent.mkdir(exist_ok=True)
        (folder / name).rename(target)
    return place


def warn_of_mistral_weights(folder: Path) -> None:
    if found := next(folder.rglob(_MISTRAL_WEIGHTS), None):
        warnings.warn(f"vLLM will not load {folder} while it has {found}: move that file elsewhere", stacklevel=2)
