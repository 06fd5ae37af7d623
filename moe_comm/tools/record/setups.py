"""What a trace notes of how a layer was set up, so that the report's advice fits the model."""

import os
from typing import Any

from ...dispatch.config import DispatchConfig
from ...layer.base import ExpertLayer
from ...parallel.discovery import Model, parallelism_of, stages, topology_of
from ...routing.top_k import TopKRouter
from .probes import RoutingProbe
from .published import transformers_model_in


def setups_of(layers: list[ExpertLayer], model: Model) -> list[dict[str, Any]]:
    """Returns a setup for each layer, or one for all if they are alike, since a report parses every rank's."""
    topology = topology_of(model)
    stage = 0 if topology is None else min(topology.stage.flat.ranks, default=0)  # A stage goes by its first rank.
    setups = [_setup_of(layer, model, stage) for layer in layers]
    return setups[:1] if setups.count(setups[0]) == len(setups) else setups


def _setup_of(layer: ExpertLayer, model: Model, pipeline_stage: int) -> dict[str, Any]:
    setup: dict[str, Any] = {"balancing": _balancing(layer, model)}
    if (groups := _groups(layer, model)) is not None:
        setup["groups"] = groups
    if isinstance(layer, RoutingProbe):
        return setup
    if (transport := layer.dispatch.transport) is not None:
        capabilities = (name for name in dir(transport) if name.startswith("supports_"))
        setup["transport_supports"] = [name for name in capabilities if getattr(transport, name)]
    return setup | {
        "dispatch": _as_source(layer.dispatch),
        "data_parallel": data_parallel_of(layer, model),
        "transformers": hasattr(stages(model)[0], "gradient_checkpointing_enable"),
        "pipeline_stage": pipeline_stage,
        "stacked": layer.store.gives_stacks,
    }


def data_parallel_of(layer: ExpertLayer, model: Model) -> str | None:
    marks = (parallelism_of(module) for module in (layer, *stages(model)))
    return next((mark.data_parallel for mark in marks if mark is not None and mark.data_parallel), None)


def _as_source(config: DispatchConfig) -> dict[str, str]:
    """Returns the options that are not defaults as Python source, so that the report can print a line to paste."""
    settings = config.settings()
    source = {name: repr(value) for name, value in settings.items() if value != getattr(DispatchConfig, name)}
    # The settings have a plug-in as the name of its class.
    if not isinstance(config.gemm, str | None):
        source["gemm"] = f"{settings['gemm']}()"
    if config.transport is not None:
        source["transport"] = settings["transport"]
    return source


def _balancing(layer: ExpertLayer, model: Model) -> dict[str, float]:
    """Returns the settings by which this model can even out its router, with their values."""
    router = getattr(layer, "router", None)
    if isinstance(router, TopKRouter):
        names = ("balance_loss",) if router.quantile_balancing else ("balance_loss", "bias_update_rate")
        return {name: float(getattr(router, name)) for name in names}
    config = getattr(stages(model)[0], "config", None)
    coefficient = getattr(config, "router_aux_loss_coef", None)
    if isinstance(coefficient, float):
        is_applied = getattr(config, "output_router_logits", False)
        return {"router_aux_loss_coef": coefficient if is_applied else 0.0}
    return {}


def _groups(layer: ExpertLayer, model: Model) -> int | None:
    """Returns the number of groups of experts that the router chooses among, or None if that is unknown."""
    router = getattr(layer, "router", None)
    if isinstance(router, TopKRouter):
        return router.groups or 1
    inner = transformers_model_in(model)
    if inner is None:
        return None
    config = getattr(inner, "config", None)
    groups = getattr(getattr(config, "text_config", config), "n_group", None)
    return groups if type(groups) is int and groups > 0 else 1


def nodes_by_launcher(ranks: int) -> list[int]:
    """Returns each rank's node, for a job that has no `Topology`. Unless torchrun says otherwise, there is one node."""
    size = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    return [rank // size if ranks % size == 0 else 0 for rank in range(ranks)]
