"""Saving and loading adapters under each layout, against stock PEFT in one process."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from helpers import thorough
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.parallel.discovery import named_layers

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import VOCABULARY, small_model, token_ids  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")]

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
#: Each kind of adapter has PEFT save something else beside its matrices.
KINDS = {
    "plain": {},
    "dense": {"target_parameters": None},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "copies": {"modules_to_save": ["lm_head", "norm"]},
    "tokens": {"trainable_token_indices": [3, 7]},
    "resized": {},
    "biases": {"bias": "all"},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Five experts, which two ranks cannot share evenly, with biases."""
    folder = tmp_path_factory.mktemp("base")
    small_model("gpt_oss", num_local_experts=5).save_pretrained(folder)
    return folder


def lora(kind="plain", r=3):
    settings = {"target_modules": ["q_proj"], "target_parameters": STACKS, "init_lora_weights": False}
    return peft.LoraConfig(r=r, **settings | KINDS[kind])


def resized(model, kind):
    torch.manual_seed(1)
    if kind == "resized":
        model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    return model


def adapted(model, kind):
    model = peft.get_peft_model(resized(model, kind), lora(kind))
    if kind == "plain":
        model.add_adapter("second", lora(r=1))
    return model


def stock(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, experts_implementation="eager")


def laid_out(model, layout):
    if layout == "placed":
        placement = mc.Placement({name: [[4, 1, 0], [2, 3, 0]] for name in named_layers(model)})
        return mc.parallelize(model, topology(), placement=placement)
    return mc.parallelize(model, topology(), data_parallel=layout)


def files_in(folder):
    """The tensors and the settings of each adapter."""
    files = {}
    if dist.is_initialized():
        dist.barrier()  # Another rank may still be writing, or removing its draft.
    for file in folder.rglob("adapter_config.json"):
        settings = json.loads(file.read_text())
        settings = {key: sorted(value) if isinstance(value, list) else value for key, value in settings.items()}
        files[str(file.parent.relative_to(folder))] = load_file(file.with_name("adapter_model.safetensors")), settings
    return files


def assert_same_files(folder, expected):
    got, wanted = files_in(folder), files_in(expected)
    assert got.keys() == wanted.keys() != set()
    for name, (tensors, settings) in wanted.items():
        assert_close(got[name][0], tensors, rtol=0, atol=0)
        assert got[name][1] == settings


def same_logits(ours, theirs):
    ids = token_ids(dist.get_rank() if dist.is_initialized() else 0)
    with torch.no_grad():
        assert_close(ours.eval()(ids).logits, theirs.eval()(ids).logits, **CLOSE)


def saves_and_loads(base, folder, kind, layout):
    original = adapted(stock(base), kind)
    original.save_pretrained(expected := folder / f"expected-{dist.get_rank()}")
    model = adapted(mc.hf.from_pretrained(base, topology()), kind)
    wrapper = laid_out(model, layout)
    same_logits(wrapper, original)  # FSDP leaves the outermost unit gathered after this.

    mc.hf.save_pretrained(wrapper, folder / "ours")
    assert_same_files(folder / "ours", expected)
    model.save_pretrained(folder / "by peft")
    assert_same_files(folder / "by peft", expected)
    state = peft.get_peft_model_state_dict(model)
    assert_close(state, peft.get_peft_model_state_dict(original), rtol=0, atol=0)

    state = {name: 0.5 * tensor for name, tensor in state.items()}
    same_logits(wrapper, original)
    for each in (model, original):
        assert not peft.set_peft_model_state_dict(each, state).unexpected_keys
    same_logits(wrapper, original)
    for each in (model, original):
        each.load_adapter(expected, "default")
    same_logits(wrapper, original)

    loaded = peft.PeftModel.from_pretrained(resized(mc.hf.from_pretrained(base, topology()), kind), expected)
    mc.hf.save_pretrained(laid_out(loaded, layout), folder / "frozen")  # No adapter is trainable here.
    assert_close(files_in(folder / "frozen")["."][0], files_in(expected)["."][0], rtol=0, atol=0)


_CASES = [("plain", "ddp"), ("plain", "placed"), ("plain", "fsdp"), ("copies", "ddp"), ("biases", "ddp")]
_CASES += [(kind, "fsdp") for kind in ("embedding", "copies", "tokens", "resized", "biases")]


@pytest.mark.parametrize(("kind", "layout"), [*_CASES, *thorough(("dense", "fsdp"), ("embedding", "placed"))])
def test_each_way_to_save_writes_the_files_of_stock_peft_and_they_load(two_ranks, base, tmp_path, kind, layout):
    two_ranks.run(saves_and_loads, base, tmp_path, kind, layout)


def test_peft_saves_its_own_shapes_in_a_single_process(base, tmp_path):
    adapted(stock(base), "plain").save_pretrained(tmp_path / "expected")
    adapted(mc.hf.from_pretrained(base, mc.Topology()), "plain").save_pretrained(tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "expected")


def first_rank_saves_alone(base, folder, kind, layout):
    model = adapted(mc.hf.from_pretrained(base, topology()), kind)
    laid_out(model, layout)
    if dist.get_rank() == 0:
        if (kind, layout) == ("dense", "ddp"):  # This rank has all of the adapter.
            model.save_pretrained(folder)
        else:
            with pytest.raises(RuntimeError, match="on every rank"):
                model.save_pretrained(folder)
        assert (folder / "adapter_model.safetensors").exists() == ((kind, layout) == ("dense", "ddp"))
    dist.barrier()


