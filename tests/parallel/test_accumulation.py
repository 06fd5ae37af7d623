"""`accumulate_gradients` against the plain loop, on real ranks."""

import functools
import threading
import traceback
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import THOROUGH, exchange_log, in_flight, own_tokens, passes_overlap, small_layer, started, thorough
from hf_models import small_model, token_ids, with_lora
from models import HIDDEN, Model, batch, task_loss
from ranks import topology
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.collectives import BucketAverager
from moe_comm.parallel.accumulation import warn_of_plain_loop
from moe_comm.tools.diagnostics.measure import peak_bytes

PARTS = 3
CHECKPOINTS = {
    "checkpoint": {},
    "keep rows": {"context_fn": mc.keep_exchanged_rows},
    "reentrant": {"checkpoint_impl": CheckpointImpl.REENTRANT},
}


def build(data_parallel="ddp", expert_parallel=2, wrap=None, change=None, model=None, **options):
    model = Model(**(model or {}))
    model.blocks["2"] = Model(seed=1).blocks["0"]
    for name, block in model.blocks.items():
        block.norm = nn.Sequential(block.norm, nn.Dropout(0.2))
        block.moe.shared_expert = nn.Sequential(block.moe.shared_expert, nn.Dropout(0.2))
        if change is not None:
            change(block)
        if wrap == "compile":
            block.compile(backend="aot_eager")
        elif wrap is not None:
            model.blocks[name] = checkpoint_wrapper(block, **CHECKPOINTS[wrap])
    if data_parallel == "own ddp":
        return DistributedDataParallel(mc.parallelize(model, topology(expert_parallel, 2), data_parallel=None))
    model = mc.parallelize(model, topology(expert_parallel, 2), data_parallel=data_parallel, **options)
    if wrap == "reentrant":
        mc.attach_aux_loss(model, 1.0)
    return model


def own_loss(model, part):
    inputs, targets = batch(part, dist.get_rank())
    return task_loss(model(inputs), targets) + mc.aux_loss(model)


def plain_loop(model, parts, loss_fn):
    losses = []
    for part in parts:
        (loss := loss_fn(part)).backward()
        losses.append(loss.detach())
    return losses


def gradients(model):
    return [getattr(p.grad, "to_local", p.grad.clone)() for p in model.parameters() if p.grad is not None]


def compare(make, loss_of=own_loss, obstacle=None, context=nullcontext, tolerance=1e-5, **options):
    results = []
    torch.compiler.reset()
    warn_of_plain_loop.cache_clear()
    for loop in (plain_loop, functools.partial(mc.accumulate_gradients, **options)):
        model, steps = make(), []
        torch.manual_seed(dist.get_rank())
        with exchange_log() as events, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(2):  # DDP rebuilds its buckets in the second.
                model.zero_grad()
                with context(model) if context is not nullcontext else context():
                    losses = loop(model, iter(range(PARTS)), functools.partial(loss_of, model))
                steps.append([losses, gradients(model), mc.update_routers(model), torch.rand(1)])
        results.append(steps)
    assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    said = [str(warning.message) for warning in said if "one after the other" in str(warning.message)]
    assert [obstacle in message for message in said] == [True] * (obstacle is not None), said
    assert passes_overlap(events) == (obstacle is None)
    assert [thread.name for thread in threading.enumerate()].count("moe_comm backward") <= 1


def under_autocast(model, part):
    with torch.autocast("cpu", torch.bfloat16):
        return own_loss(model, part)


def scaled(model, part):
    with torch.autocast("cpu", torch.float16):
        return mc.GradScaler("cpu", init_scale=4).scale(own_loss(model, part))


def autocast_outside(model):
    return torch.autocast("cpu", torch.bfloat16)


def twice(model, part):
    return own_loss(model, part) - 0.5 * own_loss(model, part + 9)


def with_gradient_penalty(model, part):
    (slope,) = torch.autograd.grad((x := torch.ones(2, requires_grad=True)).square().sum(), x)
    return own_loss(model, part) * slope[0]


