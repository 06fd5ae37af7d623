"""Gives TRL's trainers whole weights to send to vLLM, and refuses the paths on which they would send one rank's."""

from typing import Any

from torch import nn

from .._compat import trl
from .._compat.trl import AsyncTrainerOverrides, NamedWeights
from ..parallel.discovery import expert_parameters
from .stream.public import named_weights


class WeightSync(AsyncTrainerOverrides):
    """The part of the mixin that takes over the objects by which TRL sends weights, as the trainer sets them."""

    model: nn.Module

    def _weights_for_server(self, device: str | None = None) -> NamedWeights:
        # The server casts what it gets, so the model's own dtype loses nothing whichever dtype the server has.
        return named_weights(self.model, dtype="model", device=device)

    @property
    def vllm_generation(self) -> Any:
        """TRL's connection to a vLLM server or to a colocated engine. It sends what `named_weights` gives."""
        return self._generation

    @vllm_generation.setter
    def vllm_generation(self, generation: Any) -> None:
        if generation is not None:
            trl.read_weights_from(generation, self._weights_for_server)
        self._generation = generation

    @property
    def weight_transfer(self) -> Any:
        """The connection of TRL's asynchronous trainers, which only the first rank has."""
        return self._transfer

    @weight_transfer.setter
    def weight_transfer(self, transfer: Any) -> None:
        if transfer is not None:
            trl.announce_weights(transfer, self._weights_for_server(device="meta"))
        self._transfer = transfer

    def _check_weight_sync(self, args: Any, *, updates_biases: bool) -> None:
        """Raises if the trainer would leave a server with other weights than its own."""
        name = type(self).__name__
        if hasattr(self, "_transfer"):
            trl.require_overridden(self, AsyncTrainerOverrides)
        elif getattr(args, "use_vllm", False) and not hasattr(self, "_generation"):
            raise ValueError(
                f"{name} sends weights to vLLM in a way that moe_comm does not know, and would send one rank's "
                "experts: set use_vllm=False, or send what moe_comm.hf.named_weights gives"
            )
        trains_experts = any(parameter.requires_grad for parameter in expert_parameters(self.model))
        if trl.sends_adapters_alone(self) and (trains_experts or updates_biases):
            raise ValueError(
                f"{name} would send the server only an adapter for the dense layers, but the experts or the routers' "
                "biases change too: start the server without --enable-lora, so that it is sent the merged weights"
            )
