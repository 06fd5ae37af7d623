"""What a trace notes of the whole model and of what trains in it, so that a layout can be priced from the trace."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...experts.stores.lora import peft_wrappers
from ...layer.base import ExpertLayer
from ...parallel.discovery import Model, stages
from ...parallel.routes.steering import block_of
from ..traces.records import ROUTER_NAMES, RecordedModel
from .probes import RoutingProbe
from .published import published_fields
from .setups import data_parallel_of


def describe(model: Model, layers: list[ExpertLayer]) -> RecordedModel | None:
    """Returns what can be known before the model has run, or None if it cannot be read. It calls no collective."""
    try:
        return _description(model, layers)
    except Exception:  # A lazy module has no size yet, for instance. The trace is of use without the description.
        return None


def _description(model: Model, layers: list[ExpertLayer]) -> RecordedModel:
    whole = nn.ModuleList(stages(model))
    routers = [parameter for layer in layers for parameter in _router_parameters(layer, whole)]
    trained = [parameter for parameter in whole.parameters() if parameter.requires_grad]
    adapters = [config for module in whole.modules() for config in _peft_configs(module)]
    packings = layers[0].packings
    return RecordedModel(
        **_dense_counts(whole, layers),
        trains_routers=any(parameter.requires_grad for parameter in routers) if routers else None,
        trains_experts=any(map(_trains_own_weights, layers)),
        lora_rank=max((config.r for config in adapters if hasattr(config, "r")), default=None),
        expert_format=None if packings is None else packings.up.format,
        trained_dtype=str(max(trained, key=Tensor.numel).dtype).removeprefix("torch.") if trained else None,
        data_parallel=data_parallel_of(layers[0], model),
        **published_fields(model, len(layers)),
    )


def _dense_counts(whole: nn.Module, layers: list[ExpertLayer]) -> dict[str, Any]:
    """Counts the parameters outside the experts. A DTensor counts whole, so no count depends on the layout."""
    if any(_is_router(layer) for layer in layers):  # The experts of such a model cannot be told from the rest.
        return {}
    of_experts = {parameter for layer in layers for parameter in layer.experts.parameters()}
    dense = [parameter for parameter in whole.parameters() if parameter not in of_experts]
    tables = {module.weight: module.num_embeddings for module in whole.modules() if isinstance(module, nn.Embedding)}
    vocabulary = max(tables.values(), default=0)
    outputs = {m.weight for m in whole.modules() if isinstance(m, nn.Linear) and m.out_features == vocabulary}
    return {
        "dense_parameters": sum(parameter.numel() for parameter in dense),
        "trained_dense_parameters": sum(parameter.numel() for parameter in dense if parameter.requires_grad),
        "embedding_parameters": sum(table.numel() for table in {*tables, *outputs}),
        "vocabulary": vocabulary,
    }


def _is_router(layer: ExpertLayer) -> bool:
    return isinstance(layer, RoutingProbe) and layer.is_router


def _router_parameters(layer: ExpertLayer, whole: nn.Module) -> Iterator[nn.Parameter]:
    if _is_router(layer):
        yield from layer.parameters()
        return
    if isinstance(layer, RoutingProbe):
        holder = block_of(layer.experts, whole)
    else:
        holder = layer if layer.block is None else layer.block
    for name, child in holder.named_children():
        if name in ROUTER_NAMES:
            yield from child.parameters()


def _trains_own_weights(layer: ExpertLayer) -> bool:
    if _is_router(layer):
        return any(parameter.requires_grad for parameter in layer.parameters())
    wrappers = peft_wrappers(layer.experts)
    experts = wrappers[-1].base_layer if wrappers else layer.experts
    return any(parameter.requires_grad for parameter in experts.parameters())


def _peft_configs(module: nn.Module) -> list[Any]:
    configs = vars(module).get("peft_config")
    return list(configs.values()) if isinstance(configs, Mapping) else []


class FirstBatch:
    """Notes the shape of the token ids in a model's first training pass. Its hook then removes itself."""

    def __init__(self, model: Model) -> None:
        self.shape: tuple[int, int] | None = None
        self._has_run = False
        first = model if isinstance(model, nn.Module) else model[0]
        self._hook = first.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():  # Anything that the hook did here would break the graph.
            return
        self._has_run = True
        for ids in (kwargs.get("input_ids"), *args[:1]):
            if isinstance(ids, Tensor) and ids.dim() == 2 and ids.numel() and not ids.is_floating_point():
                self.shape = ids.shape[0], ids.shape[1]
        if torch.is_grad_enabled():
            self.stop()

    def end_first_step(self) -> None:
        if self._has_run:  # A hook that has only been compiled stays, since removing it would compile the model again.
            self.stop()

    def stop(self) -> None:
        self._hook.remove()
