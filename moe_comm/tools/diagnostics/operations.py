"""A log of what runs on the meta device: each operation, the bytes that it would move, and hazards beside NCCL."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat.modes import TorchDispatchMode, written_arguments
from ..._compat.pytree import tree_leaves

_FREE = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "detach", "_unsafe_view", "alias"}
_FILLS = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "new_full", "arange", "scalar_tensor"}
_GEMMS = {"mm": 1, "_grouped_mm": 2}  # launches: one more kernel prepares the groups' pointers
#: These read each input and write each output about once, as pointwise operations do.
_ONE_SWEEP = {
    *("copy_", "_to_copy", "cat", "stack", "constant_pad_nd", "fill_", "masked_fill", "masked_fill_"),
    *("sum", "dot", "all", "any", "aminmax", "count_nonzero", "_assert_async"),
    *("gather", "index", "scatter_", "sort", "searchsorted", "index_copy_"),
}


def _bytes(*values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


class _Kernel(NamedTuple):
    writes: tuple[str, ...]
    traffic: Callable[[dict[str, Any]], int] | None = _bytes  # from its arguments; None for a GEMM


_KERNELS = {
    "router_kernel": _Kernel(("ids", "gates", "counts", "probability_sums", "partitions")),
    "router_backward_kernel": _Kernel(("grad_logits",)),
    "distinct_kernel": _Kernel(("distinct_ids", "gates", "firsts")),
    "balance_kernel": _Kernel(("total_counts", "slopes", "loss")),
    "message_kernel": _Kernel(("out",)),
    "count_kernel": _Kernel(("counts",)),
    "place_kernel": _Kernel(("index", "scatter_index", "offsets", "permuted_gates")),
    "gather_kernel": _Kernel(
        ("out", "out_ids", "out_gates"),
        lambda a: (
            a["rows"] * a["WIDTH"] * a["local"].itemsize + _bytes(a["index"], a["out"], a["out_ids"], a["out_gates"])
        ),
    ),
    "merge_kernel": _Kernel(
        ("out",), lambda a: 2 * len(a["local"] if a["index"] is None else a["index"]) * a["WIDTH"] * a["out"].itemsize
    ),
    "gather_sum_kernel": _Kernel(("out", "gates_out")),
    "activate_kernel": _Kernel(("hidden",)),
    "activate_backward_kernel": _Kernel(("grad_pre", "grad_gates", "hidden")),
    "decode_kernel": _Kernel(("out",)),
    "decode_weights_kernel": _Kernel(("out",)),
    "clear_idle_kernel": _Kernel(("gradients",), lambda a: _bytes(a["offsets"])),
    "gemm_kernel": _Kernel(("out", "hidden", "gate_parts"), None),
    "weight_gradient_kernel": _Kernel(("total", "out"), None),
}


class Operation(NamedTuple):
    name: str
    kind: str  # "GEMM", "collective", "host copy" or "other"
    size: int = 0  # the bytes that a collective sends, or that another operation moves in memory
    launches: int = 1


class _Region:
    """The range of bytes that a tensor spans. A region does not keep the memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self.start = int(tensor.storage_offset()) * tensor.itemsize
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.end = self.start + (last + 1) * tensor.itemsize if tensor.numel() > 0 else self.start

    def meets(self, other: "_Region") -> bool:
        return self.storage() is other.storage() and max(self.start, other.start) < min(self.end, other.end)


class OperationLog(TorchDispatchMode):
    """`on_read` gives the values of what is copied to the host. An operation of unknown traffic raises."""

    def __init__(self, on_read: Callable[[], Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.hazards: list[str] = []
        self._on_read = on_read
        self._in_flight: list[tuple[_Region, _Region]] = []  # incoming and outgoing
        self._latest_pack: tuple[int, _Region, int] | None = None  # its place in `operations`, its result, its rows

    @contextmanager
    def recording(self) -> Iterator[None]:
        from ...kernels.triton_kernels.launching import listeners

        listeners.append(self._launched)
        try:
            with self, mock.patch.object(dist, "all_to_all_single", self._all_to_all):
                yield
        finally:
            listeners.remove(self._launched)
        self.hazards += ["an exchange is never waited for"] * len(self._in_flight)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "copy_" and args[0].is_cpu and args[1].is_meta:
            self._note(Operation(name, "host copy"), [args[1]], [])
            return args[0].copy_(self._on_read())
        result = operation(*args, **kwargs)
        inputs, outputs = (_on_device(values) for values in ((args, kwargs), result))
        if operation.is_view or name in _FREE or not (outputs or (inputs and result is None)):
            return result
        if name in _GEMMS:
            entry = Operation(name, "GEMM", launches=_GEMMS[name])
        elif name in _FILLS:
            entry = Operation(name, "other", _bytes(outputs))
        elif name in _ONE_SWEEP or torch.Tag.pointwise in operation.tags:
            read = inputs[1:] if name == "copy_" else inputs  # A copy does not read its destination.
            entry = Operation(name, "other", _bytes(read, outputs))
        else:
            raise ValueError(f"the memory traffic of {operation} is not known: add it to {__name__}")
        self._note(entry, inputs, _on_device(written_arguments(operation, args, kwargs)))
        return result

    def _launched(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        name = kernel.__name__
        if name not in _KERNELS:
            raise ValueError(f"the memory traffic of {name} is not known: add it to {__name__}")
        writes, traffic = _KERNELS[name]
        if programs:
            entry = Operation(name, "GEMM") if traffic is None else Operation(name, "other", traffic(arguments))
            self._note(entry, _on_device(arguments), _on_device([arguments[written] for written in writes]))
            if name == "gather_kernel" and not arguments["CLEARS_PADDING"]:
                self._latest_pack = len(self.operations) - 1, _Region(arguments["out"]), arguments["rows"]

    def _discount_unsent_rows(self, outgoing: Tensor) -> None:
        """A pack that runs before the counts are known has room for any routing, but moves only the rows that leave."""
        if self._latest_pack is not None and self._latest_pack[1].meets(_Region(outgoing)):
            place, _, rows = self._latest_pack
            pack = self.operations[place]
            self.operations[place] = pack._replace(size=pack.size * len(outgoing) // rows)
        self._latest_pack = None

    def _all_to_all(self, incoming: Tensor, outgoing: Tensor, *_: Any) -> Any:
        self._discount_unsent_rows(outgoing)
        self._note(Operation("all_to_all", "collective", outgoing.nbytes), [outgoing], [incoming])
        buffers = _Region(incoming), _Region(outgoing)
        self._in_flight.append(buffers)

        def wait() -> None:
            self._in_flight.remove(buffers)
            if any(region.storage() is None for region in buffers):
                self.hazards.append("a buffer is freed while its exchange is in flight")

        return SimpleNamespace(wait=wait)

    def _note(self, operation: Operation, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        self.operations.append(operation)
        read, written = list(map(_Region, reads)), list(map(_Region, writes))
        for incoming, outgoing in self._in_flight:
            if any(map(incoming.meets, read + written)):
                self.hazards.append(f"{operation.name} uses rows that are still arriving")
            if any(map(outgoing.meets, written)):
                self.hazards.append(f"{operation.name} overwrites rows that are still leaving")


def _on_device(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta and leaf.numel()]
