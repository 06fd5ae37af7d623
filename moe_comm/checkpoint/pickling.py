"""The values in a checkpoint that are not tensors."""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

#: A pickle names a class by its module. These held public classes in earlier releases, which `extra` may have too.
_MOVED = {
    "moe_comm.training.placement": "moe_comm.dispatch.placement.placement",
    "moe_comm.training.checkpoint_folder": "moe_comm.checkpoint.errors",
    "moe_comm.training.gradients": "moe_comm.parallel.gradients",
    "moe_comm.collectives.cost": "moe_comm.pricing.alpha_beta",
    "moe_comm.dispatch.dispatcher": "moe_comm.layer.dispatcher",
    "moe_comm.execution.memo": "moe_comm.layer.recompute",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            raise pickle.PicklingError(
                "a sharded tensor inside an object cannot be saved whole: give the object a state_dict and a "
                "load_state_dict, or keep the tensor in a dict or a list"
            )
        return NotImplemented


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, SimpleNamespace(__name__=__name__, Pickler=_Pickler))
    return buffer.getvalue()


def unpickled(data: bytes) -> Any:
    def on_this_ranks_device(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage

    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    return torch.load(io.BytesIO(data), on_this_ranks_device, module, weights_only=False)
