"""The state of the generators that a layer's device draws from."""

import torch
from torch import Tensor


def random_state(device: torch.device) -> list[Tensor]:
    """It is on the host, so reading it never waits for a GPU."""
    own = [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    for own in state[1:]:
        torch.get_device_module(device).set_rng_state(own, device)
