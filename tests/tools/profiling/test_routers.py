"""Recording a model that does not use our layer, by naming its routers."""

import copy

import pytest
import torch
from helpers import small_layer
from recordings import report
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moe_comm as mc

RESULTS = {
    "ids and a map, as torchtitan's": lambda scores, ids: (scores.gather(2, ids), ids, scores > 0),
    "flat ids and counts": lambda scores, ids: {"ids": ids.flatten(0, 1), "counts": ids.flatten().bincount()},
    "a routing map, as Megatron-Core's": lambda scores, ids: (scores, (scores < -1e9).scatter(2, ids, True)),
}


class Router(nn.Module):
    def __init__(self, result, **attributes):
        super().__init__()
        self.gate, self.result, self.load = nn.Linear(16, 8), result, torch.zeros(8, dtype=torch.int64)
        vars(self).update(attributes)

    def forward(self, x):
        ids = (scores := self.gate(x)).topk(2).indices
        self.load = self.load + ids.flatten().bincount(minlength=8)
        return self.result(scores, ids)


class Block(nn.Module):
    def __init__(self, *arguments, **attributes):
        super().__init__()
        self.router = Router(*arguments, **attributes)

    def forward(self, x):
        self.router(x)
        return x.sin()


def model_with(result, **attributes):
    return nn.Sequential(*(Block(result, **attributes) for _ in range(2)))


def tokens():
    return torch.randn(3, 5, 16, requires_grad=True)


@pytest.mark.parametrize("form", RESULTS)
def test_each_choice_is_counted_once(tmp_path, command, form):
    model = model_with(RESULTS[form], num_experts=8, topk=2)
    with mc.record_traffic(model, tmp_path, routers="*.router*") as recorder:
        copy.deepcopy(model)(tokens())
        for _ in range(3):
            checkpoint(model, tokens(), use_reentrant=False).sum().backward()
            recorder.step()
    result = report(command, tmp_path)
    loads = {f"{number}.router": (block.router.load // 2).tolist() for number, block in enumerate(model)}
    assert {layer["name"]: layer["load"] for layer in result["by_layer"]} == loads
    assert [part["name"] for part in result["verdict"]["parts"]] == ["before", "unmeasured"]
    assert "does not use moe_comm's layer" in result["caveats"][0]
    assert "DispatchConfig" in command("plan", tmp_path, "--nodes", 2, "--ranks-per-node", 2, "--ffn", 8)
    assert not model[0].router._forward_hooks


def test_a_router_that_gives_scores_alone_needs_a_function(tmp_path, command):
    model = model_with(lambda scores, ids: scores)
    with mc.record_traffic(model, tmp_path, routers=["0.router"], num_experts=8, expert_ids=lambda s: s.topk(2)[1]):
        model(tokens())
    assert report(command, tmp_path)["by_layer"][0]["load"] == model[0].router.load.tolist()


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (None, {}, "name its routers"),
        (None, {"num_experts": 8}, "name those with routers="),
        (None, {"routers": "*.moe"}, "no module is named like.*1.router"),
        (None, {"routers": "*.router"}, "pass num_experts="),
        (lambda scores, ids: scores, {"routers": "*.router", "num_experts": 8}, r"float32 \[3, 5, 8\].*expert_ids="),
        (lambda scores, ids: (ids, ids), {"routers": "*.router", "num_experts": 8}, "not one tensor of ids"),
        (lambda scores, ids: scores > 0, {"routers": "*.router", "num_experts": 8}, "a top_k"),
    ],
)
def test_what_cannot_be_recorded_is_refused(tmp_path, result, options, message):
    with pytest.raises(ValueError, match=message), mc.record_traffic(model := model_with(result), tmp_path, **options):
        model(tokens())


def test_too_few_experts_stop_the_recording(tmp_path):
    model = model_with(lambda scores, ids: ids)
    stopped = pytest.warns(UserWarning, match="recording has stopped.*pass the right num_experts")
    with stopped as seen, mc.record_traffic(model, tmp_path, routers="*.router", num_experts=2):
        model(tokens())
    assert len(seen) == 1


@pytest.mark.parametrize("is_ours", [False, True])
def test_recording_leaves_gradients_alone_under_selective_checkpointing(tmp_path, is_ours):
    model, x = small_layer() if is_ours else Block(lambda scores, ids: ids, num_experts=8), tokens()

    def forward(x):
        x = model(x)
        for number in range(8):
            x = (x.to(torch.float32, copy=True) + number).sin()
        return x

    def policy(context, operation, *arguments, dtype=None, **options):
        saves = operation == torch.ops.aten._to_copy.default and dtype == torch.float32
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    def gradient():
        y = checkpoint(forward, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))
        return torch.autograd.grad(y.sum(), x)[0]

    expected = gradient()
    with mc.record_traffic(model, tmp_path, routers=None if is_ours else "router"):
        assert torch.equal(gradient(), expected)


@pytest.mark.parametrize(
    ("numbers", "names"),
    [([None, None], ["0.decoder.layers.0", "1.decoder.layers.0"]), ([1, 3], ["decoder.layers.0", "decoder.layers.2"])],
)
def test_pipeline_stages_that_number_their_layers_alike_stay_apart(tmp_path, command, numbers, names):
    blocks = [Block(lambda scores, ids: ids, num_experts=8, layer_number=number) for number in numbers]
    stages = [nn.ModuleDict({"decoder": nn.ModuleDict({"layers": nn.Sequential(block)})}) for block in blocks]
    with mc.record_traffic(stages, tmp_path, routers="*.router"):
        blocks[1](blocks[0](tokens()))
    loads = {layer["name"]: layer["load"] for layer in report(command, tmp_path)["by_layer"]}
    assert loads == {f"{name}.router": block.router.load.tolist() for name, block in zip(names, blocks, strict=True)}
