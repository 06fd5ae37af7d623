"""What options can be set to. The command line lists these without importing torch."""

from typing import NamedTuple

GEMMS = ("fused", "grouped_mm")
LAYOUTS = ("flat", "hierarchical", "replicas")  # that `moe-comm check` tries
#: Each with its name in torch.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
WIRE_DTYPES = {"bf16": "bfloat16", "fp8": "float8_e4m3fn"}


class Shape(NamedTuple):
    tokens: int  # per rank
    hidden: int
    ffn: int
    experts: int
    top_k: int


PRESETS = {
    "small": Shape(2048, 512, 128, 64, 8),
    "mixtral": Shape(4096, 4096, 14336, 8, 2),
    "qwen3-moe": Shape(4096, 2048, 768, 128, 8),
    "deepseek-v3": Shape(4096, 7168, 2048, 256, 8),
    "fine-grained": Shape(24576, 1536, 256, 128, 8),
}
