"""What lending gains under uneven routing, what it costs under even routing, and how long its planner takes."""

import itertools
import sys
import timeit

import numpy as np
import torch
from common import FINE, benchmark, layer_and_tokens, report, step_of

import moe_comm as mc
from moe_comm.dispatch.lending.balancing import Limits, Prices, plan_moves, predicted_rows, rows_by_source
from moe_comm.tools.diagnostics.measure import median_seconds

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 12


def changing_routes(topology, skew, rebalance):
    """A step under Zipf's law with the exponent `skew`. The hot experts are on another rank in each call."""
    layer, x = layer_and_tokens(topology, rebalance=rebalance)
    popularity, steps = torch.arange(1.0, FINE.experts + 1) ** -skew, []
    for shift in range(0, FINE.experts, FINE.experts // topology.expert_parallel):
        noise = torch.Generator().manual_seed(topology.rank)
        ids = torch.multinomial(popularity.roll(shift).expand(len(x), -1), FINE.top_k, generator=noise).to(x.device)
        steps.append(step_of(layer, x, routing=mc.Routing(ids, torch.ones(ids.shape, device=x.device))))
    turns = itertools.cycle(steps)
    return lambda: next(turns)()


def planner_alone(order, ranks=64, experts=256):
    popularity = (1 / (1.0 + order)).expand(4096, -1)
    loads = np.array([torch.multinomial(popularity, 8).ravel().bincount(minlength=experts) for _ in range(ranks)])
    by_rank, nodes = loads.sum(0).reshape(ranks, -1).sum(1), [rank // 8 for rank in range(ranks)]
    moves = plan_moves(loads, nodes, Prices(), Limits(64))
    calls = lambda: plan_moves(loads, nodes, Prices(), Limits(64)), lambda: rows_by_source(loads, moves, nodes)
    plan_ms, shares_ms = (1e3 * float(np.median(timeit.repeat(call, number=1, repeat=200))) for call in calls)
    after = predicted_rows(by_rank, moves, experts // ranks, nodes, Prices())
    report(before=by_rank.max() / by_rank.mean(), after=after / by_rank.mean(), plan_ms=plan_ms, shares_ms=shares_ms)


with benchmark() as topology:
    if topology.world_size == 1:
        planner_alone(torch.arange(256))
        planner_alone(torch.randperm(256))
    for skew in (0, 0.3, 1, 2) if topology.world_size > 1 else ():
        steps = {"default": changing_routes(topology, skew, None), "off": changing_routes(topology, skew, False)}
        seconds = median_seconds(steps, topology.device, ROUNDS)
        report(
            skew=skew,
            **{f"{name}_ms": 1e3 * took for name, took in seconds.items()},
            ratio=seconds["default"] / seconds["off"],
        )
