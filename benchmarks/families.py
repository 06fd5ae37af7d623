"""Tries every transformers family that has the experts interface, shrunk, against itself unconverted.

A family is tried as a whole model where its shrunk config runs on text, and otherwise as its MoE block alone.
"""

import contextlib
import copy
import importlib
import inspect
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from common import benchmark, report

import moe_comm as mc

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


def shrunk(config_class):
    fields = inspect.signature(config_class).parameters
    settings = {name: size for name, size in SIZES.items() if name in fields}
    if "enable_moe_block" in settings:
        settings["enable_moe_block"] = True
    return config_class(**settings)


def has_experts(module):
    return any("is_transposed" in vars(part) for part in module.modules())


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
            config = shrunk(config_class)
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


def verdict(family, topology):
    original, kind = candidates(family)
    if original is None:
        return "not tried: no small config of it runs"
    try:
        ours = mc.parallelize(mc.hf.convert(copy.deepcopy(original)), topology, data_parallel=None)
    except ValueError as error:
        return f"refused: {error}"
    results = [outputs(module, kind, topology.rank) for module in (ours, original)]
    for result in results:
        result.sin().sum().backward()
    pairs, experts = [results], set(mc.expert_parameters(ours))
    for mine, theirs in zip(ours.parameters(), original.parameters(), strict=True):
        if theirs.grad is not None and mine in experts:
            dist.all_reduce(theirs.grad)
            pairs.append((mine.grad, theirs.grad.chunk(topology.world_size)[topology.rank] / topology.world_size))
        elif theirs.grad is not None:
            pairs.append((mine.grad, theirs.grad))
    error = max(((a - b).norm() / b.norm().clamp(min=1e-2)).nan_to_num(1).item() for a, b in pairs)
    error = max(topology.world.gather_objects(error))
    overlap = ", overlapped" if any("forward" in vars(part) for part in ours.modules()) else ""
    return f"{kind} passes{overlap}" if error < 1e-3 else f"FAILS by {error:.1e}"


transformers.logging.set_verbosity_error()
sources = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
families = sys.argv[1:] or [s.parent.name for s in sources if "\n@use_experts_implementation" in s.read_text()]
with benchmark() as job:
    for name in families:
        report(family=name, result=verdict(name, job))
