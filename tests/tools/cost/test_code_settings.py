"""The printed code carries all that was decided: the links, the dispatch options, the placement, and what trains."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, exchange_log, started, thorough
from models import HIDDEN, LENGTH, VOCABULARY, batch
from test_code import own_model

import moe_comm as mc
from moe_comm.links import Link
from moe_comm.parallel.discovery import named_layers
from moe_comm.pricing.hardware import CPU
from moe_comm.pricing.model import Model
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.cost.step_code import code_for
from moe_comm.tools.cost.workload import Batch, Cluster, Job, Strategy, Training

pytestmark = pytest.mark.slow

LINKS = mc.LinkProfile(Link(1e-5 / 3, 1e9), Link(0, 1e8 / 7), None, "gloo", 0.5, (("all_reduce.ring", 1.05),), (2, 2))
MOVED = [[1, 2, 4, 7], [0, 3, 5, 6]]
REDUNDANT = [[0, 1, 2, 4, 7], [0, 2, 3, 5, 6]]


def job_of(model, *, ranks=2, sequences=8, trains=True, **training):
    cluster = Cluster(nodes=1, ranks_per_node=ranks, links=LINKS, hardware=CPU, memory=1e9, profile=LINKS)
    return Job(model, Batch(sequences, LENGTH, 2), cluster, Training(**{"dtype": "fp32", **training}), trains=trains)


def saved(folder, family, has_weights=True, **settings):
    pytest.importorskip("peft")
    import hf_models
    import multimodal_models

    is_multimodal = family in multimodal_models.FAMILIES
    model = (multimodal_models.small_multimodal_model if is_multimodal else hf_models.small_model)(family, **settings)
    (model if has_weights else model.config).save_pretrained(folder)
    return find_model(str(folder))


def run(code, passes=2, ranks_per_node=None):
    names = {"build_model": lambda dispatch=None, **stage: own_model(torch.float32)(**stage)}
    node = {"LOCAL_WORLD_SIZE": str(ranks_per_node)} if ranks_per_node else {}
    with as_under_torchrun(), mock.patch.dict("os.environ", node), mock.patch.object(dist, "init_process_group"):
        exec(code, names)
    model = names.get("parts", names["model"])
    inputs, targets = map(torch.cat, zip(*(batch(dist.get_rank() % 2, part) for part in range(passes)), strict=True))
    with exchange_log() as events:
        if "predict" in names:
            results = names["predict"](inputs)
        else:
            names["optimizer"].param_groups[0]["lr"] = 1e-2
            results = [float(torch.as_tensor(names["train_step"](inputs, targets)).detach()) for _ in range(3)]
    return {
        "results": results.numpy() if "predict" in names else results,
        "links": names["topology"].links,
        "held": {name: list(layer.layout.local_experts) for name, layer in named_layers(model).items()},
        "trained": [name for name, parameter in names["model"].named_parameters() if parameter.requires_grad],
        "exchanges": [event[1] for event in started(events, "dispatch") if "backward" not in event[1]],
    }


@pytest.mark.parametrize(
    ("has_weights", "fsdp", "expert_map", "training"),
    [
        (True, True, REDUNDANT, {}),
        (True, False, REDUNDANT, {"lora_rank": 2, "expert_format": "int4"}),
        (False, True, MOVED, {"lora_rank": 2}),
        *thorough(
            (True, True, MOVED, {}),
            (False, True, REDUNDANT, {}),
            (True, True, REDUNDANT, {"lora_rank": 2, "expert_format": "nvfp4"}),
            (True, False, REDUNDANT, {}),
            (False, False, REDUNDANT, {}),
            (False, True, MOVED, {"recompute": "full"}),
            (True, True, MOVED, {"lora_rank": 2, "expert_format": "nvfp4", "recompute": "keep-rows"}),
        ),
    ],
)
def test_a_placement_is_used_and_changes_no_loss(two_ranks, tmp_path, has_weights, fsdp, expert_map, training):
    source = saved(tmp_path, "qwen3_moe", has_weights)
    asked = job_of(source.architecture.model, **training), Strategy(data=2, expert=2, fsdp=fsdp), source
    plain = two_ranks.run(run, code_for(*asked))
    placed = two_ranks.run(run, code_for(*asked, placement={"1": expert_map}))  # A server's trace has bare numbers.
    for rank in range(2):
        contiguous = list(range(4 * rank, 4 * rank + 4))
        assert list(placed[rank]["held"].values()) == [contiguous, expert_map[rank]]
        assert placed[rank]["results"] == pytest.approx(plain[rank]["results"], rel=2e-3)
        assert placed[rank]["results"][-1] < placed[rank]["results"][0]


def test_a_placement_of_another_models_layers_is_refused(tmp_path):
    source = saved(tmp_path, "deepseek_v3", has_weights=False)
    asked = job_of(source.architecture.model), Strategy(data=2, expert=2), source
    with pytest.raises(ValueError, match="is not one of the MoE layers of this DeepseekV3ForCausalLM"):
        code_for(*asked, placement={"layers.0.mlp": MOVED})


@pytest.mark.parametrize(("hierarchical", "chunks"), [(True, 2), (False, 1)])
def test_the_layer_gets_the_links_the_hops_and_the_chunks(four_ranks, tmp_path, hierarchical, chunks):
    source = saved(tmp_path, "qwen3_moe")
    job, dispatch = job_of(source.architecture.model, ranks=4), {"hierarchical": hierarchical, "chunks": chunks}
    code = code_for(job, Strategy(data=4, expert=4), source, dispatch=dispatch)
    found = four_ranks.run(run, code, passes=1, ranks_per_node=2)[0]
    assert found["links"] == LINKS
    assert len(found["exchanges"]) == 3 * 2 * chunks * (1 + hierarchical)  # Three steps go through two layers.


@pytest.mark.parametrize(
    ("training", "fsdp", "frozen", "trained"),
    [
        ({}, False, ".gate.", "o_proj"),
        ({"trains_experts": False, "dtype": "bf16"}, True, ".experts.", ".gate."),
        ({"trains_dense": False, "dtype": "bf16"}, False, "self_attn", ".experts."),
        ({"trains_experts": False, "lora_rank": 2}, False, ".mlp.", "o_proj"),
        ({"trains_dense": False, "lora_rank": 2}, False, "self_attn", ".experts."),
        *thorough(
            ({"trains_experts": False, "dtype": "bf16"}, False, ".experts.", ".gate."),
            ({"trains_dense": False, "dtype": "bf16", "recompute": "full"}, True, "self_attn", ".experts."),
        ),
    ],
)
def test_what_was_frozen_stays_frozen(two_ranks, tmp_path, training, fsdp, frozen, trained):
    source = saved(tmp_path, "mixtral")
    job = job_of(source.architecture.model, **training)
    code = code_for(job, Strategy(data=2, expert=2, fsdp=fsdp), source, trains_routers=frozen != ".gate.")
    found = two_ranks.run(run, code)[0]
    assert not any(frozen in name for name in found["trained"])
    assert any(trained in name for name in found["trained"])
    assert ("aux_loss" in code) == any(".gate." in name for name in found["trained"])
    assert found["results"][-1] < found["results"][0]


def test_the_loss_is_transformers_own_with_its_router_loss(two_ranks, tmp_path):
    import transformers

    source = saved(tmp_path, "mixtral", router_aux_loss_coef=0.3)
    code = code_for(job_of(source.architecture.model, sequences=4), Strategy(data=2, expert=2), source)
    inputs, targets = batch(0, 0)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = stock(inputs, labels=targets, shift_labels=targets.contiguous(), output_router_logits=True).loss.item()
    assert two_ranks.run(run, code, passes=1)[0]["results"][0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("fsdp", [False, *thorough(True)])
def test_the_code_for_inference_gives_the_stock_models_logits(two_ranks, tmp_path, fsdp):
    import transformers

    source = saved(tmp_path, "qwen3_moe")
    job, placement = job_of(source.architecture.model, trains=False), {"model.layers.0.mlp.experts": MOVED}
    code = code_for(job, Strategy(data=2, expert=2, fsdp=fsdp), source, placement=placement)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(batch(0, 0)[0]).logits
    torch.testing.assert_close(torch.tensor(two_ranks.run(run, code, passes=1)[0]["results"]), expected)


@pytest.mark.parametrize(
    ("family", "has_weights", "fsdp", "lora_rank"),
    [
        ("gemma4", True, False, 2),
        ("qwen3_vl_moe", False, True, None),
        *thorough(
            ("qwen3_5_moe", True, True, 2),
            ("glm4v_moe", True, False, None),
            ("llama4", False, False, 2),
            ("ernie4_5_vl_moe", True, True, None),
        ),
    ],
)
def test_a_multimodal_model_is_built_and_trains_on_text(two_ranks, tmp_path, family, has_weights, fsdp, lora_rank):
    source = saved(tmp_path, family, has_weights)
    code = code_for(
        job_of(source.architecture.model, lora_rank=lora_rank), Strategy(data=2, expert=2, fsdp=fsdp), source
    )
    assert "build_model" not in code
    found = two_ranks.run(run, code)[0]
    assert found["results"][-1] < found["results"][0]
    assert not lora_rank or not any("vis" in name for name in found["trained"])


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_vl_moe", *thorough("afmoe")])
def test_ddp_does_not_wait_for_what_gets_no_gradient(pools, tmp_path, family):
    """Those are an indexer, a tower that one rank alone skips, and a router's bias."""
    from hf_models import FAMILIES

    indexer = FAMILIES["deepseek_v3"] | {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 4}
    settings = {"deepseek_v32": indexer, "afmoe": {"num_experts": 4, "moe_intermediate_size": 16}}
    source = saved(tmp_path, family, **settings.get(family, {}))
    found = pools[1].run(run, code_for(job_of(source.architecture.model, ranks=1, sequences=4), Strategy(), source))[0]
    assert found["results"][-1] < found["results"][0]


