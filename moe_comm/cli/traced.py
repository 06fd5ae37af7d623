"""The answer for a job that has a trace. `plan`, `place` and `cost step --trace` all get theirs here."""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence

from .._util.units import format_size
from ..dispatch.placement.placement import Placement, as_placement
from ..tools.cost.decision import NEAR_TIE, Decision, decide
from ..tools.cost.search import NoLayout
from ..tools.cost.step_cost import StepPrice, price_step
from ..tools.plan.layer_cost import Prediction
from ..tools.plan.prediction import Predictor, fastest_plain
from ..tools.plan.solver import Search
from ..tools.plan.traced_routes import TracedRoutes
from ..tools.traces.setups import setup_of
from ..tools.traces.trace import Trace
from .answer import Answer, answer_to
from .common import given
from .question import Question
from .step_options import DEGREES
from .traced_question import for_job, predictor_of, question_of

_INDEPENDENT = (
    "The bytes and the time on the wire assume that a token chooses its experts independently. If the router limits a "
    "token to a few groups of experts, as DeepSeek-V3's does, contiguous experts send fewer bytes between nodes."
)


@dataclasses.dataclass(frozen=True)
class Traced:
    """What was decided for a trace.

    Attributes:
        predictor: It prices the MoE layers in the named layout.
    """

    question: Question
    decision: Decision
    routes: TracedRoutes
    predictor: Predictor

    def search(self) -> Search:
        """Returns the search for the answer's placement. Without one, FSDP and a lack of memory rule redundancy out."""
        best = self.decision.best
        may_be_redundant = not best.layout.fsdp and self.decision.too_large is None
        redundant = best.has_redundant_experts if best.is_placed else may_be_redundant
        return self.routes.search(best.layout.expert, redundant=redundant)

    @property
    def needs_search(self) -> bool:
        """Whether the answer has a placement that is still to be found. The decision has placed only a few layers."""
        return self.decision.best.is_placed and not self.predictor.placement.layers

    def price_under(self, placement: Placement) -> StepPrice:
        """Returns the price of the named layout under a placement, which need not be the answer's."""
        layout = self.decision.best.layout
        return price_step(self.decision.job, layout, self.routes.under(placement, layout.expert))

    def missing_layers(self) -> Iterator[str]:
        """Yields a warning for a placement, if the trace has only some of the model's layers."""
        traced, layers = len(self.predictor.summary.names), self.decision.job.model.moe_layers
        if traced < layers:
            yield (
                f"the trace has only {traced} of the model's {layers} MoE layers. The placement leaves the others "
                "contiguous, but a step is priced as if all were placed. Record all layers to get that gain."
            )

    def code(self, answer: Answer) -> str | None:
        """Returns the answer's code, with its placement, or None if it can have none."""
        if answer.refusal:
            return None
        placement = self.search().run(self.predictor).placement if self.needs_search else self.predictor.placement
        return answer.code(placement.layers)

    def answer(self, predictions: Sequence[Prediction] = ()) -> Answer:
        """Returns the answer. It has padding if `predictions`, which are for the predictor's settings, favour that."""
        answer = answer_to(self.question, self.decision)
        best = self.decision.best
        if best.layout.expert == 1:
            return answer
        setting = self.routes.setting(best.layout.expert)
        answer = answer._replace(dispatch=answer.dispatch | setting.arguments)
        if best.is_placed:
            answer = answer._replace(warnings=[*answer.warnings, *self.missing_layers()])
        on_route = [found for found in predictions if found.config.hierarchical == setting.hierarchical]
        if not on_route or best.is_placed or best.layout.cuts:
            return answer
        plain, tuned = fastest_plain(on_route), self.predictor.recommend(on_route)
        saves_enough = plain.total_seconds - tuned.total_seconds > NEAR_TIE * best.seconds_interleaved
        fits = best.memory + tuned.buffer_bytes - plain.buffer_bytes <= self.decision.job.cluster.usable_memory
        if not (tuned.config.padded and saves_enough and fits):
            return answer
        return answer._replace(
            dispatch=answer.dispatch | {"padded": True, "max_tokens": tuned.config.max_tokens},
            warnings=[*answer.warnings, padding_warning(tuned, plain, self.predictor)],
        )


