"""Options of `moe-comm plan` and `moe-comm place`."""

from typing import Any

from ..choices import DTYPES
from .common import imported_when_run
from .link_options import add_link_options
from .trace_options import add_cluster, add_trace, positive


def add_to(commands: Any) -> None:
    parser = commands.add_parser("plan", help="predict a trace's bytes and time on a cluster, under each setting")
    add_trace(parser)
    add_cluster(parser)
    parser.add_argument("--placement", metavar="FILE", help="from `moe-comm place`; default: contiguous experts")
    parser.add_argument("--capacity-factor", type=float, default=1.25, help="to try; default: 1.25")
    parser.add_argument("--tokens", type=positive, help="for each rank and call; default: as recorded")
    parser.add_argument("--hidden", type=positive, help="default: as recorded")
    parser.add_argument("--ffn", type=positive, help="of gated experts, to price lending; default: as recorded")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as recorded, or else bf16")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes and seconds a step")
    add_link_options(parser.add_argument_group("the links; default: the recorded job's profile, or else presets"))
    parser.set_defaults(run=imported_when_run("plan:run_plan"))

    parser = commands.add_parser("place", help="compute from a trace where experts should live")
    add_trace(parser)
    add_cluster(parser)
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="for parallelize(placement=FILE)")
    parser.add_argument("--spare-slots", type=int, metavar="N", help="redundant experts a rank; default: the fewest")
    parser.set_defaults(run=imported_when_run("plan:run_place"))
