"""What stands out in a trace's routes and bytes, whether or not it costs time."""

from collections.abc import Iterator

import numpy as np

from ..._util.units import format_size
from ..traces.figures import ratio
from ..traces.labels import counted, listed, over_mean, short_names, small_share
from ..traces.summary import Summary
from .remedies import Remedies

_HOT = 2.0  # an expert's load over the mean
_UNEVEN = 1.25  # a rank's load over the mean
_EVENED_OUT = 0.02  # what lending must take off a rank's load over the mean
_BUSY_LINK = 1.5  # a link's bytes over the mean
_MUCH_PADDING = 0.05  # a share of the bytes
_CHOICES_TO_JUDGE = 20  # With fewer expected, an idle or a busy expert may be chance.


def findings(summary: Summary) -> list[str]:
    names = short_names(summary.names)
    return [line for find in (_experts, _drops, _ranks, _links) for line in find(summary, names)]


def _experts(summary: Summary, names: list[str]) -> Iterator[str]:
    mean = summary.load.sum(1) / summary.experts
    over = summary.load_over_mean()
    can_judge = (np.arange(over.shape[1]) < summary.experts[:, None]) & (mean[:, None] >= _CHOICES_TO_JUDGE)
    hot = can_judge & (over >= _HOT)
    if hot.any():
        layer, expert = np.unravel_index((over * hot).argmax(), over.shape)
        remedy = Remedies(summary, int(layer)).for_router()
        which = "It is" if hot.sum() == 1 else "The hottest is"
        text = (
            f"{_subject(hot.sum(), 'expert')} hot, with {_HOT:g}x the mean load or more. {which} "
            f"expert {expert} of {names[layer]}, with {over_mean(float(over[layer, expert]))} the mean."
        )
        yield text if remedy is None else f"{text} {remedy.action} Try `{remedy.line}`."
    dead = can_judge & (over < 0.01)
    if dead.any():
        layer = dead.sum(1).argmax()
        where = "It is" if dead.sum() == 1 else "They are" if dead[layer].sum() == dead.sum() else "The most are"
        yield (
            f"{_subject(dead.sum(), 'expert')} dead, with under 1% of the mean load. "
            f"{where} in {names[layer]}: "
            f"{listed(np.flatnonzero(dead[layer]).tolist(), 'expert')}."
        )


def _subject(number: int, noun: str) -> str:
    return f"{counted(number, noun)} {'is' if number == 1 else 'are'}"


def _drops(summary: Summary, names: list[str]) -> Iterator[str]:
    dropped, choices = (summary.totals[name].sum(1) for name in ("dropped", "choices"))
    if dropped.any():
        layer = ratio(dropped, choices).argmax()
        overall, worst = small_share(dropped.sum() / choices.sum()), small_share(dropped[layer] / choices[layer])
        place = f"expert {(summary.load - summary.kept)[layer].argmax()} of {names[layer]}"
        if worst != overall:
            place += f", a layer that loses {worst}"
        yield (
            f"The experts' capacity drops {overall} of all choices. It drops the most at {place}. "
            "Raise capacity_factor, or leave it out."
        )
    sent = summary.per_step("inter_node_bytes") + summary.per_step("intra_node_bytes")
    padding = ratio(summary.per_step("padding_bytes"), sent)
    if padding > _MUCH_PADDING:
        yield f"Padding is {padding:.0%} of the bytes that are sent."


def lending_shows(summary: Summary) -> bool:
    """Returns whether lending evens out some layer by enough to be worth a word."""
    gain = summary.imbalance("busiest_rank_before") - summary.imbalance("busiest_rank")
    return bool(gain.max() >= _EVENED_OUT)


def _ranks(summary: Summary, names: list[str]) -> Iterator[str]:
    if all(len(header.group) == 1 for header in summary.trace.headers):
        return
    uneven, before = summary.imbalance("busiest_rank"), summary.imbalance("busiest_rank_before")
    if lending_shows(summary):
        layer = (before - uneven).argmax()
        yield (
            f"A step lends {summary.lent.sum() / summary.steps.max():.3g} copies of experts, which sends "
            f"{format_size(summary.per_step('lent_bytes'))}. That helps most in {names[layer]}, whose busiest rank has "
            f"{before[layer]:.2f}x the mean load before, and {uneven[layer]:.2f}x after."
        )
    if uneven.max() > _UNEVEN:
        layer = uneven.argmax()
        yield (
            f"In {names[layer]}, a step's busiest rank has {uneven[layer]:.2f}x the mean load. "
            f"Over the run, rank {summary.totals['work'][layer].argmax()} has the most there."
        )


def _links(summary: Summary, names: list[str]) -> Iterator[str]:
    sent = summary.sent_by_layer.sum(0).astype(float)
    if summary.totals["inter_node_bytes"].any():
        for header in summary.trace.headers:  # Only the links between nodes count then, as they are the slow ones.
            is_local = summary.nodes[header.group] == summary.nodes[header.rank]
            sent[header.rank, np.flatnonzero(is_local)] = 0
    if not sent.any():
        return
    over = sent.max() / sent[sent > 0].mean()
    if over >= _BUSY_LINK:
        source, place = np.unravel_index(sent.argmax(), sent.shape)
        target = next(header.group[place] for header in summary.trace.headers if header.rank == source)
        yield (
            f"The busiest link is rank {source} to rank {target}, with "
            f"{format_size(sent.max() / summary.steps[source])} a step, or {over:.2f}x the mean."
        )
