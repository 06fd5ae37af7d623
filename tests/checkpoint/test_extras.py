"""Whatever `extra` accepts comes back, under another layout too."""

import copy
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import small_layer, thorough
from models import Model, batch, optimizer_for, train, whole, whole_state
from ranks import topology
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import moe_comm as mc


def averaged(seed, modules, layout):
    model = Model(seed, modules)
    if layout is not None:
        mc.parallelize(model, topology(layout[0]), data_parallel=None if layout[1] == "ddp" else layout[1])
    if layout is None or layout[1] != "fsdp":
        return AveragedModel(mc.parallelize(model, topology(layout[0])) if layout and layout[1] else model)
    holder = AveragedModel(torch.nn.Identity())
    holder.module = model
    return holder


def from_layout_to_layout(path, modules):
    expected = Model(0, modules).state_dict()
    for number, layout in enumerate([(4, "ddp"), (2, "fsdp"), None, *thorough((4, "fsdp"), (2, None)), (4, "fsdp")]):
        average, model = averaged(number, modules, layout), torch.nn.Linear(1, 1)
        extra = {"average": average}
        if not modules:
            extra["nested"] = {"step": 7, "all": [getattr(average.module, "module", average.module).state_dict()]}
        if number:
            loaded = mc.load_checkpoint(path, model, extra=dict(extra))
            assert_close(state := whole_state(average.module), {key: expected[key] for key in state})
            assert average.n_averaged == 3
            if not modules:
                assert_close({key: whole(value) for key, value in loaded["nested"]["all"][0].items()}, dict(expected))
                assert loaded["nested"]["step"] == 7
        average.n_averaged.fill_(3)
        mc.save_checkpoint(path, model, extra=extra)


@pytest.mark.parametrize("modules", [False, True])
def test_an_averaged_copy_goes_from_layout_to_layout(four_ranks, tmp_path, modules):
    four_ranks.run(from_layout_to_layout, tmp_path, modules)
    loaded, expected = mc.load_checkpoint(tmp_path, torch.nn.Linear(1, 1)), Model(0, modules).state_dict()
    (average := AveragedModel(Model(1, modules))).load_state_dict(loaded["average"])
    assert_close(average.module.state_dict(), expected)
    assert_close(expected if modules else loaded["nested"]["all"][0], expected)
    for other, message in (
        (Model(1, modules, 4), "does not fit extra|module in extra lacks"),
        (torch.nn.Identity(), "lacks"),
    ):
        with pytest.raises(mc.CheckpointError, match=message):
            mc.load_checkpoint(tmp_path, torch.nn.Linear(1, 1), extra={"average": AveragedModel(other)})


def a_copy_trains_alike(how):
    layout, options = topology(2), {}
    if how == "in a pipeline":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
        layout = mc.Topology.from_mesh(mesh, expert="ep", pipeline="pp")
    elif how == "with a reduction":
        options["reduction"] = mc.collectives.ReductionConfig(algorithm="tree", wire_dtype=torch.bfloat16)
    model = mc.parallelize(Model(), layout, **options)
    train(model, optimizer_for(model), range(1), parts=8)
    model(batch(0, 0)[0]).sum().backward()
    model.zero_grad(), mc.update_routers(model)
    twin = copy.deepcopy(model)
    assert_close(*(train(own, optimizer_for(own), range(1), parts=8) for own in (twin, model)))
    assert_close(whole_state(twin), whole_state(model))


@pytest.mark.parametrize("how", ["plain", "in a pipeline", "with a reduction"])
def test_a_deep_copy_of_what_parallelize_returns(four_ranks, how):
    four_ranks.run(a_copy_trains_alike, how)


