"""The Python code that runs a job in one layout, in the way that the prediction assumes."""

from collections.abc import Iterator, Mapping

from .model_code import parallelized, transformers_model, users_model
from .program import ExpertMaps, Program
from .setup_code import setup_lines
from .source import Source
from .stage import Stage
from .workload import Job, Strategy, Training

_CROSS_ENTROPY = "torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())"


def builds_model(source: Source | None, layout: Strategy, training: Training) -> bool:
    """Returns whether the code can build the model itself, which must be one that predicts the next token.

    It cannot cut a model into stages, or along its heads, since that depends on the model's own code. Experts
    are packed only as they load.
    """
    if source is None or source.config is None or not source.architecture.model.moe_layers:
        return False
    if training.expert_format and not source.weights:
        return False
    return layout.tensor == layout.pipeline == 1 and bool(source.architecture.auto_class)


def code_for(
    job: Job,
    layout: Strategy,
    source: Source | None,
    *,
    dispatch: Mapping[str, object] | None = None,
    placement: ExpertMaps | None = None,
    trains_routers: bool = True,
) -> str:
    """Returns the program. `source` is None if no config describes the model."""
    program = Program(
        stage=Stage(job, layout),
        source=source if builds_model(source, layout, job.training) else None,
        dispatch={key: value for key, value in (dispatch or {}).items() if value is not None},
        placement=placement or {},
        trains_routers=trains_routers and job.training.trains_dense and not job.training.lora_rank,
    )
    lines = list(setup_lines(program))
    if layout.pipeline > 1:
        lines += _pipeline(program)
    else:
        lines += transformers_model(program) if program.source else users_model(program, stages=1)
        lines += parallelized(program)
        lines += _accumulation(program) if job.trains else _inference(program)
    return "\n".join([*_imports(lines), "", *lines, ""])


def _imports(lines: list[str]) -> Iterator[str]:
    body = "\n".join(lines)
    yield from (f"import {name}" for name in ("functools", "os") if f"{name}." in body)
    yield ""
    yield from (f"import {name}" for name in ("peft", "torch", "transformers") if f" {name}." in body)
    needs = {
        "pipelining.": "from torch.distributed import pipelining",
        "init_device_mesh(": "from torch.distributed.device_mesh import init_device_mesh",
        "MixedPrecisionPolicy(": "from torch.distributed.fsdp import MixedPrecisionPolicy",
        "partial(checkpoint": "from torch.utils.checkpoint import checkpoint",
    }
    yield from (line for use, line in needs.items() if use in body)
    yield from ("", "import moe_comm as mc")


def _optimizer(parameters: str) -> str:
    return f"optimizer = torch.optim.AdamW([p for {parameters} if p.requires_grad], fused=True)"


def _autocast(program: Program, *lines: str) -> list[str]:
    """Returns `lines` under autocast if the precision is mixed, except with FSDP, which casts the weights itself."""
    if program.layout.fsdp or not program.is_mixed:
        return list(lines)
    return ["    with torch.autocast(topology.device.type, torch.bfloat16):", *(f"    {line}" for line in lines)]


def _step(program: Program, model: str, passes: list[str], result: str) -> Iterator[str]:
    batch = program.stage.job.batch
    shape = [program.stage.micro_batches * batch.micro, batch.length]
    yield from ("", "", "def train_step(inputs, targets):")
    yield f'    """Takes this rank\'s token ids, and those that follow them. Each has the shape {shape}."""'
    yield from passes
    yield f"    mc.clip_grad_norm_({model}, 1.0)"
    yield from ("    optimizer.step()", "    optimizer.zero_grad()")
    if program.trains_routers:
        yield f"    mc.update_routers({model})"
    yield f"    return {result}"


def _logits(program: Program) -> str:
    return "model(input_ids=inputs, use_cache=False).logits" if program.source else "model(inputs)"


def _inference(program: Program) -> Iterator[str]:
    yield from ("model.eval()", "", "", "@torch.no_grad()", "def predict(inputs):")
    yield '    """Takes this rank\'s token ids, and returns their logits. Every rank calls it."""'
    yield f"    return {_logits(program)}"


def _accumulation(program: Program) -> Iterator[str]:
    micro = program.stage.job.batch.micro
    sync = ", sync_each_batch=True" if program.layout.fsdp else ""
    yield from (_optimizer("p in model.parameters()"), "", "", "def loss_of(micro_batch):")
    yield "    inputs, targets = micro_batch"
    yield from _loss(program)
    yield f"    return loss / {program.stage.micro_batches}"
    passes = [
        f"    micro_batches = zip(inputs.split({micro}), targets.split({micro}))",
        f"    losses = mc.accumulate_gradients(model, micro_batches, loss_of{sync})",
    ]
    yield from _step(program, "model", passes, "sum(losses)")


def _loss(program: Program) -> Iterator[str]:
    """Yields the lines of the loss. It has a router loss only if the routers train, and the model has one."""
    if program.trains_routers and program.source and program.architecture.router_loss:
        call = "    output = model(input_ids=inputs, use_cache=False, output_router_logits=True)"
        yield from _autocast(program, call)
        yield "    logits = output.logits"
        yield f"    loss = {_CROSS_ENTROPY}"
        yield f'    loss = loss + {float(program.architecture.router_loss):g} * output.get("aux_loss", 0.0)'
        return
    yield from _autocast(program, f"    logits = {_logits(program)}")
    yield f"    loss = {_CROSS_ENTROPY}"
    if program.trains_routers and not program.source:
        yield "    loss = loss + mc.aux_loss(model)"


def _pipeline(program: Program) -> Iterator[str]:
    stage = program.stage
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
    lines = [*users_model(program, stages=count), *parallelized(program)]
    lines += [
        f"stage = pipelining.PipelineStage(model, number, {count}, topology.device, *examples, group=group)",
        "parts.append(model)",
        "stages.append(stage)",
    ]
    yield from (f"    {line}" for line in lines)
    if program.trains_routers:
        yield "mc.attach_aux_loss(parts, 1.0)"
    yield _optimizer("part in parts for p in part.parameters()")
    yield from ("", "", "def loss_of(logits, targets):", f"    return {_CROSS_ENTROPY}", "", "")
    scheduled = "stages" if stage.is_dual_pipe else "stage"
    arguments = f"{scheduled}, {stage.micro_batches}, loss_fn=loss_of"
    yield f"schedule = mc.prepare_schedule(pipelining.Schedule{schedule}({arguments}))"
    passes = [
        "    first, losses = [inputs] if stages[0].is_first else [], []",
        "    last = dict(target=targets, losses=losses) if stages[-1].is_last else {}",
        *_autocast(program, "    schedule.step(*first, **last, return_outputs=False)"),
    ]
    yield from _step(program, "parts", passes, f"sum(losses) / {stage.micro_batches}  # 0 on all but the last stage")
