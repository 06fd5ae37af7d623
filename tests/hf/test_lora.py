"""LoRA on the experts, against stock transformers and PEFT in one process."""

import copy
import functools
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, passes_overlap, started, thorough
from models import whole
from ranks import Ranks
from same_gradients import assert_same_gradients
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import moe_comm as mc
from moe_comm.comm.claims import OutOfStepError
from moe_comm.dispatch.lending.decision import Compute
from moe_comm.dispatch.plan import Needs

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import small_model, token_ids  # noqa: E402
from lora_models import CLOSE, DOWN, PLACED, REDUNDANT, UP, config, lora, same_logits, same_state, twins  # noqa: E402

pytestmark = pytest.mark.slow


def loss_of(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def same_step(stock, ours, optimizers=None, batch=token_ids):
    """Compares the norm of the gradients, and the weights after a step. Under SGD, that compares each gradient."""
    ranks = dist.get_world_size()
    for rank in range(ranks):
        (loss_of(stock, batch(rank)) / ranks).backward()
    loss_of(ours, batch(dist.get_rank())).backward()
    assert any(p.grad is not None and p.grad.any() for name, p in stock.named_parameters() if "experts" in name)
    assert_close(mc.clip_grad_norm_(ours, math.inf), mc.clip_grad_norm_(stock, math.inf), **CLOSE)
    for optimizer in optimizers or [torch.optim.SGD(model.parameters(), lr=1) for model in (stock, ours)]:
        optimizer.step()
        optimizer.zero_grad()
    same_state(stock, ours)


def follows_stock(family="qwen3_moe", **options):
    stock, ours = twins(family, **options)
    same_logits(stock, ours)
    same_step(stock, ours)


def experts(count):
    return {"settings": {"num_experts": count}}


FSDP = {"data_parallel": "fsdp"}
LAYOUTS = [
    (2, {"family": "gpt_oss", "shard_first": True}),
    (4, {"expert_parallel": 2, **FSDP}),
    (4, experts(7)),  # The last rank has one expert.
    (4, {**experts(3), "shard_first": True}),  # The last rank has none.
    (4, {**experts(3), **FSDP}),
    (4, {**experts(5), "expert_parallel": 2, **FSDP}),
    (2, {"placement": PLACED, "shard_first": True}),
    (2, {"placement": REDUNDANT}),
    (2, {"dispatch": {"padded": True, "max_tokens": 16}, "placement": REDUNDANT}),
    (2, {"family": "gpt_oss", "expert_format": "mxfp4", **FSDP}),
    (4, {"expert_format": "int4", "expert_parallel": 2}),
    *thorough(
        (4, {"family": "gpt_oss", "expert_parallel": 2, "offload_policy": CPUOffloadPolicy(False), **FSDP}),
        (4, {"family": "qwen2_moe", "checkpointing": True, "reshard_after_forward": False, **FSDP}),
        (4, {**experts(3), "adapt": functools.partial(lora, r=1)}),
        (2, {"expert_format": "nvfp4", "placement": REDUNDANT}),
    ),
]


@pytest.mark.parametrize(("ranks", "options"), LAYOUTS)
def test_logits_and_gradients_under_each_layout(pools, ranks, options):
    pools[ranks].run(follows_stock, **options)


def two_at_once(model):
    model = lora(model)
    model.add_adapter("second", config(r=5, lora_alpha=3))
    model.base_model.set_adapter(["default", "second"])
    return model


def beside_a_frozen_one(model):
    model = two_at_once(model)
    model.set_requires_grad("default", False)
    return model


def rescaled(model):
    model = lora(model)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 0.25)
    return model


def unfrozen(suffix, trains, model):
    model = lora(model)
    for name, parameter in model.named_parameters():
        if suffix in name:
            parameter.requires_grad_(trains)
    return model


