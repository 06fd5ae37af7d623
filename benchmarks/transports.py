"""The built-in transport beside all-gather and reduce-scatter, in groups where most tokens go to every rank."""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import benchmark, layer_and_tokens, report, step_of

import moe_comm as mc
from moe_comm.pricing.dispatch import share_reaching
from moe_comm.pricing.presets import Shape
from moe_comm.tools.diagnostics.measure import median_seconds
from moe_comm.transports import Delivery

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from all_gather_transport import AllGatherTransport, wanted


class PairwiseAllGather(mc.Transport):
    """The least that an all-gather can cost: it packs nothing, copies no local row, and uses none of gloo's slow
    collectives. Every rank must have equally many tokens."""

    supports_chunks = leaves_own_rows = True

    def prepare(self, network, batch):
        return [None] * len(batch.chunks)

    def dispatch(self, network, handle, tokens, ids, gates):
        gathered = yield from swap(network, [[part] * (network.size - 1) for part in (tokens, ids, gates)])
        return Delivery(*gathered, handle)

    def combine(self, network, handle, results, out):
        yield from self.dispatch_backward(network, handle, results, out, None)

    def combine_backward(self, network, handle, grad):
        (gathered,) = yield from swap(network, [[grad] * (network.size - 1)])
        return gathered

    def dispatch_backward(self, network, handle, grads, out_tokens, out_gates):
        outs = [out_tokens, out_gates]
        sums = [None if out is None else out.new_empty(grads.count, out.shape[1]) for out in outs]
        grads.sum_into(*sums)
        by_rank = [whole.chunk(network.size) for whole in wanted(sums)]
        returned = yield from swap(network, [parts[1:] for parts in by_rank])
        for out, parts, theirs in zip(wanted(outs), by_rank, returned, strict=True):
            first, *others = theirs.chunk(network.size - 1)
            torch.add(parts[0], first, out=out)
            for other in others:
                out += other


def swap(network, outgoing):
    """Each list in `outgoing` has a tensor for each other rank. Returns what they sent, joined in rank order."""
    group = network.process_group
    peers = [rank for rank in range(network.size) if rank != network.rank]
    incoming = [parts[0].new_empty(len(peers) * len(parts[0]), parts[0].shape[1]) for parts in outgoing]
    operations = []
    for operation, lists in ((dist.irecv, [whole.chunk(len(peers)) for whole in incoming]), (dist.isend, outgoing)):
        for parts in lists:
            for peer, part in zip(peers, parts, strict=True):
                operations.append(dist.P2POp(operation, part, group=group, group_peer=peer))
    works = dist.batch_isend_irecv(operations)
    size = sum(whole.shape[1] * whole.itemsize for whole in incoming)
    buffers = [operation.tensor for operation in operations]
    yield network.track(lambda: [work.wait() for work in works], buffers, [len(outgoing[0][0])] * network.size, size)
    return incoming


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--top-k", type=int, nargs="+", default=[2, 4, 8])
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--rounds", type=int, default=7)
options = parser.parse_args()
transports = {"built_in": None, "all_gather": AllGatherTransport, "pairwise": PairwiseAllGather}

with benchmark() as topology:
    for top_k in options.top_k:
        shape, steps, outputs = Shape(options.tokens, 512, 128, 64, top_k), {}, {}
        for name, transport in transports.items():
            layer, _ = layer_and_tokens(topology, shape, transport=transport, rebalance=False)
            noise = torch.Generator().manual_seed(topology.rank)
            x = torch.randn(shape.tokens, shape.hidden, generator=noise).to(topology.device).requires_grad_()
            y = layer(x)
            outputs[name] = y.detach(), *torch.autograd.grad(y.square().sum(), x)
            torch.testing.assert_close(outputs[name], outputs["built_in"])
            steps[name] = step_of(layer, x.detach())
        seconds = median_seconds(steps, topology.device, options.rounds, warm_up=1)
        built_in = seconds.pop("built_in")
        report(
            ranks=topology.world_size,
            top_k=top_k,
            rows_over_built_in=1 / share_reaching(topology.world_size, top_k, shape.experts),
            built_in_ms=1e3 * built_in,
            **{f"{name}_over_built_in": took / built_in for name, took in seconds.items()},
        )
