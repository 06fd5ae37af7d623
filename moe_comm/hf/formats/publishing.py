"""The tensors and the `quantization_config` in which experts are published that were packed here."""

from collections.abc import Iterable
from typing import Any

import torch

from ...kernels.packing import Packing
from .encoding import Encoding
from .files import StoredTensor
from .stacks import StoredStack

_COMPRESSED = {
    "int4": ("pack-quantized", {"type": "int", "strategy": "group", "group_size": 32}),
    "mxfp4": ("mxfp4-pack-quantized", {"type": "float", "strategy": "group", "group_size": 32}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "strategy": "tensor_group", "group_size": 16}),
}


def new_encodings(stack: StoredStack, format: str) -> dict[str, Encoding]:
    """Returns an encoding in `format` for each of the stack's weights."""
    whole = stack.new_packing(format)
    packing = whole._replace(rows=whole.rows // whole.parts, parts=1)
    if stack.is_interleaved or stack.other_steps:
        raise ValueError(f"the files reorder the rows of {stack.names[0]}, so it can be written only as floats")
    if format != "fp8" and packing.columns % packing.block[1]:
        raise ValueError(
            f"files in {format} hold whole blocks of {packing.block[1]} inputs, but {stack.names[0]} has "
            f"{packing.columns} inputs: write it as floats, or in fp8"
        )
    return {name: _encoding(name, stack, packing) for name in stack.names}


def _is_like_gpt_oss(stack: StoredStack) -> bool:
    return stack.is_stacked and stack.is_transposed


def _encoding(name: str, stack: StoredStack, packing: Packing) -> Encoding:
    stacked = stack.shape[:1] if stack.is_stacked else ()
    rows, columns = packing.rows, packing.columns
    _, down, along = packing.scales_shape

    def stored(suffix: str, dtype: torch.dtype, *shape: int) -> StoredTensor:
        return StoredTensor(name + suffix, dtype, (*stacked, *shape))

    if packing.format == "fp8":
        if stack.is_transposed:
            rows, columns, down, along = columns, rows, along, down
        codes = stored("", torch.float8_e4m3fn, rows, columns)
        scales = stored("_scale_inv", packing.scale_dtype, down, along)
        return Encoding(packing, codes, scales, is_transposed=stack.is_transposed)
    if packing.format == "int4":
        codes = stored("_packed", torch.int32, rows, columns // 8)
        shape = StoredTensor(f"{name}_shape", torch.int64, (len(codes.shape),))
        return Encoding(packing, codes, stored("_scale", packing.scale_dtype, down, along), shape=shape)
    codes = stored("_packed", torch.uint8, rows, columns // 2)
    if packing.format == "nvfp4":
        scales = stored("_scale", packing.scale_dtype, down, along)
        return Encoding(packing, codes, scales, global_scales=stored("_global_scale", torch.float32, 1))
    if _is_like_gpt_oss(stack):
        codes = stored("_blocks", torch.uint8, rows, along, packing.block[1] // 2)
        return Encoding(packing, codes, stored("_scales", torch.uint8, down, along))
    return Encoding(packing, codes, stored("_scale", torch.uint8, down, along))


def new_settings(format: str, stacks: Iterable[StoredStack], float_modules: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config` for files in which only `stacks` are in `format`."""
    if format == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": float_modules,  # transformers reads this key, and the servers prefer the next.
            "ignored_layers": float_modules,
        }
    if format == "mxfp4" and all(map(_is_like_gpt_oss, stacks)):
        return {"quant_method": "mxfp4", "modules_to_not_convert": float_modules}
    name, weights = _COMPRESSED[format]
    group = {
        "targets": ["Linear"],
        "format": name,
        "weights": {"num_bits": 4, "symmetric": True, "dynamic": False, **weights},
        "input_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": float_modules,
    }
