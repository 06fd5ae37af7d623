"""How long `plan` and `place` take for 58 layers of 256 experts with top-8, on 32 nodes of 8 ranks.

`python benchmarks/planning.py --baseline CHECKOUT` also times another version of the source, on the same trace.
The trace is made up: experts differ in popularity, and each token has one of 16 topics, which favours some of them.
Times are those of whole commands, start-up included. Placements are judged on a second trace, of other tokens.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from moe_comm.tools.traces.records import Header, TraceWriter

EXPERTS, TOP_K, HIDDEN, FFN, TOKENS = 256, 8, 7168, 2048, 4096
TOPICS, POOL, SAMPLED = 16, 32768, 1024  # A call's tokens are drawn from a pool, and its first ones are sampled.


def write_trace(folder, ranks, steps, seed):
    model, luck = np.random.default_rng(0), np.random.default_rng(seed)
    scores = model.normal(0, 0.5, (options.layers, 1, EXPERTS)) + model.normal(0, 1, (options.layers, TOPICS, EXPERTS))
    pools = []
    for odds in np.exp(scores).astype(np.float32):
        arrival = luck.standard_exponential((POOL, EXPERTS), np.float32) / odds[luck.integers(TOPICS, size=POOL)]
        pools.append(arrival.argpartition(TOP_K)[:, :TOP_K].astype(np.int16))
    layers, size = {f"model.layers.{3 + n}.mlp.experts": EXPERTS for n in range(options.layers)}, 3 * HIDDEN * FFN
    sizes = {"expert_bytes": [2 * size] * options.layers, "expert_parameters": [size] * options.layers}
    writers = []
    for rank in range(ranks):
        header = Header(rank, [n // 8 for n in range(ranks)], list(range(ranks)), layers, **sizes)
        writer, record = TraceWriter(folder, header), np.zeros(1, header.step_type)
        figures = record["layers"][0]
        figures["calls"] = figures["trained"] = figures["returned"] = 1
        figures["tokens"] = figures["trained_tokens"] = figures["longest"] = TOKENS
        figures["top_k"], figures["hidden"], figures["itemsize"] = TOP_K, HIDDEN, 2
        for step in range(steps):
            for layer, pool in enumerate(pools):
                ids = pool[luck.integers(POOL, size=TOKENS)]
                load = np.bincount(ids.ravel(), minlength=EXPERTS)
                figures["load"][layer] = figures["kept"][layer] = load
                if (slot := writer.draw_slot(layer)) is not None:
                    writer.write_sample(layer, slot, step, TOKENS, ids[:SAMPLED], load)
            record["step"], record["steps"] = step, 1
            writer.write_step(record)
        writer.close()
        writers.append(writer)
    for writer in writers:  # Once more, so that all ranks seem to have ended together.
        writer.close()


def report(**figures):
    """Not that of `common`, which the other version may be unable to import."""
    print(json.dumps({key: round(v, 3) if isinstance(v, float) else v for key, v in figures.items()}), flush=True)


def environment(version):
    return os.environ | ({"PYTHONPATH": str(options.baseline.absolute())} if version == "baseline" else {})


def require_baseline():
    """An editable install comes before PYTHONPATH, and would be timed against itself."""
    command = [sys.executable, "-P", "-c", "import moe_comm; print(moe_comm.__file__)"]
    found = subprocess.check_output(command, env=environment("baseline"), text=True).strip()
    if not Path(found).is_relative_to(options.baseline.absolute()):
        sys.exit(f"the baseline's commands would import {found}: install moe_comm without --editable")


def run(version, *words):
    """The command's output, its seconds, and those that it spent on a processor."""
    command = [sys.executable, "-m", "moe_comm", *words, "--nodes", str(options.nodes), "--ranks-per-node", "8"]
    if version == "ours" and "--expert-parallel" in words:  # 80 GB would leave no room for a redundant expert.
        command += ["--memory", "192GB"]
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run(command, cwd=folder, env=environment(version), check=True, stdout=subprocess.PIPE).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, time.perf_counter() - start, sum(after[:2]) - sum(before[:2])


def spread():
    """Placements are made and judged for one size, whichever `plan` would choose."""
    return "--expert-parallel", str(min(8 * options.nodes, EXPERTS))


def compare(command, *words):
    figures = {}
    for name in versions:
        _, *seconds = run(name, command, "seen", *(word.format(name) for word in words))
        figures[f"{name}_s"], figures[f"{name}_cpu_s"] = seconds
    ratio = {"ratio": figures["ours_s"] / figures["baseline_s"]} if options.baseline else {}
    report(command=command, **figures, **ratio)


def judge(name, *words):
    settings = json.loads(run("ours", "plan", "unseen", "--json", *spread(), *words)[0])["settings"]
    best = min((s for s in settings if s["name"] in ("flat", "hierarchical")), key=lambda s: s["total_seconds"])
    keys = "total_seconds", "compute_seconds", "seconds", "busiest_rank", "inter_node_bytes", "redundant_bytes"
    report(placement=name, **{key: best[key] for key in keys})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another version, with its extension built")
parser.add_argument("--nodes", type=int, default=32)
parser.add_argument("--layers", type=int, default=58)
parser.add_argument("--recorded-ranks", type=int, default=16)
parser.add_argument("--steps", type=int, default=32, help="32 fill the samples, as a real job does")
parser.add_argument("--only", choices=("plan", "place", "judge"), help="one part; `judge` follows `place`")
parser.add_argument("--folder", type=Path, help="keeps the traces and the placements between runs")
parser.add_argument("--write", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
versions = ["ours", "baseline"] if options.baseline else ["ours"]
if options.baseline:
    require_baseline()
with tempfile.TemporaryDirectory() as scratch:
    folder = (options.folder or Path(scratch)).absolute()
    if options.write:
        write_trace(folder / "seen", options.recorded_ranks, options.steps, seed=1)
        write_trace(folder / "unseen", ranks=8, steps=8, seed=2)
        sys.exit()
    if not (folder / "unseen").exists():  # The older version writes, so that both can read.
        writing = [sys.executable, __file__, *sys.argv[1:], "--write", "--folder", folder]
        subprocess.run(writing, env=environment(versions[-1]), check=True)
    if options.only in (None, "plan"):
        compare("plan", "--json")
    if options.only in (None, "place"):
        compare("place", "--output", "{}.json", *spread())
    if options.only in (None, "judge"):
        judge("contiguous")
        for name in versions:
            judge(name, "--placement", f"{name}.json")
