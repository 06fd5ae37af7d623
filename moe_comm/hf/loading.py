"""Loading a published checkpoint, of whose experts each rank reads only its own."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._compat.transformers import classes_by_config, with_local_state
from .._util.files import FilePath, resolved
from ..comm.topology import Topology
from ..dispatch.config import DispatchConfig
from ..dispatch.placement.placement import Placement
from ..parallel.parallelize import parallelize
from ..parallel.sharding import plan_layouts
from .conversion import convert
from .writing import in_numeric_order

_HUB_OPTIONS = (
    "revision",
    "token",
    "cache_dir",
    "subfolder",
    "local_files_only",
    "force_download",
    "proxies",
    "trust_remote_code",
)
_DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def from_pretrained(
    path: FilePath,
    topology: Topology,
    *,
    dispatch: DispatchConfig = DispatchConfig(),
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a model onto this rank's device, converted and with its experts sharded. Every rank calls it.

    Args:
        path: A name on the hub, or a folder, with safetensors weights. Each rank reads its own experts only.
        topology: The ranks to spread the experts over.
        dispatch: The dispatch options, as a `DispatchConfig`.
        model_class: A model or auto class. By default, the one that the checkpoint names.
        options: Further arguments for transformers' `from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model, which can run and generate. To train it, pass it to `parallelize` or to `Trainer`.

    Raises:
        ValueError: If `convert` refuses the model, if a file is damaged, or if the weights are quantised in a format
            other than FP8 or MXFP4.
        OSError: If transformers cannot find the model.
    """
    if str(path).startswith("~") or ":/" in str(path):  # Any other path may be a name on the hub.
        path = resolved(path)
    options.setdefault("trust_remote_code", False)  # transformers would otherwise ask on each rank's terminal.
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
        config = transformers.AutoConfig.from_pretrained(config or path, **hub_options)
    if options.get("distributed_config") is not None:
        raise ValueError(
            "with a distributed_config, call transformers' own from_pretrained, and ep_implementation='moe_comm'"
        )
    if options.get("use_kernels"):
        warnings.warn("use_kernels is ignored, since a hub kernel may replace a whole MoE block", stacklevel=2)
    concrete_class = _concrete_class(model_class, config, path)
    _dequantise(config, options, path)

    @contextmanager
    def local_state(model: Any, files: list[str], load_config: Any) -> Iterator[dict[str, Any]]:
        # `convert` refuses a quantised model, but this one is dequantised as it loads.
        was_quantised = getattr(model, "is_quantized", False)
        model.is_quantized = False
        convert(model, dispatch)
        model.is_quantized = was_quantised
        with ExitStack() as open_files:
            tensors = _unread_tensors(files, open_files)
            yield _local_part(model, tensors, load_config.weight_mapping or [], topology)

    loader = with_local_state(concrete_class, local_state)
    options.setdefault("device_map", {"": topology.device})
    options.setdefault("use_safetensors", True)
    options["use_kernels"] = False
    loaded = loader.from_pretrained(path, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    parallelize(model, topology, data_parallel=None)
    return loaded


def _concrete_class(model_class: Any, config: Any, path: FilePath) -> Any:
    """Returns the model class to build: the one asked for, or the one that an auto class or the checkpoint names."""
    named = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if named is not None and not isinstance(config, named.config_class):
        named = None  # A text model that was cut out of a larger one may still name that.
    model_class = model_class or named or transformers.AutoModelForCausalLM
    classes = classes_by_config(model_class)
    if classes is None:
        return model_class
    if type(config) not in classes:
        raise ValueError(f"{path} holds a {config.model_type} model, which {model_class.__name__} does not know")
    return classes[type(config)]


def _dequantise(config: Any, options: dict[str, Any], path: FilePath) -> None:
    """Adds to `options` what makes transformers dequantise the checkpoint, if it is quantised."""
    if options.get("quantization_config") is not None:
        raise ValueError("moe_comm computes experts in 16 or 32 bits: leave quantization_config out")
    stored = getattr(config, "quantization_config", None)
    if stored is None:
        return
    settings = stored if isinstance(stored, dict) else stored.to_dict()
    method = settings.get("quant_method")
    if method not in _DEQUANTISERS:
        raise ValueError(
            f"{path} is quantised with {method}, and only {' and '.join(_DEQUANTISERS)} can be dequantised as they "
            "load: use the model's 16-bit checkpoint"
        )
    options["quantization_config"] = getattr(transformers, _DEQUANTISERS[method])(dequantize=True)


def _unread_tensors(files: list[str], open_files: ExitStack) -> dict[str, Any]:
    """Returns a handle on each tensor in `files`, which reads only the part that is asked for."""
    tensors = {}
    for file in files:
        try:
            reader = open_files.enter_context(safe_open(file, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from error
        tensors.update({key: reader.get_slice(key) for key in reader.keys()})  # noqa: SIM118
    return tensors


def _local_part(model: Any, tensors: dict[str, Any], rules: list[Any], topology: Topology) -> dict[str, Any]:
    """Shrinks the empty `model` to this rank's experts, and returns a checkpoint that seems to have no others."""
    whole = model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    sources = defaultdict(list)  # the checkpoint's keys, by the model's tensor and the rule that leads to it
    for key in sorted(tensors, key=in_numeric_order):
        sources[rename_source_key(key, renamings, converters, model.base_model_prefix, whole)].append(key)

    layouts = {}
    for layer, planned in plan_layouts(model, topology, Placement({})).items():
        layer.set_layout(planned)
        for parameter in layer.experts.parameters():
            parameter.data = parameter.data[: planned.held_experts]
            layouts[parameter] = planned
    by_name = {name: layouts[parameter] for name, parameter in model.named_parameters() if parameter in layouts}
    local = dict(tensors)
    for (target, _), keys in sources.items():
        layout = by_name.get(target)
        if layout is None:
            continue
        first = min(layout.local_experts, default=0)
        local_experts = slice(first, first + layout.held_experts)
        if len(keys) == layout.num_experts:
            for key in set(keys) - set(keys[local_experts]):
                del local[key]
            if not layout.held_experts:  # transformers would report a stack without any tensor as missing.
                local[target] = torch.empty(0, *whole[target].shape[1:], dtype=whole[target].dtype)
        elif len(keys) == 1 and tensors[keys[0]].get_shape()[:1] == [layout.num_experts]:
            local[keys[0]] = _Rows(tensors[keys[0]], local_experts)
        else:
            raise ValueError(
                f"{target} has {layout.num_experts} experts, but the checkpoint has {len(keys)} tensors for it, such "
                f"as {keys[0]} of shape {tensors[keys[0]].get_shape()}: expected one for each expert, or one stack"
            )
    return local


@dataclass
class _Rows:
    """Stands for some rows of an unread tensor."""

    tensor: Any
    rows: slice

    def get_shape(self) -> list[int]:
        return [self.rows.stop - self.rows.start, *self.tensor.get_shape()[1:]]

    def get_dtype(self) -> str:
        return self.tensor.get_dtype()

    def __getitem__(self, index: Any) -> Any:
        return self.tensor[self.rows].clone()[index]  # A view would keep the whole stack mapped.
