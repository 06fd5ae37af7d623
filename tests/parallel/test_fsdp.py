"""FSDP around layers that run several times, or that leave a rank without experts."""

import copy

import pytest
import torch
from helpers import own_tokens, small_layer
from ranks import topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc


class Looped(nn.Module):
    def __init__(self, blocks, calls, reentrant=None):
        super().__init__()
        self.stem, self.blocks = nn.Linear(16, 16), nn.ModuleList(blocks)
        self.calls, self.reentrant = calls, reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in (self.blocks[number] for number in self.calls):
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return 2 * x


def assert_matches_one_process(alone, expert_parallel, accumulates=False):
    model = mc.parallelize(copy.deepcopy(alone), topology(expert_parallel), data_parallel="fsdp")
    for seed in range(2):
        for rank in range(4):
            (alone(own_tokens(6, 16, seed=seed, rank=rank)).square().mean() / 4).backward()
        if not accumulates:
            model(own_tokens(6, 16, seed=seed)).square().mean().backward()
    if accumulates:
        mc.accumulate_gradients(model, range(2), lambda seed: model(own_tokens(6, 16, seed=seed)).square().mean())
    for each in (model, alone):
        torch.optim.SGD(each.parameters(), lr=1).step()
    with torch.no_grad():
        assert_close(model(own_tokens(6, 16)), alone(own_tokens(6, 16)), rtol=1e-4, atol=1e-4)


def looped(reentrant, accumulates):
    blocks = [small_layer(shared=True), nn.Sequential(nn.Linear(16, 16), small_layer())]
    assert_matches_one_process(Looped(blocks, [0, 0, 1, 0, 1], reentrant), 2, accumulates)


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_unit_that_runs_several_times(four_ranks, reentrant, accumulates):
    four_ranks.run(looped, reentrant, accumulates, limit=60)


def with_an_idle_rank(expert_parallel, accumulates):
    count = expert_parallel - 1
    blocks = [mc.MoE(mc.TopKRouter(16, count, 1), [mc.GatedMLP(16, 8) for _ in range(count)]) for _ in range(2)]
    assert_matches_one_process(Looped(blocks, [1, 0]), expert_parallel, accumulates)


@pytest.mark.parametrize(("expert_parallel", "accumulates"), [(4, False), (2, True)])
def test_a_rank_that_holds_none_of_the_modules(four_ranks, expert_parallel, accumulates):
    four_ranks.run(with_an_idle_rank, expert_parallel, accumulates, limit=60)


def with_rounds_in_one_replica():
    def gradients(accumulates):
        torch.manual_seed(0)
        model = Looped([small_layer(4, max_rows=32) for _ in range(3)], range(3))
        model = mc.parallelize(model, topology(2), data_parallel="fsdp")
        batches = own_tokens(3, 24 if torch.distributed.get_rank() < 2 else 8, 16)
        if accumulates:
            mc.accumulate_gradients(model, batches, lambda x: model(x).square().mean())
        else:
            for x in batches:
                model(x).square().mean().backward()
        return [parameter.grad.to_local() for parameter in model.parameters()]

    assert_close(gradients(True), gradients(False))


def test_only_one_replica_runs_in_rounds(four_ranks):
    four_ranks.run(with_rounds_in_one_replica, limit=60)
