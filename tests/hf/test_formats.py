"""Reading and writing quantised checkpoints in one process, against decoders that share no code with ours."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
from compressed_tensors.quantization import QuantizationConfig  # noqa: E402
from hf_models import small_model, token_ids  # noqa: E402
from quantised_files import (  # noqa: E402
    FORMATS,
    FP8,
    by_compressed_tensors,
    by_expert,
    edit_config,
    edit_tensors,
    is_of_experts,
    qwen,
    qwen_vl,
    stock_model,
    transposed_stacks,
    write,
    write_checkpoints,
)
from safetensors.torch import load_file, save_file  # noqa: E402

from moe_comm.experts.stores.packed import is_label, unpack  # noqa: E402
from moe_comm.hf.file_format import FileFormat  # noqa: E402
from moe_comm.hf.source import source_of  # noqa: E402
from moe_comm.parallel.discovery import layers  # noqa: E402

pytestmark = pytest.mark.slow

EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
ONLY_DECODED = {
    "int4 with zero points": "zero points",
    "int4 reordered": "reordered groups",
    "int8": "8-bit integers",
    "int8 in words": "8-bit integers",
}


def load(folder, expert_format=None, **options):
    return mc.hf.from_pretrained(folder, mc.Topology(), expert_format=expert_format, **options)


def unpacked(model):
    for layer in layers(model):
        unpack(layer, torch.float32)
    return model.state_dict()


def assert_same_bits(tensors, expected):
    assert {name: (t.dtype, t.shape) for name, t in tensors.items()} == {
        name: (t.dtype, t.shape) for name, t in expected.items()
    }
    for name, tensor in tensors.items():
        assert torch.equal(tensor.flatten().view(torch.uint8), expected[name].flatten().view(torch.uint8)), name


def stack_tensors(model, files):
    stacks = {name: stack for name, stack in model.named_parameters() if stack.dtype == torch.uint8}
    tensors = {key: value for name, stack in stacks.items() for key, value in files.stack_tensors(name, stack).items()}
    listed = {
        key: v for name, stack in stacks.items() for key, v in files.stack_tensors(name, stack.to("meta")).items()
    }
    assert {key: (v.dtype, v.shape) for key, v in listed.items()} == {k: (v.dtype, v.shape) for k, v in tensors.items()}
    return tensors


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_decoded_kept_and_written_back(tmp_path, format):
    folder = write(tmp_path, format)
    expected = stock_model(tmp_path / "decoded").state_dict()
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(model.state_dict(), expected, rtol=1e-6, atol=0)
    assert all(parameter.requires_grad for parameter in layers(model)[0].experts.parameters())
    assert not hasattr(model.config, "quantization_config")
    if format in ONLY_DECODED:
        with pytest.raises(ValueError, match=f"cannot keep the {ONLY_DECODED[format]}.*expert_format='int4'"):
            load(folder, "stored")
        return

    model, stored = load(folder, "stored"), load_file(folder / "model.safetensors")
    files = FileFormat(model)
    assert files.quantization_config == FORMATS[format][1]
    written = stack_tensors(model, files)
    in_memory = sum(stack.nbytes for stack in model.parameters() if stack.dtype == torch.uint8)
    assert in_memory <= 1.15 * sum(tensor.nbytes for tensor in written.values())
    for name, values in load_file(tmp_path / "decoded/model.safetensors").items():
        if not is_of_experts(name):
            written |= files.dense_tensors(name, model_values(model, name, values))
    assert_same_bits(written | dict(files.extra_tensors()), stored)
    assert_close(unpacked(model), expected, rtol=1e-6, atol=0)


def model_values(model, name, values):
    """The model's own tensor, which may differ from the reference in its last bit, unless the files rename it."""
    return model.state_dict().get(name, values)


def test_a_square_stack_lies_as_the_other_stack_of_its_layer_does(tmp_path):
    write_checkpoints(qwen_vl(64), tmp_path, "fp8 in square blocks", is_of_experts, transposed_stacks)
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    assert_close(
        load(tmp_path / "packed").get_parameter(name), load_file(tmp_path / "decoded/model.safetensors")[name].mT
    )


