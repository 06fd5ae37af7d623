"""`moe-comm bench layer`."""

import argparse
import json
from typing import Any

from ..testing.job import describe, joined_job
from ..testing.layer_bench import PRESETS, Shape, bench_layer
from ..testing.measure import reuse_freed_memory
from .common import DTYPES, add_dispatch_options, add_timeout, console, dispatch_config, table

_FIGURES = {
    "dispatch_ms": "dispatch, ms",
    "dispatch_gb_per_s": "dispatch, GB/s",
    "combine_ms": "combine, ms",
    "combine_gb_per_s": "combine, GB/s",
    "forward_ms": "forward, ms",
    "forward_tflops": "forward, TFLOPS",
    "step_ms": "forward and backward, ms",
    "step_tflops": "forward and backward, TFLOPS",
    "peak_mib": "peak memory, MiB",
}


def add_to(benches: Any) -> None:
    parser = benches.add_parser("layer", help="time the layer beside a plain sort, all-to-all and grouped_mm")
    parser.add_argument("--preset", choices=PRESETS, help="default: fine-grained on a GPU, small on a CPU")
    for field in Shape._fields:
        parser.add_argument(f"--{field.replace('_', '-')}", type=int, help="overrides the preset's")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    parser.add_argument("--rounds", type=int, default=9, help="timed runs, of which the median is shown")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_timeout(parser)
    add_dispatch_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    config = dispatch_config(options)
    reuse_freed_memory()
    with joined_job(options.timeout) as topology:
        preset, dtype = ("fine-grained", "bf16") if topology.device.type == "cuda" else ("small", "fp32")
        given = {field: value for field in Shape._fields if (value := getattr(options, field)) is not None}
        shape = PRESETS[options.preset or preset]._replace(**given)
        result = bench_layer(shape, DTYPES[options.dtype or dtype], config, topology, options.rounds)
        job, out = describe(topology), console(topology.rank)
    if options.json:
        out.print(json.dumps({**result, "job": job}), soft_wrap=True)
        return 0
    out.print(f"{shape}, {result['dtype']}\n{job['device']}; {job['topology']}\n")
    runners = [name for name in ("moe_comm", "baseline") if name in result]
    rows = [[title, *(f"{result[name][key]:.4g}" for name in runners)] for key, title in _FIGURES.items()]
    out.print(table(["per rank", *runners], rows))
    if "baseline" in result:
        out.print(f"\nThe outputs differ by {result['output_difference']:.1e} in norm.")
    else:
        out.print("\nNo baseline: grouped_mm needs hidden and ffn sizes that are multiples of 16 bytes.")
    return 0
