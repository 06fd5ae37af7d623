"""The options that describe a job, which `plan`, `place` and `cost step` share, and those of `cost step` alone."""

import argparse

from .._util.option_values import DTYPES
from .._util.units import format_rate, format_size, parse_rate, parse_share, parse_size
from ..pricing.hardware import CPU, GPU
from ..pricing.limits import LIMITS, MOST_CONFIG_BYTES, MOST_GROUP_RANKS, MOST_LAYOUTS, MOST_TOKENS
from ..pricing.presets import MODELS, SEQUENCE_LENGTH
from ..tools.cost.packing import BYTES_PER_VALUE
from ..tools.cost.workload import BYTES, RECOMPUTATIONS
from .cluster_options import DEFAULT_TFLOPS, USUAL_NODE, add_cluster_options, add_number
from .common import Commands, flag_of, imported_when_run, quantity
from .trace_options import add_trace

#: The degrees of parallelism, each with its short flag.
DEGREES = {"data_parallel": "--dp", "tensor_parallel": "--tp", "pipeline_parallel": "--pp", "expert_parallel": "--ep"}
#: The fields of `Model` that have a flag, each with its help.
SHAPE = {
    "layers": "transformer blocks",
    "hidden": "the size of a token's vector",
    "heads": "attention heads, by default 32",
    "attention": "parameters in a layer's attention, by default 4 x hidden x hidden",
    "dense_ffn": "the width of the shared experts, or of a dense model's feed-forward block",
    "experts": "routed experts in a layer; in Megatron-Core's and vLLM's files, by default the highest id + 1",
    "top_k": "experts that a token chooses",
    "expert_ffn": "the width of one expert",
    "vocabulary": "distinct tokens, by default 32000",
    "dense_layers": "layers that have a feed-forward block in place of experts",
    "dense_layer_ffn": "the width of that block",
}
_LIMITS = (
    f"Limits: {LIMITS['ranks'][1]:,} ranks, of which {MOST_GROUP_RANKS:,} in one data, tensor or expert group; "
    f"{MOST_LAYOUTS:,} layouts to compare; a config.json of {format_size(MOST_CONFIG_BYTES)}; and each number's range "
    "as given above. Past them, or if no layout fits, the exit status is 2."
)


def add_to(subjects: Commands) -> None:
    purpose = "compare the layouts of a training job by predicted step time, name one, and print its code"
    parser = subjects.add_parser("step", help=purpose, description=f"{purpose.capitalize()}.", epilog=_LIMITS)
    add_trace(parser, "--trace")
    add_job_options(parser)
    add_answer_options(parser)
    parser.set_defaults(run=imported_when_run("cost_step:run"), training=True)


def add_job_options(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    _add_training(parser)
    cluster = f"the cluster: a node has as many ranks as in a trace of several, or else {USUAL_NODE}"
    add_cluster_options(parser, cluster)
    _add_device(parser)
    _add_layout(parser)


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--placement", metavar="FILE", help="from `moe-comm place`; default: one is found if it pays")
    parser.add_argument("--code", action="store_true", help="print only the code for the named layout")
    add_number(parser, "--top", "layouts to show", default=10)


def _add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model: as in the trace, or give --model, a shape, or both to change a model")
    group.add_argument(
        "--model",
        metavar="PATH_OR_NAME",
        help=f"a config.json, a folder that has one, a hub name, or one of {', '.join(MODELS)}",
    )
    for name, text in SHAPE.items():
        add_number(group, flag_of(name), text, *(["--ffn"] if name == "expert_ffn" else []))
    group.add_argument(
        "--tied-embeddings",
        action=argparse.BooleanOptionalAction,
        help="whether the output layer shares the embedding's matrix",
    )


def _add_training(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the step: what a trace tells comes before these defaults")
    passes = group.add_mutually_exclusive_group()
    passes.add_argument("--training", action="store_true", default=None, help="predict training, from any trace")
    passes.add_argument("--inference", action="store_false", dest="training", help="predict forward passes alone")
    add_number(group, "--batch", "sequences in a step over all ranks, by default 4 for each rank")
    add_number(group, "--sequence-length", f"tokens in a sequence, by default {SEQUENCE_LENGTH}")
    add_number(group, "--micro-batch", "sequences in one forward pass, by default 1")
    group.add_argument(
        "--tokens", type=int, metavar="N", help=f"the product of those two, in their place (up to {MOST_TOKENS:,})"
    )
    group.add_argument(
        "--recompute",
        choices=RECOMPUTATIONS,
        nargs="?",
        const="full",
        help="run each layer's forward pass again in backward; keep-rows does not send the tokens again, and the flag "
        "alone means full (default: the least with which each layout fits)",
    )
    add_number(group, "--lora-rank", "train only adapters of this rank, on attention and the experts", "--lora")
    group.add_argument(
        "--expert-format",
        choices=("stored", *BYTES_PER_VALUE),
        help="keep the experts frozen and packed in this format; stored is the one that the config names",
    )
    group.add_argument(
        "--optimizer-precision",
        choices=BYTES,
        help="of the weights that train, their gradients and AdamW's moments (default: fp32)",
    )
    group.add_argument("--dtype", choices=DTYPES, help="of the arithmetic; fp16 counts as bf16 (default: bf16)")


def _add_device(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("each rank's device, which is a CPU if the links' back end is gloo")
    add_number(group, "--memory", "its memory", "--mem", type=quantity(parse_size), metavar="SIZE", default="80GB")
    group.add_argument(
        "--headroom",
        type=quantity(parse_share),
        metavar="SHARE",
        help="the share of the memory to leave free (0%% to less than 100%%; default: 10%%)",
    )
    add_number(group, "--tflops", f"the compute rate that it sustains, by default {DEFAULT_TFLOPS}", type=float)
    rates = f"{format_rate(GPU.memory_bandwidth)} on a GPU and {format_rate(CPU.memory_bandwidth)} on a CPU"
    add_number(
        group,
        "--memory-bandwidth",
        f"which sets the time of the optimizer's step, by default {rates}",
        type=quantity(parse_rate),
        metavar="RATE",
    )


def _add_layout(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the layout: what is not given is searched")
    for name, short_flag in DEGREES.items():
        add_number(group, flag_of(name), f"ranks in one {name.replace('_', '-')} group", short_flag)
    group.add_argument("--fsdp", action=argparse.BooleanOptionalAction, help="shard the weights and their state")
