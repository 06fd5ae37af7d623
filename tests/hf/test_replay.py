"""Servers' routes in transformers models: through padding, packing, generation, accumulation and the trainers."""

import contextlib
import copy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, load_benchmark, thorough
from models import whole
from ranks import topology
from routes import as_npy_in_base64, following, served
from same_gradients import assert_same_gradients
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.parallel.accumulation import warn_of_plain_loop
from moe_comm.parallel.discovery import convertible_experts, named_layers, stages

transformers = pytest.importorskip("transformers")
from hf_models import VOCABULARY, arguments, logged, small_model, token_ids, with_lora  # noqa: E402
from multimodal_models import batch_of, small_multimodal_model  # noqa: E402

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def stock_model():
    return small_model("qwen3_moe", norm_topk_prob=True)


def requests(lengths, seed=0):
    """Pairs of tokens and routes. The second request has no routes."""
    noise = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randint(3, VOCABULARY, (length,), generator=noise),
            None if row == 1 else served(length, 10 * seed + row),
        )
        for row, length in enumerate(lengths)
    ]


def alone(stock, tokens, routes):
    with following(stock, routes):
        return stock(tokens[None], use_cache=False).logits[0]


def padded(sequences, before):
    ids = torch.zeros(len(sequences), 10, dtype=torch.int64)
    for row, tokens, start in zip(ids, sequences, before, strict=True):
        row[start : start + len(tokens)] = tokens
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "use_cache": False}


@pytest.mark.parametrize("layout", ["left", "right", "both", "four dimensions", "packed", "decoder alone"])
def test_a_batch_gives_the_logits_of_each_request_alone(layout):
    stock, model, pairs = stock_model(), mc.hf.convert(stock_model()), requests([7, 4, 5])
    sequences, routes = zip(*pairs, strict=True)
    batch = padded(sequences, {"left": [3, 6, 5], "right": [0, 0, 0]}.get(layout, [2, 0, 3]))
    real = batch["attention_mask"] == 1
    if layout == "four dimensions":
        batch["attention_mask"] = real[:, None, None] & torch.ones(10, 10, dtype=torch.bool).tril()
    if layout == "packed":
        batch = transformers.DataCollatorWithFlattening()([{"input_ids": tokens.tolist()} for tokens in sequences])
        batch["use_cache"], real = False, batch["input_ids"] > 0
    with mc.replay_routes(model, routes):
        logits = model.lm_head(model.model(**batch)[0]) if layout == "decoder alone" else model(**batch).logits
    assert_close(logits[real], torch.cat([alone(stock, *pair) for pair in pairs]), **CLOSE)


def taken(model, routes, *args, **kwargs):
    with torch.no_grad(), mc.replay_routes(model, routes), mc.record_routes(model) as seen:
        model(*args, **kwargs)
    return torch.stack([passes[0] for passes in seen.values()], 1)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_a_stock_models_generation_is_replayed_on_the_finished_sequences(options):
    server, model = small_model("deepseek_v3"), mc.hf.convert(small_model("deepseek_v3"))
    model.model.layers[1].mlp.gate.weight.detach().neg_()
    prompts, mask = token_ids(0, 4), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 4, "eos_token_id": None, **options}
    options["eos_token_id"] = server.generate(prompts, **options)[0, 5].item()
    with mc.record_routes(server) as routes:
        ids = server.generate(prompts, **options)
    mask = torch.cat([mask, (ids[:, 4:] != 0).long()], 1)
    assert mask.sum(1).tolist() == [5, 8], "the first sequence should finish early"
    arrays = mc.split_routes(server, routes, mask.sum(1))
    for array, row, real in zip(arrays, ids, mask == 1, strict=True):
        with mc.record_routes(server) as in_one_pass:
            server(row[real][None, :-1])
        assert (array[:, 0] == -1).all()
        assert_close(torch.from_numpy(array[:, 1]).long().sort()[0], in_one_pass.popitem()[1][0].sort()[0])

    for recording in (routes, arrays, mc.pad_routes(model, routes, mask)):
        with mc.replay_routes(model, recording), mc.record_routes(model) as seen:
            for row in range(2):
                model(ids[row : row + 1], attention_mask=mask[row : row + 1])
        for array, got, real in zip(arrays, seen.popitem()[1], mask == 1, strict=True):
            assert got[real][:-1].tolist() == array[:, 1].tolist()
    with pytest.raises(ValueError, match="other tokens than recorded"):
        taken(model, routes, ids.roll(1, 1), attention_mask=mask)


def test_the_rows_of_padded_routes_may_come_as_a_list_but_not_in_another_order():
    model, (sequences, routes) = mc.hf.convert(stock_model()), zip(*requests([7, 4, 5]), strict=True)
    batch = padded(sequences, [2, 0, 5])
    rows = list(mc.pad_routes(model, routes, batch["attention_mask"]))
    assert_close(taken(model, rows, **batch), taken(model, routes, **batch))
    with pytest.raises(ValueError, match="request 2 has routes of shape"):
        taken(model, rows[::-1], **batch)


def test_a_recording_may_have_been_stored_by_numpy_and_none_leaves_the_choice_to_the_routers():
    model, ids = mc.hf.convert(stock_model()), token_ids(0)
    with mc.record_routes(model) as recording:
        model(ids)
    own = torch.stack([passes[0] for passes in recording.values()], 1)
    assert_close(taken(model, None, ids), own)
    others = {name: ((passes[0] + 1) % 8).numpy().astype(np.uint8) for name, passes in recording.items()}
    for routes in (others, {name: [array] for name, array in others.items()}):
        assert_close(taken(model, routes, ids), (own + 1) % 8)


def test_a_recording_follows_its_tokens_to_the_other_side_of_the_padding():
    model, sequences = mc.hf.convert(stock_model()), [tokens for tokens, _ in requests([7, 4])]
    left, right = padded(sequences, [3, 6]), padded(sequences, [0, 0])
    with torch.no_grad(), mc.record_routes(model) as routes:
        expected = model(**left).logits[left["attention_mask"] == 1]
    with mc.replay_routes(model, routes):
        assert_close(model(**right).logits[right["attention_mask"] == 1], expected, **CLOSE)


def accumulates(reentrant, lora=False, expert_parallel=None, data_parallel="ddp"):
    def build(convert):
        model = convert(stock_model()).train()
        return with_lora(model) if lora else model

    stock, model = build(lambda model: model), build(mc.hf.convert)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
    ranks = dist.get_world_size()
    for seed in range(3 * ranks):
        for tokens, routes in requests([7, 4, 5], seed):
            (alone(stock, tokens, routes if seed % 3 != 1 else None).sin().mean(1).sum() / ranks).backward()

    def loss_of(seed):
        sequences, routes = zip(*requests([7, 4, 5], seed), strict=True)
        batch = padded(sequences, [2, 0, 3])
        if seed % 3 == 1:  # This micro-batch replays nothing, while the one before it is recomputed.
            logits = model(**batch).logits
        else:
            with mc.replay_routes(model, routes):
                logits = model(**batch).logits
        return logits[batch["attention_mask"] == 1].sin().mean(1).sum()

    warn_of_plain_loop.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moe_comm runs the micro-batches")
        mc.accumulate_gradients(model, range(3 * dist.get_rank(), 3 * dist.get_rank() + 3), loss_of)
    assert_same_gradients(stages(model)[0], stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "reentrant", "options"),
    [
        (2, False, {}),
        (2, True, {"data_parallel": "fsdp"}),
        (2, False, {"lora": True}),
        *thorough((4, True, {"expert_parallel": 2}), (4, False, {"expert_parallel": 2, "data_parallel": "fsdp"})),
    ],
)
def test_checkpointed_micro_batches_overlap_each_with_its_own_routes(pools, ranks, reentrant, options):
    pools[ranks].run(accumulates, reentrant, **options)


def fails_together():
    model, ids = mc.parallelize(mc.hf.convert(stock_model()), topology()), token_ids(0)[:1]
    for wrong in (served(3, 0), "?", served(5, 0) + 8, served(5, 0, top_k=1)):
        with pytest.raises(ValueError, match=r"routes|rank"), torch.no_grad():
            taken(model, [wrong if dist.get_rank() == 1 else served(5, 0)], ids)
    assert taken(model, [served(5, 0)], ids)[:4].tolist() == served(5, 0).tolist()


