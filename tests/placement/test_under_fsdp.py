"""Placements under FSDP, whose parameters then have the experts in another order than their state dicts."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import thorough
from models import Model, batch, optimizer_for, train, whole, whole_state
from ranks import topology
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.testing import assert_close

import moe_comm as mc
from moe_comm._util.dtensors import gathered
from moe_comm.parallel.counting import count_parameters

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
# None of these is its own inverse, so a tensor that is reordered the wrong way, or twice, is noticed.
SHUFFLED, OTHER = [[7, 0, 2, 5], [1, 3, 4, 6]], [[1, 2, 6, 7], [0, 3, 4, 5]]
REDUNDANT, OTHER_REDUNDANT = [[0, 1, 3, 4, 6], [0, 2, 3, 5, 7]], [[1, 2, 5, 6, 7], [0, 3, 4, 5, 7]]
STACK = "blocks.1.moe.experts.down_proj"


def placement(expert_map):
    return expert_map and mc.Placement({"blocks.1.moe": expert_map})


def build(expert_map=None, expert_parallel=2, data_parallel="fsdp", seed=0, num_experts=8, modules=False, **options):
    model = Model(seed, modules, num_experts, **options.pop("dispatch", {}))
    ranks = topology(expert_parallel)
    return mc.parallelize(model, ranks, data_parallel=data_parallel, placement=placement(expert_map), **options)


def trains_moves_and_resumes(folder, first, second, **options):
    experts = options.get("num_experts", 8)
    alone = Model(num_experts=experts)
    expected = train(alone, optimizer_for(alone), range(5), alone=True)
    model = build(first, **options)
    optimizer = optimizer_for(model)
    assert count_parameters(model) == count_parameters(alone)
    curve = [train(model, optimizer, [0])]
    before, values = model.state_dict(), whole_state(model)
    model.eval()
    with torch.no_grad():
        model(batch(0, 0)[0])  # This may leave the experts gathered.
    model.train()
    mc.move_experts(model, placement(second), optimizer)
    assert_close(whole_state(model), values, rtol=0, atol=0)
    assert_close(before[STACK].full_tensor(), values[STACK], rtol=0, atol=0)
    curve.append(train(model, optimizer, [1]))
    mc.save_checkpoint(folder, model, optimizer, background=True)

    plain = {"num_experts": experts}
    layouts = [plain | {"expert_parallel": 1}, plain | {"data_parallel": "ddp"}, options | {"expert_map": first}]
    for step, layout in enumerate(layouts, 2):
        model = build(seed=step, **layout)
        mc.load_checkpoint(folder, model, optimizer := optimizer_for(model))
        curve.append(train(model, optimizer, [step]))
        mc.save_checkpoint(folder, model, optimizer)
    assert_close(torch.cat(curve), expected, **CLOSE)
    assert_close(whole_state(model), alone.state_dict(), **CLOSE)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (SHUFFLED, OTHER, {"reshard_after_forward": False}),
        (REDUNDANT, OTHER_REDUNDANT, {}),
        (None, [[4, 1], [0, 3], [2], []], {"expert_parallel": 4, "num_experts": 5}),
        *thorough(
            (None, SHUFFLED, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}),
            (SHUFFLED, None, {"dispatch": {"rebalance": True}}),
            ([[4, 0, 2], [1, 3]], [[1, 2, 3], [0, 4]], {"num_experts": 5}),
            ([[4, 0, 2], [1, 3, 4]], [[1, 2, 3], [0, 1, 4]], {"num_experts": 5}),
            ([[5, 0, 2], [1, 3, 4]], [[1, 2, 4], [0, 3, 5]], {"num_experts": 6}),
        ),
    ],
)
def test_training_follows_one_process_through_moves_and_checkpoints(four_ranks, tmp_path, first, second, options):
    four_ranks.run(trains_moves_and_resumes, tmp_path, first, second, **options)


def follows_one_process(expert_map, hybrid=False, muon=False, **options):
    def optimizer(model):
        return mc.Muon(mc.expert_parameters(model), lr=1e-3) if muon else optimizer_for(model)

    if hybrid:
        options["mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    alone, model = Model(modules=options.get("modules", False)), build(expert_map, **options)
    expected = train(alone, optimizer(alone), range(2), alone=True)
    assert_close(train(model, optimizer(model), range(2)), expected, **CLOSE)
    state = whole_state(model)
    assert_close(state, {key: alone.state_dict()[key] for key in state}, **CLOSE)


@pytest.mark.parametrize(
    ("expert_map", "options"),
    [(SHUFFLED, {"modules": True}), *thorough((SHUFFLED, {"hybrid": True}), (REDUNDANT, {"muon": True}))],
)
def test_other_ways_to_train_follow_one_process(four_ranks, expert_map, options):
    four_ranks.run(follows_one_process, expert_map, **options)


def materialized(expert_map):
    def init(module):
        if isinstance(module, mc.Experts):
            torch.nn.init.normal_(module.down_proj)

    with torch.device("meta"):
        model = Model()
    mc.parallelize(model, topology(2), data_parallel="fsdp", placement=placement(expert_map))
    return whole_state(mc.materialize(model, "cpu", init))


def one_seed_gives_one_model():
    for expert_map in (SHUFFLED, REDUNDANT):
        assert_close(materialized(expert_map), materialized(None), rtol=0, atol=0)


def test_a_model_from_the_meta_device_is_the_same_under_any_placement(four_ranks):
    four_ranks.run(one_seed_gives_one_model)


def state_dicts_pass_between(source, target):
    """The target's optimizer has never stepped."""
    saved, loaded = build(source), build(target, seed=1)
    optimizers = optimizer_for(saved), optimizer_for(loaded)
    train(saved, optimizers[0], [0])
    loaded.load_state_dict(saved.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    assert_close(train(loaded, optimizers[1], [1]), train(saved, optimizers[0], [1]), **CLOSE)
    assert_close(whole_state(loaded), whole_state(saved), **CLOSE)


@pytest.mark.parametrize(
    ("source", "target"), [(None, SHUFFLED), (SHUFFLED, None), *thorough((SHUFFLED, REDUNDANT), (REDUNDANT, OTHER))]
)
def test_state_dicts_load_under_another_placement(four_ranks, source, target):
    four_ranks.run(state_dicts_pass_between, source, target)


def files_of_each_rank(folder):
    saved, loaded = build(SHUFFLED), build(OTHER, seed=1)
    torch.save(saved.state_dict(), folder / f"{dist.get_rank()}.pt")
    loaded.load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt"))
    assert_close(whole_state(loaded), Model().state_dict())
    with pytest.raises(RuntimeError, match="holds only the experts of another rank"):
        loaded.load_state_dict(torch.load(folder / f"{dist.get_rank() ^ 2}.pt"))


def test_each_ranks_own_file_loads_under_another_placement(four_ranks, tmp_path):
    four_ranks.run(files_of_each_rank, tmp_path)


def torchs_recipe(folder, expert_map, **options):
    saved, loaded = build(OTHER), build(expert_map, seed=1)
    saved, loaded = (saved, optimizer_for(saved)), (loaded, optimizer_for(loaded))
    train(*saved, [0])
    if options:
        state = copy.deepcopy(get_state_dict(*saved, options=StateDictOptions(full_state_dict=True)))
    else:
        dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder)
        state = get_state_dict(*loaded)
        dcp.load(dict(zip("mo", state, strict=True)), checkpoint_id=folder)
    set_state_dict(*loaded, model_state_dict=state[0], optim_state_dict=state[1], options=StateDictOptions(**options))
    assert_close(train(*loaded, [1]), train(*saved, [1]), **CLOSE)
    assert_close(whole_state(loaded[0]), whole_state(saved[0]), **CLOSE)


