"""Finding the layer of a model that a placement means, if its trace was recorded under other names."""

from collections.abc import Collection

#: Servers, Megatron-Core and models that are not converted name a layer after one of these modules.
_PARTS_OF_A_LAYER = ("experts", "router", "gate")
_MOST_LISTED = 4


def find_layer(name: str, layers: Collection[str]) -> str:
    """Returns the one of `layers` that `name` stands for, and raises `ValueError` unless there is exactly one.

    Wrappers such as PEFT's put words in front of a name. Other programs have words of their own, but number the layers
    alike.
    """
    if name in layers:
        return name
    found = [layer for layer in layers if layer.endswith(f".{name}") or name.endswith(f".{layer}")]
    if not found and name.rpartition(".")[2] in _PARTS_OF_A_LAYER and _numbers(name):
        found = [layer for layer in layers if _numbers(layer) == _numbers(name)]
    if not found:
        raise ValueError(f"the placement has the layer {name!r}, but the model's are {_listed(layers)}")
    if len(found) > 1:
        raise ValueError(
            f"the placement's layer {name!r} could be any of {_listed(found)}: write the whole name in the placement"
        )
    return found[0]


def _numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdigit()]


def _listed(layers: Collection[str]) -> str:
    names = list(layers)
    if len(names) <= _MOST_LISTED:
        return str(names)
    return f"the {len(names)} from {names[0]!r} to {names[-1]!r}"
