"""A model that was built on `MoE`, as the tensors of a published family."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from .._util.dtensors import gathered
from .._util.files import FilePath
from ..comm.failures import raising_together
from ..comm.groups import world_group
from ..experts.stores.stack import StackStore
from ..layer.moe import MoE
from ..parallel.discovery import Model, named, plain_name, refuse_hosted, stages, topology_of
from .families import NotExpressibleError, Settings, fitted_config, settings_of, upcycled_config
from .writing import Source, Writer, in_numeric_order

Rename = Mapping[str, str] | Callable[[str], str | Sequence[str] | None]
_PLACE = re.compile(r"(?:^|\.)layers\.(\d+)\.(mlp\.)?")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def export(model: Model, path: FilePath, config: Any, rename: Rename | None = None) -> None:
    """Writes a model that was built on `MoE` as a causal language model of a published family. Every rank calls it.

    The MoE layers are converted, and checked against the family. You must make sure that the rest of the model computes
    what the family does. One rank of each pipeline stage writes, and holds one layer at a time.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        path: The folder.
        config: A transformers config of Mixtral, Qwen2-MoE, Qwen3-MoE or DeepSeek-V3. MoE fields that you left at their
            defaults are filled in from the layers, and the others must agree with the layers.
        rename: Gives the family's name for each tensor outside the MoE layers. A dict holds regular expressions and
            their replacements, which are applied in order. A function may also return `None` to leave a tensor out,
            or several names to split its rows among, as for a fused QKV projection.

    Raises:
        ValueError: Before anything is written, if the family cannot express a setting, or a tensor is missing, left
            over, or of another shape.
        TypeError: If `config` is not a transformers config.
        CheckpointError: On every rank, if the folder cannot be written.
    """
    if not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config must be a transformers config, such as MixtralConfig, not {type(config).__name__}")
    refuse_hosted(model, "call its own save_pretrained on every rank")
    _export(model, path, config, rename or {}, "ForCausalLM")


def export_upcycled(model: Any, path: FilePath) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise NotExpressibleError(
            f"{type(model).__name__} is no transformers model: merge any adapters first, or use moe_comm.hf.export"
        )
    config, prefix = upcycled_config(model.config), type(model.config).__name__.removesuffix("Config")
    names = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    _export(model, path, config, {}, next(names).removeprefix(prefix))


def _export(model: Model, path: FilePath, config: Any, rename: Rename, head: str) -> None:
    layers, writer = dict(named(model, MoE)), Writer(topology_of(model))
    state = {plain_name(key): value for stage in stages(model) for key, value in stage.state_dict().items()}
    inside = tuple(f"{name}." if name else "" for name in layers)
    targets = {key: new for key in state if not key.startswith(inside) and (new := _renamed(key, rename))}
    settings, all_targets, shapes = _from_all_ranks(layers, targets, {key: state[key].shape for key in targets})

    places = _places(settings, all_targets, config.num_hidden_layers)
    config = fitted_config(config, settings, sorted(places.values()))
    provided = {name for names in all_targets.values() for name in names}
    parameters = {
        plain_name(k): p for stage in stages(model) for k, p in stage.named_parameters(remove_duplicate=False)
    }
    skeleton = _skeleton(
        config, head, {name: parameters.get(key) for key, own in targets.items() for name in own}, provided
    )
    wanted, tied = skeleton.state_dict(), skeleton.all_tied_weights_keys
    blocks = {
        name: next(key for key, _ in skeleton.named_modules() if key.endswith(f"layers.{place}.mlp"))
        for name, place in places.items()
    }
    _check_dense(
        all_targets,
        shapes,
        {k: v.shape for k, v in wanted.items() if not k.startswith(tuple(f"{b}." for b in blocks.values()))},
        tied,
    )

    sources: dict[str, Source] = {}
    for key, names in targets.items():
        sizes = [len(wanted[name]) for name in names] if names[1:] else None
        for number, name in enumerate(names):
            if name not in tied:
                sources[name] = functools.partial(_part, writer, state[key], sizes, number)
    for name, layer in layers.items():
        prefix, block = f"{name}." if name else "", f"{blocks[name]}."
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for key, like in wanted.items():
            if key.startswith(block):
                sources[key] = functools.partial(_converted, writer, layer, own, key.removeprefix(block), like.shape)
    inner: Any = stages(model)[0]
    if skeleton.can_generate() and getattr(inner, "generation_config", None) is not None:
        skeleton.generation_config = inner.generation_config
    sizes_by_dtype: Counter[torch.dtype] = Counter()
    for parameter in parameters.values():
        sizes_by_dtype[parameter.dtype] += parameter.numel()
    writer.write_model(path, skeleton, sources, sizes_by_dtype.most_common(1)[0][0])


def _renamed(key: str, rename: Rename) -> list[str]:
    if not callable(rename):
        return [functools.reduce(lambda name, rule: re.sub(rule[0], rule[1], name), rename.items(), key)]
    names = rename(key)
    return [names] if isinstance(names, str) else list(names or ())


def _from_all_ranks(layers: dict[str, MoE], *own: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings by layer, and each of `own`, joined over the pipeline stages. All ranks raise, or none."""
    with raising_together(world_group(), NotExpressibleError):
        settings = {name: settings_of(name, layer) for name, layer in layers.items()}
        for name, layer in layers.items():
            _check_tensors(name, layer)
    by_kind = zip(*world_group().gather_objects((settings, *own)), strict=True)
    # The first rank has the last word: a later one may hold no expert to tell their size by.
    return [{key: value for part in reversed(parts) for key, value in part.items()} for parts in by_kind]


