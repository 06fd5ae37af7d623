"""How fast a rank is taken to be. Every assumed rate and overhead is one line of `GPU` or `CPU`."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

from ..links import Link, LinkProfile


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The rates and overheads of one rank, in operations, bytes and seconds.

    Attributes:
        is_cpu: Whether the rank moves its data with the cores that compute.
        flops_16_bit, flops_32_bit: The rates that its matrix products sustain, by the width of their dtype.
        memory_bandwidth: The rate at which it reads and writes its memory.
        links: The links that it is taken to have where no profile is given.
        least_chunk_rows: The fewest rows that a chunk should give each expert. With fewer, a GEMM is limited by
            reading the weights, which each chunk does again.
        least_chunk_bytes: The fewest bytes of tokens that a chunk should hold.
        one_hop_chunk_seconds, two_hop_chunk_seconds: What one more chunk costs a pass, in calls and launches.
        lending_seconds: What a call pays for lending at all: counting again, waiting for that, and more launches.
        copy_bandwidth: The most that the copy of a lent expert gets of a link's bandwidth.
    """

    is_cpu: bool
    flops_16_bit: float
    flops_32_bit: float
    memory_bandwidth: float
    links: LinkProfile
    least_chunk_rows: int
    least_chunk_bytes: int
    one_hop_chunk_seconds: float
    two_hop_chunk_seconds: float
    lending_seconds: float
    copy_bandwidth: float

    def flops(self, item_bytes: int) -> float:
        return self.flops_16_bit if item_bytes == 2 else self.flops_32_bit

    def with_rates(self, *, tflops: float | None = None, memory_bandwidth: float | None = None) -> Self:
        """Returns this hardware with the rates that a user has given. `tflops` then holds for every dtype."""
        hardware = self
        if tflops is not None:
            hardware = dataclasses.replace(hardware, flops_16_bit=tflops * 1e12, flops_32_bit=tflops * 1e12)
        if memory_bandwidth is not None:
            hardware = dataclasses.replace(hardware, memory_bandwidth=memory_bandwidth)
        return hardware


#: An H100. The rates are what kernels sustain over a whole step, which is well below the data sheet's peaks.
GPU = Hardware(
    is_cpu=False,
    flops_16_bit=400e12,
    flops_32_bit=100e12,
    memory_bandwidth=2.5e12,
    links=LinkProfile.preset(),
    least_chunk_rows=512,
    least_chunk_bytes=4 << 20,
    # Over both passes, a chunk takes about 350 Python calls, 13 launches and 4 collectives with one hop, and 550, 19
    # and 8 with two. They are priced at 1.5, 5 and 80 microseconds each.
    one_hop_chunk_seconds=4.5e-4,
    two_hop_chunk_seconds=8e-4,
    lending_seconds=4e-4,
    # A copy goes from one rank to one other, and NCCL gives such a pair 1 to 4 channels, or about 40 to 80 GB/s.
    copy_bandwidth=60e9,
)

#: A rank with one thread of a CPU.
CPU = Hardware(
    is_cpu=True,
    flops_16_bit=50e9,
    flops_32_bit=50e9,
    memory_bandwidth=1e10,
    # The network is taken to be slow, because lending across it by mistake costs more than not lending.
    links=LinkProfile(inside_node=Link(5e-5, 1e9), across_nodes=Link(1e-4, 12.5e6), backend="gloo"),
    least_chunk_rows=64,
    least_chunk_bytes=512 << 10,
    one_hop_chunk_seconds=3e-3,
    two_hop_chunk_seconds=3e-3,
    lending_seconds=5e-3,
    copy_bandwidth=math.inf,
)


def cpu_with(threads: int) -> Hardware:
    """Returns a CPU rank that computes on so many threads."""
    return dataclasses.replace(CPU, flops_16_bit=CPU.flops_16_bit * threads, flops_32_bit=CPU.flops_32_bit * threads)


def hardware_behind(links: LinkProfile) -> Hardware:
    """Returns the ranks that a prediction assumes: CPUs if the links' back end is gloo, and otherwise GPUs."""
    return CPU if links.backend == "gloo" else GPU


def ranks_per_port(links: LinkProfile, senders: int) -> float:
    """Returns how many ranks share a network port, if `senders` ranks of a node use the network at once."""
    if links.ports_per_node is None:
        return 1
    return max(senders / links.ports_per_node, 1)
