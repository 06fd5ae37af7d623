"""A load runs no code from a checkpoint, wherever in it that code stands, unless the caller allows it."""

import argparse
import collections
import datetime
import io
import pathlib
import pickle
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from helpers import Noted, Touches, small_layer
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.checkpoint.comparing import same
from moe_comm.checkpoint.pickling import pickled, unpickled

SAMPLES = pathlib.Path(__file__).parent.parent / "samples"


class NotedLinear(Noted, nn.Linear):
    pass


def run(seed):
    torch.manual_seed(seed)
    model, average = NotedLinear(2, 2), nn.Sequential(small_layer(), Noted())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1 + seed)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer, {"average": average, "scheduler": lr_scheduler.StepLR(optimizer, 1 + seed)}


PLACES = {
    "extra": lambda model, optimizer, extra, value: extra.update(note=[value]),
    "the model's extra state": lambda model, optimizer, extra, value: setattr(model, "note", value),
    "a module in extra": lambda model, optimizer, extra, value: setattr(extra["average"][1], "note", value),
    "a scheduler": lambda model, optimizer, extra, value: setattr(extra["scheduler"], "note", value),
    "settings": lambda model, optimizer, extra, value: optimizer.param_groups[0].update(note=value),
    "a parameter's state": lambda model, optimizer, extra, value: optimizer.state[model.bias].update(note=value),
    "shared state": lambda model, optimizer, extra, value: optimizer.state.update(note={"inner": value}),
}


def snapshot(model, optimizer, extra):
    return pickled([each.state_dict() for each in (model, optimizer, *extra.values())])


@pytest.mark.parametrize("place", PLACES)
def test_the_save_warns_the_load_refuses_and_permission_loads(tmp_path, place):
    model, optimizer, extra = run(0)
    PLACES[place](model, optimizer, extra, Touches(marker := tmp_path / "marker"))
    series = mc.Checkpoints(tmp_path / "run", background=False)
    with pytest.warns(UserWarning, match="a load will refuse it.*weights_only=False"):
        series.save(1, model, optimizer, extra=extra)
    marker.unlink()
    other = run(1)
    before = snapshot(*other)
    with pytest.raises(mc.CheckpointError, match=r"could run code.*weights_only=False"):
        series.resume(*other[:2], extra=other[2])
    assert not marker.exists()
    assert same(*(unpickled(each, weights_only=True) for each in (snapshot(*other), before)))
    assert series.resume(*other[:2], extra=other[2], weights_only=False) == 1
    assert marker.exists()
    assert_close(other[0].weight, model.weight)


def test_a_class_that_torch_was_told_is_safe_loads_and_stays_safe(tmp_path):
    with torch.serialization.safe_globals([argparse.Action]), warnings.catch_warnings(action="error"):
        value = [argparse.Action(["-a"], "a"), np.arange(3)]
        before = set(torch.serialization.get_safe_globals())
        mc.save_checkpoint(tmp_path, nn.Identity(), extra={"value": value})
        assert mc.load_checkpoint(tmp_path, nn.Identity())["value"][0].dest == "a"
        assert set(torch.serialization.get_safe_globals()) == before
    with pytest.raises(mc.CheckpointError, match=r"argparse\.Action.*weights_only=False.*add_safe_globals"):
        mc.load_checkpoint(tmp_path, nn.Identity())


PLAIN = [
    *(b"", b"\xff", 2**100, 1j, {1}, frozenset("ab"), range(3), slice(1), pathlib.Path("/a"), torch.__version__),
    *(collections.deque([1.0], 3), collections.defaultdict(list, a=[1]), argparse.Namespace(rate=0.1)),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), torch.bfloat16, torch.device("cpu"), torch.Size([1])),
    *(np.float32(2), np.bool_(True), np.arange(6.0).reshape(2, 3).T, np.array(["a"]), np.dtype("int16")),
    *(random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state, torch.get_rng_state()),
    *(mc.Placement({"": [[0]]}), mc.DispatchConfig(wire_dtype=torch.bfloat16), mc.LinkProfile.preset()),
    mc.collectives.ReductionConfig(algorithm="ring"),
]


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: type(value).__name__)
def test_plain_values_need_no_permission(value):
    loaded = unpickled(pickled(value), weights_only=True)
    assert same(loaded, value) or loaded == value


