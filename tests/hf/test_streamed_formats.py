"""The dtypes and the packed formats that named_weights and exports give."""

import json
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from ranks import topology
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytest.importorskip("compressed_tensors")
from hf_models import arguments, sequences, small_model, with_lora  # noqa: E402
from quantised_files import edit_tensors, is_projection, stock_model, write_checkpoints  # noqa: E402
from streams import assert_same_bits, streamed, tensors_in  # noqa: E402

pytestmark = pytest.mark.slow
WIDE = {"moe_intermediate_size": 32, "tie_word_embeddings": False}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def names_in(tensors, dtype):
    return sorted(name for name, tensor in tensors.items() if tensor.dtype == dtype)


@pytest.mark.parametrize("by_transformers", [False, True])
def test_a_model_that_was_loaded_in_fp32_goes_back_in_its_sources_dtypes(tmp_path, by_transformers):
    source = small_model("deepseek_v3").bfloat16()
    source.model.norm.float()
    source.model.layers[1].mlp.gate.e_score_correction_bias = torch.randn(8)
    source.save_pretrained(tmp_path / "source")
    if by_transformers:
        model = mc.hf.convert(stock_model(tmp_path / "source"))
    else:
        model = mc.hf.from_pretrained(tmp_path / "source", mc.Topology(), dtype=torch.float32)
    mc.hf.save_pretrained(model, tmp_path / "out")
    assert config_in(tmp_path / "out")["dtype"] == "bfloat16"
    for tensors in (streamed(model), tensors_in(tmp_path / "out")):
        assert_same_bits(tensors, tensors_in(tmp_path / "source"))
    mc.hf.save_pretrained(model, tmp_path / "out", dtype="model")
    assert config_in(tmp_path / "out")["dtype"] == "float32"
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()} == {torch.float32}
    kept = names_in(streamed(model, dtype=torch.float16), torch.float32)
    assert {"model.layers.1.mlp.gate.e_score_correction_bias", "model.norm.weight"} <= set(kept)
    assert all(".gate." in name or name == "model.norm.weight" for name in kept)


def test_a_model_in_bf16_streams_the_dtypes_that_transformers_saves(tmp_path):
    small_model("deepseek_v3").bfloat16().save_pretrained(tmp_path / "source")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source").save_pretrained(tmp_path / "stock")
    assert_same_bits(
        streamed(mc.hf.from_pretrained(tmp_path / "source", mc.Topology())), tensors_in(tmp_path / "stock")
    )


def loaded_by_the_first_rank(folder):
    model = stock_model(folder / "source") if dist.get_rank() == 0 else small_model("mixtral", **WIDE)
    model = mc.parallelize(mc.hf.convert(model), topology())
    mc.hf.save_pretrained(model, folder / "out")
    for tensors in (dict(mc.hf.named_weights(model)), tensors_in(folder / "out")):
        assert_same_bits(tensors, tensors_in(folder / "source"))


def test_ranks_that_do_not_know_the_source_take_its_dtype_from_the_first(two_ranks, tmp_path):
    small_model("mixtral", **WIDE).bfloat16().save_pretrained(tmp_path / "source")
    two_ranks.run(loaded_by_the_first_rank, tmp_path)


def test_a_trainers_checkpoints_keep_the_trained_precision(tmp_path):
    small_model("mixtral").bfloat16().save_pretrained(tmp_path / "source")
    with as_under_torchrun():
        model = mc.hf.from_pretrained(tmp_path / "source", mc.Topology(), dtype=torch.float32)
        trainer = mc.hf.Trainer(model, arguments(tmp_path / "run", max_steps=2), train_dataset=sequences())
    trainer.train()
    trainer.save_model()
    assert_same_bits(tensors_in(tmp_path / "run/checkpoint-2"), streamed(model, dtype="model"))
    assert_same_bits(tensors_in(tmp_path / "run"), streamed(model, dtype=torch.bfloat16))


