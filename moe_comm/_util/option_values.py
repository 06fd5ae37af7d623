"""What options can be set to. The command line lists these without importing torch."""

GEMMS = ("fused", "grouped_mm")
#: The layouts that `moe-comm check` tries.
LAYOUTS = ("flat", "hierarchical", "replicas")
#: These map a dtype's short name to its name in torch.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
WIRE_DTYPES = {"bf16": "bfloat16", "fp8": "float8_e4m3fn"}
