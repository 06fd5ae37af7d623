"""A spread model keeps its protections in a process that has only unpickled it."""

import pickle

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks

import moe_comm as mc


def build_layer():
    return mc.MoE(mc.TopKRouter(8, 4, 2), mc.Experts(8, 8, 4))


def build_mixtral():
    from hf_models import small_model

    return mc.hf.convert(small_model("mixtral"))


def spread_and_pickled(build):
    return pickle.dumps(mc.parallelize(build(), mc.Topology(), data_parallel=None))


def guards_wrappers_and_optimizers(pickles):
    layer = pickle.loads(pickles[dist.get_rank()])
    with pytest.raises(RuntimeError, match="would copy rank 0's experts"):
        torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(layer))
    optimizer = torch.optim.AdamW(mc.expert_parameters(layer))
    for parameter in mc.expert_parameters(layer):
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert [len(state["exp_avg"]) for state in optimizer.state.values()] == [2, 2]
    assert [len(state["exp_avg"]) for state in optimizer.state_dict()["state"].values()] == [4, 4]


def draws_lora_for_all_experts(pickles):
    from hf_models import with_lora

    def first_matrices(model):
        torch.manual_seed(0)
        return next(value for name, value in with_lora(model).state_dict().items() if "experts.lora_A" in name)

    spread = first_matrices(pickle.loads(pickles[dist.get_rank()]))
    torch.testing.assert_close(spread.full_tensor(), first_matrices(build_mixtral()))


@pytest.mark.parametrize(
    ("build", "check"), [(build_layer, guards_wrappers_and_optimizers), (build_mixtral, draws_lora_for_all_experts)]
)
def test_unpickling_installs_the_hooks(two_ranks, build, check):
    if build is build_mixtral:
        pytest.importorskip("peft")
    pickles = two_ranks.run(spread_and_pickled, build)
    with Ranks(2) as new_processes:
        new_processes.run(check, pickles)
