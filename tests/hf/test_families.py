"""The table in docs/families.md says what the sweep that writes it finds."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from helpers import THOROUGH, as_under_torchrun, load_benchmark
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.tools.cost.source import find_model

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.distributed.expert_parallel", reason="the table is that of transformers 5.27")
from hf_models import arguments, logged, sequences  # noqa: E402

pytestmark = pytest.mark.slow

TABLE = load_benchmark("families").read_table()
#: Each of these differs from the families that the other tests use.
SAMPLE = ["dots3_note", "nemotron_h", "sarvam_mla", "ergo", "dbrx"]


def swept(family, folder):
    with as_under_torchrun():
        return load_benchmark("families").sweep(family, folder, topology())


@pytest.mark.parametrize("family", TABLE if THOROUGH else SAMPLE)
def test_the_table_is_true(two_ranks, tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    assert two_ranks.run(swept, family, tmp_path)[0] == TABLE[family]


@pytest.mark.parametrize("family", [family for family, row in TABLE.items() if row["Trains"] == "yes"])
def test_cost_step_counts_what_transformers_builds(tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    shrinking = load_benchmark("shrinking")
    config, name = shrinking.small_config(family), shrinking.CLASS_NAMES[family]
    with torch.device("meta"):
        expected = getattr(transformers, name)(config).num_parameters()
    config.architectures = [name]
    config.save_pretrained(tmp_path)
    assert find_model(str(tmp_path)).architecture.model.parameters == expected


def trained_with_checkpointing(family, folder):
    model = load_benchmark("shrinking").small_model(family).requires_grad_()  # Loading makes all parameters trainable.
    kind = mc.hf.Trainer if dist.is_initialized() else transformers.Trainer
    with as_under_torchrun() if dist.is_initialized() else contextlib.nullcontext():
        args = arguments(folder, max_steps=2, save_strategy="no", activation_checkpointing=True)
        trainer = kind(mc.hf.convert(model) if dist.is_initialized() else model, args, train_dataset=sequences())
        trainer.train()
    return logged(trainer)


@pytest.mark.parametrize("family", ["deepseek_v32", "ernie4_5_moe"])
def test_ddp_does_not_wait_for_an_indexer_or_a_correction_bias(two_ranks, tmp_path, family):
    expected = trained_with_checkpointing(family, tmp_path / "alone")
    for figures in two_ranks.run(trained_with_checkpointing, family, tmp_path / "spread"):
        assert_close(figures, expected, rtol=1e-3, atol=1e-4)
