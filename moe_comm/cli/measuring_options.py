"""Options of the commands that run on devices: `check`, `bench` and `tune`."""

import argparse

from .._util.option_values import DTYPES, GEMMS, LAYOUTS, WIRE_DTYPES
from .._util.units import parse_size
from ..pricing.algorithms import ALGORITHMS
from ..pricing.presets import PRESETS, Shape
from .common import Commands, flag_of, imported_when_run, local_path, quantity


def add_to(commands: Commands) -> None:
    _add_check(commands)
    bench = commands.add_parser("bench", help="measure speed")
    benches = bench.add_subparsers(required=True, metavar="WHAT")
    _add_bench_layer(benches)
    _add_bench_collectives(benches)
    _add_tune(commands)


def _add_check(commands: Commands) -> None:
    parser = commands.add_parser("check", help="test every mode against the reference, on these ranks")
    parser.add_argument("--ranks", type=int, help="start this many here, which share GPUs if there are too few")
    parser.add_argument("--layout", choices=LAYOUTS, help="check only this one")
    _add_timeout(parser)
    parser.set_defaults(run=imported_when_run("check:run"))


def _add_bench_layer(benches: Commands) -> None:
    parser = benches.add_parser("layer", help="time the layer beside a plain sort, all-to-all and grouped_mm")
    _add_shape_options(parser)
    parser.add_argument("--rounds", type=int, default=9, help="timed runs, of which the median is shown")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--liger", action="store_true", help="also time liger-kernel's fused MoE, on one GPU")
    parser.add_argument("--dry-run", action="store_true", help="count what a step costs a GPU, without one")
    parser.add_argument("--ranks", type=int, help="of a dry run; default: 1")
    parser.add_argument("--ranks-per-node", type=int, default=8, help="of a dry run; default: 8")
    parser.add_argument("--data-parallel", choices=("fsdp",), help="of a dry run, which then counts its host work too")
    parser.add_argument("--lora-rank", type=int, help="of a dry run, whose experts then train only LoRA's factors")
    parser.add_argument("--expert-format", help="of a dry run, whose experts are then packed, as in mxfp4")
    _add_timeout(parser)
    _add_dispatch_options(parser)
    parser.set_defaults(run=imported_when_run("bench_layer:run"))


def _add_bench_collectives(benches: Commands) -> None:
    parser = benches.add_parser("collectives", help="time and check the collectives, and fit a link profile")
    names = [_with_hyphens(name) for name in ALGORITHMS]
    parser.add_argument("--collectives", nargs="+", choices=names, default=names, type=_with_hyphens)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS["all_reduce"], help="default: all but root")
    parser.add_argument("--min-size", type=quantity(parse_size), default="4KiB", help="default: 4KiB")
    parser.add_argument("--max-size", type=quantity(parse_size), help="default: 1GiB on a GPU, 16MiB on a CPU")
    parser.add_argument("--factor", type=int, default=4, help="between one size and the next; default: 4")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs, of which the median is shown")
    profile = parser.add_mutually_exclusive_group()
    profile.add_argument("--save", type=local_path, metavar="FILE", help="write the fitted link profile, on every node")
    profile.add_argument("--links", metavar="FILE", help="compare with this profile's predictions, and fit none")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes and seconds")
    _add_timeout(parser)
    parser.set_defaults(run=imported_when_run("bench_collectives:run"))


def _with_hyphens(name: str) -> str:
    return name.replace("_", "-")


def _add_tune(commands: Commands) -> None:
    parser = commands.add_parser("tune", help="measure the GEMMs' tiles on this GPU, and store the fastest")
    _add_shape_options(parser)
    parser.add_argument("--ranks", type=int, default=1, help="that will share the experts; only one GPU is used")
    parser.add_argument("--wire-dtype", choices=WIRE_DTYPES)
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each choice")
    parser.add_argument("--seconds", type=float, default=300, help="after which it starts on no further GEMM")
    parser.add_argument("--output", type=local_path, metavar="FILE", help="default: the file that layers read")
    parser.set_defaults(run=imported_when_run("tune:run"))


def _add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="to wait for other ranks")


def _add_shape_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, help="default: fine-grained on a GPU, small on a CPU")
    for field in Shape._fields:
        parser.add_argument(flag_of(field), type=int, help="overrides the preset's")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")


def _add_dispatch_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("dispatch options, as in DispatchConfig")
    group.add_argument("--capacity-factor", type=float)
    group.add_argument("--padded", action="store_true")
    group.add_argument("--max-tokens", type=int)
    group.add_argument("--hierarchical", action=argparse.BooleanOptionalAction)
    group.add_argument("--wire-dtype", choices=WIRE_DTYPES)
    group.add_argument("--chunks", type=int)
    group.add_argument("--kernels", choices=("torch", "cpp", "triton"))
    group.add_argument("--max-rows", type=int)
    group.add_argument("--gemm", choices=GEMMS)
    group.add_argument("--rebalance", action=argparse.BooleanOptionalAction)
    group.add_argument("--max-borrowed", type=int)
