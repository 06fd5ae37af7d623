"""A load restores exactly what was saved, or refuses and changes nothing."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from models import Model, optimizer_for, train, whole_state
from ranks import topology
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.checkpoint.comparing import same


def three_layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))


def grouped(model, *groups, kind=torch.optim.AdamW):
    """Each group is the numbers of its layers, and a learning rate."""
    return kind([{"params": [model[int(n)].weight for n in numbers], "lr": rate} for numbers, rate in groups])


def step(model, *optimizers):
    model(torch.ones(2)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def assert_refused(message, path, model, optimizer=None, **options):
    extra = options.get("extra", {})

    def state():
        values = [model, *([optimizer] if optimizer else []), *extra.values()]
        return copy.deepcopy([value.state_dict() if hasattr(value, "state_dict") else value for value in values])

    before = state()
    with pytest.raises(mc.CheckpointError, match=message):
        mc.load_checkpoint(path, model, optimizer, **options)
    assert same(state(), before)


SAVED = (("01", 0.1), ("2", 0.01))


@pytest.mark.parametrize(
    ("groups", "kind", "message"),
    [
        ((("0", 0.1), ("12", 0.01)), torch.optim.AdamW, "gives 1.weight and 2.weight a different lr"),
        ((("012", 0.1),), torch.optim.AdamW, "a different lr"),
        ((("0", 0.1), ("2", 0.01)), torch.optim.AdamW, "state for 1.weight, which none of the optimizers has"),
        ((("2", 0.01), ("01", 0.1)), torch.optim.AdamW, "put the groups in their saved order"),
        (SAVED, torch.optim.SGD, "which SGD lacks"),
        ((("0", 0.1), ("1", 0.1), ("2", 0.01)), torch.optim.AdamW, "saved for 2 parameter groups"),
    ],
)
def test_an_optimizer_that_would_go_on_otherwise_is_refused(tmp_path, groups, kind, message):
    model = three_layers()
    scheduler = StepLR(optimizer := grouped(model, *SAVED), 1)
    step(model, optimizer)
    mc.save_checkpoint(tmp_path, model, optimizer, extra={"scheduler": scheduler})
    other = grouped(model := three_layers(1), *groups, kind=kind)
    assert_refused(message, tmp_path, model, other, extra={"scheduler": StepLR(other, 5)})


def test_groups_that_are_only_split_go_on_alike(tmp_path):
    runs = []
    for seed, groups in enumerate([[("012", 0.1)], [("2", 9), ("10", 9)]]):
        optimizer = grouped(model := three_layers(seed), *groups)
        runs.append((model, optimizer, LambdaLR(optimizer, lambda step: 1 / (1 + step))))
    for number in range(3):
        for model, optimizer, scheduler in runs[: 1 + bool(number)]:
            step(model, optimizer)
            scheduler.step()
        if number == 0:
            mc.save_checkpoint(tmp_path, *runs[0][:2], extra={"scheduler": runs[0][2]})
            mc.load_checkpoint(tmp_path, *runs[1][:2], extra={"scheduler": runs[1][2]})
    assert_close(runs[1][0].state_dict(), runs[0][0].state_dict())


def test_schedulers_in_a_list_are_loaded_in_place(tmp_path):
    optimizer = grouped(model := three_layers(), *SAVED)
    mc.save_checkpoint(tmp_path, model, extra={"all": [StepLR(optimizer, 3), {"last": StepLR(optimizer, 4), "n": 1}]})
    first, last = StepLR(optimizer, 1), StepLR(optimizer, 1)
    with pytest.raises(mc.CheckpointError, match=r"does not fit extra\['all'\]"):
        mc.load_checkpoint(tmp_path, model, extra={"all": [first]})
    assert first.step_size == 1
    loaded = mc.load_checkpoint(tmp_path, model, extra={"all": [first, {"last": last}]})
    assert loaded == {"all": [first, {"last": last, "n": 1}]}
    assert (first.step_size, last.step_size) == (3, 4)


class Counting(torch.optim.SGD):
    further = 0

    def state_dict(self):
        return super().state_dict() | {"further": self.further}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.further = state["further"]


def test_what_an_optimizer_adds_to_its_state_dict_comes_back_or_is_refused(tmp_path):
    (optimizer := Counting((model := three_layers()).parameters())).further = 4
    mc.save_checkpoint(tmp_path, model, optimizer)
    mc.load_checkpoint(tmp_path, model, loaded := Counting(model.parameters()))
    assert loaded.further == 4
    optimizer.further = [torch.ones(2, 2)]
    with pytest.raises(mc.CheckpointError, match="keeps tensors outside"):
        mc.save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(mc.CheckpointError, match="in two optimizers"):
        mc.save_checkpoint(tmp_path, model, [loaded, optimizer_for(model)])


class Average:
    """Loads in place, as the averages of torch_ema and diffusers may."""

    def __init__(self, size, value):
        self.values = torch.full((size,), value)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values.copy_(state["values"])


def test_extra_that_is_missing_or_does_not_fit_changes_nothing(tmp_path):
    def run(seed, size=2):
        optimizer = grouped(model := three_layers(seed), ("012", 1.0 + seed))
        step(model, optimizer)
        values = {"scheduler": StepLR(optimizer, 1 + seed), "teacher": three_layers(seed), "step": seed}
        return model, optimizer, values | {"first": Average(2, 1.0 + seed), "last": Average(size, 1.0 + seed)}

    model, optimizer, extra = run(0)
    mc.save_checkpoint(tmp_path, model, optimizer, extra=extra)
    model, optimizer, extra = run(1, size=3)
    assert_refused(r"does not fit extra\['last'\]", tmp_path, model, optimizer, extra=extra)
    for value in (three_layers(), StepLR(optimizer, 1), [torch.ones(1)], torch.ones(1).numpy()):
        assert_refused(r"has no extra\['new'\]", tmp_path, model, optimizer, extra={"step": 1, "new": value})
    assert mc.load_checkpoint(tmp_path, model, extra={"best": 9.0})["best"] == 9.0


def saves_per_rank(path):
    torch.manual_seed(dist.get_rank())
    equal = set(range(0, 64, 8)[:: 1 - 2 * dist.get_rank()])  # Its order, and so its pickle, differs between ranks.
    extra = {"rng": torch.get_rng_state(), "equal": equal} | ({"log": [1]} if dist.get_rank() else {})
    mc.save_checkpoint(path, model := mc.parallelize(small_layer(), topology()), extra=extra)
    assert same(mc.load_checkpoint(path, model), extra)


def test_a_value_of_each_rank_is_never_given_to_another(two_ranks, tmp_path):
    two_ranks.run(saves_per_rank, tmp_path)
    model, reason = small_layer(), "differed among the 2 ranks"
    for extra in ({}, {"rng": None}, {"log": []}):
        assert_refused(reason, tmp_path, model, extra=extra)
    with pytest.warns(UserWarning, match=reason):
        loaded = mc.load_checkpoint(tmp_path, model, extra={"equal": None})
    assert loaded == {"equal": set(range(0, 64, 8))}
    with pytest.raises(mc.CheckpointError, match=reason):
        loaded.get("rng")


def plain_averages(path, modules):
    model = mc.parallelize(Model(modules=modules), topology())
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    mc.save_checkpoint(path / "spread", model, extra={"flat": flat, "array": flat.numpy()})
    moved = mc.Placement({"blocks.0.moe": [[0, 2, 4, 6], [1, 3, 5, 7]]})
    model = mc.parallelize(Model(modules=modules), topology(), placement=moved)
    for name, key in (("spread", "flat"), ("spread", "array"), ("whole", "list")):
        with pytest.raises(mc.CheckpointError, match="plain copies of each rank's experts"):
            mc.load_checkpoint(path / name, model, extra={key: None})


@pytest.mark.parametrize("modules", [False, True])
def test_averages_kept_as_plain_tensors_are_refused_for_other_experts(two_ranks, tmp_path, modules):
    model = Model(modules=modules)
    mc.save_checkpoint(tmp_path / "whole", model, extra={"list": [p.detach() for p in model.parameters()]})
    two_ranks.run(plain_averages, tmp_path, modules)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_layer_that_was_frozen_during_the_run_is_saved_and_loaded(tmp_path, kind):
    def start():
        model = mc.parallelize(three_layers().append(small_layer(hidden=2)), mc.Topology(), data_parallel=None)
        return model.requires_grad_(False)

    def train_only(model, number):
        model.requires_grad_(False)[number].requires_grad_(True)
        step(model[:3], optimizer)

    optimizer = kind((model := start()).parameters(), lr=0.1)
    train_only(model, 0)
    mc.save_checkpoint(tmp_path / "early", model, frozen=False)
    train_only(model, 1)
    train_only(model, 0)
    mc.save_checkpoint(tmp_path / "late", model, frozen=False)
    assert_refused(r"lacks model\.1\.weight", tmp_path / "early", model, frozen=False)
    mc.load_checkpoint(tmp_path / "late", resumed := start(), frozen=False)
    mc.save_checkpoint(tmp_path / "again", resumed, frozen=False)
    mc.load_checkpoint(tmp_path / "again", again := start(), frozen=False)
    assert_close(again.state_dict(), model.state_dict())
    with pytest.raises(mc.CheckpointError, match=r"lacks model\.2\.weight"):
        mc.load_checkpoint(tmp_path / "again", again)


def with_zero(path):
    with warnings.catch_warnings(action="ignore"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

    def start(seed, is_sharded):
        model = mc.parallelize(Model(seed), topology())
        experts = mc.expert_parameters(model)
        dense = [parameter for parameter in model.parameters() if parameter not in set(experts)]
        settings = {"lr": 0.01 * (1 + seed), "eps": 1e-3}
        if not is_sharded:
            return model, [torch.optim.AdamW(model.parameters(), **settings)]
        zero = ZeroRedundancyOptimizer(dense, torch.optim.AdamW, **settings)
        return model, [zero, torch.optim.AdamW(experts, **settings)]

    def go_on(model, optimizers, number):
        tokens = own_tokens(2, 8, seed=number).abs().mul(5).long()
        (model(tokens).square().mean() + mc.aux_loss(model)).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        mc.update_routers(model)
        return whole_state(model)

    go_on(*(unbroken := start(0, is_sharded=True)), 0)
    mc.save_checkpoint(path, *unbroken)
    expected = go_on(*unbroken, 1)
    for is_sharded in (True, False):
        mc.load_checkpoint(path, *(resumed := start(1, is_sharded)))
        assert_close(go_on(*resumed, 1), expected)

    model = mc.parallelize(Model(), topology())
    train(model, optimizer := optimizer_for(model), range(1))
    state = optimizer.state[model.module.head.weight]
    state["exp_avg"] = state["exp_avg"].chunk(2)[dist.get_rank()]
    with pytest.raises(mc.CheckpointError, match=r"exp_avg of head\.weight differs between ranks"):
        mc.save_checkpoint(path, model, optimizer)


def test_sharded_state_of_dense_weights_resumes_or_is_refused(two_ranks, tmp_path):
    two_ranks.run(with_zero, tmp_path)
