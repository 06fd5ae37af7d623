"""Finding what a value holds, however deep in containers and objects that lies."""

import os
import pickle
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn


class Contents(pickle.Pickler):
    """The tensors, arrays and dicts that a pickle of `value` would hold. No tensor's data is read."""

    def __init__(self, value: object) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.dicts: list[dict] = []
        # The caller's own pickling reports a value that cannot be pickled, unless it uses a pickler that can.
        with open(os.devnull, "wb") as nowhere, suppress(Exception):
            super().__init__(nowhere, pickle.HIGHEST_PROTOCOL)
            self.dump(value)

    def persistent_id(self, value: object) -> bool | None:
        """Notes `value`. Pickle does not look inside one for which this returns anything."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif not torch.is_storage(value):
            if isinstance(value, dict):
                self.dicts.append(value)
            elif isinstance(value, nn.Module):  # Pickle may fail before it reaches these, as it does under FSDP.
                self.tensors += value.parameters()
            return None
        return True
