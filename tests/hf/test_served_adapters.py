"""Adapters in the layout that vLLM and SGLang read. `benchmarks/loaders` gives the same files to their own loaders."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import moe_comm as mc

peft = pytest.importorskip("peft")

from hf_models import small_model  # noqa: E402

BOTH_STACKS = ["experts.gate_up_proj", "experts.down_proj"]
#: For each family, the servers' name of its block, and of an expert's gate, up and down projections.
NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "deepseek_v3": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "gpt_oss": ("mlp", "w1", "w3", "w2"),
}


def adapted(model, **options):
    torch.manual_seed(1)
    usual = {"r": 3, "target_modules": [], "target_parameters": BOTH_STACKS, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options))


def read_as_a_server(folder):
    """Returns the change to each projection, with one rank and one scaling for all, as SGLang has."""
    config, tensors = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    changes = {}
    for name in {re.fullmatch(r"base_model\.model\.(.*)\.lora_[AB]\.weight", key)[1] for key in tensors}:
        a, b = (tensors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        assert len(a) == b.shape[1] == config["r"]
        changes[name] = config["lora_alpha"] / config["r"] * b @ a
    return changes, config


def assert_gives_the_merged_model(folder, family, **options):
    changes, config = read_as_a_server(folder)
    assert {"gate_proj", "up_proj", "down_proj"} <= set(config["target_modules"])
    block, gate, up, down = NAMES[family]
    merged = adapted(small_model(family), **options).merge_and_unload().state_dict()
    for name, before in small_model(family).state_dict().items():
        wanted = merged[name] - before
        if not name.endswith(tuple(BOTH_STACKS)):
            assert_close(changes.pop(name.removesuffix(".weight"), torch.zeros_like(wanted)), wanted)
            continue
        for expert, matrix in enumerate(wanted.mT if family == "gpt_oss" else wanted):
            prefix = f"{name.split('.mlp.')[0]}.{block}.experts.{expert}"
            if name.endswith("down_proj"):
                got = changes.pop(f"{prefix}.{down}")
            else:
                halves = [changes.pop(f"{prefix}.{gate}"), changes.pop(f"{prefix}.{up}")]
                got = torch.stack(halves, 1).flatten(0, 1) if family == "gpt_oss" else torch.cat(halves)
            assert_close(got, matrix)
    assert not changes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"target_modules": ["q_proj"], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": BOTH_STACKS[:1], "target_modules": r".*\.1\.self_attn\.v_proj"}),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "o_proj"], "rank_pattern": {"o_proj": 5}}),
        ("gpt_oss", {"alpha_pattern": {"down_proj": 1}}),
        ("gpt_oss", {"target_parameters": BOTH_STACKS[1:]}),
    ],
)
def test_each_experts_pair_gives_the_change_that_peft_merges(tmp_path, family, options):
    mc.hf.save_pretrained(adapted(mc.hf.convert(small_model(family)), **options), tmp_path, adapter_layout="per_expert")
    assert_gives_the_merged_model(tmp_path, family, **options)
    names = read_as_a_server(tmp_path)[0]
    for name in names:  # SGLang fails on a q_proj without a v_proj, and skips a v_proj without a q_proj.
        assert {re.sub(r"\.[qkv]_proj$", f".{other}_proj", name) for other in "qkv"} <= names.keys()


def save_spread(folder, data_parallel):
    model = adapted(mc.hf.convert(small_model("mixtral")), target_modules=["o_proj"])
    model = mc.parallelize(model, mc.Topology(), data_parallel=data_parallel)
    mc.hf.save_pretrained(model, folder, adapter_layout="per_expert")


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_all_ranks_experts_are_written(two_ranks, tmp_path, data_parallel):
    two_ranks.run(save_spread, tmp_path, data_parallel)
    assert_gives_the_merged_model(tmp_path, "mixtral", target_modules=["o_proj"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_parameters": None, "target_modules": ["q_proj"], "use_dora": True}, "it has use_dora"),
        ({"modules_to_save": ["norm"]}, "it has modules_to_save"),
        ({"target_parameters": ["gate.weight"]}, r"it adapts .*mlp\.gate\.weight"),
        ({"target_modules": ["lm_head"]}, "it adapts .*lm_head"),
        ({"target_parameters": None, "target_modules": ["q_proj"], "init_lora_weights": "pissa"}, "changes the base"),
    ],
)
def test_what_a_server_would_not_apply_is_refused(tmp_path, options, message):
    model = adapted(mc.hf.convert(small_model("mixtral")), **options)
    with pytest.raises(ValueError, match=f"{message}.*merge_adapters"):
        mc.hf.save_pretrained(model, tmp_path / "out", adapter_layout="per_expert")
    assert not (tmp_path / "out").exists()


def test_the_base_models_own_folder_is_refused(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path)
    model = adapted(mc.hf.from_pretrained(tmp_path, mc.Topology()))
    with pytest.raises(mc.CheckpointError, match="SGLang would read the model"):
        mc.hf.save_pretrained(model, tmp_path, adapter_layout="per_expert")
    assert not list(tmp_path.glob("adapter*"))


def test_adapters_that_peft_can_train_further_are_not_overwritten(tmp_path):
    model = adapted(mc.hf.convert(small_model("mixtral")))
    for layout in ("per_expert", "per_expert", "peft"):
        mc.hf.save_pretrained(model, tmp_path, adapter_layout=layout)
    before = (tmp_path / "adapter_model.safetensors").read_bytes()
    with pytest.raises(mc.CheckpointError, match="holds adapters in PEFT's layout"):
        mc.hf.save_pretrained(model, tmp_path, adapter_layout="per_expert")
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == before
