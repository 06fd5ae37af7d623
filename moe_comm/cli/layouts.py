"""What `plan` and `cost step` show of a job, and of the layouts that they compared."""

from collections.abc import Callable
from typing import Any

from .._util.rounding import adding_up
from .._util.units import format_count, format_size, format_time
from ..tools.cost.decision import Decision
from ..tools.cost.step_cost import StepPrice
from ..tools.cost.workload import Job
from .cluster_options import describe_cluster
from .common import SHOWN_DIGITS, console, say, table

_WIDE = 110  # A narrower terminal has no room for the column of what crosses nodes.


def job_fields(job: Job) -> dict[str, Any]:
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


def layout_fields(decision: Decision, top: int) -> dict[str, Any]:
    return {"fitting": 1 + len(decision.others), "layouts": list(map(_as_dict, _shown(decision, top)))}


def _as_dict(found: StepPrice) -> dict[str, Any]:
    return {
        **vars(found),
        "layout": vars(found.layout),
        "skew": None if found.skew is None else found.skew._asdict(),
        "memory_parts": found.memory_parts._asdict(),
        "traffic": [{**item._asdict(), "crosses_nodes": item.crosses_nodes} for item in found.traffic],
    }


def _shown(decision: Decision, top: int) -> list[StepPrice]:
    """Returns the best layout and the fastest others. Of those that cut the model, only one can displace the rest."""
    whole = [price for price in decision.others if not price.layout.cuts]
    cut = [price for price in decision.others if price.layout.cuts]
    kept = {price.layout for price in [*whole[:1], *cut[:1], *whole[1:], *cut[1:]][: top - 1]}
    return [decision.best, *(price for price in decision.others if price.layout in kept)]


def print_job(job: Job) -> None:
    model, batch, training, cluster = job.model, job.batch, job.training, job.cluster
    size = f"{format_count(model.parameters)} parameters"
    if model.experts_only:
        size += " in the trace's MoE layers"
    elif model.moe_layers:
        size += f", of which {format_count(model.active_parameters)} are active for a token"
    settings = [training.dtype]
    if job.trains:
        settings.append(f"{training.optimizer_precision} optimizer")
    if training.lora_rank:
        settings.append(f"LoRA of rank {training.lora_rank} on {format_count(job.trained_parameters)} parameters")
    if training.expert_format:
        settings.append(f"experts frozen in {training.expert_format}")
    elif not training.trains_experts:
        settings.append("experts frozen")
    if not training.trains_dense:
        settings.append("all but the experts frozen")
    tokens = f"{batch.sequences} x {batch.length} tokens in micro-batches of {batch.micro}"
    tflops = cluster.hardware.flops(training.item_bytes) / 1e12
    say(
        f"Model: {size}",
        f"Step: {'training' if job.trains else 'inference'} on {tokens}, {', '.join(settings)}",
        f"Cluster: {describe_cluster(cluster.nodes, cluster.ranks_per_node, cluster.links)}; {tflops:g} TFLOPS a rank",
    )


def print_layouts(decision: Decision, top: int) -> None:
    """Prints the layouts' times, in parts that add up. A column that is empty in every row is left out."""
    out, shown = console(), _shown(decision, top)
    rows = [_cells(price) for price in shown]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    if out.width < _WIDE and "crosses nodes" in header:
        header.remove("crosses nodes")
    texts = {"layout", "crosses nodes", "recompute"}.intersection(header)
    layouts = table(header, ([row[title] or "-" for title in header] for row in rows), left=len(texts))
    layouts.columns[0].no_wrap = True
    say(f"\nLayouts that fit in {decision.job.cluster.room}: {1 + len(decision.others)}. Predicted for a step:\n")
    out.print(layouts)
    if any(price.is_placed for price in shown):
        say("* has a placement.")


def _cells(price: StepPrice) -> dict[str, str]:
    parts = price.compute_seconds, price.waiting_seconds, price.bubble_seconds, price.optimizer_seconds
    times = _column(list(parts), format_time)
    busiest = "" if price.skew is None else f"{price.skew.busiest_rank:.2f}x"
    return {
        "layout": f"{price.layout} *" if price.is_placed else str(price.layout),
        "crosses nodes": " ".join(dict.fromkeys(item.kind for item in price.traffic if item.crosses_nodes)),
        "recompute": "" if price.recompute == "none" else price.recompute,
        "skew": "" if busiest == "1.00x" else busiest,
        **dict(zip(("compute", "+ waiting", "+ bubble", "+ AdamW", "= step"), times, strict=True)),
        "memory": format_size(price.memory),
    }


def _column(values: list[float], show: Callable[[float], str]) -> list[str]:
    """Returns the values and then their sum, rounded so that they add up. What rounds to nothing is empty."""
    rounded = adding_up(values, SHOWN_DIGITS)
    return [show(value) if value else "" for value in (*rounded, sum(rounded))]


def print_traffic(best: StepPrice) -> None:
    traffic = best.traffic
    if not traffic:
        return
    labels = [[item.parallelism, item.collective, str(item.ranks), str(item.calls)] for item in traffic]
    labels.append(["in all", "", "", str(sum(item.calls for item in traffic))])
    columns = {
        "time": _column([item.seconds for item in traffic], format_time),
        "sent by a rank": _column([item.bytes_per_rank for item in traffic], format_size),
        "by a node": _column([item.bytes_per_node for item in traffic], format_size),
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    rows = [[*label, *(cells[number] or "-" for cells in columns.values())] for number, label in enumerate(labels)]
    say(f"\nThe traffic of {best.layout}, before any of it hides behind compute:\n")
    console().print(table(["traffic", "collective", "ranks", "calls", *columns], rows if traffic[1:] else rows[:1], 2))