@pytest.mark.slow
def test_one_ranks_faulty_routes_raise_on_all_and_the_job_goes_on(two_ranks):
    two_ranks.run(fails_together)


def replays_as_back_end(folder):
    with as_under_torchrun():
        config = transformers.distributed.DistributedConfig(ep_implementation="moe_comm", fsdp_size=2, ep_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()
    model.gradient_checkpointing_enable()
    stock, pairs = stock_model(), [requests([6], rank)[0] for rank in range(2)]
    sum(alone(stock, *pair).sin().mean() / 2 for pair in pairs).backward()
    tokens, routes = pairs[dist.get_rank()]
    with mc.replay_routes(model, [routes]):
        logits = model(tokens[None], use_cache=False).logits
    logits.sin().mean().backward()
    for name, parameter in stock.named_parameters():
        assert_close(whole(model.get_parameter(name).grad), parameter.grad, **CLOSE, msg=name)


@pytest.mark.slow
def test_the_back_end_replays(two_ranks, tmp_path):
    pytest.importorskip("transformers.distributed.expert_parallel", reason="the back end needs transformers 5.27")
    stock_model().save_pretrained(tmp_path)
    two_ranks.run(replays_as_back_end, tmp_path)


def loss_of_requests(stock, pairs):
    logits = torch.cat([alone(stock, *pair)[:-1] for pair in pairs])
    return torch.nn.functional.cross_entropy(logits, torch.cat([tokens[1:] for tokens, _ in pairs]))


def examples():
    pairs = requests([7, 4, 5, 6, 5, 7, 3, 7])
    return [
        {"input_ids": tokens.tolist(), "routed_experts": None if ids is None else as_npy_in_base64(ids)}
        for tokens, ids in pairs
    ]


def trained(folder, kind, cut=False):
    """The figures of one step over all examples, which changes nothing, and of an evaluation."""
    import datasets

    model, rows = mc.hf.convert(stock_model()), examples()
    if cut:
        rows[0]["input_ids"] = rows[0]["input_ids"][:3]
    keywords = set()
    model.register_forward_pre_hook(lambda _, __, kwargs: keywords.update(kwargs), with_kwargs=True)
    settings = {"max_steps": 1, "save_strategy": "no", "gradient_checkpointing": True, "learning_rate": 0.0}
    settings["per_device_eval_batch_size"] = 4
    with as_under_torchrun():
        if kind == "trainer":
            collator = transformers.DataCollatorWithFlattening()
            args = arguments(folder, **settings)
            trainer = mc.hf.Trainer(model, args, data_collator=collator, train_dataset=rows, eval_dataset=rows)
            model.config.use_cache = False
        else:
            import trl
            from hf_models import letter_tokenizer

            class SFTTrainer(mc.hf.ExpertParallelMixin, trl.SFTTrainer):
                pass

            args = arguments(folder, trl.SFTConfig, **settings, packing=kind == "packing", router_aux_loss_coef=0.0)
            data = datasets.Dataset.from_list(rows)
            trainer = SFTTrainer(
                model, args, train_dataset=data, eval_dataset=data, processing_class=letter_tokenizer()
            )
        trainer.train()
        evaluated = trainer.evaluate()["eval_loss"]
    assert "input_ids" in keywords
    assert "routed_experts" not in keywords
    return logged(trainer) | {"eval_loss": [evaluated]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trainer", "sft"])
def test_trainers_replay_a_data_sets_routes(two_ranks, tmp_path, kind):
    pytest.importorskip("trl")
    stock, pairs = stock_model(), requests([7, 4, 5, 6, 5, 7, 3, 7])
    loss = loss_of_requests(stock, pairs)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in stock.parameters()])
    expected = {"loss": [loss.item()], "grad_norm": [norm.item()], "eval_loss": [loss.item()]}
    assert_close(two_ranks.run(trained, tmp_path, kind), [expected] * 2, rtol=3e-4, atol=1e-4)


def loss_on_a_stream(folder):
    """Rank 0 collates all ranks' batches of an iterable data set, and sends them."""
    import datasets

    rows = [
        {"input_ids": tokens, "labels": tokens, "routed_experts": None if ids is None else ids.tolist()}
        for tokens, ids in requests([6] * 8)
    ]
    with as_under_torchrun():
        args = arguments(folder, max_steps=1, save_strategy="no")
        stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
        trainer = mc.hf.Trainer(mc.hf.convert(stock_model()), args, train_dataset=stream)
        trainer.train()
    return logged(trainer)["loss"][0]


