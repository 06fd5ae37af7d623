"""What an export has besides the model's tensors: its config, its tokenizer, and what transformers does not build."""

import json
import re
import runpy
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from helpers import THOROUGH
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")

from hf_models import FAMILIES, letter_tokenizer, small_model, token_ids, with_lora  # noqa: E402
from quantised_files import block_fp8, write_checkpoints  # noqa: E402

from moe_comm.hf.serving import unbuilt  # noqa: E402
from moe_comm.hf.serving.config_file import config_fields  # noqa: E402
from moe_comm.hf.serving.misreadings import misreadings  # noqa: E402

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def read(file):
    return json.loads(file.read_text())


def edit(file, *removed, **fields):
    file.write_text(json.dumps({key: value for key, value in read(file).items() if key not in removed} | fields))


def tensors_in(folder):
    files = set(read(folder / "model.safetensors.index.json")["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def by_us(folder, **options):
    return mc.hf.from_pretrained(folder, mc.Topology(), **options)


def by_transformers(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


def by_converting(folder, **options):
    return mc.hf.convert(by_transformers(folder, **options))


def assert_loads_as(folder, model):
    assert_close(by_transformers(folder)(token_ids(0)).logits, model.eval()(token_ids(0)).logits, rtol=1e-4, atol=1e-4)


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def published(folder, family="mixtral", **settings):
    small_model(family, **settings).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


def as_read(kind, fields):
    return json.loads(kind(**json.loads(json.dumps(fields))).to_json_string(use_diff=False))


def families_with_experts():
    files = Path(transformers.models.__path__[0]).glob("*/modeling_*.py")
    names = {file.parent.name for file in files if "use_experts_implementation" in file.read_text()}
    return sorted(names & set(transformers.CONFIG_MAPPING))


@pytest.mark.parametrize("family", families_with_experts() if THOROUGH else ["gemma4", "granitemoehybrid", "llama4"])
def test_transformers_reads_a_config_as_it_was(family):
    config = transformers.CONFIG_MAPPING[family]()
    stock = json.loads(json.dumps(config.to_diff_dict()))
    wanted = type(config)(**json.loads(json.dumps(stock)))
    for stored in (None, stock):
        fields, outdated = config_fields(config, stored)
        got = type(config)(**fields)
        for ours, theirs in ((got, wanted), (got.get_text_config(), wanted.get_text_config())):
            plain = {key: value for key, value in theirs.to_dict().items() if not key.endswith("_config")}
            assert plain.items() <= ours.to_dict().items()
        assert not outdated
    assert not list(misreadings(config.get_text_config()))


@pytest.mark.parametrize(
    ("family", "settings", "wanted"),
    [
        ("qwen3_moe", {"num_experts": 6}, {"num_experts": 6, "rope_theta": 10000.0, "rope_scaling": None}),
        ("glm4_moe", {}, {"partial_rotary_factor": 0.5, "head_dim": 42}),
        ("qwen3_next", {"full_attention_interval": 3}, {"full_attention_interval": 3, "partial_rotary_factor": 0.25}),
        ("minimax_m2", {"partial_rotary_factor": 0.5}, {"rotary_dim": 64, "scoring_func": "sigmoid"}),
        ("deepseek_v3", {"scoring_func": "softmax"}, {"moe_layer_freq": 1, "scoring_func": "sigmoid"}),
        ("mixtral", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"rope_type": "yarn"}, "rope_theta": 1e6}),
        ("mixtral", {"dtype": "bfloat16"}, {"dtype": "bfloat16", "torch_dtype": "bfloat16"}),
        ("qwen3_vl_moe", {"text_config": {"num_experts": 6}}, {"num_experts": 6, "rope_theta": 500000.0}),
    ],
)
def test_a_config_has_the_keys_that_other_loaders_read(family, settings, wanted):
    fields, _ = config_fields(transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings))), None)
    assert wanted.items() <= fields.get("text_config", fields).items()


