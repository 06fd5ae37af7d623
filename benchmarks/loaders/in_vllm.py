"""Builds vLLM's model for each export on the CPU, and fills it with vLLM's own loaders. It runs no forward pass."""

import os
import sys
import tempfile
from unittest.mock import MagicMock, patch

import torch
from checks import StandIns, assert_holds, assert_same_change, check_cases, parameters_of, spoil
from transformers import AutoImageProcessor, AutoModelForCausalLM  # noqa: F401  They must not find the stand-ins.

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_LOGGING_LEVEL="ERROR", GLOO_SOCKET_IFNAME="lo")
sys.meta_path.append(StandIns())

from vllm.config import LoadConfig, LoRAConfig, ModelConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment  # noqa: E402
from vllm.lora.request import LoRARequest  # noqa: E402
from vllm.lora.worker_manager import WorkerLoRAManager  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402


def configured(folder, **options):
    model = ModelConfig(str(folder), dtype="float32", skip_tokenizer_init=True, enforce_eager=True)
    with patch("vllm.triton_utils.HAS_TRITON", True):  # vLLM asks for Triton's CPU build, but no kernel runs here.
        return VllmConfig(model_config=model, load_config=LoadConfig(use_tqdm_on_load=False), **options)


def load(config, model_config=None):
    model_config = model_config or config.model_config
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config, model_config=model_config)
        spoil(model)
        get_model_loader(config.load_config).load_weights(model, model_config)
    return model


def changes_by(adapters, model, config):
    """Has vLLM load the adapters, and returns the product of the matrices in each of its layers' first slot."""
    for module in model.modules():
        if hasattr(module, "routed_experts"):  # The experts' LoRA asks for a kernel, which it need not run here.
            module.moe_config.is_lora_enabled = True
            method = module.routed_experts.quant_method
            method.moe_kernel = MagicMock(is_monolithic=False)
    manager = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
    with (
        set_current_vllm_config(config),
        patch("vllm.lora.layers.fused_moe.FusedMoEKernelModularImpl", MagicMock),
        patch("vllm.lora.layers.fused_moe.FusedMoEModularMethod", lambda *_: method),
        patch("vllm.lora.layers.fused_moe.FusedMoEWithLoRA.set_mapping"),
    ):
        manager.create_lora_manager(model, config)
        manager.add_adapter(LoRARequest("tuned", 1, str(adapters)))
    changes = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "w13_lora_a_stacked"):
            halves = [b[0] @ a[0] for a, b in zip(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked, strict=True)]
            is_interleaved = config.model_config.hf_config.model_type == "gpt_oss"
            changes[f"{name}.routed_experts.w13_weight"] = torch.stack(halves, 1 + is_interleaved).flatten(1, 2)
            changes[f"{name}.routed_experts.w2_weight"] = layer.w2_lora_b_stacked[0][0] @ layer.w2_lora_a_stacked[0][0]
        elif hasattr(layer, "lora_a_stacked") and hasattr(layer, "n_slices"):
            pairs = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
            changes[f"{name}.weight"] = torch.cat([b[0, 0] @ a[0, 0] for a, b in pairs])
    return changes


def load_mtp(folder):
    target = configured(folder)
    drafting = SpeculativeConfig(
        method="mtp",
        num_speculative_tokens=1,
        target_model_config=target.model_config,
        target_parallel_config=target.parallel_config,
    )
    return load(configured(folder, speculative_config=drafting), drafting.draft_model_config)


def check(case):
    model = load(configured(case / "model"))
    result = f"{type(model).__name__} took {assert_holds(model, case / 'model')} tensors"
    if case.name == "deepseek_v3":
        result += f", {assert_holds(load_mtp(case / 'model'), case / 'model', of_mtp=True)} of MTP"
    if (case / "adapters").exists():
        lora = LoRAConfig(lora_dtype=torch.float32, enable_mixed_moe_lora_format=case.name == "gpt_oss")
        config = configured(case / "model", lora_config=lora)
        merged = parameters_of(load(configured(case / "merged")))
        assert_same_change(parameters_of(model), merged, changes_by(case / "adapters", model, config))
        result += ", and the adapters"
    return result


# vLLM would start a process to look at each class.
with patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()):
    check_cases(check)
