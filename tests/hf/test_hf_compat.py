"""What happens when transformers changes something that moe_comm relies on."""

import inspect
import re
import subprocess
import sys
import warnings

import pytest
import torch
from helpers import as_under_torchrun
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
from hf_models import small_model, token_ids  # noqa: E402

from moe_comm._compat import transformers as compat  # noqa: E402
from moe_comm.hf import blocks  # noqa: E402


def trainer(folder):
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    return mc.hf.Trainer(mc.hf.convert(small_model("mixtral")), arguments)


@pytest.mark.parametrize("name", compat.OVERRIDDEN_IN_TRAINER)
def test_trainer_still_calls_each_override_and_its_loss_is_an_error(monkeypatch, tmp_path, name):
    assert re.search(rf"self\.{name}\b", inspect.getsource(inspect.getmodule(transformers.Trainer)))
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(ImportError, match=rf"moe_comm needs Trainer\.{name}, which transformers"):
        trainer(tmp_path)


def clips_through_accelerate(folder):
    with as_under_torchrun():
        built = trainer(folder)
    for parameter in built.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    norm = built.accelerator.clip_grad_norm_(built.model.parameters(), 1.0)
    assert norm.item() == pytest.approx(small_model("mixtral").num_parameters() ** 0.5)
    for parameter in built.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    in_experts = sum(p.numel() for name, p in small_model("mixtral").named_parameters() if ".experts." in name)
    norm = built.accelerator.clip_grad_norm_(mc.expert_parameters(built.model), 1.0)
    assert norm.item() == pytest.approx(in_experts**0.5)


def test_any_other_way_to_clip_uses_the_norm_of_all_ranks(two_ranks, tmp_path):
    two_ranks.run(clips_through_accelerate, tmp_path)


def test_a_renamed_choice_of_experts_implementation_is_an_error(monkeypatch):
    model = small_model("mixtral")
    monkeypatch.delattr(transformers.PreTrainedConfig, "_experts_implementation")
    with pytest.raises(ImportError, match=r"needs MixtralConfig\._experts_implementation"):
        mc.hf.convert(model)


WITHOUT_THE_REGISTRY = """
import sys, pytest, transformers

transformers.Trainer  # This loads the parts of transformers that need the module themselves.
config = transformers.MixtralConfig(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
model = transformers.MixtralForCausalLM(config)
sys.modules["transformers.distributed.expert_parallel"] = None

import moe_comm as mc

assert mc.expert_parameters(mc.hf.convert(model))
with pytest.raises(ImportError, match="ep_implementation needs transformers 5.27"):
    mc.hf.ep_implementation(mc.DispatchConfig())
"""


@pytest.mark.slow
def test_only_the_back_end_needs_transformers_registry_of_them():
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_REGISTRY], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def routed(block, x):
    _, gates, ids = block.gate(x)
    return block.experts(x.reshape(-1, x.shape[-1]), ids, gates).reshape(x.shape)


def with_dropout(block, x):
    return routed(block, x) + torch.nn.functional.dropout(block.shared_experts(x), 0.5, block.training)


@pytest.mark.parametrize(
    ("forward", "overlaps"),
    [
        (lambda block, x: block.shared_experts(x) + routed(block, x), True),
        (lambda block, x: 0.5 * routed(block, x) + block.shared_experts(x), False),
        (lambda block, x: routed(block, x).clamp(-1e3, 1e3) + block.shared_experts(x), False),
        (with_dropout, False),
    ],
)
def test_a_rewritten_block_overlaps_if_it_computes_the_same_and_warns_once_if_not(monkeypatch, forward, overlaps):
    original, model = small_model("deepseek_v3").eval(), small_model("deepseek_v3").eval()
    block = model.model.layers[1].mlp
    monkeypatch.setattr(type(block), "forward", forward)
    blocks.warn_of_no_overlap.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        mc.hf.convert(model), mc.hf.convert(small_model("deepseek_v3"))
    assert ("forward" in vars(block)) == overlaps
    assert sum("shared expert will not run while tokens" in str(warning.message) for warning in seen) == 1 - overlaps
    assert_close(model(token_ids(0)).logits, original(token_ids(0)).logits)
