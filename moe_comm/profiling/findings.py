"""What a summary means, and what to change, in plain words."""

from collections.abc import Iterator

import numpy as np

from ..units import format_size, format_time
from .figures import ratio
from .summary import Summary

_HOT, _UNEVEN, _WORTH_A_WORD = 2.0, 1.1, 0.05
_CHOICES_TO_CALL_DEAD = 20  # With fewer expected, an idle expert may be chance.
_UNEXPLAINED = " Its load does not explain that: look at its device, its batches and its data loader."


def findings(summary: Summary) -> list[str]:
    return [line for find in (_experts, _drops, _ranks, _links, _time) for line in find(summary)]


def _layer(summary: Summary, number: int | np.integer) -> str:
    return f"layer {summary.names[number]!r}" if summary.names[number] else "the layer"


def _experts(summary: Summary) -> Iterator[str]:
    mean = summary.load.sum(1) / summary.experts
    over = ratio(summary.load, mean[:, None])
    layer, expert = np.unravel_index(over.argmax(), over.shape)
    hottest = f"expert {expert} of {_layer(summary, layer)}, with {over.max():.2f}x the mean load"
    if over.max() >= _HOT:
        yield (
            f"Hot experts: {(over >= _HOT).sum()}, at {_HOT:g}x the mean or more. The hottest is {hottest}. "
            "Raise balance_loss or bias_update_rate, or copy them with `moe-comm place`."
        )
    else:
        yield f"No expert is hot. The busiest is {hottest}."
    exists = np.arange(over.shape[1]) < summary.experts[:, None]
    dead = exists & (over < 0.01) & (mean[:, None] >= _CHOICES_TO_CALL_DEAD)
    if dead.any():
        layer = dead.sum(1).argmax()
        some = ", ".join(map(str, np.flatnonzero(dead[layer])[:8])) + ", ..." * bool(dead[layer].sum() > 8)
        yield f"Dead experts: {dead.sum()}, under 1% of the mean load. Most are in {_layer(summary, layer)}: {some}."


def _drops(summary: Summary) -> Iterator[str]:
    dropped, choices = (summary.totals[name].sum(1) for name in ("dropped", "choices"))
    if dropped.any():
        layer = ratio(dropped, choices).argmax()
        yield (
            f"Drops: {dropped.sum() / choices.sum():.2%} of all choices, and {dropped[layer] / choices[layer]:.2%} in "
            f"{_layer(summary, layer)}, most at expert {(summary.load - summary.kept)[layer].argmax()}. "
            "Raise capacity_factor, or leave it out."
        )
    padding = ratio(summary.totals["padding_bytes"].sum(), summary.bytes.sum())
    if padding > _WORTH_A_WORD:
        yield f"Padding is {padding:.0%} of the bytes. padded=False sends none, for one host synchronisation a layer."


def _ranks(summary: Summary) -> Iterator[str]:
    if not summary.bytes.any():
        return
    uneven, before = summary.imbalance("busiest_rank"), summary.imbalance("busiest_rank_before")
    if summary.lent.any():
        layer, steps = (before - uneven).argmax(), summary.steps.max()
        yield (
            f"Lending: a step lends {summary.lent.sum() / steps:.3g} copies of experts, for "
            f"{format_size(summary.totals['lent_bytes'].sum() / steps)}. It helps most in {_layer(summary, layer)}, "
            f"whose busiest rank has {before[layer]:.2f}x the mean rows before, and {uneven[layer]:.2f}x after."
        )
    if uneven.max() > _UNEVEN:
        layer = uneven.argmax()
        yield (
            f"Uneven ranks: in {_layer(summary, layer)}, a step's busiest rank has {uneven[layer]:.2f}x the mean rows, "
            f"and rank {summary.totals['work'][layer].argmax()} has the most in all. "
            "`moe-comm place` evens them out, and so does rebalance=True."
        )
    late, work = (ratio(values.sum(0), summary.steps) for values in (summary.late_seconds, summary.totals["work"]))
    # A rank holds up its own group only, and the ranks of a healthy group wait as little as it does.
    groups = [
        [rank for rank in group if summary.steps[rank]] for group in {tuple(h.group) for h in summary.trace.headers}
    ]
    suspects = [(np.sort(late[g])[1:].mean() - late[g].min(), g[late[g].argmin()], g) for g in groups if len(g) > 1]
    if suspects:
        lost, slowest, group = max(suspects)
        load = ratio(work[slowest], work[group].mean())
        yield (
            f"The slowest rank is {slowest}, on node {summary.nodes[slowest]}: the others wait "
            f"{format_time(lost)} a step longer than it does, and it has {load:.2f}x the mean rows."
        ) + (_UNEXPLAINED if load < _UNEVEN and lost > _WORTH_A_WORD * _step_seconds(summary) else "")


def _links(summary: Summary) -> Iterator[str]:
    sent, steps = summary.bytes.sum(0), summary.steps.max()
    if not sent.any():
        yield "No bytes were recorded between ranks. `moe-comm plan` predicts them for a cluster."
        return
    across = sent * (summary.nodes[:, None] != summary.nodes)
    among = across if across.any() else sent
    source, target = np.unravel_index(among.argmax(), sent.shape)
    nodes = f", from node {summary.nodes[source]} to node {summary.nodes[target]}," if across.any() else ""
    yield (
        f"The busiest link is rank {source} to rank {target}{nodes} with {format_size(among.max() / steps)} a step: "
        f"{among.max() / among[among > 0].mean():.2f}x the mean."
    )
    plain = summary.totals["plain_inter_node_bytes" if across.any() else "plain_intra_node_bytes"].sum()
    yield (
        f"Sending once per expert would move {plain / among.sum():.2f}x the bytes "
        f"between {'nodes' if across.any() else 'ranks'}."
    )


def _time(summary: Summary) -> Iterator[str]:
    exposed, ranks = summary.totals["exposed_seconds"], np.count_nonzero(summary.steps)
    if not exposed.any():
        return
    times = {name: values.sum() / ranks / summary.steps.max() for name, values in summary.times.items()}
    step, layer = _step_seconds(summary), exposed.sum(1).argmax()
    line = (
        f"Of a step's {format_time(step)}, experts take {times['compute'] / step:.0%}, exposed transfer "
        f"{times['transfer'] / step:.0%} and waiting for late ranks {times['waiting'] / step:.0%}. "
        f"Most is exposed in {_layer(summary, layer)}."
    )
    on_the_link = times["transfer"] > max(times["waiting"], 2 * _WORTH_A_WORD * step)
    yield line + " Try more chunks, a shared expert or a wire_dtype; `moe-comm plan` prices them." * bool(on_the_link)


def _step_seconds(summary: Summary) -> float:
    return float(summary.seconds.sum() / summary.steps.sum())
