"""The values in a checkpoint that are not tensors."""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch

#: A pickle names a class by its module. These held public classes in earlier releases, which `extra` may have too.
_MOVED = {
    "moe_comm.training.placement": "moe_comm.placement.placement",
    "moe_comm.training.checkpoint_folder": "moe_comm.checkpoint.folder",
    "moe_comm.training.gradients": "moe_comm.distributed.gradients",
    "moe_comm.collectives.cost": "moe_comm.costmodel.alpha_beta",
    "moe_comm.dispatch.dispatcher": "moe_comm.layer.dispatcher",
    "moe_comm.execution.memo": "moe_comm.layer.recompute",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def unpickled(data: bytes) -> Any:
    def on_this_ranks_device(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage

    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    return torch.load(io.BytesIO(data), on_this_ranks_device, module, weights_only=False)
