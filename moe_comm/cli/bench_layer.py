"""`moe-comm bench layer`."""

import argparse
import json

from ..tools.diagnostics.dry_run import dry_run
from ..tools.diagnostics.fine_tuned import FineTuning
from ..tools.diagnostics.job import describe, joined_job
from ..tools.diagnostics.layer_bench import bench_layer
from ..tools.diagnostics.measure import reuse_freed_memory
from .common import console, table
from .torch_values import dispatch_config, shape_and_dtype

_FIGURES = {
    "dispatch_ms": "dispatch, ms",
    "dispatch_gb_per_s": "dispatch, GB/s",
    "combine_ms": "combine, ms",
    "combine_gb_per_s": "combine, GB/s",
    "forward_ms": "forward, ms",
    "forward_tflops": "forward, TFLOPS",
    "step_ms": "forward and backward, ms",
    "step_host_ms": "the host alone, ms",
    "step_device_ms": "the device alone, ms",
    "step_tflops": "forward and backward, TFLOPS",
    "peak_mib": "peak memory, MiB",
}
_COUNTS = {
    "device_operations": "device operations",
    "collectives": "of which collectives",
    "host_waits": "host waits",
    "python_calls": "Python calls",
    "host_rounds": "blocking exchanges between hosts",
    "sent_gb": "GB sent",
    "gb_outside_gemms": "GB moved outside the GEMMs",
    "peak_gb": "peak GB, with the weights' gradients",
}


def run(options: argparse.Namespace) -> int:
    if options.dry_run:
        return _dry_run(options)
    if options.ranks is not None:
        raise ValueError("--ranks goes with --dry-run: to time several ranks, start them with torchrun")
    if options.data_parallel is not None:
        raise ValueError("--data-parallel goes with --dry-run: the timed layer runs without data parallelism")
    if _fine_tuning(options) is not None:
        raise ValueError("--lora-rank and --expert-format go with --dry-run: the timed layer trains all of its weights")
    config = dispatch_config(options)
    reuse_freed_memory()
    with joined_job(options.timeout) as topology:
        shape, dtype = shape_and_dtype(options, on_gpu=topology.device.type == "cuda")
        result = bench_layer(shape, dtype, config, topology, options.rounds, liger=options.liger)
        job = describe(topology)
    out = console(topology.rank)
    if options.json:
        out.print(json.dumps({**result, "job": job}), soft_wrap=True)
        return 0
    out.print(f"{shape}, {result['dtype']}\n{job['device']}; {job['topology']}\n")
    runners = [name for name in ("moe_comm", "baseline", "liger") if name in result]
    rows = [
        [title, *(f"{result[name][key]:.4g}" if key in result[name] else "" for name in runners)]
        for key, title in _FIGURES.items()
        if key in result["moe_comm"]
    ]
    out.print(table(["per rank", *runners], rows))
    if "baseline" in result:
        out.print(f"\nThe outputs differ by {result['output_difference']:.1e} in norm.")
    else:
        out.print("\nNo baseline: grouped_mm needs hidden and ffn sizes that are multiples of 16 bytes.")
    return 0


def _fine_tuning(options: argparse.Namespace) -> FineTuning | None:
    if options.lora_rank is None and options.expert_format is None:
        return None
    return FineTuning(options.lora_rank, options.expert_format)


def _dry_run(options: argparse.Namespace) -> int:
    shape, dtype = shape_and_dtype(options, on_gpu=True)
    config = dispatch_config(options)
    ranks = 1 if options.ranks is None else options.ranks
    result = dry_run(shape, dtype, config, ranks, options.ranks_per_node, options.data_parallel, _fine_tuning(options))
    status = 1 if result["hazards"] else 0
    out = console()
    if options.json:
        out.print(json.dumps(result), soft_wrap=True)
        return status
    out.print(f"{shape}, {result['dtype']}, ranks: {result['ranks']}. Counted for an H100, not measured.\n")
    out.print(table(["both passes", "per rank"], [[title, f"{result[key]:.5g}"] for key, title in _COUNTS.items()]))
    by_size = sorted(result["by_operation"].items(), key=lambda item: (-item[1]["gb"], -item[1]["launches"]))
    rows = [[name, str(cost["launches"]), f"{cost['gb']:.3f}" if cost["gb"] else ""] for name, cost in by_size]
    out.print()
    out.print(table(["operation", "launches", "GB"], rows))
    if config.padded:
        out.print("\nThe GB moved are for full buffers. The kernels pass padding by, so real routes move less.")
    for hazard in result["hazards"]:
        out.print(f"Hazard: {hazard}.", style="bold red")
    return status
