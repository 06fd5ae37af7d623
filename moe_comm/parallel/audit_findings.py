"""What the ranks' reports show together, in words that name the tensor, the usual causes and the remedy."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from .audit_reports import PATIENCE, Report, Stack

T = TypeVar("T")

#: Sketches of unrelated experts differ in about 32 bits, and those of copies that have trained a little in a few.
_RELATED_BITS = 6


def finding(reports: Sequence[Report | None]) -> str | None:
    """Returns the first thing that is wrong. A rank without a report has turned the audit off, for all."""
    present = [report for report in reports if report is not None]
    if len(present) < len(reports):
        return None
    checks = (_copied_experts, _mixed_gradients, _drift, _undone)
    return next((problem for check in checks for problem in check(present)), None)


def _copied_experts(reports: Sequence[Report]) -> Iterator[str]:
    for title, stacks in _common([report.experts for report in reports if report.experts]):
        if _are_copies(stacks):
            first, second = sorted({stack.experts[0] for stack in stacks})[:2]
            yield (
                f"the experts have become copies of each other: every rank holds the same values of {title}, so that "
                f"experts {first} and {second}, for example, are equal. If you initialised them after parallelize, "
                "the ranks drew the same numbers: initialise or upcycle before parallelize, or give your init function "
                "to moe_comm.materialize or to Experts. If you broadcast or average all parameters, as "
                "PostLocalSGDOptimizer does, leave out moe_comm.expert_parameters(model). If you loaded a file that "
                "one rank had saved, it lacked the others' experts: save with moe_comm.save_checkpoint."
            )


def _are_copies(stacks: Sequence[Stack]) -> bool:
    """Returns whether all ranks hold the same values for different experts, and the user did not choose that."""
    shared = min(len(stack.fingerprints) for stack in stacks)
    values = {tuple(stack.fingerprints[:shared]) for stack in stacks}
    if len(values) > 1 or len({stack.experts[0] for stack in stacks}) == 1 or None in values.pop():
        return False
    fullest = max(stacks, key=lambda stack: len(stack.fingerprints))
    are_known = all(stack.origins for stack in stacks)
    began_alike = are_known and all(
        (stack.origins[0] ^ fullest.origins[0]).bit_count() <= _RELATED_BITS for stack in stacks
    )
    if len(set(fullest.fingerprints)) > 1:
        # Upcycling may repeat a few different experts. Those that began as copies of a single one part ways unevenly.
        return not (began_alike and len(set(fullest.origins)) > 1)
    # Experts that equal their neighbours too are upcycled. A rank's only expert has no neighbour to tell by.
    return all(len(stack.experts) == 1 for stack in stacks) and are_known and not began_alike


def _mixed_gradients(reports: Sequence[Report]) -> Iterator[str]:
    spread = [report for report in reports if report.experts]
    stacks = dict(_common([report.experts for report in spread]))
    gradients = dict(_common([report.gradients for report in spread]))
    varied = [title for title, of_ranks in gradients.items() if None not in of_ranks and title in stacks]
    # One gradient may be equal by right, as is a bias's of experts that get the same tokens with the same gates.
    if any(len(set(gradients[title])) > 1 for title in varied):
        return
    for title in varied:
        if len({stack.fingerprints[0] for stack in stacks[title]}) > 1:
            yield (
                f"different experts are getting the same gradient for {title}. The usual cause is an all-reduce of "
                "every gradient: leave out moe_comm.expert_parameters(model), whose gradients moe_comm reduces."
            )


def _drift(reports: Sequence[Report]) -> Iterator[str]:
    for together in _at_the_same_step(reports):
        for name, copies in _common([report.dense for report in together]):
            began_equal = len({copy.first for copy in copies}) == 1
            if not (began_equal or any(copy.must_be_equal for copy in copies)):
                continue
            for report, copy in zip(together, copies, strict=True):
                if copy.now != copies[0].now:
                    yield (
                        f"the ranks' copies of {name} have drifted apart: ranks {together[0].rank} and {report.rank} "
                        "hold different values. Use moe_comm.clip_grad_norm_ and moe_comm.GradScaler in place of "
                        "torch's, and moe_comm.hf.Trainer or moe_comm.integrations in place of a stock trainer. Call "
                        "the wrapper that parallelize returns, and not the model inside it. Load, cast and unfreeze "
                        "the model before parallelize. Move routers' biases with moe_comm.update_routers. With "
                        "data_parallel=None, average the dense gradients yourself."
                    )


def _at_the_same_step(reports: Sequence[Report]) -> list[Sequence[Report]]:
    """Returns the sets of ranks whose weights should be equal now. A replica that skips layers may report late."""
    groups: dict[int, list[Report]] = {}
    for report in reports:
        groups.setdefault(report.group, []).append(report)
    updates = {tuple(report.updates for report in group) for group in groups.values()}
    return [reports] if len(updates) == 1 else list(groups.values())


def _undone(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        if report.untrained is not None:
            yield (
                f"{report.untrained} does not train: it gets gradients, but no optimizer that steps holds it. Build "
                "the optimizer from all of model.parameters(), after parallelize, materialize and any adapters, which "
                "make new parameters. The experts' stacks have three dimensions, which a filter for parameter groups "
                "may miss. To freeze a parameter, call requires_grad_(False) on it."
            )
        if report.uncollected is not None:
            yield (
                f"the router loss of {report.uncollected} has had no gradient in {PATIENCE} steps, so nothing balances "
                "its experts. Add moe_comm.aux_loss(model) to your loss, or call moe_comm.attach_aux_loss. To train "
                "without it, set the router's balance_loss and z_loss to 0."
            )
        if report.not_updated is not None:
            yield (
                f"the router {report.not_updated!r} has not been updated in {PATIENCE} steps, so its bias or its count "
                "of the global batch does not balance the load. Call moe_comm.update_routers(model) after each "
                "optimizer step. To keep a bias as it is, set the router's bias_update_rate to 0."
            )


def _common(by_rank: Sequence[dict[str, T]]) -> Iterator[tuple[str, list[T]]]:
    """Yields each name that every rank has, with all their values."""
    for name in by_rank[0] if by_rank else ():
        if all(name in theirs for theirs in by_rank):
            yield name, [theirs[name] for theirs in by_rank]
