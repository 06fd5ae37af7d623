"""Muon on stacks is torch's Muon on each of their matrices."""

import pytest
import torch
from helpers import thorough
from models import Model, whole_state
from ranks import topology
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.parallel.discovery import stores_by_parameter

SETTINGS = {"lr": 0.05, "weight_decay": 0.2, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}


def gradient(name, shape, step):
    """Given ones, since the iteration runs in bf16, and would blow up the last bits of computed ones."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(name) + 100 * step))


def by_torch(count, steps, nesterov):
    state = {}
    for name, parameter in Model(num_experts=count).named_parameters():
        if parameter.dim() > 1:
            matrices = [nn.Parameter(own.clone()) for own in parameter.detach().view(-1, *parameter.shape[-2:])]
            optimizer = torch.optim.Muon(matrices, nesterov=nesterov, **SETTINGS)
            for step in range(steps):
                for matrix, grad in zip(
                    matrices, gradient(name, parameter.shape, step).view(-1, *parameter.shape[-2:]), strict=True
                ):
                    matrix.grad = grad
                optimizer.step()
            state[name] = torch.stack(matrices).view(parameter.shape).detach()
    return state


def follows_torch(folder, count, nesterov):
    layouts = [(4, "ddp"), (2, "fsdp"), *thorough((1, "fsdp"), (4, "fsdp")), (2, "ddp")]
    expected = by_torch(count, len(layouts), nesterov)
    for step, (expert_parallel, data_parallel) in enumerate(layouts):
        inner = Model(seed=step, num_experts=count)
        model = mc.parallelize(inner, topology(expert_parallel), data_parallel=data_parallel)
        own = {name: parameter for name, parameter in inner.named_parameters() if name in expected}
        optimizer = mc.Muon(own.values(), **{} if step else SETTINGS | {"nesterov": nesterov})
        if step:
            mc.load_checkpoint(folder, model, optimizer)
        stores = stores_by_parameter(model)
        for name, parameter in own.items():
            grad = gradient(name, expected[name].shape, step)
            if isinstance(parameter, DTensor):
                grad = distribute_tensor(grad, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.grad = stores[parameter].local(grad) if parameter in stores else grad
        optimizer.step()
        mc.save_checkpoint(folder, model, optimizer)
    state = whole_state(model)
    assert_close({name: state[name] for name in expected}, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(("count", "nesterov"), [(8, True), (6, False)])
def test_it_follows_torch_from_layout_to_layout(four_ranks, tmp_path, count, nesterov):
    four_ranks.run(follows_torch, tmp_path, count, nesterov)


def steps_transposed_experts():
    from hf_models import small_model

    for data_parallel in ("ddp", "fsdp"):
        model = mc.hf.convert(small_model("gpt_oss"))
        experts = model.model.layers[0].mlp.experts
        expected = {}
        for name in ("gate_up_proj", "down_proj"):
            stack = getattr(experts, name)
            matrices = [nn.Parameter(matrix.T.clone()) for matrix in stack.detach()]
            for matrix, grad in zip(matrices, gradient(name, stack.shape, 0), strict=True):
                matrix.grad = grad.T
            torch.optim.Muon(matrices, lr=0.05).step()
            expected[name] = torch.stack(matrices).mT.detach()
        mc.parallelize(model, topology(), data_parallel=data_parallel)
        for name, whole in expected.items():
            stack, grad = getattr(experts, name), gradient(name, whole.shape, 0)
            if isinstance(stack, DTensor):
                grad = distribute_tensor(grad, stack.device_mesh, stack.placements, src_data_rank=None)
            stack.grad = stores_by_parameter(model)[stack].local(grad)
            mc.Muon([stack], lr=0.05).step()
            assert_close(stores_by_parameter(model)[stack].whole(stack.detach()).full_tensor(), whole)


def test_transposed_experts_get_the_step_of_a_linear_layer(two_ranks):
    pytest.importorskip("transformers")
    two_ranks.run(steps_transposed_experts)


def test_what_is_no_matrix_of_one_expert_is_refused():
    layer = mc.MoE(mc.TopKRouter(4, 4, 2), mc.Experts(4, 4, 4, bias=True))
    with pytest.raises(ValueError, match=r"\[4, 8\] runs over experts, which it would mix.*AdamW"):
        mc.Muon(layer.parameters())
    with pytest.raises(ValueError, match=r"\[3\] is neither"):
        mc.Muon([layer.router.weight]).add_param_group({"params": [torch.zeros(3)]})
