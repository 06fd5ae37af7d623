"""A model that was built on `MoE`, as the tensors of a published family."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor, nn

from .._util.dtensors import gathered
from .._util.files import FilePath
from ..checkpoint.errors import require_all_ranks
from ..comm.failures import raising_together
from ..comm.groups import world_group
from ..experts.stores.stack import StackStore
from ..layer.moe import MoE
from ..parallel.audit import audit_before_saving
from ..parallel.discovery import Model, named, plain_name, refuse_if_back_end, stages, topology_of
from .families import NotExpressibleError, Settings, fitted_config, settings_of, upcycled_config
from .writing import Source, Writer, in_numeric_order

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


def export(model: Model, path: FilePath, config: Any, rename: Rename | None = None) -> None:
    """Writes a model that was built on `MoE` as a causal language model of a published family. Every rank calls it.

    The MoE layers are converted, and checked against the family. You must make sure that the rest of the model computes
    what the family does. One rank of each pipeline stage writes, and holds one layer at a time.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        path: A local folder, and not a URL.
        config: A transformers config of Mixtral, Qwen2-MoE, Qwen3-MoE or DeepSeek-V3. MoE fields that you left at their
            defaults are filled in from the layers, and the others must agree with the layers.
        rename: Gives the family's name for each tensor outside the MoE layers. A dict holds regular expressions and
            their replacements, which are applied in order. A function may also return `None` to leave a tensor out,
            or several names to split its rows among, as for a fused QKV projection.

    Raises:
        ValueError: Before anything is written, if the family cannot express a setting, or a tensor is missing, left
            over, or of another shape.
        TypeError: If `config` is not a transformers config.
        CheckpointError: On every rank, if the folder cannot be written, or another job is writing to it.
    """
    if not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config must be a transformers config, such as MixtralConfig, not {type(config).__name__}")
    refuse_if_back_end(model, "call its own save_pretrained on every rank")
    require_all_ranks("save")
    audit_before_saving(model)
    _export(model, path, config, rename or {}, "ForCausalLM")


def export_upcycled(model: Any, path: FilePath) -> None:
    """Writes an upcycled model as the MoE family that goes with its dense one."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise NotExpressibleError(
            f"{type(model).__name__} is no transformers model: merge any adapters first, or use moe_comm.hf.export"
        )
    config = upcycled_config(model.config)
    stock_class = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    head = stock_class.__name__.removeprefix(type(model.config).__name__.removesuffix("Config"))
    _export(model, path, config, {}, head)


