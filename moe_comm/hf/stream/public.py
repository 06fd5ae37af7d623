"""Handing a model's weights to a server, with no disk."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ...parallel.discovery import Model
from ..exporting import Rename
from .dtypes import Dtype
from .stream import Stream
from .weights import Destination


def named_weights(
    model: Model,
    *,
    dtype: Dtype = None,
    expert_format: str | None = None,
    device: torch.device | str | None = None,
    first_rank_only: bool = False,
    config: PreTrainedConfig | None = None,
    rename: Rename | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yields `(name, whole tensor)` as in the model's published files, with adapters merged. Every rank iterates.

    The model is left as it was. Each tensor is a contiguous copy that you may keep. If you keep none, a rank holds at
    most two layers' experts beside the model. A dense tensor that is larger than that comes by itself.

    Args:
        model: A transformers or PEFT model under any layout, or a list of the pipeline stages that this rank holds.
        dtype: The tensors' dtype. By default, it is that of the files that the model was loaded from. With `"model"`,
            nothing is cast. What a family keeps in fp32, such as its routers' biases, stays so.
        expert_format: By default, the tensors are floats, even if the model's experts are packed. With `"stored"`, they
            are packed as the source's are, or as the experts were when they loaded. With `"fp8"`, `"mxfp4"`, `"int4"`
            or `"nvfp4"`, the experts are packed so. Both need a model from `from_pretrained`.
        device: Where the tensors go. By default, it is this rank's device. With `"meta"`, the same names, dtypes and
            shapes come in the same order, without values or communication, so one rank may list them alone. Only
            pipeline stages must list together.
        first_rank_only: If true, only rank 0 receives the tensors. The other ranks still iterate, and get none.
        config, rename: For a model that you built on `MoE`, as for `export`.

    Raises:
        ValueError: If an active adapter cannot be merged, or no family can express a model that was built on `MoE`.
        TypeError: If the model is not from transformers, and there is no `config`.
        RuntimeError: If another rank does not iterate, or has stopped early and gone on.
    """
    stream = Stream(model, dtype=dtype, expert_format=expert_format, config=config, rename=rename)
    to = Destination(stream.device if device is None else torch.device(device), 0 if first_rank_only else None)
    if to.device.type == "meta":
        return stream.listed()
    stream.require_values()
    return _read(stream, to, f"named_weights({dtype=}, {expert_format=}, {first_rank_only=})")


def _read(stream: Stream, to: Destination, call: str) -> Iterator[tuple[str, Tensor]]:
    stream.meet(f"the start of {call}")
    stream.agree_on_source()
    for number, part in enumerate(stream.parts):
        stream.meet(f"part {number} of {call}")
        yield from itertools.starmap(_in_own_memory, stream.read(part, to))


def _in_own_memory(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """A view would keep its whole stack alive, and pickling or sharing it would send all of that."""
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
    return name, tensor.clone() if is_view else tensor