@pytest.mark.parametrize(
    ("expert_map", "options"),
    [
        (SHUFFLED, {}),
        (SHUFFLED, {"full_state_dict": True, "broadcast_from_rank0": True}),
        *thorough((SHUFFLED, {"full_state_dict": True}), (REDUNDANT, {}), (REDUNDANT, {"full_state_dict": True})),
    ],
)
def test_torchs_state_dict_recipe_resumes(four_ranks, tmp_path, expert_map, options):
    four_ranks.run(torchs_recipe, tmp_path, expert_map, **options)


def partial_loads_leave_the_rest():
    model, new = build(SHUFFLED), Model(seed=1).state_dict()
    expected = whole_state(model)
    for broadcasts in (False, True):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts, strict=False)
        for key in ("head.weight", STACK):
            expected[key] = new[key] + broadcasts
            set_model_state_dict(model, {key: expected[key].clone()}, options=options)
            assert_close(whole_state(model), expected, rtol=0, atol=0)
    model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()})
    model.load_state_dict(dict(model.named_parameters()), strict=False)
    assert_close(whole_state(model), expected, rtol=0, atol=0)
    model.load_state_dict({STACK: new[STACK]}, strict=False)
    assert_close(whole_state(model)[STACK], new[STACK], rtol=0, atol=0)


