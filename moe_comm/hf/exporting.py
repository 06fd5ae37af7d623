"""A model that was built on `MoE`, as the tensors of a published family."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor, nn

from ..comm.failures import raising_together
from ..comm.groups import Group
from ..layer.moe import MoE
from ..parallel.discovery import named
from .families import NotExpressibleError, Settings, fitted_config, settings_of, upcycled_config
from .stream.experts import all_experts
from .stream.layout import stock_class_of
from .stream.weights import Dense, Destination, Weight
from .writing import in_numeric_order

T = TypeVar("T")
Rename = Mapping[str, str] | Callable[[str], str | Sequence[str] | None]
#: Finds the number of a decoder layer in a name, and whether the tensor belongs to that layer's MLP.
_PLACE = re.compile(r"(?:^|\.)layers\.(\d+)\.(mlp\.)?")
#: The matrices of a `GatedMLP` that make up one expert of each stack.
_PROJECTIONS = {"experts.gate_up_proj": ("gate_proj", "up_proj"), "experts.down_proj": ("down_proj",)}


class _Whole(NamedTuple):
    """What a model holds, over all its pipeline stages."""

    settings: dict[str, Settings]  # by MoE layer
    targets: dict[str, list[str]]  # the family's names for each dense tensor
    shapes: dict[str, torch.Size]  # by dense tensor


def as_upcycled_family(
    modules: Sequence[Any], weights: dict[str, Weight], group: Group
) -> tuple[transformers.PreTrainedModel, dict[str, Weight]]:
    """This is `as_family` for an upcycled model, whose MoE family goes with its dense one."""
    config = modules[0].config
    head = stock_class_of(modules[0]).__name__.removeprefix(type(config).__name__.removesuffix("Config"))
    return as_family(modules, weights, upcycled_config(config), {}, group, head)


def as_family(
    modules: Sequence[nn.Module],
    weights: dict[str, Weight],
    config: Any,
    rename: Rename,
    group: Group,
    head: str = "ForCausalLM",
) -> tuple[transformers.PreTrainedModel, dict[str, Weight]]:
    """Returns the family's class whose name ends in `head`, on the meta device, and `weights` as it names them.

    `modules` are this rank's pipeline stages. The ranks of `group` call it together, and have all layers between them.
    """
    if not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config must be a transformers config, such as MixtralConfig, not {type(config).__name__}")
    layers = dict(named(modules, MoE))
    targets = _dense_targets(weights, layers, rename)
    whole = _from_all_ranks(layers, weights, targets, group)

    places = _places(whole.settings, whole.targets, config.num_hidden_layers)
    skeleton = _skeleton(fitted_config(config, whole.settings, sorted(places.values())), head)
    wanted = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
    blocks = {name: _prefix_of_block(skeleton, place) for name, place in places.items()}
    dense = {name: shape for name, shape in wanted.items() if not name.startswith(tuple(blocks.values()))}
    _check_dense(whole.targets, whole.shapes, dense, skeleton.all_tied_weights_keys)

    renamed: dict[str, Weight] = {}
    for key, names in targets.items():
        renamed |= _split(weights[key], {name: wanted[name] for name in names})
    for name, layer in layers.items():
        of_layer = _under(_prefix(name), weights)
        for key, shape in _under(blocks[name], wanted).items():
            renamed[blocks[name] + key] = _converted(layer, of_layer, key, shape)
    generation_config = getattr(modules[0], "generation_config", None)
    if skeleton.can_generate() and generation_config is not None:
        skeleton.generation_config = generation_config
    return skeleton, {name: renamed[name] for name in wanted if name in renamed}


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _under(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    """Returns the values whose keys begin with `prefix`, by the rest of the key."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _prefix_of_block(skeleton: nn.Module, place: int) -> str:
    return next(f"{name}." for name, _ in skeleton.named_modules() if name.endswith(f"layers.{place}.mlp"))


def _dense_targets(weights: dict[str, Weight], layers: dict[str, MoE], rename: Rename) -> dict[str, list[str]]:
    """Returns the family's names for each tensor outside the MoE layers that `rename` keeps."""
    in_layers = tuple(_prefix(name) for name in layers)
    targets = {key: _renamed(key, rename) for key in weights if not key.startswith(in_layers)}
    return {key: names for key, names in targets.items() if names}


def _renamed(key: str, rename: Rename) -> list[str]:
    if callable(rename):
        names = rename(key)
        return [names] if isinstance(names, str) else list(names or ())
    for pattern, replacement in rename.items():
        key = re.sub(pattern, replacement, key)
    return [key]


def _from_all_ranks(
    layers: dict[str, MoE], weights: dict[str, Weight], targets: dict[str, list[str]], group: Group
) -> _Whole:
    """Checks this rank's layers, and joins what all pipeline stages hold. All ranks raise, or none."""
    with raising_together(group, NotExpressibleError):
        settings = {name: settings_of(name, layer) for name, layer in layers.items()}
        for name in layers:
            _check_tensors(name, _under(_prefix(name), weights))
    shapes = {key: weights[key].shape for key in targets}
    whole = _Whole(settings={}, targets={}, shapes={})
    # The first rank has the last word, since a later one may hold no expert to tell their size by.
    for part in reversed(group.gather_objects(_Whole(settings, targets, shapes))):
        whole.settings.update(part.settings)
        whole.targets.update(part.targets)
        whole.shapes.update(part.shapes)
    return whole


def _check_tensors(name: str, weights: dict[str, Weight]) -> None:
    usual = r"router\.(weight|bias|load)|experts\.(gate_up|down)_proj|(experts\.\d+|shared_expert)\.\w+_proj\.weight"
    for key in weights:
        if not re.fullmatch(usual, key):
            raise NotExpressibleError(f"no family has a place for {name}.{key}: merge or remove it first")


