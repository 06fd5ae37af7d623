"""The library's own objects in checkpoints of earlier releases, whose pickles name modules that have since moved."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from helpers import Noted, small_layer
from torch import nn

import moe_comm as mc
from moe_comm.checkpoint import pickling, placeholders

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.fixture(params=[1, 2])
def extra(request):
    if request.param == 2:
        return mc.load_checkpoint(SAMPLES / "checkpoint-2-objects", Noted(), weights_only=False)
    first, second = (SAMPLES / f"checkpoint-1-{name}" for name in ("objects", "topology"))
    return mc.load_checkpoint(first, nn.Linear(1, 1), weights_only=False) | mc.load_checkpoint(
        second, nn.Linear(1, 1), weights_only=False
    )


def test_values_of_each_release_load(extra):
    assert extra["placement"] == mc.Placement({"moe": [[0, 1], [0, 2]]})
    assert extra["dispatch"] == mc.DispatchConfig(chunks=2)
    assert extra["links"] == mc.LinkProfile.preset()
    assert extra["reduction"] == mc.collectives.ReductionConfig(algorithm="ring")
    assert extra["price"] == mc.collectives.price("all_reduce", "ring", 1e6, [2], extra["links"])
    assert extra["routing"].expert_ids.tolist() == [[1]]
    assert (type(extra["scalers"][0]), extra["scalers"][0].get_scale()) == (mc.GradScaler, 8)
    assert type(extra["error"]) is mc.CheckpointError


def test_an_old_topology_and_config_still_run_a_layer(extra):
    topology, x = extra["topology"], torch.randn(9, 16)
    assert (topology.world_size, topology.expert_parallel, topology.links) == (1, 1, mc.LinkProfile.preset())
    layer = small_layer()
    expected = layer(x)
    torch.testing.assert_close(mc.parallelize(layer, topology, dispatch=extra["dispatch"])(x), expected)


def test_functions_objects_and_a_modules_extra_state_load():
    model = Noted()
    extra = mc.load_checkpoint(SAMPLES / "checkpoint-2-objects", model, weights_only=False)
    assert model.note == mc.Placement({"moe": [[1], [0]]})
    assert extra["functions"] == [mc.aux_loss, mc.clip_grad_norm_, mc.collectives.price]
    assert (extra["series"].path, extra["series"].keep) == (Path("/runs/a"), 2)
    assert (type(extra["dispatcher"]), extra["dispatcher"].local_experts) == (mc.Dispatcher, range(2))


def test_a_name_that_several_modules_have_goes_by_the_path_and_is_never_guessed(monkeypatch):
    def load(module, name):
        return pickling._Unpickler(io.BytesIO(f"c{module}\n{name}\n.".encode())).load()

    monkeypatch.setattr(
        pickling, "_modules_by_name", lambda: {"Entry": ["moe_comm.tools.other", placeholders.__name__]}
    )
    assert (
        load("moe_comm.gone.placeholders", "Entry") is load("moe_comm.checkpoint.gone", "Entry") is placeholders.Entry
    )
    for name in ("Entry", "Nothing"):
        with pytest.raises(pickle.UnpicklingError, match=f"holds moe_comm.gone.{name}, which this release does not"):
            load("moe_comm.gone", name)
    with pytest.raises(ModuleNotFoundError, match="a_users_module"):
        load("a_users_module", "Entry")