OPTIONS = {
    "two at once": two_at_once,
    "beside a frozen one": beside_a_frozen_one,
    "rescaled": rescaled,
    "only B trains": functools.partial(unfrozen, "lora_A", False),
    "a stack trains too": functools.partial(unfrozen, "down_proj", True),
    "patterns": functools.partial(lora, rank_pattern={"down_proj": 1}, alpha_pattern={"gate_up_proj": 2}),
    "rslora": functools.partial(lora, use_rslora=True),
    "the default start": functools.partial(lora, init_lora_weights=True),
    "one projection of one layer": functools.partial(lora, target_parameters=[f"layers.1.{DOWN}"]),
    "the router too": functools.partial(lora, target_parameters=[UP, "mlp.gate.weight"]),
    "the names of modules": functools.partial(
        lora, target_parameters=None, target_modules=["o_proj", "gate_proj", "up_proj", "down_proj"]
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_options_of_peft(two_ranks, name):
    two_ranks.run(follows_stock, adapt=OPTIONS[name], shard_first=True)


@pytest.mark.parametrize("name", ["a stack trains too", *thorough("two at once", "the router too")])
def test_the_options_of_peft_under_fsdp(four_ranks, name):
    four_ranks.run(follows_stock, adapt=OPTIONS[name], expert_parallel=2, **FSDP)


def switches(folder):
    stock, ours = twins("gpt_oss", data_parallel=None, adapt=functools.partial(lora, target_modules=[]))
    for name, r in (("wider", 5), ("alike", 3), ("narrower", 1)):
        saved = lora(small_model("gpt_oss"), seed=r + 1, r=r, target_modules=[])
        saved.save_pretrained(folder / name, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    for model in (stock, ours):
        model.load_adapter(f"{folder}/wider", "wider", is_trainable=True)
        model.set_adapter("wider")
    same_step(stock, ours)
    with stock.disable_adapter(), ours.disable_adapter():
        same_logits(stock, ours)
    for model in (stock, ours):
        model.set_adapter("default")
        model.delete_adapter("wider")
        peft.utils.hotswap.hotswap_adapter(model, f"{folder}/alike", "default")
    with pytest.raises(ValueError, match="cannot change r"):
        peft.utils.hotswap.hotswap_adapter(ours, f"{folder}/narrower", "default")
    same_step(stock, ours)


def test_adapters_are_loaded_switched_disabled_deleted_and_swapped(two_ranks, tmp_path):
    two_ranks.run(switches, tmp_path)


def stack_sized_results(model):
    sizes = {p.numel() for name, p in model.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))}
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not op.is_view and out.numel() in sizes:
                made.append(op)
            return out

    with Watch():
        loss_of(model, token_ids(0)).backward()
    return made


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_model_that_is_never_parallelized_and_its_copies_make_nothing_of_a_stacks_size(copied):
    stock = lora(small_model("qwen3_moe", num_experts=7))
    ours = copied(lora(mc.hf.convert(small_model("qwen3_moe", num_experts=7))))
    assert stack_sized_results(stock)
    assert stack_sized_results(ours) == []
    assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, stock)), **CLOSE)


def in_16_bits(dtype, autocast, **options):
    """The adapters are fp32. The oracle is the fp32 model, from which rounding moves each gradient a little."""
    stock, ours = twins("qwen3_moe", dtype=dtype, settings={"num_experts": 2, "initializer_range": 0.05}, **options)
    for rank in range(dist.get_world_size()):
        (loss_of(stock.float(), token_ids(rank)) / dist.get_world_size()).backward()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss_of(ours, token_ids(dist.get_rank())).backward()
    stores = mc.parallel.discovery.stores_by_parameter(ours)
    for theirs, own in zip(stock.parameters(), ours.parameters(), strict=True):
        if own in stores and own.requires_grad:
            expected = stores[own].local(theirs.grad)
            assert own.grad.dtype == torch.float32
            assert (own.grad - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "autocast", "options"),
    [
        (torch.bfloat16, False, {}),
        (torch.float32, True, {}),
        (torch.float32, False, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32), **FSDP}),
    ],
)
def test_fp32_adapters_beside_16_bit_arithmetic(two_ranks, dtype, autocast, options):
    two_ranks.run(in_16_bits, dtype, autocast, **options)


def lends(**options):
    stock, ours = twins("qwen3_moe", dispatch={"rebalance": True}, **options)
    with exchange_log() as events:
        same_step(stock, ours, batch=lambda rank: token_ids(rank, 12) % 2 + 3)
    return [{size for *_, size in started(events, str(activity))} for activity in LENT]


LENT = mc.comm.activity.Activity.LENT_WEIGHTS, mc.comm.activity.Activity.LENT_GRADIENTS


def test_factors_travel_with_lent_experts_and_only_their_gradients_return(two_ranks):
    factors = {4 * 3 * 32, 4 * 3 * 16}
    assert two_ranks.run(lends)[0] == [{4 * 32 * 32, 4 * 32 * 16, *factors}, factors]
    assert two_ranks.run(lends, expert_format="fp8")[0] == [{32 * 32 + 16, 32 * 16 + 16, *factors}, factors]


