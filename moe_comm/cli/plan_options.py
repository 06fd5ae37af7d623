"""Options of `moe-comm plan` and `moe-comm place`."""

from ..pricing import limits
from .common import Commands, imported_when_run
from .step_options import add_answer_options, add_job_options
from .trace_options import add_trace, positive

_LIMITS = (
    f"A cluster can have up to {limits.MOST_PLANNED_RANKS:,} ranks, and a trace up to {limits.MOST_LAYERS:,} layers."
)


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="name the layout, dispatch options and placement for a trace's job on a cluster",
        description="Compares the layouts of a trace's job on a cluster, and names one, as `cost step --trace` does. "
        f"It also predicts the bytes, time and memory of its MoE layers under each dispatch setting. {_LIMITS}",
    )
    add_trace(parser)
    add_answer_options(parser)
    parser.add_argument(
        "--capacity-factor",
        type=float,
        default=1.25,
        help=f"to try, from {limits.range_of('capacity_factor')}; default: 1.25",
    )
    add_job_options(parser)
    parser.set_defaults(run=imported_when_run("plan:run_plan"))

    parser = commands.add_parser(
        "place",
        help="compute from a trace where experts should live",
        description="Computes which rank should hold which expert, in the layout that `plan` names for the same flags. "
        "If they describe no cluster, it keeps the recorded layout. A layer keeps contiguous experts unless another "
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
    add_job_options(parser)
    parser.set_defaults(run=imported_when_run("place:run_place"), placement=None)
