"""Finds every MoE family of the installed transformers, and builds a small model of each, with batches for it."""

import dataclasses
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

#: A family is tried as the class that it has for the first of these tasks.
TASKS = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "TOKEN_CLASSIFICATION")
CLASS_NAMES = {}
for task in reversed(TASKS):
    CLASS_NAMES |= getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")

EXPERT_COUNTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
FIRST_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
#: Text has the ids from 3 up to this one, and special tokens follow.
FIRST_SPECIAL = 100
MOST_PARAMETERS = 30_000_000
#: One head of 128 is what most families have, so their settings for RoPE still fit.
SMALL = {
    128: "hidden_size d_model vocab_size vocab_size_per_layer_input unpadded_vocab_size out_hidden_size output_dim "
    "text_hidden_size adapter_in_dim adapter_out_dim adapter_input_size thinker_hidden_size projection_hidden_size "
    "vision_hidden_size audio_hidden_size output_proj_dims",
    48: "intermediate_size ffn_dim ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim dense_intermediate_size "
    "intermediate_size_mlp first_dense_intermediate_size mlp_only_intermediate_size projection_intermediate_size "
    "projector_hidden_size projection_hidden_dim mlp_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim moe_hidden_size",
    16: "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank downsample_hidden_size hidden_size_per_layer_input "
    "ssm_state_size mamba_d_state mamba_chunk_size chunk_size position_embedding_size vision_output_dim "
    "projector_input_dim projector_output_dim",
    8: f"{EXPERT_COUNTS} mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layers zero_expert_num",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts n_group num_layers num_decoder_layers encoder_layers "
    "decoder_layers depth index_n_heads index_num_heads indexer_n_heads linear_num_heads linear_num_value_heads",
    1: "num_attention_heads num_key_value_heads num_heads n_heads encoder_attention_heads decoder_attention_heads "
    "swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads o_groups topk_group first_k_dense_replace "
    "num_dense_layers n_shared_experts",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
#: Some families' configs leave these at None, though their models need them.
NEEDED = {*EXPERT_COUNTS.split(), "num_experts_per_tok", "top_k_experts", "moe_intermediate_size", "n_shared_experts"}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_SAM = {"output_channels": 16, "downsample_channels": [16, 128]}
#: What else a family's config needs, beyond the sizes above.
EXCEPTIONS = {
    "aria": {"projector_patch_to_query_dict": {64: 4}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
        "vision_config": {"sam_config": _SAM},
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots3_note": {
        "text_config": {"swa_num_attention_heads": 1, "swa_num_key_value_heads": 1, "swa_q_lora_rank": 16},
        "vision_config": {"pyramid_num_routed": [-1, -1, 4, 8]},
    },
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [32, 16]}},
    "gemma4": {"text_config": {"enable_moe_block": True}},
    "hunyuan_v1_moe": {"head_dim": 128},
    "inkling_mm_model": {"vision_config": {"patch_size": 2}},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 512}},
    "mimo_v2_flash": {"num_attention_heads": 2},
    "muse_spark": {"audio_config": {"hidden_sizes": [8, 8, 8, 8]}},
    "nemo_speechlm": {"text_config": {"hybrid_override_pattern": "ME*E"}},
    "nemotron_h_omni": {"audio_config": {"projection_hidden_size": 16, "projection_bias": False}},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen3_omni_moe": {
        "thinker_config": {"vision_start_token_id": 127},
        "talker_config": {"spatial_merge_size": 2, "text_config": {"shared_expert_intermediate_size": 32}},
        "code2wav_config": {"decoder_dim": 32, "codebook_size": 16},
    },
    "qwen4_exp": {"text_config": _INDEXER | {"indexer_budget": 2048, "indexer_compress_ratio": 4}},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "unlimited_ocr": {"vision_config": {"sam_config": _SAM}},
    "zaya": {"num_experts_per_tok": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
}
#: This drafter shares Gemma 4's config for text, but refuses its experts.
DENSE = {"gemma4_assistant"}


def families():
    """Returns the `model_type` of each family that reads or writes text, and whose config has routed experts."""
    configs = {name: transformers.CONFIG_MAPPING[name] for name in CLASS_NAMES if name not in DENSE}
    # The text model of a vision-language family has a `model_type` too, but is no family of its own.
    inner = {
        part for whole in configs.values() for part, _ in _parts(whole).values() if part.__module__ == whole.__module__
    }
    return sorted(name for name, config in configs.items() if config not in inner and _has_experts(config))


def _has_experts(config_class):
    has_count = any(name in _defaults(config_class) for name in EXPERT_COUNTS.split())
    return has_count or any(_has_experts(part) for part, _ in _parts(config_class).values())


def _defaults(config_class):
    return {field.name: field.default for field in dataclasses.fields(config_class)}


def _parts(config_class):
    """Returns the class of each config inside a composite one, and the settings that it starts from."""
    if not getattr(config_class, "sub_configs_defaults", None):  # Older configs name only the classes.
        return {name: (part, {}) for name, part in config_class.sub_configs.items() if dataclasses.is_dataclass(part)}
    parts = {}
    for name, spec in config_class.sub_configs_defaults.items():
        if dataclasses.is_dataclass(spec.config_class):
            parts[name] = spec.config_class, spec.init_kwargs
        elif spec.model_type in transformers.CONFIG_MAPPING:
            parts[name] = (
                transformers.CONFIG_MAPPING[spec.model_type],
                spec.init_kwargs | {"model_type": spec.model_type},
            )
    return parts


