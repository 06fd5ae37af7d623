"""Recording a small job, and reading its report."""

import json
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from helpers import own_tokens, small_layer
from ranks import topology
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.comm.exchange import AllToAll
from moe_comm.comm.lockstep import Lockstep

HOSTILE = '=1+1</script><img src=x onerror="alert(1)"><b>é'


def report(command, folder, *options):
    return json.loads(command("report", folder, "--json", *options))


def record(folder, ranks_per_node=2, expert_parallel=None, steps=3, tokens=300, recompute=False, **dispatch):
    """Returns the bytes that this rank handed to exchanges, by receiver, and its experts' loads."""
    layer = small_layer(16, 4, hidden=128, **dispatch)
    mc.parallelize(layer, topology(expert_parallel, ranks_per_node), data_parallel=None)
    sent, start = np.zeros(dist.get_world_size(), int), AllToAll.start

    def counted(self, outgoing, send):
        sent[list(self._group.ranks)] += np.array(send) * outgoing.shape[1] * outgoing.itemsize
        return start(self, outgoing, send)

    def with_counts(self, *args, check=Lockstep.check, **kwargs):
        checked = check(self, *args, **kwargs)
        sent[list(self._group.ranks)] += 0 if checked.counts is None else checked.counts[0].nbytes
        return checked

    with (
        mock.patch.object(AllToAll, "start", counted),
        mock.patch.object(Lockstep, "check", with_counts),
        mc.record_traffic(layer, folder) as recorder,
    ):
        for step in range(steps):
            x = own_tokens(tokens, 128, seed=step).requires_grad_()
            (checkpoint(layer, x, use_reentrant=False) if recompute else layer(x)).sum().backward()
            recorder.step()
        metrics = recorder.metrics()
    sent[dist.get_rank()] = 0
    assert metrics["moe/step"] == steps - 1
    assert all(type(value) is float for value in metrics.values())
    assert metrics["moe/inter_node_bytes"] + metrics["moe/intra_node_bytes"] == pytest.approx(
        sent.sum() / steps, rel=0.2
    )
    return sent, layer.router.load.numpy()