def source_in(format, folder):
    is_gpt_oss = format == "mxfp4"
    model = small_model("gpt_oss") if is_gpt_oss else small_model("qwen3_moe", num_experts=5, **WIDE)
    is_quantised = (lambda name: name.endswith("_proj")) if is_gpt_oss else is_projection
    write_checkpoints(model, folder, format, is_quantised)
    return folder


def with_idle_expert(model):
    """LoRA that leaves expert 1 as it is, like one that no token has reached."""
    model = with_lora(model)
    with torch.no_grad():
        for name, module in model.named_modules():
            if name.endswith(("experts", "experts.base_layer")) and hasattr(module, "lora_A"):
                module.lora_A.default.weight[3:6] = 0
    return model


def untouched_keeps_its_bits(folders, expert_parallel, data_parallel):
    for folder in folders:
        for held in ("stored", None):
            model = mc.hf.from_pretrained(folder / "packed", topology(expert_parallel), expert_format=held)
            model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
            assert_same_bits(streamed(model, expert_format="stored"), tensors_in(folder / "packed"))
            assert_close(streamed(model), tensors_in(folder / "decoded"), atol=1e-2, rtol=1e-2)
        assert mc.hf.save_pretrained(model, folder / "out", expert_format="stored") is None
        assert_same_bits(tensors_in(folder / "out"), tensors_in(folder / "packed"))
        assert config_in(folder / "out")["quantization_config"] == config_in(folder / "packed")["quantization_config"]


@pytest.mark.parametrize(
    ("ranks", "expert_parallel", "data_parallel"), [(4, 2, "fsdp"), *thorough((2, 2, "ddp"), (4, 4, "fsdp"))]
)
def test_an_untouched_model_is_packed_as_its_source_bit_for_bit(pools, tmp_path, ranks, expert_parallel, data_parallel):
    formats = ("fp8", "mxfp4", "nvfp4 of modelopt", *thorough("int4", "nvfp4", "fp8 by tensor", "mxfp4 of deepseek"))
    folders = [source_in(format, tmp_path / format) for format in formats]
    pools[ranks].run(untouched_keeps_its_bits, folders, expert_parallel, data_parallel)


def merged_and_packed(folder, out, expert_parallel, data_parallel):
    model = mc.hf.from_pretrained(folder / "packed", topology(expert_parallel), expert_format="stored")
    model = with_lora(model)
    for layer in (module for module in model.modules() if hasattr(module, "layout")):
        if 1 in layer.layout.local_experts:  # No token has reached this expert.
            row = list(layer.layout.local_experts).index(1)
            for wrapper in (layer.experts, layer.experts.base_layer):
                wrapper.lora_A.default.weight.data[3 * row : 3 * row + 3] = 0
    model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        survival = mc.hf.save_pretrained(model, out, merge_adapters=True, expert_format="stored")
    assert any(str(survival) in str(warning.message) for warning in caught) == (dist.get_rank() == 0)
    assert_same_bits(streamed(model, expert_format="stored"), tensors_in(out))
    return survival, {name: tensor.numpy() for name, tensor in streamed(model).items()}


