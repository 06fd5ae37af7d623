"""Options and output that several commands share."""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence

import torch
from rich.console import Console
from rich.table import Table

from ..dispatch.config import DispatchConfig
from ..kernels.tuning import GEMMS
from ..testing.layer_bench import PRESETS, Shape

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WIRE_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="to wait for other ranks")


def add_shape_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, help="default: fine-grained on a GPU, small on a CPU")
    for field in Shape._fields:
        parser.add_argument(f"--{field.replace('_', '-')}", type=int, help="overrides the preset's")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")


def shape_and_dtype(options: argparse.Namespace, *, on_gpu: bool) -> tuple[Shape, torch.dtype]:
    preset, dtype = ("fine-grained", "bf16") if on_gpu else ("small", "fp32")
    given = {field: value for field in Shape._fields if (value := getattr(options, field)) is not None}
    return PRESETS[options.preset or preset]._replace(**given), DTYPES[options.dtype or dtype]


def add_dispatch_options(parser: argparse.ArgumentParser) -> None:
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


def dispatch_config(options: argparse.Namespace) -> DispatchConfig:
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(DispatchConfig)}
    return DispatchConfig(**{**settings, "wire_dtype": WIRE_DTYPES.get(options.wire_dtype)})


def console(rank: int = 0) -> Console:
    """Prints on rank 0 only, and never reads text as markup."""
    terminal = Console(markup=False, emoji=False, highlight=False, quiet=rank != 0)
    if not terminal.is_terminal:
        terminal.width = 200  # A log file has no right margin to wrap at.
    return terminal


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """The first `left` columns are text, and the rest figures."""
    result = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        result.add_column(title, justify="left" if number < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def printable(text: str) -> str:
    """Control characters in a user's name would steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
