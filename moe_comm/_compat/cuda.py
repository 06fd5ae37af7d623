"""Torch's private controls of a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from .lookup import private

stall_gpu = private("torch.cuda:_sleep")
_get_sm_carveout = private("torch._C:_get_sm_carveout_experimental")
_set_sm_carveout = private("torch._C:_set_sm_carveout_experimental")


@contextmanager
def sm_carveout(count: int) -> Iterator[None]:
    """Has `grouped_mm` leave `count` SMs free, unless the user has asked for a number."""
    before = _get_sm_carveout()
    _set_sm_carveout(count if before is None else before)
    try:
        yield
    finally:
        _set_sm_carveout(before)
