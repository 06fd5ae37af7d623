"""Padding counts in no router's loss or load, wherever it lies and whoever reads its result."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import moe_comm as mc

pytest.importorskip("transformers")
from hf_models import small_model


def figures(kind, padding, how):
    dispatch = mc.DispatchConfig(padded=True, max_tokens=16) if "compiled" in how else mc.DispatchConfig()
    if kind == "converted":
        model = mc.hf.convert(small_model("qwen3_moe"), dispatch)
    else:
        options = {"balance_loss": 1.0, "z_loss": 0.1, "balance_over": "sequence", "quantile_balancing": True}
        model = mc.hf.upcycle(small_model(kind), 4, 2, dispatch=dispatch, **options)
    model = mc.parallelize(model.train(), mc.Topology(), data_parallel=None)
    if "checkpointed" in how:
        model.gradient_checkpointing_enable()
        mc.attach_aux_loss(model, 1.0) if kind != "converted" else None
    if "blocks" in how:
        for block in model.model.layers:
            block.compile(backend="aot_eager")
    ids = F.pad(torch.arange(3, 11)[None], padding)
    mask = (ids != 0).long()
    options = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
    if "by position" in how:
        out = model.lm_head(model.model(ids, mask, **options).last_hidden_state)
    else:
        call = torch.compile(model, backend="aot_eager", fullgraph=True) if "whole" in how else model
        out = call(ids, attention_mask=mask, labels=ids if "labels" in how else None, **options).logits
    loss = torch.zeros(()) if kind == "converted" else mc.aux_loss(model)
    (out[mask.bool()].square().mean() + loss).backward()
    grads = [p.grad for name, p in model.named_parameters() if "router" in name or "gate.w" in name]
    return loss.detach(), grads, mc.update_routers(model), [b for n, b in model.named_buffers() if "router.bias" in n]


@pytest.mark.parametrize("kind", ["llama", "converted"])
@pytest.mark.parametrize(
    ("padding", "how"),
    [
        ((0, 5), ""),
        ((5, 0), ""),
        ((2, 3), "labels, checkpointed"),
        ((0, 5), "by position"),
        pytest.param((2, 3), "blocks, checkpointed", marks=pytest.mark.slow),
        pytest.param((2, 3), "compiled whole", marks=pytest.mark.slow),
    ],
)
def test_losses_and_loads_do_not_depend_on_padding(kind, padding, how):
    torch.compiler.reset()
    assert_close(figures(kind, padding, how), figures(kind, (0, 0), ""), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("how", ["", "checkpointed"])
def test_a_decoder_that_passes_no_keywords_on(how):
    assert_close(figures("falcon", (0, 5), how), figures("falcon", (0, 0), ""), atol=1e-5, rtol=1e-4)


def test_padding_that_the_loss_reads_is_still_computed():
    ids, dense = F.pad(torch.arange(3, 11)[None], (2, 3)), small_model("llama")
    arguments = {"attention_mask": (ids != 0).long(), "labels": ids}
    assert_close(mc.hf.upcycle(small_model("llama"), 4, 2)(ids, **arguments).loss, dense(ids, **arguments).loss)


def test_a_loss_outside_the_model_may_read_any_padding():
    ids = F.pad(torch.arange(3, 11)[None], (2, 3))
    logits = [
        model(ids, attention_mask=(ids != 0).long()).logits
        for model in (small_model("qwen3_moe"), mc.hf.convert(small_model("qwen3_moe")))
    ]
    assert_close(*logits, atol=1e-5, rtol=1e-4)


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))


def with_checkpointed_decoder(model):
    model.model = checkpoint_wrapper(model.model)
    return model


@pytest.mark.parametrize(
    ("wrap", "routed"), [(lambda model: model, 8), (copy.deepcopy, 8), (with_lora, 8), (with_checkpointed_decoder, 13)]
)
def test_labels_keep_padding_from_the_experts_for_one_call(wrap, routed):
    model = wrap(mc.hf.upcycle(small_model("llama"), 4, 2))
    ids = F.pad(torch.arange(3, 11)[None], (0, 5))
    options = {"input_ids": ids, "attention_mask": (ids != 0).long(), "use_cache": False}
    assert "labels" in inspect.signature(model.forward).parameters
    with mc.record_routes(model) as routes:
        model(**options, labels=ids.where(ids != 0, -100)).loss.backward()
        model(**options)
    assert [int((ids[..., 0] >= 0).sum()) for ids in next(iter(routes.values()))] == [routed, 13]


def test_generation_keeps_padding_from_the_experts():
    model, ids = mc.hf.upcycle(small_model("llama"), 4, 2), F.pad(torch.arange(3, 11)[None], (5, 0))
    with mc.record_routes(model) as routes:
        model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=1)
    assert (next(iter(routes.values()))[0][..., 0] >= 0).sum() == 8


@pytest.mark.parametrize("is_additive", [False, True])
def test_padding_in_a_four_dimensional_mask_does_not_count(is_additive):
    ids = F.pad(torch.arange(3, 11)[None], (0, 5))
    square = (torch.ones(13, 13, dtype=torch.bool).tril() & (ids != 0))[None, None]
    found = []
    for mask in ((ids != 0).long(), torch.where(square, 0.0, -1e9) if is_additive else square):
        model = mc.hf.upcycle(small_model("llama"), 4, 2, balance_loss=1.0).train()
        model(ids, attention_mask=mask)
        found.append((mc.aux_loss(model), mc.update_routers(model)))
    assert_close(*found)
