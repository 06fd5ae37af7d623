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

from .._compat.transformers import classes_by_config, with_own_state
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
    path = resolved(path) if str(path).startswith("~") else path  # Anything else may be a name on the hub.
    if not isinstance(config := options.get("config"), transformers.PreTrainedConfig):
        hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
        config = transformers.AutoConfig.from_pretrained(config or path, **hub_options)
    if options.get("distributed_config") is not None:
        raise ValueError(
            "with a distributed_config, call transformers' own from_pretrained, and ep_implementation='moe_comm'"
        )
    if options.get("use_kernels"):
        warnings.warn("use_kernels is ignored, since a hub kernel may replace a whole MoE block", stacklevel=2)
    plain = _concrete_class(model_class, config, path)
    _dequantise(config, options, path)

    @contextmanager
    def own_state(model: Any, files: list[str], load_config: Any) -> Iterator[dict[str, Any]]:
        was_quantised, model.is_quantized = getattr(model, "is_quantized", False), False
        convert(model, dispatch).is_quantized = was_quantised
        with ExitStack() as open_files:
            yield _own_part(model, _unread_tensors(files, open_files), load_config.weight_mapping or [], topology)

    loader = with_own_state(plain, own_state)
    loaded = loader.from_pretrained(
        path, **{"device_map": {"": topology.device}, "use_safetensors": True, **options, "use_kernels": False}
    )
    parallelize(loaded[0] if options.get("output_loading_info") else loaded, topology, data_parallel=None)
    return loaded


def _concrete_class(model_class: Any, config: Any, path: FilePath) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is not None and not isinstance(config, named.config_class):
        named = None  # A text model that was cut out of a larger one may still name that.
    model_class = model_class or named or transformers.AutoModelForCausalLM
    if (classes := classes_by_config(model_class)) is None:
        return model_class
    if type(config) not in classes:
        raise ValueError(f"{path} holds a {config.model_type} model, which {model_class.__name__} does not know")
    return classes[type(config)]


def _dequantise(config: Any, options: dict[str, Any], path: FilePath) -> None:
    if options.get("quantization_config") is not None:
        raise ValueError("moe_comm computes experts in 16 or 32 bits: leave quantization_config out")
    stored = getattr(config, "quantization_config", None)
    if stored is None:
        return
    method = (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method")
    if method not in _DEQUANTISERS:
        raise ValueError(
            f"{path} is quantised with {method}, and only {' and '.join(_DEQUANTISERS)} can be dequantised as they "
            "load: use the model's 16-bit checkpoint"
        )
    options["quantization_config"] = getattr(transformers, _DEQUANTISERS[method])(dequantize=True)


def _unread_tensors(files: list[str], open_files: ExitStack) -> dict[str, Any]:
    tensors = {}
    for file in files:
        try:
            reader = open_files.enter_context(safe_open(file, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from error
        tensors.update({key: reader.get_slice(key) for key in reader.keys()})  # noqa: SIM118
    return tensors


def _own_part(model: Any, tensors: dict[str, Any], rules: list[Any], topology: Topology) -> dict[str, Any]:
    """Shrinks the empty `model` to this rank's experts, and returns a checkpoint that seems to have no others."""
    whole = model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    sources = defaultdict(list)  # of each of the model's tensors, by the rule that takes them there
    for key in sorted(tensors, key=in_numeric_order):
        sources[rename_source_key(key, renamings, converters, model.base_model_prefix, whole)].append(key)

    layouts = {}
    for layer, planned in plan_layouts(model, topology, Placement({})).items():
        layer.set_layout(planned)
        for parameter in layer.experts.parameters():
            parameter.data, layouts[parameter] = parameter.data[: planned.held_experts], planned
    by_name = {name: layouts[parameter] for name, parameter in model.named_parameters() if parameter in layouts}
    own = dict(tensors)
    for (target, _), keys in sources.items():
        if (layout := by_name.get(target)) is None:
            continue
        first = min(layout.local_experts, default=0)
        own_experts = slice(first, first + layout.held_experts)
        if len(keys) == layout.num_experts:
            for key in set(keys) - set(keys[own_experts]):
                del own[key]
            if not layout.held_experts:  # transformers would report it as missing.
                own[target] = torch.empty(0, *whole[target].shape[1:], dtype=whole[target].dtype)
        elif len(keys) == 1 and tensors[keys[0]].get_shape()[:1] == [layout.num_experts]:
            own[keys[0]] = _Rows(tensors[keys[0]], own_experts)
        else:
            raise ValueError(
                f"{target} has {layout.num_experts} experts, but the checkpoint has {len(keys)} tensors for it, such "
                f"as {keys[0]} of shape {tensors[keys[0]].get_shape()}: expected one for each expert, or one stack"
            )
    return own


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
