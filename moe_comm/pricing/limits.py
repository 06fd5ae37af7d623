"""The range of every number that `moe-comm cost` takes. Inside them, each figure is finite and comes within seconds."""

from ..links import LinkProfile

#: Groups of ranks are priced message by message where no formula applies, which grows with the square of their size.
MOST_RANKS = 4096
MOST_LAYOUTS = 5000
MOST_CONFIG_BYTES = 10**6

_WIDTH, _WIDTH_OR_NONE = (1, 10**7), (0, 10**7)
#: The least and the most, by the name of the flag.
LIMITS: dict[str, tuple[float, float]] = {
    "size": (0, 10**18),
    "ranks": (1, 10**6),
    "nodes": (1, 10**6),
    "ranks_per_node": (1, 10**6),
    "ports_per_node": (1, 10**6),
    "bandwidth": (1, 10**18),
    "latency": (0, 1000),
    "layers": (1, 10**4),
    "hidden": _WIDTH,
    "heads": (1, 10**4),
    "attention": (0, 10**15),
    "dense_ffn": _WIDTH_OR_NONE,
    "experts": (0, 10**7),
    "top_k": (0, 10**4),
    "expert_ffn": _WIDTH_OR_NONE,
    "vocabulary": _WIDTH_OR_NONE,
    "dense_layers": (0, 10**4),
    "dense_layer_ffn": _WIDTH_OR_NONE,
    "batch": (1, 10**9),
    "sequence_length": (1, 10**9),
    "micro_batch": (1, 10**9),
    "lora_rank": (1, 10**4),
    "memory": (1, 10**18),
    "memory_bandwidth": (1, 10**18),
    "tflops": (1e-6, 10**9),
    "data_parallel": (1, 10**6),
    "tensor_parallel": (1, 10**6),
    "pipeline_parallel": (1, 10**6),
    "expert_parallel": (1, 10**6),
    "top": (1, 10**9),
}
_UNITS = {"size": " bytes", "memory": " bytes", "bandwidth": " B/s", "memory_bandwidth": " B/s", "latency": " s"}


def range_of(name: str) -> str:
    least, most = (f"{limit:,}" if limit == 0 or 1 <= limit <= 10**6 else f"{limit:.0e}" for limit in LIMITS[name])
    return f"{least} to {most}{_UNITS.get(name, '')}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def require_within_limits(**values: float | None) -> None:
    """None passes, and so does a name that has no limits."""
    for name, value in values.items():
        if value is not None and name in LIMITS and not LIMITS[name][0] <= value <= LIMITS[name][1]:
            shown = str(value) if len(str(value)) < 30 else f"a number of {len(str(value))} digits"
            raise ValueError(f"{name.replace('_', '-')} must be from {range_of(name)}, not {shown}")


def require_usable_links(links: LinkProfile) -> None:
    for link in (links.inside_node, links.across_nodes):
        require_within_limits(bandwidth=link.bandwidth, latency=link.latency)
    require_within_limits(ports_per_node=links.ports_per_node)
    for case, factor in links.factors:
        if factor > 10**6:
            raise ValueError(f"the link profile's factor for {case} must be at most 1,000,000, not {factor:g}")
