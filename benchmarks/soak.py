"""Resident memory over 2,000 recorded training steps in which every rank's token count keeps changing."""

import sys
from pathlib import Path

import torch
from common import report

import moe_comm as mc
from moe_comm.tools.diagnostics.job import joined_job
from moe_comm.tools.diagnostics.measure import largest

with joined_job(timeout_s=600) as topology:
    router, experts = mc.TopKRouter(64, 16, 4, balance_loss=0.01), mc.Experts(64, 32, 16)
    layer = mc.MoE(router, experts, mc.GatedMLP(64, 32), mc.DispatchConfig(chunks=2))
    model = mc.parallelize(layer.to(topology.device), topology)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(topology.rank)
    with mc.record_traffic(model, sys.argv[1] if len(sys.argv) > 1 else "build/soak") as recorder:
        for step in range(1, 2001):
            x = torch.randn(int(torch.randint(256, ())), 64, device=topology.device)
            (model(x).square().sum() + mc.aux_loss(model)).backward()
            mc.clip_grad_norm_(model, 1.0)
            optimizer.step(), optimizer.zero_grad(), mc.update_routers(model), recorder.step()
            if step % 500 == 0:
                resident = int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
                report(step=step, resident_mib=largest(resident, topology.device))
