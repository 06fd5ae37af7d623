"""Writes tiny exports of each family into a folder, for the other scripts here to load.

Run these commands from the repository. They need no GPU, and install no second torch.

    pip install --no-deps --target /tmp/servers vllm==0.36.0 sglang==1.0.1 \\
        blake3 cachetools cbor2 cloudpickle einops msgspec orjson py-cpuinfo pybase64 pyzmq
    pip install --no-deps --target /tmp/old transformers==4.57.6 tokenizers==0.22.1 huggingface_hub==0.36.0 \\
        requests certifi charset-normalizer
    python benchmarks/loaders/write_exports.py /tmp/exports
    PYTHONPATH=/tmp/servers python benchmarks/loaders/in_vllm.py /tmp/exports
    PYTHONPATH=/tmp/servers python benchmarks/loaders/in_sglang.py /tmp/exports
    PYTHONPATH=/tmp/old python benchmarks/loaders/in_transformers.py /tmp/exports

Each case has the export `model`, and `logits.safetensors` from the model that was exported. A converted model also has
`adapters` in the servers' layout, and `merged`, which is the model with those adapters in its weights.

Once the loaders have taken the exports, copy `outlines.json` to `tests/samples/served.json`. The tests then fail if an
export no longer has those tensors and keys.
"""

import json
import re
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_comm as mc

SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 64}
TUNED = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
PLAIN = {"rope_type": "default", "rope_theta": 5e4}
QWEN = {"num_experts": 4, "moe_intermediate_size": 32}
SHARED = QWEN | {"shared_expert_intermediate_size": 96}
GLM = {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
LATENT = GLM | {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
HYBRID = {"head_dim": 64, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
CONVERTED = {
    "mixtral": {"num_local_experts": 4, "head_dim": 64, "tie_word_embeddings": True},
    "qwen2_moe": SHARED,
    "qwen3_moe": QWEN | {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3_next": SHARED | HYBRID,
    "deepseek_v2": LATENT | {"first_k_dense_replace": 1},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "rope_parameters": YARN},
    "glm4_moe": GLM,
    "glm4_moe_lite": LATENT,
    "gpt_oss": {"num_local_experts": 4, "head_dim": 64, "intermediate_size": 128, "rope_parameters": YARN | TUNED},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 64, "partial_rotary_factor": 0.5},
    "olmoe": {"num_experts": 4},
}


def tiny(family, **settings):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(SIZES | {"rope_parameters": PLAIN} | settings))
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():  # With no two values alike, a value shows where its tensor went.
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.1)
    return model


def add_mtp(folder):
    """Adds DeepSeek's layer for multi-token prediction to a checkpoint of two layers."""
    tensors = load_file(folder / "model.safetensors")
    shapes = {name.split("layers.1.")[1]: tensor.shape for name, tensor in tensors.items() if "layers.1." in name}
    shapes |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), (128,))
    shapes |= {"eh_proj.weight": (128, 256), "embed_tokens.weight": (128, 128), "shared_head.head.weight": (128, 128)}
    tensors |= {f"model.layers.2.{name}": torch.randn(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_logits(model, case):
    ids = torch.arange(3, 99)[None]
    with torch.no_grad():
        save_file({"ids": ids, "logits": model.eval()(ids).logits}, case / "logits.safetensors")


def converted(family, case):
    """Writes a source and its export, and returns the model."""
    tiny(family, num_experts_per_tok=2, **CONVERTED[family]).save_pretrained(case / "source")
    if family == "deepseek_v3":
        add_mtp(case / "source")
    letters = {letter: number for number, letter in enumerate(["<|endoftext|>", *"abc"])}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(case / "source")
    model = mc.hf.from_pretrained(case / "source", mc.Topology())
    tokenizer = transformers.AutoTokenizer.from_pretrained(case / "source", extra_special_tokens=["<tool>"])
    mc.hf.save_pretrained(model, case / "model", processing_class=tokenizer)
    save_logits(model, case)
    return model


def add_adapters(model, case):
    lora = peft.LoraConfig(
        r=4,
        use_rslora=True,
        rank_pattern={"o_proj": 2},
        target_modules=["o_proj"] + ([] if case.name == "qwen3_next" else ["q_proj", "q_a_proj"]),
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(model, lora)
    mc.hf.save_pretrained(model, case / "adapters", adapter_layout="per_expert")
    mc.hf.save_pretrained(model, case / "merged", merge_adapters=True)


def upcycled(family, case):
    model = mc.hf.upcycle(tiny(family, head_dim=64, tie_word_embeddings=True), num_experts=4, top_k=2)
    mc.hf.save_pretrained(model, case / "model")
    save_logits(model, case)


def pretrained(case):
    attention = {name: size for name, size in LATENT.items() if name not in GLM}
    model = tiny("deepseek_v3", **attention, first_k_dense_replace=2)
    router = mc.TopKRouter(128, 4, 2, score="sigmoid", bias_update_rate=0.01)
    model.model.layers[1].mlp = mc.MoE(router, mc.Experts(128, 32, 4), shared_expert=mc.GatedMLP(128, 32))
    mc.hf.export(
        model, case / "model", transformers.DeepseekV3Config(**SIZES, **attention, rope_parameters=dict(PLAIN))
    )
    save_logits(model, case)


def outline(case):
    """Returns an export's kinds of tensors, and the fields that its config has beyond those of transformers' own."""
    names = json.loads((case / "model/model.safetensors.index.json").read_text())["weight_map"]
    ours, stock = (json.loads((case / folder / "config.json").read_text()) for folder in ("model", "source"))
    return {
        "tensors": sorted({re.sub(r"\.\d+\.", ".N.", name) for name in names}),
        "config": {key: value for key, value in ours.items() if key not in stock},
    }


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    root = Path(sys.argv[1])
    for name in CONVERTED:
        add_adapters(converted(name, root / name), root / name)
    for name in ("llama", "qwen2", "qwen3"):
        upcycled(name, root / f"upcycled-{name}")
    pretrained(root / "pretrained-deepseek_v3")
    (root / "outlines.json").write_text(json.dumps({name: outline(root / name) for name in CONVERTED}, indent=1) + "\n")
