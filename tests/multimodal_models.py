"""Small vision-language models, and batches for them with and without an image."""

import torch
import transformers

VOCABULARY = 48
IMAGE, VIDEO, START, END = range(44, 48)
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_PATCHES = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_QWEN_VISION = _PATCHES | {"out_hidden_size": 32, "num_position_embeddings": 16, "temporal_patch_size": 1}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_TOKENS = _TOKENS | {"vision_start_token_id": START, "vision_end_token_id": END}
_MARKED_TOKENS = _TOKENS | {"image_start_token_id": START, "image_end_token_id": END}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}


def _rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


#: Each family's settings for the text model, for the vision tower, and for the whole.
FAMILIES = {
    "qwen3_vl_moe": (
        _EXPERTS | {"num_experts": 4, "intermediate_size": 24, "head_dim": 16} | _rope(4, 2, 2),
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
        _QWEN_TOKENS,
    ),
    "qwen3_5_moe": (
        _EXPERTS
        | {"num_experts": 4, "shared_expert_intermediate_size": 16, "head_dim": 16}
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | _rope(2, 1, 1, partial_rotary_factor=0.5),
        _QWEN_VISION,
        _QWEN_TOKENS,
    ),
    "glm4v_moe": (
        _EXPERTS | {"n_routed_experts": 4, "intermediate_size": 24} | _rope(2, 1, 1, partial_rotary_factor=0.5),
        _PATCHES | {"out_hidden_size": 32, "image_size": 8, "temporal_patch_size": 1},
        _MARKED_TOKENS | {"video_start_token_id": 42, "video_end_token_id": 43},
    ),
    "ernie4_5_vl_moe": (
        {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [16, 8], "intermediate_size": 24}
        | {"mlp_layer_types": ["sparse", "sparse"]}
        | _rope(3, 3, 2),
        _PATCHES,
        _MARKED_TOKENS | {"video_start_token_id": 42, "video_end_token_id": 43},
    ),
    "llama4": (
        {"num_local_experts": 4, "intermediate_size": 16, "intermediate_size_mlp": 24, "head_dim": 16},
        _LAYERS
        | {"image_size": 8, "intermediate_size": 64, "vision_output_dim": 16}
        | {"projector_input_dim": 16, "projector_output_dim": 16},
        {"image_token_index": IMAGE},
    ),
    "gemma4": (
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"intermediate_size": 24, "head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
        _LAYERS
        | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8}
        | {"pooling_kernel_size": 2, "position_embedding_size": 8},
        _TOKENS | {"audio_token_id": 43},
    ),
}


def small_multimodal_model(family):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    text, vision, whole = FAMILIES[family]
    vision = vision | {"initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=vision, **whole)
    return transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")


def batch_of(family, seed, has_image):
    """One padded sequence. An image is 4 by 4 patches, and takes four tokens."""
    noise = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 40, (1, 12), generator=noise)
    ids[:, -2:] = 0
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if has_image:
        ids[0, 1:7] = torch.tensor([START, IMAGE, IMAGE, IMAGE, IMAGE, END])
        batch |= _image(family, ids, noise)
    return batch | {"labels": ids.masked_fill(ids == 0, -100)}


def _image(family, ids, noise):
    if family == "llama4":
        return {"pixel_values": torch.randn(1, 3, 8, 8, generator=noise)}
    patches = torch.randn(16, 12, generator=noise)
    types = (ids == IMAGE).int()
    if family == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4))
        return {"pixel_values": patches[None], "image_position_ids": places[None], "mm_token_type_ids": types}
    image = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": types}
    if family == "ernie4_5_vl_moe":
        image["moe_mm_token_type_ids"] = (ids >= IMAGE).int()
    return image
