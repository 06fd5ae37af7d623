"""Plants one cause at a time in the example's training, and prints what `moe-comm report` names first.

Each runs with and without a slow warm-up on another rank. On several nodes, nothing is planted but the link itself.
"""

import argparse
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import benchmark, report

import moe_comm as mc
from moe_comm.tools.report.verdict import Verdict
from moe_comm.tools.traces.summary import Summary
from moe_comm.tools.traces.trace import Trace

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_lm

STEPS, PAUSE, WARM_UP = 12, 0.08, 2.0


def train(topology, folder, cause, warms_up):
    is_last = topology.rank == topology.world_size - 1
    with mock.patch("sys.argv", ["train_lm.py", "--experts=16", *["--no-rebalance"] * (cause == "hot expert")]):
        args = train_lm.parse_arguments()
    torch.manual_seed(0)
    model = train_lm.build_model(args)
    blocks = [module for module in model if isinstance(module, train_lm.Block)]
    for block in blocks:
        if cause == "time outside the layers" or (cause == "slow rank" and is_last):
            block.register_forward_hook(lambda *_: time.sleep(PAUSE / len(blocks)))
        if cause == "hot expert":  # Every token chooses the last experts.
            ids = torch.arange(args.experts - args.top_k, args.experts).expand(args.batch * args.context, -1)
            block.moe.router.register_forward_hook(lambda _, x, own, ids=ids: mc.Routing(ids, own.weights, own.loss))
    model = mc.parallelize(model.to(topology.device), topology)
    (optimizer,) = train_lm.build_optimizers(model, args)
    torch.manual_seed(topology.rank)
    with mc.record_traffic(model, folder) as recorder:
        for step in range(STEPS):
            time.sleep(WARM_UP * (warms_up and step == topology.rank == 0))
            time.sleep(PAUSE * (cause == "slow data loaders" or (cause == "slow data loader" and is_last)))
            tokens = torch.randint(256, (args.batch, args.context + 1), device=topology.device)
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            (loss + mc.aux_loss(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
            mc.update_routers(model)
            recorder.step()
    dist.barrier()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the traces; all ranks must share it")
options = parser.parse_args()
with benchmark() as job:
    causes = ["nothing", "slow rank", "slow data loader", "slow data loaders", "hot expert", "time outside the layers"]
    for cause in causes if job.num_nodes == 1 else ["slow link"]:
        for warms_up in (False, True):
            folder = options.folder / f"{cause}{', warm-up' * warms_up}"
            train(job, folder, cause, warms_up)
            verdict = Verdict(Summary(Trace(folder)))
            named = [f"{change.cause} {change.seconds / verdict.seconds:.0%}" for change in verdict.changes]
            report(planted=folder.name, ms=1e3 * verdict.seconds, named=named, slowest_rank=verdict.slowest_rank)
            dist.barrier()
