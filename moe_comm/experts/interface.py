"""What a layer's two passes ask of its experts, whether those are stacked or are a list of modules."""

from typing import Protocol

from torch import Tensor

from ..kernels import ExpertInput


class LocalExperts(Protocol):
    """One rank's experts, for one pass. The first two methods are called for each chunk, and the last once."""

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor | None]:
        """Returns each expert row's result times its gate, `[expert rows, hidden]`, and any activations to save."""

    def input_gradients(
        self,
        rows: ExpertInput,
        activations: Tensor | None,
        grad: ExpertInput,
        *,
        for_tokens: bool,
        defer: bool,
        is_last: bool,
    ) -> tuple[Tensor | None, Tensor]:
        """Returns the gradient of each expert row, if `for_tokens`, and that of its gate.

        Args:
            activations: The activations that `forward` returned, or None if they were not saved.
            grad: The gradients of the results.
            defer: Whether to leave this chunk's share of the weight gradients to `weight_gradients`. That takes
                memory, and gives the caller work to do while the input gradients travel.
            is_last: Whether no other chunk follows.
        """

    def weight_gradients(self) -> list[Tensor | None]:
        """Returns the gradient of each weight that the layer handed over, summed over the chunks."""
