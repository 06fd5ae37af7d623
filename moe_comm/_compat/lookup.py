"""Finds a private name of torch, or raises an error that names it."""

import pkgutil
from typing import Any

import torch


def private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"moe_comm needs {name.replace(':', '.')}, which torch {torch.__version__} does not have: "
            "upgrade moe_comm, or install torch 2.13"
        ) from error
