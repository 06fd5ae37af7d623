"""The release of torchtitan that the back end is written for. Each release has moved or reshaped its MoE modules."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .lookup import KNOWN_RELEASES

RELEASE = KNOWN_RELEASES["torchtitan"]


@contextmanager
def importing_torchtitan() -> Iterator[None]:
    """Refuses any other release, and names the right one if an import in this context fails."""
    try:
        installed = importlib.metadata.version("torchtitan")
    except importlib.metadata.PackageNotFoundError:  # It may be run from a clone, which only the imports can judge.
        installed = None
    if installed is not None and not installed.startswith(f"{RELEASE}."):
        raise ImportError(
            f"moe_comm's back end needs torchtitan {RELEASE}, not {installed}: pip install 'torchtitan=={RELEASE}.*'"
        )
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"moe_comm's back end needs torchtitan {RELEASE} and a torch that it runs on, such as "
            f"{KNOWN_RELEASES['torch']}. With torch {torch.__version__}, importing it failed: {error}"
        ) from error
