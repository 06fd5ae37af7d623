"""The Python code that trains a job in one layout, in the way that the prediction assumes."""

import json
import textwrap
from collections.abc import Iterable, Iterator

from .source import Source
from .stage import Stage
from .workload import Job, Strategy, Training

_DTYPES = {"bf16": "torch.bfloat16", "fp32": "torch.float32"}


def builds_model(source: Source | None, layout: Strategy, training: Training) -> bool:
    """Returns whether the code can build the model itself.

    It cannot cut a model into stages, or along its heads, since that depends on the model's own code. Experts
    are packed only as they load.
    """
    if source is None or source.config is None or not source.architecture.model.moe_layers:
        return False
    if training.expert_format and not source.weights:
        return False
    return layout.tensor == layout.pipeline == 1 and not source.architecture.is_nested


def code_for(job: Job, layout: Strategy, source: Source | None, links: str | None) -> str:
    """Returns the program. `source` is None if no config describes the model, and `links` is a profile's path."""
    stage = Stage(job, layout)
    if not builds_model(source, layout, job.training):
        source = None
    lines = list(_topology(layout, links))
    if layout.pipeline > 1:
        lines += _pipeline(stage)
    else:
        lines += _from_transformers(job, source) if source else _users_model(stage, stages=1)
        lines += _parallelize(stage, source)
        lines += _accumulation(stage, source)
    body = "\n".join(lines)
    return "\n".join([*_imports(body), "", body, ""])


def _imports(body: str) -> Iterator[str]:
    yield from (f"import {name}" for name in ("functools", "os") if f"{name}." in body)
    yield ""
    yield from (f"import {name}" for name in ("peft", "torch", "transformers") if f"{name}." in body)
    needs = {
        "pipelining.": "from torch.distributed import pipelining",
        "init_device_mesh(": "from torch.distributed.device_mesh import init_device_mesh",
        "MixedPrecisionPolicy(": "from torch.distributed.fsdp import MixedPrecisionPolicy",
        "partial(checkpoint": "from torch.utils.checkpoint import checkpoint",
    }
    yield from (line for use, line in needs.items() if use in body)
    yield from ("", "import moe_comm as mc")


def _literal(text: str) -> str:
    """Quotes a user's path, so that it stays text both in Python and on a terminal."""
    return json.dumps(text) if text.isascii() else ascii(text)


