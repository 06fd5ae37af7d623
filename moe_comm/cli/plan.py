"""`moe-comm plan`."""

import argparse
import json
from collections.abc import Iterator

from .._util.units import format_size, format_time
from ..tools.cost.decision import Decision
from ..tools.cost.search import NoLayout
from ..tools.plan.lending_gain import LendingGain
from ..tools.plan.prediction import Comparison, Predictor, fastest_plain
from . import predictions as shown
from .answer import Answer, dispatch_source, print_answer, print_code
from .common import console, say, table, warn
from .layouts import job_fields, layout_fields, print_job, print_layouts
from .trace_options import print_gaps, trace_of
from .traced import consult, hints, padding_warning, recorded_layout


def run_plan(options: argparse.Namespace) -> int:
    with trace_of(options) as trace:
        predictor, traced = consult(options, trace)
        found = predictor.compare(predictor.settings(options.capacity_factor))
        if isinstance(traced, NoLayout):
            if options.code:
                raise traced
            _show_settings_alone(options, found, predictor, traced)
            return 0
        answer = traced.answer(found.settings)
        # To place every layer takes as long as `place` does, so the JSON waits for that only if it is asked to.
        has_code = options.code or (options.json and not traced.needs_search)
        code = traced.code(answer) if has_code else None
    if options.code and not options.json:
        print_code(answer, code)
        return 0
    warnings = list(_placement_warnings(found))
    if options.json:
        decided = {"job": job_fields(answer.decision.job), **layout_fields(answer.decision, options.top)}
        fields = _fields(found, predictor, answer.dispatch, [*answer.warnings, *warnings])
        print(json.dumps({**fields, **decided, "answer": answer.as_dict(), "no_answer": None, "code": code}))
        return 0
    print_gaps(trace)
    say(*trace.caveats, *hints(options, predictor))
    print_job(answer.decision.job)
    print_layouts(answer.decision, options.top)
    if predictor.cluster.expert_parallel > 1:
        _print_settings(found, predictor)
    print_answer(answer)
    warn(warnings)
    say(*_about_recorded_layout(answer.decision, recorded_layout(options, trace)))
    say(*_next_steps(answer, options))
    return 0


def _show_settings_alone(
    options: argparse.Namespace, found: Comparison, predictor: Predictor, refusal: NoLayout
) -> None:
    best = predictor.recommend(found.settings)
    warnings = list(_placement_warnings(found))
    if best.config.max_tokens is not None:
        warnings.insert(0, padding_warning(best, fastest_plain(found.settings), predictor))
    if options.json:
        undecided: dict[str, object] = {
            "job": None,
            "fitting": 0,
            "layouts": [],
            "answer": None,
            "no_answer": str(refusal),
            "code": None,
        }
        print(json.dumps({**_fields(found, predictor, best.config.arguments, warnings), **undecided}))
        return
    print_gaps(predictor.summary.trace)
    say(*predictor.summary.trace.caveats, shown.assumptions(predictor), *hints(options, predictor))
    _print_settings(found, predictor)
    say(f"\nNo layout is named, because {refusal}.")
    size = predictor.cluster.expert_parallel
    say(f"Recommended: {dispatch_source(best.config.arguments)}, for expert_parallel={size}")
    warn(warnings)


def _fields(
    found: Comparison, predictor: Predictor, dispatch: dict[str, object], warnings: list[str]
) -> dict[str, object]:
    return {
        **shown.common_fields(predictor),
        "settings": [shown.fields_of(prediction, predictor) for prediction in found.settings],
        "rebalance": list(map(vars, found.lending)),
        "contiguous": shown.fields_of(fastest_plain(found.contiguous), predictor) if found.contiguous else None,
        "recommended": dispatch,
        "warnings": warnings,
    }


def _print_settings(found: Comparison, predictor: Predictor) -> None:
    experts = "the given placement" if found.contiguous else "contiguous experts"
    say(
        f"\nThe MoE layers in a step, with expert_parallel={predictor.cluster.expert_parallel} and {experts}, as if no "
        "exchange were hidden:"
    )
    shown.print_table(found.settings, predictor)
    say("The busiest rank is that of the worst layer, before lending. * changes the model's results.")
    if rows := [_lending_cells(gain) for gain in found.lending if _is_telling(gain)]:
        say("\nBusy ranks can lend experts to idle ones. The bytes above leave that out. Call by call, it gives:")
        console().print(table(["", "busiest rank\nbefore", "after", "weights\nsent", "the experts'\ntime"], rows))
    if found.contiguous:
        before = format_time(fastest_plain(found.contiguous).total_seconds)
        after = format_time(fastest_plain(found.settings).total_seconds)
        if before != after:
            say(f"\nThe MoE layers take {after} with this placement, and {before} with contiguous experts.")
    if found.settings[0].redundant_experts:
        say(shown.added_memory(found.settings[0], predictor))


def _placement_warnings(found: Comparison) -> Iterator[str]:
    if not found.contiguous:
        return
    if fastest_plain(found.settings).total_seconds > fastest_plain(found.contiguous).total_seconds * (1 + 1e-9):
        yield "this placement is predicted to be slower than contiguous experts. Leave it out, or run `place` again."


def _is_telling(gain: LendingGain) -> bool:
    return f"{gain.busiest_rank_before:.2f}" != f"{gain.busiest_rank:.2f}"


def _lending_cells(gain: LendingGain) -> list[str]:
    saved = gain.seconds_saved
    return [
        "rebalance=None, the default" if gain.rebalance is None else f"rebalance={gain.rebalance}",
        f"{gain.busiest_rank_before:.2f}x",
        f"{gain.busiest_rank:.2f}x",
        format_size(gain.lent_bytes),
        f"{format_time(abs(saved))} {'more' if saved < 0 else 'less'}",
    ]


def _about_recorded_layout(decision: Decision, recorded: dict[str, int]) -> Iterator[str]:
    for price in decision.others:
        if recorded and recorded.items() <= vars(price.layout).items():
            flags = f"--ep {price.layout.expert} {'--fsdp' if price.layout.fsdp else '--no-fsdp'}"
            time = format_time(price.seconds_interleaved)
            yield f"The recorded job has {price.layout}, which is predicted to take {time}. To keep it, add {flags}."


def _next_steps(answer: Answer, options: argparse.Namespace) -> Iterator[str]:
    if answer.decision.job.cluster.ranks == 1:
        yield "This is for one rank. Give --nodes for a cluster."
    elif not answer.refusal:
        yield "Add --code for a program that sets all this up."
    if answer.decision.best.is_placed and options.placement is None:
        size = answer.decision.best.layout.expert
        yield f"For the placement's file, give `moe-comm place` the same flags, and --ep {size} -o placement.json."
