"""Makes ranks on CPUs take the path of GPUs, with a stand-in that fails as NCCL does."""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from moe_comm.comm import ledger
from moe_comm.comm.groups import Group
from moe_comm.comm.names import all_gather_single


@contextmanager
def like_nccl():
    """All-to-alls and FSDP's gathers pair up by their order alone, and hang if sizes differ or a rank is missing.

    They hang the host, as if that were waiting for its device, until the process groups are aborted. Then they return
    garbage. Yields the event of the abort.
    """
    aborted, abort = threading.Event(), ledger.abort_process_groups
    all_to_all, all_gather = dist.all_to_all_single, getattr(dist, all_gather_single.__name__)

    def ends(start):
        if aborted.is_set():
            return False
        try:
            future = start().get_future()
            while not future.done():
                if aborted.wait(0.001):
                    return False
            future.wait()
        except (RuntimeError, ValueError):  # NCCL does not notice that a rank on the same node has died.
            return False
        return True

    def by_order(start, incoming, receive, send, group):
        own = torch.tensor([send, receive]) * incoming.itemsize
        sizes = [torch.empty_like(own) for _ in send]
        have_met = ends(lambda: dist.all_gather(sizes, own, group, async_op=True))
        sent, expected = torch.stack(sizes).unbind(1)
        if not (have_met and torch.equal(sent, expected.T) and ends(start)):
            aborted.wait()
            incoming.fill_(0)
        return SimpleNamespace(wait=lambda: None)

    def exchange(incoming, outgoing, receive, send, group, async_op):
        sizes = [[rows * outgoing.shape[1] for rows in side] for side in (receive, send)]
        return by_order(lambda: all_to_all(incoming, outgoing, receive, send, group, True), incoming, *sizes, group)

    def gather(whole, part, group, async_op):
        sizes = [part.numel()] * group.size()
        by_order(lambda: all_gather(whole, part, group, True), whole, sizes, sizes, group)

    def abort_and_tell():
        _kept.append(list(dist.distributed_c10d._world.pg_names))
        abort()
        aborted.set()

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(Group, "uses_gloo", False))
        patches.enter_context(mock.patch.object(dist, "all_to_all_single", exchange))
        patches.enter_context(mock.patch.object(dist, all_gather_single.__name__, gather))
        patches.enter_context(mock.patch.object(ledger, "abort_process_groups", abort_and_tell))
        yield aborted


_kept = []  # gloo cannot abort a collective, and freeing its group would wait for that.
