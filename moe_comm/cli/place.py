"""`moe-comm place`."""

import argparse
import dataclasses
import json
import shlex
from collections.abc import Iterator

from .._util.files import resolved
from ..dispatch.placement.placement import Placement
from ..tools.plan.calls import asking_for
from ..tools.plan.prediction import Predictor
from ..tools.plan.solver import Outcome, Search, setup_of
from ..tools.traces import sglang
from . import predictions as shown
from .trace_options import print_gaps, trace_of


def run_place(options: argparse.Namespace) -> int:
    for_sglang = options.format == "sglang"
    _check_output(options, for_sglang)
    given = shown.overrides_of(options)
    if for_sglang:
        given = dataclasses.replace(given, training=False)
    search = Search(spare_slots=options.spare_slots, within_nodes=options.within_nodes, for_sglang=for_sglang)
    with trace_of(options) as trace:
        search.check(trace, shown.cluster_of(options, trace))
        rows = sglang.layer_rows(trace, options.model_layers) if for_sglang else None
        predictor = shown.predictor_of(options, trace, given, Placement({}))
        outcome = search.run(predictor)
    flags = None
    if rows is None:
        outcome.placement.save(options.output)
    else:
        redundant = sglang.write_placement(options.output, outcome.placement.layers, rows)
        flags = (
            f"--init-expert-location {shlex.quote(str(resolved(options.output)))} "
            f"--ep-size {predictor.cluster.expert_parallel} --ep-num-redundant-experts {redundant}"
        )
    compared = [
        dataclasses.replace(outcome.contiguous, name="contiguous"),
        dataclasses.replace(outcome.placed, name="placed"),
    ]
    warnings = list(_warnings(outcome, predictor, options))
    if options.json:
        result = {
            **shown.common_fields(predictor),
            **{prediction.name: shown.fields_of(prediction, predictor) for prediction in compared},
            "moved_layers": outcome.moved_layers,
            "sglang_flags": flags,
            "warnings": warnings,
        }
        print(json.dumps(result, default=str))
        return 0
    print_gaps(trace)
    shown.say(*trace.caveats)
    if predictor.unknown:
        shown.say(
            f"To price time and memory, and to let redundant experts be chosen: this trace "
            f"{asking_for(predictor.unknown)}."
        )
    else:
        shown.say(shown.assumptions(predictor))
    shown.print_table(compared, predictor)
    shown.say(f"\nWrote {options.output}, for expert_parallel={predictor.cluster.expert_parallel}.")
    shown.say(*_verdict(outcome, predictor))
    if rows is not None:
        shown.say(f"It is for a model of {len(rows)} layers, with the dense ones. Start SGLang with: {flags}")
    shown.warn(warnings)
    return 0


def _check_output(options: argparse.Namespace, for_sglang: bool) -> None:
    """Refuses bad options before the search, which may take a while."""
    output = resolved(options.output)
    if output.is_dir() or output.resolve() == resolved(options.trace).resolve():
        raise ValueError(f"--output must name a file that is not the trace, but is {options.output}")
    if for_sglang and not output.name.endswith(".json"):
        raise ValueError(f"SGLang takes a placement only from a file that ends in .json, not from {options.output}")
    if for_sglang and options.training:
        raise ValueError("SGLang does not train: leave --training out")
    if options.model_layers and not for_sglang:
        raise ValueError("--model-layers is only for --format sglang")


def _verdict(outcome: Outcome, predictor: Predictor) -> Iterator[str]:
    layers = len(predictor.summary.names)
    if not outcome.moved_layers:
        yield "It keeps contiguous experts, since no other placement is predicted to be faster. You do not need it."
        return
    text = f"It moves experts in {outcome.moved_layers} of {layers} layers."
    if not predictor.unknown:
        change = outcome.placed.total_seconds / (outcome.contiguous.total_seconds or 1) - 1
        text += f" On this trace, the MoE layers take {abs(change):.0%} {'more' if change > 0 else 'less'} time."
    yield text
    if outcome.placed.redundant_experts:
        yield shown.added_memory(outcome.placed, predictor) + " --spare-slots 0 forbids them."
    else:
        yield "It adds no memory."


def _warnings(outcome: Outcome, predictor: Predictor, options: argparse.Namespace) -> Iterator[str]:
    if outcome.is_slower:
        text = "this placement is predicted to be slower than contiguous experts."
        if options.spare_slots:
            text += f" Leave --spare-slots {options.spare_slots} out, to get only the redundant experts that pay off."
        yield text
    if options.format != "sglang" and setup_of(predictor.summary.trace).get("data_parallel") == "fsdp":
        yield "the recorded job uses FSDP, which takes no placement. It needs data_parallel='ddp' to use this one."
    if outcome.placed.redundant_experts and "--ffn" in predictor.unknown and predictor.is_training:
        yield "the exchange of the redundant experts' gradients is not priced, and may make this placement slower."
    may_change_nodes = len(predictor.cluster.node_sizes) > 1 and not options.within_nodes
    if outcome.moved_layers and may_change_nodes and not predictor.has_routes:
        yield "experts may have changed nodes. If the router limits a token to a few groups, add --within-nodes."
