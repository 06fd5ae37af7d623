"""What a trace says about its model, and the job that the cost model makes of that."""

import copy
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import small_layer, thorough
from models import HIDDEN, LENGTH, VOCABULARY, Model, batch
from ranks import topology

import moe_comm as mc
from moe_comm.tools.cost.recorded import recorded_job
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.traces.totals import Totals
from moe_comm.tools.traces.trace import Trace

SAMPLES = Path(__file__).parents[2] / "samples"


def job_in(folder):
    return recorded_job(Totals(Trace(folder)))


def record(model, folder, passes=3):
    with mc.record_traffic(model, folder) as recorder:
        for _ in range(2):
            for _ in range(passes):
                model(input_ids=torch.randint(3, 40, (2, 7)), use_cache=False).logits.sum().backward()
            recorder.step()
    return job_in(folder)


@pytest.fixture
def saved(tmp_path):
    pytest.importorskip("peft")
    from hf_models import small_model

    small_model("deepseek_v3", api_key="hunter2").save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def record_own_model(folder, data_parallel, frozen):
    model = Model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    model = mc.parallelize(model, topology(), data_parallel=data_parallel)
    with mc.record_traffic(model, folder) as recorder:
        for step in range(2):
            mc.accumulate_gradients(model, range(3), lambda part: model(batch(step, part)[0]).sum())  # noqa: B023
            recorder.step()


@pytest.mark.parametrize(("data_parallel", "frozen"), [("ddp", ".router."), ("fsdp", ".experts.")])
def test_a_model_of_ones_own_is_counted_whole_under_any_layout(two_ranks, tmp_path, data_parallel, frozen):
    two_ranks.run(record_own_model, tmp_path, data_parallel, frozen)
    job, recorded, whole = job_in(tmp_path), Trace(tmp_path).headers[1].model, Model()
    total = sum(parameter.numel() for parameter in whole.parameters())
    assert recorded.dense_parameters == total - sum(parameter.numel() for parameter in mc.expert_parameters(whole))
    assert recorded.data_parallel == data_parallel
    assert job.model.parameters == pytest.approx(total, rel=0.001)
    assert (job.source, job.model.hidden, job.model.vocabulary) == (None, HIDDEN, VOCABULARY)
    assert (job.micro_batch, job.sequence_length, job.micro_batches) == (2, LENGTH, 3)
    assert (job.trains_routers, job.training["trains_experts"]) == (frozen != ".router.", frozen != ".experts.")


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_published_model_is_what_cost_step_makes_of_it(saved, tmp_path, is_converted):
    import transformers

    load = (
        mc.hf.from_pretrained
        if is_converted
        else lambda path, _: transformers.AutoModelForCausalLM.from_pretrained(path)
    )
    model = load(saved, mc.Topology()).train()
    state = torch.get_rng_state()
    with mc.record_traffic(model, tmp_path / "trace"):
        assert torch.equal(state, torch.get_rng_state())
    job = record(model, tmp_path / "trace")
    assert (job.source.architecture, job.source.weights) == (find_model(saved).architecture, saved)
    assert (job.trains_routers, job.micro_batch, job.sequence_length, job.micro_batches) == (True, 2, 7, 3)
    assert Trace(tmp_path / "trace").headers[0].setups[0]["groups"] == 2
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "trace").rglob("rank-*"))


@pytest.mark.parametrize(("on_experts", "is_converted"), [(True, True), (False, False), *thorough((True, False))])
def test_lora_and_packing_are_noted(saved, tmp_path, on_experts, is_converted):
    import peft
    import transformers

    if is_converted:
        model = mc.hf.from_pretrained(saved, mc.Topology(), expert_format="nvfp4")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved)
    stacks = ["experts.down_proj"] if on_experts else None
    model = peft.get_peft_model(
        model.train(), peft.LoraConfig(r=3, target_modules=["o_proj"], target_parameters=stacks)
    )
    job = record(model, tmp_path / "trace")
    assert (job.trains_routers, job.source.weights) == (False, saved)
    assert job.training == {
        "dtype": "fp32",
        "optimizer_precision": "fp32",
        "lora_rank": 3,
        "expert_format": "nvfp4" if is_converted else None,
        "trains_experts": on_experts,
        "trains_dense": True,
    }