def _small_settings(config_class, given, exceptions, special_ids):
    settings, usual, parts = dict(given), _defaults(config_class) | given, _parts(config_class)
    for name, default in usual.items():
        if name in NEEDED and isinstance(default, int | None):
            settings[name] = SIZES[name]
        elif name in SIZES and isinstance(default, int):
            settings[name] = min(SIZES[name], default)
        elif name == "image_size":
            settings[name] = 8 * usual["patch_size"]
        elif name in FIRST_TOKENS:
            settings[name] = FIRST_TOKENS.index(name)
        elif re.search(r"_token_(id|index)$", name):
            settings[name] = next(special_ids)
    settings |= exceptions
    for name, (part, start) in parts.items():
        settings[name] = _small_settings(part, start, exceptions.get(name, {}), special_ids)
    return settings


def small_config(family):
    config_class = transformers.CONFIG_MAPPING[family]
    return config_class(**_small_settings(config_class, {}, EXCEPTIONS.get(family, {}), itertools.count(FIRST_SPECIAL)))


def small_model(family):
    """Returns a model with random weights, which are the same in each call."""
    model_class, config = getattr(transformers, CLASS_NAMES[family]), small_config(family)
    with torch.device("meta"):
        sizes = {name: parameter.numel() for name, parameter in model_class(config).named_parameters()}
    if sum(sizes.values()) > MOST_PARAMETERS:
        raise ValueError(f"{family} is still too large, above all in {max(sizes, key=sizes.get)}: add it to EXCEPTIONS")
    torch.manual_seed(0)
    model = model_class(config).float()
    for name, tensor in model.state_dict().items():
        # Weights that start at zero, such as a router's bias, would hide a mistake.
        if tensor.is_floating_point() and ("experts" in name or not tensor.any()):
            tensor.normal_(std=0.1)
    return model


def text_model(model):
    """Returns the part of `model` to call. Qwen3-Omni as a whole only generates, and its thinker is what trains."""
    return getattr(model, "thinker", model)


def batch_of(model, seed, has_image=False):
    """Returns arguments for two sequences, whose length depends on `seed`. The second is padded."""
    model, noise = text_model(model), torch.Generator().manual_seed(seed)
    takes = inspect.signature(model.forward).parameters
    ids = torch.randint(3, FIRST_SPECIAL, (2, 6 + seed), generator=noise)
    batch = {}
    if has_image:
        batch, tokens = _image(model, noise)
        before_text = torch.stack([tokens, torch.randint(3, FIRST_SPECIAL, tokens.shape, generator=noise)])
        ids = torch.cat([ids[:, :1], before_text, ids[:, 1:]], dim=1)
        is_image = (ids == _image_token(model.config)).int()
        batch |= {name: is_image for name in ("mm_token_type_ids", "moe_mm_token_type_ids") if name in takes}
    ids[1, -2:] = 0
    batch |= {"input_ids": ids, "attention_mask": (ids != 0).long(), "use_cache": False}
    if "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = ids.clamp(3, FIRST_SPECIAL - 1)
    if "labels" in takes and model.can_generate():
        batch["labels"] = ids.masked_fill(ids == 0, -100)
    return batch


def takes_images(model):
    return getattr(text_model(model).config, "vision_config", None) is not None


def _image_token(config):
    return config.image_token_id if hasattr(config, "image_token_id") else config.image_token_index


def _image(model, noise):
    """Returns the arguments for one image, in the form that the tower takes, and the tokens that stand for it."""
    encoder = next(module for module in model.modules() if hasattr(module, "get_image_features"))
    takes, vision = inspect.signature(encoder.get_image_features).parameters, model.config.vision_config
    patch = getattr(vision, "patch_size", None)
    grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
    if model.config.model_type.startswith("inkling2"):
        shape, image = (4, 1, 2 * patch, 2 * patch, 3), {"image_grid_thw": torch.tensor([[1, 2, 2]])}
    elif model.config.model_type.startswith("inkling"):
        shape, image = (4, vision.temporal_patch_size, patch, patch, 3), {}
    elif model.config.model_type == "kimi_k25":
        shape, image = (16, 3, patch, patch), grid
    elif "image_grid_thw" in takes:
        shape, image = (16, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2), grid
    elif "image_grid_hw" in takes:
        shape, image = (16, 3 * patch**2), {"image_grid_hw": torch.tensor([[4, 4]])}
    elif "image_position_ids" in takes:
        shape = (1, 36, 3 * patch**2)
        image = {"image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]}
    else:
        side = getattr(vision, "sam_config", vision).image_size
        shape = (1, 3, side, side)
        image = {"image_sizes": torch.tensor([[side, side]])} if "image_sizes" in takes else {}
    image["pixel_values"] = torch.randn(shape, generator=noise)
    with torch.no_grad():
        features = encoder.get_image_features(**image, return_dict=True).pooler_output
    count = sum(part.numel() for part in features) // model.config.get_text_config().hidden_size
    return image, torch.full((count,), _image_token(model.config))