def with_a_frozen_reference(model, part):
    """As PEFT's `disable_adapter` does, and as the discriminator of a GAN is frozen."""
    model.requires_grad_(False).eval()
    with torch.no_grad():
        reference = own_loss(model, part + 9)
    model.train().module.embedding.requires_grad_()
    frozen = own_loss(model, part + 5)
    return own_loss(model.requires_grad_(), part) * reference + frozen.detach()


BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
COMBINATIONS = {
    "neither": ({"data_parallel": None}, {}),
    "ddp": ({}, {}),
    "own ddp": ({"data_parallel": "own ddp"}, {}),
    "ddp with unused parameters": ({"find_unused_parameters": True, "gradient_as_bucket_view": True}, {}),
    "two hops and chunks": ({"expert_parallel": 4, "model": {"chunks": 2}}, {}),
    "rebalance": ({"expert_parallel": 4, "model": {"rebalance": True}}, {}),
    "static": ({"model": {"padded": True, "max_tokens": 16}}, {}),
    "modules": ({"model": {"modules": True}}, {}),
    "autocast": ({}, {"loss_of": under_autocast}),
    "autocast round the loop": ({"wrap": "checkpoint"}, {"context": autocast_outside}),
    "loss scaler": ({}, {"loss_of": scaled}),
    "two calls in a loss": ({"data_parallel": "fsdp"}, {"loss_of": twice}),
    "a gradient in the loss": ({}, {"loss_of": with_gradient_penalty}),
    "checkpoint": ({"wrap": "checkpoint"}, {}),
    "keep rows": ({"wrap": "keep rows"}, {}),
    "reentrant": ({"wrap": "reentrant"}, {}),
    "reentrant under autocast": ({"wrap": "reentrant"}, {"loss_of": under_autocast}),
    "a frozen reference": ({"wrap": "checkpoint"}, {"loss_of": with_a_frozen_reference}),
    "fsdp that reduces in bf16": ({"data_parallel": "fsdp", "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}, {}),
    "compiled blocks": ({"wrap": "compile"}, {}),
    "fsdp": ({"data_parallel": "fsdp"}, {}),
    "fsdp that syncs each batch": ({"data_parallel": "fsdp"}, {"sync_each_batch": True}),
    "fsdp that stays gathered": ({"data_parallel": "fsdp", "reshard_after_forward": False}, {}),
    "fsdp in bf16": ({"data_parallel": "fsdp", "mp_policy": BF16}, {}),
    "fsdp, checkpoint, rebalance": ({"data_parallel": "fsdp", "wrap": "checkpoint", "model": {"rebalance": True}}, {}),
    "fsdp, keep rows, two hops": ({"data_parallel": "fsdp", "wrap": "keep rows", "expert_parallel": 4}, {}),
}
#: Each of these has its parts in other combinations.
VARIATIONS = {
    "rebalance",
    "autocast",
    "checkpoint",
    "keep rows",
    "reentrant",
    "fsdp",
    "fsdp in bf16",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in COMBINATIONS if THOROUGH or name not in VARIATIONS])
def test_overlaps_and_equals_the_plain_loop(four_ranks, name):
    settings, options = COMBINATIONS[name]
    four_ranks.run(compare, functools.partial(build, **settings), **options)


def transformers_model(family, data_parallel, checkpoints, lora=False):
    model = mc.hf.convert(small_model(family, num_hidden_layers=3, attention_dropout=0.1)).train()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        model = with_lora(mc.parallelize(model, topology(2, 2), data_parallel=None))
    return mc.parallelize(model, topology(2, 2), data_parallel=data_parallel)


def language_loss(model, part):
    ids = token_ids(10 * part + dist.get_rank(), 6)
    return model(ids, labels=ids, use_cache=False, output_router_logits=True).loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        *thorough((("qwen2_moe", "ddp", True), None)),
        (("qwen3_moe", "fsdp", True), None),
        *thorough((("gpt_oss", "fsdp", False), None)),
        (("qwen3_moe", "ddp", False, True), None),
        (("qwen3_moe", "ddp", True, True), None),
    ],
)
def test_transformers_models(four_ranks, settings, obstacle):
    four_ranks.run(compare, functools.partial(transformers_model, *settings), language_loss, obstacle)


def balance_globally(block):
    block.moe.router = mc.TopKRouter(HIDDEN, 8, 2, balance_loss=0.5, balance_over="global_batch")


