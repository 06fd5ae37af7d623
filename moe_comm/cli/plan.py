"""`moe-comm plan`."""

import argparse
import json
from collections.abc import Iterator

from rich.table import Table

from .._util.units import format_size, format_time
from ..dispatch.placement.placement import as_placement
from ..tools.plan.calls import asking_for
from ..tools.plan.layer_cost import Prediction
from ..tools.plan.lending_gain import LendingGain
from ..tools.plan.prediction import Comparison, Predictor, fastest_plain
from . import predictions as shown
from .common import console, table
from .trace_options import print_gaps, trace_of


def run_plan(options: argparse.Namespace) -> int:
    given = shown.overrides_of(options)
    placement = as_placement(options.placement)
    with trace_of(options) as trace:
        predictor = shown.predictor_of(options, trace, given, placement)
        found = predictor.compare(predictor.settings(options.capacity_factor))
    best = predictor.recommend(found.settings)
    warnings = list(_warnings(best, found, predictor))
    if options.json:
        result = {
            **shown.common_fields(predictor),
            "settings": [shown.fields_of(prediction, predictor) for prediction in found.settings],
            "rebalance": list(map(vars, found.lending)),
            "contiguous": shown.fields_of(fastest_plain(found.contiguous), predictor) if found.contiguous else None,
            "recommended": best.config.arguments,
            "warnings": warnings,
        }
        print(json.dumps(result, default=str))
        return 0
    print_gaps(trace)
    shown.say(*trace.caveats, shown.assumptions(predictor))
    shown.print_table(found.settings, predictor)
    shown.say("\n* changes the model's results. Times are those of the MoE layers, as if no exchange were hidden.")
    if predictor.unknown:
        shown.say(f"To price the experts' compute, their memory and lending: this trace {asking_for(['--ffn'])}.")
    if found.lending:
        shown.say("\nBusy ranks can lend experts to idle ones. The bytes above leave that out. Call by call, it gives:")
        console().print(_lending_table(found.lending))
    if found.contiguous:
        before = format_time(fastest_plain(found.contiguous).total_seconds)
        after = format_time(fastest_plain(found.settings).total_seconds)
        shown.say(f"\nA step takes {after} with this placement, and {before} with contiguous experts.")
    if best.redundant_experts:
        shown.say(shown.added_memory(best, predictor))
    arguments = ", ".join(f"{key}={value}" for key, value in best.config.arguments.items())
    shown.say(f"\nRecommended: DispatchConfig({arguments})")
    shown.warn(warnings)
    return 0


def _warnings(best: Prediction, found: Comparison, predictor: Predictor) -> Iterator[str]:
    plain = fastest_plain(found.settings)
    if best.config.max_tokens is not None:
        source = "what --tokens says" if predictor.given.tokens else "the longest call in this trace"
        added = format_size(max(best.buffer_bytes - plain.buffer_bytes, 0))
        if predictor.unknown:  # The experts' activations come on top, and their size is unknown.
            added = f"over {added}"
        yield (
            f"max_tokens={best.config.max_tokens} is {source}. A call with more tokens on a rank raises an error, as "
            "a longer prompt or a larger evaluation batch may. To plan for those, give the largest as --tokens. "
            f"Padding adds {added} of buffers to each rank, and rules out lending."
        )
    if found.contiguous and plain.total_seconds > fastest_plain(found.contiguous).total_seconds * (1 + 1e-9):
        yield "this placement is predicted to be slower than contiguous experts. Leave it out, or run `place` again."


def _lending_table(gains: list[LendingGain]) -> Table:
    rows = [
        [
            "rebalance=None, the default" if gain.rebalance is None else f"rebalance={gain.rebalance}",
            f"{gain.busiest_rank_before:.2f}x",
            f"{gain.busiest_rank:.2f}x",
            format_size(gain.lent_bytes),
            _change(gain.seconds_saved),
        ]
        for gain in gains
    ]
    return table(["", "busiest rank\nbefore", "after", "weights\nsent", "the experts'\ntime"], rows)


def _change(saved: float) -> str:
    if saved == 0:
        return "the same"
    return f"{format_time(abs(saved))} {'more' if saved < 0 else 'less'}"
