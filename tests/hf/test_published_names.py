"""Checkpoints whose configs name a family or a class that transformers knows by another name."""

import json

import pytest
import torch
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.tools.cost.source import find_model

transformers = pytest.importorskip("transformers")
from hf_models import small_model, token_ids  # noqa: E402


def kimi_k2():
    return small_model("deepseek_v3"), {"model_type": "kimi_k2"}


def quantised_kimi_k2():
    return small_model("deepseek_v3"), {"model_type": "kimi_k2", "quantization_config": {"quant_method": "fp8"}}


def kimi_k25():
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = small_model("deepseek_v3").config.to_dict()
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=text, vision_config=tower)
    names = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text | {"model_type": "kimi_k2"}}
    return transformers.AutoModelForImageTextToText.from_config(config), names


@pytest.mark.parametrize("published", [kimi_k2, quantised_kimi_k2, kimi_k25])
def test_the_model_that_loads_is_the_one_that_is_counted(tmp_path, published):
    original, names = published()
    original.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | names | {"auto_map": {"AutoConfig": "absent.Config"}}))
    loaded, counted = mc.hf.from_pretrained(tmp_path, mc.Topology()), find_model(str(tmp_path)).architecture
    assert (counted.model_class, counted.model.parameters) == (type(loaded).__name__, loaded.num_parameters())
    with torch.no_grad():
        assert_close(loaded(token_ids(0)).logits, original.eval()(token_ids(0)).logits, atol=1e-4, rtol=1e-4)
