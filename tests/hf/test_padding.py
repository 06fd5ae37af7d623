"""Padding counts in no router's loss or load, wherever it lies and whoever reads its result."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

import moe_comm as mc

pytest.importorskip("transformers")
import transformers
from hf_models import small_model

from moe_comm.parallel.routes.batches import real_tokens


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


def square(real):
    return torch.ones(13, 13, dtype=torch.bool).tril() & real[:, None, None]


MASKS = {
    "boolean": lambda real: real,
    "numbered by document": lambda real: real * (1 + torch.arange(13) // 4),
    "square": square,
    "square, for the whole batch": lambda real: square(real[:1]),
    "additive": lambda real: torch.where(square(real), 0.0, -1e9),
    "by type of layer": lambda real: {"full_attention": square(real)},
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("padding", [(0, 5), (5, 0)])
def test_padding_does_not_count_whatever_the_masks_form(form, padding):
    ids, found = F.pad(torch.arange(3, 19).view(2, 8), padding), []
    for mask in ((ids != 0).long(), MASKS[form](ids != 0)):
        model = mc.hf.upcycle(small_model("qwen3"), 4, 2, balance_loss=1.0).train()
        logits = model(ids, mask).logits[ids != 0]
        found.append((logits, mc.aux_loss(model), mc.update_routers(model)))
    assert_close(*found, atol=1e-5, rtol=1e-4)
    assert all(load.sum() == 2 * 16 for load in found[1][2].values())


def test_padding_is_found_in_a_mask_for_flex_attention():
    real = torch.arange(13) < torch.tensor([[8], [13]])
    mask = create_block_mask(lambda row, _, query, key: (key <= query) & real[row, key], 2, 1, 13, 13, "cpu")
    assert torch.equal(real_tokens(mask, 2, 13), real)


def padded_batch(padding):
    ids = torch.stack([F.pad(torch.arange(3, 11), padding), torch.arange(3, 16)])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.where(ids != 0, -100)}


def with_shifted_labels(model, batch):
    return model(**batch, shift_labels=batch["input_ids"].roll(-1, 1)).loss


def with_hidden_states(model, batch):
    out = model(**batch, output_hidden_states=True)
    return out.loss + out.hidden_states[-1][..., 0].square().mean()


def with_a_teacher(model, batch):
    with torch.no_grad():
        target = model(**batch).logits.mean()
    return (model(**batch).loss - target).square() + target


def with_packed_positions(model, batch):
    return model(batch["input_ids"], position_ids=torch.arange(13).expand(2, -1) % 5, labels=batch["labels"]).loss


def with_the_models_router_loss(model, batch):
    return model(**batch, output_router_logits=True).loss


def with_a_masked_loss_of_its_own(model, batch):
    out = model(**batch)
    return out.loss + (out.logits.square().mean(2) * batch["attention_mask"]).mean()


def with_masked_prompts(model, batch):
    return model(**batch | {"labels": batch["labels"].where(torch.arange(13) > 6, -100)}).loss


def loss_and_gradients(model, loss_of, batch):
    loss = loss_of(model.train(), batch)
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("padding", [(0, 5), (5, 0)])
@pytest.mark.parametrize(
    "loss_of",
    [
        with_shifted_labels,
        with_hidden_states,
        with_a_teacher,
        with_packed_positions,
        with_the_models_router_loss,
        with_a_masked_loss_of_its_own,
        with_masked_prompts,
    ],
)
def test_losses_and_gradients_are_those_of_the_unconverted_model(loss_of, padding):
    models = small_model("qwen3_moe"), mc.hf.convert(small_model("qwen3_moe"))
    assert_close(*(loss_and_gradients(model, loss_of, padded_batch(padding)) for model in models), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("head", ["AutoModelForSequenceClassification", "AutoModelForTokenClassification"])
@pytest.mark.parametrize("padding", [(0, 5), (5, 0)])
def test_classifiers_learn_as_they_do_unconverted(head, padding):
    batch, config = padded_batch(padding), small_model("qwen3_moe").config
    config.pad_token_id = 1  # The padding is another token, so a sequence's class is read from its last position.
    config.classifier_dropout = 0.0
    batch["labels"] = torch.tensor([0, 1]) if "Sequence" in head else batch["labels"].clamp(max=1)
    plain = getattr(transformers, head).from_config(config)
    models = mc.hf.convert(copy.deepcopy(plain)), plain
    found = [loss_and_gradients(model, lambda model, batch: model(**batch).loss, batch) for model in models]
    assert_close(*found, atol=2e-5, rtol=1e-4)


def test_padding_before_a_real_token_is_computed():
    model, batch = mc.hf.upcycle(small_model("llama"), 4, 2), padded_batch((3, 2))
    with mc.record_routes(model) as routes:
        with_masked_prompts(model, batch)
    assert (next(iter(routes.values()))[0][..., 0] >= 0).sum(1).tolist() == [11, 13]


def over_all_positions(outputs, labels, **_):
    return outputs.logits.logsumexp(2).mean()


@pytest.mark.parametrize(
    ("settings", "options"), [({"label_smoothing_factor": 0.1}, {}), ({}, {"compute_loss_func": over_all_positions})]
)
def test_a_trainers_own_loss_may_read_padding(tmp_path, settings, options):
    batch, found = padded_batch((0, 5)), []
    batch["labels"] = batch["input_ids"]
    data = [{key: rows[number] for key, rows in batch.items()} for number in range(2)]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no", **settings)
    for kind, convert in ((transformers.Trainer, lambda model: model), (mc.hf.Trainer, mc.hf.convert)):
        trainer = kind(convert(small_model("qwen3_moe")), arguments, train_dataset=data, **options)
        found.append(trainer.train().training_loss)
    assert_close(*found, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("how", ["", "checkpointed", "reentrant", "frozen below"])
def test_a_loss_that_reads_skipped_padding_is_refused(how):
    model = mc.hf.convert(small_model("qwen3_moe")).train()
    if how == "frozen below":
        model.requires_grad_(False).model.layers[-1].requires_grad_()
    elif how:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    model(**padded_batch((0, 5))).loss.backward()
    out = model(**padded_batch((0, 5)))
    with pytest.raises(RuntimeError, match="call the model without labels"):
        (out.loss + out.logits.square().mean()).backward()
