"""What the price of a training step depends on: the model, how it is trained, the cluster, and the layout."""

import math
from dataclasses import dataclass

from ..._util.units import format_size
from ..._util.validation import require_one_of
from ...links import LinkProfile
from ...pricing.hardware import Hardware
from ...pricing.limits import require_within_limits
from ...pricing.model import Model
from .packing import BYTES_PER_VALUE

BYTES = {"bf16": 2, "fp32": 4}
RECOMPUTATIONS = ("none", "keep-rows", "full")  # from the fastest to the leanest


@dataclass(frozen=True)
class Batch:
    sequences: int  # in one optimizer step, over all ranks
    length: int
    micro: int = 1  # sequences in one pass of one data-parallel replica

    def __post_init__(self) -> None:
        require_within_limits(batch=self.sequences, sequence_length=self.length, micro_batch=self.micro)


@dataclass(frozen=True, kw_only=True)
class Training:
    """How the model is trained.

    Attributes:
        dtype: The precision of the arithmetic, the activations, and the weights that are frozen.
        optimizer_precision: The precision of the weights that train, their gradients, and AdamW's two moments.
        recompute: One of `RECOMPUTATIONS`.
        lora_rank: The rank of adapters on attention and the routed experts. Everything else is then frozen.
        expert_format: The format that the routed experts are packed in, which freezes them.
        trains_experts: If false, the routed experts are frozen, and get no adapters.
        trains_dense: If false, the same holds for all other parameters.
    """

    dtype: str = "bf16"
    optimizer_precision: str = "fp32"
    recompute: str = "none"
    lora_rank: int | None = None
    expert_format: str | None = None
    trains_experts: bool = True
    trains_dense: bool = True

    def __post_init__(self) -> None:
        require_one_of("dtype", self.dtype, BYTES)
        require_one_of("optimizer_precision", self.optimizer_precision, BYTES)
        require_one_of("recompute", self.recompute, RECOMPUTATIONS)
        require_within_limits(lora_rank=self.lora_rank)
        if self.expert_format is not None:
            require_one_of("expert_format", self.expert_format, BYTES_PER_VALUE)
        if self.state_bytes < self.item_bytes:
            raise ValueError("a bf16 optimizer keeps the weights in bf16, so it cannot go with --dtype fp32")

    @property
    def trains_stacks(self) -> bool:
        """Whether the routed experts' own weights train."""
        return self.trains_experts and not self.lora_rank and not self.expert_format

    @property
    def experts_lora_rank(self) -> int:
        """The rank of the adapters on the routed experts, or 0 if they have none."""
        return self.lora_rank if self.lora_rank and self.trains_experts else 0

    @property
    def dense_lora_rank(self) -> int:
        """The rank of the adapters on attention, or 0 if it has none."""
        return self.lora_rank if self.lora_rank and self.trains_dense else 0

    @property
    def item_bytes(self) -> int:
        return BYTES[self.dtype]

    @property
    def state_bytes(self) -> int:
        return BYTES[self.optimizer_precision]

    @property
    def expert_bytes(self) -> float:
        """The size of one of the experts' values, as a pass reads it."""
        return self.item_bytes if self.expert_format is None else BYTES_PER_VALUE[self.expert_format]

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
    """The machines that a job runs on.

    Attributes:
        links, hardware: The true speeds, at which a step is priced.
        memory: The bytes on a rank.
        headroom: The share of that memory which a layout must leave free.
        profile: The link profile that the layer is given, if any. The layer chooses its hops and chunks by it.
    """

    nodes: int
    ranks_per_node: int
    links: LinkProfile
    hardware: Hardware
    memory: float
    headroom: float = 0.1
    profile: LinkProfile | None = None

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
    def room(self) -> str:
        """The memory and its headroom, in words."""
        return f"{format_size(self.memory)} with {100 * self.headroom:g}% headroom"


@dataclass(frozen=True)
class Job:
    model: Model
    batch: Batch
    cluster: Cluster
    training: Training = Training()
    #: Whether a rank loads all dense weights and its experts before FSDP shards them.
    loads_whole: bool = False
    #: If false, a step is forward passes alone, and of `training` only the dtype and the experts' format count.
    trains: bool = True

    @property
    def trained_parameters(self) -> int:
        model, training = self.model, self.training
        if not self.trains:
            return 0
        if not training.lora_rank:
            dense = model.parameters - model.expert_parameters if training.trains_dense else 0
            return dense + (model.expert_parameters if training.trains_stacks else 0)
        on_experts = model.moe_layers * model.experts * model.expert_adapters(training.experts_lora_rank)
        return model.layers * model.attention_adapters(training.dense_lora_rank) + on_experts


@dataclass(frozen=True)
class Strategy:
    """A layout of the ranks, which are numbered as [pipeline, data, tensor].

    Within a stage, each `expert` consecutive ranks hold one copy of the experts.
    """

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    fsdp: bool = False

    def __str__(self) -> str:
        degrees = f"dp{self.data} tp{self.tensor} pp{self.pipeline} ep{self.expert}"
        return f"{degrees} fsdp" if self.fsdp else degrees

    @property
    def cuts(self) -> int:
        """In how many ways the user's own code must cut the model: into stages, and along its heads."""
        return (self.pipeline > 1) + (self.tensor > 1)

    @property
    def replicas(self) -> int:
        """How many ranks hold the same experts."""
        return self.data * self.tensor // self.expert

    def fault(self, job: Job) -> str | None:
        """Returns why this layout cannot be used, whatever the memory and the library, or else None."""
        model = job.model
        ranks_in_stage = self.data * self.tensor
        sequences_at_once = self.data * job.batch.micro
        if ranks_in_stage * self.pipeline != job.cluster.ranks:
            return f"data x tensor x pipeline must be the {job.cluster.ranks} ranks"
        if model.heads % self.tensor:
            return f"tensor must divide the {model.heads} heads"
        if self.pipeline > model.layers:
            return f"pipeline must not exceed the {model.layers} layers"
        if self.expert > max(model.experts, 1):
            return f"expert must be at most the {model.experts} experts"
        if ranks_in_stage % self.expert:
            return f"expert must divide the {ranks_in_stage} ranks of a stage"
        if job.batch.sequences % sequences_at_once:
            return f"data x micro-batch, {sequences_at_once}, must divide the batch of {job.batch.sequences}"
        return None

    def obstacle(self, job: Job) -> str | None:
        """Returns why moe_comm cannot run this layout, though it can be priced, or else None."""
        model = job.model
        if job.training.expert_format and self.cuts:
            return "packed experts come from hf.from_pretrained, which does not cut a model into stages or by its heads"
        if self.tensor > 1 and not self.fsdp:
            return "tensor parallelism needs FSDP"
        if self.expert > 1 and self.expert % self.tensor:
            return "the expert degree must be 1 or a multiple of the tensor degree"
        if model.experts % self.expert == 0:
            return None
        if self.fsdp and model.expert_hidden % self.replicas and model.expert_ffn % self.replicas:
            return f"FSDP cannot cut an expert into {self.replicas} equal parts"
        before_last_rank = math.ceil(model.experts / self.expert) * (self.expert - 1)
        if job.training.lora_rank and before_last_rank >= model.experts:
            return "LoRA needs experts on every rank"
        return None
