"""Builds SGLang's model for each export on the CPU, and fills it with SGLang's own loaders. It runs no forward pass."""

import importlib
import os
import sys
import tempfile
from unittest.mock import patch

import torch
from checks import StandIns, assert_holds, assert_same_change, check_cases, parameters_of, spoil, tensors_in
from transformers import AutoImageProcessor, AutoModelForCausalLM  # noqa: F401  They must not find the stand-ins.

os.environ.update(SGLANG_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
sys.meta_path.append(StandIns())

from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel  # noqa: E402
from sglang.srt.layers.rotary_embedding import get_rope  # noqa: E402
from sglang.srt.lora.lora_manager import LoRAManager  # noqa: E402
from sglang.srt.lora.lora_registry import LoRARef  # noqa: E402
from sglang.srt.model_loader.loader import DefaultModelLoader  # noqa: E402
from sglang.srt.runtime_context import SpawnRanks, publish  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

#: SGLang's registry would import every model. Most are in a module that is named after their family.
MODULES = {"deepseek_v3": "deepseek_v2"}
ARGUMENTS = ServerArgs(model_path="dummy", device="cpu", disable_shared_experts_fusion=True)


class NoPinning(torch.overrides.TorchFunctionMode):
    """SGLang's LoRA pins memory, which torch refuses without a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})


def load(folder, module=None, **options):
    config = ModelConfig(str(folder), dtype="float32", **options)
    family = config.hf_config.model_type
    module = importlib.import_module(f"sglang.srt.models.{module or MODULES.get(family, family)}")
    model = getattr(module, config.hf_config.architectures[0])(config=config.hf_config, quant_config=None)
    spoil(model)
    model.load_weights(DefaultModelLoader(LoadConfig())._get_all_weights(config, model))
    return model


def changes_by(adapters, model):
    """Has SGLang load the adapters, and returns the product of the matrices in each of its buffers' first slot."""
    reference = LoRARef(lora_name="tuned", lora_path=str(adapters), pinned=False)
    manager = LoRAManager(model, model.config, 1, LoadConfig(), torch.float32, ARGUMENTS, lora_paths=[reference])
    manager.fetch_new_loras({reference.lora_id})
    pool, scaling = manager.memory_pool, manager.loras[reference.lora_id].scaling

    def product(target, layer, sizes=None):
        a, b = pool.A_buffer[target][layer][0], pool.B_buffer[target][layer][0]
        a_parts = a.split(manager.max_lora_rank, -2)
        b_parts = b.split(sizes, -2) if sizes else b.chunk(len(a_parts), -2)
        return torch.cat([b @ a for a, b in zip(a_parts, b_parts, strict=True)], -2)

    changes = {}
    for layer, modules in enumerate(manager.lora_modules):
        for name, module in modules.items():
            target = name.rpartition(".")[2]
            if target == "experts":  # The experts' B is stored with the scaling in it.
                changes[f"{name}.w13_weight"] = product("gate_up_proj_moe", layer)
                changes[f"{name}.w2_weight"] = product("down_proj_moe", layer)
            elif pool.B_buffer[target][layer][0].any():
                sizes = getattr(module.base_layer, "output_sizes", None)
                if first := getattr(module, "first_output_dim", 0):
                    sizes = [first, len(module.base_layer.weight) - first]
                changes[f"{name}.weight"] = scaling * product(target, layer, sizes)
    return changes


def check(case):
    model = load(case / "model")
    result = f"{type(model).__name__} took {assert_holds(model, case / 'model')} tensors"
    if case.name == "deepseek_v3":
        draft = load(case / "model", "deepseek_nextn", is_draft_model=True)
        tensors = tensors_in(case / "model")  # SGLang hands the draft these two from the model, and reads neither.
        draft.model.embed_tokens.weight.data.copy_(tensors["model.layers.2.embed_tokens.weight"])
        draft.lm_head.weight.data.copy_(tensors["model.layers.2.shared_head.head.weight"])
        result += f", {assert_holds(draft, case / 'model', of_mtp=True)} of MTP"
    if (case / "adapters").exists():
        base, merged = parameters_of(model), parameters_of(load(case / "merged"))
        with NoPinning():
            assert_same_change(base, merged, changes_by(case / "adapters", model))
        result += ", and the adapters"
    return result


publish(ARGUMENTS, role="test", ranks=SpawnRanks(world_rank=0))
init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
initialize_model_parallel(backend="gloo")
with (  # SGLang's RoPE for CPUs has only YaRN, so the one for GPUs stands in for it.
    patch("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", lambda *arguments: get_rope(*arguments[:8])),
    patch("sglang.srt.layers.rotary_embedding.rope_variant.get_device", lambda: "cpu"),
):
    check_cases(check)