@pytest.mark.parametrize(
    ("format", "ranks", "expert_parallel", "data_parallel"),
    [("int4", 2, 2, "ddp"), ("fp8", 4, 2, "fsdp"), *thorough(("nvfp4", 4, 4, "ddp"), ("mxfp4", 2, 2, "fsdp"))],
)
def test_merging_into_packed_weights_says_how_much_is_left(
    pools, tmp_path, format, ranks, expert_parallel, data_parallel
):
    source_in(format, tmp_path)
    results = pools[ranks].run(merged_and_packed, tmp_path, tmp_path / "out", expert_parallel, data_parallel)
    (survival,) = {survival for survival, _ in results}
    stock = with_idle_expert(stock_model(tmp_path / "decoded")).merge_and_unload()
    stock.save_pretrained(tmp_path / "merged")
    base, merged = tensors_in(tmp_path / "decoded"), tensors_in(tmp_path / "merged")
    assert_close(
        {name: torch.from_numpy(values) for name, values in results[-1][1].items()}, merged, atol=1e-2, rtol=1e-2
    )

    source, files = tensors_in(tmp_path / "packed"), tensors_in(tmp_path / "out")
    idle = [name for name in source if ".experts.1." in name]
    assert_same_bits({name: files[name] for name in idle}, {name: source[name] for name in idle})
    written = streamed(mc.hf.from_pretrained(tmp_path / "out", mc.Topology()))
    changed = [
        name
        for name in base
        if not torch.equal(base[name], merged[name]) and files.get(name, torch.empty(0).byte()).itemsize == 1
    ]
    base, merged, written = (torch.cat([each[name].flatten() for name in changed]) for each in (base, merged, written))
    change = merged - base
    expected = (written - base) @ change / change.square().sum(), (written - merged).norm() / change.norm()
    assert_close(torch.tensor(survival), torch.stack(expected), rtol=2e-2, atol=1e-3)
    assert 0.5 < survival.kept < 1.1


def test_experts_that_were_packed_as_they_loaded_are_written_so(tmp_path):
    small_model("qwen3_moe", **WIDE).save_pretrained(tmp_path / "source")
    floats = mc.hf.from_pretrained(tmp_path / "source", mc.Topology())
    packed = mc.hf.from_pretrained(tmp_path / "source", mc.Topology(), expert_format="nvfp4")
    assert_same_bits(streamed(floats, expert_format="nvfp4"), streamed(packed, expert_format="stored"))
    with pytest.raises(ValueError, match="source is not packed"):
        mc.hf.named_weights(floats, expert_format="stored")
    shutil.rmtree(tmp_path / "source")
    mc.hf.save_pretrained(packed, tmp_path / "out", expert_format="stored")
    assert config_in(tmp_path / "out")["quantization_config"]["format"] == "nvfp4-pack-quantized"
    assert_same_bits(streamed(mc.hf.from_pretrained(tmp_path / "out", mc.Topology())), streamed(packed))
    with pytest.raises(ValueError, match="adapters are written as they are"):
        mc.hf.save_pretrained(with_lora(packed), tmp_path / "out", expert_format="stored")


def test_the_scales_of_a_packed_source_do_not_decide_its_dtype(tmp_path):
    model = small_model("qwen3_moe", num_experts=32, **WIDE | {"moe_intermediate_size": 128}).bfloat16()
    write_checkpoints(model, tmp_path, "int4 in groups of 16")
    edit_tensors(tmp_path / "packed", lambda old: old | {name: old[name].float() for name in old if "scale" in name})
    model = mc.hf.from_pretrained(tmp_path / "packed", mc.Topology(), expert_format="stored")
    assert {tensor.dtype for _, tensor in mc.hf.named_weights(model, device="meta")} == {torch.bfloat16}


def test_a_model_with_scales_for_activations_is_saved_over_its_source_again_and_again(tmp_path):
    source = source_in("nvfp4 of modelopt", tmp_path) / "packed"
    model = mc.hf.from_pretrained(source, mc.Topology(), expert_format="stored")
    expected = streamed(model, expert_format="stored")
    for _ in range(2):
        mc.hf.save_pretrained(model, source, expert_format="stored")
    scales = [name for name in expected if name.endswith("input_scale") or ".experts." in name]
    assert_same_bits(*({name: each[name] for name in scales} for each in (tensors_in(source), expected)))
    mc.hf.save_pretrained(model, source)
    with pytest.raises(FileNotFoundError, match="input_scale is needed"):
        mc.hf.save_pretrained(model, source, expert_format="stored")


def test_a_packed_head_of_another_size_is_refused_before_any_rank_waits(tmp_path):
    write_checkpoints(small_model("qwen3_moe", **WIDE), tmp_path, "fp8", lambda name: name == "lm_head.weight")
    model = mc.hf.from_pretrained(tmp_path / "packed", mc.Topology())
    model.resize_token_embeddings(96, mean_resizing=False)
    with pytest.raises(ValueError, match=r"lm_head.weight is now \[96, 32\]"):
        mc.hf.named_weights(model, expert_format="stored")


