"""`moe-comm place`."""

import argparse
import dataclasses
import json
from collections.abc import Iterator

from .._util.units import format_size
from ..tools.cost.decision import NEAR_TIE, decide, takes_redundant_experts
from ..tools.cost.step_cost import StepPrice, price_step
from ..tools.plan.calls import asking_for
from ..tools.plan.groups import Groups
from ..tools.plan.prediction import Predictor
from ..tools.plan.solver import Outcome, Search
from ..tools.traces import sglang
from ..tools.traces.opening import require_safe_outputs
from ..tools.traces.setups import setup_of
from ..tools.traces.trace import Trace
from . import predictions as shown
from .answer import about_too_large
from .common import say, warn
from .trace_options import print_gaps, trace_of
from .traced import Traced, consult, hints, recorded_layout
from .traced_question import target_cluster


def run_place(options: argparse.Namespace) -> int:
    for_sglang = options.format == "sglang"
    _check_output(options, for_sglang)
    redundant = None if options.fsdp is None else not options.fsdp
    search = Search(options.spare_slots, options.within_nodes, for_sglang, options.groups, redundant)
    if for_sglang:
        options.training = False
    with trace_of(options) as trace:
        rows = sglang.layer_rows(trace, options.model_layers) if for_sglang else None
        fixed = _fixed_layout(options, trace, for_sglang)
        predictor, traced = consult(options, trace, fixed)
        search.check(trace, predictor.cluster)
        if isinstance(traced, Traced) and not fixed:
            search = _fitted(search, traced)
        outcome = search.run(predictor)
        about_layout, warnings = [], list(_warnings(outcome, predictor, search))
        if isinstance(traced, Traced) and not for_sglang:
            about_layout = list(_about_layout(options, traced, outcome, is_recorded=bool(fixed)))
            if outcome.moved_layers:
                price = traced.price_under(outcome.placement)
                about_layout.append(_about_step(traced, price))
                warnings += _misfits(traced, price)
        elif not (for_sglang or predictor.unknown):
            about_layout = [f"No whole step is priced, because {traced}."]
    flags = None
    if rows is None:
        outcome.placement.save(options.output)
    else:
        added = sglang.write_placement(options.output, outcome.placement.layers, rows)
        cluster = predictor.cluster
        flags = sglang.server_flags(options.output, added, cluster.expert_parallel, len(cluster.node_sizes))
    compared = [
        dataclasses.replace(outcome.contiguous, name="contiguous"),
        dataclasses.replace(outcome.placed, name="placed"),
    ]
    if options.json:
        result = {
            **shown.common_fields(predictor),
            **{prediction.name: shown.fields_of(prediction, predictor) for prediction in compared},
            "moved_layers": outcome.moved_layers,
            "groups": None if outcome.groups is None else outcome.groups.count,
            "sglang_flags": flags,
            "warnings": warnings,
        }
        print(json.dumps(result, default=str))
        return 0
    print_gaps(trace)
    say(*trace.caveats)
    if predictor.unknown:
        say(
            f"To price time and memory, and to let redundant experts be chosen: this trace "
            f"{asking_for(predictor.unknown)}."
        )
    else:
        say(shown.assumptions(predictor), *hints(options, predictor))
    shown.print_table(compared if outcome.moved_layers else compared[:1], predictor)
    say(f"\nWrote {options.output}, for expert_parallel={predictor.cluster.expert_parallel}.")
    say(*_verdict(outcome, predictor), *about_layout)
    if rows is not None and outcome.moved_layers:
        say(f"It is for a model of {len(rows)} layers, with the dense ones. Start SGLang with: {flags}")
    warn(warnings)
    return 0


def _fixed_layout(options: argparse.Namespace, trace: Trace, for_sglang: bool) -> dict[str, int]:
    """Returns the fields of the layout that are not chosen. SGLang has its own, and a running job keeps its own."""
    if for_sglang:
        return {"expert": target_cluster(options, trace).expert_parallel}
    return recorded_layout(options, trace)


def _fitted(search: Search, traced: Traced) -> Search:
    """Returns the search for the named layout. A job that was recorded with dispatch options of its own keeps them."""
    named = traced.search()
    has_own_options = setup_of(traced.predictor.summary.trace).get("dispatch")
    return dataclasses.replace(search, redundant=named.redundant, dispatch=None if has_own_options else named.dispatch)


def _about_layout(options: argparse.Namespace, traced: Traced, outcome: Outcome, *, is_recorded: bool) -> Iterator[str]:
    decision = traced.decision
    if decision.job.cluster.ranks == 1:
        yield "This is for one rank. Give --nodes for a cluster."
    elif is_recorded:
        yield from _about_recorded_layout(traced, outcome)
    elif options.expert_parallel is None:
        yield f"It is for {decision.best.layout}, which `plan` names too. For another size, give --expert-parallel."
    if not is_recorded and options.spare_slots is None:
        yield from about_too_large(decision)


