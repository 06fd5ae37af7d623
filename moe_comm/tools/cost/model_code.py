"""The part of the printed code that builds the model, and spreads it over the ranks."""

import json
import re
import textwrap
from collections.abc import Iterator

from ..traces.records import ROUTER_NAMES
from .program import Program, call, literal

_DTYPES = {"bf16": "torch.bfloat16", "fp32": "torch.float32"}


def transformers_model(program: Program) -> Iterator[str]:
    assert program.source is not None
    yield "torch.manual_seed(0)"
    if program.source.weights:
        yield from _loaded(program, program.source.weights)
    else:
        yield from _drawn(program, program.source.config or "")
    if not program.trains:
        return
    if program.training.recomputes:
        yield f"model.gradient_checkpointing_enable(dict({_checkpoint_options(program)}))"
    yield from _adapters(program) if program.training.lora_rank else _freezing(program)


def _loaded(program: Program, name: str) -> Iterator[str]:
    arguments = [literal(name), "topology", f"dtype={_DTYPES[program.weights]}"]
    if packing := program.training.expert_format:
        is_stored = packing == program.architecture.stored_format
        arguments.append(f"expert_format={literal('stored' if is_stored else packing)}")
    arguments += _dispatch(program) + _placement(program)
    yield from call("model = mc.hf.from_pretrained(", arguments, ").train()" if program.trains else ")")


def _drawn(program: Program, config: str) -> Iterator[str]:
    family, auto_class = program.architecture.family, program.architecture.auto_class
    yield "# There are no weights beside this config, so the model starts from random ones."
    yield f"config = transformers.CONFIG_MAPPING[{literal(family)}].from_pretrained({literal(config)})"
    yield 'with torch.device("meta"):'
    yield f"    model = transformers.{auto_class}.from_config(config, dtype={_DTYPES[program.weights]})"
    yield f"mc.hf.convert({', '.join(['model', *_dispatch(program)])})"
    yield f"mc.parallelize({', '.join(['model, topology, data_parallel=None', *_placement(program)])})"
    if not _materializes_last(program):
        yield "mc.materialize(model, topology.device)"


def _materializes_last(program: Program) -> bool:
    """Returns whether the weights get their values only once they are sharded. PEFT needs them before that."""
    if program.source is None:
        return True
    return not (program.source.weights or program.training.lora_rank)


def _dispatch(program: Program) -> list[str]:
    return ["dispatch=dispatch"] if program.dispatch else []


def _placement(program: Program) -> list[str]:
    return ["placement=placement"] if program.placement else []


def _checkpoint_options(program: Program) -> str:
    if program.training.recompute == "keep-rows":
        return "use_reentrant=False, context_fn=mc.keep_exchanged_rows"
    return "use_reentrant=False"


def _adapters(program: Program) -> Iterator[str]:
    architecture, training = program.architecture, program.training
    attention = json.dumps(architecture.projections)
    if architecture.is_nested:  # A tower for images may have projections of the same names.
        names = "|".join(map(re.escape, architecture.projections))
        attention = literal(rf"{re.escape(architecture.layers_name)}\.\d+\.({names})")
    targets = "target_modules=[]"
    if training.trains_dense:
        targets = "target_modules=attention"
        yield f"attention = {attention}"
    if training.trains_experts:
        targets += ", target_parameters=experts"
        yield f"experts = {json.dumps(architecture.stacks)}"
    yield f"lora = peft.LoraConfig(r={training.lora_rank}, {targets})"
    yield f"model = peft.get_peft_model(model, lora, autocast_adapter_dtype={training.is_mixed})"


