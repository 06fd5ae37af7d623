"""The back end's own collectives."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from ..comm.groups import Group
from ..comm.names import all_gather_single, reduce_scatter_single
from .call import Call

_OPS = {"sum": dist.ReduceOp.SUM, "avg": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


def start_native(call: Call, flat: Tensor, group: Group) -> Callable[[], Tensor]:
    """Launches the collective, and returns the function that waits for it and gives its result."""
    name = call.collective
    op = _OPS[call.op]
    process_group = group.process_group
    if call.op == "avg" and group.uses_gloo:  # Dividing first keeps fp16 from overflowing. NCCL's AVG does so too.
        flat = flat / group.size if name == "reduce_scatter" else flat.div_(group.size)
    elif call.op == "avg":
        op = dist.ReduceOp.AVG
    result = flat
    if name == "broadcast":
        work = dist.broadcast(flat, group=process_group, group_src=call.root, async_op=True)
    elif name == "reduce":
        work = dist.reduce(flat, op=op, group=process_group, group_dst=call.root, async_op=True)
    elif name == "all_reduce":
        work = dist.all_reduce(flat, op, process_group, async_op=True)
    elif name == "all_gather":
        result = flat.new_empty(len(flat) * group.size)
        work = all_gather_single(result, flat, process_group, async_op=True)
    elif name == "reduce_scatter":
        result = flat.new_empty(len(flat) // group.size)
        work = reduce_scatter_single(result, flat, op, process_group, async_op=True)
    else:
        result = flat.new_empty(len(flat))
        work = dist.all_to_all_single(result, flat, group=process_group, async_op=True)

    def finish(keep_alive: Tensor = flat) -> Tensor:  # The default holds the input until the work is done.
        work.wait()
        return result

    return finish