def test_a_changed_model_does_not_go_by_the_published_name(saved, tmp_path):
    import transformers

    longer = transformers.AutoModelForCausalLM.from_pretrained(saved, num_hidden_layers=3)
    source = record(longer, tmp_path / "longer").source
    assert (source.architecture.model.layers, source.config, source.weights) == (3, None, None)
    del longer.model.layers[2]
    job = record(longer, tmp_path / "cut")
    assert (job.source, job.model.moe_layers) == (None, 1)


def test_a_model_that_cannot_be_described_is_still_recorded(saved, tmp_path):
    model = mc.hf.from_pretrained(saved, mc.Topology())
    with mock.patch("moe_comm.hf.counting.architecture_of", side_effect=KeyError("unheard of")):
        job = record(model, tmp_path / "trace")
    assert job.source is None
    assert job.model.parameters == pytest.approx(model.num_parameters(), rel=0.001)


def test_a_lazy_module_does_not_stop_a_recording(tmp_path, command):
    model = torch.nn.Sequential(torch.nn.LazyLinear(16), small_layer())
    with mc.record_traffic(model, tmp_path):
        model(torch.randn(9, 4)).sum().backward()
    assert job_in(tmp_path) is None
    assert json.loads(command("report", tmp_path, "--json"))["steps"] == 1


def test_a_job_that_trains_only_its_experts_is_priced_and_printed_so(saved, tmp_path, command):
    model = mc.hf.from_pretrained(saved, mc.Topology()).requires_grad_(False).train()
    trained = sum(parameter.requires_grad_().numel() for parameter in mc.expert_parameters(model))
    record(model, tmp_path / "trace")
    found = json.loads(command("cost", "step", "--trace", tmp_path / "trace", "--ranks", 2, "--json"))
    assert found["trained_parameters"] == trained
    assert "- set(mc.expert_parameters(model))" in found["code"]


def test_the_batch_is_noted_in_the_first_pass_and_no_hook_stays(tmp_path):
    model = Model()
    with mc.record_traffic(model, tmp_path) as recorder:
        twin = copy.deepcopy(model)
        with torch.no_grad():
            model(batch(0, 0)[0][:1, :3])
        for each in (model, twin):
            each(batch(0, 0)[0])
            assert "FirstBatch" not in str(each._forward_pre_hooks)
        recorder.step()
        header = json.loads((tmp_path / "rank-00000.json").read_text())  # A job that is killed now has left it.
    assert (header["model"]["micro_batch"], header["model"]["sequence_length"]) == (2, LENGTH)


def test_a_bare_layer_in_inference_is_a_job_too(tmp_path):
    with mc.record_traffic(layer := small_layer(), tmp_path), torch.no_grad():
        layer(torch.randn(9, 16))
    job = job_in(tmp_path)
    assert (job.micro_batches, job.sequence_length, job.model.expert_ffn) == (0, 9, 8)
    assert job.training == {"dtype": "fp32", "lora_rank": None, "expert_format": None}


def test_the_samples_model_opens_and_damage_to_it_is_named(tmp_path):
    assert job_in(SAMPLES / "trace-3") is None
    job = job_in(SAMPLES / "trace-4")
    assert (job.source.architecture.family, job.model.experts, job.training["lora_rank"]) == ("qwen3_moe", 8, 3)
    folder = shutil.copytree(SAMPLES / "trace-4", tmp_path / "trace")
    changes = {
        '"lora_rank": 3': '"lora_rank": "3"',
        '"hidden": 32': '"hidden": -1',
        "family": "kin",
        "Qwen3Moe": "f();",
    }
    for old, new in changes.items():
        for file in folder.glob("*.json"):
            file.write_text((SAMPLES / "trace-4" / file.name).read_text().replace(old, new))
        with pytest.raises(ValueError, match="is damaged"):
            job_in(folder)