def _about_recorded_layout(traced: Traced, outcome: Outcome) -> Iterator[str]:
    if outcome.moved_layers and not _needs_restart(outcome, traced.predictor.summary.trace):
        yield "It is for the recorded layout, so the running job can take it."
    named = decide(traced.question.job, traced.question.choices, traced.routes).best
    remedy = f"add --ep {named.layout.expert} for its placement" if named.is_placed else "it needs no placement"
    if named.layout.expert != traced.decision.best.layout.expert:
        misfit = ", which this file does not fit" if outcome.moved_layers else ""
        yield f"`plan` names another layout, {named.layout}{misfit}: {remedy}."
    elif named.has_redundant_experts and not outcome.placed.redundant_experts:
        yield f"`plan` names {named.layout} with redundant experts, which a job can start with: {remedy}."


def _needs_restart(outcome: Outcome, trace: Trace) -> bool:
    return bool(outcome.placed.redundant_experts) and setup_of(trace).get("data_parallel") == "fsdp"


def _about_step(traced: Traced, price: StepPrice) -> str:
    """Says what the written placement does to a step. Flags can make it another one than `plan` would find."""
    contiguous = price_step(traced.decision.job, price.layout, traced.routes.skew(price.layout.expert))
    saves = 1 - price.seconds_interleaved / contiguous.seconds_interleaved
    if saves > NEAR_TIE:
        return f"This file is predicted to save {saves:.0%} of a whole step."
    if saves < -NEAR_TIE:
        return f"This file is predicted to make a whole step {-saves:.0%} longer."
    ending = "" if traced.decision.best.is_placed else ", which is too little for `plan` to name it"
    return f"This file is predicted to change a whole step by under {NEAR_TIE:.0%}{ending}."


def _misfits(traced: Traced, price: StepPrice) -> Iterator[str]:
    job, layout = traced.decision.job, price.layout
    if price.has_redundant_experts and not takes_redundant_experts(job, layout):
        yield f"in {layout}, FSDP may be unable to cut these redundant experts into {layout.replicas} equal parts."
    if price.memory > job.cluster.usable_memory:
        yield (
            f"with these redundant experts, {layout} needs {format_size(price.memory)} on a rank, and does not fit in "
            f"{job.cluster.room}. Give fewer --spare-slots."
        )
    yield from traced.missing_layers()


def _check_output(options: argparse.Namespace, for_sglang: bool) -> None:
    """Refuses bad options before the search, which may take a while."""
    require_safe_outputs({"--output": options.output}, [options.trace, options.links])
    if for_sglang and not options.output.endswith(".json"):
        raise ValueError(f"SGLang takes a placement only from a file that ends in .json, not from {options.output}")
    if for_sglang and options.training:
        raise ValueError("SGLang does not train: leave --training out")
    if options.model_layers and not for_sglang:
        raise ValueError("--model-layers is only for --format sglang")


def _verdict(outcome: Outcome, predictor: Predictor) -> Iterator[str]:
    layers = len(predictor.summary.names)
    if outcome.groups is not None:
        yield _about_groups(outcome.groups)
    if not outcome.moved_layers:
        yield "It keeps contiguous experts, since no other placement is predicted to be faster. You do not need it."
        return
    text = f"It moves experts in {outcome.moved_layers} of {layers} layers."
    change = outcome.placed.total_seconds / (outcome.contiguous.total_seconds or 1) - 1
    if not predictor.unknown and round(100 * change):
        text += f" On this trace, the MoE layers take {abs(change):.0%} {'more' if change > 0 else 'less'} time."
    yield text
    if outcome.placed.redundant_experts:
        yield shown.added_memory(outcome.placed, predictor) + " --spare-slots 0 forbids them."
    else:
        yield "It adds no memory."


def _about_groups(groups: Groups) -> str:
    if groups.count == 1:
        text = "No group of experts can change nodes, so every expert stays on its node."
        return (
            f"{text} If the router has more groups than there are nodes, give --groups." if groups.is_assumed else text
        )
    text = f"Experts may change nodes only as whole groups, of which there are {groups.count}."
    if groups.is_assumed:
        text += f" That is assumed. If the router has other than {groups.count} groups, give --groups."
    return text


def _warnings(outcome: Outcome, predictor: Predictor, search: Search) -> Iterator[str]:
    trace = predictor.summary.trace
    if outcome.is_slower:
        text = "this placement is predicted to be slower than contiguous experts."
        if search.spare_slots:
            text += f" Leave --spare-slots {search.spare_slots} out, to get only the redundant experts that pay off."
        yield text
    if outcome.stops_lending:
        yield "at this compute rate, lending loses time. The figures are for DispatchConfig(rebalance=False)."
    if _needs_restart(outcome, trace) and not search.for_sglang:
        yield "under FSDP, a job can start with redundant experts, but `move_experts` cannot add them as it runs."
    if outcome.moved_layers and not search.for_sglang and setup_of(trace).get("data_parallel") == "host":
        yield "the recorded job's framework decides where its experts are, and takes no placement."
    if outcome.placed.redundant_experts and "--ffn" in predictor.unknown and predictor.is_training:
        yield "the exchange of the redundant experts' gradients is not priced, and may make this placement slower."
    may_split_groups = len(predictor.cluster.node_sizes) > 1 and outcome.groups is None
    if outcome.moved_layers and may_split_groups and not predictor.has_routes:
        yield "experts may have changed nodes. If the router limits a token to a few groups, add --within-nodes."
