"""What the price of a training step depends on: the model, how it is trained, the cluster, and the layout."""

import math
from dataclasses import dataclass

from ..._util.validation import require_one_of, require_positive_int
from ...links import LinkProfile
from ...pricing.limits import require_within_limits

BYTES = {"bf16": 2, "fp32": 4}
RECOMPUTATIONS = ("none", "keep-rows", "full")  # from the fastest to the leanest


@dataclass(frozen=True, kw_only=True)
class Model:
    """A transformer with gated feed-forward blocks. Only its matrices count: norms and biases are left out.

    Where layers differ in their attention, the figures for it are the means over all layers.
    """

    layers: int
    hidden: int
    heads: int = 32
    attention: int = 0  # parameters in a layer's attention; 0 means 4 * hidden ** 2
    dense_ffn: int = 0  # the width of what every token goes through: a plain block, or the shared experts
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    vocabulary: int = 32000
    dense_layers: int = 0  # those that have a plain block in place of routed and shared experts
    dense_layer_ffn: int = 0  # the width of that block
    tied_embeddings: bool = False
    attention_width: int = 0  # heads times the mean of a head's key and value sizes; 0 means hidden
    attention_lora: int = 0  # parameters of its adapters for each unit of their rank; 0 means 8 * hidden
    windowed_share: float = 0.0  # of the layers, in which a token attends only to the last `window` tokens
    window: int = 0

    def __post_init__(self) -> None:
        require_within_limits(**vars(self))
        if self.experts:
            require_positive_int(top_k=self.top_k, expert_ffn=self.expert_ffn)
        if self.top_k > self.experts:
            raise ValueError(f"top_k={self.top_k} is more than the {self.experts} experts")
        if self.dense_layers > self.layers:
            raise ValueError(f"dense_layers={self.dense_layers} is more than the {self.layers} layers")
        if self.dense_layers:
            require_positive_int(dense_layer_ffn=self.dense_layer_ffn)

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def per_expert(self) -> int:
        return 3 * self.hidden * self.expert_ffn

    @property
    def per_embedding(self) -> int:
        return self.vocabulary * self.hidden

    def outside_experts(self, layers: int, dense_layers: int) -> int:
        """The parameters of so many layers, but for their routed experts."""
        blocks = (layers - dense_layers) * (3 * self.dense_ffn + self.experts) + dense_layers * 3 * self.dense_layer_ffn
        return layers * (self.attention or 4 * self.hidden**2) + blocks * self.hidden

    @property
    def parameters(self) -> int:
        return self.active_parameters + self.moe_layers * (self.experts - self.top_k) * self.per_expert

    @property
    def active_parameters(self) -> int:
        """All but those of the experts that a token does not choose."""
        embeddings = (1 if self.tied_embeddings else 2) * self.per_embedding
        chosen = self.moe_layers * self.top_k * self.per_expert
        return self.outside_experts(self.layers, self.dense_layers) + chosen + embeddings

    def adapters(self, rank: int) -> tuple[int, int]:
        """The parameters that LoRA adds to a layer's attention, and to one expert's two matrices."""
        return rank * (self.attention_lora or 8 * self.hidden), rank * (2 * self.hidden + 3 * self.expert_ffn)


@dataclass(frozen=True)
class Batch:
    sequences: int  # in one optimizer step, over all ranks
    length: int
    micro: int = 1  # sequences in one pass of one data-parallel replica

    def __post_init__(self) -> None:
        require_within_limits(batch=self.sequences, sequence_length=self.length, micro_batch=self.micro)


