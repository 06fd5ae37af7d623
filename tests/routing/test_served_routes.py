"""Replaying servers' arrays in a model of the user's own, and under every kind of activation checkpointing."""

import base64
import copy
import functools
import gc

import numpy as np
import pytest
import torch
from helpers import small_layer
from hypothesis import given
from hypothesis import strategies as st
from routes import as_npy_in_base64, served
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc


class Model(nn.Module):
    """A dense layer, and two MoE layers."""

    def __init__(self, top_k=2, experts=8, **dispatch):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.blocks = nn.ModuleList([nn.Linear(16, 16), *(small_layer(experts, top_k, **dispatch) for _ in range(2))])
        self.call = lambda block, x: block(x)

    def forward(self, tokens, attention_mask=None, position_ids=None, cu_seqlens=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + self.call(block, x).tanh()
        return x


def taken(model, routes, *args, **kwargs):
    """The ids `[..., MoE layers, k]` that the model takes while it replays `routes`."""
    with torch.no_grad(), mc.replay_routes(model, routes), mc.record_routes(model) as seen:
        model(*args, **kwargs)
    return torch.stack([passes[0] for passes in seen.values()], -2)


def tokens(*shape):
    return torch.arange(np.prod(shape)).view(shape) % 31 + 1


FORMS = {
    "uint8": lambda ids: ids,
    "uint16": lambda ids: ids.astype(np.uint16),
    "big-endian": lambda ids: ids.astype(">i4"),
    "torch uint8": torch.from_numpy,
    "torch uint16": lambda ids: torch.from_numpy(ids.astype(np.uint16)),
    "nested lists": np.ndarray.tolist,
    "MoE layers alone": lambda ids: ids[:, 1:],
    "npy in base64": as_npy_in_base64,
    "flat": lambda ids: ids.astype(np.int32).ravel(),
    "flat list": lambda ids: ids.ravel().tolist(),
    "flat in base64": lambda ids: base64.b64encode(ids.astype(np.int32).tobytes()).decode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_requests_routes_is_followed(form):
    model, ids = Model(experts=256), served(6, 0, layers=3, experts=256, dense=1)
    assert taken(model, FORMS[form](ids), tokens(1, 6))[0, :5].tolist() == ids[:, 1:].tolist()
    in_a_list = taken(model, [None, FORMS[form](ids), ""], tokens(3, 6))
    assert in_a_list[1, :5].tolist() == ids[:, 1:].tolist()
    assert_close(in_a_list[::2], taken(model, [None] * 3, tokens(3, 6))[::2])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), min_size=1, max_size=4), st.integers(1, 4))
def test_routes_line_up_through_padding_and_micro_batches(rows, micro_batch):
    model, mask = Model(), torch.zeros(len(rows), 8, dtype=torch.int64)
    for row, (before, length) in zip(mask, rows, strict=True):
        row[before : before + length] = 1
    arrays = [served(length, seed) for seed, (_, length) in enumerate(rows)]
    for routes in (arrays, mc.pad_routes(model, arrays, mask)):
        with mc.replay_routes(model, routes), mc.record_routes(model) as seen:
            for part in mask.split(micro_batch):
                model(tokens(*part.shape), part)
        got = torch.stack([torch.cat(passes) for passes in seen.values()], 2)
        assert [row[real == 1][:-1].tolist() for row, real in zip(got, mask, strict=True)] == [
            ids.tolist() for ids in arrays
        ]


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1]])},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 0]])},
        {"cu_seqlens": torch.tensor([0, 3, 6, 10, 12, 12])},
    ],
)
def test_routes_line_up_through_packed_rows_that_are_filled_up(packing):
    batch, arrays = tokens(2, 6), [served(3, 0), served(3, 1), served(4, 2)]
    batch[1, 4:] = 0
    got = taken(Model(), arrays, batch, **packing)
    assert [got[0, :2].tolist(), got[0, 3:5].tolist(), got[1, :3].tolist()] == [ids.tolist() for ids in arrays]


def test_a_packed_sequence_of_one_repeated_token_keeps_its_routes():
    arrays, positions = [served(3, 0), served(3, 1)], torch.tensor([[0, 1, 2, 0, 1, 2]])
    got = taken(Model(), arrays, torch.tensor([[1, 1, 1, 2, 2, 2]]), position_ids=positions)
    assert got[0, 3:5].tolist() == arrays[1].tolist()


class OwnRouter(mc.TopKRouter):
    def forward(self, x, mask=None, *, expert_ids=None):
        return super().forward(x, mask, expert_ids=expert_ids)


@pytest.mark.parametrize("kind", [mc.TopKRouter, mc.SinkhornRouter, OwnRouter])
@pytest.mark.parametrize("gap", [0, -1])
def test_the_router_chooses_where_a_route_is_missing_and_a_layers_mask_shows_the_padding(kind, gap):
    layer, x = mc.MoE(kind(16, 8, 2), mc.Experts(16, 8, 8)).eval(), torch.randn(1, 8, 16)
    ids, mask = served(6, 0, layers=1).astype(np.int16), torch.arange(8)[None] >= 2
    ids[:2] = gap
    expected = layer.router(x, mask).expert_ids
    expected[4:7] = torch.from_numpy(ids[2:, 0])
    assert_close(taken(layer, [ids], x, mask=mask)[0, :, 0], expected)


def test_with_top_1_a_zero_is_an_expert_and_a_run_of_zeros_is_a_gap():
    model, ids = Model(top_k=1), np.full((11, 3, 1), 5)
    ids[:, 0] = ids[:4] = ids[6] = ids[8, 1] = 0
    got, own = taken(model, [ids], tokens(1, 12))[0], taken(model, [None], tokens(1, 12))[0]
    assert own[:4].any()
    assert_close(got[:4], own[:4])
    assert got[4:11].tolist() == ids[4:, 1:].tolist()


