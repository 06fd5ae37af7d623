"""Experts that stand in for fine-tuned ones in a dry run, which has neither a checkpoint nor PEFT."""

from typing import NamedTuple

import torch
from torch import nn

from ..._util.validation import require_one_of, require_positive_int
from ...experts.modules import Experts
from ...experts.weights import ExpertWeights
from ...kernels.packing import FORMATS, Packings
from ...kernels.quantising import usual_packing


class FineTuning(NamedTuple):
    lora_rank: int | None = None
    expert_format: str | None = None


class FineTunedExperts(Experts):
    """Frozen SwiGLU experts, with LoRA's factors, packed stacks or both. Those have shapes, but no values."""

    def __init__(self, hidden: int, ffn: int, experts: int, fine_tuning: FineTuning) -> None:
        super().__init__(hidden, ffn, experts)
        self.requires_grad_(False)
        rank, format = fine_tuning
        self.packings = None
        if format is not None:
            require_one_of("expert_format", format, FORMATS)
            self.packings = Packings(usual_packing(format, 2 * ffn, hidden), usual_packing(format, hidden, ffn))
            for name, packing in zip(("gate_up_proj", "down_proj"), self.packings, strict=True):
                packed = torch.empty(experts, packing.nbytes, dtype=torch.uint8)
                setattr(self, name, nn.Parameter(packed, requires_grad=False))
        if rank is not None:
            require_positive_int(lora_rank=rank)
        for name, width in {"up_a": hidden, "up_b": 2 * ffn, "down_a": ffn, "down_b": hidden}.items():
            self.register_parameter(name, None if rank is None else nn.Parameter(torch.empty(experts, rank, width)))

    def reset_parameters(self) -> None:
        """A dry run reads no value."""

    def weights(self) -> ExpertWeights:
        factors = {name: getattr(self, name) for name in ("up_a", "up_b", "down_a", "down_b")}
        return super().weights()._replace(**factors)
