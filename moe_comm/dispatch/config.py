"""The dispatch options."""

import inspect
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from .._util.option_values import GEMMS
from .._util.validation import require_one_of, require_positive_int
from ..kernels.gemms import Gemms, require_gemms
from .transport import Transport


@dataclass(frozen=True, kw_only=True)
class DispatchConfig:
    """The options of dispatch and combine. Only `capacity_factor` and `wire_dtype` change results beyond rounding.

    For `hierarchical`, `chunks`, `kernels`, `gemm` and `rebalance`, `None` lets the library choose.

    Args:
        capacity_factor: An expert takes at most `ceil(capacity_factor * tokens * top_k / num_experts)` of
            each rank's tokens, and drops those with the smallest weights. `None` is dropless.
        padded: Sends equal splits that are sized for the worst case, in place of exact splits.
        max_tokens: The most tokens that a rank may pass in one call. It needs `padded`, and makes all shapes static, so
            that nothing is read back from the device.
        hierarchical: Sends a token once to each node, which then passes it on to its ranks. If false, a token goes
            straight to each rank.
        wire_dtype: The dtype in which tokens travel. `torch.bfloat16` applies in both directions. With
            `torch.float8_e4m3fn`, FP8 travels to the experts and bf16 travels back.
        chunks: The number of parts that a batch is split into, so that one travels while another is computed.
        kernels: Forces the `"torch"`, `"cpp"` or `"triton"` kernels.
        max_rows: The most rows (pairs of a token and an expert) that a rank's experts work on at once. A call with more
            rows runs in several rounds, which are recomputed in the backward pass.
        gemm: On a GPU, forces the `"fused"` Triton GEMMs, or `"grouped_mm"` wherever torch has a kernel for it.
            On any device, it may also be a `Gemms` object of your own.
        rebalance: Whether busy ranks lend copies of hot experts to idle ranks, for one call at a time. `None` lends
            when that is predicted to save time, `True` lends whatever it costs, and `False` never lends.
        max_borrowed: The most copies of experts that a rank borrows in a call, and the most that it lends.
        transport: A subclass of `Transport`, which then moves the rows between ranks in place of the built-in
            all-to-all.

    Raises:
        ValueError: If a value is out of range, if `max_tokens` is given without `padded` or with `rebalance=True`, or
            if an option needs what the `transport` does not support.
        TypeError: If `transport` is not a complete subclass of `Transport`, or `gemm` is neither a name nor a
            complete `Gemms` object.
    """

    capacity_factor: float | None = None
    padded: bool = False
    max_tokens: int | None = None
    hierarchical: bool | None = None
    wire_dtype: torch.dtype | None = None
    chunks: int | None = None
    kernels: str | None = None
    max_rows: int | None = None
    gemm: str | Gemms | None = None
    rebalance: bool | None = None
    max_borrowed: int | None = None
    transport: type[Transport] | None = None

    def __post_init__(self) -> None:
        factor = self.capacity_factor
        is_number = isinstance(factor, Real) and not isinstance(factor, bool)
        if factor is not None and not (is_number and 0 < factor < math.inf):
            raise ValueError(
                f"capacity_factor must be a finite number above 0, not {factor!r}: use None for dropless routing"
            )
        if factor is not None:
            object.__setattr__(self, "capacity_factor", float(factor))
        for name in ("max_tokens", "chunks", "max_rows", "max_borrowed"):
            if getattr(self, name) is not None:
                require_positive_int(**{name: getattr(self, name)})
                object.__setattr__(self, name, int(getattr(self, name)))
        require_one_of("padded", self.padded, (False, True))
        require_one_of("hierarchical", self.hierarchical, (None, False, True))
        require_one_of("rebalance", self.rebalance, (None, False, True))
        require_one_of("wire_dtype", self.wire_dtype, (None, torch.bfloat16, torch.float8_e4m3fn))
        require_one_of("kernels", self.kernels, (None, "torch", "cpp", "triton"))
        if self.gemm is None or isinstance(self.gemm, str):
            require_one_of("gemm", self.gemm, (None, *GEMMS))
        else:
            require_gemms(self.gemm)
        if self.gemm == "fused" and self.kernels not in (None, "triton"):
            raise ValueError(f"gemm='fused' is in Triton, but kernels={self.kernels!r}: leave one of them out")
        if self.max_tokens is not None and not self.padded:
            raise ValueError(
                f"max_tokens={self.max_tokens} sizes padded buffers: set padded=True, or leave max_tokens out"
            )
        if self.max_tokens is not None and self.rebalance:
            raise ValueError(
                "rebalance=True needs the loads on the host, but with max_tokens nothing is read from the device: "
                "leave one of them out"
            )
        if self.transport is not None:
            self._check_transport(self.transport)

    def _check_transport(self, transport: type[Transport]) -> None:
        if not (inspect.isclass(transport) and issubclass(transport, Transport)):
            raise TypeError(
                f"transport must be a subclass of moe_comm.Transport, not {transport!r}: pass the class itself, "
                "since each layer makes an instance of its own"
            )
        if inspect.isabstract(transport):
            raise TypeError(f"the transport {transport.__name__} lacks {sorted(transport.__abstractmethods__)}")
        asked_for = {
            "supports_chunks": ("chunks", self.chunks not in (None, 1)),
            "supports_lending": ("rebalance", self.rebalance is True),
            "supports_padding": ("padded", self.padded),
            "supports_wire_dtype": ("wire_dtype", self.wire_dtype is not None),
        }
        for capability, (option, is_asked_for) in asked_for.items():
            if is_asked_for and not getattr(transport, capability):
                raise ValueError(
                    f"{option}={getattr(self, option)} needs a transport with {capability} = True, which "
                    f"{transport.__name__} is not: leave one of them out"
                )
        if self.hierarchical:
            raise ValueError("hierarchical=True is an option of the built-in transport: leave it or transport out")

    @property
    def row_alignment(self) -> int:
        """Each expert's rows start at a multiple of this number."""
        return 1 if self.gemm is None or isinstance(self.gemm, str) else self.gemm.row_alignment

    @property
    def has_plug_ins(self) -> bool:
        """Whether the options hold the user's own code, which a compiled graph cannot contain."""
        return self.transport is not None or not isinstance(self.gemm, str | None)

    def settings(self) -> dict[str, Any]:
        """The options as values that ranks can compare and files can hold. A plug-in is given by its class's name."""
        settings = dict(vars(self))
        if not isinstance(self.gemm, str | None):
            settings["gemm"] = type(self.gemm).__name__
        if self.transport is not None:
            settings["transport"] = self.transport.__name__
        return settings