def _freezing(program: Program) -> Iterator[str]:
    if not program.training.trains_dense:
        yield from _frozen(program, "set(model.parameters()) - set(mc.expert_parameters(model))")
        return
    if not (program.training.trains_experts or program.training.expert_format):
        yield from _frozen(program, "mc.expert_parameters(model)")
    frozen = list(program.architecture.untrained)
    if frozen:
        yield f"# The loss gives {' and '.join(frozen)} no gradient, for which data parallelism would wait."
    if not program.trains_routers:
        frozen += ROUTER_NAMES
    if frozen:
        yield "for name, parameter in model.named_parameters():"
        yield f'    if any(part in {json.dumps(frozen)} for part in name.split(".")):'
        yield "        parameter.requires_grad_(False)"


def _frozen(program: Program, parameters: str) -> Iterator[str]:
    yield from (f"for parameter in {parameters}:", "    parameter.requires_grad_(False)")
    if program.is_mixed:  # The price has frozen matrices in the precision of the arithmetic.
        yield from ("    if parameter.dim() > 1:", "        parameter.data = parameter.data.bfloat16()")


def users_model(program: Program, *, stages: int) -> Iterator[str]:
    results = "model, blocks"
    arguments = []
    if stages > 1:
        results += ", examples"
        arguments.append(f"stage=number, stages={stages}")
    if program.layout.tensor > 1:
        arguments.append('tensor_mesh=mesh["tp"]')
    yield from textwrap.wrap(" ".join(_wishes(program, stages)), 100, initial_indent="# ", subsequent_indent="# ")
    yield f"{results} = build_model({', '.join(arguments + _dispatch(program))})"
    if program.trains and program.training.recomputes:
        yield "for block in blocks:"
        yield f"    block.forward = functools.partial(checkpoint, block.forward, {_checkpoint_options(program)})"
    if stages > 1 and program.placement:
        yield "names = experts_by_rank.keys() & dict(model.named_modules())"
        yield "placement = mc.Placement({name: experts_by_rank[name] for name in sorted(names)})"


def _wishes(program: Program, stages: int) -> Iterator[str]:
    """Yields the sentences that say what the user's `build_model` must do."""
    training, batch = program.training, program.stage.job.batch
    if stages > 1:
        yield (
            "build_model returns that stage of your model, a list of its transformer blocks, and examples of the "
            f"stage's input and output for {batch.micro} x {batch.length} tokens. The last stage gives logits."
        )
    else:
        yield "build_model returns your model, which maps token ids to logits, and a list of its transformer blocks."
    if program.layout.tensor > 1:
        yield 'The model is split over mesh["tp"], and gives each MoE layer this rank\'s slice of the sequence.'
    if program.dispatch:
        yield "It gives dispatch to each mc.MoE, or to mc.hf.convert."
    if program.trains and training.lora_rank:
        yield f"It is frozen, in {training.dtype}, but for LoRA's adapters, in {training.optimizer_precision}."
    else:
        yield f"Its weights are in {program.weights}, on topology.device or on the meta device."
        if program.trains and not program.trains_routers:
            yield "Its routers are frozen." if training.trains_dense else "Only its routed experts train."
    if training.expert_format:
        yield f"Its experts are packed in {training.expert_format}, by mc.hf.from_pretrained's expert_format."
    elif program.trains and not training.trains_experts:
        yield "Its experts are frozen, and have no adapters."


def parallelized(program: Program) -> Iterator[str]:
    arguments = ["model", "topology"]
    if program.layout.fsdp:
        arguments.append('data_parallel="fsdp"')
        if program.source is None:
            arguments.append("units=blocks")
        if program.is_mixed:
            arguments.append("mp_policy=policy")
            yield "policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)"
        if program.layout.pipeline > 1:
            arguments.append("reshard_after_forward=False")
    else:
        arguments.append("gradient_as_bucket_view=True" if program.trains else "data_parallel=None")
    if program.source is None:
        arguments += _placement(program)
    if program.source is None or program.trains or program.layout.fsdp:  # Otherwise, loading has done it all.
        yield from call("model = mc.parallelize(", arguments)
    if _materializes_last(program):
        yield "mc.materialize(model, topology.device)"
