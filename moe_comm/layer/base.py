"""The state and the checks that every expert-parallel layer has, whoever owns its router and its weights."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from .._compat.modules import ConvertibleModule
from .._util.autocast import compute_dtype
from ..comm.groups import HierarchicalGroup
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import check_dtype
from ..dispatch.layout import Layout
from ..dispatch.planner import report_failure
from ..experts.weights import AnyActivation, ExpertWeights
from ..kernels import Activation, dense_rows
from ..routing.base import check_tokens
from ..routing.router_loss import RouterLoss
from .order import CallOrder

_CPU = torch.device("cpu")
_layers: weakref.WeakSet["ExpertLayer"] = weakref.WeakSet()
_by_address: weakref.WeakValueDictionary[int, "ExpertLayer"] = weakref.WeakValueDictionary()


class FirstStep:
    """Something to do round a layer's first training call."""

    def before(self) -> None:
        raise NotImplementedError

    def after(self) -> None:
        raise NotImplementedError

    def accept(self) -> None:
        """The experts have been given values that the user chose."""
        raise NotImplementedError


class ExpertLayer(ConvertibleModule):
    """The base of `MoE`, and of the adapters that `hf.convert` puts into a transformers model."""

    #: Holds every parameter that is sharded by expert, and no other.
    experts: nn.Module
    has_builtin_router = False
    first_step: FirstStep | None = None
    replays = 0  # contexts of `replay_routes` that it is in

    def __init__(self, num_experts: int, hidden_size: int | None, dispatch: DispatchConfig) -> None:
        super().__init__()
        if not isinstance(dispatch, DispatchConfig):
            raise TypeError(f"dispatch must be a moe_comm.DispatchConfig, not {type(dispatch).__name__}")
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.layout, self.order = Layout(num_experts, HierarchicalGroup(), dispatch), CallOrder()
        self.router_loss = RouterLoss()
        self.label: str | None = None  # Stands for the layer's path in the model, where wrappers may change that.
        self.on_new_parameters: Callable[[ExpertLayer], None] | None = None
        self.register_load_state_dict_post_hook(_announce_new_parameters)
        self.register_load_state_dict_post_hook(_accept_values)
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _layers.add(self)

    @property
    def dispatch(self) -> DispatchConfig:
        """How tokens travel."""
        return self.layout.config

    @property
    def fsdp_unit(self) -> nn.Module:
        """The smallest module whose forward spans every use of the experts' weights."""
        return self

    @property
    def state_owner(self) -> nn.Module:
        """A module whose state dict will hold the experts, however they are wrapped later."""
        return self.experts

    def stacked(self) -> ExpertWeights:
        """The experts' weights, unless they are a list of modules."""
        raise NotImplementedError

    def interleaves_experts(self, parameter: nn.Parameter) -> bool:
        """Whether the experts take turns along `parameter`'s columns. If not, they follow each other in its rows."""
        return False

    def shared_with_recomputation(self) -> str | None:
        """Any state that a recomputation reads, and that another forward pass changes."""
        return "the replayed routes" if self.replays else None

    def check_wrapper(self, wrapper: nn.Module) -> None:
        """Raises if the experts cannot be sharded inside `wrapper`."""

    def fsdp_cannot_shard(self) -> list[nn.Parameter]:
        """Those of the experts' parameters that must stay plain tensors."""
        return []

    def prepare_for_fsdp(self) -> None:
        """Its experts are about to become DTensors."""

    def watch_routes(self, note: Callable[[Tensor], None]) -> RemovableHandle:
        """Has `note` called with the expert ids of each forward pass."""
        raise TypeError(f"{self.layout.name} is routed by its host, so its routes cannot be recorded or replayed here")

    def steer_routes(self, model: nn.Module, choose: Callable[[Tensor], Tensor | None]) -> list[RemovableHandle]:
        """Has the router take the ids that `choose` gives for the layer's input, unless those are None."""
        raise TypeError(f"{self.layout.name} is routed by its host, so its routes cannot be recorded or replayed here")

    def hosts_router(self, model: nn.Module) -> tuple[Tensor, Tensor | None] | None:
        """For a router that is not ours: its load since the last `update_routers`, and any correction bias."""
        return None

    @contextmanager
    def in_call(self, trains: bool) -> Iterator[None]:
        """Round each call, outside any compiled graph."""
        if not trains or (first_step := self.first_step) is None:
            yield
            return
        self.first_step = None
        first_step.before()
        yield
        first_step.after()

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        if not layout.held_experts:  # An empty stack has no address to be known by.
            device = self.device_or(None)
            self._spare_mark = torch.empty(1, device=_CPU if device.type == "meta" else device)

    @contextmanager
    def while_converting(self) -> Iterator[None]:
        yield
        _announce_new_parameters(self)

    @torch.compiler.disable
    def report_failure(self, failure: Exception, x: object) -> NoReturn:
        """Raises `failure`, and has the other ranks raise too."""
        turn = self.order.next_turn(self.layout, self.device_or(x))
        if turn.is_replayed:  # The others are not waiting.
            raise failure
        report_failure(self.layout, turn, failure, turn.device)

    def compiles_whole(self) -> bool:
        if not torch.compiler.is_compiling() or self.layout.config.max_tokens is None or self.layout.meter is not None:
            return False
        if self.layout.config.has_plug_ins:
            return False
        return not isinstance(self.experts, nn.ModuleList) and isinstance(self.activation(), Activation)

    def activation(self) -> AnyActivation:
        """That of stacked experts."""
        raise NotImplementedError

    def mark(self) -> Tensor:
        """A tensor by which a compiled operation finds this layer. Layers that are alike share their graph."""
        parameter = next(self.experts.parameters()) if self.layout.held_experts else self._spare_mark
        return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()

    def device_or(self, x: object) -> torch.device:
        """Where the experts are, or else `x`, since they need have no parameters."""
        parameter = next(self.experts.parameters(), None)
        if isinstance(parameter, DTensor) and parameter.is_cpu and parameter.device_mesh.device_type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())  # FSDP has offloaded it.
        return getattr(x if parameter is None else parameter, "device", _CPU)

    def before_dispatch(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """What travels in place of `x`."""
        return x

    def after_combine(self, out: Tensor, mask: Tensor | None) -> Tensor:
        """The routed output, from what has come back."""
        return out

    def checked_tokens(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """`x` as `[tokens, hidden]`, in the dtype that the experts compute in."""
        check_tokens(x, mask, self.hidden_size)
        if isinstance(x, DTensor):
            raise TypeError("x is a DTensor, but each rank must bring its own tokens: pass x.to_local()")
        check_dtype(x.dtype)
        dtype = compute_dtype(x)
        return dense_rows(x.reshape(x.shape[:-1].numel(), x.shape[-1]).to(dtype))

    def expert_modules(self) -> list[nn.Module]:
        """This rank's experts, if they are a list of modules."""
        assert isinstance(self.experts, nn.ModuleList)
        return [module for module in self.experts if module is not None]

    def checked_experts(self, tokens: Tensor) -> tuple[ExpertWeights, AnyActivation] | None:
        """This rank's stacked weights in the dtype of `tokens`, and the activation. None for a list of modules."""
        if isinstance(self.experts, nn.ModuleList):
            return None
        weights = self.stacked()
        if isinstance(weights.up, DTensor):
            if weights.up.device_mesh.mesh_dim_names != ("expert",):
                raise TypeError("the experts' weights are DTensors: shard experts with moe_comm.parallelize only")
            weights = weights.map(DTensor.to_local)  # type: ignore[arg-type]
        if weights.up.shape[0] != (held := self.layout.held_experts):
            raise ValueError(f"this rank should hold {held} experts, but holds {weights.up.shape[0]}")
        if held == 0:  # GEMMs need an expert. This one is all zeros, and leads gradients to the empty stacks.
            weights = weights.map(lambda stack: stack.sum(0, keepdim=True))
        return weights.for_tokens(tokens), self.activation()


def all_layers() -> list[ExpertLayer]:
    """Those in this process."""
    return list(_layers)


def spread_layers() -> list[ExpertLayer]:
    """Those in this process whose experts are spread over ranks."""
    return [layer for layer in _layers if layer.layout.ranks > 1]


def layer_marked_by(mark: Tensor) -> ExpertLayer | None:
    """The inverse of `ExpertLayer.mark`."""

    def matches(layer: ExpertLayer | None) -> bool:
        if layer is None or layer.dispatch.max_tokens is None or isinstance(layer.experts, nn.ModuleList):
            return False
        return (
            any(True for _ in layer.experts.parameters())
            and type(own := layer.mark()) is Tensor
            and own.data_ptr() == address
        )

    address = mark.data_ptr()
    if not matches(layer := _by_address.get(address)):  # FSDP gives one address to one layer after another.
        layer = next(filter(matches, _layers), None)
        if layer is not None:
            _by_address[address] = layer
    return layer


def _announce_new_parameters(layer: ExpertLayer, *_: object) -> None:
    if layer.on_new_parameters is not None:
        layer.on_new_parameters(layer)


def _accept_values(layer: ExpertLayer, *_: object) -> None:
    if layer.first_step is not None:
        layer.first_step.accept()
