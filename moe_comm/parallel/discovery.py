"""Finding the MoE layers, the expert parameters and the topology in a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .._compat.modules import WRAPPER_NAMES, uncompiled
from ..comm.topology import Topology
from ..experts.stores.base import ExpertStore
from ..layer.base import ExpertLayer
from .ddp import ReplicaAverager, Unreplicated
from .optimizers import watch_all_optimizers

M = TypeVar("M", bound=nn.Module)

#: A module, or the pipeline stages that one rank holds.
Model = nn.Module | Sequence[nn.Module]


@dataclass
class Parallelism:
    """What `parallelize` has done to a model, or to one of its layers."""

    topology: Topology
    data_parallel: str | None = None
    averager: ReplicaAverager | None = None
    hooks: list[RemovableHandle] = field(default_factory=list)  # on the model

    def __post_init__(self) -> None:
        self._hook_process()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook_process()  # A model may be unpickled in a process that has never called `parallelize`.

    @staticmethod
    def _hook_process() -> None:
        """Installs the process-wide hooks that a spread model needs, and that no hook on the model could replace."""
        watch_all_optimizers()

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


def parallelism_of(module: nn.Module) -> Parallelism | None:
    return vars(module).get("_moe_comm_parallelism")


def stages(model: Model) -> list[nn.Module]:
    """The model's modules, out of their data-parallel and compiled wrappers."""
    return [_unwrap(stage) for stage in ([model] if isinstance(model, nn.Module) else model)]


def _unwrap(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, DistributedDataParallel | Unreplicated) else uncompiled(module)
    return module if inner is module else _unwrap(inner)


def plain_name(name: str) -> str:
    """A module's or parameter's name, as it was before any compiling or checkpoint wrapping."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def plain_state_names(module: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Those of `keys` of its state dict, which also leave out data-parallel wrappers at any depth."""
    wrappers = [name for name, own in module.named_modules() if isinstance(own, DistributedDataParallel | Unreplicated)]
    names = {key: plain_name(key) for key in keys}
    for outer in (f"{plain_name(wrapper)}.".lstrip(".") for wrapper in reversed(wrappers)):
        inner = f"{outer}module."
        names = {key: name.replace(inner, outer, 1) if name.startswith(inner) else name for key, name in names.items()}
    return names


def named(model: Model, kind: type[M]) -> Iterator[tuple[str, M]]:
    for stage in stages(model):
        for name, module in stage.named_modules():
            if isinstance(module, kind):
                yield plain_name(name), module


def layers(model: Model) -> list[ExpertLayer]:
    return [layer for _, layer in named(model, ExpertLayer)]


def named_layers(model: Model) -> dict[str, ExpertLayer]:
    """By the names that errors, traces and placements use."""
    found: dict[str, ExpertLayer] = {}
    for path, layer in named(model, ExpertLayer):
        path = path.removesuffix(".moe_comm")  # its place in a host's module
        found[path if layer.label is None or layer.label in found else layer.label] = layer
    return found


def has_experts_interface(module: nn.Module) -> bool:
    """Whether it is the experts of a transformers model."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed", "config"))


def unconverted_experts(model: Model) -> str | None:
    """Says so if the model has transformers' experts that no layer of ours runs."""
    for name, module in named(model, nn.Module):
        if has_experts_interface(module) and not layers(module):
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


def frozen_correction_biases(model: Model) -> list[nn.Parameter]:
    """Some families keep theirs as parameters that need no gradient. `update_routers` moves them all the same."""
    routers = (layer.hosts_router(stage) for stage in stages(model) for layer in layers(stage))
    return [own[1] for own in routers if own and isinstance(own[1], nn.Parameter) and not own[1].requires_grad]


def topology_of(model: Model) -> Topology | None:
    """The topology that the model, or a part of it, was parallelized with."""
    marks = (parallelism_of(module) for stage in stages(model) for module in stage.modules())
    return next((mark.topology for mark in marks if mark is not None), None)


def refuse_hosted(model: Model, remedy: str) -> None:
    """For what belongs to transformers or torchtitan, where moe_comm is only their back end."""
    if any((mark := parallelism_of(layer)) is not None and mark.data_parallel == "host" for layer in layers(model)):
        raise ValueError(f"this model is sharded by its host, with moe_comm as a back end: {remedy}")
