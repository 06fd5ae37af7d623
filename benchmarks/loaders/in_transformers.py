"""Loads each export in the installed transformers, which may be version 4, and compares its logits."""

import json

import torch
import transformers
from checks import check_cases
from safetensors.torch import load_file


def check(case):
    folder = case / "model"
    if json.loads((folder / "config.json").read_text())["model_type"] not in transformers.CONFIG_MAPPING:
        return "this version lacks the family"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    if (folder / "tokenizer.json").exists():
        assert "<tool>" in transformers.AutoTokenizer.from_pretrained(folder).all_special_tokens
    wanted = load_file(case / "logits.safetensors")
    with torch.no_grad():
        error = (model(wanted["ids"]).logits - wanted["logits"]).norm() / wanted["logits"].norm()
    assert error < 1e-4, f"the logits are off by {error:.1e}"
    return f"the logits are off by {error:.1e}"


print("transformers", transformers.__version__)
check_cases(check)
