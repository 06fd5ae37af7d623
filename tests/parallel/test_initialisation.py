"""One seed gives the same model under every layout, whoever initialises it."""

import functools
import warnings
from contextlib import nullcontext

import pytest
import torch
from helpers import own_tokens, small_layer, thorough
from models import Model, whole, whole_state
from ranks import topology
from torch import nn
from torch.testing import assert_close

import moe_comm as mc

LAYOUTS = [(4, "ddp"), (2, "fsdp"), *thorough((1, "fsdp"), (4, "fsdp"), (2, None))]


def each_module(module):
    if isinstance(module, nn.Linear):
        module.weight.data = 0.1 * torch.randn(module.weight.shape)
    elif isinstance(module, nn.Embedding):
        nn.init.orthogonal_(module.weight)[3].zero_()
    elif isinstance(module, mc.Experts):
        for matrix in module.gate_up_proj:
            nn.init.xavier_normal_(matrix)
    elif isinstance(module, mc.MoE):  # A parent, which scales what its children have drawn.
        for name, parameter in module.named_parameters():
            if "down_proj" in name:
                parameter.div_(parameter.std())


def whole_model(module):
    for parameter in [p for p in module.parameters() if p.dim() > 1] if isinstance(module, Model) else ():
        nn.init.trunc_normal_(parameter, std=0.02, a=-0.04, b=0.04)


def built(build, layout, init=None):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = build()
    if layout is not None:
        model = mc.parallelize(model, topology(layout[0]), data_parallel=layout[1])
    return mc.materialize(model, "cpu", init)


def same_under_every_layout(build, init=None):
    expected = whole_state(alone := built(build, None, init))
    for layout in LAYOUTS:
        state = whole_state(model := built(build, layout, init))
        assert_close(state, {name: expected[name] for name in state}, atol=0, rtol=0)
        assert_close(list(map(whole, model.buffers())), list(alone.buffers()))
    return expected


def distinct(stack):
    return len(stack.flatten(1).unique(dim=0)) == len(stack)


@pytest.mark.parametrize(("modules", "count"), [(False, 8), (False, 5), (True, 6)])
@pytest.mark.parametrize("init", [each_module, whole_model])
def test_an_init_function(four_ranks, init, modules, count):
    state = four_ranks.run(same_under_every_layout, functools.partial(Model, 0, modules, count), init)[0]
    downs = torch.cat([own.view(-1, 16, 12) for name, own in state.items() if "experts" in name and "down" in name])
    assert distinct(downs)
    if init is whole_model:
        assert 0.03 < downs.abs().max() <= 0.04
    else:
        assert_close(downs.std((1, 2)), torch.ones(len(downs)))
        assert not state["embedding.weight"][3].any()


def with_a_generator_of_its_own(layout):
    generator = torch.Generator().manual_seed(1)

    def init(module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, generator=generator)

    return whole_state(built(functools.partial(small_layer, 5, shared=True), layout, init))


def test_an_init_function_with_a_generator_of_its_own(four_ranks):
    state = four_ranks.run(with_a_generator_of_its_own, (4, "fsdp"))[0]
    assert_close(state, with_a_generator_of_its_own(None), atol=0, rtol=0)
    assert distinct(state["experts.down_proj"])
    assert not torch.equal(state["shared_expert.up_proj.weight"], state["shared_expert.gate_proj.weight"])


def with_initialisers():
    small = functools.partial(nn.init.normal_, std=0.01)
    return mc.MoE(mc.TopKRouter(16, 8, 2, init=small), mc.Experts(16, 16, 8, init=nn.init.orthogonal_, down_init=small))


def test_initialisers_of_experts_and_routers(four_ranks):
    state = four_ranks.run(same_under_every_layout, with_initialisers)[0]
    assert_close((up := state["experts.gate_up_proj"]).mT @ up, torch.eye(16).expand(8, -1, -1))
    assert distinct(up)
    assert [state[name].std().item() for name in ("router.weight", "experts.down_proj")] == pytest.approx(
        [0.01] * 2, rel=0.2
    )
    torch.manual_seed(0)
    assert_close(with_initialisers().state_dict(), state)


def of_transformers(family):
    from hf_models import small_model

    return mc.hf.convert(small_model(family))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_transformers_model(four_ranks, family):
    pytest.importorskip("transformers")
    four_ranks.run(same_under_every_layout, build := functools.partial(of_transformers, family))
    with warnings.catch_warnings(action="error"):
        model, usual = built(build, None), build()
    assert_close(dict(model.named_buffers()), dict(usual.named_buffers()))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen3_moe")
    for (name, ours), theirs in zip(model.named_parameters(), usual.parameters(), strict=True):
        if "proj_bias" not in name and ours.numel() > 31:  # `small_model` draws those itself.
            assert_close(torch.std_mean(ours), torch.std_mean(theirs), atol=0.08, rtol=0, msg=name)
    assert distinct(model.model.layers[1].mlp.experts.down_proj)


def test_only_meta_tensors_are_filled_and_none_is_forgotten():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.loaded = nn.Linear(2, 2)
            self.scale, self.shift = (nn.Parameter(torch.empty(2, device="meta")) for _ in "ab")

    def init(module):
        for name, parameter in module.named_parameters():
            if name != "shift":
                nn.init.ones_(parameter)

    before = (model := Scaled()).loaded.weight.clone()
    with pytest.raises(ValueError, match=r"^scale is on the meta device.* give init="):
        mc.materialize(model, "cpu")
    with pytest.warns(UserWarning, match="nothing has given values to shift"):
        mc.materialize(model, "cpu", init)
    assert_close((model.scale.data, model.loaded.weight), (torch.ones(2), before))
    with pytest.raises(ValueError, match="this model has none"):
        mc.materialize(model, "cpu", init)
    with pytest.raises(ValueError, match="has replaced weight"):
        mc.materialize(nn.Linear(2, 2, device="meta"), "cpu", lambda m: setattr(m, "weight", nn.Parameter(before)))
    with pytest.raises(ValueError, match="must fill its whole argument in place"):
        mc.Experts(2, 2, 2, init=torch.randn_like)


def first_step(count, data_parallel, how):
    layer = small_layer(count, **{"padded": True, "max_tokens": 4} if how == "compiled" else {})
    for stack in mc.expert_parameters(layer) if how == "upcycled" else ():
        stack.data[:] = stack.data[0].clone()
    model = mc.parallelize(layer, topology(), data_parallel=data_parallel)
    for parameter in model.parameters() if how in ("drawn", "compiled") else ():
        nn.init.normal_((parameter.to_local() if data_parallel == "fsdp" else parameter).detach())
    if how == "compiled":
        layer.compile(fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="have become copies") if how in ("drawn", "compiled") else nullcontext():
        model(own_tokens(4, 16)).sum().backward()


@pytest.mark.parametrize(
    ("count", "data_parallel", "how"),
    [
        (8, "ddp", "drawn"),
        (2, "fsdp", "drawn"),
        (3, None, "compiled"),
        (8, "ddp", "as built"),
        (8, "ddp", "upcycled"),
        (2, "fsdp", "upcycled"),
    ],
)
def test_ranks_that_have_drawn_each_others_experts_are_stopped(two_ranks, count, data_parallel, how):
    two_ranks.run(first_step, count, data_parallel, how)
