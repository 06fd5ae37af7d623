"""Peak memory and time when routing collapses onto one rank, and when the batch grows tenfold."""

import torch
from common import FINE, benchmark, layer_and_tokens, report, step_of

import moe_comm as mc
from moe_comm.tools.diagnostics.measure import median_seconds, peak_bytes

EVEN_LOAD = FINE.tokens * FINE.top_k


def case(topology, tokens, collapsed, max_rows, **dispatch):
    layer, x = layer_and_tokens(topology, FINE._replace(tokens=tokens), max_rows=max_rows, **dispatch)
    ids = torch.arange(FINE.top_k, device=x.device).repeat(tokens, 1)
    routing = mc.Routing(ids, torch.full(ids.shape, 1 / FINE.top_k, device=x.device)) if collapsed else None
    return step_of(layer, x, routing=routing)


with benchmark() as topology:
    steps = {
        "even": case(topology, FINE.tokens, False, None),
        "even, 10x the tokens": case(topology, 10 * FINE.tokens, False, None),
        "collapsed": case(topology, FINE.tokens, True, None),
        "collapsed, rebalance=False": case(topology, FINE.tokens, True, None, rebalance=False),
        f"collapsed, max_rows={EVEN_LOAD}": case(topology, FINE.tokens, True, EVEN_LOAD),
        f"collapsed, max_rows={EVEN_LOAD}, 10x the tokens": case(topology, 10 * FINE.tokens, True, EVEN_LOAD),
    }
    seconds = median_seconds(steps, topology.device, rounds=3, warm_up=1)
    for name, step in steps.items():
        report(routing=name, ms=1e3 * seconds[name], peak_mib=peak_bytes(step, topology.device) / 2**20)
