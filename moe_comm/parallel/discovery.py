"""Finding the MoE layers, the expert parameters and the topology in a model."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .._compat.modules import WRAPPER_NAMES, uncompiled
from ..comm.topology import Topology
from ..experts.stores.base import ExpertStore
from ..layer.base import ExpertLayer, all_layers
from .ddp import Unreplicated
from .guards import guard_torch_save
from .optimizers import watch_all_optimizers
from .replicas import ReplicaAverager
from .trained import watch_training
from .updates import watch_updates
from .wrapper_guard import guard_wrappers

M = TypeVar("M", bound=nn.Module)
_DATA_PARALLEL = (DistributedDataParallel, Unreplicated)
_marked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_copy_numbers = itertools.count(1)

#: A module, or the pipeline stages that one rank holds.
Model = nn.Module | Sequence[nn.Module]


@dataclass
class Parallelism:
    """What `parallelize` has done to a model, or to one of its layers."""

    topology: Topology
    data_parallel: str | None = None
    averager: ReplicaAverager | None = None
    hooks: list[RemovableHandle] = field(default_factory=list)  # the hooks on the model
    copy_number: int = 0  # This orders the deep copies of a model, and is 0 for the original.
    #: For each pipeline stage that was parallelized in the same call, the number of experts in each of its layers.
    sizes_by_stage: list[dict[str, int]] | None = None

    def __post_init__(self) -> None:
        self._hook_process()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, copy_number=next(_copy_numbers))
        self._hook_process()  # A model may be unpickled in a process that has never called `parallelize`.

    def _hook_process(self) -> None:
        """Installs the process-wide hooks that a spread model needs, and that no hook on the model could replace."""
        watch_training()
        if self.topology.expert_parallel > 1:
            guard_wrappers()
            guard_torch_save()
            watch_all_optimizers()
            watch_updates()

    @property
    def needs_gradient_hooks(self) -> bool:
        """Whether DDP, or the averaging of the experts' replicas, has anything to do."""
        if self.data_parallel == "ddp" and self.topology.stage.flat.size > 1:
            return True
        return self.data_parallel not in ("fsdp", "host") and self.topology.replicas.flat.size > 1

    def retire(self) -> None:
        """Makes way for another call of `parallelize`."""
        if self.averager is not None:
            self.averager.retire()
        while self.hooks:
            self.hooks.pop().remove()

    def mark(self, module: nn.Module) -> None:
        vars(module)["_moe_comm_parallelism"] = self
        _marked.add(module)


def parallelism_of(module: nn.Module) -> Parallelism | None:
    return vars(module).get("_moe_comm_parallelism")


def parallelized_modules() -> list[nn.Module]:
    """Returns the models and the layers in this process that have been parallelized, and the layers of their copies."""
    return [module for module in {*_marked, *all_layers()} if parallelism_of(module) is not None]


def stages(model: Model) -> list[nn.Module]:
    """Returns the model's pipeline stages, or the model alone, without data-parallel and compiled wrappers."""
    return [_unwrap(stage) for stage in ([model] if isinstance(model, nn.Module) else model)]


def _unwrap(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, _DATA_PARALLEL) else uncompiled(module)
    return module if inner is module else _unwrap(inner)


def plain_name(name: str) -> str:
    """Returns a module's or parameter's name as it was before any compiling or checkpoint wrapping."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def plain_state_names(module: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Returns the `plain_name` of each key of `module`'s state dict, without data-parallel wrappers at any depth."""
    wrappers = [name for name, inner in module.named_modules() if isinstance(inner, _DATA_PARALLEL)]
    names = {key: plain_name(key) for key in keys}
    for wrapper in reversed(wrappers):
        outside = f"{plain_name(wrapper)}.".lstrip(".")
        inside = f"{outside}module."
        for key, name in names.items():
            if name.startswith(inside):
                names[key] = outside + name.removeprefix(inside)
    return names


def named(model: Model, kind: type[M]) -> Iterator[tuple[str, M]]:
    """Yields each module of the class `kind`, with its plain name."""
    for stage in stages(model):
        for name, module in stage.named_modules():
            if isinstance(module, kind):
                yield plain_name(name), module


def layers(model: Model) -> list[ExpertLayer]:
    return [layer for _, layer in named(model, ExpertLayer)]