def test_a_loan_is_priced_by_the_bytes_that_it_moves():
    def work(trainable, *weight_bytes):
        return Compute(3000, torch.bfloat16, Needs(True, True, trainable), weight_bytes=weight_bytes).work

    full, packed = work(0b11, 4000, 2000), work(0b110000, 1000, 500, 0, 0, 30, 20)
    assert (full.sweeps, full.copy_bytes) == (3, 3 * 6000) == (work(0b11).sweeps, work(0b11).copy_bytes)
    assert (packed.sweeps, packed.copy_bytes) == (2, 2 * 1550 + 50)


def compiles(**options):
    torch.compiler.reset()
    stock, ours = twins(dispatch={"padded": True, "max_tokens": 16}, data_parallel=None, **options)
    for block in ours.base_model.model.model.layers:
        block.mlp.experts.compile(fullgraph=True, backend="aot_eager")
    same_step(stock, ours)
    with stock.disable_adapter(), ours.disable_adapter():
        same_logits(stock, ours)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "qwen3_moe", "expert_format": "nvfp4", "targets": [DOWN]},
        *thorough({"family": "gpt_oss", "targets": [UP, DOWN]}),
    ],
)
def test_static_shapes_compile_whole(two_ranks, options):
    options = dict(options)
    adapt = functools.partial(lora, target_modules=[], target_parameters=options.pop("targets"))
    two_ranks.run(compiles, adapt=adapt, **options)


def steps_and_resumes(folder, options, **kind):
    runs = []
    for resumes in (False, True):
        stock, ours = twins("qwen3_moe", **options)
        optimizer = adamw(ours, **kind)
        if resumes:
            mc.load_checkpoint(folder, ours, optimizer)
        else:
            same_step(stock, ours, optimizers=(adamw(stock), optimizer))
            mc.save_checkpoint(folder, ours, optimizer)
        loss_of(ours, token_ids(dist.get_rank())).backward()
        optimizer.step()
        assert len(optimizer.param_groups) == 1
        runs.append({key: whole(value) for key, value in ours.state_dict().items()})
    assert_close(*runs)


def adamw(model, **kind):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1, eps=1e-3, **kind)


@pytest.mark.parametrize(("ranks", "kind"), [(4, "fused"), (2, "foreach")])
def test_fused_and_foreach_optimizers_step_and_resume_under_fsdp(pools, tmp_path, ranks, kind):
    pools[ranks].run(steps_and_resumes, tmp_path, {"expert_parallel": 2, **FSDP}, **{kind: True})


def test_a_fused_optimizer_steps_under_fsdp_in_a_process_that_has_never_spread_experts(tmp_path):
    with Ranks(2) as ranks:
        ranks.run(steps_and_resumes, tmp_path, {"expert_parallel": 1, **FSDP}, fused=True)


def test_a_run_resumes_though_a_rank_has_no_expert(four_ranks, tmp_path):
    four_ranks.run(steps_and_resumes, tmp_path, experts(3))


def moves():
    stock, ours = twins("qwen3_moe")
    optimizers = adamw(stock), adamw(ours)
    same_step(stock, ours, optimizers)
    mc.move_experts(ours, mc.Placement({"model.layers.0.mlp.experts": REDUNDANT}), optimizers[1])
    same_step(stock, ours, optimizers)


def test_adapters_and_their_optimizer_state_move_with_their_experts(two_ranks):
    two_ranks.run(moves)


def with_second(model):
    model = lora(model, target_modules=[])
    model.add_adapter("second", config(target_modules=[]))
    return model


def switches_between_micro_batches(data_parallel, reentrant):
    stock, ours = twins(
        "qwen3_moe", with_second, {"num_hidden_layers": 3}, expert_parallel=2, data_parallel=data_parallel
    )
    getattr(ours, "module", ours).gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss_fn(model, rank, name):
        getattr(model, "module", model).set_adapter(name)
        return loss_of(model, token_ids(rank))

    names = ["default", "second", "default"]
    for rank in range(4):
        for name in names:
            (loss_fn(stock, rank, name) / 4).backward()
    with exchange_log() as events, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*one after the other")
        mc.accumulate_gradients(ours, names, functools.partial(loss_fn, ours, dist.get_rank()))
    assert passes_overlap(events)
    for model in (stock, ours):
        torch.optim.SGD(model.parameters(), lr=1).step()
    same_state(stock, ours)