LEFT_PADDED = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([served(3, 0), served(6, 1)], "sequence 0 of the batch has 4 tokens"),
        ([served(6, 1), served(4, 0)], "sequence 0 of the batch has 4 tokens"),
        ([served(4, 0)], "has 2 sequences"),
        ([served(4, 0, layers=4), None], "2 MoE layers or for all of its 3"),
        ([served(4, 0) + 8, None], "names expert"),
        ([served(4, 0).astype(float), None], "must be expert ids"),
        ([served(4, 0), served(6, 1, top_k=3)], "routes of one model"),
        ([served(4, 0, top_k=3), None], "3 experts for a token"),
        ([as_npy_in_base64(served(4, 0))[:-8], None], "truncated"),
        (["no base64", None], "not an array"),
        ([np.ones(17, int), None], "no whole number of tokens"),
        (np.stack([np.pad(served(4, 0), ((0, 2), (0, 0), (0, 0))), served(6, 1)]), "padded on the other side"),
        (np.stack([served(4, 0)] * 2), "do not fit a batch of 2 x 6"),
    ],
)
def test_routes_that_do_not_fit_are_refused(routes, message):
    with pytest.raises(ValueError, match=message):
        taken(Model(), routes, tokens(2, 6), LEFT_PADDED)


def test_routes_that_no_pass_takes_are_noticed():
    model = Model()
    with pytest.warns(UserWarning, match="1 requests left"):
        taken(model, [None] * 3, tokens(2, 6))
    with pytest.raises(ValueError, match="more routes than"):
        mc.pad_routes(model, [None] * 3, LEFT_PADDED)
    with pytest.raises(ValueError, match="not an array"), mc.replay_routes(model, ["?"]):
        pass


def checkpointed(function, *kinds):
    for reentrant in kinds:
        function = functools.partial(checkpoint, function, use_reentrant=reentrant)
    return function


def is_hooked(model):
    return any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("kinds", [[False], [True], [False, False], [True, True], [False, True], [True, False]])
@pytest.mark.parametrize("order", ["sum", "first to last", "last to first", "twice"])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_each_waiting_pass_is_recomputed_with_its_own_routes(kinds, order):
    """All passes have the same tokens, and the first and the last replay nothing."""

    def passes(checkpoints):
        torch.manual_seed(0)
        model, batch = Model(), tokens(1, 6)
        model.call = lambda block, x: checkpointed(block, *checkpoints)(x)
        outputs = [model(batch)]
        # A reentrant checkpoint inside one of the other kind needs a block for each pass.
        for seeds in ([0], [1]) if kinds == [True, False] else ([0, 1], [2]):
            with mc.replay_routes(model, [served(6, seed) for seed in seeds]):
                outputs += [model(batch) for _ in seeds]
        outputs.append(model(batch))
        return model, [(number + 1) * out.square().sum() for number, out in enumerate(outputs)]

    model, losses = passes(kinds)
    if order == "twice":
        sum(losses).backward(retain_graph=True)
        model.zero_grad()
    for loss in {"first to last": losses, "last to first": losses[::-1]}.get(order, [sum(losses)]):
        loss.backward()
    got = [parameter.grad.clone() for parameter in model.parameters()]
    assert not is_hooked(model)

    expected, losses = passes([])
    sum(losses).backward()
    assert_close(got, [parameter.grad for parameter in expected.parameters()], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside the block", "around the block"])
def test_a_checkpoint_may_hold_several_calls_or_the_whole_block(reentrant, place):
    layer, x = small_layer(), torch.randn(1, 6, 16, requires_grad=True)

    def replayed(x, kinds=()):
        with mc.replay_routes(layer, [served(6, seed, layers=1) for seed in range(2)]):
            return checkpointed(lambda x: layer(layer(x) + x), *kinds)(x)

    def gradients(y):
        layer.zero_grad()
        y.square().sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    got = gradients(replayed(x, [reentrant]) if place == "inside the block" else checkpointed(replayed, reentrant)(x))
    assert_close(got, gradients(replayed(x)))
    assert not is_hooked(layer)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_passes_without_a_backward_pass_leave_nothing_behind(reentrant):
    model = Model()
    model.call = lambda block, x: checkpointed(block, reentrant)(x)
    with torch.set_grad_enabled(not reentrant), mc.replay_routes(model, [served(6, 0)]):
        model(tokens(1, 6))
    gc.collect()
    model(tokens(1, 6))
    assert not is_hooked(model)


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", [{}, {"padded": True, "max_tokens": 8}])
def test_a_model_that_has_been_compiled_already_replays(dispatch):
    model, batch, routes = Model(**dispatch), tokens(2, 4), [served(3, 0), served(4, 1)]
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    plain = compiled(batch, mask)
    with mc.replay_routes(compiled, routes * 2):
        replayed = compiled(batch, mask)
        assert_close(replayed, model(batch, mask))
    assert not torch.allclose(replayed, plain)
    assert_close(compiled(batch, mask), plain)


def test_the_passes_of_a_generation_are_joined_even_in_a_copy_of_the_recording():
    model, batch = Model(), tokens(2, 7)
    with torch.no_grad(), mc.record_routes(model) as routes:
        for part in batch[:, :-1].split([4, 1, 1], 1):
            model(part)
    expected = torch.stack([torch.cat(passes, 1) for passes in routes.values()], 2)
    for block in model.blocks[1:]:
        block.router.reset_parameters()
    for recording in (routes, copy.deepcopy(routes)):
        assert_close(taken(model, recording, batch)[:, :-1], expected)
