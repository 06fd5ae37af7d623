"""`moe-comm cost step`."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from .._util.units import format_count, format_size, format_time
from ..links import LinkProfile
from ..pricing.hardware import hardware_behind
from ..pricing.limits import require_within_limits
from ..pricing.presets import MODELS
from ..tools.cost.packing import BYTES_PER_VALUE
from ..tools.cost.search import any_fits, rank_layouts, with_least_recomputation
from ..tools.cost.source import Source, find_model
from ..tools.cost.step_code import builds_model, code_for
from ..tools.cost.step_cost import StepPrice
from ..tools.cost.workload import Batch, Cluster, Job, Model, Strategy, Training
from .cluster_options import describe_cluster, nodes_of
from .common import console, given, table
from .link_options import links_of
from .step_options import DEGREES, SHAPE


def run(options: argparse.Namespace) -> int:
    cluster = _cluster(options)
    if options.code and options.json:
        raise ValueError("give --code or --json, not both: the JSON object has the code too")
    batch = Batch(options.batch or 4 * cluster.ranks, options.sequence_length, options.micro_batch)
    model, source = _model(options)
    training = _training(options, model, source)
    has_loading = source is not None and bool(source.weights or training.lora_rank)
    loads_whole = has_loading and builds_model(source, Strategy(), training)
    job = Job(model, batch, cluster, training, loads_whole)

    fixed = {name.removesuffix("_parallel"): value for name, value in given(options, *DEGREES, "fsdp").items()}
    if options.recompute is None:
        job = with_least_recomputation(job, **fixed)
        if options.headroom is None and not any_fits(job, **fixed):
            job = _without_headroom(job, fixed)
    prices = rank_layouts(job, **fixed)

    best = prices[0].layout
    obstacle = best.obstacle(job)
    refusal = f"moe_comm cannot run {best}: {obstacle}"
    code = None if obstacle else code_for(job, best, source)
    if options.json:
        layouts = [_as_dict(found) for found in prices[: options.top]]
        print(json.dumps({**_asked(job), "fitting": len(prices), "layouts": layouts, "code": code}))
    elif options.code:
        if code is None:
            raise ValueError(refusal)
        print(code, end="")
    else:
        _print_job(job, source)
        if job.training.recomputes and not options.recompute:
            print(f"No layout fits without recomputation, so this is for --recompute {job.training.recompute}.\n")
        _print_layouts(job, prices, options.top)
        _print_best(job, prices[0])
        if code is None:
            print(f"\n{refusal}.")
        else:
            print(f"\n{_introduce_code(job, prices, source)}\n\n{code.rstrip()}")
    return 0


def _cluster(options: argparse.Namespace) -> Cluster:
    nodes, ranks_per_node = nodes_of(options, usual_node=8)
    require_within_limits(**vars(options))
    links = links_of(options)
    return Cluster(
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        links=links,
        hardware=hardware_behind(links).with_rates(tflops=options.tflops, memory_bandwidth=options.memory_bandwidth),
        memory=options.memory,
        headroom=Cluster.headroom if options.headroom is None else options.headroom,
        # The printed code gives the layer the file, and nothing that other flags say about the links.
        profile=LinkProfile.load(options.links) if options.links else None,
    )


def _model(options: argparse.Namespace) -> tuple[Model, Source | None]:
    """Returns the model and its source. The source is None if flags describe the model, or change it."""
    shape = given(options, *SHAPE, "tied_embeddings")
    if options.model is None:
        if not {"layers", "hidden"} <= shape.keys():
            raise ValueError(
                f"give --model (a config.json, a folder, a hub name or one of {', '.join(MODELS)}), or a "
                "shape with at least --layers and --hidden"
            )
        return Model(**shape), None
    source = find_model(options.model)
    model = source.architecture.model
    if shape.get("layers", model.layers) != model.layers:  # A shorter model keeps its share of dense layers.
        shape.setdefault("dense_layers", model.dense_layers * shape["layers"] // model.layers)
    changed = dataclasses.replace(model, **shape)
    if changed != model:
        return changed, None
    return model, source


def _training(options: argparse.Namespace, model: Model, source: Source | None) -> Training:
    settings = given(options, *(field.name for field in dataclasses.fields(Training) if field.name in options))
    if options.expert_format is not None and not model.moe_layers:
        raise ValueError("--expert-format needs a model with experts")
    if options.expert_format == "stored":
        settings["expert_format"] = None if source is None else source.architecture.stored_format
        if settings["expert_format"] is None:
            raise ValueError(
                "--expert-format stored needs a --model whose config says how its experts are packed, and no flags "
                f"that change its shape: name the format, as one of {', '.join(BYTES_PER_VALUE)}"
            )
    return Training(**settings)


def _without_headroom(job: Job, fixed: dict[str, int]) -> Job:
    """Returns the job with no headroom, and warns, if a layout then fits. Otherwise it returns the job as it is."""
    tight = dataclasses.replace(job, cluster=dataclasses.replace(job.cluster, headroom=0))
    if not any_fits(tight, **fixed):
        return job
    warning = f"no layout leaves {job.cluster.headroom:.0%} headroom, so these may run out of memory"
    print(f"moe-comm: {warning}", file=sys.stderr)
    return tight


def _asked(job: Job) -> dict[str, Any]:
    return {
        "parameters": job.model.parameters,
        "active_parameters": job.model.active_parameters,
        "trained_parameters": job.trained_parameters,
        "model": vars(job.model),
        "batch": vars(job.batch),
        "training": vars(job.training),
        "links": job.cluster.links.as_dict(),
        "usable_memory": job.cluster.usable_memory,
    }


def _as_dict(found: StepPrice) -> dict[str, Any]:
    return {
        **vars(found),
        "layout": vars(found.layout),
        "memory_parts": found.memory_parts._asdict(),
        "traffic": [{**item._asdict(), "crosses_nodes": item.crosses_nodes} for item in found.traffic],
    }


def _print_job(job: Job, source: Source | None) -> None:
    model, batch, training, cluster = job.model, job.batch, job.training, job.cluster
    size = f"{format_count(model.parameters)} parameters"
    if model.moe_layers:
        size += f", of which {format_count(model.active_parameters)} are active for a token"
    settings = f"{training.dtype}, {training.optimizer_precision} optimizer, recompute {training.recompute}"
    if training.lora_rank:
        settings += f", LoRA on {format_count(job.trained_parameters)} parameters"
    if training.expert_format:
        settings += f", experts frozen in {training.expert_format}"
    print(f"Model: {size}")
    print(f"Step: {batch.sequences} x {batch.length} tokens, {settings}")
    print(f"Cluster: {describe_cluster(cluster.nodes, cluster.ranks_per_node, cluster.links)}\n")


def _print_layouts(job: Job, prices: list[StepPrice], top: int) -> None:
    rows = []
    for found in prices[:top]:
        crossing = dict.fromkeys(item.kind for item in found.traffic if item.crosses_nodes)
        times = found.seconds_interleaved, found.seconds_overlapped, found.seconds
        rows.append(
            [str(found.layout), " ".join(crossing) or "nothing", *map(format_time, times), format_size(found.memory)]
        )
    out = console()
    out.print(f"Layouts that fit in {job.cluster.room}: {len(prices)}. Predicted time of a step, fastest first:\n")
    out.print(table(["layout", "crosses nodes", "interleaved", "overlapped", "no overlap", "memory"], rows, left=2))


def _print_best(job: Job, best: StepPrice) -> None:
    out = console()
    speed = job.batch.sequences * job.batch.length / best.seconds_interleaved
    out.print(f"\nThe best is {best.layout}, at {speed:,.0f} tokens/s.")

    time = f"compute {format_time(best.compute_seconds)}, optimizer {format_time(best.optimizer_seconds)}"
    if best.layout.pipeline > 1:
        time += f", pipeline bubble {best.bubble:.0%}"
    out.print(f"Time: {time}")

    memory = best.memory_parts
    parts = {
        "weights, gradients and optimizer": memory.state,
        "working copies": memory.working_copies,
        "activations": memory.activations,
    }
    if memory.loading == best.memory:
        parts["while loading"] = memory.loading
    out.print(f"Memory: {', '.join(f'{name} {format_size(size)}' for name, size in parts.items())}")

    rows = [
        [
            item.parallelism,
            item.collective,
            str(item.ranks),
            str(item.calls),
            format_time(item.seconds),
            format_size(item.bytes_per_rank),
            format_size(item.bytes_per_node),
        ]
        for item in best.traffic
    ]
    if rows:
        header = ["traffic", "collective", "ranks", "calls", "time", "sent by a rank", "by a node"]
        out.print()
        out.print(table(header, rows, left=2))


def _introduce_code(job: Job, prices: list[StepPrice], source: Source | None) -> str:
    text = f"Start this code with torchrun on {job.cluster.ranks} ranks, and call train_step in your loop."
    if builds_model(source, prices[0].layout, job.training):
        return text
    text += "\nYou write build_model, as the comment describes it."
    whole = next((found for found in prices if builds_model(source, found.layout, job.training)), None)
    if whole is not None:
        time = format_time(whole.seconds_interleaved)
        text += f"\nWith --tp 1 --pp 1, the code builds it for you. The best is then {whole.layout}, at {time}."
    return text
