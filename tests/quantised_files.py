"""Small checkpoints in the published formats, and their values.

Nothing here uses moe_comm. Codes and scales are drawn at random, so that the scales differ widely. compressed-tensors
packs and decodes its own formats, and the others are decoded one value at a time, by indexing.
"""

import json
from functools import partial

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from hf_models import small_model
from safetensors.torch import load_file, save_file

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def scales_about(size, *shape):
    return size * 2 ** (4 * torch.rand(shape) - 3)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def fp4_values(codes):
    columns = torch.arange(2 * codes.shape[-1])
    return E2M1[(codes.long()[..., columns // 2] >> (4 * (columns % 2))) & 15]


def spread(scales, shape, block):
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    return scales.double()[..., rows[:, None], columns].float()


# Each of these takes a weight's name and shape, and returns its tensors and its values.


def block_fp8(name, shape, block=(24, 20), dtype=torch.float32, scales_name=lambda name: f"{name}_scale_inv"):
    codes = (60 * torch.randn(shape)).to(FP8)
    grid = (-(-size // step) for size, step in zip(shape[-2:], block, strict=True))
    scales = scales_about(0.004, *shape[:-2], *grid).to(dtype)
    return {name: codes, scales_name(name): scales}, codes.float() * spread(scales, shape, block)


def fp8_with_a_grid_for_each_half(name, shape):
    if not name.endswith("gate_up_proj"):
        return block_fp8(name, shape)
    (gate, gate_values), (up, up_values) = (block_fp8(name, (shape[0], shape[1] // 2, shape[2])) for _ in range(2))
    return {key: torch.cat([gate[key], up[key]], 1) for key in gate}, torch.cat([gate_values, up_values], 1)


def per_tensor_fp8(name, shape):
    codes, scale = (60 * torch.randn(shape)).to(FP8), scales_about(0.004)
    activations = {name.replace("weight", "input_scale"): torch.rand(())}
    return {name: codes, f"{name}_scale": scale, **activations}, codes.float() * scale


def gpt_oss_mxfp4(name, shape):
    experts, columns, rows = shape
    blocks = random_bytes(experts, rows, columns // 32, 16)
    exponents = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
    values = torch.ldexp(fp4_values(blocks), exponents.int()[..., None] - 127)
    return {f"{name}_blocks": blocks, f"{name}_scales": exponents}, values.flatten(2).mT


def deepseek_v4(name, shape):
    def scales_name(name):
        return name.replace(".weight", ".scale")

    if ".experts." not in name:
        return block_fp8(name, shape, dtype=E8M0, scales_name=scales_name)
    codes, scales = random_bytes(shape[0], shape[1] // 2), scales_about(0.1, shape[0], shape[1] // 32).to(E8M0)
    return {name: codes.view(torch.int8), scales_name(name): scales}, fp4_values(codes) * spread(scales, shape, (1, 32))


def modelopt_nvfp4(name, shape):
    codes, scales = random_bytes(shape[0], shape[1] // 2), scales_about(100, shape[0], shape[1] // 16).to(FP8)
    second = scales_about(0.002)
    tensors = {name: codes, f"{name}_scale": scales, f"{name}_scale_2": second}
    tensors[name.replace("weight", "input_scale")] = torch.rand(())
    return tensors, fp4_values(codes) * spread(scales, shape, (1, 16)) * second


def by_compressed_tensors(format, weights, tensors):
    """Returns the values that compressed-tensors decodes, in fp32 where it takes its dtype from the scales."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    if "fp4" not in format:
        tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(format).decompress(tensors, scheme)["weight"].float()


def compressed(format, weights, name, shape, dtype=torch.bfloat16):
    rows, columns = shape
    block = weights.get("block_structure") or (1, weights.get("group_size") or columns)
    grid, bits = (-(-rows // block[0]), columns // block[1]), weights["num_bits"]
    if format == "float-quantized":
        tensors = {"weight": (60 * torch.randn(shape)).to(FP8), "weight_scale": scales_about(0.004, *grid).to(dtype)}
    elif format == "nvfp4-pack-quantized":
        tensors = {"weight_packed": random_bytes(rows, columns // 2), "weight_scale": scales_about(100, *grid).to(FP8)}
        tensors["weight_global_scale"] = scales_about(4000, 1)
    elif format == "mxfp4-pack-quantized":
        exponents = torch.randint(120, 125, grid, dtype=torch.uint8)
        tensors = {"weight_packed": random_bytes(rows, columns // 2), "weight_scale": exponents}
    else:
        integers = partial(torch.randint, -(2 ** (bits - 1)), 2 ** (bits - 1), dtype=torch.int8)
        tensors = {"weight": integers(shape), "weight_scale": scales_about(2**-bits, *grid).to(dtype)}
        if format == "pack-quantized":
            tensors["weight_packed"] = pack_to_int32(tensors.pop("weight"), bits)
            tensors["weight_shape"] = torch.tensor(shape)
        if not weights.get("symmetric", True):
            tensors["weight_zero_point"] = pack_to_int32(integers(grid) // 4, bits, packed_dim=0)
    values = by_compressed_tensors(format, weights, tensors)
    if format == "nvfp4-pack-quantized":  # compressed-tensors rounds these values to bf16.
        exact = fp4_values(tensors["weight_packed"]) * spread(tensors["weight_scale"], shape, block)
        exact /= tensors["weight_global_scale"]
        torch.testing.assert_close(exact, values, rtol=2**-7, atol=0)
        values = exact
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}, values


def with_reordered_groups(name, shape):
    """GPTQ's older files name each column's group."""
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
    tensors, values = compressed("pack-quantized", weights, name, shape)
    scales, groups = tensors[f"{name}_scale"].float(), torch.randperm(shape[1]) // 16
    return tensors | {f"{name}_g_idx": groups.int()}, (values / spread(scales, shape, (1, 16))) * scales[:, groups]


def of_compressed_tensors(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return partial(compressed, format, weights), settings


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [24, 20]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FLOAT4, FLOAT8 = {"num_bits": 4, "type": "float"}, {"num_bits": 8, "type": "float"}
#: For each format, the function that draws a weight, and the `quantization_config`.
FORMATS = {
    "fp8": (block_fp8, BLOCKS),
    "fp8 with bf16 scales": (partial(block_fp8, dtype=torch.bfloat16), BLOCKS),
    "fp8 in square blocks": (partial(block_fp8, block=(24, 24)), BLOCKS | {"weight_block_size": [24, 24]}),
    "fp8 by halves": (fp8_with_a_grid_for_each_half, BLOCKS),
    "fp8 by tensor": (per_tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8 by channel": of_compressed_tensors("float-quantized", **FLOAT8, strategy="channel"),
    "fp8 of compressed-tensors": of_compressed_tensors(
        "float-quantized", **FLOAT8, strategy="block", block_structure=[16, 8]
    ),
    "mxfp4": (gpt_oss_mxfp4, {"quant_method": "mxfp4"}),
    "mxfp4 of deepseek": (deepseek_v4, BLOCKS | {"scale_fmt": "ue8m0"}),
    "mxfp4 of compressed-tensors": of_compressed_tensors(
        "mxfp4-pack-quantized", **FLOAT4, strategy="group", group_size=32
    ),
    "int4": of_compressed_tensors("pack-quantized", **INT4),
    "int4 in groups of 16": of_compressed_tensors("pack-quantized", **INT4 | {"group_size": 16}),
    "int4 by channel": of_compressed_tensors("pack-quantized", num_bits=4, type="int", strategy="channel"),
    "int4 with zero points": of_compressed_tensors("pack-quantized", **INT4, symmetric=False),
    "int4 reordered": (with_reordered_groups, of_compressed_tensors("pack-quantized", **INT4 | {"group_size": 16})[1]),
    "int8": of_compressed_tensors("int-quantized", num_bits=8, type="int", strategy="channel"),
    "int8 in words": of_compressed_tensors("pack-quantized", **INT4 | {"num_bits": 8}),
    "nvfp4": of_compressed_tensors("nvfp4-pack-quantized", **FLOAT4, strategy="tensor_group", group_size=16),
    "nvfp4 of modelopt": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def is_of_experts(name):
    return ".experts." in name and ".shared" not in name and not name.endswith("bias")


def is_projection(name):
    return is_of_experts(name) or name.endswith(("o_proj.weight", "up_proj.weight", "wkv.weight"))


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


def edit_tensors(folder, change):
    """`change` takes the checkpoint's tensors, and returns the new ones."""
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_checkpoints(model, folder, format, is_quantised=is_projection, layout=dict, **saving):
    """Writes `model` with new weights in `format` to `folder / "packed"`, and their values to `folder / "decoded"`."""
    draw, settings = FORMATS[format]
    torch.manual_seed(2)
    for name in ("packed", "decoded"):
        model.save_pretrained(folder / name, **saving)
    packed, decoded = {}, {}
    for name, tensor in layout(load_file(folder / "decoded/model.safetensors")).items():
        tensors, decoded[name] = draw(name, tensor.shape) if is_quantised(name) else ({name: tensor}, tensor)
        packed |= tensors
    edit_tensors(folder / "packed", lambda _: packed)
    edit_tensors(folder / "decoded", lambda _: decoded)
    edit_config(folder / "packed", quantization_config=settings)


def stock_model(folder):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, experts_implementation="eager", dtype=torch.float32)


SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1, "num_experts": 3}


def qwen(**settings):
    return small_model("qwen3_moe", **SIZES | {"tie_word_embeddings": False} | settings)


def qwen_vl(hidden_size=80):
    torch.manual_seed(0)
    text = SIZES | {"vocab_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
    vision |= {"out_hidden_size": hidden_size, "deepstack_visual_indexes": [], "patch_size": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text | {"hidden_size": hidden_size}, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def transposed_stacks(tensors):
    return {name: tensor.mT if is_of_experts(name) else tensor for name, tensor in tensors.items()}


def by_expert(tensors):
    """Llama 4's quantised files have a matrix `[out, in]` for each expert, and its 16-bit files have stacks."""
    split = {name: tensor for name, tensor in tensors.items() if not is_of_experts(name)}
    for name in tensors.keys() - split.keys():
        module, _, stack = name.rpartition(".")
        parts = ("down_proj",) if stack == "down_proj" else ("gate_proj", "up_proj")
        for expert, matrix in enumerate(tensors[name].mT):
            split |= {f"{module}.{expert}.{p}.weight": m for p, m in zip(parts, matrix.chunk(len(parts)), strict=True)}
    return dict(sorted(split.items()))


def write(folder, format, **of_qwen):
    """Writes the format for a family that is published in it."""
    if format == "mxfp4":
        write_checkpoints(small_model("gpt_oss", hidden_size=64), folder, format, is_of_experts)
    elif format == "mxfp4 of deepseek":
        sizes = {"hidden_size": 64, "intermediate_size": 32, "n_routed_experts": 4, "head_dim": 32}
        sizes |= {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "num_key_value_heads": 1}
        write_checkpoints(small_model("deepseek_v4", **sizes), folder, format)
    elif format == "fp8 by halves":
        write_checkpoints(qwen(**of_qwen), folder, format, save_original_format=False)
    elif format == "fp8 in square blocks":
        write_checkpoints(qwen_vl(), folder, format, is_of_experts, transposed_stacks, save_original_format=False)
    else:
        write_checkpoints(qwen(**of_qwen), folder, format)
    return folder / "packed"
