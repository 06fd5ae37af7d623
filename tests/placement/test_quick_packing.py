"""The packing by which a layout is chosen, before `place` searches to the end."""

import numpy as np

from moe_comm.tools.plan.affinity import ExpertAffinity
from moe_comm.tools.plan.packing import busiest_share, pack


def routes_in_hidden_groups(experts, groups):
    """Each token chooses 4 experts of one group. The groups are scattered over the ids."""
    luck, size = np.random.default_rng(0), experts // groups
    within = luck.random((8192, size)).argsort()[:, :4]
    return luck.permutation(experts)[luck.integers(groups, size=(8192, 1)) * size + within]


def test_a_quick_packing_finds_the_experts_that_are_chosen_together():
    routes, node_of_rank = routes_in_hidden_groups(64, 4), np.arange(16) // 4
    load = np.bincount(routes.ravel())
    expert_map = pack(load, routes, node_of_rank, 4, quick=True)
    nodes = (np.argsort(np.ravel(expert_map)) // 16)[routes]
    assert (nodes == nodes[:, :1]).all(1).mean() > 0.7
    assert busiest_share(expert_map, load) <= 1.03


def test_its_work_is_bounded_and_its_load_is_even_with_many_experts(monkeypatch):
    rounds, pairs_joined = [], ExpertAffinity.pairs_joined
    monkeypatch.setattr(ExpertAffinity, "pairs_joined", lambda *both: rounds.append(1) or pairs_joined(*both))
    monkeypatch.delattr(ExpertAffinity, "visits_saved")
    routes = routes_in_hidden_groups(512, 4)
    load = np.bincount(routes.ravel())
    assert busiest_share(pack(load, routes, np.arange(32) // 8, 16, quick=True), load) <= 1.03
    assert len(rounds) == 4
