"""The words and the short names that the report, its page and its timeline share."""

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
_LONGEST_NAME = 32


def phase_label(phase: int, is_backward: bool) -> str:
    """Forward phases that run in the backward pass are recomputations."""
    if is_backward and phase == Phase.EXPERTS:
        return "Experts, backward"
    return _PHASES[Phase(phase)] + ", recomputed" * (is_backward and phase <= Phase.COMBINE)


def short_names(names: Sequence[str]) -> list[str]:
    """Without the parts that all have in common, so that `model.layers.3.mlp.experts` becomes `layer 3`."""
    parts = [name.split(".") for name in names]
    first = _in_common(parts)
    last = _in_common([own[first:][::-1] for own in parts])
    cores = [".".join(own[first : len(own) - last]) for own in parts]
    if not all(cores):
        cores = [name or "MoE" for name in names]
    short = [f"layer {core}" if core.isdigit() else core for core in cores]
    cut = [name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}" for name in short]
    return cut if len(set(cut)) == len(cut) else short


def _in_common(lists: list[list[str]]) -> int:
    """How many leading parts."""
    return [*(len(set(column)) > 1 for column in zip(*lists, strict=False)), True].index(True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(numbers: Sequence[int], noun: str) -> str:
    more = f" and {len(numbers) - 8:,} more" if len(numbers) > 8 else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:8]))}{more}"


def duration(seconds: float) -> str:
    """To three digits, which is all that a typical step can claim."""
    return format_time(float(f"{seconds:.3g}"))
