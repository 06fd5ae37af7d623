"""PEFT's wrapper of a stack of experts, changed so that it leaves the arithmetic to the layer's store."""

import warnings
from typing import Any, cast

from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ..comm.failures import raising_together
from ..experts.stores.lora import PROJECTIONS, LoraStore, keep_local_matrices
from ..layer.base import ExpertLayer
from .peft_loading import watch_peft_loads

#: The others read a matrix `weight`, which experts do not have.
_INITIALISATIONS = (True, False, "gaussian", "eva")


class ParamWrapper(lora.ParamWrapper):
    """Keeps the adapters of one stack. PEFT knows its wrappers by the name of their class, so this has the same."""

    @property
    def layer(self) -> ExpertLayer:
        return cast(ExpertLayer, self.get_base_layer().moe_comm)

    @property
    def _store(self) -> LoraStore:
        return LoraStore(self.layer, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_peft_loads()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError("LoRA on the experts takes no adapter_names: choose the adapters with set_adapter")
        if self.disable_adapters and self.merged:
            self.unmerge()
        return self.base_layer(x, *args, **kwargs)

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any) -> None:
        """Draws an adapter for all experts, as in one process, and keeps this rank's."""
        layer, stack = self.layer, self.get_param()
        vars(stack).pop("ds_shape", None)
        layer.store_type(layer, self.get_base_layer()).of(stack).check_new_adapter()
        initialisation = config.init_lora_weights
        if (initialisation.lower() if isinstance(initialisation, str) else initialisation) not in _INITIALISATIONS:
            raise ValueError(
                f"init_lora_weights={initialisation!r} does not work on stacked experts: use True or 'gaussian'"
            )
        self.num_experts = layer.num_experts
        try:
            super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)
            if layer.spread_over is not None:
                keep_local_matrices(layer, self, adapter_name)
        finally:
            self.follow_layout()

    def follow_layout(self) -> None:
        layer = self.layer
        self.num_experts = layer.num_experts if layer.spread_over is None else layer.layout.held_experts
        # PEFT takes a single expert for a plain Linear, whose matrix may lie the other way round.
        is_transposed = getattr(self.get_base_layer(), "is_transposed", False)
        self.fan_in_fan_out = self.num_experts == 1 and is_transposed  # type: ignore[assignment]

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Adds adapters to the stack. A packed stack would round most of them away, so it only notes them."""
        adapters = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.r]
        if not adapters:
            return
        layer, store = self.layer, self._store
        if safe_merge:
            ranks = layer.layout.hierarchy.flat if layer.spread_over is None else layer.spread_over.stage.flat
            with raising_together(ranks, ValueError):
                if not store.sum_is_finite(self, adapters):
                    raise ValueError(f"{layer.layout.name}: merging {adapters} would leave NaNs or infinities")
        if layer.packings is None:
            store.add_adapters(self, adapters)
        self.merged_adapters = [*self.merged_adapters, *adapters]

    def add_merged_to_stack(self) -> None:
        """Adds the adapters that `merge` has only noted, once the packed stack has been decoded."""
        if self.merged:
            self._store.add_adapters(self, self.merged_adapters)

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("no adapter is merged into these experts, so there is nothing to unmerge", stacklevel=2)
            return
        if self.layer.packings is None:
            self._store.add_adapters(self, self.merged_adapters, sign=-1)
        self.merged_adapters = []


def adopt(wrapper: Any, experts: Any, layer: ExpertLayer) -> None:
    """Makes a wrapper that PEFT has begun to build one of ours, and shows it the shape of the whole stack."""
    if type(wrapper) is not lora.ParamWrapper:
        raise TypeError(f"{type(wrapper).__name__} cannot adapt the experts: use LoraConfig's target_parameters")
    wrapper.__class__ = ParamWrapper
    watch_peft_loads()
    stack = getattr(experts, wrapper.parameter_name)
    matrix = stack.shape[1:]
    if layer.packings is not None:
        packing = getattr(layer.packings, PROJECTIONS[wrapper.parameter_name])
        matrix = (packing.columns, packing.rows) if layer.is_transposed else (packing.rows, packing.columns)
    stack.ds_shape = (layer.num_experts, *matrix)  # PEFT looks here for the shape of a sharded weight.