def test_a_load_of_some_tensors_leaves_the_other_experts_in_place(four_ranks):
    four_ranks.run(partial_loads_leave_the_rest)


def copies_of_parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def never_mixes_the_two_orders(folder):
    model, average = build(SHUFFLED), build(SHUFFLED)
    train(model, optimizer := optimizer_for(model), [0])
    copies = copies_of_parameters(model)
    get_state_dict(model, optimizer)
    with pytest.raises(ValueError, match="does not show in which order it has the experts"):
        model.load_state_dict(copies, strict=False)
    with pytest.raises(ValueError, match="does not show in which order it has the experts"):
        set_model_state_dict(model, dict(copies), options=StateDictOptions(strict=False))
    with pytest.raises((RuntimeError, ValueError, AssertionError), match=r"(?i)mesh"):
        model.state_dict()[STACK].lerp_(copies[STACK], 0.5)

    mc.save_checkpoint(folder, model, extra={"copies": copies, "state": model.state_dict(), "average": average})
    loaded = mc.load_checkpoint(folder, model, extra={"copies": copies_of_parameters(average)})
    assert_close(loaded["copies"][STACK].to_local(), copies[STACK].to_local())

    mc.move_experts(model, placement(OTHER), optimizer)
    assert average.blocks["1"].moe.experts.local_experts == OTHER[dist.get_rank() % 2]
    assert_close(whole_state(average), Model().state_dict())
    with pytest.raises(mc.CheckpointError, match=r"extra\['copies'\] is not loaded"):
        mc.load_checkpoint(folder, model, extra={"copies": copies})
    with pytest.warns(UserWarning, match=r"extra\['copies'\] is not loaded"):
        loaded = mc.load_checkpoint(folder, model, extra={"state": model.state_dict(), "average": average})
    assert_close(loaded["state"][STACK].full_tensor(), whole_state(model)[STACK])
    assert_close(whole_state(average), Model().state_dict())

    mc.save_checkpoint(folder, unplaced := build(), extra={"copies": copies_of_parameters(unplaced)})
    with pytest.raises(mc.CheckpointError, match=r"extra\['copies'\] is not loaded"):
        mc.load_checkpoint(folder, model, extra={"copies": copies})
    mc.move_experts(model, None, optimizer)
    assert_close(average.get_parameter(STACK).full_tensor(), Model().get_parameter(STACK))


def test_copies_of_parameters_are_never_taken_for_a_state_dict(four_ranks, tmp_path):
    four_ranks.run(never_mixes_the_two_orders, tmp_path)


