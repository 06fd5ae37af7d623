"""What the tests of named_weights and of exports compare with."""

import weakref

import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_comm as mc


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def described(pairs):
    return [(name, tensor.dtype, tensor.shape) for name, tensor in pairs]


def streamed(model, **options):
    """The stream as a dict, checked against its listing, and for what a server expects of each tensor."""
    pairs = list(mc.hf.named_weights(model, **options))
    assert described(mc.hf.named_weights(model, **options, device="meta")) == described(pairs)
    assert len(dict(pairs)) == len(pairs)
    for name, tensor in pairs:
        assert type(tensor) is torch.Tensor, name
        assert tensor.is_contiguous(), name
        assert not tensor.requires_grad, name
        assert tensor.untyped_storage().nbytes() == tensor.nbytes, name
    assert len({tensor.data_ptr() for _, tensor in pairs}) == len(pairs)
    return dict(pairs)


def assert_same_bits(tensors, expected):
    assert sorted(described(tensors.items())) == sorted(described(expected.items()))
    bits = [
        {name: tensor.reshape(-1).view(torch.uint8) for name, tensor in each.items()} for each in (tensors, expected)
    ]
    assert_close(*bits)


class LiveBytes(TorchDispatchMode):
    """Counts the memory of the tensors that are made inside it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self.collectives, self._known = 0, 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back with the local tensors.
        self.collectives += "c10d" in function.namespace and any(
            word in str(function) for word in ("gather", "broadcast")
        )
        self._known.update(self._storages((args, kwargs)))
        result = function(*args, **kwargs or {})
        for storage in self._storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _storages(self, values):
        tensors = (leaf for leaf in tree_leaves(values) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
        return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
