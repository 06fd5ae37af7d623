"""Turning a dense model's MLPs into MoE layers that start out computing the same function."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..dispatch.config import DispatchConfig
from ..experts.modules import ACTIVATIONS, Experts
from ..layer.moe import MoE
from ..routing.top_k import TopKRouter
from .activations import known_activation
from .conversion import without_hub_kernels
from .methods import adapt_methods
from .padding import mask_layer, pass_masks_down

M = TypeVar("M", bound=nn.Module)

# The parts of the MLPs that can become stacked experts: the projections up, the activation, the projection down.
_FORMS = (
    (("gate_proj", "up_proj"), "act_fn", "down_proj"),
    (("c_fc",), "act", "c_proj"),
    (("fc1",), "activation_fn", "fc2"),
    (("dense_h_to_4h",), "act", "dense_4h_to_h"),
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
    if sparse := [name for name in names if any(hasattr(part, "experts") for part in modules[name].modules())]:
        raise ValueError(f"{sparse[0]} has experts already: use moe_comm.hf.convert, or name dense MLPs with mlps=")
    if any(parameter.is_meta for name in names for parameter in modules[name].parameters()):
        raise ValueError("upcycling copies the MLPs' values, but they are on the meta device: load the model first")
    hidden, options = model.config.get_text_config().hidden_size, {"normalize": True, **router_options}  # type: ignore[union-attr, operator]
    routers = [TopKRouter(hidden, num_experts, top_k, **options) for _ in names]
    without_hub_kernels(model)
    readers = pass_masks_down(model, names)
    for name, router in zip(names, routers, strict=True):
        mlp = modules.pop(name)
        weight, training = next(mlp.parameters()), mlp.training
        experts, dropout = _stacked(mlp, num_experts) or ([copy.deepcopy(mlp) for _ in range(num_experts)], None)
        layer: Any = MoE(router.to(weight.device, weight.dtype), experts, dispatch=dispatch)
        mask_layer(layer, readers[name])
        if dropout is not None:
            layer = nn.Sequential(OrderedDict(moe=layer, dropout=dropout))
        model.set_submodule(name, layer.train(training))
    adapt_methods(model)
    return model


@torch.no_grad()
def _stacked(mlp: Any, count: int) -> tuple[Experts, nn.Module | None] | None:
    """Built-in experts that compute what `mlp` does, and the dropout that follows it, if it has a known form."""
    form = next((form for form in _FORMS if all(hasattr(mlp, part) for part in (*form[0], *form[1:]))), None)
    if form is None:
        return None
    ups, function, down = [getattr(mlp, name) for name in form[0]], getattr(mlp, form[1]), getattr(mlp, form[2])
    if any(type(part) not in (nn.Linear, Conv1D) for part in (*ups, down)):
        return None
    known = known_activation(function, 16, gated=False) if _is_stateless(function) else None
    name = next((name for name, a in ACTIVATIONS.items() if known and a == known._replace(gated=len(ups) > 1)), None)
    has_bias = {part.bias is not None for part in (*ups, down)}
    if name is None or len(has_bias) > 1:
        return None

    hidden, ffn = _matrix(down).shape
    with torch.device("meta"):
        experts = Experts(hidden, ffn, count, activation=name, bias=has_bias.pop()).to(down.weight.dtype)
    up_stack, down_stack, up_bias, down_bias = experts.to_empty(device=down.weight.device).weights()
    up_stack.copy_(torch.cat([_matrix(up) for up in ups]))
    down_stack.copy_(_matrix(down))
    if up_bias is not None and down_bias is not None:
        up_bias.copy_(torch.cat([up.bias for up in ups]))
        down_bias.copy_(down.bias)
    dropout = next((part for part in mlp.children() if isinstance(part, nn.Dropout) and part.p > 0), None)
    return (experts, dropout) if _computes_the_same(mlp, ups, function, down) else None


def _computes_the_same(mlp: nn.Module, ups: list[Any], function: Callable[[Tensor], Tensor], down: Any) -> bool:
    """Familiar names prove nothing: some MLPs scale, clamp or normalise between their parts."""
    x = 8 * torch.randn(1, 4, _matrix(down).shape[0], device="cpu", generator=torch.Generator()).to(down.weight)
    inner = function(ups[0](x))
    return torch.allclose(mlp.eval()(x), down(inner * ups[1](x) if len(ups) > 1 else inner), rtol=1e-4, atol=1e-6)


def _is_stateless(function: Any) -> bool:
    return not (isinstance(function, nn.Module) and function.state_dict())


def _matrix(projection: Any) -> Tensor:
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight
