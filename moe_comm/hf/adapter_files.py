"""Writing a PEFT model's adapters, so that plain PEFT loads them."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from .._util.files import FilePath
from ..parallel.discovery import plain_name, stores_by_parameter, topology_of
from .writing import Writer, on_first_rank


def write_adapters(model: Any, path: FilePath) -> None:
    """Writes the files that PEFT would write for the whole `model`. Every rank calls it, and rank 0 writes."""
    writer = Writer(topology_of(model))
    state = _whole_state(model, writer)
    with writer.draft(path) as draft:
        on_first_rank(writer.world, _save_by_peft, model, state, draft)


def whole_adapter(model: Any, adapter_name: str) -> dict[str, Tensor]:
    """Returns the tensors of an adapter's file on rank 0, and nothing on the others. Every rank calls it."""
    from peft import get_peft_model_state_dict

    writer = Writer(topology_of(model))
    state = _whole_state(model, writer)
    return on_first_rank(writer.world, get_peft_model_state_dict, model, state, adapter_name) or {}


def _whole_state(model: Any, writer: Writer) -> dict[str, Any]:
    state = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
    stores = stores_by_parameter(model)
    for key, parameter in model.named_parameters():
        name = plain_name(key)
        is_in_adapter = not set(model.peft_config).isdisjoint(name.split("."))
        if parameter.requires_grad or is_in_adapter:
            whole = writer.gather(state[name])
            if whole is not None and parameter in stores:
                whole = stores[parameter].in_published_shape(whole)
            state[name] = whole
    return state


def _save_by_peft(model: Any, state: dict[str, Any], draft: Path) -> None:
    if (card := draft.parent / "README.md").is_file():
        shutil.copy(card, draft)  # PEFT adds to a model card that it finds, and otherwise writes a blank one.
    model.save_pretrained(str(draft), state_dict=state)