def add_batch_norm(block):
    block.norm = nn.BatchNorm1d(8)


def grow_a_cache_on_rank_0(block):
    with torch.inference_mode():
        block.register_buffer("cache", torch.zeros(1), persistent=False)
    if dist.get_rank() == 0:
        block.register_forward_pre_hook(lambda own, _: setattr(own, "cache", own.cache + 1))


def replaying(model):
    ids = torch.tensor([[0, 5], [2, 7], [1, 4]])
    return mc.replay_routes(model, {f"blocks.{n}.moe": list(ids[:, None].expand(-1, 16, -1)) for n in range(3)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"change": balance_globally}, {}),
        ({"change": balance_globally, "wrap": "checkpoint"}, {"obstacle": "the loads of the global batch"}),
        ({}, {"context": replaying}),
        ({"wrap": "checkpoint"}, {"context": replaying}),
        ({"change": add_batch_norm, "data_parallel": None}, {"obstacle": "of BatchNorm1d"}),
        ({"change": grow_a_cache_on_rank_0, "data_parallel": "fsdp"}, {"obstacle": "because"}),
        ({"static_graph": True}, {"obstacle": "static_graph"}),
    ],
)
def test_what_cannot_overlap_runs_the_plain_loop_and_says_so_once(four_ranks, settings, options):
    four_ranks.run(compare, functools.partial(build, **settings), **options)


def given_the_inside_of_ddp():
    def step(loop, inside):
        model = build()
        loop(model.module if inside else model, range(PARTS), functools.partial(own_loss, model))
        return gradients(model)

    warn_of_plain_loop.cache_clear()
    with pytest.warns(UserWarning, match="in its DDP wrapper"):
        assert_close(step(mc.accumulate_gradients, True), step(plain_loop, False))


def test_a_ddp_wrapper_that_was_not_passed_is_noticed(four_ranks):
    four_ranks.run(given_the_inside_of_ddp)


def order_of_stages():
    layers = nn.Sequential(small_layer(), small_layer())
    model = mc.parallelize(layers, topology(), data_parallel=None)
    with exchange_log() as events:
        mc.accumulate_gradients(model, own_tokens(2, 8, 16), lambda x: model(x.requires_grad_()).sum())
    return [f"{kind} {name.removeprefix('MoE layer ').removesuffix(' between ranks')}" for kind, name, *_ in events]


def test_the_order_of_the_stages(two_ranks):
    first, second = two_ranks.run(order_of_stages)
    assert first == second
    assert first[8:16] == [
        "start '1': the backward of combine",
        "start '0': dispatch",
        "wait '1': the backward of combine",
        "start '1': the backward of dispatch",
        "wait '0': dispatch",
        "start '0': combine",
        "wait '1': the backward of dispatch",
        "start '0': the backward of combine",
    ]


def reductions(data_parallel, parts):
    model = build(data_parallel)
    with (
        mock.patch.object(BucketAverager, "start", autospec=True, side_effect=BucketAverager.start) as buckets,
        torch.profiler.profile() as profile,
    ):
        mc.accumulate_gradients(model, range(parts), functools.partial(own_loss, model))
    names = [event.name for event in profile.events()]
    return buckets.call_count, sum("post_backward_reduce" in name for name in names), names.count("c10d::allreduce_")


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp", None])
def test_gradients_are_reduced_once(four_ranks, data_parallel):
    once = four_ranks.run(reductions, data_parallel, 1)
    assert any(once[0])
    assert four_ranks.run(reductions, data_parallel, 3) == once


class Trap(nn.Module):
    """Raises in the nth pass of one kind."""

    side, countdown, error = None, 0, KeyError

    def forward(self, x):
        self.spring("forward")
        x = x.clone()
        x.register_hook(lambda _: self.spring("backward"))
        return x

    def spring(self, side):
        self.countdown -= side == self.side
        if side == self.side and self.countdown == 0:
            raise self.error("sprung")


