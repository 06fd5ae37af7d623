"""The state of the generators that a layer's device draws from."""

import torch
from torch import Tensor


def random_state(device: torch.device) -> list[Tensor]:
    """Returns the state of the CPU's generator and of the device's. Reading them never waits for a GPU."""
    if device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if len(state) > 1:
        torch.get_device_module(device).set_rng_state(state[1], device)
