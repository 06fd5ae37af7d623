"""The job that the flags describe. `plan`, `place` and `cost step` all read their flags here."""

import argparse
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..links import LinkProfile
from ..pricing.hardware import hardware_behind
from ..pricing.limits import MOST_TOKENS, require_count, require_within_limits
from ..pricing.model import Model
from ..pricing.presets import MODELS, SEQUENCE_LENGTH
from ..tools.cost.packing import BYTES_PER_VALUE
from ..tools.cost.search import Choices
from ..tools.cost.source import Source, find_model
from ..tools.cost.step_code import builds_model
from ..tools.cost.workload import Batch, Cluster, Job, Strategy, Training
from .common import flag_of, given
from .link_options import describes_links
from .step_options import DEGREES, SHAPE

_SEQUENCES_PER_RANK = 4


class Defaults(NamedTuple):
    """What the flags leave open. A trace gives other values than these.

    Attributes:
        training: Fields of `Training`.
        micro_batches: A rank's passes in a step. None stands for as many as hold four sequences.
        has_profile: Whether the links are known, even if no flag describes them.
    """

    trains: bool = True
    training: Mapping[str, Any] = {}
    trains_routers: bool = True
    sequence_length: int = SEQUENCE_LENGTH
    micro_batch: int = 1
    micro_batches: int | None = None
    has_profile: bool = False


class Described(NamedTuple):
    """A model, and its source. The source is None if flags describe the model, or change it."""

    model: Model
    source: Source | None = None


class Question(NamedTuple):
    """A job, where its code can get the model from, and what is left to decide."""

    job: Job
    source: Source | None
    trains_routers: bool
    choices: Choices


def shape_of(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, *SHAPE, "tied_embeddings")


def model_of(options: argparse.Namespace) -> Described:
    """Returns the model of `--model` and the shape flags."""
    if options.model is not None:
        source = find_model(options.model)
        return reshaped(Described(source.architecture.model, source), options)
    shape = shape_of(options)
    if not {"layers", "hidden"} <= shape.keys():
        raise ValueError(
            f"give --model (a config.json, a folder, a hub name or one of {', '.join(MODELS)}), a --trace, or a "
            "shape with at least --layers and --hidden"
        )
    return Described(Model(**shape))


def reshaped(described: Described, options: argparse.Namespace) -> Described:
    model, shape = described.model, shape_of(options)
    if shape.get("layers", model.layers) != model.layers:  # A shorter model keeps its share of dense layers.
        shape.setdefault("dense_layers", model.dense_layers * shape["layers"] // model.layers)
    changed = dataclasses.replace(model, **shape)
    return described if changed == model else Described(changed)


def cluster_of(
    options: argparse.Namespace, nodes: int, ranks_per_node: int, links: LinkProfile, defaults: Defaults
) -> Cluster:
    require_within_limits(**vars(options))
    return Cluster(
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        links=links,
        hardware=hardware_behind(links).with_rates(tflops=options.tflops, memory_bandwidth=options.memory_bandwidth),
        memory=options.memory,
        headroom=Cluster.headroom if options.headroom is None else options.headroom,
        # The printed code gives the layer the links, unless they are only a guess.
        profile=links if defaults.has_profile or describes_links(options) else None,
    )


def ask(options: argparse.Namespace, described: Described, cluster: Cluster, defaults: Defaults) -> Question:
    model, source = described
    trains = defaults.trains if options.training is None else options.training
    training = _training(options, described, defaults.training, trains=trains)
    has_loading = source is not None and bool(source.weights or training.lora_rank)
    job = Job(
        model=model,
        batch=_batch(options, cluster.ranks, defaults),
        cluster=cluster,
        training=training,
        loads_whole=has_loading and builds_model(source, Strategy(), training),
        trains=trains,
    )
    fixed = {name.removesuffix("_parallel"): value for name, value in given(options, *DEGREES, "fsdp").items()}
    if not trains or model.experts_only:
        fixed = {"tensor": 1, "pipeline": 1} | fixed
    if not trains:
        fixed.setdefault("fsdp", False)
    choices = Choices(
        fixed=fixed,
        picks_recomputation=options.recompute is None,
        may_drop_headroom=options.recompute is None and options.headroom is None,
    )
    return Question(job, source, defaults.trains_routers, choices)


def micro_batch_of(options: argparse.Namespace, defaults: Defaults) -> tuple[int, int]:
    """Returns the sequences in a rank's micro-batch, and their length."""
    sequences, length, tokens = options.micro_batch, options.sequence_length, options.tokens
    require_within_limits(micro_batch=sequences, sequence_length=length)
    require_count("tokens", tokens, MOST_TOKENS)
    if tokens is None:
        return sequences or (1 if length else defaults.micro_batch), length or defaults.sequence_length
    if sequences is None and length is None:
        return as_sequences(tokens, defaults.sequence_length)
    length = length or max(tokens // sequences, 1)
    sequences = sequences or max(tokens // length, 1)
    if sequences * length != tokens:
        raise ValueError(f"--tokens {tokens} is not --micro-batch {sequences} x --sequence-length {length}")
    return sequences, length


def as_sequences(tokens: int, usual_length: int) -> tuple[int, int]:
    """Returns the number and the length of sequences that have so many tokens: of the usual length, or else one."""
    return (1, tokens) if tokens % usual_length else (tokens // usual_length, usual_length)


def _batch(options: argparse.Namespace, ranks: int, defaults: Defaults) -> Batch:
    micro, length = micro_batch_of(options, defaults)
    passes = defaults.micro_batches or math.ceil(_SEQUENCES_PER_RANK / micro)
    return Batch(options.batch or passes * micro * ranks, length, micro)


def _training(
    options: argparse.Namespace, described: Described, recorded: Mapping[str, Any], *, trains: bool
) -> Training:
    flags = given(options, "dtype", "optimizer_precision", "recompute", "lora_rank", "expert_format")
    if options.dtype == "fp16":
        flags["dtype"] = "bf16"  # Both cost the same.
    if options.dtype == "fp32":
        flags.setdefault("optimizer_precision", "fp32")
    if options.lora_rank is not None:
        flags |= {"trains_experts": True, "trains_dense": True}
    if options.expert_format is not None and not described.model.moe_layers:
        raise ValueError("--expert-format needs a model with experts")
    if options.expert_format == "stored":
        flags["expert_format"] = None if described.source is None else described.source.architecture.stored_format
        if flags["expert_format"] is None:
            raise ValueError(
                "--expert-format stored needs a --model whose config says how its experts are packed, and no flags "
                f"that change its shape: name the format, as one of {', '.join(BYTES_PER_VALUE)}"
            )
    settings = {**recorded, **flags}
    if trains:
        return Training(**settings)
    if of_training := given(options, "optimizer_precision", "recompute", "lora_rank"):
        raise ValueError(f"{flag_of(next(iter(of_training)))} is for training: add --training, or leave it out")
    dtype = settings.get("dtype", Training.dtype)
    return Training(dtype=dtype, optimizer_precision=dtype, expert_format=settings.get("expert_format"))
