"""Showing a layer's experts whole in the model's state dict.

A distributed save would otherwise take the ranks' parts for copies of one tensor, and keep only one of them.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._compat.state_dicts import is_cut_by_torch
from ..comm.groups import Group
from ..experts.stores.base import ExpertStore
from ..layer.base import ExpertLayer
from .guards import guard_key, guarded, require_all_for_state_dict


def show_whole_in_state_dicts(layer: ExpertLayer) -> None:
    """Hooks the state dicts of a layer that has its layout, and has yet to drop the other ranks' experts."""
    store = layer.store
    store.state_owner.register_state_dict_post_hook(_ShowWhole(layer, may_guard=store.is_on_all_ranks()))
    store.state_owner.register_load_state_dict_pre_hook(_TakeLocal(layer))


def showing_shards(layer: ExpertLayer) -> AbstractContextManager[None]:
    """Has the experts show the parameters that optimizers hold, where FSDP has left gathered copies after a pass."""
    return nullcontext() if layer.order.fsdp is None else layer.order.fsdp.showing_shards()


def stores_by_shard(layers: Iterable[ExpertLayer]) -> dict[Tensor, ExpertStore]:
    """Returns the store for each of the experts' parameters in `layers`, as optimizers hold them."""
    stores: dict[Tensor, ExpertStore] = {}
    for layer in layers:
        with showing_shards(layer):
            stores.update(layer.store.by_parameter().items())
    return stores


@dataclass(eq=False)
class _ShowWhole:
    layer: ExpertLayer
    may_guard: bool  # A guard waits for every rank, so each must have an entry to put one on.

    def __call__(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        stores, group = self.layer.store.by_parameter(), self.layer.layout.hierarchy.flat
        if (needed := self._needed_ranks()) is not None:
            require_all_for_state_dict(needed)
        unconverted = []
        for name, parameter in owner.named_parameters(prefix.removesuffix(".")):
            if parameter in stores and name in state:
                if stores[parameter].converts():
                    state[name] = guarded(stores[parameter].whole(state[name]), group)
                else:
                    unconverted.append(name)
        # The guards count the ranks that arrive, and the ranks' modules may differ in their number of parameters.
        if unconverted and self.may_guard and group.size > 1:
            state[unconverted[0]] = guarded(state[unconverted[0]].detach(), group)
            if not self.layer.store.gives_stacks:
                key = unconverted[0]
                guard_key(key, state[key].shape, self._absent_prefix(owner, prefix), group)

    def _needed_ranks(self) -> Group | None:
        """Returns the ranks without which this one would hang, or would get a dict that looks whole and is not."""
        store = self.layer.store
        if not store.gives_stacks:
            return self.layer.layout.hierarchy.flat
        stores = store.by_parameter().items()
        groups = [owner.converting_group for parameter, owner in stores if owner.whole_is_collective(parameter)]
        return max(groups, key=lambda group: group.size, default=None)

    def _absent_prefix(self, owner: nn.Module, prefix: str) -> str:
        """Returns how the keys begin of an expert in the list of modules that this rank lacks."""
        layout, experts = self.layer.layout, self.layer.store.module
        name = next(name for name, module in owner.named_modules(prefix=prefix.removesuffix(".")) if module is experts)
        absent = min(set(range(layout.num_experts)) - set(layout.local_experts))
        return f"{name}.{absent}.".removeprefix(".")


@dataclass(eq=False)
class _TakeLocal:
    layer: ExpertLayer

    def __call__(self, owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        with showing_shards(self.layer):
            stores = self.layer.store.by_parameter()
            parameters = dict(owner.named_parameters(prefix.removesuffix(".")))
        self.layer.has_loaded_all_experts = True
        for name, parameter in parameters.items():
            if parameter not in stores or name not in state:
                continue
            store, value = stores[parameter], state[name]
            if store.may_be_in_slot_order(value) and not is_cut_by_torch(value):
                if value is parameter:
                    continue
                store.check_order(name, value, parameter)
            if store.is_whole(value, parameter):
                state[name] = store.local(value)
            elif store.converts():
                self.layer.has_loaded_all_experts = False
