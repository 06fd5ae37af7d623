"""The largest inputs that `cost`, `plan`, `place` and the readers of other programs' files take.

Inside these limits, each figure is finite and comes within seconds. The commands' `--help` states them.
"""

from numbers import Real

from .._util.validation import require_positive_int
from ..links import LinkProfile

# These bound the work of `cost`.
MOST_GROUP_RANKS = 4096  # Where no formula applies, a group is priced message by message.
MOST_LAYOUTS = 5000
MOST_CONFIG_BYTES = 32 * 10**6  # A quantization_config may name each matrix of each expert.
MOST_BUILDING_CALLS = 100_000  # These are the calls of torch with which transformers builds a config's model.

# These bound the work of `plan` and `place`.
MOST_PLANNED_RANKS = 1024  # Pricing a layer takes time and memory that grow with the square of the ranks.
MOST_PLACED_EXPERTS = 1024  # The solver weighs every pair of a layer's experts.
MOST_PHYSICAL_EXPERTS = 8192  # This counts a layer's redundant experts too.
MOST_TOKENS = 2**24  # This counts one rank's tokens in one call.

# These bound a trace. Another program's files are rewritten in a temporary folder, with 12 bytes for each count.
MOST_LAYERS = 1024
MOST_TOP_K = 256
MOST_STEPS = 100_000
MOST_RECORDED_RANKS = 4096
MOST_COUNTS = 2**28  # The counts are ranks x steps x layers x experts.
MOST_JSON_BYTES = 256 * 10**6
MOST_TORCH_BYTES = 2 * 10**9

MOST_WIDTH = 10**7  # This bounds a token's vector and a feed-forward block, in every command.
_MOST_LINK_FACTOR = 10**6

#: The least and the most value of each number, by the name of its flag.
LIMITS: dict[str, tuple[float, float]] = {
    "size": (0, 10**18),
    "ranks": (1, 10**6),
    "nodes": (1, 10**6),
    "ranks_per_node": (1, 10**6),
    "ports_per_node": (1, 10**6),
    "bandwidth": (1, 10**18),
    "latency": (0, 1000),
    "layers": (1, 10**4),
    "hidden": (1, MOST_WIDTH),
    "heads": (1, 10**4),
    "attention": (0, 10**15),
    "dense_ffn": (0, MOST_WIDTH),
    "experts": (0, 10**7),
    "top_k": (0, 10**4),
    "expert_ffn": (0, MOST_WIDTH),
    "vocabulary": (0, MOST_WIDTH),
    "dense_layers": (0, 10**4),
    "dense_layer_ffn": (0, MOST_WIDTH),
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
    "capacity_factor": (0.001, 1000),
}
_UNITS = {"size": " bytes", "memory": " bytes", "bandwidth": " B/s", "memory_bandwidth": " B/s", "latency": " s"}


def range_of(name: str) -> str:
    """Returns a flag's range in words, as in `1 to 1,000,000`."""
    least, most = LIMITS[name]
    return f"{_format_limit(least)} to {_format_limit(most)}{_UNITS.get(name, '')}"


def _format_limit(limit: float) -> str:
    if limit == 0 or 0.001 <= limit <= 10**6:
        return f"{limit:,}"
    digit, exponent = f"{limit:.0e}".split("e")
    return f"{digit}e{int(exponent)}"


def require_within_limits(**values: object) -> None:
    """Raises `ValueError` for a value outside its range. None passes, and so does a name that has no limits."""
    for name, value in values.items():
        if value is None or name not in LIMITS:
            continue
        least, most = LIMITS[name]
        if isinstance(value, bool) or not isinstance(value, Real | float) or value < least or not value <= most:
            shown = str(value) if isinstance(value, Real) else repr(value)
            if isinstance(value, int) and len(shown) >= 30:
                shown = f"a number of {len(shown)} digits"
            raise ValueError(f"{name.replace('_', '-')} must be from {range_of(name)}, not {shown}")


def require_count(name: str, value: int | None, most: int) -> None:
    """Raises `ValueError` unless `value` is None, or a whole number from 1 to `most`."""
    if value is None:
        return
    require_positive_int(**{name: value})
    if value > most:
        raise ValueError(f"{name} may be up to {most:,}, not {value:,}")


def require_usable_links(links: LinkProfile) -> None:
    for link in (links.inside_node, links.across_nodes):
        require_within_limits(bandwidth=link.bandwidth, latency=link.latency)
    require_within_limits(ports_per_node=links.ports_per_node)
    for case, factor in links.factors:
        if factor > _MOST_LINK_FACTOR:
            raise ValueError(
                f"the link profile's factor for {case} must be at most {_MOST_LINK_FACTOR:,}, not {factor:g}"
            )
