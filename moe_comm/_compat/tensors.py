"""Torch's private operations on tensors."""

from torch import Tensor

from .lookup import private

assert_async = private("torch:_assert_async")
foreach_norm = private("torch:_foreach_norm")
foreach_mul_ = private("torch:_foreach_mul_")
muon_step = private("torch.optim._muon:muon")
FakeTensor = private("torch._subclasses:FakeTensor")
_version_of = private("torch:Tensor._version.__get__")


def version_of(tensor: Tensor) -> int:
    """Returns a number that grows with each change in place. It is 0 for a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else _version_of(tensor)
