"""The description of a model that a step is priced from. It is plain data, which needs no torch and can be stored."""

from dataclasses import dataclass
from typing import NamedTuple

from .._util.validation import require_positive_int
from .limits import require_within_limits


@dataclass(frozen=True, kw_only=True)
class Model:
    """A transformer. Where its layers differ, a figure is the mean over them.

    Attention stands for whatever mixes tokens, so it includes linear attention and Mamba.

    Attributes:
        heads: The number of attention heads, or the greatest one that divides those of all layers.
        attention: The parameters in a layer's attention. 0 stands for `4 * hidden ** 2`.
        dense_ffn: The width of what every token goes through, which is a plain block or the shared experts.
        dense_layers: How many layers have a plain block, or attention alone, in place of routed and shared experts.
        dense_layer_ffn: The width of that block.
        attention_width: The heads times the mean of a head's key and value sizes. 0 stands for `hidden`.
        attention_lora: The parameters of attention's adapters for each unit of their rank. 0 stands for `8 * hidden`.
        attention_blocks: The blocks of attention in a layer. It is below 1 if some layers have none.
        windowed_share: The share of attention in which a token attends only to the last `window` tokens.
        gated: Whether experts and plain blocks have a gate, and so three matrices in place of two.
        expert_biases: Whether the routed experts have biases.
        latent: The size that tokens are projected to before they go to their experts. 0 stands for `hidden`.
        other: A layer's share of the remaining parameters that every token uses, such as those of norms.
        inactive: The parameters that no token of text is multiplied by: towers for images, and further embeddings.
        inactive_experts: The parameters in an MoE layer's further experts, which get no text.
        experts_only: Whether only the routers and the experts are known, as from a trace that does not name its model.
    """

    layers: int
    hidden: int
    heads: int = 32
    attention: int = 0
    dense_ffn: int = 0
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    vocabulary: int = 32000
    dense_layers: int = 0
    dense_layer_ffn: int = 0
    tied_embeddings: bool = False
    attention_width: int = 0
    attention_lora: int = 0
    attention_blocks: float = 1.0
    windowed_share: float = 0.0
    window: int = 0
    gated: bool = True
    expert_biases: bool = False
    latent: int = 0
    other: float = 0.0
    inactive: int = 0
    inactive_experts: int = 0
    experts_only: bool = False

    def __post_init__(self) -> None:
        require_within_limits(**vars(self))
        if self.experts:
            require_positive_int(top_k=self.top_k, expert_ffn=self.expert_ffn)
        if self.top_k > self.experts:
            raise ValueError(f"top_k={self.top_k} is more than the {self.experts} experts")
        if self.dense_layers > self.layers:
            raise ValueError(f"dense_layers={self.dense_layers} is more than the {self.layers} layers")
        if self.dense_layers and self.attention_blocks >= 1:  # Otherwise attention may be a layer of its own.
            require_positive_int(dense_layer_ffn=self.dense_layer_ffn)

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def expert_hidden(self) -> int:
        """The size of a token's vector as it travels to its experts."""
        return self.latent or self.hidden

    @property
    def matrices(self) -> int:
        """How many matrices an expert or a plain block has."""
        return 3 if self.gated else 2

    @property
    def per_expert(self) -> int:
        biases = (self.matrices - 1) * self.expert_ffn + self.expert_hidden if self.expert_biases else 0
        return self.matrices * self.expert_hidden * self.expert_ffn + biases

    @property
    def per_embedding(self) -> int:
        return self.vocabulary * self.hidden

    def outside_experts(self, layers: int, dense_layers: int) -> int:
        """Returns the parameters of so many layers, except for those of their routed experts."""
        router = self.experts * self.hidden
        if self.experts_only:
            return (layers - dense_layers) * router
        attention = self.attention or 4 * self.hidden**2
        usual_block = self.matrices * self.dense_ffn * self.hidden + router
        dense_block = self.matrices * self.dense_layer_ffn * self.hidden
        blocks = (layers - dense_layers) * usual_block + dense_layers * dense_block
        return layers * attention + blocks + round(layers * self.other)

    @property
    def expert_parameters(self) -> int:
        """The parameters that expert parallelism spreads."""
        return self.moe_layers * (self.experts * self.per_expert + self.inactive_experts)

    @property
    def parameters(self) -> int:
        return self._in_every_pass + self.expert_parameters + self.inactive

    @property
    def active_parameters(self) -> int:
        """The embeddings, and the parameters that a token of text is multiplied by."""
        return self._in_every_pass + self.moe_layers * self.top_k * self.per_expert

    @property
    def _in_every_pass(self) -> int:
        embeddings = (1 if self.tied_embeddings else 2) * self.per_embedding
        return self.outside_experts(self.layers, self.dense_layers) + embeddings

    def attention_adapters(self, rank: int) -> int:
        """Returns the parameters that LoRA adds to one layer's attention."""
        return 0 if self.experts_only else rank * (self.attention_lora or 8 * self.hidden)

    def expert_adapters(self, rank: int) -> int:
        """Returns the parameters that LoRA adds to one expert's two stacks."""
        return rank * (2 * self.expert_hidden + self.matrices * self.expert_ffn)


class Architecture(NamedTuple):
    """A model, and the names that code needs to build it and to adapt it. A preset has no such names.

    Attributes:
        family: The `model_type` that transformers knows it by.
        projections: The modules of attention that LoRA adapts, by their names within a layer.
        is_nested: Whether the language model is part of a larger one.
        stored_format: The format of the experts in the published files, if they are packed.
        model_class: The name of the class of transformers that was counted.
        layers_name: The name of the language model's list of layers.
        stacks: The experts' stacks that LoRA adapts, by their names within a layer.
        expert_modules: The whole names of all modules of routed experts, in order.
        router_loss: The coefficient of the balance loss that the config gives, or 0.
        auto_class: The auto class that builds `model_class`, if that maps token ids to the next tokens' logits.
        untrained: The last parts of the names of modules and parameters that such a loss gives no gradient.
    """

    family: str
    model: Model
    projections: tuple[str, ...] = ()
    is_nested: bool = False
    stored_format: str | None = None
    model_class: str = ""
    layers_name: str = ""
    stacks: tuple[str, ...] = ()
    expert_modules: tuple[str, ...] = ()
    router_loss: float = 0.0
    auto_class: str = ""
    untrained: tuple[str, ...] = ()
