"""The size of packed experts, and the format that a config says they are published in."""

from typing import Any

#: The bytes of a code, and its share of the scale that it has with the other values of a block of the usual size.
BYTES_PER_VALUE = {"fp8": 1 + 4 / 128**2, "mxfp4": 1 / 2 + 1 / 32, "int4": 1 / 2 + 2 / 32, "nvfp4": 1 / 2 + 1 / 16}
#: The names that a quantization_config has for each format, under any of `_NAMING_KEYS`.
_FORMATS = {
    "fp8": "fp8",
    "float-quantized": "fp8",
    "fp4": "mxfp4",
    "mxfp4": "mxfp4",
    "mxfp4-pack-quantized": "mxfp4",
    "pack-quantized": "int4",
    "nvfp4": "nvfp4",
    "nvfp4-pack-quantized": "nvfp4",
}
#: DeepSeek-V4 names its experts' format apart from that of its other weights, so that key comes first.
_NAMING_KEYS = "expert_dtype", "format", "quant_algo", "quant_method"


def stored_format(config: dict[str, Any]) -> str | None:
    """Returns the format of the experts in the files that go with a parsed config.json, or None if it names none."""
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and isinstance(part.get("quantization_config"), dict):
            settings = part | part["quantization_config"]
            names = [str(settings.get(key)).lower() for key in _NAMING_KEYS]
            return next((_FORMATS[name] for name in names if name in _FORMATS), None)
    return None
