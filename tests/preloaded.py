"""Work of transformers that the fork server does once, so that each rank that it starts need not."""

import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for family in ("llama", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
get_checkpoint_conversion_mapping("mixtral")  # The first call compiles a thousand regular expressions.
