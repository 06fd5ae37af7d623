"""Trains examples/train_lm.py in several layouts, and compares each step's time with `moe-comm cost step`.

The prediction's three inputs are measured first, and none of them from those steps: a link profile, the compute rate
of one block on each rank alone, and the rate at which a rank copies memory. Other flags go to the example.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from common import benchmark, report

from moe_comm.cli import main
from moe_comm.tools.diagnostics.collective_bench import fitted_links, sizes_between, sweep, sweep_inside_nodes
from moe_comm.tools.diagnostics.measure import largest, median_seconds

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import train_lm

CASES = [
    ("all_to_all", "pairwise"),
    ("all_gather", "native"),
    ("reduce_scatter", "native"),
    *(("all_reduce", algorithm) for algorithm in ("native", "ring", "hierarchical")),
]
WARM_UP = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layouts", nargs="+", metavar="N[,fsdp]", help="expert-parallel sizes; default: all, and FSDP")
parser.add_argument("--rounds", type=int, default=8, help="steps that are timed in each layout")
options, example_flags = parser.parse_known_args()


def example_arguments(*flags):
    with mock.patch.object(sys, "argv", ["train_lm.py", "--experts", "16", *example_flags, *map(str, flags)]):
        return train_lm.parse_arguments()


def predicted(args, ranks, *flags):
    """What `cost step` says of the example with these arguments. Its blocks have a shared expert as wide as a token."""
    given = {"layers": args.layers, "hidden": args.hidden, "heads": args.hidden // train_lm.HEAD_SIZE}
    given |= {"dense-ffn": args.hidden, "experts": args.experts, "top-k": args.top_k, "expert-ffn": args.hidden // 2}
    given |= {"vocabulary": 256, "dtype": "bf16" if args.bf16 else "fp32", "sequence-length": args.context}
    given |= {"ranks": ranks, "batch": ranks * args.batch, "micro-batch": args.batch // args.micro_batches}
    line = ["cost", "step", "--json", "--tp=1", "--pp=1", *(f"--{name}={value}" for name, value in given.items())]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*line, *flags]) == 0
    return json.loads(out.getvalue())["layouts"][0]


def device_rates(device):
    """As flags. All ranks measure at once, since ranks that share cores are slower for it."""
    args = example_arguments()
    args.layers, args.batch, args.micro_batches = 1, args.batch // args.micro_batches, 1
    model = train_lm.build_model(args).to(device)
    tokens, source = torch.randint(256, (args.batch, args.context), device=device), torch.ones(2**23, device=device)
    target, repeats = torch.ones_like(source), 8

    def passes():
        for _ in range(repeats):
            with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
                logits = model(tokens)
            F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten()).backward()

    seconds = median_seconds({"passes": passes, "copy": lambda: target.copy_(source)}, device, rounds=7)
    at_one_tflops = predicted(args, 1, "--tflops=1")["compute_seconds"]
    tflops, bandwidth = at_one_tflops * repeats / seconds["passes"], 2 * source.nbytes / seconds["copy"]
    return [f"--tflops={tflops:.4g}", f"--memory-bandwidth={bandwidth / 1e9:.4g}GB/s"]


def measured_seconds(args, device):
    """The median time between the starts of two steps of the example's own loop."""
    starts, draw_batch = [], train_lm.draw_batch

    def timed(*arguments):
        starts.append(time.perf_counter())
        return draw_batch(*arguments)

    with mock.patch.object(train_lm, "draw_batch", timed), contextlib.redirect_stdout(io.StringIO()):
        train_lm.train(args)
    return largest(statistics.median(b - a for a, b in itertools.pairwise(starts[WARM_UP:])), device)


with benchmark() as job, tempfile.TemporaryDirectory() as folder:
    ranks, links = job.world_size, f"{folder}/links.json"
    how = sizes_between(2**14, 2**22, 4), torch.float32, 2
    profile = fitted_links([*sweep(job, CASES, *how), *sweep_inside_nodes(job, *how)], job)
    profile.save(links)
    inputs = [f"--nodes={job.num_nodes}", f"--links={links}", *device_rates(job.device)]
    report(across_mb_per_s=profile.across_nodes.bandwidth / 1e6, device=" ".join(inputs[2:]))

    results, sizes = {}, [size for size in range(ranks, 0, -1) if ranks % size == 0]
    for layout in options.layouts or [*map(str, sizes), f"{ranks},fsdp"]:
        size, uses_fsdp = int(layout.split(",")[0]), layout.endswith("fsdp")
        flags = "--expert-parallel", size, "--data-parallel", "fsdp" if uses_fsdp else "ddp", "--links", links
        args = example_arguments(*flags, "--steps", WARM_UP + options.rounds + 1, "--log-every", 10**6)
        price = predicted(args, ranks, *inputs, f"--ep={size}", "--fsdp" if uses_fsdp else "--no-fsdp")
        measured, expected = results[layout] = measured_seconds(args, job.device), price["seconds_interleaved"]
        parts = {"compute": price["compute_seconds"]} | {
            " ".join(list(t.values())[:2]): t["seconds"] for t in price["traffic"]
        }
        parts = {name: round(seconds, 3) for name, seconds in parts.items()}
        report(layout=layout, measured_s=measured, predicted_s=expected, error=expected / measured - 1, parts_s=parts)
    by_measured, by_predicted = (sorted(results, key=lambda layout: results[layout][side]) for side in (0, 1))
    worst = max(abs(expected / measured - 1) for measured, expected in results.values())
    report(worst_error=worst, fastest_first=by_measured, ranked_rightly=by_measured == by_predicted)
