"""Turns a dense model's MLPs into MoE layers that start out computing the same function."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..dispatch.config import DispatchConfig
from ..experts.modules import ACTIVATIONS, Experts
from ..layer.model_calls import watch_calls_of
from ..layer.moe import MoE
from ..routing.top_k import TopKRouter
from .activations import known_activation
from .conversion import without_hub_kernels
from .methods import adapt_methods
from .padding import mask_layer, pass_masks_down

M = TypeVar("M", bound=nn.Module)


class _Form(NamedTuple):
    """The names of the parts of an MLP that can become stacked experts."""

    ups: tuple[str, ...]
    activation: str
    down: str

    def fits(self, mlp: nn.Module) -> bool:
        return all(hasattr(mlp, part) for part in (*self.ups, self.activation, self.down))


_FORMS = (
    _Form(("gate_proj", "up_proj"), "act_fn", "down_proj"),
    _Form(("c_fc",), "act", "c_proj"),
    _Form(("fc1",), "activation_fn", "fc2"),
    _Form(("dense_h_to_4h",), "act", "dense_4h_to_h"),
)


def upcycle(
    model: M,
    num_experts: int,
    top_k: int,
    *,
    mlps: Collection[str] | None = None,
    dispatch: DispatchConfig = DispatchConfig(),
    **router_options: Any,
) -> M:
    """Replaces each MLP of a dense model by an MoE layer whose experts are copies of that MLP.

    Args:
        model: A transformers model.
        num_experts, top_k: The number of experts in each new layer, and the number that a token uses.
        mlps: The names of the modules to replace. By default, all that are called `mlp`.
        dispatch: The dispatch options, as a `DispatchConfig`.
        router_options: Further arguments for each layer's `TopKRouter`.

    Returns:
        `model`, changed in place. It computes what it did before, since each token's router weights sum to 1.

    Raises:
        ValueError: If a name is not in the model, if a module has experts already, or if a router option is wrong.
    """
    modules = dict(model.named_modules())
    names = [name for name in modules if name.rpartition(".")[2] == "mlp"] if mlps is None else list(mlps)
    if not names or not set(names) <= set(modules):
        missing = sorted(set(names) - set(modules)) or "mlp"
        raise ValueError(f"{type(model).__name__} has no module called {missing}: name its MLPs with mlps=[...]")
    for name in names:
        if any(hasattr(part, "experts") for part in modules[name].modules()):
            raise ValueError(f"{name} has experts already: use moe_comm.hf.convert, or name dense MLPs with mlps=")
    if any(parameter.is_meta for name in names for parameter in modules[name].parameters()):
        raise ValueError("upcycling copies the MLPs' values, but they are on the meta device: load the model first")
    hidden = model.config.get_text_config().hidden_size  # type: ignore[union-attr, operator]
    options = {"normalize": True, **router_options}
    routers = [TopKRouter(hidden, num_experts, top_k, **options) for _ in names]
    without_hub_kernels(model)
    readers = pass_masks_down(model, names)
    for name, router in zip(names, routers, strict=True):
        mlp = modules.pop(name)
        weight = next(mlp.parameters())
        training = mlp.training
        experts, dropout = _experts_like(mlp, num_experts)
        layer = MoE(router.to(weight.device, weight.dtype), experts, dispatch=dispatch)
        mask_layer(layer, readers[name])
        replacement = layer if dropout is None else nn.Sequential(OrderedDict(moe=layer, dropout=dropout))
        model.set_submodule(name, replacement.train(training))
    watch_calls_of(model)
    adapt_methods(model)
    return model


def _experts_like(mlp: nn.Module, count: int) -> tuple[Experts | list[nn.Module], nn.Module | None]:
    """Returns `count` experts that compute what `mlp` does, and any dropout that must follow them."""
    stacked = _stacked(mlp, count)
    if stacked is None:
        return [copy.deepcopy(mlp) for _ in range(count)], None
    return stacked, next((part for part in mlp.children() if isinstance(part, nn.Dropout) and part.p > 0), None)


@torch.no_grad()
def _stacked(mlp: nn.Module, count: int) -> Experts | None:
    """Returns built-in experts that compute what `mlp` does but for its dropout, if it has a known form."""
    form = next((form for form in _FORMS if form.fits(mlp)), None)
    if form is None:
        return None
    ups = [getattr(mlp, name) for name in form.ups]
    function = getattr(mlp, form.activation)
    down = getattr(mlp, form.down)
    if any(type(part) not in (nn.Linear, Conv1D) for part in (*ups, down)):
        return None
    name = _activation_name(function, gated=len(ups) > 1)
    has_bias = {part.bias is not None for part in (*ups, down)}
    if name is None or len(has_bias) > 1:
        return None

    hidden, ffn = _matrix(down).shape
    with torch.device("meta"):
        experts = Experts(hidden, ffn, count, activation=name, bias=has_bias.pop()).to(down.weight.dtype)
    up_stack, down_stack, up_bias, down_bias, *_ = experts.to_empty(device=down.weight.device).weights()
    up_stack.copy_(torch.cat([_matrix(up) for up in ups]))
    down_stack.copy_(_matrix(down))
    if up_bias is not None and down_bias is not None:
        up_bias.copy_(torch.cat([up.bias for up in ups]))
        down_bias.copy_(down.bias)
    return experts if _computes_the_same(mlp, ups, function, down) else None


def _activation_name(function: Callable[[Tensor], Tensor], gated: bool) -> str | None:
    """Returns the name under which `Experts` has the activation `function`, if it has it."""
    if isinstance(function, nn.Module) and function.state_dict():  # Stacked experts have no place for its state.
        return None
    known = known_activation(function, 16, gated=False)
    if known is None:
        return None
    return next((name for name, activation in ACTIVATIONS.items() if activation == known._replace(gated=gated)), None)


def _computes_the_same(mlp: nn.Module, ups: list[Any], function: Callable[[Tensor], Tensor], down: Any) -> bool:
    """Tries `mlp` on some tokens, since one with familiar names may scale, clamp or normalise between its parts."""
    x = 8 * torch.randn(1, 4, _matrix(down).shape[0], device="cpu", generator=torch.Generator()).to(down.weight)
    inner = function(ups[0](x))
    if len(ups) > 1:
        inner = inner * ups[1](x)
    return torch.allclose(mlp.eval()(x), down(inner), rtol=1e-4, atol=1e-6)


def _matrix(projection: Any) -> Tensor:
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight
