"""Lists the MoE layers of the whole job, with those of other ranks' pipeline stages."""

import weakref
from collections import Counter, defaultdict
from typing import NamedTuple

from torch import nn

from ..comm.groups import world_group
from ..comm.topology import Topology
from .discovery import named_layers, parallelism_of, topology_of

#: The number of experts in each layer of one module, by the layer's name.
Sizes = dict[str, int]


class JobLayer(NamedTuple):
    part: int  # the place of its module among those that each of its ranks holds
    ranks: tuple[int, ...]  # all that run it
    name: str
    experts: int


#: What the ranks have told each other, by a rank's first module. It holds as long as that rank's `Sizes` do.
_gathered: weakref.WeakKeyDictionary[nn.Module, tuple[list[Sizes], list[JobLayer]]] = weakref.WeakKeyDictionary()


def sizes_in(module: nn.Module) -> Sizes:
    return {name: layer.num_experts for name, layer in named_layers(module).items()}


def job_layers(parts: list[nn.Module]) -> list[JobLayer]:
    """Returns the same list on every rank, given each one's stages. Every rank calls it.

    It communicates only the first time, and only if the stages have not come from `parallelize`.
    """
    own = list(map(sizes_in, parts))
    known = _known_from_parallelize(parts, own)
    if known is not None:
        return known
    if parts[0] not in _gathered or _gathered[parts[0]][0] != own:
        _gathered[parts[0]] = own, _gather(topology_of(parts), own)
    return _gathered[parts[0]][1]


def _known_from_parallelize(parts: list[nn.Module], own: list[Sizes]) -> list[JobLayer] | None:
    marks = (parallelism_of(module) for part in parts for module in part.modules())
    mark = next(filter(None, marks), None)
    if mark is None or mark.data_parallel == "host":  # A framework does not say whether it has made a pipeline.
        return None
    stage = mark.topology.stage.flat
    found = []
    for number, (part, sizes) in enumerate(zip(parts, own, strict=True)):
        by_stage = {stage.ranks: sizes}
        if stage.size < mark.topology.world_size:
            of_part = parallelism_of(part)
            if of_part is None or of_part.sizes_by_stage is None:
                return None
            by_stage = dict(zip(stage.partition, of_part.sizes_by_stage, strict=True))
            if by_stage[stage.ranks] != sizes:
                return None
        found += [JobLayer(number, ranks, *size) for ranks, theirs in by_stage.items() for size in theirs.items()]
    return found


def _gather(topology: Topology | None, own: list[Sizes]) -> list[JobLayer]:
    first_of_stage = 0 if topology is None else topology.stage.flat.ranks[0]
    holders = defaultdict(list)
    for rank, (stage, by_part) in enumerate(world_group().gather_objects((first_of_stage, own))):
        for number, sizes in enumerate(by_part):
            for name, experts in sizes.items():
                holders[number, stage, name, experts].append(rank)
    return [JobLayer(number, tuple(ranks), name, experts) for (number, _, name, experts), ranks in holders.items()]


def distinct_names(layers: list[JobLayer]) -> list[str]:
    """Returns a name for each layer. If stages use the same names, each gets a number in front."""
    names = [layer.name or "layer" for layer in layers]
    if max(Counter(names).values()) == 1:
        return names
    stages = sorted({(layer.part, layer.ranks) for layer in layers})
    return [f"{stages.index((layer.part, layer.ranks))}.{name}" for layer, name in zip(layers, names, strict=True)]