def gathers_only_in_the_usual_order():
    model, alone = build(SHUFFLED), Model()
    for each in (model, alone):
        each(batch(0, 0)[0]).sum().backward()
    placed = model.get_parameter(STACK)
    for tensor in (placed, placed.data, placed.detach(), placed.grad, placed.detach().bfloat16()):
        with pytest.raises(RuntimeError, match=r"call full_tensor\(\) on its entry in state_dict"):
            tensor.full_tensor()
    assert_close(model.state_dict()[STACK].double().full_tensor(), alone.state_dict()[STACK].double())

    name = STACK.replace("1", "0")
    unplaced, expected = model.get_parameter(name), alone.get_parameter(name)
    for tensor in (unplaced, unplaced.data, model.state_dict()[name]):
        assert_close(tensor.full_tensor(), expected)
    assert_close(unplaced.grad.full_tensor(), expected.grad, **CLOSE)

    del model, placed
    assert_close(unplaced.detach().clone().full_tensor(), expected)


def test_full_tensor_never_gives_the_order_of_the_ranks(four_ranks):
    four_ranks.run(gathers_only_in_the_usual_order)


def keeps_one_layer_contiguous(folder):
    def placed(seed):
        maps = {"blocks.0.moe": [[0, 1, 2, 3], [4, 5, 6, 7]], "blocks.1.moe": SHUFFLED}
        model = mc.parallelize(Model(seed), topology(2), data_parallel="fsdp", placement=mc.Placement(maps))
        return model, optimizer_for(model)

    saved, loaded = placed(0), placed(1)
    casts = {key: whole(value.double()).float() for key, value in saved[0].state_dict().items()}
    assert_close(casts, Model().state_dict())
    train(*saved, [0])
    mc.save_checkpoint(folder, *saved)
    mc.load_checkpoint(folder, *loaded)
    assert_close(train(*loaded, [1, 2]), train(*saved, [1, 2]))


def test_a_layer_that_a_placement_leaves_contiguous_is_cast_gathered_and_resumed(four_ranks, tmp_path):
    four_ranks.run(keeps_one_layer_contiguous, tmp_path)


def new_optimizer_loads():
    saved, loaded = build(), build(SHUFFLED)
    train(saved, optimizer := optimizer_for(saved), [0])
    state = optimizer.state_dict()
    clones = {key: {name: value.clone() for name, value in each.items()} for key, each in state["state"].items()}
    with pytest.raises(ValueError, match="AdamW's exp_avg does not show in which order it has the experts"):
        optimizer_for(loaded).load_state_dict(state | {"state": clones})

    doubles = mc.parallelize(Model().double(), topology(2), data_parallel="fsdp", placement=placement(SHUFFLED))
    cast = optimizer_for(doubles)
    cast.load_state_dict(state)  # Torch casts the state to the parameters' dtype, which makes copies.
    for key, each in cast.state_dict()["state"].items():
        assert_close(each["exp_avg"].full_tensor().float(), state["state"][key]["exp_avg"].full_tensor())
    in_slots = cast.state[doubles.get_parameter(STACK)]["exp_avg"]
    by_number = optimizer.state_dict()["state"][[name for name, _ in saved.named_parameters()].index(STACK)]["exp_avg"]
    assert_close(gathered(in_slots).float(), by_number.full_tensor()[sorted(SHUFFLED[0]) + SHUFFLED[1]])


def test_an_optimizer_that_has_never_stepped_reorders_its_state_or_refuses_it(four_ranks):
    four_ranks.run(new_optimizer_loads)


def second_model_has_only_loaded_its_optimizer():
    saved = build()
    train(saved, optimizer := optimizer_for(saved), [0])
    state = optimizer.state_dict()
    clones = {key: {name: value.clone() for name, value in each.items()} for key, each in state["state"].items()}
    actor, critic = build(), build()
    critic.load_state_dict(saved.state_dict())
    (resumed := optimizer_for(critic)).load_state_dict(state | {"state": clones})
    mc.move_experts(actor, placement(SHUFFLED), optimizer_for(actor))
    train(saved, optimizer, [1]), train(critic, resumed, [1])
    assert_close(whole_state(critic), whole_state(saved))


