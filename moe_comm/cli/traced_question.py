"""The job that the flags describe together with a trace, which supplies whatever they leave open."""

import argparse
import dataclasses
from typing import Any

from .._util.option_values import DTYPES
from ..dispatch.placement.placement import Placement
from ..pricing.hardware import GPU
from ..pricing.model import Model
from ..pricing.presets import SEQUENCE_LENGTH
from ..tools.cost.recorded import RecordedJob, recorded_job
from ..tools.cost.search import NoLayout
from ..tools.cost.workload import Job
from ..tools.plan.calls import Overrides, Passes, asking_for
from ..tools.plan.cluster import TargetCluster, default_links
from ..tools.plan.prediction import Predictor
from ..tools.traces.totals import Totals
from ..tools.traces.trace import Trace
from .cluster_options import USUAL_NODE, nodes_of
from .common import given
from .link_options import links_of
from .progress import with_progress
from .question import (
    Defaults,
    Described,
    Question,
    as_sequences,
    ask,
    cluster_of,
    micro_batch_of,
    model_of,
    reshaped,
    shape_of,
)

_OF_A_CALL = "tokens", "sequence_length", "micro_batch"


def target_cluster(options: argparse.Namespace, trace: Trace) -> TargetCluster:
    """Returns the cluster. Its expert-parallel size is the one to use if no layout can be named."""
    nodes, per_node = options.nodes, options.ranks_per_node
    # A trace from one device says nothing about the size of a node.
    usual_node = USUAL_NODE if len(trace.node_of_rank) == 1 else trace.node_of_rank.count(0)
    if options.ranks is not None:
        nodes, per_node = nodes_of(options, usual_node)
    elif nodes is not None and per_node is None:
        per_node = usual_node
    return TargetCluster.for_trace(trace, nodes, per_node, options.expert_parallel)


def predictor_of(options: argparse.Namespace, trace: Trace, placement: Placement) -> Predictor:
    """Returns the predictor for the MoE layers as the flags change them, before anything is decided."""
    sequences, length = micro_batch_of(options, Defaults())
    overrides = Overrides(
        **given(options, "hidden", "top_k", "training", "tflops"),
        tokens=sequences * length if given(options, *_OF_A_CALL) else None,
        ffn=options.expert_ffn,
        dtype=DTYPES.get(options.dtype),
    )
    cluster = target_cluster(options, trace)
    # The presets of links are those of GPUs, so naming one turns a trace from CPUs into a prediction for GPUs.
    means_gpus = (options.inside or options.across) and trace.headers[0].links is None
    links = links_of(options, GPU.links if means_gpus else default_links(trace, cluster))
    return Predictor(Totals(trace), cluster, links, placement, overrides, with_progress)


def question_of(options: argparse.Namespace, predictor: Predictor) -> Question:
    """Raises `NoLayout` if the trace and the flags say too little about the job."""
    target = predictor.cluster
    if target.stride > 1 or target.stages > 1:
        raise NoLayout("the recorded job has a mesh of its own: give --nodes to compare layouts")
    if not any(calls.tokens for calls in predictor.calls.values()):
        raise NoLayout("no layer got any tokens in these steps of the trace")
    recorded = recorded_job(predictor.summary)
    described = _model(options, predictor, recorded)
    _require_same_routers(described.model, predictor)
    if "--tokens" in predictor.unknown:
        raise NoLayout(f"this trace {asking_for(['--tokens'])}")
    defaults = _defaults(predictor, described.model, recorded)
    cluster = cluster_of(options, target.nodes, target.ranks_per_node, predictor.links, defaults)
    return ask(options, described, cluster, defaults)