def test_the_settings_may_be_in_the_text_config_or_in_modelopts_own_file(tmp_path):
    folder = write(tmp_path / "nested", "fp8 in square blocks")
    expected = load(folder).state_dict()
    config = json.loads((folder / "config.json").read_text())
    nested = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_config(folder, quantization_config=None, text_config=nested)
    assert_close(load(folder).state_dict(), expected)

    folder = write(tmp_path / "beside", "nvfp4 of modelopt")
    expected = load(folder).state_dict()
    edit_config(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert_close(load(folder).state_dict(), expected)


NVFP4_IN_GROUPS = {"a": {"weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 16}}}


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("int4", {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
        ("nvfp4", {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
        ("nvfp4", FORMATS["nvfp4"][1] | {"config_groups": NVFP4_IN_GROUPS}),
        ("nvfp4 of modelopt", {"quant_method": "modelopt_fp4"}),
        ("nvfp4 of modelopt", FORMATS["fp8"][1] | {"moe_quant_algo": "NVFP4"}),
    ],
)
def test_a_config_may_leave_out_what_the_tensors_tell(tmp_path, format, settings):
    folder = write(tmp_path, format)
    edit_config(folder, quantization_config=settings)
    assert_close(unpacked(load(folder, "stored")), stock_model(tmp_path / "decoded").state_dict(), rtol=1e-6, atol=0)


def test_nvfp4s_scales_may_be_stored_as_plain_bytes(tmp_path):
    folder = write(tmp_path, "nvfp4")
    edit_tensors(folder, lambda tensors: {n: t.view(torch.uint8) if t.dtype == FP8 else t for n, t in tensors.items()})
    assert_close(load(folder).state_dict(), stock_model(tmp_path / "decoded").state_dict(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("format", "is_sharded"), [("mxfp4 of deepseek", False), ("int4", True)])
def test_without_a_dtype_in_the_config_the_model_gets_that_of_the_dense_weights(tmp_path, format, is_sharded):
    folder = write(tmp_path, format)
    expected = load(folder, dtype=torch.float32).state_dict()
    edit_config(folder, dtype=None)
    if is_sharded:  # The first file has only the scales, which are bf16.
        tensors = load_file(folder / "model.safetensors")
        file_of = {name: "a.safetensors" if "scale" in name else "b.safetensors" for name in tensors}
        for file in set(file_of.values()):
            save_file({name: tensors[name] for name in tensors if file_of[name] == file}, folder / file)
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    assert_close(load(folder).state_dict(), expected)
    assert load(folder, dtype=torch.float16).dtype == torch.float16


def test_quantised_experts_in_an_unknown_layout_are_refused(tmp_path):
    """gpt-oss interleaves gate and up, so its experts cannot be joined as Llama 4's are."""
    write_checkpoints(small_model("gpt_oss", hidden_size=64), tmp_path, "fp8 by channel", is_of_experts, by_expert)
    with pytest.raises(ValueError, match=r"no weights for .*gate_up_proj.*uses the scale"):
        load(tmp_path / "packed")


def test_layers_that_the_files_leave_as_floats_stay_so(tmp_path):
    def is_quantised(name):
        return is_of_experts(name) and (".layers.1." in name or ".layers.2.mlp.experts.0." in name)

    write_checkpoints(qwen(num_hidden_layers=3), tmp_path, "int4", is_quantised)
    with pytest.warns(UserWarning, match=r"layers\.2\.mlp\.experts mix formats"):
        model = load(tmp_path / "packed", "stored")
    assert [layer.packings is not None for layer in layers(model)] == [False, True, False]
    assert not any(parameter.requires_grad for layer in layers(model) for parameter in layer.experts.parameters())
    assert_close(model(token_ids(0)).logits, stock_model(tmp_path / "decoded")(token_ids(0)).logits, atol=1e-4, rtol=0)


def test_options_for_the_config_and_for_dequantising_are_taken(tmp_path):
    folder = write(tmp_path, "mxfp4")
    asked = transformers.Mxfp4Config(dequantize=True)
    model = load(folder, quantization_config=asked, use_cache=False, attn_implementation="eager", dtype="bfloat16")
    assert (model.config.use_cache, model.dtype) == (False, torch.bfloat16)
    config = transformers.AutoConfig.from_pretrained(folder)
    assert load(folder, config=config, quantization_config={"dequantize": True}).dtype == torch.float32
    assert config.quantization_config == {"quant_method": "mxfp4"}
    with pytest.raises(ValueError, match="give expert_format"):
        load(folder, quantization_config=transformers.Mxfp4Config())
    with pytest.raises(ValueError, match="expert_format"):
        load(folder, "nf4")
    with pytest.raises(ValueError, match="the experts are not packed in this checkpoint"):
        load(tmp_path / "decoded", "stored")


def without(*endings):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(endings)}


def having(name, make):
    return lambda tensors: tensors | {name: make(tensors.get(name))}


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("fp8", without(f"{EXPERT}_scale_inv"), "lacks its scales"),
        ("fp8", without("o_proj.weight_scale_inv"), "lacks its scales"),
        ("fp8", without("o_proj.weight"), "no quantised weight uses"),
        ("fp8", having(f"{EXPERT}_scale_inv", lambda scales: scales.T), r"do not fit.*blocks of \[24, 20\]"),
        ("fp8", having(EXPERT, lambda codes: codes.bfloat16()), "up_proj.weight_scale_inv.*no quantised weight uses"),
        ("fp8", having(f"{EXPERT}_scale", lambda _: torch.ones(1)), "no quantised weight uses"),
        ("fp8", having("model.layers.0.mlp.experts.down_proj_scale_inv", lambda _: torch.ones(3)), "no quantised"),
        ("int4", having(f"{EXPERT}_scale", lambda scales: scales.to(torch.uint8)), "are not floats"),
        ("fp8", having(EXPERT, lambda codes: codes[:30]), r"matrices of \[30, 64\].*needs \[32, 64\]"),
        ("fp8", having(EXPERT, lambda codes: codes.view(torch.float8_e5m2)), "float8_e5m2.*does not provide for"),
        ("nvfp4", without(f"{EXPERT}_global_scale"), "lacks its global scale"),
        ("nvfp4 of modelopt", having(EXPERT[:-6] + "pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale"),
        ("int4 with zero points", without(f"{EXPERT}_zero_point"), "lacks its zero points"),
        ("mxfp4", without("down_proj_scales"), "lacks its scales"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_refused(tmp_path, format, change, message):
    folder = write(tmp_path, format)
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "no quantization_config"),
        (FORMATS["int4"][1] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (FORMATS["int4"][1] | {"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "num_bits=3"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
    ],
)
def test_codes_without_settings_that_we_know_are_refused(tmp_path, settings, message):
    folder = write(tmp_path, "int4")
    edit_config(folder, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_the_scales_of_activations_and_of_unbuilt_weights_are_set_aside(tmp_path):
    folder = write(tmp_path, "fp8")
    of_cache = {f"model.layers.0.self_attn.{name}": torch.ones(()) for name in ("k_scale", "v_proj.v_scale")}
    unbuilt = {"mtp.fc.weight": torch.ones(4, 4).to(FP8), "mtp.fc.weight_scale_inv": torch.ones(1, 1)}
    edit_tensors(folder, lambda tensors: tensors | of_cache | unbuilt)
    source = source_of(load(folder))
    assert (set(source.activation_scales), set(source.unbuilt)) == (set(of_cache), set(unbuilt))


def test_transformers_own_save_refuses_packed_experts(tmp_path):
    model = load(write(tmp_path, "int4"), "stored")
    with pytest.raises(RuntimeError, match=r"call moe_comm\.hf\.save_pretrained"):
        model.save_pretrained(tmp_path / "saved")
    mc.hf.save_pretrained(model, tmp_path / "saved")
    assert_close(stock_model(tmp_path / "saved").state_dict(), stock_model(tmp_path / "decoded").state_dict())


def test_a_weight_that_is_not_finite_is_refused_by_name(tmp_path):
    qwen().save_pretrained(tmp_path)
    edit_tensors(tmp_path, having(EXPERT, lambda weight: weight.index_fill(0, torch.tensor(3), torch.nan)))
    with pytest.raises(ValueError, match=r"expert 1, in .*experts\.1\..*infinite or NaN"):
        load(tmp_path, "int4")


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4", "nvfp4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_vl_moe", "granitemoe"])
def test_experts_that_were_packed_as_they_loaded_are_written_as_they_are(tmp_path, family, format):
    if family == "qwen3_vl_moe":
        original = qwen_vl(96)
    elif family == "qwen3_moe":
        original = qwen()
    else:
        original = small_model(family, hidden_size=96, intermediate_size=32, num_hidden_layers=1)
    original.save_pretrained(tmp_path)
    model = load(tmp_path, format)
    files = FileFormat(model)
    written = stack_tensors(model, files)
    floats = {name for stack in source_of(model).stacks.values() for name in stack.names}
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if n not in floats} | written)
    edit_config(tmp_path, quantization_config=files.quantization_config)
    assert_same_bits(load(tmp_path, "stored").state_dict(), model.state_dict())
    assert_same_bits(load(tmp_path, format).state_dict(), model.state_dict())

    values = unpacked(model)
    assert not any(map(is_label, values))
    for name, tensor in original.state_dict().items():
        assert (values[name] - tensor).norm() <= (0.04 if format == "fp8" else 0.13) * tensor.norm()
    if family == "qwen3_moe" and format != "fp8":
        (scheme,) = QuantizationConfig.model_validate(files.quantization_config).config_groups.values()
        module = EXPERT.removesuffix("weight")
        tensors = {name.removeprefix(module): tensor for name, tensor in written.items() if name.startswith(module)}
        theirs = by_compressed_tensors(scheme.format, scheme.weights.model_dump(), tensors)
        assert_close(theirs, values["model.layers.0.mlp.experts.gate_up_proj"][1, 32:], rtol=2**-7, atol=0)


def test_only_changed_weights_are_packed_anew_and_the_source_may_have_gone(tmp_path):
    folder = write(tmp_path, "nvfp4")
    name = "model.layers.0.mlp.experts.down_proj"
    stored, model = load(folder, "stored").get_parameter(name), load(folder, dtype=torch.bfloat16)
    files, values = FileFormat(model), model.get_parameter(name).detach()
    values[1] *= 1.5
    assert (files.packed(name, range(3), values) == stored).all(1).tolist() == [True, False, True]

    dense = "model.layers.0.self_attn.o_proj.weight"
    shutil.rmtree(folder)
    tensors = files.dense_tensors(dense, model.get_parameter(dense))
    tensors = {key.rpartition(".")[2]: tensor for key, tensor in tensors.items()}
    weights = FORMATS["nvfp4"][1]["config_groups"]["group_0"]["weights"]
    decoded = by_compressed_tensors("nvfp4-pack-quantized", weights, tensors)
    assert (decoded - model.get_parameter(dense)).norm() < 0.06 * decoded.norm()
