"""The state and the checks that every expert-parallel layer has, whoever owns its router and its weights."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from .._compat.compiler import is_capturing
from .._compat.modules import ConvertibleModule
from .._util.autocast import compute_dtype
from ..comm.groups import HierarchicalGroup
from ..comm.topology import Topology
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import check_dtype
from ..dispatch.layout import Layout
from ..dispatch.planner import report_failure
from ..experts.stores.base import ExpertStore
from ..experts.stores.choice import store_of
from ..experts.stores.stack import StackStore
from ..experts.weights import AnyActivation, ExpertWeights, Stacked
from ..kernels import Activation, dense_rows
from ..kernels.packing import Packings
from ..routing.base import check_tokens
from ..routing.notes import UNKNOWN_SCORE, RouterNotes
from ..routing.router_loss import RouterLoss
from ..routing.routing import GivenRoutes
from .order import CallOrder
from .tally import Tally

#: Takes a layer's input and its mask, and returns its routes, or None to leave the choice to the router.
ChooseRoutes = Callable[[Tensor, Tensor | None], GivenRoutes | None]

_CPU = torch.device("cpu")
_layers: weakref.WeakSet["ExpertLayer"] = weakref.WeakSet()
_by_address: weakref.WeakValueDictionary[int, "ExpertLayer"] = weakref.WeakValueDictionary()


class LayerAudit:
    """What a layer knows of the audit of its model, which is in `parallel/audit.py`."""

    def before_call(self, layer: "ExpertLayer", trains: bool) -> None:
        """Is called outside any compiled graph, and may raise the flag of the layer's `order`."""
        raise NotImplementedError

    def after_flagged_call(self, layer: "ExpertLayer") -> None:
        """Is called if that flag is up when the call has succeeded."""
        raise NotImplementedError

    def after_load(self, layer: "ExpertLayer") -> None:
        raise NotImplementedError


