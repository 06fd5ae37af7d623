"""What options can be set to. The command line lists these without importing torch."""

GEMMS = ("fused", "grouped_mm")
#: The layouts that `moe-comm check` tries.
LAYOUTS = ("flat", "hierarchical", "replicas")
#: These map a dtype's short name to its name in torch.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
WIRE_DTYPES = {"bf16": "bfloat16", "fp8": "float8_e4m3fn"}
ALGORITHMS_BY_COLLECTIVE = {
    "broadcast": ("native", "ring", "tree", "hierarchical", "root"),
    "reduce": ("native", "ring", "tree", "hierarchical", "root"),
    "all_reduce": ("native", "ring", "tree", "pairwise", "hierarchical", "root"),
    "all_gather": ("native", "ring", "tree", "pairwise", "hierarchical"),
    "reduce_scatter": ("native", "ring", "tree", "pairwise", "hierarchical"),
    "all_to_all": ("native", "pairwise", "hierarchical"),
}
