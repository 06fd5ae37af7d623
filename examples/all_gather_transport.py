"""A transport of your own: every rank gathers all tokens, and the results come back by reduce-scatter.

It sends each token to every rank, and so needs no packing. That costs few extra bytes where `top_k` is near the number
of ranks. The script runs one layer with this transport and with the built-in one, and compares them:

    torchrun --standalone --nproc-per-node 2 examples/all_gather_transport.py
"""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import moe_comm as mc
from moe_comm.transports import Batch, Delivery, ExpertResults, Network, Transfer


class Handle(NamedTuple):
    rows_per_rank: int  # Every rank pads its tokens to this number, as an all-gather needs equal parts.


class AllGatherTransport(mc.Transport):
    # It keeps nothing between transfers, and never looks at the ids or the counts, so all of these come for free.
    supports_chunks = True
    supports_lending = True
    supports_padding = True

    def prepare(self, network: Network, batch: Batch) -> list[Handle]:
        return [Handle(chunk.most_tokens) for chunk in batch.chunks]

    def dispatch(
        self, network: Network, handle: Handle, tokens: Tensor, ids: Tensor, gates: Tensor
    ) -> Transfer[Delivery]:
        parts = [padded(tokens, handle, 0), padded(ids, handle, -1), padded(gates, handle, 0)]
        all_tokens, all_ids, all_gates = yield from gather(network, parts)
        return Delivery(all_tokens, all_ids, all_gates, handle)

    def combine(self, network: Network, handle: Handle, results: ExpertResults, out: Tensor) -> Transfer[None]:
        sums = out.new_empty(results.count, out.shape[1])
        results.sum_into(sums)
        yield from sum_over_ranks(network, handle, [sums], [out])

    def combine_backward(self, network: Network, handle: Handle, grad: Tensor) -> Transfer[Tensor]:
        (all_grads,) = yield from gather(network, [padded(grad, handle, 0)])
        return all_grads

    def dispatch_backward(
        self,
        network: Network,
        handle: Handle,
        grads: ExpertResults,
        out_tokens: Tensor | None,
        out_gates: Tensor | None,
    ) -> Transfer[None]:
        outs = [out_tokens, out_gates]
        sums = [None if out is None else out.new_empty(grads.count, out.shape[1]) for out in outs]
        grads.sum_into(*sums)
        yield from sum_over_ranks(network, handle, wanted(sums), wanted(outs))


def gather(network: Network, parts: list[Tensor]) -> Transfer[list[Tensor]]:
    gathered = [part.new_empty(network.size * len(part), part.shape[1]) for part in parts]
    yield network.all_gather(gathered, parts)
    return gathered


def sum_over_ranks(network: Network, handle: Handle, sums: list[Tensor], outs: list[Tensor]) -> Transfer[None]:
    parts = [out.new_empty(handle.rows_per_rank, out.shape[1]) for out in outs]
    yield network.reduce_scatter(parts, sums)
    for out, part in zip(outs, parts, strict=True):
        out.copy_(part[: len(out)])


def padded(rows: Tensor, handle: Handle, value: int) -> Tensor:
    missing = handle.rows_per_rank - len(rows)
    return F.pad(rows, (0, 0, 0, missing), value=value) if missing else rows.contiguous()


def wanted(tensors: list[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def run_layer(transport: type[mc.Transport] | None, topology: mc.Topology) -> tuple[Tensor, Tensor]:
    """Returns the output of a small layer, and the gradient of its input."""
    torch.manual_seed(0)
    experts = 4 * topology.expert_parallel
    config = mc.DispatchConfig(transport=transport, capacity_factor=1.0)
    layer = mc.MoE(mc.TopKRouter(64, experts, 4), mc.Experts(64, 32, experts), dispatch=config)
    model = mc.parallelize(layer.to(topology.device), topology)
    torch.manual_seed(1 + topology.rank)
    x = torch.randn(100 + 10 * topology.rank, 64, device=topology.device, requires_grad=True)
    y = model(x)
    y.square().sum().backward()
    return y.detach(), x.grad


def compare() -> None:
    topology = mc.Topology()
    torch.testing.assert_close(run_layer(AllGatherTransport, topology), run_layer(None, topology))
    if topology.rank == 0:
        print(f"Both transports give the same outputs and gradients on {topology.world_size} ranks.", flush=True)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    compare()
    dist.destroy_process_group()