def test_keys_that_transformers_drops_stay_until_what_they_say_changes():
    stored = {"model_type": "deepseek_v4", "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0]}
    stored |= {"num_hash_layers": 3, "rope_scaling": YARN, "rope_theta": 10000.0}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(stored)))
    config.use_cache = False
    fields, outdated = config_fields(config, stored)
    assert (stored | {"use_cache": False}).items() <= fields.items()
    assert "layer_types" not in fields
    assert not outdated

    config.mlp_layer_types = ["moe"] * 4
    fields, outdated = config_fields(config, stored)
    assert outdated == ["num_hash_layers"]
    assert "num_hash_layers" not in fields
    assert fields["compress_ratios"] == stored["compress_ratios"]
    assert as_read(type(config), fields)["mlp_layer_types"] == ["moe"] * 4


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}])
def test_the_sources_rope_does_not_outlive_a_change(tmp_path, rope):
    source = published(tmp_path / "source", "qwen3_moe", max_position_embeddings=4096)
    edit(source / "config.json", "rope_parameters", rope_theta=123.0, rope_scaling=YARN)
    model = by_us(source, rope_parameters=rope | {"rope_theta": 77.0})
    mc.hf.save_pretrained(model, tmp_path / "out")
    fields = read(tmp_path / "out/config.json")
    assert (fields["rope_theta"], fields["rope_scaling"]) == (77.0, rope if "factor" in rope else None)
    assert_loads_as(tmp_path / "out", model)


def test_an_auto_map_keeps_the_classes_whose_code_can_be_brought(tmp_path):
    source = published(tmp_path / "source")
    names = {"AutoConfig": "own.Config", "AutoModel": "gone.Model", "AutoModelForCausalLM": "other/repo--code.Model"}
    edit(source / "config.json", auto_map=names)
    edit(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Tokenizer", None]})
    for name, code in {"own": "from .base import Config", "base": "", "words": "", "unrelated": ""}.items():
        (source / f"{name}.py").write_text(code + "\n")
    mc.hf.save_pretrained(by_us(source), tmp_path / "out")
    assert read(tmp_path / "out/config.json")["auto_map"].keys() == {"AutoConfig", "AutoModelForCausalLM"}
    assert {file.stem for file in (tmp_path / "out").glob("*.py")} == {"own", "base", "words"}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "vLLM and SGLang have only SiLU"),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "SGLang ignores Mixtral's RoPE"),
        ("mixtral", {"head_dim": 8}, "SGLang ignores head_dim"),
        ("mixtral", {"sliding_window": 4}, "SGLang ignores sliding_window"),
        ("qwen2_moe", {"decoder_sparse_step": 2}, r"SGLang .* layers \[0\]"),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 4}, "transformers 4 ignores layer_types"),
        ("qwen3_moe", {"attention_bias": True}, "vLLM has no place"),
        ("deepseek_v3", {"rope_interleave": False}, "vLLM ignores rope_interleave"),
        ("deepseek_v3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "for YaRN"),
        ("gpt_oss", {}, "vLLM clamps"),
    ],
)
def test_what_a_loader_would_misread_is_named(tmp_path, family, settings, message):
    with pytest.warns(UserWarning, match="only transformers 5") as caught:
        mc.hf.save_pretrained(mc.hf.convert(small_model(family, **settings)), tmp_path)
    assert any(re.search(message, str(warning.message)) for warning in caught)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_usual_model_is_exported_and_replaced_in_silence(tmp_path, family):
    model = by_us(published(tmp_path / "source", family, **({"swiglu_limit": 7.0} if family == "gpt_oss" else {})))
    with no_warnings():
        for _ in range(2):
            mc.hf.save_pretrained(model, tmp_path / "out")
    assert_loads_as(tmp_path / "out", model)


# The tokenizer


def vocabulary_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).get_vocab()


def larger_tokenizer():
    tokenizer = letter_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<stop>", "extra_special_tokens": ["<tool>"]})
    return tokenizer


@pytest.mark.parametrize("load", [by_us, by_converting, lambda path: mc.hf.upcycle(by_transformers(path), 2, 1)])
def test_the_tokenizer_template_processor_and_generation_config_come_along(tmp_path, load):
    source = published(tmp_path / "source", "mixtral" if load in (by_us, by_converting) else "llama")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    (source / "preprocessor_config.json").write_text('{"size": 3}')
    edit(source / "generation_config.json", "_from_model_config", temperature=0.6, eos_token_id=[2, 5])
    mc.hf.save_pretrained(load(source), out := tmp_path / "out")
    assert vocabulary_in(out) == letter_tokenizer().get_vocab()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "{{ messages }}"
    assert read(out / "preprocessor_config.json") == {"size": 3}
    assert {"temperature": 0.6, "eos_token_id": [2, 5]}.items() <= read(out / "generation_config.json").items()


