"""`plan`, `cost step` and `place` give one answer for one job, and their tables add up."""

import json
import re
from decimal import Decimal

import numpy as np
import pytest
import torch
from simulated import SETUP, Job

import moe_comm as mc

UNITS = {"us": -6, "ms": -3, "s": 0, "B": 0, "kB": 3, "MB": 6, "GB": 9, "TB": 12}
CLUSTERS = ["--nodes 1", "--nodes 4", "--nodes 2 --across ethernet-100g", "--nodes 2 --lora-rank 8 --memory 24GB"]
PARTIAL = "only 3 of the model's 48 MoE layers"


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """A file of vLLM's for three layers of Qwen3-30B-A3B, whose first experts are the hot ones."""
    generator = np.random.default_rng(0)
    scores = -np.log(np.arange(8, 136)) + generator.gumbel(size=(4096, 3, 128))
    np.save(path := tmp_path_factory.mktemp("routes") / "routes.npy", np.argsort(-scores)[..., :8])
    return path


def as_json(command, *words):
    return json.loads(command(*words, "--json"))


def block(text):
    return re.search(r"The answer is .*\n(  .*\n)+", text)[0]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_the_three_commands_agree(tmp_path, command, routes, cluster):
    job = "--model", "qwen3-moe", "--tokens", 4096, "--pp", 1, "--tp", 1, *cluster.split()
    plan, step = (
        as_json(command, "plan", routes, "--training", *job),
        as_json(command, "cost", "step", "--trace", routes, *job),
    )
    answer = plan["answer"]
    assert (answer, plan["layouts"]) == (step["answer"], step["layouts"])
    assert (plan["expert_parallel"], plan["recommended"]) == (answer["layout"]["expert"], answer["dispatch"])
    assert len({layout["layout"]["expert"] for layout in plan["layouts"]}) > 1

    placed = as_json(command, "place", routes, "--training", *job, "-o", tmp_path / "p.json")
    assert placed["expert_parallel"] == answer["layout"]["expert"]
    assert all(PARTIAL in warning for warning in placed["warnings"])
    assert any(PARTIAL in warning for warning in answer["warnings"]) == bool(answer["placement"])
    assert plan["code"] == (None if answer["placement"] else step["code"])
    if answer["placement"]:
        assert "placement=" in step["code"]
        assert bool(placed["placed"]["redundant_share"]) == bool(answer["placement"]["redundant_share"])
        assert as_json(command, "plan", routes, "--training", *job, "--code")["code"] == step["code"]
        again = as_json(command, "plan", routes, "--training", *job, "--placement", tmp_path / "p.json")["answer"]
        assert again["layout"] == answer["layout"]
        assert again["seconds"] == pytest.approx(answer["seconds"], rel=0.01)


def test_fsdp_is_not_ruled_out_by_a_placement_with_redundant_experts(tmp_path, command, routes):
    job = routes, "--model", "qwen3-moe", "--training", "--tokens", 4096, "--nodes", 4, "--ep", 16
    (warning,) = as_json(command, "place", *job, "--spare-slots", 1, "-o", tmp_path / "p.json")["warnings"]
    assert PARTIAL in warning
    answer = as_json(command, "plan", *job, "--placement", tmp_path / "p.json")["answer"]
    assert answer["layout"]["fsdp"]
    assert answer["placement"]["redundant_share"] == pytest.approx(1 / 8)


def test_place_says_if_plan_names_another_size_than_the_recorded_one(tmp_path, command):
    Job(steps=1, per_node=4).write(tmp_path / "trace")
    job = tmp_path / "trace", "--ffn", 8, "--top-k", 2, "--tokens", 65536, "--inference"
    assert re.search(r"`plan` names another layout, .* ep1\b", command("place", *job, "-o", tmp_path / "p.json"))


def test_place_describes_the_file_that_it_wrote(tmp_path, command):
    """One expert is so hot that only redundant experts help, which a running FSDP job cannot gain."""
    setup, popularity = SETUP | {"data_parallel": "fsdp"}, np.array([500, 100, 50, 50, 25, 25, 25, 25])
    Job(steps=1, per_node=4, setup=setup, popularity=popularity).write(tmp_path / "trace")
    job = "place", tmp_path / "trace", "--ffn", 4096, "--top-k", 1, "--tokens", 16384, "-o", tmp_path / "p.json"

    text = command(*job)
    assert "the running job can take it" in text
    assert not re.search(r"save \d\d% of a whole step", text)

    text = command(*job, "--spare-slots", 1)
    assert "the running job can take it" not in text
    assert re.search(r"save \d\d% of a whole step", text)
    assert "does not fit in" not in text

    assert "does not fit in 2.5 GB" in command(*job, "--spare-slots", 6, "--memory", "2.5GB")
    assert "No whole step is priced, because no layout fits" in command(*job, "--memory", "100MB")


def figures(line):
    return [
        Decimal(number).scaleb(UNITS[unit])
        for number, unit in re.findall(r"(-?[\d.e-]+) ([a-zA-Z]{1,2})\b", line)
        if unit in UNITS
    ]


def rows_under(text, title):
    lines = text[text.index(title) :].split("\n\n")[0].splitlines()[1:]
    return [line for line in lines if figures(line)]


