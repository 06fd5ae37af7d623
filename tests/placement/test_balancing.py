"""The planner of one call's lending, against its slow reference."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_comm.dispatch.lending import balancing
from moe_comm.dispatch.lending.balancing import Limits, Prices, predicted_rows, rows_by_source
from moe_comm.tools.diagnostics import reference_balancing as reference
from moe_comm.tools.diagnostics.reference_balancing import Move

FREE, UNLIMITED = Prices(), Limits(64)


def plan_moves(*call):
    return [Move(*move) for move in balancing.plan_moves(*call)]


@st.composite
def any_call(draw):
    nodes = np.repeat(range(3), draw(st.tuples(st.integers(2, 4), st.integers(0, 4), st.integers(0, 2)))).tolist()
    luck = np.random.default_rng(draw(st.integers(0, 10_000)))
    popularity = luck.dirichlet([draw(st.sampled_from([0.05, 0.5, 20]))] * (len(nodes) * draw(st.integers(1, 4))))
    loads = np.array([luck.multinomial(draw(st.sampled_from([0, 7, 300])), popularity) for _ in nodes])
    prices = draw(st.sampled_from([FREE, FREE, Prices(2, 15, 3), Prices(1, 1000, 0), Prices(30, 30, 30)]))
    return loads, nodes, prices, draw(st.sampled_from([UNLIMITED, Limits(1), Limits(2, 2)]))


def rows_after(loads, moves):
    by_rank = loads.sum(0).reshape(len(loads), -1).sum(1)
    for expert, target, rows in moves:
        by_rank[expert * len(loads) // loads.shape[1]] -= rows
        by_rank[target] += rows
    return by_rank


@settings(max_examples=300)
@given(any_call())
def test_plans_equal_the_reference_and_keep_to_their_limits(call):
    loads, nodes, prices, limits = call
    moves, per_rank = plan_moves(*call), loads.shape[1] // len(loads)
    assert moves == reference.plan_moves(loads.tolist(), nodes, prices, limits)
    if not moves:
        return
    shares, before = rows_by_source(loads, moves, nodes), rows_after(loads, [])
    assert shares.tolist() == reference.rows_by_source(loads.tolist(), moves, nodes)
    for source in range(len(loads)):
        assert (rows_by_source(loads, moves, nodes, slice(source, source + 1))[:, 0] == shares[:, source]).all()
    assert shares.sum(1).tolist() == [move.rows for move in moves]
    for expert in {move.expert for move in moves}:
        assert (shares[[move.expert == expert for move in moves]].sum(0) <= loads[:, expert]).all()
    lent, borrowed = Counter(move.expert // per_rank for move in moves), Counter(move.target for move in moves)
    assert not lent & borrowed
    assert max(lent.values()) <= limits.lent
    assert max(borrowed.values()) <= limits.borrowed
    assert predicted_rows(before, moves, per_rank, nodes, prices) < before.max()


@pytest.mark.parametrize("seed", range(4))
def test_zipf_loads_on_64_ranks_come_within_3_percent(seed):
    luck, logits = np.random.default_rng(seed), -np.log(np.arange(1, 257))
    logits = luck.permutation(logits) if seed else logits
    picks = np.argpartition(-logits - luck.gumbel(size=(8, 4096, 256)), 8)[:, :, :8]
    loads = np.array([np.bincount(own.ravel(), minlength=256) for own in picks] * 8)
    after = rows_after(loads, plan_moves(loads, np.arange(64) // 8, FREE, UNLIMITED))
    assert after.max() <= 1.03 * after.mean()


def test_a_copy_crosses_nodes_only_where_that_pays():
    loads = np.array([[400, 0, 0, 0]] * 4)
    assert {move.target for move in plan_moves(loads, [0, 0, 1, 1], Prices(5, 500), UNLIMITED)} == {1}
    assert {move.target for move in plan_moves(loads, [0, 0, 1, 1], Prices(5, 20), UNLIMITED)} == {1, 2, 3}
    assert plan_moves(loads, [0, 0, 1, 1], Prices(900, 900), UNLIMITED) == []


def test_a_copy_takes_its_own_ranks_tokens_and_then_its_nodes():
    loads = np.array([[50, 0, 0, 0]] * 4)
    assert rows_by_source(loads, [Move(0, 2, 70)], [0, 0, 1, 1]).tolist() == [[0, 0, 50, 20]]


def test_the_expert_that_the_borrowers_tokens_want_is_lent():
    loads = np.array([[90, 10, 0, 0], [10, 90, 0, 0]])
    assert [move.expert for move in plan_moves(loads, [0, 0], FREE, UNLIMITED)] == [1]