@pytest.mark.parametrize("pipeline", [1, 2])
def test_a_model_of_ones_own_takes_a_placement(pools, pipeline):
    model = Model(layers=4, hidden=HIDDEN, heads=4, experts=8, top_k=2, expert_ffn=12, vocabulary=VOCABULARY)
    layout = Strategy(data=2, pipeline=pipeline, expert=2, fsdp=pipeline == 1)
    placement = {"blocks.0.moe": MOVED, "blocks.3.moe": MOVED[::-1]}
    code = code_for(job_of(model, ranks=2 * pipeline, sequences=16), layout, None, placement=placement)
    found = pools[2 * pipeline].run(run, code, passes=4)[0]  # Under DualPipeV, this rank has the first and last stage.
    assert {name: found["held"][name] for name in placement} == {name: held[0] for name, held in placement.items()}
    assert found["results"][-1] < found["results"][0]


def test_the_saved_code_runs_under_torchrun_with_no_other_file(tmp_path):
    model = Model(layers=2, hidden=HIDDEN, heads=4, experts=8, top_k=2, expert_ffn=12, vocabulary=VOCABULARY)
    code = code_for(job_of(model), Strategy(data=2, expert=2), None, placement={"1": MOVED}, dispatch={"chunks": 2})
    building = f"""
def build_model(dispatch):
    layer = mc.MoE(mc.TopKRouter({HIDDEN}, 8, 2), mc.Experts({HIDDEN}, 12, 8), dispatch=dispatch)
    return torch.nn.Sequential(torch.nn.Embedding({HIDDEN}, {HIDDEN}), layer), [layer]
"""
    loop = f"print('loss', train_step(*torch.randint({HIDDEN}, (2, 4, {LENGTH}))))\n"
    (tmp_path / "train.py").write_text(building + code + loop + "torch.distributed.destroy_process_group()\n")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stdout.count("loss")) == (0, 2), done.stderr