def _model(options: argparse.Namespace, predictor: Predictor, recorded: RecordedJob | None) -> Described:
    if options.model is not None:
        return model_of(options)
    if recorded is not None:
        described = reshaped(Described(recorded.model, recorded.source), options)
        # Of a model with other widths than the recorded ones, nothing is known but its experts.
        if (described.model.hidden, described.model.expert_ffn) == (recorded.model.hidden, recorded.model.expert_ffn):
            return described
    if predictor.unknown:
        raise NoLayout(f"this trace {asking_for(predictor.unknown)}, or give --model")
    calls, shape = predictor.largest, shape_of(options)
    of_the_trace: dict[str, Any] = {
        "layers": len(predictor.calls),
        "hidden": calls.wire.hidden,
        "experts": _experts(predictor),
        "top_k": min(calls.wire.top_k, _experts(predictor)),
        "expert_ffn": max(round(calls.expert_parameters / (3 * calls.wire.hidden)), 1),
    }
    if shape.keys() <= of_the_trace.keys() and not {"layers", "hidden"} <= shape.keys():
        return Described(Model(**of_the_trace | shape, vocabulary=0, experts_only=True))
    return Described(Model(**of_the_trace | shape))


def _experts(predictor: Predictor) -> int:
    return max(predictor.summary.trace.layers.values())


def _require_same_routers(model: Model, predictor: Predictor) -> None:
    if not model.moe_layers:
        raise ValueError("this model has no experts, so a trace says nothing about it: run `cost step` without one")
    experts = _experts(predictor)
    top_k = min(int(predictor.summary.totals["top_k"].max()), experts) or model.top_k
    if (model.experts, model.top_k) != (experts, top_k):
        raise ValueError(
            f"the model's tokens choose {model.top_k} of {model.experts} experts, but the trace's choose {top_k} of "
            f"{experts}: give a trace of this model, and --experts if it is another program's"
        )


def _defaults(predictor: Predictor, model: Model, recorded: RecordedJob | None) -> Defaults:
    calls = predictor.largest
    passes = calls.passes.backward if predictor.is_training else calls.passes.forward
    common: dict[str, Any] = {
        "trains": predictor.is_training,
        "micro_batches": max(round(passes), 1),
        "has_profile": predictor.summary.trace.headers[0].links is not None,
    }
    if recorded is not None:
        return Defaults(
            **common,
            training=recorded.training,
            trains_routers=recorded.trains_routers,
            sequence_length=recorded.sequence_length,
            micro_batch=recorded.micro_batch,
        )
    training: dict[str, Any] = {"dtype": "bf16" if calls.wire.item_bytes <= 2 else "fp32"}
    if calls.expert_parameters and calls.gradient_bytes == 0:
        training["trains_experts"] = False
    elif calls.gradient_bytes < calls.expert_parameters:  # Less than a byte for each parameter means adapters.
        training["lora_rank"] = max(round(calls.gradient_bytes / 4 / model.expert_adapters(1)), 1)
    micro_batch, length = as_sequences(max(round(calls.tokens * calls.passes.training_size), 1), SEQUENCE_LENGTH)
    return Defaults(**common, training=training, sequence_length=length, micro_batch=micro_batch)


def for_job(predictor: Predictor, job: Job, options: argparse.Namespace) -> Predictor:
    """Returns the predictor for the job's MoE layers. Calls that the job has left as recorded stay so."""
    model, training, calls = job.model, job.training, predictor.largest
    changes: dict[str, Any] = {"top_k": model.top_k}
    if predictor.unknown or (calls.wire.hidden, calls.expert_parameters) != (model.expert_hidden, model.per_expert):
        changes |= {"hidden": model.expert_hidden, "ffn": max(round(model.per_expert / (3 * model.expert_hidden)), 1)}
    if given(options, *_OF_A_CALL):
        changes["tokens"] = job.batch.micro * job.batch.length
    if job.trains and not training.trains_stacks:
        adapters = model.expert_adapters(training.experts_lora_rank)
        changes |= {"lora": adapters > 0, "gradient_bytes": adapters * training.item_bytes}
    sends_again = training.recompute == "full"
    if options.batch is not None or (job.trains and sends_again != bool(calls.passes.recomputed)):
        count = job.batch.sequences / (job.batch.micro * job.cluster.ranks)
        backward = count if job.trains else 0
        changes["passes"] = Passes(count, recomputed=count if sends_again else 0, backward=backward, returning=backward)
    return dataclasses.replace(predictor, given=dataclasses.replace(predictor.given, **changes))
