"""Whether the layout that `plan` and `cost step` name is the fastest, on Granite's real routes. Start it on a cluster.

The model is Granite 3.1 1B-A400M in fp32, cut to its first layers and to the tokens of Python's own manual, which is
the text. Those layers route the text as the whole model does. The job records a trace, and measures the prediction's
other inputs: a link profile, the compute rate of each rank alone, and the rate at which a rank copies memory. Then it
runs the printed code of each layout that needs no model of one's own, on text that the trace has not seen.
"""

import argparse
import contextlib
import gc
import io
import json
import pydoc_data.topics
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from common import benchmark, report

import moe_comm as mc
from moe_comm.cli import main
from moe_comm.tools.cost.workload import Strategy
from moe_comm.tools.diagnostics.collective_bench import fitted_links, sizes_between, sweep, sweep_inside_nodes
from moe_comm.tools.diagnostics.measure import largest, median_seconds

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = [
    ("all_to_all", "pairwise"),
    ("all_gather", "native"),
    ("reduce_scatter", "native"),
    *(("all_reduce", algorithm) for algorithm in ("native", "ring", "hierarchical")),
]
RECORDED_STEPS = 2
WHOLE_MODEL = "--tp", 1, "--pp", 1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--length", type=int, default=256, help="tokens in a micro-batch")
parser.add_argument("--micro-batches", type=int, default=2, help="on each rank in a step")
parser.add_argument("--rounds", type=int, default=3, help="steps that are timed in each layout, after one that is not")
parser.add_argument("--layouts", type=int, help="run only so many, from the one predicted to be fastest")
options = parser.parse_args()
FOLDER = Path(f"build/granite-{options.layers}-layers").absolute()


def write_short_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=options.layers
    )
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    used, renumbered = tokens.unique(return_inverse=True)
    rows = model.get_input_embeddings().weight.detach()[used]
    model.resize_token_embeddings(len(used)).weight.detach().copy_(rows)
    model.save_pretrained(FOLDER)
    torch.save(renumbered, FOLDER / "text.pt")


def batch_of(step, job):
    """This rank's inputs and targets."""
    sequences = torch.load(FOLDER / "text.pt").unfold(0, options.length + 1, options.length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    first = (step * job.world_size + job.rank) * options.micro_batches
    chosen = sequences[order[torch.arange(first, first + options.micro_batches) % len(order)]].to(job.device)
    return chosen[:, :-1], chosen[:, 1:]


def both_passes(model, inputs):
    for sequence in inputs.split(1):
        model(sequence, labels=sequence, use_cache=False).loss.backward()


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(map(str, arguments))) == 0
    return out.getvalue()


def record(job, trace):
    model = mc.hf.from_pretrained(FOLDER, job).train()
    with mc.record_traffic(model, trace) as recorder:
        for step in range(RECORDED_STEPS):
            both_passes(model, batch_of(step, job)[0])
            recorder.step()


def device_rates(job):
    """As flags. All ranks measure at once, since ranks that share cores are slower for it."""
    model = mc.hf.convert(transformers.AutoModelForCausalLM.from_pretrained(FOLDER)).to(job.device).train()
    inputs, source = batch_of(0, job)[0][:1], torch.ones(2**23, device=job.device)
    target = torch.ones_like(source)
    actions = {"passes": lambda: both_passes(model, inputs), "copy": lambda: target.copy_(source)}
    seconds = median_seconds(actions, job.device, rounds=3)
    alone = f"--ranks 1 --batch 1 --sequence-length {options.length} --dtype fp32 --tflops 1 --json".split()
    at_one_tflops = json.loads(printed("cost", "step", "--model", FOLDER, *alone))["layouts"][0]["compute_seconds"]
    tflops, bandwidth = at_one_tflops / seconds["passes"], 2 * source.nbytes / seconds["copy"]
    return [f"--tflops={tflops:.4g}", f"--memory-bandwidth={bandwidth / 1e9:.4g}GB/s"]


def name_of(layout):
    return str(Strategy(**layout))


def flags_of(layout):
    return *WHOLE_MODEL, "--ep", layout["expert"], "--fsdp" if layout["fsdp"] else "--no-fsdp"