@pytest.mark.parametrize(("kind", "layout"), [("plain", "ddp"), ("dense", "fsdp"), ("dense", "ddp")])
def test_one_rank_alone_saves_only_what_it_holds_whole(two_ranks, tmp_path, kind, layout):
    small_model("qwen3_moe").save_pretrained(tmp_path / "base")
    two_ranks.run(first_rank_saves_alone, tmp_path / "base", tmp_path, kind, layout)


def test_a_state_dict_of_one_ranks_parameters_is_refused(two_ranks, base):
    two_ranks.run(refuses_local_parameters, base)


def refuses_local_parameters(base):
    model = adapted(mc.hf.from_pretrained(base, topology()), "plain")
    with pytest.raises(ValueError, match="only this rank's experts"):
        peft.get_peft_model_state_dict(model, dict(model.named_parameters()))


def loads_further_adapters(base, folder):
    original = peft.PeftModel.from_pretrained(stock(base), folder)
    placed = laid_out(mc.hf.from_pretrained(base, topology()), None)
    mc.move_experts(placed, mc.Placement({name: [[4, 1, 0], [2, 3, 0]] for name in named_layers(placed)}), None)
    model = peft.PeftModel.from_pretrained(placed, folder, low_cpu_mem_usage=True)
    same_logits(model, original)
    for each in (model, original):
        each.load_adapter(folder / "second", "second")
        each.set_adapter("second")
    same_logits(model, original)


def test_adapters_load_onto_placed_experts(two_ranks, base, tmp_path):
    adapted(stock(base), "plain").save_pretrained(tmp_path)
    two_ranks.run(loads_further_adapters, base, tmp_path)


def loads_in_other_ways(base, folder):
    original = peft.PeftModel.from_pretrained(stock(base), folder)
    model = mc.hf.from_pretrained(base, topology())
    same_logits(peft.PeftModel.from_pretrained(model, folder, ignore_mismatched_sizes=True), original)

    model, original = mc.hf.from_pretrained(base, topology()), stock(base)
    for name, path in (("default", folder), ("second", folder / "second")):
        for each in (model, original):  # These are the methods of transformers, and not of PEFT.
            each.load_adapter(str(path), name)
            each.set_adapter(name)
        same_logits(model, original)
    assert_close(model.get_adapter_state_dict("default"), original.get_adapter_state_dict("default"))


def test_adapters_load_with_ignore_mismatched_sizes_and_through_transformers(two_ranks, base, tmp_path):
    adapted(stock(base), "plain").save_pretrained(tmp_path)
    two_ranks.run(loads_in_other_ways, base, tmp_path)


def saves_a_prompt(base, folder):
    def prompted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    original = prompted(stock(base))
    original.save_pretrained(expected := folder / f"expected-{dist.get_rank()}")
    model = laid_out(prompted(mc.hf.from_pretrained(base, topology())), "fsdp")
    same_logits(model, original)
    mc.hf.save_pretrained(model, folder / "ours")
    assert_same_files(folder / "ours", expected)
    same_logits(model, original)


def test_a_tuned_prompt_is_saved_under_fsdp(two_ranks, base, tmp_path):
    two_ranks.run(saves_a_prompt, base, tmp_path)


def trains_a_folder_further(base, folder, expert_format):
    model = mc.hf.from_pretrained(folder / "adapters", topology(), expert_format=expert_format, dtype=torch.float32)
    stack = model.get_base_model().model.layers[0].mlp.experts.get_base_layer().down_proj
    assert len(stack) < 5
    assert (stack.dtype == torch.uint8) == (expert_format is not None)
    mc.hf.save_pretrained(model, folder / "again")
    assert_same_files(folder / "again", folder / "adapters")
    if expert_format is None:
        same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(folder / "adapters"))
    ids = token_ids(dist.get_rank())
    mc.parallelize(model.train(), topology())(ids, labels=ids).loss.backward()
    assert all((parameter.grad is not None) == ("lora_" in name) for name, parameter in model.named_parameters())


@pytest.mark.parametrize("expert_format", [None, "int4"])
def test_a_folder_of_adapters_loads_with_its_base_model_and_trains_further(two_ranks, base, tmp_path, expert_format):
    peft.get_peft_model(stock(base), lora()).save_pretrained(tmp_path / "adapters")
    two_ranks.run(trains_a_folder_further, base, tmp_path, expert_format)


def test_where_a_folder_of_adapters_finds_its_base_model(base, tmp_path):
    original = peft.get_peft_model(stock(base), lora())
    original.save_pretrained(folder := tmp_path / "adapters")
    model, information = mc.hf.from_pretrained(
        tmp_path, mc.Topology(), subfolder="adapters", adapter_name="tuned", output_loading_info=True
    )
    assert (model.active_adapters, set(information["missing_keys"])) == (["tuned"], set())
    same_logits(model, original)
    with pytest.raises(RuntimeError, match="adapter keys"):
        mc.hf.from_pretrained(folder, mc.Topology(), model_class=transformers.AutoModel)

    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": None}))
    with pytest.raises(ValueError, match=r"do not name their base model.*PeftModel"):
        mc.hf.from_pretrained(folder, mc.Topology())
    shutil.copytree(base, folder, dirs_exist_ok=True)
    if transformers.__version__.startswith("5.17."):
        with pytest.raises(ValueError, match="a folder of their own"):
            mc.hf.from_pretrained(folder, mc.Topology())
    else:
        same_logits(mc.hf.from_pretrained(folder, mc.Topology()), original)