def test_both_print_the_same_answer_and_tables_that_add_up(command, routes):
    job = "--model", "qwen3-moe", "--tokens", 4096, "--nodes", 4
    plan, step = command("plan", routes, "--training", *job), command("cost", "step", "--trace", routes, *job)
    assert block(plan) == block(step)
    assert step.endswith(command("plan", routes, "--training", *job, "--code")) or "Add --code" in step

    layouts = rows_under(step, "+ waiting")
    assert len(layouts) == 10
    for line in layouts:
        *parts, total, _ = figures(line)
        assert sum(parts) == total, line
    *kinds, in_all = rows_under(step, "sent by a rank")
    assert sum(figures(line)[0] for line in kinds) == figures(in_all)[0]
    total, *parts = figures(block(step).partition("Memory:")[2])
    assert sum(parts) == total
    for line in rows_under(plan, " wire "):
        wire, experts, *saved, total = figures(line)[:-3]
        assert wire + experts - sum(saved) == total, line


def test_a_traces_skew_makes_a_step_longer(command, routes):
    job = (
        "cost",
        "step",
        "--model",
        "qwen3-moe",
        "--nodes",
        4,
        "--batch",
        32,
        "--tp",
        1,
        "--pp",
        1,
        "--ep",
        32,
        "--fsdp",
    )
    even, skewed = (as_json(command, *job, *more)["layouts"][0] for more in ((), ("--trace", routes, "--tokens", 4096)))
    assert even["skew"] is None
    assert skewed["skew"]["busiest_rank"] > 1.01  # This is what the placement leaves.
    assert skewed["compute_seconds"] > even["compute_seconds"]


def test_without_a_model_the_experts_alone_decide(command, routes):
    job = "plan", routes, "--nodes", 2, "--hidden", 2048, "--tokens", 4096
    trained = as_json(command, *job, "--ffn", 768, "--training")
    replicated = next(
        found for found in trained["layouts"] if found["layout"]["expert"] == 1 and not found["layout"]["fsdp"]
    )
    assert replicated["memory_parts"]["state"] == pytest.approx(16 * 3 * 128 * 3 * 2048 * 768, rel=0.01)
    assert replicated["waiting_seconds"] > 0
    assert trained["answer"]["layout"]["expert"] > 1
    assert "routed experts alone" in trained["answer"]["notes"][-1]
    assert "give --model" in command(*job, "--ffn", 768, "--training", "--code", fails=True)

    # A server's experts stay whole on each rank while they fit, and are spread when they do not.
    roomy, tight = (as_json(command, *job, "--ffn", 768, "--memory", size)["answer"] for size in ("80GB", "3GB"))
    assert roomy["layout"]["expert"] == 1 < tight["layout"]["expert"]
    assert not tight["layout"]["fsdp"]

    unknown = as_json(command, *job)
    assert (unknown["answer"], unknown["expert_parallel"]) == (None, 16)
    assert "give --ffn, or give --model" in unknown["no_answer"]


def test_where_no_layout_fits_plan_still_prices_the_settings(command, routes):
    job = "--model", "qwen3-moe", "--nodes", 2, "--memory", "1GB"
    text = command("plan", routes, "--training", *job)
    assert "No layout is named, because no layout fits in 1 GB" in text
    assert "hierarchical, FP8 wire" in text
    assert "no layout fits in 1 GB" in command("cost", "step", "--trace", routes, *job, fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_stock_model_on_one_device_needs_no_flag_for_the_model(tmp_path, command, lora):
    peft = pytest.importorskip("peft")
    from hf_models import small_model, token_ids

    model = small_model("qwen3_moe")
    model.config.save_pretrained(tmp_path / "model")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    with mc.record_traffic(model, tmp_path / "trace"), torch.set_grad_enabled(lora):
        logits = model(token_ids(0)).logits
        if lora:
            logits.sum().backward()
    plan = as_json(command, "plan", tmp_path / "trace", "--nodes", 2, "--training")
    step = as_json(command, "cost", "step", "--model", tmp_path / "model", "--trace", tmp_path / "trace", "--nodes", 2)
    assert plan["answer"] == step["answer"]
    assert (plan["ranks_per_node"], plan["job"]["parameters"]) == (8, step["parameters"])
    assert (step["training"]["lora_rank"], step["training"]["trains_experts"]) == ((2, False) if lora else (None, True))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan ROUTES --model mixtral", "choose 2 of 8 experts, but the trace's choose 8 of 128"),
        ("plan ROUTES --model qwen3-moe --lora-rank 8", "--lora-rank is for training"),
        ("plan ROUTES --model qwen3-moe --tokens 100 --sequence-length 64", "--tokens 100 is not"),
        ("plan ROUTES --model llama-70b", "this model has no experts"),
        ("cost step --trace ROUTES --model qwen3-moe --code --json", "not both"),
        ("cost step --trace ROUTES --nodes 2", "give --hidden and --ffn, or give --model"),
        ("cost step --model mixtral --nodes 2 --placement p.json", "--placement needs a --trace"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused(command, routes, words, message):
    assert message in command(*words.replace("ROUTES", str(routes)).split(), fails=True)


def test_loads_alone_do_not_say_how_large_a_batch_is(tmp_path, command):
    (tmp_path / "loads.json").write_text(json.dumps({"logical_count": [[900, 500, 300, 100, 80, 60, 40, 20]] * 32}))
    job = tmp_path / "loads.json", "--model", "mixtral", "--nodes", 2
    for line in (("plan", *job), ("cost", "step", "--trace", *job)):
        assert "--tokens" in command(*line, fails=True)
        assert as_json(command, *line, "--tokens", 4096)["answer"]["seconds"] > 0
