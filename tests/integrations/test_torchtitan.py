"""torchtitan's Trainer with moe_comm, against the stock one in one process."""

import importlib.util
import json
import shutil

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.__version__ < (2, 15) or not importlib.util.find_spec("torchtitan"),
        reason="needs torchtitan, and a torch that it runs on: `make newest` has both",
    ),
]

CLOSE = {"rtol": 0.02, "atol": 0}  # torchtitan's experts compute in bf16.
STEPS, LAYERS = 4, 2


def train(*args, **options):
    import titan_job

    return titan_job.train(*args, **options)


def override(**options):
    return ["--override", f"moe_comm.integrations.torchtitan.use_moe_comm={json.dumps(options)}"]


@pytest.fixture(scope="module")
def stock_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stock")


@pytest.fixture(scope="module")
def stock(pools, stock_folder):
    curve, _ = pools[1].run(train, stock_folder)[0]
    assert (curve[:, 1] > 0.5).all(), "clipping should take part"
    return curve


def test_torchtitans_own_model_is_recorded_by_its_routers(stock, stock_folder, command):
    layers = json.loads(command("report", stock_folder / "trace", "--json"))["by_layer"]
    choices = 8 * 8 * 3  # sequences, their length, and top_k
    expected = {f"layers.{number}.feed_forward.router": choices for number in range(LAYERS)}
    assert {layer["name"]: sum(layer["load"]) for layer in layers} == expected


@pytest.mark.parametrize(
    ("ranks", "options", "row_bytes", "combines_in_a_pass"),
    [
        (2, {"ep": 2, "flags": override(chunks=2, rebalance=True)}, 4 * 32, 2),
        (2, {"ep": 2, "dispatcher_alone": True}, 4 * 32, 1),
        (2, {"ep": 2, "dispatcher_alone": True, "recompute_all": True}, 4 * 32, 2),
        (4, {"ep": 2, "flags": override(wire_dtype="bfloat16"), "recompute_all": True}, 2 * 32, 2),
        (4, {"ep": 4, "tp": 2, "flags": override()}, 4 * 32, 1),
    ],
)
def test_training_follows_one_process_resumes_and_is_recorded(
    pools, stock, tmp_path, command, ranks, options, row_bytes, combines_in_a_pass
):
    """Under torchtitan's default remat policy, a recomputation must send nothing."""
    curve, sent = pools[ranks].run(train, tmp_path, **options)[0]
    assert_close(curve, stock, **CLOSE)
    assert sent == [row_bytes] * (STEPS * LAYERS * combines_in_a_pass)
    assert "layers.1.feed_forward" in command("report", tmp_path / "trace", "--json")
    shutil.rmtree(tmp_path / "checkpoint/step-4")
    assert_close(pools[ranks].run(train, tmp_path, **options)[0][0], curve[2:])


def test_the_experts_of_gpt_oss_follow_one_process(pools, tmp_path):
    curve, sent = pools[2].run(train, tmp_path / "ours", override(chunks=2), ep=2, gpt_oss=True)[0]
    assert len(sent) == STEPS * LAYERS * 2, "only the experts that moe_comm computes run in chunks"
    assert_close(curve, pools[1].run(train, tmp_path / "stock", gpt_oss=True)[0][0], **CLOSE)


def test_a_pipeline_follows_torchtitans_own(four_ranks, tmp_path):
    """The stock run has the same micro-batches, but whole experts, since gloo cannot run torchtitan's all-to-all."""
    curve, sent = four_ranks.run(train, tmp_path / "ours", override(), ep=2, pp=2)[-1]
    assert sent
    assert_close(curve, four_ranks.run(train, tmp_path / "stock", pp=2)[-1][0], **CLOSE)


def materialised(*args, **options):
    import titan_job

    return titan_job.materialised(*args, **options)


def test_a_model_materialises_alike_under_every_layout(pools, tmp_path):
    expected = pools[1].run(materialised, tmp_path / "alone", override())[0]
    assert all(tensor.any() for name, tensor in expected.items() if "rope" in name or "experts" in name)
    for size in (2, 4):
        found = pools[4].run(materialised, tmp_path / str(size), override(), ep=size)[0]
        assert_close(found, expected, atol=0, rtol=0)