def test_a_tokenizer_that_the_user_saves_before_or_after_is_the_one_that_loads(tmp_path):
    source = published(tmp_path / "source")
    (source / "special_tokens_map.json").write_text('{"eos_token": {"content": "z", "lstrip": false}}')
    model, out = by_us(source), tmp_path / "out"
    mc.hf.save_pretrained(model, out)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "z"
    larger_tokenizer().save_pretrained(out)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<stop>"
    mc.hf.save_pretrained(model, out)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<stop>"


def test_a_given_tokenizer_replaces_the_sources_but_not_its_processor(tmp_path):
    source, out = published(tmp_path / "source"), tmp_path / "out"
    (source / "chat_template.jinja").write_text("old")
    (source / "preprocessor_config.json").write_text("{}")
    model = by_us(source)
    arguments = transformers.TrainingArguments(str(out), use_cpu=True, report_to=[])
    with no_warnings():
        mc.hf.Trainer(model, arguments, processing_class=larger_tokenizer()).save_model()
        mc.hf.save_pretrained(model, out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<stop>", None)
    assert "<tool>" in tokenizer.all_special_tokens
    assert "extra_special_tokens" not in read(out / "tokenizer_config.json")  # transformers 4 fails on a list there.
    assert (out / "preprocessor_config.json").exists()
    with pytest.raises(TypeError, match="must be a tokenizer or a processor, not a str"):
        mc.hf.save_pretrained(model, out, processing_class=str(source))


def test_a_copied_tokenizer_gives_way_to_the_next_models(tmp_path):
    first, second, out = published(tmp_path / "first"), published(tmp_path / "second"), tmp_path / "out"
    (first / "chat_template.jinja").write_text("old")
    larger_tokenizer().save_pretrained(second)
    mc.hf.save_pretrained(by_us(first), out)
    with pytest.warns(UserWarning, match="chat_template.jinja would change what loads"):
        mc.hf.save_pretrained(by_us(second), out)
    assert vocabulary_in(out) == larger_tokenizer().get_vocab()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template is None


def test_merged_adapters_bring_the_tokenizer_that_was_saved_with_them(tmp_path):
    source, adapters, out = published(tmp_path / "source"), tmp_path / "adapters", tmp_path / "out"
    (source / "chat_template.jinja").write_text("old")
    (source / "preprocessor_config.json").write_text("{}")
    mc.hf.save_pretrained(with_lora(by_us(source)), adapters)
    mc.hf.save_pretrained(by_us(adapters), out, merge_adapters=True)
    assert vocabulary_in(out) == letter_tokenizer().get_vocab()
    tokenizer = larger_tokenizer()
    tokenizer.chat_template = "new"
    tokenizer.save_pretrained(adapters)
    mc.hf.save_pretrained(by_us(adapters).merge_and_unload(), out)
    assert vocabulary_in(out) == tokenizer.get_vocab()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "new"
    assert (out / "preprocessor_config.json").exists()


@pytest.mark.parametrize("load", [by_us, by_converting])
def test_a_model_from_the_hubs_cache_needs_no_network(tmp_path, monkeypatch, load):
    commit = "ab" * 20
    snapshot = published(tmp_path / f"cache/models--some--moe/snapshots/{commit}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = load("some/moe", revision=commit, local_files_only=True)
    mc.hf.save_pretrained(model, tmp_path / "out")
    assert vocabulary_in(tmp_path / "out") == letter_tokenizer().get_vocab()
    for file in snapshot.glob("tokenizer*"):
        file.unlink()
    with pytest.warns(UserWarning, match="no tokenizer, since that of some/moe"):
        mc.hf.save_pretrained(model, tmp_path / "bare")


# Tensors that transformers does not build


def with_mtp(folder, family="deepseek_v3", prefix="model.layers.2"):
    published(folder, family)
    stored = load_file(folder / "model.safetensors")
    extra = {name.replace("model.layers.1", prefix): 2 * stored[name] for name in stored if "layers.1." in name}
    extra |= {f"{prefix}.eh_proj.weight": torch.randn(32, 64), "model.draft_head.weight": torch.randn(3)}
    add_tensors(folder, extra | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    edit(folder / "config.json", num_nextn_predict_layers=1)
    return extra


@pytest.mark.parametrize("load", [by_us, by_converting])
@pytest.mark.parametrize(("family", "prefix"), [("deepseek_v3", "model.layers.2"), ("qwen3_moe", "mtp.layers.0")])
def test_unbuilt_tensors_are_copied_even_over_the_source(tmp_path, monkeypatch, load, family, prefix):
    monkeypatch.setattr(unbuilt, "_FILE_BYTES", 20_000)
    extra = with_mtp(tmp_path, family, prefix)
    model = load(tmp_path)
    for _ in range(3):
        model.model.embed_tokens.weight.data += 0.1
        mc.hf.save_pretrained(model, tmp_path)
        written = tensors_in(tmp_path)
        assert_close({name: written[name] for name in extra}, extra, rtol=0, atol=0)
        assert not any("inv_freq" in name for name in written)
        assert read(tmp_path / "config.json")["num_nextn_predict_layers"] == 1
        assert_loads_as(tmp_path, model)
    files = set(read(tmp_path / "model.safetensors.index.json")["weight_map"].values())
    assert {file.name for file in tmp_path.rglob("*.safetensors")} == files
    assert sum("unbuilt" in name for name in files) > 1
    assert vocabulary_in(tmp_path) == letter_tokenizer().get_vocab()


def test_unbuilt_tensors_take_the_exports_dtype_whatever_quantiser_has_left_its_settings(tmp_path):
    extra = with_mtp(source := tmp_path / "source")
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    mc.hf.save_pretrained(by_converting(source), tmp_path / "out", dtype=torch.float16)
    written = tensors_in(tmp_path / "out")
    expected = {name: tensor if "correction_bias" in name else tensor.half() for name, tensor in extra.items()}
    assert_close({name: written[name] for name in extra}, expected, rtol=0, atol=0)


def test_quantised_unbuilt_tensors_are_decoded_with_the_rest(tmp_path):
    source = published(tmp_path / "source", "deepseek_v3")
    codes, scales = torch.randn(32, 24).to(torch.float8_e4m3fn), torch.rand(2, 2) + 0.5
    name = "model.layers.2.mlp.experts.0.up_proj"
    add_tensors(
        source, {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales, f"{name}.input_scale": scales[0] + 1}
    )
    edit(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    mc.hf.save_pretrained(by_us(source), tmp_path / "out")
    written = {key: value for key, value in tensors_in(tmp_path / "out").items() if key.startswith(name)}
    assert_close(written, {f"{name}.weight": codes.float() * scales.kron(torch.ones(16, 16))[:, :24]})
    assert "quantization_config" not in read(tmp_path / "out/config.json")


@pytest.mark.parametrize("expert_format", ["stored", "int4"])
def test_unbuilt_tensors_stay_packed_only_under_the_sources_own_settings(tmp_path, expert_format):
    write_checkpoints(small_model("deepseek_v3"), tmp_path, "fp8")
    name = "model.layers.2.mlp.experts.0.up_proj.weight"
    packed, values = block_fp8(name, (32, 32))
    add_tensors(tmp_path / "packed", packed)
    mc.hf.save_pretrained(by_us(tmp_path / "packed"), tmp_path / "out", expert_format=expert_format)
    written = {key: value.float() for key, value in tensors_in(tmp_path / "out").items() if "layers.2" in key}
    assert_close(
        written, {key: v.float() for key, v in packed.items()} if expert_format == "stored" else {name: values}
    )
    method = read(tmp_path / "out/config.json")["quantization_config"]["quant_method"]
    assert method == ("fp8" if expert_format == "stored" else "compressed-tensors")


def test_mtp_that_a_save_over_the_source_has_decoded_is_not_passed_off_as_packed(tmp_path):
    write_checkpoints(small_model("deepseek_v3"), tmp_path, "fp8")
    add_tensors(source := tmp_path / "packed", block_fp8("model.layers.2.mlp.experts.0.up_proj.weight", (32, 32))[0])
    model = by_us(source)
    for expert_format in ("stored", "stored", None):
        mc.hf.save_pretrained(model, source, expert_format=expert_format)
    with pytest.raises(mc.CheckpointError, match="source has been overwritten"):
        mc.hf.save_pretrained(model, source, expert_format="stored")
    assert_loads_as(source, model)


@pytest.mark.parametrize("change", ["gone", "vocabulary", "layers", "experts", "scratch"])
def test_a_config_declares_no_mtp_that_the_export_lacks(tmp_path, change):
    with_mtp(source := tmp_path / "source")
    model = by_us(source)
    if change == "gone":
        shutil.rmtree(source)
    elif change == "vocabulary":
        model.resize_token_embeddings(56, mean_resizing=False)
    elif change == "layers":
        del model.model.layers[0]
        model.config.num_hidden_layers, model.config.first_k_dense_replace = 1, 0
    elif change == "experts":
        pruned = small_model("deepseek_v3", n_routed_experts=4)
        model = by_transformers(source)
        model.model.layers[1].mlp, model.config.n_routed_experts = pruned.model.layers[1].mlp, 4
    else:
        model = mc.hf.convert(transformers.AutoModelForCausalLM.from_config(model.config))
    with no_warnings() if change == "scratch" else pytest.warns(UserWarning, match="the export has no") as caught:
        mc.hf.save_pretrained(model, tmp_path / "out")
    assert change == "scratch" or any("multi-token prediction" in str(each.message) for each in caught)
    assert read(tmp_path / "out/config.json")["num_nextn_predict_layers"] == 0
    assert not any(f"layers.{model.config.num_hidden_layers}" in name for name in tensors_in(tmp_path / "out"))


# Stale files


def test_files_that_would_change_what_loads_move_aside_and_others_stay(tmp_path):
    source, out = published(tmp_path / "source"), tmp_path / "out"
    model = with_lora(by_us(source))
    mc.hf.save_pretrained(model, out)
    stale = ["hf_quant_config.json", "params.json", "consolidated.safetensors", "pytorch_model.bin", "mtp.safetensors"]
    for name in (*stale, "notes.txt", "values.safetensors"):
        (out / name).write_text(name)
    merged = model.merge_and_unload()
    with pytest.warns(UserWarning, match="adapter_config.json, .* moved to .*_earlier-1"):
        mc.hf.save_pretrained(merged, out)
    assert_loads_as(out, merged)
    assert_loads_as(out / "_earlier-1", merged)  # The adapters still load, on their own base.
    assert not any((out / name).exists() for name in stale)
    assert not list(out.rglob("consolidated*.safetensors"))  # vLLM looks in subfolders too.
    assert set(stale) <= {file.read_text("latin-1") for file in (out / "_earlier-1").iterdir()}
    assert all((out / name).read_text() == name for name in ("notes.txt", "values.safetensors"))


def test_adapters_move_an_earlier_model_aside_unless_it_is_their_base(tmp_path):
    source, out = published(tmp_path / "source"), tmp_path / "out"
    merged = with_lora(by_us(source)).merge_and_unload()
    mc.hf.save_pretrained(merged, out)
    model = with_lora(by_us(source))
    with pytest.warns(UserWarning, match="config.json, .* moved to"):
        mc.hf.save_pretrained(model, out)
    assert_loads_as(out, model)
    assert_loads_as(out / "_earlier-1", merged)
    with no_warnings():
        mc.hf.save_pretrained(model, source)
    assert (source / "model.safetensors").exists()
    assert_loads_as(source, model)


# What the servers' own loaders have taken

SERVED = read(Path(__file__).parents[1] / "samples/served.json")


@pytest.mark.parametrize("family", SERVED if THOROUGH else ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_an_export_has_the_tensors_and_keys_that_the_servers_loaded(tmp_path, family):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/loaders/write_exports.py"))
    script["converted"](family, tmp_path)
    assert script["outline"](tmp_path)["tensors"] == SERVED[family]["tensors"]
    assert SERVED[family]["config"].items() <= read(tmp_path / "model/config.json").items()
