"""A save that only one rank makes raises at once, and one that a rank is late for succeeds."""

import time

import pytest
import torch.distributed as dist
from helpers import own_tokens, sharded_layer
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc


def saves_alone(folder, how, others_are_in):
    layer = sharded_layer()
    if how == "save_pretrained":
        from hf_models import small_model

        model = mc.parallelize(mc.hf.convert(small_model("qwen3_moe")), topology())
    saves = {
        "save_checkpoint": lambda: mc.save_checkpoint(folder, layer),
        "Checkpoints": lambda: mc.Checkpoints(folder, background=False).save(1, layer),
        "save_pretrained": lambda: mc.hf.save_pretrained(model, folder),
    }
    before = layer(own_tokens(4, 16))
    if dist.get_rank() == 0:
        with pytest.raises(mc.CheckpointError, match=f"every rank must save.* waits for rank 0 in {others_are_in}"):
            saves[how]()
        assert not folder.exists()
    if others_are_in == "a barrier":
        dist.barrier()
    assert_close(layer(own_tokens(4, 16)), before)
    saves[how]()
    assert any(folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "others_are_in"),
    [("save_checkpoint", "a barrier"), ("Checkpoints", "a pass"), ("save_pretrained", "a barrier")],
)
def test_a_save_on_one_rank_raises_and_the_job_can_go_on(two_ranks, tmp_path, how, others_are_in):
    two_ranks.run(saves_alone, tmp_path / "saved", how, others_are_in, limit=60)


def arrives_late(folder):
    """Rank 1 has sent more messages than rank 0, and still waits in a collective that rank 0 has finished."""
    layer, rank, x = sharded_layer(), dist.get_rank(), own_tokens(1)
    if rank in (1, 2):
        dist.send(x, 2) if rank == 1 else dist.recv(x, 1)
    time.sleep(3 * (rank == 3))
    dist.gather(x, [x.clone() for _ in range(4)] if rank == 1 else None, dst=1)
    mc.save_checkpoint(folder, layer, extra={"step": 3})
    assert mc.load_checkpoint(folder, layer) == {"step": 3}


@pytest.mark.slow
def test_a_late_rank_is_waited_for(four_ranks, tmp_path):
    four_ranks.run(arrives_late, tmp_path, limit=60)
