"""A stock model with LoRA, and its twin that runs through moe_comm."""

import tempfile

import peft
import torch
import torch.distributed as dist
from hf_models import small_model, token_ids
from models import whole
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.kernels.packing import decode
from moe_comm.kernels.quantising import quantise

CLOSE = {"rtol": 3e-4, "atol": 1e-4}
UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
PLACED = [[7, 0, 2, 5], [1, 3, 4, 6]]
REDUNDANT = [[0, 1, 2, 3, 7], [4, 5, 6, 7, 0]]


def config(**options):
    usual = {"r": 3, "target_modules": ["o_proj"], "target_parameters": [UP, DOWN], "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def lora(model, seed=1, **options):
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config(**options))


def packed_and_decoded(stock, expert_format, ranks, dispatch):
    """Returns `stock` as it loads in `expert_format`, and gives `stock` itself the values of those packed experts."""
    with tempfile.TemporaryDirectory() as folder:
        of_first_rank = [folder]
        dist.broadcast_object_list(of_first_rank)
        stock.save_pretrained(of_first_rank[0])
        dist.barrier()
        ours = mc.hf.from_pretrained(of_first_rank[0], ranks, dispatch=dispatch, expert_format=expert_format)
        dist.barrier()
    for theirs, own in zip(stock.model.layers, ours.model.layers, strict=True):
        experts = theirs.mlp.experts
        for stack, packing in zip(
            (experts.gate_up_proj, experts.down_proj), own.mlp.experts.moe_comm.packings, strict=True
        ):
            values = stack.detach().mT if experts.is_transposed else stack.detach()
            decode(quantise(values, packing), packing, values)
    return ours.train()


def twins(
    family,
    adapt=lora,
    settings=None,
    dtype=torch.float32,
    expert_format=None,
    dispatch=None,
    expert_parallel=None,
    placement=None,
    shard_first=False,
    checkpointing=False,
    **options,
):
    """Returns the stock model and ours. `options` are those of `parallelize`."""
    ranks, dispatch = topology(expert_parallel), mc.DispatchConfig(**dispatch or {})
    stock = small_model(family, **settings or {}).to(dtype)
    if expert_format is None:
        ours = mc.hf.convert(small_model(family, **settings or {}).to(dtype), dispatch)
    else:
        ours = packed_and_decoded(stock, expert_format, ranks, dispatch)
    if checkpointing:
        ours.gradient_checkpointing_enable()

    placement = placement and mc.Placement({"model.layers.1.mlp.experts": placement})
    if shard_first:
        mc.parallelize(ours, ranks, data_parallel=None, placement=placement)
    ours = adapt(ours)
    return adapt(stock), mc.parallelize(ours, ranks, placement=placement, **options)


def same_logits(stock, ours):
    ids = token_ids(dist.get_rank() if dist.is_initialized() else 0)
    with torch.no_grad():
        assert_close(ours(ids).logits, stock(ids).logits, **CLOSE)


def same_state(stock, ours):
    """Compares all but the bytes of packed stacks."""
    expected = stock.state_dict()
    for key, value in getattr(ours, "module", ours).state_dict().items():
        if value.is_floating_point():
            assert_close(whole(value).reshape(expected[key].shape), expected[key], **CLOSE, msg=lambda m: f"{key}: {m}")  # noqa: B023
