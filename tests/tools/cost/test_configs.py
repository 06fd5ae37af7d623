"""`cost step --model`: finding a config, and counting its parameters as transformers does."""

import dataclasses
import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import THOROUGH
from hypothesis import given
from hypothesis import strategies as st

from moe_comm.tools.cost.families import architecture_of, families
from moe_comm.tools.cost.source import find_model

CONFIGS = Path(__file__).parents[2] / "samples" / "configs"
#: What transformers builds from each, with norms and biases.
PUBLISHED = {"qwen3-30b-a3b": 30_532_122_624, "deepseek-v3": 671_026_404_352, "gpt-oss-120b": 116_829_156_672}
#: One family for each way in which a config is read. `make thorough` builds all.
USUAL = [
    "afmoe",
    "deepseek_v3",
    "ernie4_5_moe",
    "glm_moe_dsa",
    "gpt_oss",
    "granitemoeshared",
    "llama",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_next",
]
#: All differ, so that a key that is read in another's place shows.
SIZES = {
    **{"vocab_size": 101, "hidden_size": 96, "num_hidden_layers": 7, "intermediate_size": 103, "head_dim": 20},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "moe_intermediate_size": 37, "sliding_window": 9},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 16),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 5),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"), 3),
    **{"shared_expert_intermediate_size": 41, "shared_intermediate_size": 43, "prefix_dense_intermediate_size": 47},
    **{"first_k_dense_replace": 2, "num_dense_layers": 2, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    **{"moe_layer_start_index": 2, "moe_layer_end_index": 4, "moe_layer_interval": 2, "full_attention_interval": 3},
    **{"q_lora_rank": 53, "kv_lora_rank": 59, "qk_rope_head_dim": 8, "qk_nope_head_dim": 22, "v_head_dim": 26},
    **{"index_head_dim": 28, "index_n_heads": 11, "index_topk_freq": 3, "linear_conv_kernel_dim": 5},
    **{"linear_key_head_dim": 13, "linear_value_head_dim": 17, "linear_num_key_heads": 4, "linear_num_value_heads": 12},
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def built(transformers, config):
    """transformers' own model of a config, without values."""
    config = transformers.AutoConfig.for_model(**{"pad_token_id": 0, **json.loads(json.dumps(config))})
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.sub_configs
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return kind.from_config(config)


def assert_counts_the_matrices(transformers, config):
    theirs, ours = built(transformers, config), architecture_of(config)
    matrices = {n: p for n, p in theirs.named_parameters() if p.dim() > 1 and not re.search("bias|vis|modal", n)}
    # Attention's figure is a mean over the layers, which is rounded.
    assert ours.model.parameters == pytest.approx(sum(p.numel() for p in matrices.values()), abs=ours.model.layers)
    adapted = [sum(p.shape) for n, p in matrices.items() if n.split(".")[-2] in ours.projections and "attn" in n]
    assert ours.model.layers * ours.model.attention_lora == pytest.approx(sum(adapted), abs=ours.model.layers)


def in_wrapper(config):
    """These text models have no head of their own."""
    family = config["model_type"].replace("mistral4", "mistral3").removesuffix("_text")
    if family not in ("glm4v_moe", "qwen3_vl_moe", "mistral3"):
        return config
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return {"model_type": family, "text_config": {**config, "pad_token_id": 0}, **tied}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_have_their_known_sizes(command, name):
    line = "cost", "step", "--model", CONFIGS / f"{name}.json", "--nodes", 64, "--tp", 1, "--pp", 8, "--recompute"
    found = json.loads(command(*line, "--json"))
    assert found["parameters"] == pytest.approx(PUBLISHED[name], rel=5e-4)
    assert f"Model: {found['parameters'] / 1e9:.4g}B parameters" in command(*line)
    assert dataclasses.asdict(find_model(name.replace("30b-a3b", "moe")).architecture.model) == found["model"]


@pytest.mark.parametrize("name", PUBLISHED if THOROUGH else ["gpt-oss-120b"])
def test_those_sizes_are_transformers_own(transformers, name):
    assert built(transformers, json.loads((CONFIGS / f"{name}.json").read_text())).num_parameters() == PUBLISHED[name]


@pytest.mark.slow
@pytest.mark.parametrize("family", families() if THOROUGH else USUAL)
def test_each_family_is_counted_as_transformers_builds_it(transformers, family):
    known = families()[family]
    config = {"model_type": family} | {key: size for key, size in SIZES.items() if key in known}
    config |= {"num_key_value_heads": 6} if "kv_lora_rank" in known else {}
    assert_counts_the_matrices(transformers, in_wrapper(config))
    config |= {"tie_word_embeddings": not known["tie_word_embeddings"]}
    config |= {alias: config.pop(key) for key, alias in known.get("aliases", {}).items() if alias != "head_dim"}
    config |= {"q_lora_rank": None} if family in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite") else {}
    config |= {"mlp_layer_types": ["sparse", "dense"] * 3 + ["sparse"]} if "mlp_layer_types" in known else {}
    assert_counts_the_matrices(transformers, in_wrapper(config))
    if THOROUGH and family not in ("dots1", "deepseek_v2", "hunyuan_v1_moe"):  # Their defaults are no model.
        assert_counts_the_matrices(transformers, in_wrapper({"model_type": family}))


@pytest.mark.slow
def test_keys_that_are_left_out_have_transformers_defaults(transformers):
    for family, known in families().items():
        theirs = {field.name: field.default for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])}
        shared = known.keys() & theirs.keys() - {"mlp_only_layers"}
        assert {key: known[key] for key in shared} == {key: theirs[key] for key in shared}, family


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", *["glm4v_moe", "qwen3_5_moe"] * THOROUGH])
def test_of_a_multimodal_model_the_language_model_counts(transformers, family):
    text = {key: size for key, size in SIZES.items() if key in families()[f"{family}_text"]} | {"pad_token_id": 0}
    for outer, inner in (({}, {}), ({"tie_word_embeddings": True}, {}), ({}, {"tie_word_embeddings": True})):
        config = {"model_type": family, "text_config": text | inner, "vision_config": {"depth": 1}, **outer}
        assert_counts_the_matrices(transformers, config)


