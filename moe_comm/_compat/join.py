"""The settings that torch's `Join` context leaves on a DDP wrapper."""

from torch.nn.parallel import DistributedDataParallel

from .lookup import require


def waits_in_join(ddp: DistributedDataParallel) -> bool:
    """Returns whether a rank that runs out of data would stand in for `ddp`, and not raise."""
    require("torch", ddp, "_join_config")
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def stop_joining(ddp: DistributedDataParallel) -> None:
    """Undoes what a `Join` that was never entered has done to `ddp`."""
    ddp._join_config = ddp._join_config._replace(enable=False)