def named_layers(model: Model) -> dict[str, ExpertLayer]:
    """Returns the layers by the names that errors, traces and placements use."""
    found: dict[str, ExpertLayer] = {}
    for path, layer in named(model, ExpertLayer):
        if layer.label is not None and layer.label not in found:
            found[layer.label] = layer
        else:
            found[path.removesuffix(".moe_comm")] = (
                layer  # A layer inside a framework's module goes by that one's name.
            )
    return found


def has_experts_interface(module: nn.Module) -> bool:
    """Returns whether `module` is experts behind transformers' experts interface."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed", "config"))


def is_transformers_experts(module: nn.Module) -> bool:
    """Returns whether `module` is experts that `hf.convert` takes. Those of Llama 4 lack the interface."""
    return has_experts_interface(module) or any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)


def convertible_experts(named_modules: Iterable[tuple[str, nn.Module]]) -> dict[str, nn.Module]:
    """Returns the experts of transformers among `named_modules` that `hf.convert` spreads over the ranks.

    Those of a vision tower stay whole on every rank, since a rank without an image skips the tower.
    """
    modules = dict(named_modules)
    towers = tuple(f"{name}." for name, module in modules.items() if _is_vision_tower(module))
    return {
        name: each for name, each in modules.items() if is_transformers_experts(each) and not name.startswith(towers)
    }


def _is_vision_tower(module: nn.Module) -> bool:
    modalities = getattr(type(module), "input_modalities", ())
    return "image" in modalities and "text" not in modalities


def unconverted_experts(model: Model) -> str | None:
    """Describes the problem if the model has experts of transformers that `hf.convert` has not been given."""
    for name, module in convertible_experts(named(model, nn.Module)).items():
        if not layers(module):
            return f"the experts {name!r} have not been converted: call moe_comm.hf.convert(model) first"
    return None


def expert_parameters(model: Model) -> list[nn.Parameter]:
    """Finds the parameters that are sharded by expert, for example to give them an optimizer group of their own.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.

    Returns:
        A list that has each of them once. After `parallelize`, a stack's first dimension runs over this rank's experts.
    """
    return list(dict.fromkeys(parameter for layer in layers(model) for parameter in layer.experts.parameters()))


def stores_by_parameter(model: Model) -> dict[Tensor, ExpertStore]:
    """Returns each expert parameter of the model with the store that owns it."""
    return {parameter: store for layer in layers(model) for parameter, store in layer.store.by_parameter().items()}


def _correction_bias_parameters(model: Model) -> list[nn.Parameter]:
    biases = []
    for stage in stages(model):
        for layer in layers(stage):
            router = layer.framework_router(stage)
            bias = None if router is None else router[1]
            if isinstance(bias, nn.Parameter):
                biases.append(bias)
    return biases


def frozen_correction_biases(model: Model) -> list[nn.Parameter]:
    """Returns the routers' correction biases that are frozen parameters. `update_routers` moves them all the same."""
    return [bias for bias in _correction_bias_parameters(model) if not bias.requires_grad]


def indexers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules with which transformers' sparse attention chooses the tokens to attend to, by name.

    A user's own indexer is left out, since it may have a loss of its own.
    """
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__module__.startswith("transformers.") and type(module).__name__.endswith("Indexer")
    }


def has_unused_parameters(model: nn.Module) -> bool:
    """Returns whether trainable parameters only choose experts or tokens, so that the loss gives them no gradient."""
    of_indexers = [parameter for module in indexers(model).values() for parameter in module.parameters()]
    return any(parameter.requires_grad for parameter in (*_correction_bias_parameters(model), *of_indexers))


def topology_of(model: Model) -> Topology | None:
    """Returns the topology that the model, or a part of it, was parallelized with."""
    marks = (parallelism_of(module) for stage in stages(model) for module in stage.modules())
    return next((mark.topology for mark in marks if mark is not None), None)


def names_in_several_stages(model: Model, names: list[str]) -> list[str]:
    """Returns the names that occur twice among the `names` of all pipeline stages. Every rank calls it."""
    topology = topology_of(model)
    by_stage = [names] if topology is None else topology.gather_by_stage(names)
    counts = Counter(name for of_stage in by_stage for name in of_stage)
    return [name for name, count in counts.items() if count > 1]


def refuse_if_back_end(model: Model, remedy: str) -> None:
    """Raises if transformers or torchtitan has sharded the model, and moe_comm is only its back end."""
    marks = [parallelism_of(layer) for layer in layers(model)]
    if any(mark is not None and mark.data_parallel == "host" for mark in marks):
        raise ValueError(f"this model is sharded by its framework, with moe_comm as a back end: {remedy}")
