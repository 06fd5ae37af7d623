"""Lines from an ordinary PyTorch script give what they give in a single process."""

import copy
import logging
import math

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, own_tokens, small_layer
from models import whole_state
from ranks import topology
from torch import nn
from torch.testing import assert_close

import moe_comm as mc

REDUNDANT = mc.Placement({"1": [[0, 1, 2, 5], [0, 3, 4, 5]]})


def build(seed=0, experts=6, modules=False):
    torch.manual_seed(seed)
    layer = small_layer(experts, top_k=1 + (experts > 1), router={"bias_update_rate": 0.01})
    if modules:
        layer = mc.MoE(layer.router, nn.ModuleList(mc.GatedMLP(16, 4 + number) for number in range(experts)))
    layer.router.bias.normal_(std=0.1)
    return nn.Sequential(nn.Linear(16, 16), layer)


LAYOUTS = [
    ({}, 4, {}),
    ({}, 2, {"placement": REDUNDANT}),
    ({}, 2, {"data_parallel": "fsdp"}),
    ({"modules": True}, 4, {}),  # The last rank holds no expert.
]


def clips_parameters():
    choices = [nn.Module.parameters, mc.expert_parameters, lambda model: model[0].weight]
    for settings, expert_parallel, options in LAYOUTS:
        alone, inner = build(**settings), build(**settings)
        model = mc.parallelize(inner, topology(expert_parallel), **options)
        model(own_tokens(32, 16)).square().mean().backward()
        alone(torch.cat([own_tokens(32, 16, rank=rank) for rank in range(4)])).square().mean().backward()
        for choose in choices:
            limit = nn.utils.clip_grad_norm_(choose(alone), math.inf).item() / 2
            expected = nn.utils.clip_grad_norm_(choose(alone), limit)
            assert_close(mc.clip_grad_norm_(choose(inner), limit), expected, rtol=1e-4, atol=0)
        expected = nn.utils.clip_grad_norm_(alone.parameters(), math.inf)
        assert_close(mc.clip_grad_norm_(model, math.inf), expected, rtol=1e-4, atol=0)
    with pytest.raises(TypeError, match="a model or its parameters, but was given a tuple"):
        mc.clip_grad_norm_(model.named_parameters(), 1.0)


def test_clipping_takes_any_of_the_parameters(four_ranks):
    four_ranks.run(clips_parameters)


def starts_from_rank_0():
    x = own_tokens(8, 16)
    for settings, expert_parallel, options in LAYOUTS:
        loaded = build(seed=1, **settings)
        for device in ("cpu", "meta"):
            with torch.device(device):
                model = copy.deepcopy(loaded) if dist.get_rank() == 0 else build(**settings)
            with torch.no_grad():
                assert_close(mc.parallelize(model, topology(expert_parallel), **options)(x), loaded(x))


def test_weights_that_rank_0_has_loaded_reach_all_ranks(four_ranks):
    four_ranks.run(starts_from_rank_0)


def counts_parameters():
    for settings, expert_parallel, options in LAYOUTS:
        alone, inner = build(**settings), build(**settings)
        model = mc.parallelize(inner, topology(expert_parallel), **options)
        assert mc.count_parameters(model) == sum(parameter.numel() for parameter in alone.parameters())
        alone[0].requires_grad_(False), inner[0].requires_grad_(False)
        trainable = sum(parameter.numel() for parameter in alone[1].parameters())
        assert mc.count_parameters(model, only_trainable=True) == trainable


def test_the_parameter_count_is_the_whole_models(four_ranks):
    four_ranks.run(counts_parameters)


def counts_in_transformers(folder):
    import peft
    import transformers
    from hf_models import small_model

    def adapted(model):
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets))

    alone, model = adapted(small_model("qwen3_moe")), adapted(mc.hf.convert(small_model("qwen3_moe")))
    settings = {"use_cpu": True, "max_steps": 1, "save_strategy": "no", "per_device_train_batch_size": 1}
    data, said = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4, []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("transformers.trainer").addHandler(handler)
    with as_under_torchrun():
        arguments = transformers.TrainingArguments(folder, log_level="info", log_level_replica="info", **settings)
        trainer = mc.hf.Trainer(model, arguments, train_dataset=data)
        trainer.train()
    trainable, _ = alone.get_nb_trainable_parameters()
    assert model.get_nb_trainable_parameters() == alone.get_nb_trainable_parameters()
    assert model.num_parameters() == alone.num_parameters()
    assert trainer.state.total_flos == 6 * 4 * 8 * alone.num_parameters(exclude_embeddings=True)
    assert f"  Number of trainable parameters = {trainable:,}" in said


def test_transformers_and_peft_count_the_whole_model(four_ranks, tmp_path):
    pytest.importorskip("peft")
    four_ranks.run(counts_in_transformers, tmp_path)


def averages_across_a_move():
    model, x = mc.parallelize(build(), topology(2)), own_tokens(8, 16)
    averages = [torch.optim.swa_utils.AveragedModel(model) for _ in range(2)]
    trained_copy = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(trained_copy.parameters())
    trained_copy(x).sum().backward()
    optimizer.step()
    for placement in (mc.Placement({"1": [[0, 2, 4], [1, 3, 5]]}), REDUNDANT, None):
        mc.move_experts(model, placement, None)
        assert trained_copy.module[1].layout.expert_map is None
        for average in averages:
            average.update_parameters(model)
            assert_close(whole_state(average.module), whole_state(model))


def test_averaged_copies_follow_experts_that_move(four_ranks):
    four_ranks.run(averages_across_a_move)