def consult(
    options: argparse.Namespace, trace: Trace, fixed: dict[str, int] | None = None
) -> tuple[Predictor, Traced | NoLayout]:
    """Names a layout, which has the `fixed` fields unless the flags give others. Returns it, or why there is none.

    The predictor is for that layout. Without one, it is for the recorded groups, or the largest on another cluster.
    """
    placement = as_placement(options.placement)
    predictor = predictor_of(options, trace, placement)
    fixed = {**(fixed or {}), **_layout_of(placement)}
    try:
        question = question_of(options, predictor)
        predictor = for_job(predictor, question.job, options)
        choices = question.choices._replace(fixed={**fixed, **question.choices.fixed})
        batch = question.job.batch
        routes = TracedRoutes(predictor, tokens=batch.micro * batch.length, trains=question.job.trains)
        decision = decide(question.job, choices, routes)
    except NoLayout as refusal:
        _add_caveat(predictor)
        return predictor, refusal
    cluster = dataclasses.replace(predictor.cluster, expert_parallel=decision.best.layout.expert)
    predictor = for_job(predictor, decision.job, options).on(cluster, placement=placement)
    _add_caveat(predictor)
    return predictor, Traced(question, decision, routes, predictor)


def recorded_layout(options: argparse.Namespace, trace: Trace) -> dict[str, int]:
    """Returns the fields of the recorded job's layout, or none if the flags describe another cluster or layout."""
    group = trace.headers[0].group
    if len(group) == 1 or given(options, "ranks", "nodes", "ranks_per_node", *DEGREES):
        return {}
    uses_fsdp = setup_of(trace).get("data_parallel") == "fsdp"
    return {"expert": len(group), "tensor": 1, "pipeline": 1, "fsdp": uses_fsdp}


def hints(options: argparse.Namespace, predictor: Predictor) -> Iterator[str]:
    """Yields what the user may not have meant to take from the trace."""
    if not predictor.is_training and options.training is None:
        yield "This trace has no backward passes. To predict training from it, add --training."
    is_another_cluster = given(options, "ranks", "nodes", "ranks_per_node")
    if is_another_cluster and not given(options, "batch", "tokens", "sequence_length", "micro_batch"):
        yield "Each rank's batch is as recorded. If yours will be larger, give --sequence-length and --batch."
    is_fp32_on_cpus = predictor.summary.trace.headers[0].device == "cpu" and predictor.largest.wire.item_bytes == 4
    if is_another_cluster and is_fp32_on_cpus and options.dtype is None and predictor.links.backend != "gloo":
        yield "This trace is in fp32, and from a CPU. If your GPUs will compute in bf16, add --dtype bf16."


def _layout_of(placement: Placement) -> dict[str, int]:
    """Returns the fields of a layout that a given placement fixes."""
    maps = list(placement.layers.values())
    return {"expert": len(maps[0]), "tensor": 1, "pipeline": 1} if maps else {}


def _add_caveat(predictor: Predictor) -> None:
    if not predictor.has_routes and "--top-k" not in predictor.unknown:
        predictor.summary.trace.caveats.append(_INDEPENDENT)


def padding_warning(padded: Prediction, plain: Prediction, predictor: Predictor) -> str:
    source = "a micro-batch as the flags give it" if predictor.given.tokens else "the longest call in this trace"
    added = format_size(max(padded.buffer_bytes - plain.buffer_bytes, 0))
    if predictor.unknown:  # The experts' activations come on top, and their size is unknown.
        added = f"over {added}"
    return (
        f"max_tokens={padded.config.max_tokens} is {source}. A call with more tokens on a rank raises an error, as "
        "a longer prompt or a larger evaluation batch may. To plan for those, give the largest as --tokens. "
        f"Padding adds {added} of buffers to each rank, and rules out lending."
    )
