"""Expert parallelism for transformers models."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ImportError("moe_comm.hf needs transformers: install moe_comm with its [transformers] extra")

from .backend import ep_implementation
from .conversion import convert
from .loading import from_pretrained
from .saving import export, save_pretrained
from .stream.public import named_weights
from .stream.survival import Survival
from .trainer import ExpertParallelMixin, Trainer
from .upcycling import upcycle

__all__ = [
    "ExpertParallelMixin",
    "Survival",
    "Trainer",
    "convert",
    "ep_implementation",
    "export",
    "from_pretrained",
    "named_weights",
    "save_pretrained",
    "upcycle",
]
