"""What a `quantization_config` says about the weights in a checkpoint."""

from typing import Any, NamedTuple

#: The size of a block that spans all rows or all columns of its matrix.
WHOLE = 0
_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)


class Scheme(NamedTuple):
    """One way in which a checkpoint's weights may be quantised. A weight's tensors tell which scheme it has."""

    format: str  # "fp8", "mxfp4", "nvfp4" or "int"
    block: tuple[int, int]
    bits: int
    has_zero_points: bool = False


_PER_TENSOR = Scheme("fp8", (WHOLE, WHOLE), 8)
_PER_CHANNEL = Scheme("fp8", (1, WHOLE), 8)
_BLOCK_FP8 = Scheme("fp8", (128, 128), 8)
_MXFP8 = Scheme("fp8", (1, 32), 8)
_MXFP4 = Scheme("mxfp4", (1, 32), 4)
_NVFP4 = Scheme("nvfp4", (1, 16), 4)
#: The tensors of ModelOpt's files tell which of these a weight has, so a config need not name its algorithm.
_MODELOPT_SCHEMES = (_NVFP4, _PER_TENSOR, _PER_CHANNEL, _MXFP8)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
#: What each of compressed-tensors' formats means if no group describes the weights.
_USUAL_SCHEMES = {
    "pack-quantized": Scheme("int", (1, 32), 4),
    "mxfp4-pack-quantized": _MXFP4,
    "nvfp4-pack-quantized": _NVFP4,
}


def take_settings(config: Any) -> dict[str, Any] | None:
    """Removes the `quantization_config` from a model's `config` and from the configs inside it, and returns it."""
    found = [vars(config).pop(name, None) for name in ("quantization_config", "compression_config")]
    inner = [getattr(config, name, None) for name in config.sub_configs]
    found += [take_settings(each) for each in inner if each is not None]
    return next((_as_dict(settings) for settings in found if settings), None)


def _as_dict(settings: Any) -> dict[str, Any]:
    return settings if isinstance(settings, dict) else settings.to_dict()


def schemes_of(settings: dict[str, Any]) -> list[Scheme]:
    """Returns the schemes that `settings` allow. It raises for a method that cannot be decoded."""
    method = settings.get("quant_method")
    method = str(getattr(method, "value", method)).lower()
    if method in ("fp8", "mxfp8"):
        of_experts = [_MXFP4, _NVFP4]  # DeepSeek-V4 and MiniMax have experts of 4 bits under these methods.
        if block := settings.get("weight_block_size"):
            return [Scheme("fp8", (block[0], block[1]), 8), *of_experts]
        return [_MXFP8, *of_experts] if method == "mxfp8" else [_PER_TENSOR, _PER_CHANNEL, _BLOCK_FP8, *of_experts]
    if method == "fbgemm_fp8":
        return [_PER_CHANNEL]
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return [_MXFP4]
    if method == "compressed-tensors":
        return _compressed_schemes(settings)
    of_modelopt = settings.get("quantization", settings)  # hf_quant_config.json has one more level.
    algorithm = of_modelopt.get("quant_algo")
    if method.startswith("modelopt") or method == "nvfp4" or (method == "none" and algorithm):
        if algorithm and str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
            raise _unknown(f"ModelOpt's {algorithm}")
        return [_NVFP4._replace(block=(1, of_modelopt.get("group_size") or 16)), *_MODELOPT_SCHEMES]
    raise _unknown(method)


def format_of_experts(settings: dict[str, Any] | None, expert_dtype: str | None) -> str | None:
    """Returns the format in which experts under `settings` can stay packed, or None if the settings tell of none.

    This is for when there are no files to look at. DeepSeek-V4's config gives the `expert_dtype` apart.
    """
    try:
        scheme = _scheme_of_experts(settings, expert_dtype) if settings else None
    except (ValueError, TypeError, AttributeError, LookupError):  # The settings are unknown or malformed.
        return None
    if scheme is None or scheme.has_zero_points:
        return None
    if scheme.format == "int":
        return "int4" if scheme.bits == 4 else None
    return scheme.format


def _scheme_of_experts(settings: dict[str, Any], expert_dtype: str | None) -> Scheme:
    groups = settings.get("config_groups") or {}
    of_experts = {name: group for name, group in groups.items() if "expert" in str(group)}
    schemes = schemes_of(settings | {"config_groups": of_experts or groups})
    of_modelopt = settings.get("quantization", settings)
    by_layer = of_modelopt.get("quantized_layers") or {}
    of_layer = next((entry for name, entry in by_layer.items() if ".experts" in name), of_modelopt)
    if "FP8" in str(of_layer.get("quant_algo")).upper():
        return _PER_TENSOR
    if (expert_dtype or settings.get("expert_dtype")) == "fp4":
        return next(scheme for scheme in (*schemes, _MXFP4) if scheme.bits == 4)
    return schemes[0]


def _compressed_schemes(settings: dict[str, Any]) -> list[Scheme]:
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    for holder in (settings, settings.get("sparsity_config") or {}, *groups):
        if holder.get("format") not in (None, *_COMPRESSED_FORMATS):
            raise _unknown(f"compressed-tensors' format {holder['format']}")
    if settings.get("transform_config"):
        raise _unknown("compressed-tensors' transform_config")
    format = settings.get("format")
    if not groups and format in _USUAL_SCHEMES:
        return [_USUAL_SCHEMES[format]]
    with_weights = [group for group in groups if group.get("weights")]
    return [_compressed_scheme(group["weights"], group.get("format") or format) for group in with_weights]


def _compressed_scheme(weights: dict[str, Any], format: str | None) -> Scheme:
    kind, bits, group = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group")
    blocks: dict[str, Any] = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, group),
        "tensor_group": (1, group),
        "block": weights.get("block_structure"),
    }
    block = blocks.get(strategy)
    if block is None or not all(isinstance(size, int) and size >= 0 for size in block):
        raise _unknown(f"compressed-tensors' strategy {strategy}, in blocks of {block}")
    formats = {
        ("float", 8): "fp8",
        ("float", 4): "nvfp4" if strategy == "tensor_group" or format == "nvfp4-pack-quantized" else "mxfp4",
        ("int", 2): "int",
        ("int", 4): "int",
        ("int", 8): "int",
    }
    has_zero_points = not weights.get("symmetric", True)
    if (kind, bits) not in formats or (has_zero_points and kind != "int"):
        raise _unknown(f"compressed-tensors' {kind} with num_bits={bits} and symmetric={not has_zero_points}")
    return Scheme(formats[kind, bits], (block[0], block[1]), bits, has_zero_points)


def _unknown(what: str) -> ValueError:
    return ValueError(
        f"the checkpoint is quantised with {what}, which moe_comm cannot decode: use one in 16 bits, FP8, MXFP4, "
        "NVFP4, or compressed-tensors' integers of 2, 4 or 8 bits"
    )
