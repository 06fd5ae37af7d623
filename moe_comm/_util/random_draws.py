"""Drawing initial values, so that they do not depend on which rank draws what."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Initialiser = Callable[[Tensor], object]


@contextmanager
def own_random_state(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Yields a function that seeds the generators of the host and of `device`. Both are put back afterwards."""

    def reseed(seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every other GPU too.
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield reseed


@torch.no_grad()
def fill_matrix(matrix: Tensor, init: Initialiser | None) -> None:
    """Draws a matrix's initial values by `init`, or else as `nn.Linear` does."""
    if init is None:
        bound = matrix.shape[1] ** -0.5
        matrix.uniform_(-bound, bound)
    elif not matrix.is_meta:
        init(matrix.fill_(torch.nan))
        if matrix.isnan().any():
            raise ValueError(f"an initialiser must fill its whole argument in place, but {init!r} does not")
