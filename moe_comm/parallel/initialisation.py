"""Giving values to a model that was built on the meta device."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.model_initialisers import framework_initialiser, is_transformers_model
from .._compat.modules import WRAPPER_NAMES, initialiser_of
from .._util.dtensors import local_shard, shard_like
from .._util.random_draws import own_random_state
from .._util.validation import require_callable
from .discovery import layers, parallelism_of, plain_name, stages, topology_of
from .init_functions import Call, run_calls
from .sharding import equalise

_DRAWN = "_moe_comm_drawn_for_ddp"


class _Drawn(NamedTuple):
    """What an init function needs to know of the default values that were drawn before it."""

    seed: int  # the seed for init functions
    names: set[str]  # the names of the tensors that were on the meta device


def materialize(
    model: nn.Module, device: torch.device | str, init: Callable[[nn.Module], object] | None = None
) -> nn.Module:
    """Allocates this rank's part of each meta tensor, and gives it values. Every rank calls it.

    Each module's `reset_parameters` runs first, then the initialisation of a transformers or torchtitan model, and then
    `init`. One seed gives the same model under every layout. Tensors that had values keep them.

    Args:
        model: A module that was built on the meta device, usually after `parallelize`.
        device: The device to allocate the tensors on.
        init: A function that fills a module's tensors in place. It is called with each module, children first, as by
            `Module.apply`. It sees sharded tensors whole, and stacked experts one at a time, so it may be called
            several times with the same module.

    Returns:
        `model`, changed in place.

    Raises:
        ValueError: If nothing could give a meta tensor values, or if `init` is given but the model was not built on the
            meta device. Nothing has changed by then. It is also raised afterwards, if `init` has replaced a parameter.
    """
    require_callable(init=init)
    inner, device = stages(model)[0], torch.device(device)
    with torch.no_grad():
        drawn = _draw_defaults(inner, device, has_init=init is not None)
        if init is not None:
            if not drawn.names:
                drawn = vars(inner).get(_DRAWN, drawn)  # `parallelize` may have drawn defaults for DDP.
            if not drawn.names:
                raise ValueError("init fills only tensors that are on the meta device, and this model has none")
            _run(inner, drawn, device, lambda module, _: functools.partial(init, module))
    _finish(inner, drawn)
    return model


def materialize_for_ddp(model: nn.Module, device: torch.device) -> None:
    """Draws default values, without which DDP cannot wrap a model. A later `materialize` can still apply `init`."""
    with torch.no_grad():
        drawn = vars(model)[_DRAWN] = _draw_defaults(model, device, has_init=False)
    _finish(model, drawn)


def _walk(
    module: nn.Module, name: str = "", outer_model: nn.Module | None = None
) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """Yields each module but the wrappers, children first, with its name and the innermost transformers model."""
    if is_transformers_model(module):
        outer_model = module
    children = dict(module.named_children())
    for key, child in children.items():
        yield from _walk(child, f"{name}.{key}".lstrip("."), outer_model)
    if children.keys().isdisjoint(WRAPPER_NAMES):
        yield plain_name(name), module, outer_model


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _draw_defaults(model: nn.Module, device: torch.device, *, has_init: bool) -> _Drawn:
    """Allocates the meta tensors, and runs each module's `reset_parameters` and its framework's initialisation."""
    pending = _pending_tensors(model, device, has_init=has_init)
    with own_random_state(device):  # The seed is only looked at, so that the draws below do not depend on it.
        seed = int(torch.randint(2**30, (), device="cpu"))
    if (topology := topology_of(model)) is not None:  # DDP would not copy rank 0's values a second time.
        seed = topology.stage.flat.gather_objects(seed)[0]
    drawn = _Drawn(seed, {name for name, tensor in _tensors(model).items() if tensor.is_meta})

    stores = {}
    for layer in layers(model):
        # A rank that holds no experts goes by the rest of the layer, since it must draw what the other ranks draw.
        telling = layer.experts if layer.layout.held_experts else layer
        if any(module in pending for module in telling.modules()):
            stores[layer.experts] = layer.store

    def fill(module: nn.Module) -> None:
        if module in stores:
            stores[module].draw(fill, device)
        else:
            for child in module.children():
                fill(child)
        if module in pending:
            _fill(module, pending.pop(module), device)

    fill(model)
    _run(model, drawn, device, lambda module, outer_model: framework_initialiser(module, outer_model, device))
    return drawn


def _pending_tensors(model: nn.Module, device: torch.device, *, has_init: bool) -> dict[nn.Module, dict[str, Tensor]]:
    """Returns each module's meta tensors. They are all found first, since modules may share a tensor."""
    pending = {}
    for name, module, outer_model in _walk(model):
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        on_meta = {key: tensor for key, tensor in tensors if tensor.is_meta}
        if not on_meta:
            continue
        if not (has_init or initialiser_of(module) or framework_initialiser(module, outer_model, device)):
            first = f"{name}.{next(iter(on_meta))}".lstrip(".")
            raise ValueError(
                f"{first} is on the meta device, but {type(module).__name__} has no reset_parameters() to give it "
                "values: add one, or give init= to materialize. For DDP, do that between "
                "parallelize(data_parallel=None) and a second parallelize"
            )
        pending[module] = on_meta
    return pending


