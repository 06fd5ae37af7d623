"""Routing health of transformers models, and the trainers that log it and record a trace."""

import contextlib
import io
import json
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from ranks import topology

import moe_comm as mc

transformers = pytest.importorskip("transformers")
from hf_models import arguments, sequences, small_model, token_ids  # noqa: E402

from moe_comm.hf.router_watch import score_of  # noqa: E402

pytestmark = pytest.mark.slow

FAMILIES = {
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 16, "head_dim": 16},
    "granitemoe": {"num_local_experts": 4},
    "cohere2_moe": {"num_experts": 4, "head_dim": 16},
}
BY_SIGMOID = ("deepseek_v3", "llama4_text")


def padded_batch(rank):
    ids = token_ids(rank)
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, -1:] = 0  # The padding on the left is computed, and that on the right is not.
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100), "use_cache": False}


def of_stock_model(model, batches):
    """Returns the last layer's figures, from the logits that its router gives."""
    block = next(module for module in model.model.layers[-1].children() if hasattr(module, "experts"))
    router, results, logits, ids, aux_losses = getattr(block, "gate", None) or block.router, [], [], [], []
    with router.register_forward_hook(lambda *hooked: results.append(hooked[2])), torch.no_grad():
        for batch in batches:
            aux_losses.append(getattr(model(**batch), "aux_loss", None))
            real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().bool()
            is_llama4 = len(results[-1]) == 2
            logits.append(results[-1][1 if is_llama4 else 0][real])
            ids.append(logits[-1].topk(2).indices if is_llama4 else results[-1][2][real])
    load = torch.cat(ids).flatten().bincount(minlength=logits[0].shape[1]).double()
    by_sigmoid = model.config.model_type in BY_SIGMOID or getattr(router, "expert_selection_fn", "") == "sigmoid"
    scores = torch.cat(logits).sigmoid() if by_sigmoid else torch.cat(logits).softmax(1)
    entropy = torch.distributions.Categorical(probs=scores).entropy().mean()
    figures = {"choices": load.sum(), "expert_skew": load.max() / load.mean(), "entropy": entropy}
    aux_loss = None if aux_losses[0] is None else float(sum(aux_losses) / len(aux_losses))
    return {key: float(value) for key, value in figures.items()}, aux_loss


def assert_like_stock_model(figures, expected, aux_loss):
    last = {key.rpartition("/")[2]: value for key, value in figures.items() if "layers.1." in key}
    last["aux_loss"] = figures.get("routing/aux_loss")
    for key, value in (expected | {"aux_loss": aux_loss}).items():
        assert last.get(key) == (None if value is None else pytest.approx(value, rel=1e-4)), key


def converted(family, router_is_copied=False, compiles=False, **settings):
    model = small_model(family, **FAMILIES.get(family, {}), **settings).train()
    expected = of_stock_model(model, map(padded_batch, range(dist.get_world_size())))
    mc.hf.convert(model).gradient_checkpointing_enable()
    if router_is_copied:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["gate"]))
    mc.parallelize(model, topology(), data_parallel=None)
    batch = padded_batch(dist.get_rank())
    (torch.compile(model, backend="eager") if compiles else model)(**batch).loss.backward()
    with torch.no_grad():
        model(**batch)
    model.eval().generate(input_ids=token_ids(0), max_new_tokens=2)
    assert_like_stock_model(mc.routing_health(model), *expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"output_router_logits": True, "router_is_copied": True}),
        ("deepseek_v3", {}),
        ("llama4_text", {}),
        *thorough(("gpt_oss", {}), ("granitemoe", {}), ("mixtral", {"compiles": True, "output_router_logits": True})),
    ],
)
def test_a_converted_model_has_the_figures_of_the_stock_one(two_ranks, family, options):
    two_ranks.run(converted, family, **options)


