"""torchtitan's Trainer with moe_comm, against the stock one in one process."""

import importlib.util
import json
import shutil

import pytest
from torch.testing import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="no torchtitan")]

CLOSE = {"rtol": 0.02, "atol": 0}  # torchtitan's experts compute in bf16.


def train(*args, **options):
    import titan_job

    return titan_job.train(*args, **options)


def flags(ranks, **options):
    override = f"moe_comm.integrations.torchtitan.use_moe_comm={json.dumps(options)}"
    return ["--parallelism.expert_parallel_degree", str(ranks), "--override.imports", override]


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
    assert {own["name"]: sum(own["load"]) for own in layers} == {f"layers.{n}.moe.router": choices for n in range(2)}


@pytest.mark.parametrize(
    ("ranks", "options", "row_bytes"),
    [
        (2, {"flags": flags(2, chunks=2, rebalance=True)}, 4 * 32),
        (2, {"flags": flags(2)[:2], "dispatcher_alone": True}, 4 * 32),
        (4, {"flags": flags(2, wire_dtype="bfloat16")}, 2 * 32),
        (4, {"flags": [*flags(4), "--parallelism.tensor_parallel_degree", "2"]}, 4 * 32),
    ],
)
def test_training_follows_one_process_resumes_and_is_recorded(
    pools, stock, tmp_path, command, ranks, options, row_bytes
):
    curve, sent = pools[ranks].run(train, tmp_path, **options)[0]
    assert_close(curve, stock, **CLOSE)
    assert sent == {row_bytes}
    assert "layers.1.moe" in command("report", tmp_path / "trace", "--json")
    shutil.rmtree(tmp_path / "checkpoint/step-4")
    assert_close(pools[ranks].run(train, tmp_path, **options)[0][0], curve[2:])


def test_a_pipeline_follows_torchtitans_own(four_ranks, tmp_path):
    """Its loader gives a pipeline other batches than it gives one process."""
    pipeline = ["--parallelism.pipeline_parallel_degree", "2", "--parallelism.pipeline_parallel_schedule", "1F1B"]
    ours = four_ranks.run(train, tmp_path / "ours", [*flags(2, expert_parallel=2), *pipeline])[-1][0]
    assert_close(ours, four_ranks.run(train, tmp_path / "own", [*flags(2)[:2], *pipeline])[-1][0], **CLOSE)


def materialised(*args):
    import titan_job

    return titan_job.materialised(*args)


def test_a_model_materialises_alike_under_every_layout(pools, tmp_path):
    expected = pools[1].run(materialised, tmp_path / "alone", flags(1))[0]
    assert all(own.any() for name, own in expected.items() if "rope" in name or "experts" in name)
    for size in (2, 4):
        assert_close(pools[4].run(materialised, tmp_path / str(size), flags(size))[0], expected, atol=0, rtol=0)
