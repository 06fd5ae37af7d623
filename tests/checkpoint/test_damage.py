"""No damaged checkpoint loads, and no refused load changes anything."""

import pickle
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import small_layer
from models import Model, optimizer_for, train, whole_state
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.checkpoint import checksums

SAMPLES = Path(__file__).parents[1] / "samples"


def save_run(path, seed=0):
    model = mc.parallelize(Model(seed), topology())
    train(model, optimizer := optimizer_for(model), range(1))
    with mock.patch.object(checksums, "_BLOCK", 5000):
        mc.save_checkpoint(path, model, optimizer, extra={"step": 1})
    return whole_state(model)


def damaged(content, luck):
    at = luck.choice([luck.randrange(len(content)), luck.randrange(100), len(content) - 1 - luck.randrange(100)])
    flipped = content[:at] + bytes([content[at] ^ 1 << luck.randrange(8)]) + content[at + 1 :]
    return flipped if luck.random() < 0.75 else content[:at]


def test_a_thousand_flips_and_truncations_are_refused_by_name_before_any_unpickling(two_ranks, tmp_path):
    saved = two_ranks.run(save_run, tmp_path)[0]
    files, luck, model = sorted(file for file in tmp_path.rglob("*") if file.is_file()), random.Random(0), Model(1)
    assert len(files) == 3
    optimizer = optimizer_for(model)
    with mock.patch.object(pickle, "loads") as loads, mock.patch.object(torch, "load") as load:
        for _ in range(1000):
            content = (file := luck.choice(files)).read_bytes()
            file.write_bytes(damaged(content, luck))
            with pytest.raises(mc.CheckpointError, match=f"{file.name} is (truncated|damaged)"):
                mc.load_checkpoint(tmp_path, model, optimizer)
            file.write_bytes(content)
    assert (loads.called, load.called, len(optimizer.state)) == (False, False, 0)
    assert_close(model.state_dict(), Model(1).state_dict(), rtol=0, atol=0)
    mc.load_checkpoint(tmp_path, model, optimizer)
    assert_close(dict(model.state_dict()), saved, rtol=0, atol=0)


def test_one_that_has_lost_its_checksums_does_not_pass_for_version_1(tmp_path):
    mc.save_checkpoint(tmp_path, Model())
    dcp.load(state := {"model.head.bias": torch.zeros(24)}, checkpoint_id=tmp_path, no_dist=True)
    assert_close(state["model.head.bias"], Model().head.bias)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(dcp.FileSystemReader(tmp_path).read_metadata()))
    with pytest.raises(mc.CheckpointError, match="metadata has lost its checksums"):
        mc.load_checkpoint(tmp_path, Model())


def test_a_flipped_weight_in_version_1_is_refused_too(tmp_path):
    shutil.copytree(SAMPLES / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    layer = small_layer(num_experts=2, top_k=1, hidden=2, router={"bias_update_rate": 0.1})
    before, file = {k: v.clone() for k, v in layer.state_dict().items()}, next(tmp_path.rglob("__1_0.distcp"))
    file.write_bytes(file.read_bytes().replace(*(torch.tensor([40.0, n]).numpy().tobytes() for n in (41, 43))))
    with pytest.raises(mc.CheckpointError, match=r"__1_0\.distcp is damaged"):
        mc.load_checkpoint(tmp_path, layer)
    assert_close(dict(layer.state_dict()), before)


def blocks_read(paths, message=None):
    model = mc.parallelize(Model(2), topology())
    before = whole_state(model)
    with mock.patch.object(checksums, "_check_block", wraps=checksums._check_block) as check:
        if message is None:
            mc.load_checkpoint(paths[dist.get_rank()], model)
        else:
            with pytest.raises(mc.CheckpointError, match=message):
                mc.load_checkpoint(paths[dist.get_rank()], model)
            assert_close(whole_state(model), before, rtol=0, atol=0)
    return {(call.args[0].name, call.args[1]) for call in check.call_args_list}


def test_ranks_share_the_reading_of_one_save_but_not_that_of_its_copies(two_ranks, tmp_path):
    one, copy, other = (tmp_path / name for name in ("one", "copy", "other"))
    two_ranks.run(save_run, one), two_ranks.run(save_run, other, 1), shutil.copytree(one, copy)
    first, second = two_ranks.run(blocks_read, [one, one])
    assert first.isdisjoint(second)
    assert abs(len(first) - len(second)) <= 1
    assert two_ranks.run(blocks_read, [one, copy]) == [first | second] * 2
    two_ranks.run(blocks_read, [one, other], "the same save, but rank 0 has the one in .*one, and rank 1 another in")
    file = next(copy.rglob("__0_0.distcp"))
    file.write_bytes(b"x" + file.read_bytes()[1:])
    two_ranks.run(blocks_read, [one, copy], r"copy/.*__0_0\.distcp is damaged: bytes 0 to 5,000")


class Gone:
    pass


def test_a_value_that_no_longer_loads_changes_nothing(tmp_path, monkeypatch):
    mc.save_checkpoint(tmp_path, Model(), extra={"gone": Gone()})
    monkeypatch.delitem(globals(), "Gone")
    with pytest.raises(mc.CheckpointError, match=r"extra\['gone'\] .* cannot be loaded"):
        mc.load_checkpoint(tmp_path, model := Model(1))
    assert_close(model.state_dict(), Model(1).state_dict())


@pytest.mark.parametrize("refuser", ["which AdamW lacks", "SGD cannot load", r"does not fit extra\['head'\]"])
def test_a_refusal_by_load_state_dict_leaves_the_model_and_the_optimizer_alone(tmp_path, refuser):
    train(model := Model(), optimizer := torch.optim.SGD(model.parameters(), 0.1, 0.9), range(1), parts=1, alone=True)
    mc.save_checkpoint(tmp_path, model, optimizer, extra={"head": torch.nn.Linear(2, 2)})
    model = Model(1)
    optimizer = (torch.optim.AdamW if "AdamW" in refuser else torch.optim.SGD)(model.parameters(), 0.5)
    if "SGD" in refuser:  # By the time of this hook, the optimizer has taken the saved state.
        optimizer.register_load_state_dict_post_hook(lambda _: int("no number"))
    with pytest.raises(mc.CheckpointError, match=refuser):
        mc.load_checkpoint(tmp_path, model, optimizer, extra={"head": torch.nn.Linear(2, 2, bias=False)})
    assert_close(model.state_dict(), Model(1).state_dict(), rtol=0, atol=0)
    assert (len(optimizer.state), optimizer.param_groups[0]["lr"]) == (0, 0.5)
