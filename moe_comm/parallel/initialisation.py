"""Giving values to a model that was built on the meta device."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.model_initialisers import hosts_initialiser, is_transformers_model
from .._compat.modules import WRAPPER_NAMES, initialiser_of
from .._util.random_draws import own_random_state
from .._util.validation import require_callable
from .discovery import layers, parallelism_of, plain_name, stages, topology_of
from .gathering import own_part
from .init_functions import Call, run_calls
from .sharding import equalise

_DRAWN = "_moe_comm_drawn_for_ddp"


class _Drawn(NamedTuple):
    seed: int  # for init functions
    names: set[str]  # of the tensors that were on the meta device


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
            if not drawn.names and (drawn := vars(inner).get(_DRAWN)) is None:  # type: ignore[assignment]
                raise ValueError("init fills only tensors that are on the meta device, and this model has none")
            _run(inner, drawn, device, lambda module, _: functools.partial(init, module))
    _finish(inner, drawn)
    return model


def materialize_for_ddp(model: nn.Module, device: torch.device) -> None:
    """DDP cannot wrap a model that has no values. A `materialize` that follows can still apply its `init`."""
    with torch.no_grad():
        drawn = vars(model)[_DRAWN] = _draw_defaults(model, device, has_init=False)
    _finish(model, drawn)


def _walk(
    module: nn.Module, name: str = "", host: nn.Module | None = None
) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """Children first, and without wrappers. Each comes with the innermost transformers model that it is in."""
    host, children = module if is_transformers_model(module) else host, dict(module.named_children())
    for key, child in children.items():
        yield from _walk(child, f"{name}.{key}".lstrip("."), host)
    if children.keys().isdisjoint(WRAPPER_NAMES):
        yield plain_name(name), module, host


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _draw_defaults(model: nn.Module, device: torch.device, *, has_init: bool) -> _Drawn:
    pending: dict[nn.Module, dict[str, Tensor]] = {}  # Found before tied tensors get values.
    for name, module, host in _walk(model):
        if tensors := _meta_tensors(module):
            if not (has_init or initialiser_of(module) or hosts_initialiser(module, host, device)):
                raise ValueError(
                    f"{name}.{next(iter(tensors))} is on the meta device, but ".lstrip(".")
                    + f"{type(module).__name__} has no reset_parameters() to give it values: add one, or give init= to "
                    "materialize. For DDP, do that between parallelize(data_parallel=None) and a second parallelize"
                )
            pending[module] = tensors
    with own_random_state(device):  # Only looked at, so that the draws below do not depend on it.
        seed = int(torch.randint(2**30, (), device="cpu"))
    if (topology := topology_of(model)) is not None:  # DDP would not copy rank 0's values a second time.
        seed = topology.stage.flat.gather_objects(seed)[0]
    drawn = _Drawn(seed, {name for name, tensor in _tensors(model).items() if tensor.is_meta})

    def lacks_values(module: nn.Module) -> bool:
        return any(part in pending for part in module.modules())

    # A rank that holds none of a list must draw its seed all the same.
    drawing = (own for own in layers(model) if lacks_values(own.experts if own.layout.held_experts else own))
    expert_lists = {layer.experts for layer in drawing if isinstance(layer.experts, nn.ModuleList)}

    def fill(module: nn.Module) -> None:
        if module in expert_lists:
            # A rank has its own experts only, so one stream of numbers would give all ranks the same ones.
            seed = int(torch.randint(2**30, (), device="cpu"))
            for number, expert in module.named_children():
                with own_random_state(device) as reseed:
                    reseed(seed + int(number))
                    fill(expert)
        else:
            for child in module.children():
                fill(child)
        if module in pending:
            _fill(module, pending.pop(module), device)

    fill(model)
    _run(model, drawn, device, lambda module, host: hosts_initialiser(module, host, device))
    return drawn


def _run(
    model: nn.Module,
    drawn: _Drawn,
    device: torch.device,
    function_for: Callable[[nn.Module, nn.Module | None], Callable[[], object] | None],
) -> None:
    before = dict(model.named_parameters())
    writable = {tensor for name, tensor in _tensors(model).items() if name in drawn.names}
    calls: list[Call] = [
        (name, function)
        for name, module, host in _walk(model)
        if (function := function_for(module, host)) and not writable.isdisjoint(_tensors(module).values())
    ]
    if not calls:
        return
    run_calls(model, calls, writable, drawn.seed, device)
    torch.rand((), device="cpu")  # The next model is to get another seed.
    if replaced := [name for name, own in model.named_parameters() if before.get(name) is not own]:
        raise ValueError(f"init must fill tensors in place, but has replaced {replaced[0]}")


def _finish(model: nn.Module, drawn: _Drawn) -> None:
    filled = {tensor: name for name, tensor in _tensors(model).items() if name in drawn.names}
    for layer in layers(model):
        parallelism = parallelism_of(layer)
        if parallelism and parallelism.averager and not filled.keys().isdisjoint(layer.experts.parameters()):
            equalise(layer, parallelism.topology)
            parallelism.averager.watch(layer)
    if missed := [name for t, name in filled.items() if (t.to_local() if isinstance(t, DTensor) else t).isnan().any()]:
        warnings.warn(
            f"nothing has given values to {', '.join(missed[:3])}: fill them in init, or load them", stacklevel=3
        )


def _meta_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in own if tensor.is_meta}


def _fill(module: nn.Module, tensors: dict[str, Tensor], device: torch.device) -> None:
    for tensor in tensors.values():
        if tensor.is_meta:  # In place, so that ties between modules hold, and FSDP still knows its parameters.
            real = torch.empty_like(tensor, device=device).fill_(_unset(tensor))
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)
    if (reset := initialiser_of(module)) is None:
        return
    draws_whole = not hasattr(module, "local_experts")  # Experts draw their own, and only those.
    sharded = {name: t for name, t in tensors.items() if draws_whole and isinstance(t, DTensor)}
    for name, tensor in sharded.items():
        setattr(module, name, nn.Parameter(torch.full(tensor.shape, _unset(tensor), dtype=tensor.dtype, device=device)))
    reset()
    for name, tensor in sharded.items():
        whole = getattr(module, name).detach()
        tensor.to_local().copy_(own_part(whole, tensor, by_expert=False))
        setattr(module, name, tensor)


def _unset(tensor: Tensor) -> float:
    return torch.nan if tensor.is_floating_point() else 0