def _topology(layout: Strategy, links: str | None) -> Iterator[str]:
    yield "if torch.cuda.is_available():"
    yield '    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
    yield "torch.distributed.init_process_group()"
    profile = f", links={_literal(links)}" if links else ""
    if layout.tensor == layout.pipeline == 1:
        yield f"topology = mc.Topology(expert_parallel={layout.expert}{profile})"
        return
    sharing = max(layout.expert // layout.tensor, 1)  # So many data-parallel ranks share one copy of the experts.
    sizes = {"pp": layout.pipeline, "dp": layout.data // sharing, "ep": sharing, "tp": layout.tensor}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "dp"}
    along = [name for name in ("ep", "tp") if name in sizes and layout.expert > 1]
    roles = "".join(f', {role}="{name}"' for role, name in (("pipeline", "pp"), ("tensor", "tp")) if name in sizes)
    yield 'device_type = "cuda" if torch.cuda.is_available() else "cpu"'
    yield f"mesh = init_device_mesh(device_type, {tuple(sizes.values())}, mesh_dim_names={_tuple(sizes)})"
    yield f"topology = mc.Topology.from_mesh(mesh, expert={_tuple(along)}{roles}{profile})"


def _tuple(names: Iterable[str]) -> str:
    return str(tuple(names)).replace("'", '"')


def _checkpoint_options(job: Job) -> str:
    if job.training.recompute == "keep-rows":
        return "use_reentrant=False, context_fn=mc.keep_exchanged_rows"
    return "use_reentrant=False"


def _from_transformers(job: Job, source: Source) -> Iterator[str]:
    training = job.training
    dtype = _DTYPES[training.weights]
    yield "torch.manual_seed(0)"
    if source.weights:
        options = f"dtype={dtype}"
        if training.expert_format:
            is_stored = training.expert_format == source.architecture.stored_format
            options += f", expert_format={_literal('stored' if is_stored else training.expert_format)}"
        yield f"model = mc.hf.from_pretrained({_literal(source.weights)}, topology, {options}).train()"
    else:
        yield "# There are no weights beside this config, so the model starts from random ones."
        yield f"config = transformers.AutoConfig.from_pretrained({_literal(source.config or '')})"
        yield 'with torch.device("meta"):'
        yield f"    model = mc.hf.convert(transformers.AutoModelForCausalLM.from_config(config, dtype={dtype}))"
    if training.recomputes:
        yield f"model.gradient_checkpointing_enable(dict({_checkpoint_options(job)}))"
    if training.lora_rank:
        if not source.weights:
            yield "mc.materialize(mc.parallelize(model, topology, data_parallel=None), topology.device)"
        yield f"attention = {json.dumps(source.architecture.projections)}"
        yield 'experts = ["experts.gate_up_proj", "experts.down_proj"]'
        yield f"lora = peft.LoraConfig(r={training.lora_rank}, target_modules=attention, target_parameters=experts)"
        yield f"model = peft.get_peft_model(model, lora, autocast_adapter_dtype={training.is_mixed})"


def _users_model(stage: Stage, *, stages: int) -> Iterator[str]:
    training, batch = stage.job.training, stage.job.batch
    wishes = "build_model returns your model, which maps token ids to logits, and a list of its transformer blocks."
    results = "model, blocks"
    arguments = []
    if stages > 1:
        results += ", examples"
        arguments.append(f"stage=number, stages={stages}")
        wishes = (
            "build_model returns that stage of your model, a list of its transformer blocks, and examples of the "
            f"stage's input and output for {batch.micro} x {batch.length} tokens. The last stage gives logits."
        )
    if stage.layout.tensor > 1:
        arguments.append('tensor_mesh=mesh["tp"]')
        wishes += ' The model is split over mesh["tp"], and gives each MoE layer this rank\'s slice of the sequence.'
    if training.lora_rank:
        wishes += f" It is frozen, in {training.dtype}, but for LoRA's adapters, in {training.optimizer_precision}."
    else:
        wishes += f" Its weights are in {training.optimizer_precision}, on topology.device or on the meta device."
    if training.expert_format:
        wishes += f" Its experts are packed in {training.expert_format}, by mc.hf.from_pretrained's expert_format."
    yield from textwrap.wrap(wishes, 100, initial_indent="# ", subsequent_indent="# ")
    yield f"{results} = build_model({', '.join(arguments)})"
    if training.recomputes:
        yield "for block in blocks:"
        yield f"    block.forward = functools.partial(checkpoint, block.forward, {_checkpoint_options(stage.job)})"


def _parallelize(stage: Stage, source: Source | None) -> Iterator[str]:
    training, layout = stage.job.training, stage.layout
    if not layout.fsdp:
        yield "model = mc.parallelize(model, topology, gradient_as_bucket_view=True)"
    else:
        options = ', data_parallel="fsdp"'
        if source is None:
            options += ", units=blocks"
        if training.is_mixed:
            options += ", mp_policy=policy"
            yield "policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)"
        if layout.pipeline > 1:
            yield from ("model = mc.parallelize(", f"    model, topology{options}, reshard_after_forward=False", ")")
        else:
            yield f"model = mc.parallelize(model, topology{options})"
    if source is None or not (source.weights or training.lora_rank):
        yield "mc.materialize(model, topology.device)"


def _optimizer(parameters: str) -> str:
    return f"optimizer = torch.optim.AdamW([p for {parameters} if p.requires_grad], fused=True)"


def _autocast(stage: Stage, *lines: str) -> list[str]:
    """Returns `lines` under autocast if the precision is mixed, except with FSDP, which casts the weights itself."""
    if stage.layout.fsdp or not stage.job.training.is_mixed:
        return list(lines)
    return ["    with torch.autocast(topology.device.type, torch.bfloat16):", *(f"    {line}" for line in lines)]


def _step(stage: Stage, model: str, passes: list[str], result: str) -> Iterator[str]:
    shape = [stage.micro_batches * stage.job.batch.micro, stage.job.batch.length]
    yield from ("", "", "def train_step(inputs, targets):")
    yield f'    """Takes this rank\'s token ids, and those that follow them. Each has the shape {shape}."""'
    yield from passes
    yield f"    mc.clip_grad_norm_({model}, 1.0)"
    yield from ("    optimizer.step()", "    optimizer.zero_grad()", f"    mc.update_routers({model})")
    yield f"    return {result}"


_CROSS_ENTROPY = "torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())"


def _accumulation(stage: Stage, source: Source | None) -> Iterator[str]:
    call = "model(inputs, use_cache=False).logits" if source else "model(inputs)"
    micro = stage.job.batch.micro
    sync = ", sync_each_batch=True" if stage.layout.fsdp else ""
    yield from (_optimizer("p in model.parameters()"), "", "", "def loss_of(micro_batch):")
    yield "    inputs, targets = micro_batch"
    yield from _autocast(stage, f"    logits = {call}")
    yield f"    loss = {_CROSS_ENTROPY}"
    yield f"    return {'loss' if source else '(loss + mc.aux_loss(model))'} / {stage.micro_batches}"
    passes = [
        f"    micro_batches = zip(inputs.split({micro}), targets.split({micro}))",
        f"    losses = mc.accumulate_gradients(model, micro_batches, loss_of{sync})",
    ]
    yield from _step(stage, "model", passes, "sum(losses)")


def _pipeline(stage: Stage) -> Iterator[str]:
    count = stage.layout.pipeline
    if stage.is_dual_pipe:
        count *= 2
        schedule = "DualPipeV"
    elif stage.micro_batches >= count:  # 1F1B needs a micro-batch for each stage.
        schedule = "1F1B"
    else:
        schedule = "GPipe"
    numbers = f"(place, {count - 1} - place)" if stage.is_dual_pipe else "[place]"
    yield 'place, group, parts, stages = mesh.get_local_rank("pp"), mesh.get_group("pp"), [], []'
    yield f"for number in {numbers}:"
    lines = [*_users_model(stage, stages=count), *_parallelize(stage, None)]
    lines += [
        f"stage = pipelining.PipelineStage(model, number, {count}, topology.device, *examples, group=group)",
        "parts.append(model)",
        "stages.append(stage)",
    ]
    yield from (f"    {line}" for line in lines)
    yield from ("mc.attach_aux_loss(parts, 1.0)", _optimizer("part in parts for p in part.parameters()"))
    yield from ("", "", "def loss_of(logits, targets):", f"    return {_CROSS_ENTROPY}", "", "")
    scheduled = "stages" if stage.is_dual_pipe else "stage"
    arguments = f"{scheduled}, {stage.micro_batches}, loss_fn=loss_of"
    yield f"schedule = mc.prepare_schedule(pipelining.Schedule{schedule}({arguments}))"
    passes = [
        "    first, losses = [inputs] if stages[0].is_first else [], []",
        "    last = dict(target=targets, losses=losses) if stages[-1].is_last else {}",
        *_autocast(stage, "    schedule.step(*first, **last, return_outputs=False)"),
    ]
    yield from _step(stage, "parts", passes, f"sum(losses) / {stage.micro_batches}  # 0 on all but the last stage")
