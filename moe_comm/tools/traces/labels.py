"""The words and the short names that the report, its page and its timeline share."""

import math
from collections.abc import Sequence

from ..._util.units import format_time
from .records import Phase

PART_LABELS = {
    "experts": "Expert computation",
    "other": "Permutation, planning and shared expert",
    "transfer": "Exchanges that were not hidden",
    "waiting": "Waiting for slower ranks",
    "before": "Before the first MoE layer",
    "between": "Between the MoE layers",
    "after": "After the last MoE layer",
    "outside": "Outside the MoE layers",
    "unmeasured": "The model itself",
}
#: What usually lies in the parts that a trace cannot look into.
PART_CONTENTS = {
    "before": "data loading, embedding and the first attention",
    "between": "attention, routers, dense layers, the head and the loss",
    "after": "gradient averaging, the optimizer and logging",
    "outside": "attention, routers, the optimizer and data loading",
    "unmeasured": "only its routers were recorded",
}
_PHASES = {
    Phase.COUNTS: "Exchange of counts",
    Phase.DISPATCH: "Dispatch",
    Phase.COMBINE: "Combine",
    Phase.COMBINE_BACKWARD: "Combine, backward",
    Phase.DISPATCH_BACKWARD: "Dispatch, backward",
    Phase.REDUNDANT_GRADIENTS: "Gradients of redundant experts",
    Phase.LENT_WEIGHTS: "Lending experts",
    Phase.LENT_GRADIENTS: "Gradients of lent experts",
    Phase.EXPERTS: "Experts",
    Phase.IN_FLIGHT: "Exchanges in flight",
    Phase.OTHER: PART_LABELS["other"],
    Phase.BEFORE_LAYERS: PART_LABELS["before"],
    Phase.BETWEEN_LAYERS: PART_LABELS["between"],
    Phase.AFTER_LAYERS: PART_LABELS["after"],
}
#: A typical step cannot claim more significant digits than this.
DURATION_DIGITS = 3
_LONGEST_NAME = 32
_MOST_LISTED = 8


def phase_label(phase: int, is_backward: bool) -> str:
    """Returns a phase's name in words. A phase of the forward pass that runs in backward is a recomputation."""
    if is_backward and phase == Phase.EXPERTS:
        return "Experts, backward"
    label = _PHASES[Phase(phase)]
    return f"{label}, recomputed" if is_backward and phase <= Phase.COMBINE else label


def short_names(names: Sequence[str]) -> list[str]:
    """Drops the parts that all names have in common, so that `model.layers.3.mlp.experts` becomes `layer 3`."""
    paths = [name.split(".") for name in names]
    first = _in_common(paths)
    last = _in_common([path[first:][::-1] for path in paths])
    cores = [".".join(path[first : len(path) - last]) for path in paths]
    if not all(cores):
        cores = [name or "MoE" for name in names]
    short = [f"layer {core}" if core.isdigit() else core for core in cores]
    cut = [name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}" for name in short]
    return cut if len(set(cut)) == len(cut) else short


def _in_common(paths: list[list[str]]) -> int:
    """Returns the number of leading parts that all of `paths` share."""
    for place, parts in enumerate(zip(*paths, strict=False)):
        if len(set(parts)) > 1:
            return place
    return min(map(len, paths), default=0)


def over_mean(ratio: float) -> str:
    return f"{ratio:.2f}x"


def small_share(share: float) -> str:
    """Formats a share with two decimals, or with as many more as it takes not to show as 0."""
    decimals = max(2, -2 - math.floor(math.log10(share))) if share > 0 else 2
    return f"{share:.{decimals}%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(numbers: Sequence[int], noun: str) -> str:
    """Returns a phrase such as "ranks 0, 3", which names the first few numbers."""
    nouns = f"{noun}s" if len(numbers) > 1 else noun
    text = f"{nouns} {', '.join(map(str, numbers[:_MOST_LISTED]))}"
    return f"{text} and {len(numbers) - _MOST_LISTED:,} more" if len(numbers) > _MOST_LISTED else text


def duration(seconds: float) -> str:
    return format_time(float(f"{seconds:.{DURATION_DIGITS}g}"))
