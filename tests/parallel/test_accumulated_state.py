"""Under `accumulate_gradients`, each backward pass has its own micro-batch's inputs and state, or the step raises."""

import functools
from collections import UserDict
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, own_tokens, passes_overlap, small_layer
from ranks import topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc

SCALES = (1.0, 0.5, 2.0)  # The first changes nothing, so that the change comes unannounced.
GLOBALS = SimpleNamespace(scale=1.0)
IN_A_LIST = [1.0]
HIDDEN_AWAY = {"deep": {"down": {"scale": 1.0}}}


class Block(nn.Module):
    of_class = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.moe = nn.Linear(16, 16), small_layer(router={"balance_loss": 1.0})
        self.scale, self.scales, self.tensor, self.residual = 1.0, {"active": 1.0}, torch.ones(()), None

    def forward(self, x):
        self.residual = x
        y = self.moe(self.linear(x) * HIDDEN_AWAY["deep"]["down"]["scale"])
        y, self.residual = y + self.residual.cos(), None
        scale = self.scale * self.scales["active"] * self.of_class * GLOBALS.scale * IN_A_LIST[0]
        return (y * scale * self.tensor * (1 + self.training)).sin()


class Net(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.reentrant = nn.Linear(16, 16), nn.ModuleList(Block() for _ in range(3)), reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return x


def gradients(accumulates, reentrant, loader, loss_of, data_parallel=None):
    model = Net(reentrant)
    wrapper = mc.parallelize(model, topology(2), data_parallel=data_parallel)
    with exchange_log() as events:
        if accumulates:
            mc.accumulate_gradients(wrapper, loader(model), functools.partial(loss_of, wrapper))
        for batch in () if accumulates else loader(model):
            loss_of(wrapper, batch).backward()
    return [parameter.grad for parameter in model.parameters()], passes_overlap(events)


def task_loss(model, number):
    return model(own_tokens(8, 16, seed=number)).square().mean()


def for_blocks(change):
    return lambda model, scale: [change(block, scale) for block in model.blocks]


ONE_TENSOR = torch.ones(())
CHANGES = {
    "an attribute": for_blocks(lambda block, scale: setattr(block, "scale", scale)),
    "a new attribute": for_blocks(lambda block, scale: scale == 1 or setattr(block, "of_class", scale)),
    "an entry of a dict": for_blocks(lambda block, scale: block.scales.update(active=scale)),
    "an attribute of a class": lambda _, scale: setattr(Block, "of_class", scale),
    "a global object": lambda _, scale: setattr(GLOBALS, "scale", scale),
    "a global list": lambda _, scale: IN_A_LIST.__setitem__(0, scale),
    "the mode": lambda model, scale: model.train(scale >= 1),
    "what trains": for_blocks(lambda block, scale: block.linear.requires_grad_(scale != 1)),
    "the attached scale": mc.attach_aux_loss,
    "the attached scale in one tensor": lambda model, scale: mc.attach_aux_loss(model, ONE_TENSOR.fill_(scale)),
}


def with_a_change(change, reentrant, in_loader, overlaps=True):
    def loader(model):
        for number, scale in enumerate(SCALES):
            if in_loader:
                change(model, scale)
            yield number
        if in_loader:
            change(model, 1.0)

    def loss_of(model, number):
        if not in_loader:
            change(model, SCALES[number])
        return task_loss(model, number)

    expected, _ = gradients(False, reentrant, loader, loss_of)
    found, has_overlapped = gradients(True, reentrant, loader, loss_of)
    assert_close(found, expected)
    assert has_overlapped == overlaps


def with_each_change(reentrant, in_loader):
    for name, change in CHANGES.items():
        try:
            with_a_change(change, reentrant, in_loader)
        except Exception as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize("in_loader", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_state_belongs_to_its_micro_batch(two_ranks, reentrant, in_loader):
    two_ranks.run(with_each_change, reentrant, in_loader)


def with_tensors_that_are_filled():
    with_a_change(for_blocks(lambda block, scale: block.tensor.fill_(scale)), True, True)
    with_a_change(CHANGES["the attached scale in one tensor"], None, False)
    with pytest.warns(UserWarning, match="changes the tensor 'tensor'"):
        with_a_change(for_blocks(lambda block, scale: block.tensor.fill_(scale)), None, False, overlaps=False)


def test_a_tensor_that_is_changed_in_place(two_ranks):
    two_ranks.run(with_tensors_that_are_filled)


def with_two_calls_in_a_loss():
    def loss_of(model, number):
        first = task_loss(model, number)
        for block in model.blocks:
            block.scale = SCALES[number]
        return first.detach() * task_loss(model, number + 5) + task_loss(model, number + 9)

    assert_close(*(gradients(each, True, lambda _: range(3), loss_of)[0] for each in (True, False)))


def test_state_that_changes_between_two_calls_of_the_model(two_ranks):
    two_ranks.run(with_two_calls_in_a_loss)


def with_hidden_state(reentrant):
    def loss_of(model, number):
        # A scale changes the values and none of the routes, and here on one rank alone.
        HIDDEN_AWAY["deep"]["down"]["scale"] = SCALES[number] if dist.get_rank() == 0 else 1.0
        return task_loss(model, number)

    with pytest.raises(RuntimeError, match="gave other values when it was recomputed"):
        gradients(True, reentrant, lambda _: range(3), loss_of, "ddp")
    HIDDEN_AWAY["deep"]["down"]["scale"] = 1.0


@pytest.mark.parametrize("reentrant", [False, True])
def test_state_that_cannot_be_found_raises_on_every_rank(four_ranks, reentrant):
    four_ranks.run(with_hidden_state, reentrant, limit=60)


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor


class Holder:
    def __init__(self, x):
        self.x = x


def with_a_refilled_buffer():
    staging = np.empty((8, 16), np.float32)

    def filled(number):
        staging[:] = own_tokens(8, 16, seed=number).numpy()
        return torch.from_numpy(staging)

    forms = [
        (filled, lambda x: x),
        (lambda number: (filled(number), staging)[1], torch.from_numpy),
        (lambda number: [UserDict(x=filled(number))], lambda batch: batch[0]["x"]),
        (lambda number: Record(filled(number)), lambda batch: batch.x),
        (lambda number: Holder(filled(number)), lambda batch: batch.x),
        (lambda number: number, filled),
    ]
    expected, _ = gradients(False, None, lambda _: range(3), task_loss)
    for pack, unpack in forms:

        def loss_of(model, batch, unpack=unpack):
            return model(unpack(batch)).square().mean()

        assert_close(gradients(True, None, lambda _, pack=pack: map(pack, range(3)), loss_of)[0], expected)


def test_a_buffer_may_be_refilled(two_ranks):
    two_ranks.run(with_a_refilled_buffer)


def with_counts(counts, data_parallel, is_refused):
    with pytest.raises(ValueError, match=r"out of step.*micro-batches") if is_refused else nullcontext():
        gradients(True, None, lambda _: range(counts[dist.get_rank()]), task_loss, data_parallel)


@pytest.mark.parametrize(
    ("counts", "data_parallel", "is_refused"),
    [
        ((2, 0, 2, 2), "ddp", True),
        ((2, 2, 0, 0), "ddp", True),
        ((2, 2, 2, 1), "fsdp", True),
        ((0, 0, 0, 0), "ddp", False),
        ((2, 2, 1, 1), "ddp", False),
    ],
)
def test_unequal_numbers_of_micro_batches(four_ranks, counts, data_parallel, is_refused):
    four_ranks.run(with_counts, counts, data_parallel, is_refused, limit=30)
