"""On a GPU, the first chunk is packed while the host waits for the counts. Here, CPU ranks do the same."""

import weakref
from unittest import mock

import pytest
import torch.distributed as dist
from helpers import FP8, assert_matches_reference

import moe_comm as mc
from moe_comm.dispatch import counts
from moe_comm.dispatch.all_to_all import FirstHops
from moe_comm.experts.blocked import BlockedExperts
from moe_comm.tools.diagnostics.parity import Case


def packed_and_sent(case, ranks_per_node):
    """Returns how many chunks were packed early, and how many of those were sent."""
    buffers, pack, compute = [], FirstHops.pack_first_chunk, BlockedExperts.forward

    def counted(*arguments, meanwhile=None, **options):
        found = counts.exchange_counts(*arguments, **options)
        if meanwhile is not None:
            meanwhile()
        return found

    def noted(self, *arguments):
        pack(self, *arguments)
        buffers.append(weakref.ref(self.packed.untyped_storage()))

    def without_the_buffer(self, rows):
        assert [buffer for buffer in buffers if buffer() is not None] == []
        return compute(self, rows)

    with (
        mock.patch("moe_comm.dispatch.planner.exchange_counts", counted),
        mock.patch.object(FirstHops, "pack_first_chunk", noted),
        mock.patch.object(FirstHops, "take_packed", autospec=True, side_effect=FirstHops.take_packed) as take,
        mock.patch.object(BlockedExperts, "forward", without_the_buffer),
    ):
        assert_matches_reference(case, dist.get_world_size(), ranks_per_node)
    return len(buffers), take.call_count


@pytest.mark.parametrize(
    ("options", "ranks_per_node"),
    [
        ({}, None),
        ({"chunks": 3, "capacity_factor": 0.7}, None),
        ({"chunks": 2, "hierarchical": True, "wire_dtype": FP8}, 2),
        ({"hierarchical": True, "kernels": "torch"}, 2),
    ],
)
def test_the_rows_that_were_packed_early_are_sent_and_freed(four_ranks, options, ranks_per_node):
    case = Case(mc.DispatchConfig(rebalance=False, **options), tokens=(9, 0, 23, 1))
    for packed, sent in four_ranks.run(packed_and_sent, case, ranks_per_node):
        assert packed == sent > 0


def test_a_bound_on_memory_keeps_the_buffer_exact(four_ranks):
    case = Case(mc.DispatchConfig(max_rows=1000), tokens=(9, 0, 23, 1))
    assert four_ranks.run(packed_and_sent, case, None) == [(0, 0)] * 4
