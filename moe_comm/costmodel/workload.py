"""What the price of a training step depends on: the model, the cluster, and how one is laid out on the other."""

from dataclasses import dataclass

from ..links import LinkProfile
from ..validation import require_non_negative, require_positive_int


@dataclass(frozen=True, kw_only=True)
class Model:
    """A transformer of equal layers with gated feed-forward blocks, and untied embeddings."""

    layers: int
    hidden: int
    heads: int = 32
    attention: int = 0  # parameters in a layer's attention; 0 means 4 * hidden ** 2
    dense_ffn: int = 0  # the width of what every token goes through: a plain block, or the shared experts
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    vocabulary: int = 32000

    def __post_init__(self) -> None:
        require_positive_int(layers=self.layers, hidden=self.hidden, heads=self.heads)
        require_non_negative(**vars(self))
        if self.experts:
            require_positive_int(top_k=self.top_k, expert_ffn=self.expert_ffn)
        if self.top_k > self.experts:
            raise ValueError(f"top_k={self.top_k} is more than the {self.experts} experts")

    @property
    def dense_per_layer(self) -> int:
        return (self.attention or 4 * self.hidden**2) + self.hidden * (3 * self.dense_ffn + self.experts)

    @property
    def per_expert(self) -> int:
        return 3 * self.hidden * self.expert_ffn

    @property
    def per_embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * (self.dense_per_layer + self.experts * self.per_expert) + 2 * self.per_embedding


MODELS = {
    "mixtral": Model(layers=32, hidden=4096, attention=42_000_000, experts=8, top_k=2, expert_ffn=14336),
    "qwen3-moe": Model(
        layers=48, hidden=2048, attention=19_000_000, experts=128, top_k=8, expert_ffn=768, vocabulary=151936
    ),
    "deepseek-v3": Model(
        layers=59,  # Its 58 MoE layers, and one more for its three much smaller dense ones.
        hidden=7168,
        heads=128,
        attention=187_000_000,
        dense_ffn=2048,
        experts=256,
        top_k=8,
        expert_ffn=2048,
        vocabulary=129280,
    ),
    "llama-70b": Model(layers=80, hidden=8192, heads=64, attention=151_000_000, dense_ffn=28672, vocabulary=128256),
}


@dataclass(frozen=True)
class Batch:
    sequences: int  # in one optimizer step, over all ranks
    length: int
    micro: int = 1  # sequences in one pass of one data-parallel replica

    def __post_init__(self) -> None:
        require_positive_int(batch=self.sequences, sequence_length=self.length, micro_batch=self.micro)


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks_per_node: int
    links: LinkProfile
    memory: float  # bytes on a rank
    flops: float  # that a rank sustains

    def __post_init__(self) -> None:
        require_positive_int(nodes=self.nodes, ranks_per_node=self.ranks_per_node)
        require_non_negative(memory=self.memory, flops=self.flops)
        if not self.flops:
            raise ValueError("flops must be more than 0")

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class Strategy:
    """Ranks are numbered as [pipeline, data, tensor]. Each `expert` consecutive ones of a stage share the experts."""

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    fsdp: bool = False

    @property
    def replicas(self) -> int:
        """How many ranks hold the same experts."""
        return self.data * self.tensor // self.expert

    def fault(self, model: Model, batch: Batch, cluster: Cluster) -> str | None:
        """Why this layout cannot be used, whatever the memory."""
        stage, passing = self.data * self.tensor, self.data * batch.micro
        rules = {
            f"data x tensor x pipeline must be the {cluster.ranks} ranks": stage * self.pipeline == cluster.ranks,
            f"tensor must divide the {model.heads} heads": model.heads % self.tensor == 0,
            f"pipeline must not exceed the {model.layers} layers": self.pipeline <= model.layers,
            f"expert must be at most the {model.experts} experts": self.expert <= max(model.experts, 1),
            f"expert must divide the {stage} ranks of a stage": stage % self.expert == 0,
            f"data x micro-batch, {passing}, must divide the batch of {batch.sequences}": batch.sequences % passing
            == 0,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)