@pytest.mark.parametrize(("data_parallel", "reentrant"), [("ddp", False), *thorough(("fsdp", False), (None, True))])
def test_accumulation_overlaps_under_checkpointing_though_the_adapter_is_switched(four_ranks, data_parallel, reentrant):
    four_ranks.run(switches_between_micro_batches, data_parallel, reentrant)


def switches_before_the_recomputation(expert_parallel):
    _, ours = twins("qwen3_moe", with_second, expert_parallel=expert_parallel, data_parallel=None, checkpointing=True)
    loss = loss_of(ours, token_ids(0))
    ours.set_adapter("second")
    with pytest.raises(RuntimeError, match="recomputed with other adapters"):
        loss.backward()


@pytest.mark.parametrize("expert_parallel", [2, 1])
def test_a_switch_before_the_recomputation_is_an_error(two_ranks, expert_parallel):
    two_ranks.run(switches_before_the_recomputation, expert_parallel)


def switches_before_a_reentrant_recomputation():
    stock, ours = twins("qwen3_moe", with_second, data_parallel=None)
    for model in (stock, ours):
        model.gradient_checkpointing_enable({"use_reentrant": True})
        loss = loss_of(model, token_ids(0))
        model.set_adapter("second")
        loss.backward()
    assert_same_gradients(ours, stock)


def test_a_reentrant_recomputation_takes_the_new_adapter_as_in_stock_peft(two_ranks):
    two_ranks.run(switches_before_a_reentrant_recomputation)


def disagree(**options):
    stock, ours = twins("qwen3_moe", adapt=with_second, **{"data_parallel": None} | options)
    ours.set_adapter(["default", "second"][dist.get_rank()])
    with pytest.raises(OutOfStepError, match=r"'default'.*'second'"):
        loss_of(ours, token_ids(0)).backward()
    ours.set_adapter("default")
    same_logits(stock, ours)


@pytest.mark.parametrize(
    "options",
    [{}, {"dispatch": {"padded": True, "max_tokens": 16}}, {"expert_parallel": 1}, {"expert_parallel": 1, **FSDP}],
)
def test_ranks_that_disagree_on_the_adapter_all_raise(two_ranks, options):
    two_ranks.run(disagree, **options)


def one_rank_is_at_fault():
    _, ours = twins("qwen3_moe", data_parallel=None)
    block = ours.base_model.model.model.layers[0].mlp
    x, ids = torch.ones(3, 32 + dist.get_rank()), torch.tensor([[0, 1]] * 3)
    with pytest.raises(ValueError, match="33") as caught:
        block.experts(x, ids, torch.ones(3, 2))
    assert not isinstance(caught.value, OutOfStepError)


def test_one_ranks_fault_is_named_on_all(two_ranks):
    two_ranks.run(one_rank_is_at_fault)


def test_what_factors_cannot_express_is_computed_rightly_or_refused_by_name():
    on_bias = functools.partial(lora, target_parameters=[DOWN, f"{DOWN}_bias"])
    model = on_bias(mc.hf.convert(small_model("gpt_oss")))
    same_logits(on_bias(small_model("gpt_oss")), model)
    with pytest.raises(ValueError, match="down_proj_bias has a matrix that all experts share"):
        mc.parallelize(model, mc.Topology())
    with pytest.raises(ValueError, match="down_proj_bias has a matrix that all experts share"):
        on_bias(mc.parallelize(mc.hf.convert(small_model("gpt_oss")), mc.Topology(), data_parallel=None))
    for option, value in (("init_lora_weights", "olora"), ("lora_dropout", 0.1), ("use_dora", True)):
        with pytest.raises(ValueError, match=option):
            lora(mc.hf.convert(small_model("mixtral")), **{option: value})
    model = lora(mc.hf.convert(small_model("mixtral")), target_modules=[]).eval()
    with pytest.raises(ValueError, match="adapter_names"):
        model(token_ids(0), adapter_names=["default", "__base__"])
    with pytest.raises(ValueError, match="add_weighted_adapter"):
        model.add_weighted_adapter(["default"], [2.0], "doubled")


def test_adapters_on_the_built_in_experts_are_refused_with_the_remedy():
    model = mc.hf.upcycle(small_model("llama"), num_experts=4, top_k=2)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"]))
    with pytest.raises(TypeError, match=r"cannot adapt moe_comm.Experts.*from_pretrained"):
        model(torch.ones(1, 3, dtype=torch.long))
