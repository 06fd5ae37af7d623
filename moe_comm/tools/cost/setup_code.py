"""The printed code's topology, dispatch options and placement.

The links and the placement are written out in the code, so that it needs no other file on any node.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator

from ...links import Link, LinkProfile
from ...pricing.model import Architecture
from .program import ExpertMaps, Program, call, literal


def setup_lines(program: Program) -> Iterator[str]:
    yield "if torch.cuda.is_available():"
    yield '    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
    yield "torch.distributed.init_process_group()"
    yield from _topology(program)
    if program.dispatch:
        yield from call(
            "dispatch = mc.DispatchConfig(", [f"{key}={value!r}" for key, value in program.dispatch.items()]
        )
    if program.placement:
        yield from _placement(program)


def _topology(program: Program) -> Iterator[str]:
    layout, profile = program.layout, program.stage.job.cluster.profile
    links = ""
    if profile is not None:
        links = ", links=links"
        yield from call("links = mc.LinkProfile(", list(_link_arguments(profile)))
    if layout.tensor == layout.pipeline == 1:
        yield f"topology = mc.Topology(expert_parallel={layout.expert}{links})"
        return
    sharing = max(layout.expert // layout.tensor, 1)  # So many data-parallel ranks share one copy of the experts.
    sizes = {"pp": layout.pipeline, "dp": layout.data // sharing, "ep": sharing, "tp": layout.tensor}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "dp"}
    along = [name for name in ("ep", "tp") if name in sizes and layout.expert > 1]
    roles = "".join(f', {role}="{name}"' for role, name in (("pipeline", "pp"), ("tensor", "tp")) if name in sizes)
    yield 'device_type = "cuda" if torch.cuda.is_available() else "cpu"'
    yield f"mesh = init_device_mesh(device_type, {tuple(sizes.values())}, mesh_dim_names={_tuple(sizes)})"
    yield f"topology = mc.Topology.from_mesh(mesh, expert={_tuple(along)}{roles}{links})"


def _tuple(names: Iterable[str]) -> str:
    return str(tuple(names)).replace("'", '"')


def _link_arguments(profile: LinkProfile) -> Iterator[str]:
    for field in dataclasses.fields(profile):
        value = getattr(profile, field.name)
        if isinstance(value, Link):
            yield f"{field.name}=mc.links.Link(latency={_number(value.latency)}, bandwidth={_number(value.bandwidth)})"
        elif value != field.default:
            yield f"{field.name}={literal(value) if isinstance(value, str) else ascii(value)}"


def _number(value: float) -> str:
    """Writes a round number briefly, and any other exactly."""
    return f"{value:g}" if float(f"{value:g}") == value else repr(float(value))


def _placement(program: Program) -> Iterator[str]:
    maps = program.placement if program.source is None else _by_module(program.placement, program.architecture)
    yield "experts_by_rank = {"
    for name, expert_map in maps.items():
        yield f"    {literal(name)}: {json.dumps([list(map(int, held)) for held in expert_map])},"
    yield "}"
    if program.layout.pipeline == 1:
        yield "placement = mc.Placement(experts_by_rank)"


def _by_module(maps: ExpertMaps, architecture: Architecture) -> ExpertMaps:
    """Renames the layers as the code's model has them. A server's trace, or a wrapped model's, has other names."""
    modules = architecture.expert_modules
    renamed = {}
    for name, expert_map in maps.items():
        same = [module for module in modules if f".{name}".endswith(f".{module}")]
        same = same or [module for module in modules if _layer_number(module) == _layer_number(name)]
        if len(same) != 1 or same[0] in renamed:
            raise ValueError(
                f"the trace's layer {name!r} is not one of the MoE layers of this {architecture.model_class}, so its "
                "placement cannot be used: give the --model that was recorded"
            )
        renamed[same[0]] = expert_map
    return renamed


def _layer_number(name: str) -> list[str]:
    return re.findall(r"\b\d+\b", name)[-1:]
