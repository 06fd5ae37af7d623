"""`cost step --model`: finding a config, reading it as its publisher wrote it, and refusing a wrong one."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import thorough
from hypothesis import given
from hypothesis import strategies as st

from moe_comm.links import LinkProfile
from moe_comm.pricing.hardware import GPU
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.cost.step_cost import price_step
from moe_comm.tools.cost.workload import Batch, Cluster, Job, Strategy

pytest.importorskip("transformers")

CONFIGS = Path(__file__).parents[2] / "samples" / "configs"
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SMALL = {"model_type": "qwen3_moe", "num_hidden_layers": 2}


def sample(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def counted(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return find_model(str(folder)).architecture


@pytest.mark.parametrize(
    ("name", "billions", "active", "moe_layers", "travelling"),
    [
        ("kimi-k2", 1026, 33, 60, 7168),
        ("nemotron-3-super", 121, 13, 40, 1024),
        ("deepseek-v4-flash", 284, 14, 43, 4096),
    ],
)
def test_published_models_have_their_known_sizes(command, name, billions, active, moe_layers, travelling):
    line = "cost", "step", "--model", CONFIGS / f"{name}.json", "--nodes", 64, "--tp", 1, "--pp", 8, "--mem", "200GB"
    found = json.loads(command(*line, "--json"))
    assert [round(found[key] / 1e9) for key in ("parameters", "active_parameters")] == [billions, active]
    model = found["model"]
    assert (model["layers"] - model["dense_layers"], model["latent"] or model["hidden"]) == (moe_layers, travelling)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("mixtral", {"model_type": "mixtral"}),
        ("qwen3-moe", sample("qwen3-30b-a3b")),
        ("deepseek-v3", sample("deepseek-v3")),
        ("gpt-oss-120b", sample("gpt-oss-120b")),
        ("llama-70b", LLAMA_70B),
    ],
)
def test_a_preset_is_what_its_config_gives(tmp_path, preset, settings):
    ours, theirs = find_model(preset).architecture, counted(tmp_path, settings)
    assert vars(ours.model) == pytest.approx(vars(theirs.model), rel=1e-12)
    assert (ours.family, ours.stored_format) == (theirs.family, theirs.stored_format)


def test_the_price_follows_the_width_that_travels_and_the_parameters_that_are_multiplied():
    model = find_model(str(CONFIGS / "nemotron-3-super.json")).architecture.model
    cluster = Cluster(1, 8, LinkProfile.preset(), GPU, memory=1e12)

    def priced(**changes):
        job = Job(dataclasses.replace(model, **changes), Batch(8, 4096), cluster)
        return price_step(job, Strategy(4, tensor=2, expert=8))

    def traffic(found, kind):
        return next(item for item in found.traffic if item.kind == kind)

    plain, wide, with_tower = priced(), priced(latent=0), priced(inactive=10**9)
    assert 3.5 < traffic(wide, "expert").bytes_per_rank / traffic(plain, "expert").bytes_per_rank < 4
    assert traffic(plain, "tensor").calls == 2 * 2 * 48  # Two micro-batches pass twice through 48 mixers.
    assert with_tower.compute_seconds == plain.compute_seconds
    assert with_tower.memory_parts.state - plain.memory_parts.state == pytest.approx(16e9 / 2)


def test_flags_change_a_counted_model(command):
    line = "cost", "step", "--model", CONFIGS / "nemotron-3-super.json", "--ranks", 8, "--json"
    model = json.loads(command(*line, "--layers", 11, "--experts", 64, "--top-k", 4))["model"]
    assert [model[key] for key in ("layers", "dense_layers", "experts", "top_k", "latent")] == [11, 6, 64, 4, 1024]


def test_a_nested_config_whose_class_has_another_name_is_counted_with_its_tower(tmp_path):
    text = sample("kimi-k2") | {"num_hidden_layers": 3}
    outer = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}
    whole, alone = counted(tmp_path, outer | {"tie_word_embeddings": False}), counted(tmp_path, text)
    assert (whole.is_nested, alone.is_nested) == (True, False)
    assert whole.stored_format == "fp8"
    assert whole.model.active_parameters == alone.model.active_parameters
    assert whole.model.parameters - alone.model.parameters == whole.model.inactive > 4e8


def test_no_code_runs_and_no_kernel_is_fetched(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    kernels = {"attn_implementation": "flash_attention_2", "experts_implementation": "none that exists"}
    assert counted(tmp_path, SMALL | own | kernels) == counted(tmp_path, SMALL)
    with pytest.raises(ValueError, match="no family 'own', and a model's own code is never run"):
        counted(tmp_path, own | {"model_type": "own"})
    assert not (tmp_path / "ran").exists()


def test_a_config_may_name_the_format_of_each_matrix(tmp_path):
    names = (f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in range(80) for expert in range(512))
    by_layer = {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}
    by_layer |= {name: {"quant_algo": "NVFP4", "group_size": 16} for name in names}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer}
    assert counted(tmp_path, SMALL | {"quantization_config": settings}).stored_format == "nvfp4"
    assert (tmp_path / "config.json").stat().st_size > 3e6


def compressed(**bits_by_target):
    groups = {name: {"targets": [name], "weights": weights} for name, weights in bits_by_target.items()}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8"),
        ({"quant_method": "mxfp8"}, "fp8"),
        (compressed(attn={"type": "float"}, experts={"num_bits": 4, "group_size": 32}), "int4"),
        (compressed(Linear={"num_bits": 8, "group_size": 32}), None),
        (compressed(Linear={"num_bits": 4, "group_size": 32, "symmetric": False}), None),
        ({"quant_method": "fp8", "config_groups": 3}, None),
    ],
)
def test_the_stored_format_is_that_of_the_experts(tmp_path, settings, expected):
    assert counted(tmp_path, SMALL | {"quantization_config": settings}).stored_format == expected


ODD = [None, 0, -1, 3, 2.5, 1e400, 10**400, float("nan"), True, "8", [], [1, 2], [[]], {}, 10**9]
KEYS = """
num_hidden_layers hidden_size vocab_size num_attention_heads head_dim num_experts n_routed_experts num_experts_per_tok
moe_intermediate_size intermediate_size layer_types sliding_window architectures text_config quantization_config
tie_word_embeddings router_aux_loss_coef num_labels dtype auto_map
"""


@given(
    st.sampled_from(["qwen3_moe", "deepseek_v4", "gpt_oss", "llama"]),
    st.dictionaries(st.sampled_from(KEYS.split()), st.sampled_from(ODD), max_size=2),
)
def test_any_value_of_any_key_is_counted_or_refused(tmp_path_factory, family, changes):
    try:
        model = counted(tmp_path_factory.mktemp("odd"), {"model_type": family, "num_hidden_layers": 2, **changes}).model
    except ValueError:
        return
    assert 0 < model.active_parameters <= model.parameters


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "qwen3-moe"}', "similar names: qwen3_moe"),
        ('{"hidden_size": 8}', 'no "model_type"'),
        ('{"model_type": "deepseek_v2", "num_hidden_layers": 1}', "how many experts a token chooses"),
        ('{"model_type": "mixtral", "hidden_size": "8"}', "hidden_size"),
        ('{"model_type": "gpt_oss", "layer_types": ["full_attention"]}', "layer_types"),
        ('{"model_type": "deepseek_v3", "first_k_dense_replace": null}', "may be null"),
        ('{"model_type": "llama", "router_aux_loss_coef": "print()"}', '"router_aux_loss_coef" must be a number'),
        ('{"model_type": "jetmoe"}', "not behind transformers' experts interface"),
        ('{"model_type": "vit"}', "not a language model"),
        ('{"model_type": "gpt_oss", "num_hidden_layers": 1000000000}', '"num_hidden_layers" may be up to 10,000'),
        ('{"model_type": "qwen3_vl_moe", "vision_config": {"depth": 1000000000}}', '"depth" may be up to 10,000'),
        ('{"model_type": "mixtral", "num_local_experts": 1000000000}', '"num_local_experts" may be up to 10,000,000'),
        *thorough(('{"model_type": "switch_transformers", "num_experts": 1000000}', "calls of torch")),
        ('{"model_type": "mixtral"', "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ("[]", "does not hold a JSON object"),
        (" " * 33_000_000, "has 33 MB, and a config.json at most 32 MB"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_counted_is_refused(command, tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    errors = command("cost", "step", "--model", tmp_path, "--ranks", 8, fails=True)
    assert message in errors
    assert "config.json" in errors
    assert "give its shape with --layers" in errors


def test_without_transformers_a_config_is_refused_and_a_preset_is_priced():
    code = """if True:
        import sys
        sys.modules.update(transformers=None, torch=None)
        from moe_comm.cli import main
        assert [main(["cost", "step", "--nodes", "4", "--model", name]) for name in sys.argv[1:]] == [0, 2]
    """
    command = [sys.executable, "-c", code, "qwen3-moe", CONFIGS / "qwen3-30b-a3b.json"]
    assert "[transformers] extra" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_a_file_a_folder_and_a_hub_name_give_the_same_model(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    expected = counted(tmp_path, SMALL)
    file = tmp_path / "config.json"
    assert find_model(str(tmp_path)) == find_model(str(file)) == (expected, str(file), None, True)
    (tmp_path / "model.safetensors").touch()
    for encoding in ("utf-16", "utf-8-sig"):
        file.write_text(json.dumps(SMALL), encoding)
        assert find_model(str(file)) == (expected, str(file), str(tmp_path), False)
    with mock.patch.object(hub, "hf_hub_download", return_value=str(file)) as download:
        assert find_model("Qwen/Qwen3-30B-A3B") == (expected, "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B", True)
        download.assert_called_once_with("Qwen/Qwen3-30B-A3B", "config.json")
        download.side_effect = OSError("404")
        with pytest.raises(ValueError, match=r"no folder a/b, and the hub did not give its config\.json: 404"):
            find_model("a/b")
    with mock.patch.dict(sys.modules, huggingface_hub=None), pytest.raises(ValueError, match="install huggingface_hub"):
        find_model("a/b")
    for name in ("", "mixtrall", "./no/folder", "no/config.json"):
        with pytest.raises(ValueError, match="or one of the presets mixtral"):
            find_model(name)
    file.unlink()
    with pytest.raises(ValueError, match="or a folder that has one"):
        find_model(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_answer_warns_if_its_code_could_not_decode_the_config(tmp_path, command, encoding):
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, "note": "un modèle"}, ensure_ascii=False), encoding)
    answer = json.loads(command("cost", "step", "--model", tmp_path, "--ranks", 2, "--tp", 1, "--pp", 1, "--json"))
    assert any("as UTF-8" in warning for warning in answer["answer"]["warnings"]) == (encoding != "utf-8")
