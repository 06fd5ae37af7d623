"""The model and the training that a trace has recorded, in the terms that a step is priced in."""

import re
import reprlib
from typing import Any, NamedTuple

from ..._util.validation import require_non_negative
from ...pricing.limits import MOST_WIDTH
from ...pricing.model import Architecture, Model
from ..traces.records import RecordedModel
from ..traces.totals import Totals
from ..traces.trace import Trace
from .source import Source


class RecordedJob(NamedTuple):
    """What a trace says about its job.

    Attributes:
        source: Where code can get the model from, or None for a model that no config describes.
        training: Those fields of `Training` that the trace tells.
        micro_batches: A rank's training passes in a step, which are 0 in a trace of inference.
    """

    model: Model
    source: Source | None
    training: dict[str, Any]
    trains_routers: bool
    micro_batch: int
    sequence_length: int
    micro_batches: int


def recorded_job(summary: Totals) -> RecordedJob | None:
    """Returns the trace's job, or None if the trace does not describe its model."""
    recorded, totals = summary.trace.headers[0].model, summary.totals
    if recorded is None or not totals["tokens"].any():
        return None
    source = _source(recorded, summary.trace)
    model = _own_model(summary) if source is None else source.architecture.model
    if model is None:
        return None
    trains = bool(totals["trained"].any())
    calls = totals["trained" if trains else "calls"]
    tokens = totals["trained_tokens" if trains else "tokens"].sum() / calls.sum()
    micro_batch = recorded.micro_batch or 1
    length = max(round(tokens / micro_batch), 1)
    if recorded.sequence_length and tokens == totals["longest"].max():  # A layer may see only a slice of a sequence.
        length = recorded.sequence_length
    passes = calls.sum() / (summary.steps * (calls > 0)).sum()
    return RecordedJob(
        model=model,
        source=source,
        training=_training(summary, recorded, trains=trains),
        trains_routers=not trains or recorded.trains_routers is not False,
        micro_batch=micro_batch,
        sequence_length=length,
        micro_batches=max(round(passes), 1) if trains else 0,
    )


def _training(summary: Totals, recorded: RecordedModel, *, trains: bool) -> dict[str, Any]:
    is_narrow = summary.totals["itemsize"].max() <= 2
    fields: dict[str, Any] = {
        "dtype": "bf16" if is_narrow else "fp32",
        "lora_rank": recorded.lora_rank,
        "expert_format": recorded.expert_format,
    }
    if not trains:
        return fields
    has_narrow_weights = is_narrow and recorded.trained_dtype in ("bfloat16", "float16")
    trains_experts = any(summary.trace.headers[0].expert_bytes or ()) or recorded.trains_experts
    return fields | {
        "optimizer_precision": "bf16" if has_narrow_weights else "fp32",
        "trains_experts": trains_experts,
        "trains_dense": recorded.trained_dense_parameters != 0 or not trains_experts,
    }


def _source(recorded: RecordedModel, trace: Trace) -> Source | None:
    if recorded.architecture is None:
        return None
    try:
        fields = dict(recorded.architecture)
        fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        fields["model"] = Model(**fields["model"])
        architecture = Architecture(**fields)
        _check_names(architecture)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the description of the model in {trace.path} is damaged: {error}") from None
    return Source(architecture, config=recorded.name, weights=recorded.name if recorded.has_weights else None)


def _check_names(architecture: Architecture) -> None:
    """Raises unless the names are those of Python's attributes, since the printed code will have them."""
    names = [architecture.family, architecture.model_class, architecture.auto_class, architecture.layers_name]
    names += [*architecture.projections, *architecture.stacks, *architecture.expert_modules, *architecture.untrained]
    for name in names:
        if not re.fullmatch(r"[\w.-]*", name):
            raise ValueError(f"{reprlib.repr(name)} is not a name")
    require_non_negative(router_loss=architecture.router_loss)


def _own_model(summary: Totals) -> Model | None:
    """Returns a transformer with as many parameters of each kind as the recorded model, and a layer for each MoE."""
    headers = summary.trace.headers
    stages = {(header.setups or [{}])[0].get("pipeline_stage"): header.model for header in headers}
    parts = [part for part in stages.values() if part is not None and part.dense_parameters is not None]
    if not parts or not headers[0].expert_parameters or max(part.vocabulary for part in parts) > MOST_WIDTH:
        return None
    layers, experts = len(summary.names), int(summary.experts.max())
    hidden = int(summary.totals["hidden"].max())
    per_expert = sum(headers[0].expert_parameters) / len(headers[0].layers)
    vocabulary = max(part.vocabulary for part in parts)
    is_tied = sum(part.embedding_parameters for part in parts) < 2 * vocabulary * hidden
    in_layers = sum(part.dense_parameters or 0 for part in parts) - (1 if is_tied else 2) * vocabulary * hidden
    return Model(
        layers=layers,
        hidden=hidden,
        heads=1,  # Nothing says that the model could be split by its heads.
        attention=max(round(in_layers / layers) - experts * hidden, 1),
        experts=experts,
        top_k=min(int(summary.totals["top_k"].max()), experts),
        expert_ffn=max(round(per_expert / (3 * hidden)), 1),
        vocabulary=vocabulary,
        tied_embeddings=is_tied,
    )