def _check_tensors(name: str, layer: MoE) -> None:
    usual = r"router\.(weight|bias|load)|experts\.(gate_up|down)_proj|(experts\.\d+|shared_expert)\.\w+_proj\.weight"
    for key, _ in (*layer.named_parameters(), *layer.named_buffers()):
        if not re.fullmatch(usual, plain_name(key)):
            raise NotExpressibleError(f"no family has a place for {name}.{key}: merge or remove it first")


def _places(settings: dict[str, Settings], targets: dict[str, list[str]], count: int) -> dict[str, int]:
    """Each MoE layer's decoder layer: that of the tensors beside it, or else the next one without a dense MLP."""
    found = {key: _PLACE.search(names[0]) for key, names in targets.items()}
    free = sorted(set(range(count)) - {int(match[1]) for match in found.values() if match and match[2]})
    if len(free) != len(settings) or not settings:
        raise NotExpressibleError(
            f"the model has {len(settings)} MoE layers, but {len(free)} of the config's num_hidden_layers={count} "
            "get no dense MLP"
        )
    places = dict(zip(sorted(settings, key=in_numeric_order), free, strict=True))
    for name in places:
        block = name.rpartition(".")[0] + "."
        if len(beside := {int(match[1]) for key, match in found.items() if match and key.startswith(block)}) == 1:
            places[name] = beside.pop()
    if sorted(places.values()) != free:
        raise NotExpressibleError(f"rename puts the MoE layers at {places}, but the config has room at {free}")
    return places


def _skeleton(config: Any, head: str, parameters: dict[str, Any], provided: set[str]) -> Any:
    """The family's model on the meta device. Its head is tied only if the model's is, or if the model has none."""
    name = type(config).__name__.removesuffix("Config") + head
    if not hasattr(transformers, name):
        raise NotExpressibleError(f"transformers has no {name}: use moe_comm.save_checkpoint")
    head_weight, embedding = (parameters.get(key) for key in ("lm_head.weight", "model.embed_tokens.weight"))
    is_tied = any(world_group().gather_objects(head_weight is not None and head_weight is embedding))
    config.tie_word_embeddings &= is_tied or "lm_head.weight" not in provided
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
        more = f"; and {len(problems) - 4} more" if problems[4:] else ""
        raise NotExpressibleError(f"the model does not fit the config: {'; '.join(problems[:4])}{more}")


def _part(writer: Writer, tensor: Tensor, sizes: list[int] | None, number: int) -> Tensor | None:
    whole = writer.gather(tensor)
    return whole if whole is None or sizes is None else whole.split(sizes)[number].clone()


def _converted(writer: Writer, layer: MoE, own: dict[str, Tensor], key: str, shape: torch.Size) -> Tensor | None:
    """The tensor `key` of the family's MoE block."""
    router, part = own["router.weight"], key.split(".")[0]
    if key == "gate.weight":
        return writer.gather(router)
    if key == "gate.e_score_correction_bias":
        return writer.gather(own.get("router.bias", torch.zeros(shape, dtype=torch.float32)))
    if part == "experts":
        return writer.gather(own[key] if key in own else _stacked(layer, own, key, shape))
    if layer.shared_expert is None or part == "shared_expert_gate":
        return torch.zeros(shape, dtype=router.dtype)
    weight = writer.gather(own[key.replace(part, "shared_expert", 1)])
    # Qwen2-MoE multiplies its shared expert by a sigmoid, which is a half at a gate of zeros.
    return 2 * weight if weight is not None and key == "shared_expert.down_proj.weight" else weight


def _stacked(layer: MoE, own: dict[str, Any], key: str, shape: torch.Size) -> Tensor:
    """From experts that are a list of modules."""
    router, topology = own["router.weight"], topology_of(layer)
    device = router.device if topology is None else topology.device
    stack = torch.empty(layer.layout.held_experts, *shape[1:], dtype=router.dtype, device=device)
    for matrix, expert in zip(stack, layer.layout.local_experts, strict=True):
        parts = [own[f"experts.{expert}.{name}.weight"] for name in _PROJECTIONS if name.split("_")[0] in key]
        matrix.copy_(torch.cat([gathered(part) for part in parts]))
    return StackStore(layer, layer.experts).whole(stack)