def test_a_router_that_returns_probabilities_has_their_entropy():
    model, batch = small_model("mixtral").train(), padded_batch(0)
    expected = of_stock_model(model, [batch])
    for block in model.model.layers:
        block.mlp.gate.register_forward_hook(lambda _, __, results: (results[0].softmax(1), *results[1:]))
    mc.hf.convert(model)(**batch)
    assert_like_stock_model(mc.routing_health(model), *expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_entropy_follows_the_score_that_a_config_names(score):
    model = small_model("cohere2_moe", **FAMILIES["cohere2_moe"], expert_selection_fn=score).train()
    expected = of_stock_model(model, [padded_batch(0)])
    mc.hf.convert(model)(**padded_batch(0))
    assert_like_stock_model(mc.routing_health(model), *expected)


@pytest.mark.parametrize("score", ["sqrtsoftplus", "sigmoid"])
def test_the_score_is_found_in_an_activation_that_the_router_holds(score):
    family = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    with torch.device("meta"):
        assert score_of(family.DeepseekV4TopKRouter(family.DeepseekV4Config(scoring_func=score))) == score


def test_a_block_that_was_pickled_with_no_tally_still_trains():
    block = mc.hf.convert(small_model("mixtral").model.layers[0].mlp).train()
    for name in ("tally", "_around_router", "framework_score"):  # Earlier releases had none of these.
        delattr(block.experts.moe_comm, name)
    block = pickle.loads(pickle.dumps(block))
    block(torch.randn(1, 5, 32)).sum().backward()
    assert mc.routing_health(block)["routing/choices"] == 5 * 2


def hosted(folder, post_norm, **sizes):
    from transformers.distributed import DistributedConfig

    load, tensor = transformers.AutoModelForCausalLM.from_pretrained, sizes.get("tp_size", 1)
    batches = [{"input_ids": token_ids(rank)[:1], "use_cache": False} for rank in range(4 // tensor)]
    with as_under_torchrun():
        config = DistributedConfig(ep_implementation="moe_comm", ep_size=4, **sizes)
        model = load(folder, distributed_config=config).train()
    experts = model.model.layers[1].mlp.experts
    if post_norm:  # Only transformers can compute such experts, so moe_comm just dispatches.
        experts.has_post_expert_norm, experts._apply_post_expert_norm = True, lambda rows, ids: rows
    expected, aux_loss = of_stock_model(load(folder).train(), batches)
    model(**batches[dist.get_rank() // tensor])
    assert_like_stock_model(mc.routing_health(model), {**expected, "entropy": None}, None)
    model(**batches[dist.get_rank() // tensor])
    assert_like_stock_model(mc.routing_health(model), expected, aux_loss)


@pytest.mark.parametrize(("post_norm", "sizes"), [(False, {"tp_size": 2, "fsdp_size": 2}), (True, {"fsdp_size": 4})])
def test_the_back_end_counts_no_token_twice_and_finds_the_routers(four_ranks, tmp_path, post_norm, sizes):
    pytest.importorskip("transformers.distributed.expert_parallel", reason="the back end needs transformers 5.27")
    small_model("qwen3_moe", output_router_logits=True).save_pretrained(tmp_path)
    four_ranks.run(hosted, tmp_path, post_norm, **sizes)


class Reporter(transformers.TrainerCallback):
    def __init__(self, stops_at=None, fails_at=None):
        self.logs, self.stops_at, self.fails_at = [], stops_at, fails_at

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.stops_at
        if state.global_step == self.fails_at:
            raise KeyError("on purpose")


class LogsOnOneRank(mc.hf.Trainer):
    def log(self, logs, start_time=None):
        if self.is_world_process_zero():
            super().log(logs, start_time)
            super().log({"loss": -1.0})


def trained(folder, reporter, resume=None, kind=mc.hf.Trainer, **options):
    with as_under_torchrun(), contextlib.redirect_stdout(io.StringIO()) as console:
        args = arguments(folder / "out", logging_steps=2, eval_strategy="steps", eval_steps=3)
        model = mc.hf.convert(small_model("mixtral"))
        trainer = kind(model, args, train_dataset=sequences(), eval_dataset=sequences(8), **options)
        trainer.add_callback(reporter)
        with pytest.raises(KeyError, match="on purpose") if reporter.fails_at else contextlib.nullcontext():
            trainer.train(resume)
    with mc.record_traffic(model, folder / "again"):  # It would refuse a model that is still being recorded.
        pass
    return trainer.state.log_history, reporter.logs, console.getvalue()


def test_trainer_logs_health_and_records_a_trace(two_ranks, tmp_path, command):
    def steps_in_trace():
        report = json.loads(command("report", tmp_path / "trace", "--json"))
        assert not report["partial"]
        return report["steps"]

    (history, reported, console), _ = two_ranks.run(
        trained, tmp_path, Reporter(), kind=LogsOnOneRank, trace=tmp_path / "trace", trace_steps=range(1, 3)
    )
    kept, logs = ([entry for entry in entries if "routing/expert_skew" in entry] for entries in (history, reported))
    assert [entry.pop("step") for entry in kept] == [2, 4]
    assert kept == [{key: value for key, value in entry.items() if "layers." not in key} for entry in logs]
    assert all(entry["loss"] > 0 for entry in logs)
    # Two steps of two micro-batches, each of 4 sequences of 8 tokens. The evaluation at step 3 adds nothing.
    assert [entry["routing/model.layers.1.mlp.experts/choices"] for entry in logs] == [2 * 2 * 4 * 8 * 2] * 2
    assert "routing/expert_skew" in console
    assert "layers.1" not in console
    assert steps_in_trace() == 2
    assert json.loads(command("plan", tmp_path / "trace", "--ranks", 4, "--json"))

    checkpoint = str(tmp_path / "out/checkpoint-2")
    (history, *_), _ = two_ranks.run(trained, tmp_path, Reporter(stops_at=3), checkpoint, trace=tmp_path / "trace")
    assert steps_in_trace() == 2  # one of training, and the evaluation
    assert (tmp_path / "trace/earlier-1").is_dir()

    options = {"trace": tmp_path / "trace", "log_routing": False}
    (history, *_), _ = two_ranks.run(trained, tmp_path, Reporter(fails_at=3), **options)
    assert [key for key in history[0] if key.startswith("routing/")] == []
    assert steps_in_trace() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace": "s3://bucket/trace"}, "local path"),
        ({"trace_steps": 0}, "positive"),
        ({"trace_steps": range(0, 9, 2)}, "consecutive"),
    ],
)
def test_a_trace_that_cannot_be_recorded_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        mc.hf.Trainer(mc.hf.convert(small_model("mixtral")), arguments(tmp_path), **options)
