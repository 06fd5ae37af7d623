"""The price of an expert row, and of lending a copy of an expert."""

from typing import NamedTuple

from ..links import Link, LinkProfile
from .hardware import Hardware, ranks_per_port

#: Packed experts are decoded in ranges of at most this many bytes and at most half of a stack, or else one at a time.
#: That is nine of DeepSeek-V3's up-projections, whose GEMM in training then has about nine waves of tiles on an H100.
MOST_DECODED_BYTES = 1 << 29


class Prices(NamedTuple):
    """What lending costs, in units of the time of one expert row."""

    inside_node: float = 0  # The lender and the borrower each pay this for a copy.
    across_nodes: float = 0
    call: float = 0  # A call pays this if it lends at all.
    row_seconds: float = 0  # This is the unit itself.


class ExpertWork(NamedTuple):
    """One expert's size, and what a call asks of it.

    A sweep is one product with all of the expert's matrices. There is one in the forward pass, one for the inputs'
    gradients, and one for the weights' gradients.
    """

    parameters: int
    item_bytes: int
    sweeps: int = 1
    moved_bytes: int | None = None  # `copy_bytes`, if the weights are packed or only some of them train

    @property
    def copy_bytes(self) -> int:
        """The bytes that one lent copy moves: the weights go out in each pass, and their gradients come back."""
        return self.moved_bytes or self.parameters * self.item_bytes * self.sweeps

    def row_seconds(self, hardware: Hardware) -> float:
        """Returns the time of one row, which takes a multiplication and an addition for each parameter in a sweep."""
        return 2 * self.parameters * self.sweeps / hardware.flops(self.item_bytes)

    def least_seconds(self, hardware: Hardware) -> float:
        """Returns the time of reading the weights in each sweep, which an expert takes however few rows it has."""
        return self.parameters * self.item_bytes * self.sweeps / hardware.memory_bandwidth

    def lending_prices(self, hardware: Hardware, profile: LinkProfile | None, ranks_per_node: int) -> Prices:
        """Returns the prices as if no part of a copy's transfer were hidden behind compute."""
        links = profile or hardware.links
        row = self.row_seconds(hardware)

        def copy_seconds(link: Link, sharing: float) -> float:
            on_the_link = self.copy_bytes * sharing / link.bandwidth
            return link.latency + max(on_the_link, self.copy_bytes / hardware.copy_bandwidth)

        return Prices(
            inside_node=copy_seconds(links.inside_node, 1) / row,
            across_nodes=copy_seconds(links.across_nodes, ranks_per_port(links, ranks_per_node)) / row,
            call=hardware.lending_seconds / row,
            row_seconds=row,
        )