def refusals(path):
    model = mc.parallelize(Model(), topology(), data_parallel="fsdp")
    cases = {
        "Can't pickle|Can't get local": (lambda: 0) if dist.get_rank() else 0,
        "a sharded tensor inside an object": SimpleNamespace(weight=model.head.weight),
        "belongs in the list of optimizers": optimizer_for(model),
    }
    for message, value in cases.items():
        with pytest.raises(mc.CheckpointError, match=rf"extra\['odd'\] cannot be saved: .*({message})"):
            mc.save_checkpoint(path, model, extra={"odd": value})
    with torch.device("meta"), pytest.raises(mc.CheckpointError, match="no values to save"):
        mc.save_checkpoint(path, torch.nn.Linear(1, 1))
    (optimizer := optimizer_for(model)).state[model.head.weight]["factor"] = torch.ones(3)
    with pytest.raises(mc.CheckpointError, match=r"factor of head\.weight is not sharded as FSDP"):
        mc.save_checkpoint(path, model, optimizer)
    optimizer = optimizer_for(model := mc.parallelize(Model(), topology()))
    optimizer.state[mc.expert_parameters(model)[0]]["factors"] = [torch.ones(4, 3)] if dist.get_rank() else []
    with pytest.raises(ValueError, match=r"factors of shape \[4, 3\] cannot be split by expert"):
        mc.save_checkpoint(path, model, optimizer)
    assert not path.exists()


def test_what_could_not_be_loaded_is_refused_when_saving(two_ranks, tmp_path):
    two_ranks.run(refusals, tmp_path / "run")


def lists_in_two_stages(path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
    stage = torch.nn.ModuleDict({str(dist.get_rank() // 2): small_layer()})
    mc.parallelize(stage, mc.Topology.from_mesh(mesh, expert="ep", pipeline="pp"), data_parallel=None)
    with pytest.raises(mc.CheckpointError, match=r"two pipeline stages both have a sharded tensor at extra.'w'\[1\]"):
        mc.save_checkpoint(path, stage, extra={"w": list(stage.state_dict().values())})
    mc.save_checkpoint(path, stage, extra={"w": stage.state_dict()})
    assert_close(mc.load_checkpoint(path, stage)["w"], whole_state(stage))


def test_pipeline_stages_never_overwrite_each_others_tensors(four_ranks, tmp_path):
    four_ranks.run(lists_in_two_stages, tmp_path)


def test_an_optimizers_state_of_no_parameter_comes_back_and_a_loader_is_not_started(tmp_path):
    (optimizer := optimizer_for(model := torch.nn.Linear(1, 1))).state["steps"] = 3
    mc.save_checkpoint(tmp_path, model, optimizer, extra={"loader": {"position": 5}})
    loader = mock.MagicMock(spec=["__iter__", "state_dict", "load_state_dict"])
    mc.load_checkpoint(tmp_path, model, optimizer := optimizer_for(model), extra={"loader": loader})
    assert optimizer.state["steps"] == 3
    assert loader.mock_calls == [mock.call.load_state_dict({"position": 5})]


def plain_copies(path):
    model = mc.parallelize(Model(), topology())
    batch = torch.full((3, 5), float(dist.get_rank()))
    mc.save_checkpoint(path, model, extra={"copies": [p.detach() for p in model.parameters()], "batch": batch})
    with warnings.catch_warnings(action="error"):
        mc.load_checkpoint(path, model)
    moved, reason = mc.parallelize(Model(), topology(1)), r"extra\['copies'\] is not loaded.* other experts now"
    with pytest.raises(mc.CheckpointError, match=reason):
        mc.load_checkpoint(path, moved, extra={"copies": []})
    with pytest.warns(UserWarning, match=reason):
        loaded = mc.load_checkpoint(path, moved)
    assert_close(dict(loaded), {"batch": batch})
    with pytest.raises(mc.CheckpointError, match=reason):
        loaded["copies"]


def test_a_ranks_own_copies_of_its_experts_are_refused_under_another_layout(two_ranks, tmp_path):
    two_ranks.run(plain_copies, tmp_path)
