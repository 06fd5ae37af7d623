"""An optimizer gives the same weights under every layout, or is refused."""

import functools
import importlib.util

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from models import whole_state
from ranks import topology
from torch import nn
from torch.testing import assert_close

import moe_comm as mc


class Custom(torch.optim.Optimizer):
    """Takes its steps along `direction`, and makes its state when it is built."""

    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.0})  # as at the start of a warm-up
        self.direction, self.steps = direction, []
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["sum"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.steps.append(group["lr"])
        for parameter in group["params"]:
            total = self.state[parameter]["sum"].add_(parameter.grad)
            parameter.sub_(self.direction(total, parameter, group["params"]), alpha=group["lr"])
        group["lr"] = 0.1


def by_trust_ratio(total, parameter, _):
    return total * parameter.norm() / total.norm()


def by_global_norm(total, _, parameters):
    return total / sum(parameter.grad.norm() for parameter in parameters)


def by_reduced_norm(total, *_):
    dist.all_reduce(squares := total.square().sum())
    return total / squares.sqrt()


def with_noise(total, *_):
    return total + torch.randn_like(total)


def custom(direction):
    return functools.partial(Custom, direction=direction)


def trained(make_optimizer, expert_parallel, data_parallel="ddp", modules=False):
    torch.manual_seed(0)
    layer = small_layer(4)
    if modules:
        layer = mc.MoE(layer.router, nn.ModuleList(mc.GatedMLP(16, 8) for _ in range(4)))
    model = mc.parallelize(layer.double(), topology(expert_parallel), data_parallel=data_parallel)
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(own_tokens(32, 16).double()).square().mean()).backward()
        return loss

    for _ in range(3):
        closure()
        optimizer.step(*[closure] * isinstance(optimizer, torch.optim.LBFGS))
    assert len(getattr(optimizer, "steps", range(3))) == 3
    return whole_state(model)


def refuses_what_mixes_experts():
    mixing = [torch.optim.Adafactor, torch.optim.LBFGS, custom(by_trust_ratio), custom(by_global_norm)]
    mixing.append(functools.partial(torch.optim.Adafactor, lr=torch.tensor(0.01), foreach=True))
    if importlib.util.find_spec("transformers"):
        from transformers import Adafactor

        mixing += [Adafactor, functools.partial(Adafactor, lr=1e-3, scale_parameter=False, relative_step=False)]
    for make_optimizer in mixing:
        with pytest.raises(ValueError, match=r"depends on other experts.*expert_parameters"):
            trained(make_optimizer, 2)
    with pytest.raises(ValueError, match="depends on other experts"):
        trained(custom(by_global_norm), 2, modules=True)


def test_an_update_that_spans_experts_is_refused(two_ranks):
    two_ranks.run(refuses_what_mixes_experts)


def accepts_the_others():
    for make_optimizer in (torch.optim.Adagrad, torch.optim.NAdam, torch.optim.Rprop, custom(lambda total, *_: total)):
        assert_close(trained(make_optimizer, 2), trained(make_optimizer, 1))
    trained(custom(with_noise), 2)
    trained(custom(by_reduced_norm), 2)
    calls = torch.zeros(())
    trained(custom(lambda total, *_: total / calls.add_(1)), 2)
    assert calls == 3 * 3, "a trial must leave the job's own tensors alone"
    expected, state = trained(torch.optim.Adafactor, 1, modules=True), trained(torch.optim.Adafactor, 2, modules=True)
    assert_close(state, {name: expected[name] for name in state})
    assert_close(trained(custom(by_trust_ratio), 2, "fsdp"), trained(custom(by_trust_ratio), 1))

    layer = small_layer()
    layer.experts.requires_grad_(False)
    model = mc.parallelize(layer, topology())
    (optimizer := torch.optim.Adafactor(model.parameters())).step()
    layer.experts.requires_grad_()
    with pytest.raises(ValueError, match="depends on other experts"):
        optimizer.step()


def test_an_update_that_does_not_depend_on_the_layout_is_left_alone(two_ranks):
    two_ranks.run(accepts_the_others)
