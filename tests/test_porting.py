"""The guide's script trains as one process does, and no line of it can be forgotten in silence."""

import contextlib
import itertools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun
from models import whole_state
from torch.testing import assert_close

GUIDE = Path(__file__).parents[1] / "docs/porting.md"
LINES = "".join(re.findall(r"^```diff\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)).splitlines()
#: Runs of lines that are changed, and runs that are not, take turns.
RUNS = [list(run) for _, run in itertools.groupby(LINES, lambda line: line.startswith(("+", "-")))]
CHANGES = [run for run in RUNS if run[0].startswith(("+", "-"))]

#: These changes choose the model. Without one, the script must still train that other model as one process does.
RECIPE = ("mc.MoE(", '"down_proj"', "| mc.Experts")
#: For a part of each other change, this has what an error must say if the change is left out.
REMEDIES = {
    "import moe_comm": "'mc' is not defined",
    "mc.parallelize": "parallelize",
    "mc.GradScaler": "GradScaler",
    "step % 4 == 3:": "[Ee]very rank|[Aa]ll ranks",
    "mc.aux_loss": "aux_loss",
    "mc.clip_grad_norm_": "clip_grad_norm_",
    "mc.update_routers": "update_routers",
    "mc.save_checkpoint": "save_checkpoint",
}


def changes_with(part):
    return [change for change in CHANGES if any(part in line for line in change if line.startswith("+"))]


def script(left_out=None):
    undone = changes_with(left_out) if left_out else []
    return "\n".join(line[1:] for run in RUNS for line in run if not line.startswith("+" if run in undone else "-"))


def run(text, folder):
    """Returns the script's names, or the message of its error."""
    names = {}
    torch.set_default_dtype(torch.float64)  # Adam would blow up the rounding errors of fp32.
    with (
        contextlib.chdir(folder),
        as_under_torchrun(),
        mock.patch.dict("os.environ", MOE_COMM_SAVE_WAIT="0.2"),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
    ):
        try:
            exec(compile(text, GUIDE.name, "exec"), names)
        except (NameError, RuntimeError, ValueError) as error:
            return str(error)
    return names


def outcome(text, folder):
    """Returns the trained weights, or the messages of the ranks that failed."""
    result = run(text, folder)
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, result if isinstance(result, str) else None)
    return [message for message in by_rank if message] or {
        name: tensor.tolist() for name, tensor in whole_state(result["raw_model"]).items()
    }


def weights(pool, text, folder):
    result = pool.run(outcome, text, folder)[0]
    assert isinstance(result, dict), result
    return result


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(torch.tensor(found[name]), torch.tensor(expected[name]), atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def right_result(pools, tmp_path_factory):
    return weights(pools[1], script(), tmp_path_factory.mktemp("alone"))


def test_each_change_is_tried():
    assert sorted(change for part in (*RECIPE, *REMEDIES) for change in changes_with(part)) == sorted(CHANGES)


def test_the_script_trains_as_one_process_does(two_ranks, tmp_path, right_result):
    assert_same(weights(two_ranks, script(), tmp_path), right_result)


def test_the_dense_script_runs(two_ranks, tmp_path):
    dense = "\n".join(line[1:] for line in LINES if not line.startswith("+"))
    assert "h.0.mlp.c_proj.weight" in weights(two_ranks, dense, tmp_path)


@pytest.mark.parametrize("part", RECIPE)
def test_another_recipe_trains_as_one_process_does(pools, tmp_path, part):
    assert_same(weights(pools[2], script(part), tmp_path), weights(pools[1], script(part), tmp_path))


@pytest.mark.parametrize("part", REMEDIES)
def test_a_forgotten_line_gives_the_right_result_or_names_its_remedy(two_ranks, tmp_path, right_result, part):
    result = two_ranks.run(outcome, script(part), tmp_path)[0]
    if isinstance(result, dict):
        assert_same(result, right_result)
    else:
        assert all(re.search(REMEDIES[part], message) for message in result), result
