"""A prediction takes the load of every sampled call, and reads only as many ids as it needs."""

import numpy as np
import pytest

from moe_comm.tools.traces.records import Header, TraceWriter
from moe_comm.tools.traces.trace import Trace

RANKS, CALLS, EXPERTS = 32, 32, 8


@pytest.fixture
def folder(tmp_path):
    """Call c has 100 + c tokens, of which 50 are sampled. In call 5, a choice is -1."""
    luck = np.random.default_rng(0)
    for rank in range(RANKS):
        writer = TraceWriter(tmp_path, header := Header(rank, [0] * RANKS, [rank], {"a": EXPERTS, "b": 4}))
        for call in range(CALLS):
            ids = luck.integers(4, size=(100 + call, 2))
            ids[0, 0] = -1 if call == 5 else 0
            writer.write_sample(1, call, call, len(ids), ids[:50], np.bincount(ids[ids >= 0], minlength=4))
        for _ in range(CALLS):
            writer.write_step(np.zeros(1, header.step_type))
        writer.close()
    return tmp_path


def loads_of(samples):
    return [[(sample.tokens, sample.load.tolist()) for sample in of_rank] for of_rank in samples]


@pytest.mark.parametrize(("tokens", "with_ids"), [(0, 4), (RANKS * 1000, 20), (10**6, CALLS)])
def test_all_loads_are_read_and_the_ids_cover_every_call(folder, tokens, with_ids):
    whole, part = Trace(folder).samples("b"), Trace(folder).samples("b", tokens)
    assert loads_of(part) == loads_of(whole)
    has_ids = np.array([[sample.ids.size > 0 for sample in of_rank] for of_rank in part])
    assert has_ids.shape == (RANKS, CALLS)
    assert has_ids.any(0).all()
    assert set(has_ids.sum(1)) <= {with_ids, with_ids + 1}  # The load of call 5 does not add up, so it is read whole.
    for rank, call in zip(*has_ids.nonzero(), strict=True):
        np.testing.assert_equal(part[rank][call].ids, whole[rank][call].ids)
    assert Trace(folder).samples("a", tokens) == []


def test_damaged_loads_and_other_steps_are_left_out_without_the_ids_too(folder):
    size = Trace(folder).headers[0].sample_type.itemsize
    data = bytearray((file := folder / "rank-00000.routes").read_bytes())
    data[(2 * 20 + 1) * size + 21] ^= 1
    file.write_bytes(data[:-10])
    whole, part = (Trace(folder, range(2, CALLS)).samples("b", tokens) for tokens in (None, 0))
    assert loads_of(part) == loads_of(whole)
    assert [sample.tokens - 100 for sample in part[0]] == [call for call in range(2, CALLS - 1) if call != 20]
