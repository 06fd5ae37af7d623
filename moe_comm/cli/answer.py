"""The answer that `plan` and `cost step` share: one layout with its options, as text, as JSON and as code."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._util.rounding import adding_up
from .._util.units import format_size, format_time
from ..tools.cost.decision import NEAR_TIE, PREDICTION_ERROR, Decision
from ..tools.cost.stage import Stage
from ..tools.cost.step_code import builds_model, code_for
from ..tools.cost.step_cost import StepPrice
from ..tools.cost.step_traffic import chunks_of, takes_two_hops
from .common import SHOWN_DIGITS, say, warn
from .question import Question

_UNCUT_FLAGS = "--tp 1 --pp 1"


class Answer(NamedTuple):
    """A decision, and the options that go with its layout.

    Attributes:
        dispatch: The arguments of `DispatchConfig`.
    """

    question: Question
    decision: Decision
    dispatch: dict[str, Any]
    warnings: list[str]

    @property
    def refusal(self) -> str | None:
        """Why there is no code for this answer, or None if there is."""
        job, layout = self.decision.job, self.decision.best.layout
        if obstacle := layout.obstacle(job):
            return f"moe_comm cannot run {layout}: {obstacle}"
        if job.model.experts_only:
            return "the trace does not describe its model, so there is no code: give --model"
        return None

    def code(self, placement: Mapping[str, Sequence[Sequence[int]]] | None = None) -> str:
        if self.refusal:
            raise ValueError(self.refusal)
        job, layout, source = self.decision.job, self.decision.best.layout, self.question.source
        # The user's build_model has to take the options only if the layer would not choose them anyway.
        is_implied = not builds_model(source, layout, job.training) and self.dispatch == _dispatch(Stage(job, layout))
        return code_for(
            job,
            layout,
            source,
            dispatch=None if is_implied else self.dispatch,
            placement=placement,
            trains_routers=self.question.trains_routers,
        )

    def as_dict(self) -> dict[str, Any]:
        best, placement = self.decision.best, None
        if best.skew is not None and best.is_placed:
            placement = {"saves": self.decision.placement_saves, "redundant_share": best.skew.redundant_share}
        uncut = None
        if price := self.decision.uncut:
            uncut = {"layout": vars(price.layout), "seconds": price.seconds_interleaved, "flags": _UNCUT_FLAGS}
        return {
            "layout": vars(best.layout),
            "recompute": best.recompute,
            "dispatch": self.dispatch,
            "placement": placement,
            "seconds": best.seconds_interleaved,
            "memory": best.memory,
            "uncut": uncut,
            "notes": list(_notes(self.decision)),
            "warnings": self.warnings,
        }


def _dispatch(stage: Stage) -> dict[str, Any]:
    if stage.layout.expert == 1:
        return {}
    dispatch: dict[str, Any] = {"hierarchical": takes_two_hops(stage)}
    # Left to itself, the layer takes one chunk in a pass that has a pair. A given number would hold there too.
    if not stage.pairs_passes or stage.micro_batches == 1:
        dispatch["chunks"] = chunks_of(stage)
    return dispatch


def answer_to(question: Question, decision: Decision) -> Answer:
    job, best = decision.job, decision.best
    dispatch = _dispatch(Stage(job, best.layout, best.skew))
    warnings = []
    if job.cluster.headroom < question.job.cluster.headroom:
        warnings.append(
            f"no layout leaves {question.job.cluster.headroom:.0%} headroom, so this may run out of memory."
        )
    source = question.source
    if source is not None and not source.is_decodable and builds_model(source, best.layout, job.training):
        warnings.append(f"save {source.config} as UTF-8 without a byte order mark, or the code cannot load it.")
    return Answer(question, decision, dispatch, warnings)


def print_answer(answer: Answer) -> None:
    job, best = answer.decision.job, answer.decision.best
    speed = job.batch.sequences * job.batch.length / best.seconds_interleaved
    lines = {"Layout": _setup(best)}
    if best.layout.expert > 1:
        lines["Dispatch"] = dispatch_source(answer.dispatch)
    if placement := _placement(answer.decision):
        lines["Placement"] = placement
    lines["Memory"] = _memory(best, trains=job.trains)
    say(f"\nThe answer is {best.layout}, at {format_time(best.seconds_interleaved)} a step, or {speed:,.0f} tokens/s.")
    say(*(f"  {name + ':':11}{text}" for name, text in lines.items()))
    say(*_notes(answer.decision))
    warn(answer.warnings)


def dispatch_source(arguments: Mapping[str, Any]) -> str:
    return f"DispatchConfig({', '.join(f'{key}={value}' for key, value in arguments.items())})"


def _setup(best: StepPrice) -> str:
    layout = best.layout
    text = "a mesh, as in the code" if layout.cuts else f"Topology(expert_parallel={layout.expert})"
    additions = ['data_parallel="fsdp"'] if layout.fsdp else []
    if best.recompute == "full":
        additions.append("activation checkpointing")
    elif best.recompute == "keep-rows":
        additions.append("activation checkpointing under keep_exchanged_rows")
    return f"{text}, with {' and '.join(additions)}" if additions else text


def _placement(decision: Decision) -> str | None:
    skew, saves = decision.best.skew, decision.placement_saves
    if skew is None:
        return None
    if not skew.is_placed:
        if saves is None:
            return "contiguous experts"
        return f"contiguous experts, since no other placement saves {NEAR_TIE:.0%} of a step"
    text = "the given file" if saves is None else f"that of `moe-comm place`, which saves {saves:.0%} of a step"
    if skew.redundant_share:
        return f"{text}, with {skew.redundant_share:.0%} more memory for redundant experts"
    return f"{text}, with no redundant experts"


def _memory(best: StepPrice, *, trains: bool) -> str:
    memory = best.memory_parts
    if memory.loading == best.memory:
        return f"{format_size(best.memory)} on a rank, while the model loads"
    state = "weights, gradients and optimizer" if trains else "weights"
    sizes = adding_up([memory.state, memory.working_copies, memory.activations], SHOWN_DIGITS)
    parts = zip((state, "working copies", "activations"), sizes, strict=True)
    terms = " + ".join(f"{format_size(size)} of {name}" for name, size in parts if size)
    return f"{format_size(best.memory)} on a rank = {terms}"


def _notes(decision: Decision) -> Iterator[str]:
    job, best, faster = decision.job, decision.best, decision.passed_over
    if job.model.moe_layers and best.layout.expert == 1 and job.cluster.ranks > 1:
        yield "No token travels to another rank's experts, so no DispatchConfig or placement is needed."
    if faster is not None:
        yield _why_not(faster, best)
    if best.layout.cuts:
        yield _about_cutting(decision)
    yield from about_too_large(decision)
    if job.model.experts_only:
        yield (
            "This is for the routed experts alone. The time, the memory and the gradients of attention, shared experts "
            "and embeddings are left out: give --model to count them."
        )
    if not job.trains:
        yield "The memory leaves out the key-value cache: keep room for it with --headroom."


def about_too_large(decision: Decision) -> Iterator[str]:
    if (price := decision.too_large) is not None:
        saves = 1 - price.seconds_interleaved / decision.best.seconds_interleaved
        yield (
            f"Redundant experts are predicted to save a further {saves:.0%} of a step, but a rank would need "
            f"{format_size(price.memory)}, which does not fit in {decision.job.cluster.room}. If your devices have "
            "more, give --memory."
        )


def _why_not(faster: StepPrice, best: StepPrice) -> str:
    saved = 1 - faster.seconds_interleaved / best.seconds_interleaved
    name = f"{faster.layout} with a placement" if faster.is_placed else str(faster.layout)
    gain = f"{name} is predicted to take {f'{saved:.0%}' if saved >= 0.01 else 'under 1%'} less time"
    if faster.layout.cuts <= best.layout.cuts:
        return f"{gain}, which is too little for a less simple setup."
    cutting = "cut the model in a second way" if best.layout.cuts else "cut the model"
    return f"{gain}, but you would have to {cutting} for it, and a prediction can be {PREDICTION_ERROR:.0%} off."


def _about_cutting(decision: Decision) -> str:
    text = "You have to cut the model for this layout."
    if decision.job.model.tied_embeddings and decision.best.layout.pipeline > 1:
        text += " Its embedding and its output layer will be in different stages, and so no longer tied."
    if decision.uncut is None:
        return text
    time = format_time(decision.uncut.seconds_interleaved)
    return f"{text} To keep it whole, add {_UNCUT_FLAGS}: the answer is then {decision.uncut.layout}, at {time}."


def print_code(answer: Answer, code: str | None) -> None:
    """Prints the code alone, so that it can be saved as a file. What its user has to know goes to stderr."""
    if code is None:
        raise ValueError(answer.refusal)
    about_cutting = [_about_cutting(answer.decision)] if answer.decision.uncut else []
    for remark in (*answer.warnings, *about_cutting):
        print(f"moe-comm: {remark}", file=sys.stderr)
    print(code, end="")