def _run(
    model: nn.Module,
    drawn: _Drawn,
    device: torch.device,
    function_for: Callable[[nn.Module, nn.Module | None], Callable[[], object] | None],
) -> None:
    """Runs the init function that `function_for` gives for each module that was on the meta device."""
    before = dict(model.named_parameters())
    writable = {tensor for name, tensor in _tensors(model).items() if name in drawn.names}
    calls = []
    for name, module, outer_model in _walk(model):
        function = function_for(module, outer_model)
        if function is not None and not writable.isdisjoint(_tensors(module).values()):
            calls.append(Call(name, function))
    if not calls:
        return
    run_calls(model, calls, writable, drawn.seed, device)
    torch.rand((), device="cpu")  # This moves the generator on, so that the next model gets another seed.
    if replaced := [name for name, parameter in model.named_parameters() if before.get(name) is not parameter]:
        raise ValueError(f"init must fill tensors in place, but has replaced {replaced[0]}")


def _finish(model: nn.Module, drawn: _Drawn) -> None:
    """Makes the replicas of the new experts equal, and warns of tensors that still have no values."""
    filled = {tensor: name for name, tensor in _tensors(model).items() if name in drawn.names}
    for layer in layers(model):
        parallelism = parallelism_of(layer)
        if parallelism is None or filled.keys().isdisjoint(layer.experts.parameters()):
            continue
        if parallelism.averager or layer.layout.has_redundant_experts:
            equalise(layer, parallelism.topology)
        if parallelism.averager:
            parallelism.averager.watch(layer)
    if missed := [name for tensor, name in filled.items() if local_shard(tensor).isnan().any()]:
        warnings.warn(
            f"nothing has given values to {', '.join(missed[:3])}: fill them in init, or load them", stacklevel=3
        )


def _fill(module: nn.Module, tensors: dict[str, Tensor], device: torch.device) -> None:
    """Allocates `module`'s own meta `tensors`, and runs its `reset_parameters`."""
    for tensor in tensors.values():
        if tensor.is_meta:
            real = torch.empty_like(tensor, device=device).fill_(_unset(tensor))
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            # A swap keeps the ties between modules, and FSDP still knows its parameters.
            torch.utils.swap_tensors(tensor, real)
    if (reset := initialiser_of(module)) is None:
        return
    if hasattr(module, "local_experts"):  # Such a module knows its layout, and draws only this rank's experts.
        reset()
        return
    sharded = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    for name, tensor in sharded.items():
        setattr(module, name, nn.Parameter(torch.full(tensor.shape, _unset(tensor), dtype=tensor.dtype, device=device)))
    reset()
    for name, tensor in sharded.items():
        tensor.to_local().copy_(shard_like(getattr(module, name).detach(), tensor))
        setattr(module, name, tensor)


def _unset(tensor: Tensor) -> float:
    """Returns the value that shows that nothing has filled `tensor`, as far as its dtype has one."""
    return torch.nan if tensor.is_floating_point() else 0
