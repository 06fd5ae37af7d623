"""`moe-comm cost step`."""

import argparse
import json

from ..tools.cost.decision import decide
from ..tools.cost.search import NoLayout
from ..tools.cost.step_code import builds_model
from .answer import Answer, answer_to, print_answer, print_code
from .cluster_options import USUAL_NODE, nodes_of
from .common import flag_of, given, say
from .layouts import job_fields, layout_fields, print_job, print_layouts, print_traffic
from .link_options import links_of
from .question import Defaults, ask, cluster_of, model_of
from .trace_options import print_gaps, trace_of

_LONGEST_CODE = 8000  # A placement can make the code longer than this many characters, which would bury the answer.


def run(options: argparse.Namespace) -> int:
    if options.code and options.json:
        raise ValueError("give --code or --json, not both: the JSON object has the code too")
    answer, code = _without_trace(options) if options.trace is None else _with_trace(options)
    decision = answer.decision
    if options.json:
        shared = {**layout_fields(decision, options.top), "answer": answer.as_dict()}
        print(json.dumps({**job_fields(decision.job), **shared, "code": code}))
    elif options.code:
        print_code(answer, code)
    else:
        print_job(decision.job)
        print_layouts(decision, options.top)
        print_traffic(decision.best)
        print_answer(answer)
        say(f"\n{_introduction(answer, code)}")
        if code is not None and len(code) <= _LONGEST_CODE:
            print(f"\n{code}", end="")
    return 0


def _without_trace(options: argparse.Namespace) -> tuple[Answer, str | None]:
    if of_a_trace := given(options, "steps", "placement"):
        raise ValueError(f"{flag_of(next(iter(of_a_trace)))} needs a --trace")
    nodes, ranks_per_node = nodes_of(options, USUAL_NODE)
    cluster = cluster_of(options, nodes, ranks_per_node, links_of(options), Defaults())
    question = ask(options, model_of(options), cluster, Defaults())
    answer = answer_to(question, decide(question.job, question.choices))
    return answer, None if answer.refusal else answer.code()


def _with_trace(options: argparse.Namespace) -> tuple[Answer, str | None]:
    from .traced import consult, hints  # Without a trace, the command need not wait for the planner's imports.

    with trace_of(options) as trace:
        predictor, traced = consult(options, trace)
        if isinstance(traced, NoLayout):
            raise traced
        answer = traced.answer(predictor.predict(predictor.settings(capacity_factor=1.25)))
        code = traced.code(answer)
    if not (options.json or options.code):
        print_gaps(trace)
        say(*trace.caveats, *hints(options, predictor))
    return answer, code


def _introduction(answer: Answer, code: str | None) -> str:
    job, refusal = answer.decision.job, answer.refusal
    if code is None:
        assert refusal is not None
        return f"{refusal[0].upper()}{refusal[1:]}." if job.model.experts_only else f"{refusal}."
    if len(code) > _LONGEST_CODE:
        return "Add --code for a program that sets all this up."
    function = "train_step" if job.trains else "predict"
    text = f"Start this code with torchrun on {job.cluster.ranks} ranks, and call {function} in your loop."
    if builds_model(answer.question.source, answer.decision.best.layout, job.training):
        return text
    return f"{text}\nYou write build_model, as the comment describes it."
