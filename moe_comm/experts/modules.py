"""The built-in experts, and a dense MLP to use as a shared expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._util.random_draws import Initialiser, fill_matrix, own_random_state
from .._util.validation import require_callable, require_one_of, require_positive_int
from ..kernels import Activation, Clamp
from .standalone import apply_experts
from .stores.sharded import overwriting
from .weights import ExpertWeights

GPT_OSS = Clamp(limit=7.0, alpha=1.702, offset=1.0)
ACTIVATIONS = {
    "swiglu": Activation("silu", gated=True),
    "clamped_swiglu": Activation("silu", gated=True, clamp=GPT_OSS),
    "geglu": Activation("gelu", gated=True),
    "gelu": Activation("gelu", gated=False),
    "gelu_tanh": Activation("gelu_tanh", gated=False),
    "relu": Activation("relu", gated=False),
}


class Experts(nn.Module):
    """A layer's experts, which are two-layer MLPs whose weights are stacked along a first dimension.

    Gated experts hold `gate_up_proj` of shape `[experts, 2 * ffn, hidden]`, whose first half goes through the
    activation. Other experts hold `up_proj` of shape `[experts, ffn, hidden]`. Both kinds hold `down_proj` of shape
    `[experts, hidden, ffn]`. These attributes are read at each call, so torch's parametrizations work on them.

    After `parallelize`, the stacks hold only this rank's experts, whose ids are in the attribute `local_experts`.

    `MoE` computes the experts from the stacks without calling `forward`, so it refuses a subclass that overrides that
    method. For other arithmetic, give `MoE` a list of modules, or GEMMs of your own as `DispatchConfig(gemm=...)`.

    Args:
        hidden_size: The width of a token.
        ffn_size: The width between an expert's two layers.
        num_experts: The number of experts over all ranks.
        activation: `"swiglu"`, `"clamped_swiglu"` or `"geglu"`, which are gated, or `"gelu"`, `"gelu_tanh"` or
            `"relu"`. `"clamped_swiglu"` is gpt-oss's: `gate * sigmoid(1.702 * gate) * (up + 1)`, with a limit of 7.
        bias: Whether each of the two stacks has a bias, which is named like the stack with `_bias` appended.
        limit: With either SwiGLU, `gate` is clamped to at most `limit`, and `up` to between `-limit` and `limit`.
        init: A function that fills one expert's matrix in place, like those of `torch.nn.init`. By default, the
            matrices are drawn as in `nn.Linear`.
        down_init: A separate function of that kind for `down_proj`.

    Raises:
        ValueError: If a size is not a positive integer, the activation is unknown, or `limit` does not fit it.
        TypeError: If an initialiser cannot be called.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        num_experts: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        limit: float | None = None,
        init: Initialiser | None = None,
        down_init: Initialiser | None = None,
    ) -> None:
        super().__init__()
        require_positive_int(hidden_size=hidden_size, ffn_size=ffn_size, num_experts=num_experts)
        require_one_of("activation", activation, ACTIVATIONS)
        require_callable(init=init, down_init=down_init)
        if limit is not None and not (activation.endswith("swiglu") and isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"limit must be a positive number, beside a SwiGLU, not {limit!r} beside {activation!r}")
        self.hidden_size = hidden_size
        self.ffn_size = ffn_size
        self.num_experts = num_experts
        self.activation = activation
        self.limit = limit
        self.local_experts = list(range(num_experts))
        self._initialisers = (init, down_init or init)
        if ACTIVATIONS[activation].gated:
            shapes = {"gate_up_proj": (2 * ffn_size, hidden_size), "down_proj": (hidden_size, ffn_size)}
        else:
            shapes = {"up_proj": (ffn_size, hidden_size), "down_proj": (hidden_size, ffn_size)}
        self._names = tuple(shapes)
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(num_experts, *shape)))
        for name, (rows, _) in shapes.items():
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.empty(num_experts, rows)) if bias else None)
        self.reset_parameters()

    @torch.compiler.disable
    def forward(self, x: Tensor, counts: Tensor, weights: Tensor | None = None) -> Tensor:
        """Applies each of this rank's experts to its own rows.

        This is for the batches that a `Dispatcher` delivers. `MoE` computes its experts without calling this method.

        Args:
            x: A tensor `[rows, hidden]`, ordered by expert. Any rows after the last expert's are padding.
            counts: A tensor `[local experts]` that says how many rows each expert has.
            weights: A tensor `[rows]` that multiplies the results. By default, all are 1.

        Returns:
            A tensor `[rows, hidden]`, with zeros for the padding. It has first derivatives only.

        Raises:
            ValueError: If a shape, dtype or device does not fit the experts, or `counts` add up to over `rows`.
        """
        return apply_experts(self.weights(), self.kernel_activation(), x, counts, gates=weights)

    def kernel_activation(self) -> Activation:
        """Returns `activation` and `limit` as the kernels take them."""
        activation = ACTIVATIONS[self.activation]
        if self.limit is None:
            return activation
        function, gated, clamp = activation
        clamp = Clamp(self.limit) if clamp is None else Clamp(self.limit, clamp.alpha, clamp.offset)
        return Activation(function, gated, clamp)

    def weights(self) -> ExpertWeights:
        """Returns the stacks. They are read by attribute at each call, so that parametrizations take effect."""
        up, down = self._names
        return ExpertWeights(
            up=getattr(self, up),
            down=getattr(self, down),
            up_bias=getattr(self, f"{up}_bias"),
            down_bias=getattr(self, f"{down}_bias"),
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights, and sets biases to zero.

        Each expert has a seed of its own, so that it gets the same values whichever rank holds it.
        """
        up, down, *biases = self.weights()
        if up.is_meta:
            return
        seed = int(torch.randint(2**30, (), device="cpu"))
        for number, (stack, init) in enumerate(zip((up, down), self._initialisers, strict=True)):
            with overwriting(stack, len(self.local_experts)) as matrices, own_random_state(up.device) as reseed:
                for matrix, expert in zip(matrices, self.local_experts, strict=True):
                    reseed(seed + 2 * expert + number)
                    fill_matrix(matrix, init)
        for bias in biases:
            if bias is not None:
                bias.zero_()

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, ffn_size={self.ffn_size}, num_experts={self.num_experts}, "
            f"activation={self.activation!r}, local={len(self.local_experts)}"
        )


class GatedMLP(nn.Module):
    """A dense SwiGLU MLP without biases, as shared experts usually are.

    Args:
        hidden_size: The width of a token.
        ffn_size: The width between its two layers.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    def __init__(self, hidden_size: int, ffn_size: int) -> None:
        super().__init__()
        require_positive_int(hidden_size=hidden_size, ffn_size=ffn_size)
        self.gate_proj = nn.Linear(hidden_size, ffn_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, ffn_size, bias=False)
        self.down_proj = nn.Linear(ffn_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a tensor shaped like `x`, `[..., hidden]`."""
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
