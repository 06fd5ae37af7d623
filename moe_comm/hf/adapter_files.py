"""Writing a PEFT model's adapters, so that plain PEFT loads them."""

import shutil
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._util.dtensors import holding_whole
from .._util.files import FilePath
from ..parallel.discovery import plain_name, stores_by_parameter, topology_of
from .serving.adapters import check_servable, save_for_servers
from .serving.companions import ProcessingClass, save_processing_class
from .writing import Writer, on_first_rank

AdapterLayout = Literal["peft", "per_expert"]


def write_adapters(
    model: Any, path: FilePath, layout: AdapterLayout = "peft", processing_class: ProcessingClass | None = None
) -> None:
    """Writes the whole adapters of `model`, for PEFT or for servers. Every rank calls it, and rank 0 writes."""
    if layout == "per_expert":
        check_servable(model)
    writer = Writer(topology_of(model))
    state = _whole_state(model, writer)
    # PEFT runs a prompt's encoder to save its result, and does not look for that in the state dict.
    with holding_whole(getattr(model, "prompt_encoder", nn.Module())), writer.draft(path) as draft:
        on_first_rank(writer.world, _save_by_peft if layout == "peft" else save_for_servers, model, state, draft)
        on_first_rank(writer.world, save_processing_class, processing_class, draft)


def _whole_state(model: Any, writer: Writer) -> dict[str, Any]:
    """Returns a state dict in which the rank that writes has all that PEFT may save, in whole."""
    state = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
    stores = stores_by_parameter(model)
    may_be_saved = _parameters_that_peft_may_save(model)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        name = plain_name(key)
        if name not in state:
            continue
        if parameter not in may_be_saved:
            # If PEFT picked this after all, a stand-in fails to be written, where a sharded tensor would hang.
            state[name] = torch.empty(state[name].shape, dtype=state[name].dtype, device="meta")
        elif (whole := writer.gather(state[name])) is not None:
            state[name] = stores[parameter].in_published_shape(whole) if parameter in stores else whole
    return state


def _parameters_that_peft_may_save(model: Any) -> set[Tensor]:
    """Beside the adapters, PEFT saves biases on request, and embeddings that have adapters or were resized."""
    adapters = set(model.peft_config)
    parameters = {
        parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad or name.endswith("bias") or not adapters.isdisjoint(name.split("."))
    }
    for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
        if embedding is not None:
            parameters.update(embedding.parameters())
    return parameters


def _save_by_peft(model: Any, state: dict[str, Any], draft: Path) -> None:
    if (card := draft.parent / "README.md").is_file():
        shutil.copy(card, draft)  # PEFT adds to a model card that it finds, and otherwise writes a blank one.
    model.save_pretrained(str(draft), state_dict=state)
