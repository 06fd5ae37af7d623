"""Builds a small model of any transformers family that has experts, or else its MoE block alone."""

import contextlib
import importlib
import inspect

import torch
import transformers

from moe_comm.parallel.discovery import is_transformers_experts

SMALL = {
    64: "hidden_size d_model",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size ffn_dim dense_intermediate_size",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim qk_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim",
    4: "num_attention_heads num_key_value_heads num_hidden_layers",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts n_group",
    1: "topk_group first_k_dense_replace num_dense_layers enable_moe_block",
    0: "pad_token_id bos_token_id eos_token_id",
    128: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
#: These families' configs refuse the usual sizes.
EXCEPTIONS = {
    "dots1": {"n_shared_experts": 1},
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": {"qk_rope_head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}


def shrunk(config_class, family):
    fields = inspect.signature(config_class).parameters
    settings = {name: size for name, size in (SIZES | EXCEPTIONS.get(family, {})).items() if name in fields}
    if "enable_moe_block" in settings:
        settings["enable_moe_block"] = True
    return config_class(**settings)


def has_experts(module):
    return any(is_transformers_experts(part) for part in module.modules())


def candidates(family):
    """Pairs of a small module with experts, and its kind: whole models first."""
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    classes = [c for c in vars(source).values() if inspect.isclass(c) and c.__module__ == source.__name__]
    models = [c for c in classes if issubclass(c, transformers.PreTrainedModel) and c.config_class is not None]
    models.sort(key=lambda c: not c.__name__.endswith("ForCausalLM"))
    blocks = [c for c in classes if c not in models and "self.experts = " in inspect.getsource(c)]
    configs = list(dict.fromkeys(c.config_class for c in models))
    builders = [(c, c.config_class, (), "model") for c in models]
    builders += [(c, config, layer, "block") for c in blocks for config in configs for layer in ((), (3,))]
    for build, config_class, layer, kind in builders:
        with contextlib.suppress(Exception):
            config = shrunk(config_class, family)
            with torch.device("meta"):
                sketch = build(config, *layer)
            if has_experts(sketch) and sum(p.numel() for p in sketch.parameters()) < 3e7:
                torch.manual_seed(0)
                module = build(config, *layer).float().eval()
                for name, parameter in module.named_parameters():
                    if kind == "block" or "experts" in name or not parameter.any():
                        torch.nn.init.normal_(parameter, std=0.1)
                if outputs(module, kind, 0).isfinite().all():
                    return module, kind
    return None, None


def outputs(module, kind, rank):
    torch.manual_seed(rank)
    result = module(torch.randint(3, 100, (2, 6 + rank)) if kind == "model" else torch.randn(2, 6 + rank, 64))
    return result if torch.is_tensor(result) else result[0]
