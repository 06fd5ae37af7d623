"""Options of `moe-comm plan` and `moe-comm place`."""

import argparse

from .._util.option_values import DTYPES
from ..pricing import limits
from .cluster_options import DEFAULT_TFLOPS
from .common import Commands, imported_when_run
from .link_options import add_link_options
from .trace_options import add_cluster, add_trace, positive

_LIMITS = (
    f"A cluster can have up to {limits.MOST_PLANNED_RANKS:,} ranks, and a trace up to {limits.MOST_LAYERS:,} layers."
)


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="predict a trace's bytes, time and memory on a cluster, under each setting",
        description="Predicts the bytes, time and memory of a trace's MoE layers on a cluster under each dispatch "
        f"setting, and recommends the fastest that leaves the model's results as they are. {_LIMITS}",
    )
    add_trace(parser)
    parser.add_argument("--placement", metavar="FILE", help="from `moe-comm place`; default: contiguous experts")
    parser.add_argument(
        "--capacity-factor",
        type=float,
        default=1.25,
        help=f"to try, from {limits.range_of('capacity_factor')}; default: 1.25",
    )
    _add_job(parser)
    parser.set_defaults(run=imported_when_run("plan:run_plan"))

    parser = commands.add_parser(
        "place",
        help="compute from a trace where experts should live",
        description="Computes which rank should hold which expert. A layer keeps contiguous experts unless another "
        f"placement is predicted to be faster. {_LIMITS} A layer can have up to {limits.MOST_PLACED_EXPERTS:,} "
        f"experts, or {limits.MOST_PHYSICAL_EXPERTS:,} with the redundant ones.",
    )
    add_trace(parser)
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="the placement, as JSON")
    parser.add_argument(
        "--format",
        choices=("moe_comm", "sglang"),
        default="moe_comm",
        help="for parallelize(placement=FILE), which is the default, or for SGLang's --init-expert-location",
    )
    parser.add_argument(
        "--model-layers", type=positive, metavar="N", help="for SGLang: the model's layers, with the dense ones"
    )
    parser.add_argument(
        "--spare-slots", type=int, metavar="N", help="redundant experts on each rank; default: as many as pay off"
    )
    parser.add_argument(
        "--within-nodes", action="store_true", help="keep each of the router's groups of experts whole on a node"
    )
    parser.add_argument(
        "--groups",
        type=positive,
        metavar="N",
        help="the router's groups, as in n_group; implies --within-nodes; default: what the trace shows, or else 8",
    )
    _add_job(parser)
    parser.set_defaults(run=imported_when_run("place:run_place"))


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes and seconds a step")
    cluster = parser.add_argument_group("the cluster")
    add_cluster(cluster)
    cluster.add_argument(
        "--tflops",
        type=float,
        help=f"that a rank sustains, from {limits.range_of('tflops')}; default: {DEFAULT_TFLOPS}",
    )
    job = parser.add_argument_group("the job; default: as recorded")
    passes = job.add_mutually_exclusive_group()
    passes.add_argument("--training", action="store_true", default=None, help="predict training, from any trace")
    passes.add_argument("--inference", action="store_false", dest="training", help="predict forward passes alone")
    job.add_argument("--tokens", type=positive, help=f"on each rank in one call, up to {limits.MOST_TOKENS:,}")
    job.add_argument("--hidden", type=positive, help=f"the width of a token, up to {limits.MOST_WIDTH:,}")
    job.add_argument("--ffn", type=positive, help=f"the inner width of a gated expert, up to {limits.MOST_WIDTH:,}")
    job.add_argument("--top-k", type=positive, metavar="K", help=f"for SGLang's dumps, up to {limits.MOST_TOP_K}")
    job.add_argument("--dtype", choices=DTYPES, help="of tokens and weights; bf16 if none was recorded")
    add_link_options(parser.add_argument_group("the links; default: the recorded job's profile, or else a guess"))
