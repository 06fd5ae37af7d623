"""The share of a training step that the audit takes. Run it with torchrun.

A difference this small would vanish in the noise of two runs, so the time inside the audit's entry points is added up.
It includes the waits for the device and for other ranks, which the step would mostly have had anyway.
"""

import argparse
import time

import torch
from common import benchmark, report
from torch import nn

import moe_comm as mc
from moe_comm.parallel import audit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--tokens", type=int, default=512)
parser.add_argument("--periods", type=int, default=2)
options = parser.parse_args()
spent = [0.0]


def timed(function):
    def with_timer(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent[0] += time.perf_counter() - start
        return result

    return with_timer


def block(hidden):
    router = mc.TopKRouter(hidden, 8, 2, balance_loss=0.01, bias_update_rate=1e-3)
    return nn.Sequential(nn.Linear(hidden, hidden), nn.RMSNorm(hidden), mc.MoE(router, mc.Experts(hidden, hidden, 8)))


def train(steps):
    """Returns the seconds of all steps, and those that each step spent in the audit."""
    start, in_audit = time.perf_counter(), []
    for _ in range(steps):
        spent[0] = 0.0
        loss = model(x).square().mean() + mc.aux_loss(model)
        loss.backward()
        mc.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mc.update_routers(model)
        in_audit.append(spent[0])
    loss.item()
    return time.perf_counter() - start, in_audit


for name in ("before_call", "before_step", "after_flag"):
    setattr(audit.Audit, name, timed(getattr(audit.Audit, name)))

with benchmark() as topology:
    torch.manual_seed(0)
    model = nn.Sequential(*(block(options.hidden) for _ in range(options.layers)))
    model = mc.parallelize(model.to(topology.device), topology)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    torch.manual_seed(topology.rank)
    x = torch.randn(options.tokens, options.hidden, device=topology.device)
    train(33)  # The first steps are audited more often.
    steps = options.periods * max(audit.PERIOD, topology.world_size)
    seconds, in_audit = train(steps)
    report(
        step_ms=1e3 * seconds / steps,
        ordinary_step_us=1e6 * sorted(in_audit)[steps // 2],
        audited_step_ms=1e3 * max(in_audit),
        percent=100 * sum(in_audit) / seconds,
    )
