"""Parsed options as torch's dtypes, and as the layer's shape and settings."""

import argparse
import dataclasses

import torch

from .._util.option_values import DTYPES as DTYPE_NAMES
from .._util.option_values import WIRE_DTYPES as WIRE_DTYPE_NAMES
from ..dispatch.config import DispatchConfig
from ..pricing.presets import PRESETS, Shape
from .common import given

DTYPES = {short: getattr(torch, name) for short, name in DTYPE_NAMES.items()}
WIRE_DTYPES = {short: getattr(torch, name) for short, name in WIRE_DTYPE_NAMES.items()}


def shape_and_dtype(options: argparse.Namespace, *, on_gpu: bool) -> tuple[Shape, torch.dtype]:
    preset, dtype = ("fine-grained", "bf16") if on_gpu else ("small", "fp32")
    shape = PRESETS[options.preset or preset]._replace(**given(options, *Shape._fields))
    return shape, DTYPES[options.dtype or dtype]


def dispatch_config(options: argparse.Namespace) -> DispatchConfig:
    names = [field.name for field in dataclasses.fields(DispatchConfig) if field.name != "transport"]
    settings = {name: getattr(options, name) for name in names}
    return DispatchConfig(**{**settings, "wire_dtype": WIRE_DTYPES.get(options.wire_dtype)})
