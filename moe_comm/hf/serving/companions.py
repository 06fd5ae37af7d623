"""The files beside a model that turn text and images into its inputs, and the code that their settings name."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from transformers.dynamic_module_utils import get_relative_import_files

#: A tokenizer's files only make sense together, and so do a processor's.
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece*.model", "tiktoken.model", "*.tiktoken"),
    "tekken.json",
)
PROCESSOR = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_TOKENIZER_CONFIG = "tokenizer_config.json"


class ProcessingClass(Protocol):
    """A tokenizer or a processor."""

    def save_pretrained(self, save_directory: Path, /) -> object: ...


def check_processing_class(given: object) -> None:
    if given is not None and not hasattr(given, "save_pretrained"):
        raise TypeError(f"processing_class must be a tokenizer or a processor, not a {type(given).__name__}")


def files_in(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the names of the files in `folder` that match one of the patterns."""
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file())
    return list(dict.fromkeys(file.relative_to(folder).as_posix() for file in found))


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def read_json(file: Path) -> dict[str, Any]:
    """Returns the fields of a file, or none if it is missing or damaged."""
    try:
        fields = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}


def write_json(file: Path, fields: dict[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def save_processing_class(processing_class: ProcessingClass | None, draft: Path) -> None:
    """Saves a tokenizer or a processor, if there is one, in words that transformers 4 understands too."""
    if processing_class is None:
        return
    processing_class.save_pretrained(draft)
    if settings := read_json(draft / _TOKENIZER_CONFIG):
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        write_json(draft / _TOKENIZER_CONFIG, settings)


def copy_companions(source: Path, draft: Path, earlier_copies: dict[str, str]) -> dict[str, str]:
    """Copies the tokenizer and the processor, unless the draft has one or the user has saved one in its folder.

    `earlier_copies` and the result give the digest of each file that an export has copied, and so is not the user's.
    """
    folder = draft.parent
    present = files_in(folder, (*TOKENIZER, *TEMPLATES, *PROCESSOR))
    users_files = {name for name in present if earlier_copies.get(name) != digest(folder / name)}
    copied: list[str] = []
    for patterns, templates in ((TOKENIZER, TEMPLATES), (PROCESSOR, ())):
        if files_in(draft, patterns) or users_files & set(files_in(folder, patterns)):
            continue
        names = files_in(source, (*patterns, *templates))
        users_templates = users_files & set(files_in(folder, templates))
        for name in users_templates:  # A draft's tokenizer replaces any template that the draft lacks.
            _copy(folder, draft, name)
        copied += [name for name in names if name not in users_templates]
    for name in copied:
        _copy(source, draft, name)
        if name.endswith("_config.json"):
            copy_code(read_json(source / name).get("auto_map", {}), source, draft)
    if _TOKENIZER_CONFIG in copied and "special_tokens_map.json" in copied:
        _fold_special_tokens(draft)
    return {name: digest(draft / name) for name in copied if (draft / name).exists()}


def _fold_special_tokens(draft: Path) -> None:
    """Moves special_tokens_map.json into the tokenizer's config.

    transformers 5 reads that file but never writes it, so it would overrule a tokenizer that is saved here later.
    """
    file, settings = draft / "special_tokens_map.json", read_json(draft / _TOKENIZER_CONFIG)

    def tagged(token: Any) -> Any:
        if isinstance(token, list):
            return [tagged(each) for each in token]
        is_token = isinstance(token, dict) and "content" in token
        return token | {"__type": "AddedToken", "special": True} if is_token else token

    if "added_tokens_decoder" not in settings:  # With that key, no loader reads the file.
        write_json(draft / _TOKENIZER_CONFIG, settings | {key: tagged(v) for key, v in read_json(file).items()})
    file.unlink()


def copy_code(auto_map: dict[str, Any] | list[str | None], folder: Path, draft: Path) -> bool:
    """Copies the modules that an `auto_map` names, with those that they import. Returns whether `folder` had all."""
    entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    # A name with two hyphens is of a class in another repository.
    modules = [folder / f"{name.rpartition('.')[0]}.py" for name in classes if "--" not in name]
    try:
        modules += [Path(file) for module in modules for file in get_relative_import_files(module)]
    except OSError:
        return False
    if any(module.parent != folder for module in modules):
        return False
    if folder != draft:
        for module in modules:
            _copy(folder, draft, module.name)
    return True


def _copy(folder: Path, draft: Path, name: str) -> None:
    (draft / name).parent.mkdir(exist_ok=True)
    shutil.copyfile(folder / name, draft / name)
