"""Merging LoRA into the experts, against stock transformers and PEFT in one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from helpers import thorough
from models import whole_state
from ranks import topology
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
from hf_models import small_model, token_ids  # noqa: E402
from lora_models import REDUNDANT, UP, lora, same_logits, same_state, twins  # noqa: E402

pytestmark = pytest.mark.slow

FSDP = {"data_parallel": "fsdp"}


def merges(family="qwen3_moe", **options):
    stock, ours = twins(family, **options)
    ours = getattr(ours, "module", ours)
    same_logits(stock, ours)  # FSDP may now show gathered weights.
    for model in (stock, ours):
        model.merge_adapter(safe_merge=True)
    same_state(stock, ours)
    same_logits(stock, ours)
    with stock.disable_adapter(), ours.disable_adapter():  # This unmerges.
        same_logits(stock, ours)
    same_state(stock, ours)
    same_logits(stock, ours)
    stock, merged = stock.merge_and_unload(), ours.merge_and_unload()
    same_state(stock, merged)
    same_logits(stock, merged)
    same_logits(stock, ours)
    ids, how = token_ids(dist.get_rank()), {"max_new_tokens": 2, "do_sample": False}
    assert_close(merged.generate(ids, **how), stock.generate(ids, **how))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, {"family": "gpt_oss"}),  # Each rank has one transposed expert.
        (2, {"placement": REDUNDANT}),
        (4, {"expert_parallel": 2, "reshard_after_forward": False, **FSDP}),
        (4, {"family": "gpt_oss", "settings": {"num_local_experts": 3}, "expert_parallel": 2, **FSDP}),
        *thorough(
            (4, {"settings": {"num_experts": 3}, **FSDP}),
            (4, {"settings": {"num_experts": 2}, "expert_parallel": 2, **FSDP}),
            (2, {"expert_parallel": 1, "offload_policy": CPUOffloadPolicy(False), **FSDP}),
        ),
    ],
)
def test_merging_and_unmerging_under_each_layout(pools, ranks, options):
    pools[ranks].run(merges, **options)


def test_fsdp_merges_into_a_router_and_into_a_matrix_of_one_row(two_ranks):
    adapt = functools.partial(lora, target_modules=["shared_expert_gate"], target_parameters=[UP, "mlp.gate.weight"])
    two_ranks.run(merges, "qwen2_moe", adapt=adapt, **FSDP)


def merges_though_peft_came_first():
    stock, ours = (lora(small_model("qwen3_moe"), target_parameters=None) for _ in range(2))
    mc.parallelize(mc.hf.convert(ours), topology(), **FSDP)
    same_logits(stock, ours.merge_and_unload())


def test_fsdp_merges_dense_adapters_that_were_added_before_the_conversion(two_ranks):
    two_ranks.run(merges_though_peft_came_first)


def unloads_under_fsdp():
    stock, ours = twins("qwen3_moe", **FSDP)
    stock, ours = stock.unload(), ours.unload()
    same_logits(stock, ours)


def test_unloading_before_any_pass_gives_the_base_model(two_ranks):
    two_ranks.run(unloads_under_fsdp)


def broken_on_one_rank():
    _, ours = twins("qwen3_moe", data_parallel=None)
    wrapper = ours.base_model.model.model.layers[0].mlp.experts
    before = wrapper.get_param().clone()
    wrapper.lora_A["default"].weight.data[0, 0] = float("nan") if dist.get_rank() == 1 else 0
    with pytest.raises(ValueError, match="NaNs"):
        ours.merge_adapter(safe_merge=True)
    assert not wrapper.merged
    assert torch.equal(wrapper.get_param(), before)


def test_a_safe_merge_that_fails_on_one_rank_raises_on_all(two_ranks):
    two_ranks.run(broken_on_one_rank)


def packed_bytes(model):
    return {key: value for key, value in whole_state(model).items() if value.dtype == torch.uint8}


def merges_packed(family, expert_format, merged_before):
    stock, ours = twins(family, expert_format=expert_format, data_parallel=None)
    before = packed_bytes(ours)
    for method in (ours.merge_adapter, ours.unmerge_adapter):
        method()
        same_logits(stock, ours)
        assert_close(packed_bytes(ours), before)
    if merged_before:
        ours.merge_adapter()
    stock, ours = stock.merge_and_unload(), ours.unload() if merged_before else ours.merge_and_unload()
    assert before
    assert not packed_bytes(ours)
    same_state(stock, ours)
    same_logits(stock, ours)


@pytest.mark.parametrize("case", [("gpt_oss", "mxfp4", False), ("qwen3_moe", "fp8", True)])
def test_packed_experts_keep_their_bytes_until_an_unload_decodes_them(two_ranks, case):
    two_ranks.run(merges_packed, *case)


def packed_under_fsdp(folder, family="qwen3_moe", runs_first=True, **options):
    stock, ours = twins(family, **options, **FSDP)
    if runs_first:
        same_logits(stock, ours)
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    same_logits(stock, ours)
    same_state(stock, ours)
    assert not packed_bytes(ours)
    mc.hf.save_pretrained(ours, folder)
    same_logits(stock, transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, {"family": "gpt_oss", "expert_format": "mxfp4", "expert_parallel": 2}),
        (4, {"expert_format": "int4", "settings": {"num_experts": 3}, "runs_first": False}),  # A rank has no expert.
        *thorough(
            (4, {"expert_format": "fp8", "settings": {"num_experts": 5}, "expert_parallel": 2}),
            (2, {"expert_format": "nvfp4", "expert_parallel": 1, "offload_policy": CPUOffloadPolicy(False)}),
        ),
    ],
)
def test_an_unload_decodes_packed_experts_under_fsdp(pools, tmp_path, ranks, options):
    pools[ranks].run(packed_under_fsdp, tmp_path, **options)


def test_a_16_bit_sum_is_rounded_once():
    model = lora(mc.hf.convert(small_model("qwen3_moe").bfloat16()))
    wrapper = model.base_model.model.model.layers[0].mlp.experts
    a, b = wrapper.lora_A["default"].weight.double(), wrapper.lora_B["default"].weight.double()
    change = torch.einsum("ore,eri->eoi", b.unflatten(1, (3, 8)), a.unflatten(0, (8, 3))) * 8 / 3
    expected = (wrapper.get_param() + change).bfloat16()
    model.merge_adapter()
    assert (wrapper.get_param() != expected).float().mean() < 1e-3