@dataclass(frozen=True, kw_only=True)
class Training:
    dtype: str = "bf16"  # of the arithmetic, the activations, and the weights that are frozen
    optimizer_precision: str = "fp32"  # of the weights that train, their gradients, and Adam's two moments
    recompute: str = "none"
    lora_rank: int | None = None  # of adapters on attention and the routed experts; all else is then frozen

    def __post_init__(self) -> None:
        require_one_of("dtype", self.dtype, BYTES)
        require_one_of("optimizer_precision", self.optimizer_precision, BYTES)
        require_one_of("recompute", self.recompute, RECOMPUTATIONS)
        require_within_limits(lora_rank=self.lora_rank)
        if self.state_bytes < self.item_bytes:
            raise ValueError("a bf16 optimizer keeps the weights in bf16, so it cannot go with --dtype fp32")

    @property
    def item_bytes(self) -> int:
        return BYTES[self.dtype]

    @property
    def state_bytes(self) -> int:
        return BYTES[self.optimizer_precision]

    @property
    def weights(self) -> str:
        """The precision in which the model is loaded."""
        return self.dtype if self.lora_rank else self.optimizer_precision

    @property
    def is_mixed(self) -> bool:
        return self.dtype != self.optimizer_precision

    @property
    def recomputes(self) -> bool:
        return self.recompute != "none"


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks_per_node: int
    links: LinkProfile
    memory: float  # bytes on a rank
    flops: float  # that a rank sustains
    headroom: float = 0.1  # the share of the memory that a layout must leave free
    memory_bandwidth: float = 2.5e12  # in bytes per second

    def __post_init__(self) -> None:
        require_within_limits(**vars(self), ranks=self.ranks)
        if not 0 <= self.headroom < 1:
            raise ValueError(f"headroom must be from 0% to less than 100%, not {self.headroom:.0%}")

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def usable_memory(self) -> float:
        return self.memory * (1 - self.headroom)

    @property
    def is_cpu(self) -> bool:
        return self.links.backend == "gloo"


@dataclass(frozen=True)
class Job:
    model: Model
    batch: Batch
    cluster: Cluster
    training: Training = Training()
    loads_whole: bool = False  # whether a rank loads all dense weights and its experts before FSDP shards them


@dataclass(frozen=True)
class Strategy:
    """Ranks are numbered as [pipeline, data, tensor]. Each `expert` consecutive ones of a stage share the experts."""

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    fsdp: bool = False

    def __str__(self) -> str:
        return f"dp{self.data} tp{self.tensor} pp{self.pipeline} ep{self.expert}" + " fsdp" * self.fsdp

    @property
    def replicas(self) -> int:
        """How many ranks hold the same experts."""
        return self.data * self.tensor // self.expert

    def fault(self, job: Job) -> str | None:
        """Why this layout cannot be used, whatever the memory and the library."""
        model, stage, passing = job.model, self.data * self.tensor, self.data * job.batch.micro
        if stage * self.pipeline != job.cluster.ranks:
            return f"data x tensor x pipeline must be the {job.cluster.ranks} ranks"
        if model.heads % self.tensor:
            return f"tensor must divide the {model.heads} heads"
        if self.pipeline > model.layers:
            return f"pipeline must not exceed the {model.layers} layers"
        if self.expert > max(model.experts, 1):
            return f"expert must be at most the {model.experts} experts"
        if stage % self.expert:
            return f"expert must divide the {stage} ranks of a stage"
        if job.batch.sequences % passing:
            return f"data x micro-batch, {passing}, must divide the batch of {job.batch.sequences}"
        return None

    def obstacle(self, job: Job) -> str | None:
        """Why moe_comm cannot run it, though it can be priced."""
        model = job.model
        if self.tensor > 1 and not self.fsdp:
            return "tensor parallelism needs FSDP"
        if self.expert > 1 and self.expert % self.tensor:
            return "the expert degree must be 1 or a multiple of the tensor degree"
        is_uneven = model.experts % self.expert
        if is_uneven and self.fsdp and model.hidden % self.replicas and model.expert_ffn % self.replicas:
            return f"FSDP cannot cut an expert into {self.replicas} equal parts"
        if (
            is_uneven
            and job.training.lora_rank
            and math.ceil(model.experts / self.expert) * (self.expert - 1) >= model.experts
        ):
            return "LoRA needs experts on every rank"
        return None
