"""Vision-language models, on batches in which only some ranks or some micro-batches have an image."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import arguments, logged  # noqa: E402
from multimodal_models import FAMILIES, batch_of, small_multimodal_model  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from same_gradients import assert_same_gradients  # noqa: E402

pytestmark = pytest.mark.slow

#: For each step, its micro-batches, and for each of those the ranks that have an image.
STEPS = [[{1}], [set()], [{0}, set()], [set(), set()], [set(), {0, 1}]]
TOWERS = ("visual", "vision_tower", "vision_model", "multi_modal_projector", "resampler_model", "embed_vision")


def prepared(model, trains):
    if trains == "adapters":
        torch.manual_seed(1)
        targets = r".*(attn\.qkv|fc1|language_model.*1\.self_attn\.o_proj)"
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    for name, parameter in model.named_parameters():
        is_in_tower = not set(TOWERS).isdisjoint(name.split("."))
        if trains != "all" and is_in_tower != (trains == "tower"):
            parameter.requires_grad_(False)
    return model


def trains_as_one_process(family, trains="all", expert_parallel=None, reentrant=None, **options):
    original = prepared(small_multimodal_model(family), trains)
    ours = prepared(mc.hf.convert(small_multimodal_model(family)), trains)
    if reentrant is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if options.pop("tower_in_units", False):
        options["units"] = lambda module: type(module).__name__.endswith(("VisionBlock", "DecoderLayer"))
    wrapper = mc.parallelize(ours, topology(expert_parallel), **options)
    ranks = dist.get_world_size()
    for step in STEPS:
        batches = [[batch_of(family, 10 * i + r, r in seeing) for i, seeing in enumerate(step)] for r in range(ranks)]
        for batch in (batch for of_rank in batches for batch in of_rank):
            (original(**batch, use_cache=False).loss / ranks).backward()
        own = batches[dist.get_rank()]
        if len(own) == 1:
            wrapper(**own[0], use_cache=False).loss.backward()
        else:
            mc.accumulate_gradients(wrapper, own, lambda batch: wrapper(**batch, use_cache=False).loss)
        assert_same_gradients(ours, original)
        ours.zero_grad(), original.zero_grad()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl_moe", {}),
        ("qwen3_vl_moe", {"data_parallel": "fsdp", "tower_in_units": True, "reentrant": False}),
        ("qwen3_vl_moe", {"trains": "adapters", "data_parallel": "fsdp"}),
        ("qwen3_vl_moe", {"expert_parallel": 1, "reentrant": True}),
        ("qwen3_5_moe", {"trains": "decoder", "data_parallel": "fsdp"}),
        ("glm4v_moe", {"find_unused_parameters": True}),
        ("ernie4_5_vl_moe", {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001}),
        ("ernie4_5_vl_moe", {"expert_parallel": 1, "reentrant": True}),
        ("llama4", {"trains": "adapters"}),
        ("gemma4", {"data_parallel": "fsdp"}),
        *thorough(*((family, {"data_parallel": kind}) for family in FAMILIES for kind in ("ddp", "fsdp"))),
    ],
    ids=str,
)
def test_gradients_equal_those_of_one_process(two_ranks, family, options):
    two_ranks.run(trains_as_one_process, family, **options)


@pytest.mark.parametrize("data_parallel", ["fsdp", *thorough("ddp")])
def test_gradients_equal_those_of_one_process_with_replicas(four_ranks, data_parallel):
    four_ranks.run(trains_as_one_process, "qwen3_vl_moe", expert_parallel=2, data_parallel=data_parallel)


def trains_only_the_tower(data_parallel):
    original = prepared(small_multimodal_model("qwen3_vl_moe"), "tower")
    ours = prepared(mc.hf.convert(small_multimodal_model("qwen3_vl_moe")), "tower")
    wrapper = mc.parallelize(ours, topology(), data_parallel=data_parallel)
    rank = dist.get_rank()
    wrapper(**batch_of("qwen3_vl_moe", rank, has_image=rank == 1)).loss.backward()
    (original(**batch_of("qwen3_vl_moe", 1, has_image=True)).loss / 2).backward()
    assert_same_gradients(ours, original)
    ours.zero_grad()
    wrapper(**batch_of("qwen3_vl_moe", rank, has_image=False)).loss.backward()
    assert all(parameter.grad is None for parameter in ours.parameters())


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_a_rank_without_an_image_serves_the_backward_pass_of_a_tower(two_ranks, data_parallel):
    two_ranks.run(trains_only_the_tower, data_parallel)


def has_a_tower_with_an_unused_parameter(data_parallel):
    original, ours = small_multimodal_model("qwen3_vl_moe"), mc.hf.convert(small_multimodal_model("qwen3_vl_moe"))
    for model in (original, ours):
        model.model.visual.unused = torch.nn.LayerNorm(16)
    wrapper = mc.parallelize(ours, topology(), data_parallel=data_parallel)
    for seeing in ({0, 1}, {1}, {0}):
        batches = [batch_of("qwen3_vl_moe", rank, rank in seeing) for rank in range(2)]
        wrapper(**batches[dist.get_rank()]).loss.backward()
        for batch in batches:
            (original(**batch).loss / 2).backward()
        # A rank without an image cannot know which parameters an image would have reached.
        if len(seeing) == 1 or data_parallel == "ddp":
            for parameter in original.model.visual.unused.parameters():
                parameter.grad = torch.zeros_like(parameter)
        assert_same_gradients(ours, original)
        ours.zero_grad(), original.zero_grad()


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_a_tower_whose_last_norm_is_never_used_trains(two_ranks, data_parallel):
    two_ranks.run(has_a_tower_with_an_unused_parameter, data_parallel)


def prompt_of(family, rank):
    prompt = batch_of(family, rank, has_image=rank == 1)
    return {key: value[:, :-2] if value.shape == (1, 12) else value for key, value in prompt.items() if key != "labels"}


def generates_once_merged():
    original = prepared(small_multimodal_model("qwen3_vl_moe"), "adapters")
    ours = prepared(mc.hf.convert(small_multimodal_model("qwen3_vl_moe")), "adapters")
    merged = mc.parallelize(ours, topology(), data_parallel="fsdp").merge_and_unload()
    arguments = prompt_of("qwen3_vl_moe", dist.get_rank()) | {"max_new_tokens": 2, "do_sample": False}
    assert_close(merged.generate(**arguments), original.generate(**arguments))


def test_a_model_that_was_merged_under_fsdp_generates_from_an_image(two_ranks):
    two_ranks.run(generates_once_merged)


def loads_generates_and_saves(family, folder, data_parallel):
    original = transformers.AutoModelForImageTextToText.from_pretrained(folder / "published")
    model = mc.hf.from_pretrained(folder / "published", topology())
    mc.parallelize(model, topology(), data_parallel=data_parallel)
    rank = dist.get_rank()
    prompt = prompt_of(family, rank)
    options = {"max_new_tokens": 2 + rank, "do_sample": False}
    assert_close(model.generate(**prompt, **options), original.generate(**prompt, **options))
    mc.hf.save_pretrained(model, folder / "saved")
    saved = transformers.AutoModelForImageTextToText.from_pretrained(folder / "saved")
    assert_close(saved.state_dict(), original.state_dict())
    assert names_in(folder / "saved") == names_in(folder / "published")


def names_in(folder):
    return {name for file in folder.glob("*.safetensors") for name in load_file(file)}


@pytest.mark.parametrize(
    ("family", "data_parallel"),
    [
        ("qwen3_vl_moe", "fsdp"),
        ("ernie4_5_vl_moe", None),
        ("llama4", "fsdp"),
        *thorough(("qwen3_5_moe", None), ("glm4v_moe", "fsdp"), ("gemma4", "fsdp")),
    ],
)
def test_a_published_model_generates_while_one_rank_has_an_image(two_ranks, tmp_path, family, data_parallel):
    small_multimodal_model(family).save_pretrained(tmp_path / "published")
    two_ranks.run(loads_generates_and_saves, family, tmp_path, data_parallel)


def trains_a_copy_of_the_projector(folder):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["multi_modal_projector"])
        return peft.get_peft_model(model, config)

    model, rank = mc.hf.from_pretrained(folder, topology()), dist.get_rank()
    with mock.patch.object(type(model), "__deepcopy__", side_effect=AssertionError, create=True):
        ours = adapted(model)
    original = adapted(small_multimodal_model("llama4"))
    mc.parallelize(ours, topology())(**batch_of("llama4", rank, has_image=rank == 0)).loss.backward()
    for rank in range(2):
        (original(**batch_of("llama4", rank, has_image=rank == 0)).loss / 2).backward()
    assert_same_gradients(ours, original)


def test_peft_copies_a_projector_without_the_model_and_trains_it(two_ranks, tmp_path):
    small_multimodal_model("llama4").save_pretrained(tmp_path)
    two_ranks.run(trains_a_copy_of_the_projector, tmp_path)


def figures_of_trainer(folder, **settings):
    """Of three steps with two micro-batches on each of two ranks, the second has no image."""
    data = [batch_of("qwen3_vl_moe", number, has_image=number in (1, 8, 10)) for number in range(12)]
    model, kind = small_multimodal_model("qwen3_vl_moe"), transformers.Trainer
    settings |= {"max_steps": 3, "save_strategy": "no", "per_device_train_batch_size": 1, "weight_decay": 1.0}
    settings |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    if dist.is_initialized():
        model, kind = mc.hf.convert(model), mc.hf.Trainer
    else:
        settings["gradient_accumulation_steps"] = 4
    with as_under_torchrun():
        trainer = kind(model, arguments(folder, **settings), train_dataset=data, data_collator=lambda rows: rows[0])
        trainer.train()
    return logged(trainer)


@pytest.mark.parametrize("settings", [{"gradient_checkpointing": True}, *thorough({"fsdp": True})], ids=str)
def test_trainer_follows_the_stock_trainer(two_ranks, tmp_path, settings):
    expected = figures_of_trainer(tmp_path)
    for figures in two_ranks.run(figures_of_trainer, tmp_path, **settings):
        assert_close(figures, expected, rtol=1e-3, atol=1e-4)


def test_ernie_replays_the_routes_of_both_modalities():
    model = mc.hf.convert(small_multimodal_model("ernie4_5_vl_moe"))
    batch = batch_of("ernie4_5_vl_moe", 0, has_image=True)
    with mc.record_routes(model) as routes:
        free = model(**batch).logits
    assert len(routes) == 4
    with mc.replay_routes(model, routes):
        assert_close(model(**batch).logits, free)
    routes = {name: [(ids + ("vision" in name)) % 4] for name, (ids,) in routes.items()}
    with mc.replay_routes(model, routes):
        steered = model(**batch).logits
    assert_close(steered[:, 0], free[:, 0])  # The first token is text, and sees no other.
    assert not torch.allclose(steered[:, 1], free[:, 1], atol=1e-3)


def test_fsdp_refuses_a_tower_that_trains_in_two_dtypes():
    model = mc.hf.convert(small_multimodal_model("qwen3_vl_moe"))
    model.model.visual.merger.bfloat16()
    with pytest.raises(ValueError, match=r"some ranks may skip visual.*give them one dtype"):
        mc.parallelize(model, mc.Topology(), data_parallel="fsdp")
