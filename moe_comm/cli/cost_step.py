"""`moe-comm cost step`."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from .._util.files import resolved
from .._util.units import format_count, format_size, format_time, parse_rate, parse_share, parse_size
from ..pricing.limits import LIMITS, MOST_CONFIG_BYTES, MOST_GROUP_RANKS, MOST_LAYOUTS, require_within_limits
from ..pricing.presets import MODEL_CONFIGS, SEQUENCE_LENGTH
from ..tools.cost.search import any_fits, rank_layouts, with_least_recomputation
from ..tools.cost.source import Source, find_model
from ..tools.cost.step_code import builds_model, code_for
from ..tools.cost.step_cost import StepPrice
from ..tools.cost.workload import BYTES, RECOMPUTATIONS, Batch, Cluster, Job, Model, Strategy, Training
from .cluster_options import add_cluster_options, add_number, describe_cluster, nodes_of
from .common import console, table
from .link_options import given, links_of, quantity

_DEGREES = ("data", "tensor", "pipeline", "expert")
_SHAPE = {
    "layers": "transformer blocks",
    "hidden": "the size of a token's vector",
    "heads": "attention heads, by default 32",
    "attention": "parameters in a layer's attention, by default 4 x hidden x hidden",
    "dense_ffn": "the width of the shared experts, or of a dense model's feed-forward block",
    "experts": "routed experts in a layer",
    "top_k": "experts that a token chooses",
    "expert_ffn": "the width of one expert",
    "vocabulary": "distinct tokens, by default 32000",
    "dense_layers": "layers that have a feed-forward block in place of experts",
    "dense_layer_ffn": "the width of that block",
}
_LIMITS = (
    f"Limits: {LIMITS['ranks'][1]:,} ranks, of which {MOST_GROUP_RANKS:,} in one data, tensor or expert group; "
    f"{MOST_LAYOUTS:,} layouts to compare; a config.json of {format_size(MOST_CONFIG_BYTES)}; and each number's range "
    "as given above. Past them, or if no layout fits, the exit status is 2."
)


def add_to(subjects: Any) -> None:
    purpose = "rank the layouts of a training job by predicted step time, and print the code for the best"
    parser = subjects.add_parser("step", help=purpose, description=f"{purpose.capitalize()}.", epilog=_LIMITS)
    group = parser.add_argument_group("the model: give --model, its shape, or both to change a model")
    text = f"a config.json, a folder that has one, a hub name, or one of {', '.join(MODEL_CONFIGS)}"
    group.add_argument("--model", metavar="PATH_OR_NAME", help=text)
    for name, text in _SHAPE.items():
        add_number(group, f"--{name.replace('_', '-')}", text)
    text = "whether the output layer shares the embedding's matrix"
    group.add_argument("--tied-embeddings", action=argparse.BooleanOptionalAction, help=text)

    group = parser.add_argument_group("the training")
    add_number(group, "--batch", "sequences in a step over all ranks, by default 4 for each rank")
    add_number(group, "--sequence-length", "tokens in a sequence", default=SEQUENCE_LENGTH)
    add_number(group, "--micro-batch", "sequences in one forward pass", default=1)
    text = (
        "run each layer's forward pass again in backward; keep-rows does not send the tokens again, and the flag "
        "alone means full (default: the least with which a layout fits)"
    )
    group.add_argument("--recompute", choices=RECOMPUTATIONS, nargs="?", const="full", help=text)
    add_number(group, "--lora-rank", "train only adapters of this rank, on attention and the experts", "--lora")
    text = "of the weights that train, their gradients and AdamW's moments (default: fp32)"
    group.add_argument("--optimizer-precision", choices=BYTES, default="fp32", help=text)
    group.add_argument("--dtype", choices=BYTES, default="bf16", help="of the arithmetic (default: bf16)")

    group = parser.add_argument_group("each rank's device")
    add_number(group, "--memory", "its memory", "--mem", type=quantity(parse_size), metavar="SIZE", default="80GB")
    text = "the share of the memory to leave free (0%% to less than 100%%; default: 10%%)"
    group.add_argument("--headroom", type=quantity(parse_share), metavar="SHARE", help=text)
    add_number(group, "--tflops", "the compute rate that it sustains", type=float, default=400)
    rate = {"type": quantity(parse_rate), "metavar": "RATE", "default": "2.5TB/s"}
    add_number(group, "--memory-bandwidth", "which sets the time of the optimizer's step", **rate)

    group = parser.add_argument_group("the layout: what is not given is searched")
    for degree in _DEGREES:
        add_number(group, f"--{degree}-parallel", f"ranks in one {degree}-parallel group", f"--{degree[0]}p")
    group.add_argument("--fsdp", action=argparse.BooleanOptionalAction, help="shard the weights and their state")
    add_number(group, "--top", "layouts to show", default=10)
    parser.add_argument("--code", action="store_true", help="print only the code for the best layout")
    add_cluster_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    count, size = nodes_of(options, 8)
    require_within_limits(**vars(options))
    if options.code and options.json:
        raise ValueError("give --code or --json, not both: the JSON object has the code too")
    headroom = Cluster.headroom if options.headroom is None else options.headroom
    device = options.memory, options.tflops * 1e12, headroom, options.memory_bandwidth
    cluster = Cluster(count, size, links_of(options), *device)
    batch = Batch(options.batch or 4 * cluster.ranks, options.sequence_length, options.micro_batch)
    training = Training(**given(options, *(field.name for field in dataclasses.fields(Training))))
    model, source = _model(options)
    loads_whole = source is not None and builds_model(source, Strategy()) and bool(source.weights or training.lora_rank)
    job = Job(model, batch, cluster, training, loads_whole)

    degrees = {name: degree for name in _DEGREES if (degree := getattr(options, f"{name}_parallel"))}
    fixed = degrees | given(options, "fsdp")
    job = job if options.recompute else with_least_recomputation(job, **fixed)
    if options.headroom is None and not options.recompute and not any_fits(job, **fixed):
        tight = dataclasses.replace(job, cluster=dataclasses.replace(cluster, headroom=0))
        if any_fits(tight, **fixed):
            job = tight
            print(
                f"moe-comm: no layout leaves {headroom:.0%} headroom, so these may run out of memory", file=sys.stderr
            )
    prices = rank_layouts(job, **fixed)
    best, links = prices[0].layout, options.links and str(resolved(options.links))
    obstacle = best.obstacle(job) and f"moe_comm cannot run {best}: {best.obstacle(job)}"
    code = None if obstacle else code_for(job, best, source, links)
    if options.json:
        print(
            json.dumps(
                {
                    **_asked(job),
                    "fitting": len(prices),
                    "layouts": list(map(_as_dict, prices[: options.top])),
                    "code": code,
                }
            )
        )
    elif options.code:
        if obstacle:
            raise ValueError(obstacle)
        print(code, end="")
    else:
        _print_job(job, source)
        if job.training.recomputes and not options.recompute:
            print(f"No layout fits without recomputation, so this is for --recompute {job.training.recompute}.\n")
        _print_layouts(job, prices, options.top)
        print(f"\n{obstacle}." if obstacle else f"\n{_introduce_code(job, prices, source)}\n\n{code}".rstrip())
    return 0


def _model(options: argparse.Namespace) -> tuple[Model, Source | None]:
    """With its source, unless that is changed by a flag."""
    shape = given(options, *_SHAPE, "tied_embeddings")
    if options.model is None:
        if not {"layers", "hidden"} <= shape.keys():
            raise ValueError(
                f"give --model (a config.json, a folder, a hub name or one of {', '.join(MODEL_CONFIGS)}), or a "
                "shape with at least --layers and --hidden"
            )
        return Model(**shape), None
    source = find_model(options.model)
    model = source.architecture.model
    if shape.get("layers", model.layers) != model.layers:  # A shorter model keeps its share of dense layers.
        shape.setdefault("dense_layers", model.dense_layers * shape["layers"] // model.layers)
    changed = dataclasses.replace(model, **shape)
    return changed, source if changed == model else None


def _trained(job: Job) -> int:
    model, rank = job.model, job.training.lora_rank
    on_attention, on_expert = model.adapters(rank or 0)
    return model.layers * on_attention + model.moe_layers * model.experts * on_expert if rank else model.parameters


def _asked(job: Job) -> dict[str, Any]:
    return {
        "parameters": job.model.parameters,
        "active_parameters": job.model.active_parameters,
        "trained_parameters": _trained(job),
        "model": vars(job.model),
        "batch": vars(job.batch),
        "training": vars(job.training),
        "links": job.cluster.links.as_dict(),
        "usable_memory": job.cluster.usable_memory,
    }


def _as_dict(found: StepPrice) -> dict[str, Any]:
    traffic = [{**item._asdict(), "crosses_nodes": item.crosses_nodes} for item in found.traffic]
    return {
        **vars(found),
        "layout": vars(found.layout),
        "memory_parts": found.memory_parts._asdict(),
        "traffic": traffic,
    }


def _print_job(job: Job, source: Source | None) -> None:
    model, batch, training, cluster = job.model, job.batch, job.training, job.cluster
    size = f"{format_count(model.parameters)} parameters"
    size += f", of which {format_count(model.active_parameters)} are active for a token" * bool(model.moe_layers)
    size += ", in the language model alone" * bool(source and source.architecture.is_nested)
    how = [training.dtype, f"{training.optimizer_precision} optimizer", f"recompute {training.recompute}"]
    how += [f"LoRA on {format_count(_trained(job))} parameters"] * bool(training.lora_rank)
    print(f"Model: {size}")
    print(f"Step: {batch.sequences} x {batch.length} tokens, {', '.join(how)}")
    print(f"Cluster: {describe_cluster(cluster.nodes, cluster.ranks_per_node, cluster.links)}\n")


def _print_layouts(job: Job, prices: list[StepPrice], top: int) -> None:
    out, best, cluster = console(), prices[0], job.cluster
    room = f"{format_size(cluster.memory)} with {100 * cluster.headroom:g}% headroom"
    out.print(f"Layouts that fit in {room}: {len(prices)}. Predicted time of a step, fastest first:\n")
    rows = [
        [
            str(found.layout),
            " ".join(dict.fromkeys(t.parallelism.split(",")[0] for t in found.traffic if t.crosses_nodes)) or "nothing",
            *map(format_time, (found.seconds_interleaved, found.seconds_overlapped, found.seconds)),
            format_size(found.memory),
        ]
        for found in prices[:top]
    ]
    out.print(table(["layout", "crosses nodes", "interleaved", "overlapped", "no overlap", "memory"], rows, left=2))

    speed, memory = job.batch.sequences * job.batch.length / best.seconds_interleaved, best.memory_parts
    out.print(f"\nThe best is {best.layout}, at {speed:,.0f} tokens/s.")
    bubble = f", pipeline bubble {best.bubble:.0%}" * (best.layout.pipeline > 1)
    out.print(
        f"Time: compute {format_time(best.compute_seconds)}, optimizer {format_time(best.optimizer_seconds)}{bubble}"
    )
    parts = {"weights, gradients and optimizer": memory.state, "working copies": memory.working_copies}
    parts |= {"activations": memory.activations} | (
        {"while loading": memory.loading} if memory.loading == best.memory else {}
    )
    out.print(f"Memory: {', '.join(f'{name} {format_size(size)}' for name, size in parts.items())}")
    rows = [
        [
            *(item.parallelism, item.collective, str(item.ranks), str(item.calls), format_time(item.seconds)),
            *(format_size(item.bytes_per_rank), format_size(item.bytes_per_node)),
        ]
        for item in best.traffic
    ]
    if rows:
        out.print()
        out.print(
            table(["traffic", "collective", "ranks", "calls", "time", "sent by a rank", "by a node"], rows, left=2)
        )


def _introduce_code(job: Job, prices: list[StepPrice], source: Source | None) -> str:
    text = f"Start this code with torchrun on {job.cluster.ranks} ranks, and call train_step in your loop."
    if builds_model(source, prices[0].layout):
        return text
    text += "\nYou write build_model, as the comment describes it."
    if whole := next((found for found in prices if builds_model(source, found.layout)), None):
        time = format_time(whole.seconds_interleaved)
        text += f"\nWith --tp 1 --pp 1, the code builds it for you. The best is then {whole.layout}, at {time}."
    return text
