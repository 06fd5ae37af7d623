"""Loading a published checkpoint, of whose experts each rank reads only its own."""

import copy
import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from .._compat.transformers import with_own_loading
from .._util.files import FilePath, resolved
from .._util.validation import require_one_of
from ..comm.failures import raising_together
from ..comm.topology import Topology
from ..dispatch.config import DispatchConfig
from ..dispatch.placement.placement import Placement, as_placement
from ..kernels.packing import FORMATS
from ..parallel.discovery import layers, named_layers
from ..parallel.parallelize import parallelize
from .adapter import ExpertsAdapter
from .adapter_folders import find_adapters
from .configs import concrete_class, config_class_for, family_option
from .conversion import convert
from .filling import Filler, stack_names
from .formats.files import Files, main_dtype
from .formats.inventory import Inventory
from .formats.settings import schemes_of, take_settings
from .source import Source, remember_source, state_of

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
_FAILURES = (ValueError, TypeError, OSError, RuntimeError, MemoryError)


def from_pretrained(
    path: FilePath,
    topology: Topology,
    *,
    dispatch: DispatchConfig = DispatchConfig(),
    placement: Placement | FilePath | None = None,
    model_class: Any = None,
    expert_format: str | None = None,
    **options: Any,
) -> Any:
    """Loads a model onto this rank's device, converted and with its experts sharded. Every rank calls it.

    Args:
        path: A name on the hub, or a folder, with safetensors weights. Each rank reads its own experts only.
            If it holds PEFT's adapters, their base model is loaded with the other arguments, and they are added.
        topology: The ranks to spread the experts over.
        dispatch: The dispatch options, as a `DispatchConfig`.
        placement: A `Placement`, or the path of one, which says which experts each rank reads. `parallelize` and
            `Trainer` keep it.
        model_class: A model or auto class. By default, the one that the checkpoint names.
        expert_format: With `None`, the experts are trainable floats, and are decoded if the files are quantised.
            `"stored"` keeps them frozen and packed as the files have them. `"fp8"`, `"mxfp4"`, `"int4"` or `"nvfp4"`
            freezes them and packs them so as they load. Quantised dense weights are always decoded.
        options: Further arguments for transformers' `from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model, which can run and generate. To train it, pass it to `parallelize` or to `Trainer`. For adapters,
        it is a `PeftModel` in which they are trainable.

    Raises:
        ValueError: If `convert` refuses the model, a file is damaged, the weights are quantised in an unknown format,
            a scale is missing, unused or of the wrong shape, the experts cannot be given `expert_format`, or the
            placement does not fit.
        OSError: If transformers cannot find the model.
    """
    with raising_together(topology.stage.flat, *_FAILURES):
        require_one_of("expert_format", expert_format, (None, "stored", *FORMATS))
        placement = as_placement(placement)
        if str(path).startswith("~") or ":/" in str(path):  # Any other path may be a name on the hub.
            path = resolved(path)
        if (adapters := find_adapters(path, options)) is not None:
            path, model_class, options = adapters.base, model_class or adapters.base_class, adapters.base_options
        loaded = _load(path, topology, dispatch, placement, model_class, expert_format, options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if expert_format is not None:
        for layer in layers(model):
            layer.experts.requires_grad_(False)
    topology.stage.flat.require_same("from_pretrained", {"expert_format": expert_format})
    parallelize(model, topology, data_parallel=None)
    if adapters is not None:
        with raising_together(topology.stage.flat, *_FAILURES):
            model = adapters.add_to(model)
    return (model, loaded[1]) if options.get("output_loading_info") else model


def _load(
    path: FilePath,
    topology: Topology,
    dispatch: DispatchConfig,
    placement: Placement,
    model_class: Any,
    expert_format: str | None,
    options: dict[str, Any],
) -> Any:
    """Does the part of `from_pretrained` that has no collective, and so may fail on some ranks only."""
    options = _checked(options)
    hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        renaming = family_option(config or path, **hub_options)
        config = transformers.AutoConfig.from_pretrained(config or path, **hub_options | renaming)
        options |= renaming
    model_class = concrete_class(model_class, config, path)
    config_class = config_class_for(model_class, config)
    settings = take_settings(copy.deepcopy(config))
    if settings is not None:
        schemes_of(settings)  # An unknown format is refused before its weights are downloaded.
        options = _with_float_config(options, config_class, path)
        config = options["config"]
        config.dtype = config.dtype or config.get_text_config().dtype or _dtype_of_floats(str(path), hub_options)
    options.setdefault("device_map", {"": topology.device})
    fill = functools.partial(_fill, topology, dispatch, placement, expert_format, settings)
    loader = with_own_loading(model_class, fill)
    loader.config_class = config_class
    return loader.from_pretrained(path, **options)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options to hand to transformers."""
    if options.get("distributed_config") is not None:
        raise ValueError(
            "with a distributed_config, call transformers' own from_pretrained, and ep_implementation='moe_comm'"
        )
    if options.get("use_kernels"):
        warnings.warn("use_kernels is ignored, since a hub kernel may replace a whole MoE block", stacklevel=4)
    # transformers would otherwise ask about remote code on each rank's terminal.
    options = {"trust_remote_code": False, "use_safetensors": True, **options, "use_kernels": False}
    asked = options.pop("quantization_config", None)
    if asked is not None:
        fields = asked if isinstance(asked, dict) else vars(asked)
        if not fields.get("dequantize") and fields.get("run_compressed") is not False:
            raise ValueError(
                "moe_comm decodes and packs weights itself: leave quantization_config out, and give expert_format to "
                "keep the experts in 4 or 8 bits"
            )
    return options


def _with_float_config(options: dict[str, Any], config_class: Any, path: FilePath) -> dict[str, Any]:
    """Returns `options` with a config that has no `quantization_config`, so that transformers builds a plain model."""
    config = options.get("config")
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        # transformers applies options such as `use_cache` only to a config that it reads itself.
        kept = {name: options[name] for name in (*_HUB_OPTIONS, "dtype", "torch_dtype") if name in options}
        offered = {name: value for name, value in options.items() if name not in ("config", "dtype", "torch_dtype")}
        config, unused = config_class.from_pretrained(config or path, return_unused_kwargs=True, **offered)
        options = {name: options[name] for name in unused if name in options} | kept
    take_settings(config)
    return options | {"config": config}


def _dtype_of_floats(name: str, hub_options: dict[str, Any]) -> torch.dtype | None:
    """Returns the dtype for a quantised checkpoint whose config names none, or None if its files have other names.

    transformers would take the dtype of the first tensor, which may be a scale, and it fails at one in E8M0.
    """
    index = _read_json(name, SAFE_WEIGHTS_INDEX_NAME, hub_options)
    file_names = {SAFE_WEIGHTS_NAME} if index is None else set(index["weight_map"].values())
    paths = [_find_file(name, file_name, hub_options) for file_name in sorted(file_names)]
    if None in paths:
        return None
    with Files(filter(None, paths)) as files:
        return main_dtype(files.tensors.values())


def _fill(
    topology: Topology,
    dispatch: DispatchConfig,
    placement: Placement,
    expert_format: str | None,
    settings: dict[str, Any] | None,
    model: Any,
    paths: list[str],
    load_config: Any,
    load: Callable[[dict[str, Any]], set[str]],
) -> None:
    """Converts the empty `model`, and fills it from the files in `paths`."""
    convert(model, dispatch)
    placement = placement.for_layers(named_layers(model))
    adapters = [layer for layer in layers(model) if isinstance(layer, ExpertsAdapter)]
    stacks = {name: layer.is_transposed for layer in adapters for name in stack_names(layer)}
    name, hub_options = str(load_config.pretrained_model_name_or_path), dict(load_config.download_kwargs or {})

    def find_settings() -> dict[str, Any] | None:
        return settings or _modelopt_settings(name, hub_options)

    with Files(Path(path).absolute() for path in paths) as files:
        inventory = Inventory(model, files, load_config.weight_mapping or [], stacks, find_settings)
        filler = Filler(adapters, files, inventory, expert_format, load_config.device_map)
        filler.fill(topology, placement, load)
    source = Source(
        folder=files.paths[0].parent,
        name=name,
        files={path: state_of(path) for path in files.paths},
        file_of=files.file_of,
        tensors=files.tensors,
        quantization_config=inventory.settings,
        encodings=inventory.encodings,
        stacks=inventory.stacks,
        unbuilt=tuple(inventory.unbuilt),
        activation_scales=tuple(inventory.activation_scales),
        packed_as=filler.packed_as,
    )
    remember_source(model, source)


def _modelopt_settings(name: str, hub_options: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the settings that older releases of ModelOpt write beside the config, if the checkpoint has them."""
    settings = _read_json(name, "hf_quant_config.json", hub_options)
    return None if settings is None else {"quant_method": "modelopt", **settings}


def _read_json(name: str, file_name: str, hub_options: dict[str, Any]) -> dict[str, Any] | None:
    path = _find_file(name, file_name, hub_options)
    return None if path is None else json.loads(path.read_bytes())


def _find_file(name: str, file_name: str, hub_options: dict[str, Any]) -> Path | None:
    """Returns the local path of a file of the checkpoint `name`, or None if it has no such file."""
    try:
        path = cached_file(name, file_name, **hub_options)
    except OSError:
        return None
    return None if path is None else Path(path)