def _export(model: Model, path: FilePath, config: Any, rename: Rename, head: str) -> None:
    """Writes `model` as the family's class whose name ends in `head`, such as `ForCausalLM`."""
    layers = dict(named(model, MoE))
    writer = Writer(topology_of(model))
    state = {plain_name(key): value for stage in stages(model) for key, value in stage.state_dict().items()}
    parameters = {
        plain_name(name): parameter
        for stage in stages(model)
        for name, parameter in stage.named_parameters(remove_duplicate=False)
    }
    targets = _dense_targets(state, layers, rename)
    whole = _from_all_ranks(layers, targets, {key: state[key].shape for key in targets})

    places = _places(whole.settings, whole.targets, config.num_hidden_layers)
    config = fitted_config(config, whole.settings, sorted(places.values()))
    renamed_parameters = {name: parameters.get(key) for key, names in targets.items() for name in names}
    provided = {name for names in whole.targets.values() for name in names}
    skeleton = _skeleton(config, head, renamed_parameters, provided)
    wanted = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
    tied = skeleton.all_tied_weights_keys
    blocks = {name: _prefix_of_block(skeleton, place) for name, place in places.items()}
    dense = {name: shape for name, shape in wanted.items() if not name.startswith(tuple(blocks.values()))}
    _check_dense(whole.targets, whole.shapes, dense, tied)

    sources: dict[str, Source] = {}
    for key, names in targets.items():
        sizes = [wanted[name][0] for name in names] if len(names) > 1 else None
        for number, name in enumerate(names):
            if name not in tied:
                sources[name] = functools.partial(_part, writer, state[key], sizes, number)
    for name, layer in layers.items():
        of_layer = _under(_prefix(name), state)
        for key, shape in _under(blocks[name], wanted).items():
            sources[blocks[name] + key] = functools.partial(_converted, writer, layer, of_layer, key, shape)
    generation_config = getattr(stages(model)[0], "generation_config", None)
    if skeleton.can_generate() and generation_config is not None:
        skeleton.generation_config = generation_config
    writer.write_model(path, skeleton, sources, _commonest_dtype(parameters.values()))


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _under(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    """Returns the values whose keys begin with `prefix`, by the rest of the key."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _prefix_of_block(skeleton: nn.Module, place: int) -> str:
    return next(f"{name}." for name, _ in skeleton.named_modules() if name.endswith(f"layers.{place}.mlp"))


def _commonest_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__)


def _dense_targets(state: dict[str, Tensor], layers: dict[str, MoE], rename: Rename) -> dict[str, list[str]]:
    """Returns the family's names for each tensor outside the MoE layers that `rename` keeps."""
    in_layers = tuple(_prefix(name) for name in layers)
    targets = {key: _renamed(key, rename) for key in state if not key.startswith(in_layers)}
    return {key: names for key, names in targets.items() if names}


def _renamed(key: str, rename: Rename) -> list[str]:
    if callable(rename):
        names = rename(key)
        return [names] if isinstance(names, str) else list(names or ())
    for pattern, replacement in rename.items():
        key = re.sub(pattern, replacement, key)
    return [key]


def _from_all_ranks(layers: dict[str, MoE], targets: dict[str, list[str]], shapes: dict[str, torch.Size]) -> _Whole:
    """Checks this rank's layers, and joins what all pipeline stages hold. All ranks raise, or none."""
    with raising_together(world_group(), NotExpressibleError):
        settings = {name: settings_of(name, layer) for name, layer in layers.items()}
        for name, layer in layers.items():
            _check_tensors(name, layer)
    whole = _Whole(settings={}, targets={}, shapes={})
    # The first rank has the last word, since a later one may hold no expert to tell their size by.
    for part in reversed(world_group().gather_objects(_Whole(settings, targets, shapes))):
        whole.settings.update(part.settings)
        whole.targets.update(part.targets)
        whole.shapes.update(part.shapes)
    return whole


def _check_tensors(name: str, layer: MoE) -> None:
    usual = r"router\.(weight|bias|load)|experts\.(gate_up|down)_proj|(experts\.\d+|shared_expert)\.\w+_proj\.weight"
    for key, _ in (*layer.named_parameters(), *layer.named_buffers()):
        if not re.fullmatch(usual, plain_name(key)):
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


def _skeleton(config: Any, head: str, parameters: dict[str, Any], provided: set[str]) -> Any:
    """Returns the family's model on the meta device. Its head is tied only if the model's is tied or missing."""
    name = type(config).__name__.removesuffix("Config") + head
    if not hasattr(transformers, name):
        raise NotExpressibleError(f"transformers has no {name}: use moe_comm.save_checkpoint")
    head_weight, embedding = parameters.get("lm_head.weight"), parameters.get("model.embed_tokens.weight")
    is_tied = any(world_group().gather_objects(head_weight is not None and head_weight is embedding))
    if not is_tied and "lm_head.weight" in provided:
        config.tie_word_embeddings = False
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


def _part(writer: Writer, tensor: Tensor, sizes: list[int] | None, number: int) -> Tensor | None:
    """Returns the part `number` of the whole `tensor`'s rows, or all of them if there are no `sizes`."""
    whole = writer.gather(tensor)
    return whole if whole is None or sizes is None else whole.split(sizes)[number].clone()


def _converted(writer: Writer, layer: MoE, state: dict[str, Tensor], key: str, shape: torch.Size) -> Tensor | None:
    """Returns the tensor `key` of the family's MoE block, from the layer's `state`."""
    router, part = state["router.weight"], key.split(".")[0]
    if key == "gate.weight":
        return writer.gather(router)
    if key == "gate.e_score_correction_bias":
        return writer.gather(state.get("router.bias", torch.zeros(shape, dtype=torch.float32)))
    if part == "experts":
        return writer.gather(state[key] if key in state else _stacked(layer, state, key, shape))
    if layer.shared_expert is None or part == "shared_expert_gate":
        return torch.zeros(shape, dtype=router.dtype)
    weight = writer.gather(state[key.replace(part, "shared_expert", 1)])
    if weight is not None and key == "shared_expert.down_proj.weight":
        return 2 * weight  # Qwen2-MoE multiplies its shared expert by a sigmoid, which is a half at a gate of zeros.
    return weight


def _stacked(layer: MoE, state: dict[str, Tensor], key: str, shape: torch.Size) -> Tensor:
    """Returns the family's stack `key`, from a `state` that has a `GatedMLP` for each of this rank's experts."""
    router = state["router.weight"]
    device = router.device if layer.spread_over is None else layer.spread_over.device
    stack = torch.empty(layer.layout.held_experts, *shape[1:], dtype=router.dtype, device=device)
    for matrix, expert in zip(stack, layer.layout.local_experts, strict=True):
        matrix.copy_(torch.cat([gathered(state[f"experts.{expert}.{name}.weight"]) for name in _PROJECTIONS[key]]))
    return StackStore(layer, layer.experts).whole(stack)