class ExpertLayer(ConvertibleModule):
    """The base of `MoE`, and of the layers that serve the experts of transformers and torchtitan.

    A subclass says where its weights are, in `experts`, `stacked` and `activation`. All that depends on the form which
    those weights have taken is the business of `store`.
    """

    #: The module that holds every parameter that is sharded by expert, and no other.
    experts: nn.Module
    #: The store of the stacks. Whatever changes their form, such as FSDP, changes this too.
    store_type: type[ExpertStore] = StackStore
    #: The topology that `parallelize` has spread the experts over.
    spread_over: Topology | None = None
    #: Whether PEFT can put its wrappers in the place of `experts`.
    peft_may_wrap = False
    #: Whether the experts' module has its matrices as `[inputs, outputs]`, unless they are packed.
    is_transposed = False
    #: The formats of the two stacks, if they are packed.
    packings: Packings | None = None
    has_builtin_router = False
    #: Whether the layer makes each `Routing` itself, so that no hook can have edited it.
    makes_its_routing = False
    #: The function that turns the logits of a framework's router into its scores.
    framework_score = UNKNOWN_SCORE
    audit: LayerAudit | None = None
    #: The audit's sketches of the experts as the user chose them, by which it knows those that are meant to be copies.
    origins: Mapping[str, list[int]] = MappingProxyType({})
    #: Whether the latest state dict had every rank's experts. One rank's part may have been loaded on all of them.
    has_loaded_all_experts = True

    def __init__(self, num_experts: int, hidden_size: int | None, dispatch: DispatchConfig) -> None:
        super().__init__()
        if not isinstance(dispatch, DispatchConfig):
            raise TypeError(f"dispatch must be a moe_comm.DispatchConfig, not {type(dispatch).__name__}")
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.layout = Layout(num_experts, HierarchicalGroup(), dispatch)
        self.order = CallOrder()
        self.router_loss = RouterLoss()
        self.tally = Tally()
        self.label: str | None = None  # It stands for the layer's path in the model, where wrappers may change that.
        self.route_hooks: OrderedDict[int, None] = OrderedDict()  # It has an entry for each recording and replay.
        self.on_new_parameters: Callable[[ExpertLayer], None] | None = None
        self.register_load_state_dict_post_hook(_announce_new_parameters)
        self.register_load_state_dict_post_hook(_tell_audit)
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.route_hooks = OrderedDict()
        vars(self).setdefault("tally", Tally())  # An earlier release's pickle lacks it.
        _layers.add(self)

    @property
    def dispatch(self) -> DispatchConfig:
        """The options for how tokens travel."""
        return self.layout.config

    def set_layout(self, layout: Layout) -> None:
        layout.traffic.take_over(self.layout.traffic)
        self.layout = layout
        self.store.follow_layout()
        if not layout.held_experts:  # An empty stack has no address by which `mark` could tell the layer.
            device = self.device_or(None)
            self._spare_mark = torch.empty(1, device=_CPU if device.type == "meta" else device)

    @contextmanager
    def while_converting(self) -> Iterator[None]:
        yield
        _announce_new_parameters(self)

    # The weights

    @property
    def store(self) -> ExpertStore:
        """The owner of the experts' weights, in the form that they have now."""
        return store_of(self)

    @property
    def block(self) -> nn.Module | None:
        """The parent of `experts`, if the layer lives inside its experts and not around them."""
        return None

    def follow_wrapper(self, parent: nn.Module, name: str) -> None:
        """Is called before one of PEFT's wrappers of the experts becomes `parent`'s child `name`."""

    def stacked(self) -> ExpertWeights:
        """Returns the stacks as the experts' module has them. A store that gives no stacks never asks."""
        raise NotImplementedError

    def activation(self) -> AnyActivation:
        """Returns the activation between the two stacks."""
        raise NotImplementedError

    def mark(self) -> Tensor:
        """Returns a tensor by which a compiled operation finds this layer. Layers that are alike share their graph."""
        return store_of(self).mark() if self.layout.held_experts else self._spare_mark.detach()

    def device_or(self, x: object) -> torch.device:
        """Returns the experts' device, or that of `x` if they have no parameters."""
        return store_of(self).device() or getattr(x, "device", _CPU)

    # The router

    def shared_with_recomputation(self) -> str | None:
        """Names any state that a recomputation reads, and that another forward pass changes."""
        return None

    def watch_routes(self, model: nn.Module, note: Callable[[Tensor], None]) -> list[RemovableHandle]:
        """Has `note` called with the expert ids of each forward pass."""
        self._refuse_routes()

    def steer_routes(self, model: nn.Module, choose: ChooseRoutes) -> list[RemovableHandle]:
        """Has the router take the routes that `choose` gives."""
        self._refuse_routes()

    def router_sizes(self, model: nn.Module) -> tuple[int, int | None]:
        """Returns how many choices the router has, and how many it takes for a token if it says so."""
        self._refuse_routes()

    def announce_route_hooks(self) -> RemovableHandle:
        """Keeps the layer out of compiled graphs until the handle is removed, since those miss hooks that are new."""
        handle = RemovableHandle(self.route_hooks)
        self.route_hooks[handle.id] = None
        return handle

    def has_route_hooks(self) -> bool:
        return len(self.route_hooks) > 0  # The compiler guards on a dict's length, but not on its truth.

    def _refuse_routes(self) -> NoReturn:
        raise TypeError(
            f"{self.layout.name} is routed by its framework, so its routes cannot be recorded or replayed here"
        )

    def framework_router(self, model: nn.Module) -> tuple[Tensor, Tensor | None] | None:
        """Returns the load of a framework's router since the last `update_routers`, and any correction bias."""
        return None

    def watch_framework(self, model: nn.Module) -> None:
        """Hooks what is still unwatched of a framework's router and its loss, for `routing_health`."""

    # What a forward pass asks for

    def begin_tally(self, notes: RouterNotes | None, device: torch.device) -> RouterNotes | None:
        """Is called before an eager call sends anything. Returns the notes for `tally.note`, if the call counts."""
        logits = self.take_framework_logits()
        is_seen = self.training and not is_capturing(device)  # The replays of a CUDA graph cannot be counted.
        if not self.tally.begin_call(self.layout, is_seen, torch.is_grad_enabled()) or notes is None:
            return None
        if logits is None or (notes.counted is not None and len(notes.counted) != len(logits)):
            return notes
        return notes._replace(logits=logits, score=self.framework_score)

    def take_framework_logits(self) -> Tensor | None:
        """Returns the logits that a framework's router has just given for this call, and lets go of them."""
        return None

    def compiles_whole(self) -> bool:
        """Returns whether this call is being compiled, and can be part of the graph."""
        if not torch.compiler.is_compiling() or self.has_route_hooks():
            return False
        config = self.layout.config
        if config.max_tokens is None or config.has_plug_ins or self.layout.meter is not None:
            return False
        return store_of(self).gives_stacks and isinstance(self.activation(), Activation)

    @torch.compiler.disable
    def report_failure(self, failure: Exception, x: object) -> NoReturn:
        """Raises `failure`, and has the other ranks raise too."""
        turn = self.order.next_turn(self.layout, self.device_or(x))
        turn.adapters = self.store.adapters_in_use()
        if turn.is_replayed:  # In a recomputation, the other ranks are not waiting for this one's counts.
            raise failure
        report_failure(self.layout, turn, failure, turn.device)

    def before_dispatch(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the rows that travel in place of `x`."""
        return x

    def after_combine(self, out: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the routed output, given the sums that have come back."""
        return out

    def checked_tokens(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Returns `x` as `[tokens, hidden]`, in the dtype that the experts compute in."""
        check_tokens(x, mask, self.hidden_size)
        if isinstance(x, DTensor):
            raise TypeError("x is a DTensor, but each rank must bring its own tokens: pass x.to_local()")
        check_dtype(x.dtype)
        tokens, dtype = x.flatten(0, -2) if x.dim() > 1 else x[None], compute_dtype(x)
        return dense_rows(tokens if dtype == x.dtype else tokens.to(dtype))

    def checked_experts(self, tokens: Tensor) -> Stacked | None:
        """Returns this rank's stacks in the dtype of `tokens`, and the activation, or None for `expert_modules`."""
        return store_of(self).for_pass(tokens)

    def expert_modules(self) -> list[nn.Module]:
        """Returns this rank's experts, if they are modules that the pass must call."""
        return store_of(self).modules()


def all_layers() -> list[ExpertLayer]:
    """Returns the layers in this process."""
    return list(_layers)


def spread_layers() -> list[ExpertLayer]:
    """Returns the layers in this process whose experts are spread over several ranks."""
    return [layer for layer in _layers if layer.layout.ranks > 1]


def layer_marked_by(mark: Tensor) -> ExpertLayer | None:
    """Returns the layer whose `mark()` gave `mark`, if it is still alive."""
    address = mark.data_ptr()
    known = _by_address.get(address)
    if known is not None and _is_at(known, address):  # FSDP gives one address to one layer after another.
        return known
    for layer in _layers:
        if _is_at(layer, address):
            _by_address[address] = layer
            return layer
    return None


def _is_at(layer: ExpertLayer, address: int) -> bool:
    if layer.layout.config.max_tokens is None or next(layer.experts.parameters(), None) is None:
        return False
    if not store_of(layer).gives_stacks:
        return False
    mark = layer.mark()
    return type(mark) is Tensor and mark.data_ptr() == address


def _announce_new_parameters(layer: ExpertLayer, *_: object) -> None:
    if layer.on_new_parameters is not None:
        layer.on_new_parameters(layer)


def _tell_audit(layer: ExpertLayer, *_: object) -> None:
    if layer.audit is not None:
        layer.audit.after_load(layer)
