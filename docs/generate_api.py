"""Writes docs/api.md from the docstrings. `make docs` runs this, and a test checks that the page is current.

It reads the source and not the imported objects, so the page is the same under every release of torch.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/api.md"

INTRODUCTION = """\
<!-- `make docs` writes this page from the docstrings. Edit those, or docs/generate_api.py. -->

# API reference

This page lists the whole public interface: the names that `moe_comm`, `moe_comm.collectives` and `moe_comm.hf` export,
those listed here from `moe_comm.links`, `moe_comm.transports` and `moe_comm.integrations`, and the `moe-comm` commands
with their flags and JSON keys. Programs that use only these keep working in later releases. Everything else is private,
and may move.

Names are given relative to the package, which the manual imports with `import moe_comm as mc`. Python's `help()` shows
the same text, with type annotations. The [glossary](architecture.md#glossary) explains the terms.
"""

COMMANDS = """\
## Commands

`moe-comm COMMAND --help` lists a command's flags. To run one on several ranks, use
`torchrun --nproc-per-node N -m moe_comm COMMAND`.

| Command | What it does |
|---|---|
| `moe-comm report` | [Says where a recorded step's time went, and what to change.](profiling.md) |
| `moe-comm plan` | [Names the layout, dispatch options and placement for a recorded job on a cluster.](placement.md) |
| `moe-comm place` | [Computes which rank should hold which expert.](placement.md) |
| `moe-comm cost` | Predicts the time of [a training step](cost.md) or of [a collective](collectives.md). |
| `moe-comm check` | [Tests the library on your devices and network.](troubleshooting.md#on-a-new-cluster) |
| `moe-comm bench layer` | [Times the layer.](benchmarks.md#on-your-own-hardware) With `--dry-run`, it \
[counts a GPU's work](kernels.md#what-a-step-costs) without a GPU. |
| `moe-comm bench collectives` | [Times the collectives, and fits a link profile.](collectives.md#link-profiles) |
| `moe-comm tune` | [Finds the fastest GEMM kernels for a GPU.](gpus.md#tuning) |
"""

#: Each section's title, its guide, and its entries. An entry is a name, followed by its public members.
SECTIONS = {
    "The layer": (
        "See [the training loop](training.md) and [the dispatch options](dispatch.md).",
        "MoE forward, Experts forward, GatedMLP forward, DispatchConfig",
    ),
    "Routers": (
        "See [routers and load balancing](routers.md).",
        "TopKRouter forward, SinkhornRouter forward, ExpertChoiceRouter forward, Routing, aux_loss, attach_aux_loss, "
        "update_routers, routing_health, record_routes, replay_routes, pad_routes, split_routes",
    ),
    "Training": (
        "See [the training loop](training.md), [parallel layouts](parallelism.md) and [pre-training](pretraining.md).",
        "Topology from_mesh rank world_size expert_parallel num_nodes ranks_per_node device, parallelize, materialize, "
        "accumulate_gradients, clip_grad_norm_, GradScaler, Muon step, expert_parameters, count_parameters, "
        "keep_exchanged_rows, "
        "prepare_schedule",
    ),
    "Saving and loading": (
        "See [checkpoints](checkpoints.md).",
        "save_checkpoint, load_checkpoint, Checkpoints save resume wait, wait_for_checkpoint, CheckpointError",
    ),
    "Dispatch without the layer": (
        "See [your own experts](dispatch.md#your-own-experts).",
        "Dispatcher plan local_experts, DispatchPlan dispatch combine, Pending wait, ExpertBatch",
    ),
    "Plug-ins": (
        "Implement one of these protocols to replace a part of the layer. "
        "See [your own transport](transports.md) and [your own GEMMs](gemms.md).",
        "Transport prepare dispatch combine combine_backward dispatch_backward while_counting, transports.Delivery, "
        "transports.Batch, transports.Chunk splits, "
        "transports.Network rank size process_group wire_dtype all_to_all all_gather reduce_scatter track, "
        "transports.Exchange, transports.ExpertResults sum_into, Gemms row_alignment multiply weight_gradient",
    ),
    "Profiling and placement": (
        "See [profiling](profiling.md) and [placement](placement.md).",
        "record_traffic, Recorder step metrics, place_experts, Placement load save, move_experts",
    ),
    "transformers": (
        "These need the `transformers` extra. See [fine-tuning](transformers.md).",
        "hf.from_pretrained, hf.convert, hf.Trainer, hf.ExpertParallelMixin, hf.save_pretrained, hf.upcycle, "
        "hf.export, hf.named_weights, hf.Survival, hf.ep_implementation",
    ),
    "Other trainers": (
        "Import each module by its full name. It needs the library that it is named for. "
        "See [other trainers](trainers.md).",
        "integrations.accelerate.adapt, integrations.lightning.ExpertParallelStrategy, "
        "integrations.torchtitan.use_moe_comm, integrations.torchtitan.TokenDispatcher, "
        "integrations.torchtitan.RoutedExperts",
    ),
    "Collectives": (
        "See [collectives](collectives.md).",
        "collectives.all_reduce, collectives.reduce, collectives.broadcast, collectives.all_gather, "
        "collectives.reduce_scatter, collectives.all_to_all, collectives.ALGORITHMS, collectives.ReductionConfig, "
        "collectives.BucketAverager, collectives.ddp_hook, collectives.price, collectives.Price, "
        "collectives.all_to_all_seconds, collectives.choose",
    ),
    "Links": (
        "See [link profiles](collectives.md#link-profiles).",
        "LinkProfile preset load save, links.Link, links.LINK_PRESETS",
    ),
}

#: Classes that users get from a call, and neither import nor build, with the modules that define them.
RETURNED = {
    "DispatchPlan": "layer.dispatcher",
    "Pending": "layer.dispatcher",
    "ExpertBatch": "layer.dispatcher",
    "Recorder": "tools.record.recorder",
}

#: Classes that the layer builds and hands to a plug-in, whose arguments are therefore private.
GIVEN = {"Transport", *(f"transports.{name}" for name in ("Batch", "Chunk", "Network", "Exchange", "ExpertResults"))}

_Kind = griffe.DocstringSectionKind
_LISTS = {_Kind.parameters: "Arguments", _Kind.attributes: "Attributes", _Kind.raises: "Raises"}
_RESULTS = {_Kind.returns: "Returns", _Kind.yields: "Yields"}


def entries(title: str) -> dict[str, list[str]]:
    """A section's names, each with its public members."""
    return {name: members for name, *members in map(str.split, SECTIONS[title][1].split(","))}


def find(package: griffe.Module, name: str) -> griffe.Object:
    *parents, last = (f"{RETURNED[name]}.{name}" if name in RETURNED else name).split(".")
    module = package[parents] if parents else package
    found = module.members.get("public", module)[last]  # A package that has this module loads its names from it.
    return found.final_target if found.is_alias else found


def docstring(thing: griffe.Object) -> str:
    if any(str(decorator.value) == "_documented" for decorator in getattr(thing, "decorators", ())):
        return inspect.getdoc(griffe.dynamic_import(thing.path))  # That decorator writes most of the text.
    return thing.docstring.value if thing.docstring else ""


def signature(name: str, thing: griffe.Class | griffe.Function) -> str:
    kind, parts, has_star = griffe.ParameterKind, [], False
    for parameter in thing.parameters:
        if parameter.kind is kind.keyword_only and not has_star:
            parts.append("*")
        has_star |= parameter.kind in (kind.keyword_only, kind.var_positional)
        if stars := {kind.var_positional: "*", kind.var_keyword: "**"}.get(parameter.kind):
            parts.append(stars + parameter.name)
        elif parameter.name not in ("self", "cls"):
            parts.append(parameter.name + ("" if parameter.default is None else f"={parameter.default}"))
    inherits_arguments = thing.is_class and thing.bases and "__init__" not in thing.all_members
    call = f"{name}({'...' if inherits_arguments else ', '.join(parts)})".replace("'", '"')
    # "py" and not "python", which marks the examples that the tests run.
    return f"```py\n{textwrap.fill(call, 100, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def item(names: str, description: str) -> str:
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {' '.join(description.split())}"


def paragraphs(text: str) -> Iterator[str]:
    for section in griffe.Docstring(text).parse("google", warnings=False, returns_multiple_items=False):
        if section.kind is _Kind.text:
            yield section.value
        elif section.kind in _RESULTS:
            (result,) = section.value
            words = f"{result.name}: {result.description}" if result.name else result.description
            yield f"**{_RESULTS[section.kind]}:** {' '.join(words.split())}"
        elif section.kind in _LISTS:
            yield f"**{_LISTS[section.kind]}**"
            is_error = section.kind is _Kind.raises
            yield "\n".join(item(str(x.annotation) if is_error else x.name, x.description) for x in section.value)
        else:
            raise ValueError(f"the API page has no form for a section of kind {section.kind.value!r}, in: {text}")


def describe(name: str, thing: griffe.Object, members: list[str]) -> Iterator[str]:
    is_protocol = thing.is_class and "Protocol" in map(str, thing.bases)
    if not thing.is_attribute and not is_protocol and name not in {*RETURNED, *GIVEN}:
        yield signature(name, thing)
    yield from paragraphs(docstring(thing))
    if properties := [member for member in members if thing[member].is_attribute]:
        yield "**Properties**"
        yield "\n".join(item(member, docstring(thing[member])) for member in properties)
    for method in (member for member in members if member not in properties):
        yield f"#### `{name}.{method}`"
        yield from describe(f"{name}.{method}", thing[method], [])


def link(title: str, text: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    return f"[{text}](#{anchor})"


def page() -> str:
    package = griffe.load("moe_comm", search_paths=[ROOT], allow_inspection=False)
    index = ["| Section | Names |", "|---|---|"]
    body = []
    for title, (guide, _) in SECTIONS.items():
        names = ", ".join(link(name, f"`{name.rpartition('.')[2]}`") for name in entries(title))
        index.append(f"| {link(title, title)} | {names} |")
        body += [f"## {title}", guide]
        for name, members in entries(title).items():
            body += [f"### `{name}`", *describe(name, find(package, name), members)]
    index.append(f"| {link('Commands', 'Commands')} | `moe-comm` |")
    return "\n\n".join([INTRODUCTION.rstrip(), "\n".join(index), *body, COMMANDS])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