@given(st.sampled_from(sorted(families())), st.data())
def test_any_value_of_any_key_is_counted_or_refused(family, data):
    odd = st.sampled_from([None, 0, -1, 3, 2.5, 1e400, 10**400, float("nan"), True, "8", [], [1, 2], [[]], {}, 10**9])
    changes = data.draw(st.dictionaries(st.sampled_from([*families()[family], "text_config"]), odd, max_size=3))
    try:
        model = architecture_of({"model_type": family, **changes}).model
    except ValueError:
        return
    assert 0 < model.active_parameters <= model.parameters


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "jamba"}', "the family 'jamba' is unknown. To price it anyway"),
        ('{"model_type": "qwen3-moe"}', "similar names: qwen3_moe"),
        ('{"hidden_size": 8}', 'no "model_type"'),
        ('{"model_type": "deepseek_v2"}', '"num_experts_per_tok" must be a whole number from 1 to 1e9, not null'),
        ('{"model_type": "deepseek_v3", "moe_layer_freq": 2}', 'differ by "moe_layer_freq"'),
        ('{"model_type": "hunyuan_v1_moe", "num_experts": [4, 8]}', '"num_experts" must be a whole number'),
        ('{"model_type": "qwen3_moe", "num_experts": 16, "num_local_experts": 32}', "different values"),
        ('{"model_type": "gpt_oss", "layer_types": ["full_attention"]}', "for each of the 36 layers"),
        ('{"model_type": "llava", "text_config": {"model_type": "mixtral"}}', 'does not say "tie_word_embeddings"'),
        ('{"model_type": "mixtral", "num_hidden_layers": 100000000}', "layers must be from 1 to 10,000"),
        ('{"model_type": "mixtral"', "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ("[]", "does not hold a JSON object"),
        (" " * 2_000_000, "has 2 MB, and a config.json at most 1 MB"),
    ],
    ids=range(14),
)
def test_what_cannot_be_counted_is_refused(command, tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    errors = command("cost", "step", "--model", tmp_path, "--ranks", 8, fails=True)
    assert message in errors
    assert "config.json" in errors


def test_a_file_a_folder_and_a_hub_name_give_the_same_model(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    file = shutil.copy(CONFIGS / "qwen3-30b-a3b.json", tmp_path / "config.json")
    expected = find_model("qwen3-moe").architecture
    assert find_model(str(tmp_path)) == find_model(str(file)) == (expected, str(file), None)
    (tmp_path / "model.safetensors").touch()
    file.write_text(file.read_text(), "utf-16")
    assert find_model(str(file)) == (expected, str(file), str(tmp_path))
    with mock.patch.object(hub, "hf_hub_download", return_value=str(file)) as download:
        assert find_model("Qwen/Qwen3-30B-A3B") == (expected, "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B")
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
