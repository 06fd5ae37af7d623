"""What the rest of the package may ask of a layer's expert weights, whatever form they take."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..._util.dtensors import local_shard
from ...comm.groups import Group
from ...comm.topology import Topology
from ...dispatch.layout import Layout
from ...kernels.packing import Packings
from ..weights import AnyActivation, ExpertWeights, Factors, Projection, Stacked

#: An optimizer's state for one parameter.
State = dict[str, Any]


class Owner(Protocol):
    """The layer that a store serves. `ExpertLayer` describes these members."""

    layout: Layout
    spread_over: Topology | None
    store_type: type["ExpertStore"]
    peft_may_wrap: bool
    is_transposed: bool
    packings: Packings | None

    @property
    def experts(self) -> nn.Module: ...

    @property
    def block(self) -> nn.Module | None: ...

    def stacked(self) -> ExpertWeights: ...

    def activation(self) -> AnyActivation: ...


class ExpertStore:
    """A view of a layer's expert weights in one form.

    A store has no state, and is made anew each time that it is asked for, since PEFT and FSDP change the form without
    telling the layer. Do not keep one across a change of the layout.

    One layer may have parameters of several forms, as with LoRA under FSDP. So a method that takes a parameter, or a
    tensor that is laid out like one, is called on the store that `of` or `by_parameter` gives for that parameter.

    The defaults suit weights that stay on their rank, and that a state dict can show as they are.
    """

    #: Whether the weights reach the GEMMs as stacks. Only then can they be lent, or be part of a compiled graph.
    gives_stacks = True
    #: The dimension along which a parameter that holds several experts runs over them.
    expert_dimension = 0

    def __init__(self, layer: Owner, module: nn.Module) -> None:
        self.layer = layer
        self.module = module
        self.layout = layer.layout

    def of(self, parameter: Tensor) -> "ExpertStore":
        """Returns the store that owns `parameter`."""
        return self

    def by_parameter(self) -> dict[nn.Parameter, "ExpertStore"]:
        """Returns each of the experts' parameters with the store that owns it."""
        return {parameter: self.of(parameter) for parameter in self.module.parameters()}

    # Computing

    def for_pass(self, tokens: Tensor) -> Stacked | None:
        """Returns this rank's stacks in the dtype of `tokens`, and the activation, or None without `gives_stacks`."""
        weights = self.layer.stacked()
        if isinstance(weights.up, DTensor):
            weights = self.local_stacks(weights)
        held = self.layout.held_experts
        if weights.up.shape[0] != held:
            raise ValueError(f"this rank should hold {held} experts, but holds {weights.up.shape[0]}")
        if held == 0:  # GEMMs need an expert. This one is all zeros, and leads gradients to the empty stacks.
            weights = weights.map(lambda stack: stack.sum(0, keepdim=True, dtype=stack.dtype))
        return Stacked(weights.for_tokens(tokens), self.layer.activation(), self.layer.packings)

    def factors(self, projection: Projection, dtype: torch.dtype) -> Factors | None:
        """Returns what the adapters in use add to this rank's experts, or None if there are none. It is local."""
        return None

    def adapters_in_use(self) -> str:
        """Names the adapters of which `factors` are made, in words that must be the same on all ranks."""
        return ""

    def local_stacks(self, weights: ExpertWeights) -> ExpertWeights:
        """Returns plain tensors for `weights`, which have reached a pass as DTensors."""
        raise TypeError("the experts' weights are DTensors: shard experts with moe_comm.parallelize only")

    def modules(self) -> list[nn.Module]:
        """Returns the modules that a pass calls if it gets no stacks, one for each of this rank's experts."""
        return []

    def mark(self) -> Tensor:
        """Returns a plain tensor that lies where this rank's first parameter does."""
        return local_shard(next(self.module.parameters())).detach()

    def device(self) -> torch.device | None:
        """Returns the device that the experts compute on, or None if they have no parameters."""
        parameter = next(self.module.parameters(), None)
        if isinstance(parameter, DTensor) and parameter.is_cpu and parameter.device_mesh.device_type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())  # FSDP has offloaded the parameter.
        return None if parameter is None else parameter.device

    # Describing

    @property
    def state_owner(self) -> nn.Module:
        """A module whose state dict will hold the experts, however they are wrapped later."""
        block = self.layer.block
        return self.module if block is None else block

    @property
    def hidden_parts(self) -> int:
        """The number of different parts that ranks hold of a parameter, beyond those that its type shows."""
        return self.layout.ranks

    def plain_tensors(self) -> list[Tensor]:
        """Returns the parameters and buffers that other tools would take for replicas, as nothing marks them."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        return [tensor for tensor in tensors if not isinstance(tensor, DTensor)]

    def parameters_over_experts(self) -> list[nn.Parameter]:
        """Returns the parameters that each hold values of several experts."""
        return list(self.module.parameters())

    def per_expert(self, size_of: Callable[[Tensor], int]) -> int:
        """Returns one expert's share of the sum of `size_of` over the parameters."""
        return int(sum(Fraction(size_of(p), max(self._experts_in(p), 1)) for p in self.module.parameters()))

    def _experts_in(self, parameter: Tensor) -> int:
        return self.layout.used_slots if isinstance(parameter, DTensor) else self.layout.held_experts

    def values_elsewhere(self, only_trainable: bool) -> int:
        """Returns how many more values the parameters have in a single process than their shapes show here."""
        held, experts, missing = self.layout.held_experts, self.layout.num_experts, 0
        for parameter in self.module.parameters():
            if only_trainable and not parameter.requires_grad:
                continue
            if isinstance(parameter, DTensor):  # Its shape has each instance of a redundant expert.
                missing -= parameter.numel() // self.layout.used_slots * (self.layout.used_slots - experts)
            else:
                missing += self.of(parameter).values_of_one_expert(parameter) * (experts - held)
        return missing if only_trainable else missing + experts * self.values_beyond_bytes()

    def values_beyond_bytes(self) -> int:
        """Returns how many more values one expert has than its packed stacks have bytes."""
        return sum(packing.rows * packing.columns - packing.nbytes for packing in self.layer.packings or ())

    def values_of_one_expert(self, parameter: Tensor) -> int:
        """Returns how many values each expert has in the plain `parameter`."""
        held = self.layout.held_experts
        return parameter.numel() // held if held else parameter.shape[1:].numel()

    def transposed_stacks(self) -> list[nn.Parameter]:
        """Returns the stacks whose matrices are `[inputs, outputs]`, as those of some transformers models are."""
        return [stack for stack in self.module.parameters() if self.layer.is_transposed and stack.dim() == 3]

    def settings(self) -> dict[str, object]:
        """Returns the facts about the parameters on which all ranks must agree."""
        is_even = self.layout.num_experts % self.layout.ranks == 0
        settings: dict[str, object] = {}
        for name, parameter in self.module.named_parameters("experts"):
            settings[f"{name}.dtype"] = parameter.dtype
            settings[f"{name}.shape"] = tuple(parameter.shape) if is_even else None
            settings[f"{name}.requires_grad"] = parameter.requires_grad
        return settings

    def values_by_name(self, *, of_gradients: bool = False) -> dict[str, Sequence[Tensor]]:
        """Returns what this rank holds of each of its experts, or of their gradients, by the parameters' names."""
        if not self.layout.held_experts:
            return {}
        values = {}
        for name, parameter in self.module.named_parameters():
            tensor = parameter.grad if of_gradients else parameter
            if tensor is not None:
                values[name] = self.of(parameter).by_expert(tensor.detach())
        return values

    # Converting a parameter, its gradient or its optimizer state

    def by_expert(self, tensor: Tensor) -> Sequence[Tensor]:
        """Returns a view of `tensor` for each expert of which this rank holds values in it."""
        raise NotImplementedError

    def stacked_ids(self, parameter: Tensor) -> Sequence[int] | None:
        """Returns the experts of which this rank holds values, if `parameter` has one at each of its first indices."""
        return None

    def converts(self) -> bool:
        """Returns whether `whole` and `local` have anything to do."""
        return False

    def whole(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` as state dicts show it, which is the same under every layout. It may be a collective."""
        return tensor

    def whole_is_collective(self, parameter: Tensor) -> bool:
        """Returns whether `whole` is a collective for `parameter`, and for tensors that are laid out like it."""
        return False

    @property
    def converting_group(self) -> Group:
        """The ranks that take part if `whole` or `local` is a collective."""
        return self.layout.hierarchy.flat

    def local(self, whole: Tensor) -> Tensor:
        """Returns what this rank keeps of `whole`. It undoes `whole`, and may be a collective."""
        return whole

    def is_whole(self, value: Tensor, parameter: Tensor) -> bool:
        """Returns whether `value` must go through `local` before it can be loaded into `parameter`."""
        return False

    def may_be_in_slot_order(self, value: object) -> bool:
        """Returns whether `value` looks like all experts, but may have them in the order of the ranks that hold them.

        That is so for a copy of a parameter that FSDP has sharded under a placement.
        """
        return False

    def check_order(self, name: str, value: object, parameter: Tensor) -> None:
        """Raises if `value`, which is about to be loaded, does not show in which order it has the experts."""
        if isinstance(value, Tensor) and self.may_be_in_slot_order(value) and self.is_whole(value, parameter):
            raise ValueError(
                f"{self.layout.name} has a placement, and {name} does not show in which order it has the experts, "
                "since it is a copy of a parameter or of a state dict without a placement: load whole tensors or "
                "what state_dict() gives, and put copies of the parameters back with copy_"
            )

    def in_published_shape(self, whole: Tensor) -> Tensor:
        """Returns the plain tensor `whole` in the shape that its parameter has in a single process."""
        return whole

    def whole_state(self, state: State, parameter: Tensor) -> State:
        """Returns those values of `parameter`'s optimizer `state` that `whole` converts, converted."""
        return {}

    def local_state(self, state: State, parameter: Tensor) -> State:
        """Returns all of `parameter`'s optimizer `state`, with this rank's part of each value that is whole."""
        return state

    def empty_state(self, parameter: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor | None:
        """Returns a place to read whole optimizer state of `size` into, or None if `local` would not convert it."""
        return None

    def check_state(self, optimizer: Optimizer, parameter: Tensor) -> None:
        """Raises if `optimizer` has state for `parameter` that could not follow the experts to another layout."""

    # Changing the layout

    def check_layout(self, layout: Layout) -> None:
        """Raises if the experts cannot be spread as `layout` says."""

    def follow_layout(self) -> None:
        """Tells the experts' module of the layer's new layout."""

    def is_on_all_ranks(self) -> bool:
        """Returns whether every rank will have a parameter in its state dict. Ask before `keep_local`."""
        return True

    def keep_local(self) -> None:
        """Drops the other ranks' experts. The weights must still be whole, and the layer must have its new layout."""
        for parameter, store in self.by_parameter().items():
            if store.converts():
                replace_data(parameter, store.local(parameter.detach()))

    def equalise_redundant(self, parameter: Tensor) -> None:
        """Gives all instances of a redundant expert the same values in `parameter`. It is a collective."""

    def check_move(self, parameter: Tensor, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        """Raises if `parameter` or its optimizer state cannot change ranks as `layout` says."""
        for optimizer in optimizers:
            self.check_state(optimizer, parameter)

    def move(self, parameter: nn.Parameter, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        """Sends `parameter`, its gradient and its optimizer state to their ranks under `layout`. It is a collective."""
        raise ValueError(f"{layout.name}: these experts cannot change ranks")

    def check_new_adapter(self) -> None:
        """Raises if LoRA cannot be added to a parameter any more."""

    def draw(self, fill: Callable[[nn.Module], None], device: torch.device) -> None:
        """Calls `fill` with each child of the experts' module, so that the values do not depend on the layout."""
        for child in self.module.children():
            fill(child)

    # FSDP

    @property
    def fsdp_unit(self) -> nn.Module:
        """The smallest module whose forward spans every use of the weights."""
        return cast(nn.Module, self.layer) if self.layer.block is None else self.module

    def fsdp_cannot_shard(self) -> list[nn.Parameter]:
        """Returns the parameters that must stay plain tensors, and are averaged as under DDP."""
        return []

    def check_fsdp(self, layout: Layout, replicas: int) -> None:
        """Raises if FSDP could not shard the experts over `replicas` ranks, once they are spread as `layout` says."""

    def prepare_for_fsdp(self, mesh: DeviceMesh) -> None:
        """Puts the parameters into the form that FSDP takes. `mesh` is that of the expert-parallel group."""

    def fsdp_dimension(self, parameter: Tensor, replicas: int) -> int:
        """Returns the first dimension that divides evenly, since a rank may hold fewer experts than it has replicas."""
        sizes = local_shard(parameter).shape
        return next((dim for dim, size in enumerate(sizes) if size % replicas == 0), 0)


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Changes `parameter` in place, so that optimizers and hooks still know it."""
    parameter.grad = None
    # A graph that is still alive holds a gradient accumulator for the old shape. A change of dtype discards it.
    other_dtype = torch.float32 if data.dtype == torch.float64 else torch.float64
    parameter.data = data.new_empty(0, dtype=other_dtype)
    parameter.data = data
