"""Gives a waiting backward pass the model's state as its own forward pass left it.

In a plain loop, nothing runs between a micro-batch's two passes. Under accumulation, the loader and the next forward
pass do, and they may set a scale, an adapter or a mode. Whatever they change gets two values, one for each pass.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._compat.tensors import version_of
from ..layer.base import ExpertLayer
from .namespaces import ABSENT, Attribute, Namespace, Search

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


@dataclass
class _Entry:
    """An entry of a namespace that a forward pass or the loader has been seen to change."""

    namespace: Namespace
    key: Any
    for_backward: Any
    for_forward: Any = None
    is_split: bool = False  # Until the two values first differ, each pass sees what the other writes.


class _Scalar:
    """The two values of a tensor with one element, which a loop may fill with each micro-batch's scale."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version, self._hidden = tensor, version_of(tensor), tensor.clone()
        self._is_split = False

    def swap(self, *, after_forward: bool) -> None:
        self._is_split |= after_forward and version_of(self._tensor) != self._version
        self._version = version_of(self._tensor)
        if self._is_split:
            shown = self._tensor.clone()
            self._tensor.data.copy_(self._hidden)  # Going through `data` leaves autograd's count of changes alone.
            self._hidden = shown


class Views:
    """The forward pass's view of a model's state, and the backward pass's. The first is in place at the start.

    Comparing all state at every hand-over would take too long. So the forward pass is watched where a loop changes
    state, which is between calls of the model, and an entry that has changed once is followed from then on.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        search = Search(modules)
        self.tensors = search.tensors
        self._all = search.namespaces
        # These modules are in the middle of a call at a hand-over.
        holders: set[nn.Module] = set()
        for module in reversed(modules):
            if isinstance(module, ExpertLayer) or not holders.isdisjoint(module.children()):
                holders.add(module)
        self._around_layers = [namespace for module, namespace in search.of_module.items() if module in holders]
        losses = [module.router_loss for module in modules if isinstance(module, ExpertLayer)]
        self._scales = [_Entry(Attribute(loss, "scale"), "scale", loss.scale) for loss in losses]
        self._entries = {(entry.namespace, entry.key): entry for entry in self._scales}
        # A backward pass skips a parameter that is frozen at that moment.
        self._parameters = list({p: None for module in modules for p in module.parameters(recurse=False)})
        self._hidden_flags = list(map(_REQUIRES_GRAD, self._parameters))
        held = [*self.tensors, *(buffer for module in modules for buffer in module.buffers(recurse=False))]
        self._small = {each for each in held if type(each) is Tensor and each.numel() == 1 and not each.requires_grad}
        self._scalars: list[_Scalar] = []
        self._watched: list[tuple[Namespace, dict[Any, Any]]] = []
        self._shows_backward = False

    def watch(self, *, everything: bool) -> None:
        """Looks for what the forward pass changes until its view is next hidden: anywhere, or around the layers."""
        if not self._watched:
            self._watched = [(each, each.copy()) for each in (self._all if everything else self._around_layers)]

    def end_forward(self) -> None:
        """Makes the present state that of the backward pass which now waits."""
        self._find_changes()
        for entry in self._entries.values():
            entry.for_backward, entry.is_split = entry.namespace.get(entry.key), False
        copies: dict[Tensor, Tensor] = {}  # A loop may well write each scale into one tensor.
        for entry in self._scales:
            if isinstance(scale := entry.for_backward, Tensor):
                if scale not in copies:
                    copies[scale] = scale.detach().clone()
                entry.for_backward = copies[scale]
        self._hidden_flags = list(map(_REQUIRES_GRAD, self._parameters))
        self._scalars = list(map(_Scalar, self._small))
        self.watch(everything=True)

    def show_backward(self) -> None:
        if self._shows_backward:
            return
        self._find_changes()
        for entry in self._entries.values():
            entry.for_forward = entry.namespace.get(entry.key)
            if entry.for_forward is not entry.for_backward:
                entry.is_split = True
                entry.namespace.set(entry.key, entry.for_backward)
        self._swap_flags_and_scalars()

    def show_forward(self) -> None:
        if not self._shows_backward:
            return
        for entry in self._entries.values():
            entry.for_backward = entry.namespace.get(entry.key)
            if entry.is_split and entry.for_backward is not entry.for_forward:
                entry.namespace.set(entry.key, entry.for_forward)
            entry.for_forward = None
        self._swap_flags_and_scalars()

    def _swap_flags_and_scalars(self) -> None:
        for scalar in self._scalars:
            scalar.swap(after_forward=not self._shows_backward)
        flags = list(map(_REQUIRES_GRAD, self._parameters))
        if flags != self._hidden_flags:
            for parameter, flag in zip(self._parameters, self._hidden_flags, strict=True):
                parameter.requires_grad_(flag)
        self._hidden_flags = flags
        self._shows_backward = not self._shows_backward

    def _find_changes(self) -> None:
        for namespace, before in self._watched:
            now = namespace.copy()
            if now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values())):
                continue
            for key in now.keys() | before.keys():
                old = before.get(key, ABSENT)
                if now.get(key, ABSENT) is not old and (namespace, key) not in self._entries:
                    self._entries[namespace, key] = _Entry(namespace, key, old)
        self._watched = []
