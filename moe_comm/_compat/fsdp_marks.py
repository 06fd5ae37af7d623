"""The marks that FSDP leaves on modules."""

from torch import nn


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP has been applied to `module` or to a module around it, and was not told to ignore all of it."""
    return vars(module).get("_is_fsdp_managed_module", False)