def test_a_second_model_never_moves_away_from_the_state_that_its_optimizer_has_loaded(four_ranks):
    four_ranks.run(second_model_has_only_loaded_its_optimizer)


def refuses_before_anything_moves(folder):
    model = build(SHUFFLED)
    optimizer, expected = optimizer_for(model), whole_state(model)
    with pytest.raises(ValueError, match=r"cannot change that to \[5, 5\]: make the placement with --spare-slots 0"):
        mc.move_experts(model, placement(REDUNDANT), optimizer)
    if dist.get_rank() == 1:
        optimizer.state[model.get_parameter(STACK)]["blocks"] = torch.ones(7)
    with pytest.raises(ValueError, match="AdamW's blocks is not sharded as FSDP shards the parameter"):
        mc.move_experts(model, None, optimizer)
    if dist.get_rank() == 0:
        placement(OTHER).save(folder / "0.json")
    with pytest.raises(ValueError, match=r"[1-3]\.json"):
        mc.move_experts(model, folder / f"{dist.get_rank()}.json", None)
    model.set_requires_gradient_sync(False)
    model(batch(0, 0)[0]).sum().backward()
    with pytest.raises(ValueError, match="FSDP still holds gradients that it has not reduced"):
        mc.move_experts(model, None, None)
    assert_close(whole_state(model), expected, rtol=0, atol=0)

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    # In the first, torch's copy of one expert would fill both slots. In the second, it would fit on one rank only.
    for expert_map, experts in (([[0, 1], [2, 0], [1, 3], [2, 3]], 4), ([[4, 0, 2], [1, 3, 4]], 5)):
        redundant = build(expert_map, len(expert_map), num_experts=experts)
        state = Model(seed=1, num_experts=experts).state_dict() if dist.get_rank() == 0 else {}
        with pytest.raises(ValueError, match="redundant experts, which broadcast_from_rank0 cannot fill"):
            set_model_state_dict(redundant, state, options=options)
        assert_close(whole_state(redundant), Model(num_experts=experts).state_dict(), rtol=0, atol=0)

    odd = mc.MoE(mc.TopKRouter(5, 4, 2), mc.Experts(5, 3, 4))
    with pytest.raises(ValueError, match=r"has redundant experts, so FSDP must cut .* --spare-slots 0"):
        mc.parallelize(odd, topology(2), data_parallel="fsdp", placement=mc.Placement({"": [[0, 1, 2], [0, 1, 3]]}))
    assert len(odd.experts.down_proj) == 4


def test_what_fsdp_cannot_do_is_refused_on_all_ranks(four_ranks, tmp_path):
    four_ranks.run(refuses_before_anything_moves, tmp_path)


def moves_experts_that_do_not_divide_among_replicas():
    def layer():
        torch.manual_seed(0)
        return mc.MoE(mc.TopKRouter(5, 6, 2), mc.Experts(5, 3, 6, activation="relu"))

    alone, model, x = layer(), mc.parallelize(layer(), topology(2), data_parallel="fsdp"), torch.randn(9, 5)
    alone(x).sum().backward(), model(x).sum().backward()
    mc.move_experts(model, mc.Placement({"": [[5, 0, 3], [1, 2, 4]]}), None)
    alone(x).sum().backward(), model(x).sum().backward()
    for each in (alone, model):
        torch.optim.SGD(each.parameters(), lr=0.1, foreach=False).step()
    assert_close(model(x), alone(x))


def test_gradients_move_with_their_experts_also_in_padded_shards(four_ranks):
    four_ranks.run(moves_experts_that_do_not_divide_among_replicas)
