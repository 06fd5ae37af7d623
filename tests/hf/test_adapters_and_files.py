"""Adapters that are added after sharding, what an export holds, and the options of loading."""

import json

import pytest
import torch
from models import whole_state
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import small_model, token_ids, with_lora  # noqa: E402


def with_two_adapters(model):
    model = with_lora(model)
    model.add_adapter("second", model.peft_config["default"])
    return model


def adapters_start_as_in_one_process(family):
    expected = with_two_adapters(small_model(family))
    model = mc.parallelize(mc.hf.convert(small_model(family)), topology(), data_parallel=None)
    model = mc.parallelize(with_two_adapters(model), topology(), data_parallel=None)
    for name, own in whole_state(model).items():
        assert_close(own.flatten(), expected.state_dict()[name].flatten(), msg=name)
    model.set_adapter("second"), expected.set_adapter("second")
    assert_close(model(token_ids(0)).logits, expected(token_ids(0)).logits, rtol=2e-4, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_adapters_that_are_added_after_sharding_start_as_in_one_process(four_ranks, family):
    four_ranks.run(adapters_start_as_in_one_process, family)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_copy_of_the_experts_by_peft_is_refused(is_sharded):
    model = mc.hf.convert(small_model("qwen3_moe"))
    if is_sharded:
        mc.parallelize(model, mc.Topology(), data_parallel=None)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["experts"])
    with pytest.raises(ValueError, match=r"modules_to_save.*target_parameters"):
        mc.parallelize(peft.get_peft_model(model, config), mc.Topology())


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_an_export_holds_the_head_as_it_is_now(tmp_path, declared, tied):
    model = mc.hf.convert(small_model("qwen3_moe", tie_word_embeddings=declared))
    embedding = model.model.embed_tokens.weight
    model.lm_head.weight = embedding if tied else torch.nn.Parameter(torch.randn_like(embedding))
    mc.hf.save_pretrained(model, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict())


def test_loading_options_work_as_in_transformers(tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path / "model")
    stored = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(stored | {"architectures": ["MixtralForCausalLM"]}))

    def load(**options):
        return mc.hf.from_pretrained(tmp_path, mc.Topology(), subfolder="model", **options)

    model, information = load(output_loading_info=True, num_experts_per_tok=3)
    assert (type(model).__name__, model.config.num_experts_per_tok) == ("Qwen3MoeForCausalLM", 3)
    assert not information["missing_keys"]
    assert load(config=str(tmp_path)).config.hidden_size == 32
    with pytest.warns(UserWarning, match="use_kernels is ignored"):
        load(use_kernels=True)
    with pytest.raises(ValueError, match="ep_implementation"):
        load(distributed_config=object())


def test_code_in_a_models_folder_does_not_run(tmp_path):
    small_model("mixtral").save_pretrained(folder := tmp_path / "model")
    code = f"open({str(tmp_path / 'marker')!r}, 'w').close()\n"
    (folder / "custom_generate").mkdir()
    for name in ("custom.py", "custom_generate/generate.py"):
        (folder / name).write_text(code)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert type(mc.hf.from_pretrained(folder, mc.Topology())) is transformers.MixtralForCausalLM
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "unknown"}))
    with pytest.raises(ValueError, match="trust_remote_code"):
        mc.hf.from_pretrained(folder, mc.Topology())
    assert not (tmp_path / "marker").exists()