@pytest.mark.slow
def test_the_routes_of_an_iterable_data_set_reach_all_ranks(two_ranks, tmp_path):
    pytest.importorskip("datasets")
    expected = loss_of_requests(stock_model(), requests([6] * 8)).item()
    assert two_ranks.run(loss_on_a_stream, tmp_path) == pytest.approx([expected] * 2, rel=1e-4)


def is_refused(folder, kind, message, **options):
    with pytest.raises(ValueError, match=message):
        trained(folder, kind, **options)


@pytest.mark.slow
def test_trainers_refuse_routes_that_would_be_shifted_or_dropped(two_ranks, tmp_path):
    pytest.importorskip("trl")
    two_ranks.run(is_refused, tmp_path, "trainer", "has 3 tokens|rank", cut=True)
    two_ranks.run(is_refused, tmp_path, "packing", "dropped the column")


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "ernie4_5_vl_moe"])
def test_a_batch_with_an_image_replays(family):
    model, batch = mc.hf.convert(small_multimodal_model(family)), batch_of(family, 0, has_image=True)
    with torch.no_grad(), mc.record_routes(model) as routes:
        model(**batch)
    others = {
        name: [(ids + 1) % layer.num_experts for ids in routes[name]] for name, layer in named_layers(model).items()
    }
    ids = torch.stack([passes[0] for passes in others.values()], 1)
    rows = list(ids.unflatten(0, batch["input_ids"].shape))
    assert_close(taken(model, others, **batch), ids)
    assert_close(taken(model, rows, **batch), ids)


#: These routers choose in ways of their own.
UNUSUAL = ["deepseek_v4", "phimoe", "longcat_flash", "zaya", "gemma4", "llama4"]
TABLE = load_benchmark("families").read_table()
#: ERNIE-4.5-VL has two sets of experts in a layer, and a test of its own.
OTHERS = [family for family in thorough(*TABLE) if TABLE[family]["Trains"] == "yes" and family != "ernie4_5_vl_moe"]


def decoder_of(model):
    """The innermost model around the first experts."""
    path = next(iter(convertible_experts(model.named_modules()))).split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
    return next(module for module in around if isinstance(module, transformers.PreTrainedModel))


@pytest.mark.slow
@pytest.mark.parametrize("family", dict.fromkeys([*UNUSUAL, *OTHERS]))
def test_every_family_replays(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    stock = decoder_of(load_benchmark("shrinking").small_model(family)).eval()
    model = mc.hf.convert(copy.deepcopy(stock))
    x = torch.randint(3, 100, (2, 6))

    def output(module):
        torch.manual_seed(0)
        return module(x, use_cache=False)[0]

    with mc.record_routes(stock) as routes:
        expected = output(stock)
    with mc.replay_routes(model, routes):
        assert_close(output(model), expected, rtol=1e-3, atol=1e-4)

    # Other routes are followed, and a recomputation follows them too.
    others = {
        name: [
            torch.rand(len(ids), min(layer.router_sizes(model)[0] - 1, 8)).topk(ids.shape[1]).indices + 1
            for ids in routes[name]
        ]
        for name, layer in named_layers(model).items()
    }
    gradients = []
    for checkpoints in (False, True):
        if checkpoints:
            with contextlib.suppress(ValueError):  # A few families have no activation checkpointing.
                model.gradient_checkpointing_enable()
        model.train().zero_grad()
        with mc.replay_routes(model, others), mc.record_routes(model) as seen:
            loss = output(model).sin().sum()
        loss.backward()
        assert_close(seen, others)
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients, rtol=1e-3, atol=1e-4)

    if all(len(passes) == 1 for passes in others.values()):
        ids = torch.stack([passes[0] for passes in others.values()], 1).unflatten(0, (2, 6))[:, :-1]
        with mc.replay_routes(model, [np.asarray(row) for row in ids]), mc.record_routes(model) as seen:
            output(model)
        assert_close(torch.stack([passes[0] for passes in seen.values()], 1).unflatten(0, (2, 6))[:, :-1], ids)