def fails_and_recovers(data_parallel, side, block, error):
    def with_trap(block):
        block.attention = nn.Sequential(block.attention, Trap())

    model, fresh = (build(data_parallel, change=with_trap) for _ in range(2))
    trap = [module for module in model.modules() if isinstance(module, Trap)][block]
    trap.side, trap.countdown, trap.error = side, 2, error
    with exchange_log() as events, pytest.raises(error, match="sprung") as caught:
        mc.accumulate_gradients(model, range(PARTS), functools.partial(own_loss, model))
    assert traceback.extract_tb(caught.tb)[-1].name == "spring"
    assert caught.value.__context__ is None
    assert in_flight(events) == 0
    assert [thread.name for thread in threading.enumerate()].count("moe_comm backward") <= 1
    for each in (model, fresh):
        each.zero_grad()
        torch.manual_seed(0)
        mc.accumulate_gradients(each, range(PARTS), functools.partial(own_loss, each))
    assert_close(gradients(model), gradients(fresh))


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("side", "block", "error"),
    [
        ("forward", 0, KeyboardInterrupt),
        ("backward", 0, KeyError),
        *thorough(("forward", 1, KeyError), ("backward", 2, KeyError)),
    ],
)
def test_an_exception_comes_out_once_and_leaves_nothing_behind(four_ranks, data_parallel, side, block, error):
    four_ranks.run(fails_and_recovers, data_parallel, side, block, error)


def loader_fails():
    def parts():
        yield from range(PARTS)
        raise OSError("no more data")

    model, fresh = build("fsdp"), build("fsdp")
    with pytest.raises(OSError, match="no more data"):
        mc.accumulate_gradients(model, parts(), functools.partial(own_loss, model))
    for each in (model, fresh):
        each.zero_grad()
        torch.manual_seed(0)
        own_loss(each, 0).backward()
    assert_close(gradients(model), gradients(fresh))


def test_a_failing_data_loader_leaves_no_gradients_in_fsdp(four_ranks):
    four_ranks.run(loader_fails)


def peaks():
    model = mc.parallelize(nn.Sequential(*(small_layer(hidden=64) for _ in range(8))), topology(), data_parallel=None)
    batches, loops = own_tokens(4, 512, 64), (plain_loop, mc.accumulate_gradients)
    steps = [functools.partial(loop, model, batches, lambda x: model(x).square().sum()) for loop in loops]
    steps[0]()
    return [peak_bytes(step, torch.device("cpu")) for step in steps]


def test_backward_frees_what_forward_takes(two_ranks):
    plain, overlapped = two_ranks.run(peaks)[0]
    assert plain * 0.9 < overlapped < plain * 1.4


def recorded(folder, overlaps):
    model = build(model={"rebalance": True})
    with mc.record_traffic(model, folder) as recorder, exchange_log() as events:
        loop = mc.accumulate_gradients if overlaps else plain_loop
        loop(model, range(PARTS), functools.partial(own_loss, model))
        recorder.step()
    assert passes_overlap(events) == overlaps
    assert started(events, "lending")
    return {key: value for key, value in recorder.metrics().items() if "seconds" not in key}


def test_a_recording_counts_the_same(four_ranks, tmp_path):
    assert four_ranks.run(recorded, tmp_path / "a", True) == four_ranks.run(recorded, tmp_path / "b", False)


def test_in_one_process_and_with_bad_input():
    layer = small_layer()
    assert mc.accumulate_gradients(layer, [], layer) == []
    losses = mc.accumulate_gradients(layer, own_tokens(2, 4, 16), lambda x: layer(x).sum())
    assert [loss.requires_grad for loss in losses] == [False, False]
    with pytest.raises(TypeError, match="as a tensor, not tuple"):
        mc.accumulate_gradients(layer, [1], lambda _: (1, 2))


def chunks_of_each_backward_pass():
    layer = mc.parallelize(small_layer(), topology(), data_parallel=None)
    with mock.patch("moe_comm.dispatch.defaults.chunk_count", return_value=2), exchange_log() as events:
        mc.accumulate_gradients(layer, range(4), lambda part: layer(own_tokens(8, 16, seed=part)).sum())
    return len(started(events, "the backward of combine"))


def test_only_a_micro_batch_with_a_pass_that_runs_alone_is_cut_into_chunks(two_ranks):
    assert two_ranks.run(chunks_of_each_backward_pass) == [2 + 1 + 1 + 2] * 2