@pytest.mark.parametrize(("family", "is_read"), [("mixtral", True), ("granitemoe", False), ("gpt_oss", False)])
def test_newly_packed_experts_load_in_transformers_or_come_with_a_warning(tmp_path, family, is_read):
    small_model(family, intermediate_size=32).save_pretrained(tmp_path / "source")
    model = mc.hf.from_pretrained(tmp_path / "source", mc.Topology())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mc.hf.save_pretrained(model, tmp_path / "out", expert_format="fp8")
    assert any("transformers 5.27 misreads" in str(warning.message) for warning in caught) != is_read
    if is_read:
        name = "model.layers.0.mlp.experts.down_proj"
        assert_close(stock_model(tmp_path / "out").get_parameter(name), model.get_parameter(name), rtol=0.1, atol=1e-2)


def test_the_config_of_newly_packed_experts_describes_a_new_head_and_deepseek_v4(tmp_path):
    small_model("qwen3_moe", **WIDE).save_pretrained(tmp_path / "qwen")
    kind = transformers.AutoModelForSequenceClassification
    model = mc.hf.from_pretrained(tmp_path / "qwen", mc.Topology(), model_class=kind)
    mc.hf.save_pretrained(model, tmp_path / "judge", expert_format="fp8")
    assert "score" in config_in(tmp_path / "judge")["quantization_config"]["ignored_layers"]
    sizes = {"head_dim": 16, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "index_n_heads": 4}
    sizes |= {"index_head_dim": 16, "n_routed_experts": 4, "num_key_value_heads": 1}
    small_model("deepseek_v4", **WIDE, **sizes).save_pretrained(tmp_path / "v4")
    mc.hf.save_pretrained(mc.hf.from_pretrained(tmp_path / "v4", mc.Topology()), tmp_path / "out", expert_format="fp8")
    assert config_in(tmp_path / "out")["expert_dtype"] == "fp8"


def cannot_be_packed(folder):
    for name in ("model.layers.1.mlp.experts.down_proj", "model.layers.1.self_attn.o_proj.weight"):
        model = mc.hf.from_pretrained(folder / "packed", topology())
        if dist.get_rank() == 1 or "attn" in name:
            model.get_parameter(name).data[0, 0] = float("nan")
        with pytest.raises(ValueError, match=r"NaN|finite"):
            list(mc.hf.named_weights(model, expert_format="stored", first_rank_only=True))


def test_all_ranks_raise_if_one_cannot_pack(two_ranks, tmp_path):
    two_ranks.run(cannot_be_packed, source_in("fp8", tmp_path))


def packed_in_stages(folder):
    whole = with_lora(mc.hf.from_pretrained(folder / "packed", topology(1), expert_format="stored"))
    stages = mc.Topology.from_mesh(
        init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "ep")), expert="ep", pipeline="pp"
    )
    model = with_lora(mc.hf.from_pretrained(folder / "packed", stages, expert_format="stored"))
    inner, stage = model.get_base_model(), dist.get_rank()
    inner.model.layers = nn.ModuleDict({str(stage): inner.model.layers[stage]})
    if stage:
        inner.model.embed_tokens = None
    else:
        inner.model.norm = inner.lm_head = None
    options = {"merge_adapters": True, "expert_format": "stored"}
    expected = mc.hf.save_pretrained(whole, folder / "whole", **options)
    assert mc.hf.save_pretrained(model, folder / "staged", **options) == pytest.approx(expected)
    for tensors in (tensors_in(folder / "staged"), streamed(model, expert_format="stored")):
        assert_same_bits(tensors, tensors_in(folder / "whole"))


def test_pipeline_stages_pack_as_one_process_does(two_ranks, tmp_path):
    two_ranks.run(packed_in_stages, source_in("fp8", tmp_path))