def programs(trace, flags):
    """The code and the predicted seconds of each layout, beginning with the one that both commands name."""
    plan, cost_step = ("plan", trace, *flags), ("cost", "step", "--model", FOLDER, "--trace", trace, *flags)

    def answer_of(*arguments):
        return json.loads(printed(*arguments, "--json", "--top", 100))

    named = answer_of(*plan)["answer"]["layout"]
    assert named == answer_of(*cost_step)["answer"]["layout"]
    report(both_name=name_of(named), needs_own_model=bool(Strategy(**named).cuts))
    # A layout that cuts the model has no code that runs by itself, so the best of the others then stands for it.
    fixed = WHOLE_MODEL if Strategy(**named).cuts else ()
    costed, code = answer_of(*cost_step, *fixed), printed(*plan, *fixed, "--code")
    assert code == costed["code"]
    best = costed["answer"]["layout"]
    found = {name_of(best): (code, costed["answer"]["seconds"])}
    compared = [price["layout"] for price in costed["layouts"] if not Strategy(**price["layout"]).cuts]
    others = {name_of(layout): flags_of(layout) for layout in compared[: options.layouts] if layout != best}
    if best["expert"] > 1 and costed["answer"]["placement"] is None:  # This shows what leaving it out has cost.
        printed("place", trace, *flags, *flags_of(best), "--output", placement := trace.parent / "placement.json")
        others[f"{name_of(best)}, placed"] = *flags_of(best), "--placement", placement
    for name, choice in others.items():
        other = answer_of(*cost_step, *choice)
        found[name] = other["code"], other["answer"]["seconds"]
    return found


def train_step_of(code):
    names = {}
    with mock.patch.object(dist, "init_process_group"):  # All programs share this job's.
        exec(code, names)
    return names["train_step"]


def seconds_in_turns(train_steps, job):
    """The median time of each. They take turns, since the machine's speed drifts by more than close layouts differ."""
    times = [[] for _ in train_steps]
    for step in range(RECORDED_STEPS, RECORDED_STEPS + 1 + options.rounds):
        batch = batch_of(step, job)
        for train_step, own_times in zip(train_steps, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            train_step(*batch).item()
            own_times.append(largest(time.perf_counter() - start, job.device))
    return [statistics.median(own_times[1:]) for own_times in times]


def report_layout(name, code, measured, predicted, **more):
    times = {"measured_s": measured, "predicted_s": predicted, "error": predicted / measured - 1}
    report(layout=name, placed="placement=" in code, **times, **more)


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
with benchmark() as job, tempfile.TemporaryDirectory() as own_folder:
    if job.rank == 0 and not (FOLDER / "text.pt").exists():
        write_short_model()
    folder = Path(job.world.gather_objects(own_folder)[0])  # Emulated nodes share their disk.
    record(job, folder / "trace")
    how = sizes_between(2**14, 2**22, 4), torch.float32, 2
    profile = fitted_links([*sweep(job, CASES, *how), *sweep_inside_nodes(job, *how)], job)
    rates = device_rates(job)
    report(nodes=job.num_nodes, ranks=job.world_size, across_mb_per_s=profile.across_nodes.bandwidth / 1e6, rates=rates)
    found = None
    if job.rank == 0:
        profile.save(folder / "links.json")
        cluster = "--nodes", job.num_nodes, "--ranks-per-node", job.ranks_per_node, "--links", folder / "links.json"
        found = programs(folder / "trace", [*cluster, *rates])

    (named, (code, predicted)), *others = job.world.gather_objects(found)[0].items()
    named_step, named_times, ratios = train_step_of(code), [], {named: 1.0}
    for name, (other_code, other_predicted) in others:
        gc.collect()
        named_time, measured = seconds_in_turns([named_step, train_step_of(other_code)], job)
        named_times.append(named_time)
        ratios[name] = measured / named_time
        report_layout(name, other_code, measured, other_predicted, over_named=ratios[name])
    report_layout(named, code, statistics.median(named_times), predicted)
    fastest = min(ratios, key=ratios.get)
    report(named=named, fastest=fastest, named_over_fastest=1 / ratios[fastest])