def _places(settings: dict[str, Settings], targets: dict[str, list[str]], count: int) -> dict[str, int]:
    """Returns each MoE layer's decoder layer: that of the tensors beside it, or else the next without a dense MLP."""
    matches = {key: _PLACE.search(names[0]) for key, names in targets.items()}
    place_of = {key: int(match[1]) for key, match in matches.items() if match}
    with_dense_mlp = {int(match[1]) for match in matches.values() if match and match[2]}
    free = sorted(set(range(count)) - with_dense_mlp)
    if len(free) != len(settings) or not settings:
        raise NotExpressibleError(
            f"the model has {len(settings)} MoE layers, but {len(free)} of the config's num_hidden_layers={count} "
            "get no dense MLP"
        )
    places = dict(zip(sorted(settings, key=in_numeric_order), free, strict=True))
    for name in places:
        block = name.rpartition(".")[0] + "."
        beside = {place for key, place in place_of.items() if key.startswith(block)}
        if len(beside) == 1:
            places[name] = beside.pop()
    if sorted(places.values()) != free:
        raise NotExpressibleError(f"rename puts the MoE layers at {places}, but the config has room at {free}")
    return places


def _skeleton(config: Any, head: str) -> Any:
    """Returns the family's model on the meta device."""
    name = type(config).__name__.removesuffix("Config") + head
    if not hasattr(transformers, name):
        raise NotExpressibleError(f"transformers has no {name}: use moe_comm.save_checkpoint")
    with torch.device("meta"):
        return getattr(transformers, name)(config)


def _check_dense(
    targets: dict[str, list[str]], shapes: dict[str, torch.Size], wanted: dict[str, torch.Size], tied: dict[str, str]
) -> None:
    given = Counter(name for names in targets.values() for name in names)
    problems = [f"{count} tensors become {name}" for name, count in given.items() if count > 1]
    for key, names in targets.items():
        if unknown := [name for name in names if name not in wanted]:
            problems.append(f"{key} becomes {unknown[0]}, which the family lacks")
            continue
        joined = torch.cat([torch.empty(wanted[name], device="meta") for name in names]).shape
        if joined != shapes[key]:
            problems.append(f"{key} is {list(shapes[key])}, but the config makes {' and '.join(names)} {list(joined)}")
    problems += [f"nothing becomes {name}" for name in wanted if name not in given and name not in tied]
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise NotExpressibleError(f"the model does not fit the config: {'; '.join(problems[:4])}{more}")


@dataclass(kw_only=True, eq=False)
class _Derived(Weight):
    """A function of another weight."""

    source: Weight
    function: Callable[[Tensor], Tensor]

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        whole = self.source.read(dtype, to)
        return None if whole is None else self.function(whole)


@dataclass(kw_only=True, eq=False)
class _Listed(Weight):
    """A stack, from a layer that has a `GatedMLP` for each expert."""

    layer: MoE
    matrices: list[list[Weight]]  # for each of this rank's experts
    is_stack: bool = True

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        topology = self.layer.spread_over
        here = Destination(to.device if topology is None else self.layer.store.device() or topology.device)
        stack = torch.empty(len(self.matrices), *self.shape[1:], dtype=dtype, device=here.device)
        for matrix, parts in zip(stack, self.matrices, strict=True):
            for rows, part in zip(matrix.chunk(len(parts)), parts, strict=True):
                rows.copy_(part.read(dtype, here))  # type: ignore[arg-type]
        return all_experts(stack, self.layer, to)


def _split(weight: Weight, shapes: dict[str, torch.Size]) -> dict[str, Weight]:
    """Divides the rows of `weight` among the tensors that have these `shapes`."""
    if len(shapes) == 1:
        return dict.fromkeys(shapes, weight)
    parts: dict[str, Weight] = {}
    start = 0
    for name, shape in shapes.items():
        rows = operator.itemgetter(slice(start, start + shape[0]))
        parts[name] = _Derived(shape=shape, dtype=weight.dtype, source=weight, function=rows)
        start += shape[0]
    return parts


def _converted(layer: MoE, weights: dict[str, Weight], key: str, shape: torch.Size) -> Weight:
    """Returns the weight `key` of the family's MoE block, from the layer's `weights`."""
    router, part = weights["router.weight"], key.split(".")[0]
    if key == "gate.weight":
        is_singled_out = router.dtype == torch.float32 != weights.get("experts.down_proj", router).dtype
        return replace(router, keeps_dtype=is_singled_out)
    if key == "gate.e_score_correction_bias":
        return weights.get("router.bias") or _zeros(shape, torch.float32, keeps_dtype=True)
    if part == "experts" and key in weights:
        return weights[key]
    if part == "experts":
        experts = layer.layout.local_experts
        matrices = [[weights[f"experts.{expert}.{name}.weight"] for name in _PROJECTIONS[key]] for expert in experts]
        return _Listed(shape=shape, dtype=router.dtype, layer=layer, matrices=matrices)
    if layer.shared_expert is None or part == "shared_expert_gate":
        return _zeros(shape, router.dtype)
    weight = weights[key.replace(part, "shared_expert", 1)]
    if key == "shared_expert.down_proj.weight":
        # Qwen2-MoE multiplies its shared expert by a sigmoid, which is a half at a gate of zeros.
        return _Derived(shape=shape, dtype=weight.dtype, source=weight, function=lambda whole: whole.mul_(2))
    return weight


def _zeros(shape: torch.Size, dtype: torch.dtype, *, keeps_dtype: bool = False) -> Weight:
    zeros = torch.zeros((), dtype=dtype, device="cpu").expand(shape)
    return Dense(shape=shape, dtype=dtype, keeps_dtype=keeps_dtype, tensor=zeros)