def test_random_generators_need_no_permission():
    generators = [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
    generators += [np.random.Generator(np.random.Philox(1)), torch.Generator().manual_seed(1)]
    *loaded, of_torch = unpickled(pickled(generators), weights_only=True)
    assert [each.random() for each in loaded] == [each.random() for each in generators[:-1]]
    assert torch.equal(of_torch.get_state(), generators[-1].get_state())


def test_the_state_of_torchs_optimizers_and_schedulers_needs_no_permission(tmp_path):
    model = nn.Linear(2, 2, bias=False)

    def step(optimizer):
        optimizer.step(lambda: (loss := model.weight.square().sum(), loss.backward())[0])

    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    with warnings.catch_warnings(action="error"):
        for kind in set(kinds) - {torch.optim.Optimizer, torch.optim.SparseAdam}:
            step(optimizer := kind(model.parameters(), lr=np.float64(0.01)))
            mc.save_checkpoint(tmp_path, model, optimizer)
            mc.load_checkpoint(tmp_path, model, loaded := kind(model.parameters()))
            assert loaded.param_groups[0]["lr"] == 0.01
            assert loaded.state[model.weight].keys() == optimizer.state[model.weight].keys()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2)]
    for scheduler in (
        lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step)),
        lr_scheduler.MultiStepLR(optimizer, [1, 2]),
        lr_scheduler.SequentialLR(optimizer, parts, [2]),
        lr_scheduler.ChainedScheduler(parts),
        lr_scheduler.ReduceLROnPlateau(optimizer),
        lr_scheduler.CyclicLR(optimizer, 0.1, 1),
        lr_scheduler.OneCycleLR(optimizer, 1, 10),
        swa_utils.SWALR(optimizer, 0.1),
    ):
        with warnings.catch_warnings(action="error"):
            mc.save_checkpoint(tmp_path, model, optimizer, extra={"scheduler": scheduler})
        mc.load_checkpoint(tmp_path, model, optimizer, extra={"scheduler": scheduler})


@pytest.fixture
def unsealed(tmp_path):
    """A copy of a checkpoint of version 1, whose metadata has no checksum that would give an edit away."""
    return shutil.copytree(SAMPLES / "checkpoint-1-objects", tmp_path / "copy")


def test_code_in_the_metadata_never_runs(unsealed, tmp_path):
    (unsealed / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "marker")))
    with pytest.raises(mc.CheckpointError, match="could run code"):
        mc.load_checkpoint(unsealed, nn.Linear(1, 1), weights_only=False)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("prefix", ["../copy/", "{folder}/", "file://{folder}/"])
def test_the_metadata_cannot_name_a_file_outside_its_folder(unsealed, prefix):
    metadata = pickle.loads((unsealed / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = prefix.format(folder=unsealed) + place.relative_path
    (unsealed / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(mc.CheckpointError, match="outside its folder"):
        mc.load_checkpoint(unsealed, nn.Linear(1, 1), weights_only=False)


def test_code_in_place_of_a_tensor_never_runs(unsealed, tmp_path):
    metadata = pickle.loads((unsealed / ".metadata").read_bytes())
    torch.save(Touches(tmp_path / "marker"), buffer := io.BytesIO())
    place = next(place for index, place in metadata.storage_data.items() if index.fqn == "format")
    with (unsealed / place.relative_path).open("ab") as file:
        place.offset, place.length = file.tell(), file.write(buffer.getvalue())
    (unsealed / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(mc.CheckpointError, match="could not read"):
        mc.load_checkpoint(unsealed, nn.Linear(1, 1))
    assert not (tmp_path / "marker").exists()


def test_an_old_checkpoint_with_objects_names_the_argument():
    with pytest.raises(mc.CheckpointError, match="weights_only=False"):
        mc.load_checkpoint(SAMPLES / "checkpoint-1-topology", nn.Linear(1, 1))
