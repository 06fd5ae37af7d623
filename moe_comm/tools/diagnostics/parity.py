"""Runs one small layer in parallel, and measures how far it is from the reference."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...comm.topology import Topology
from ...dispatch.config import DispatchConfig
from ...dispatch.placement.placement import Placement
from ...experts.modules import Experts, GatedMLP
from ...layer.moe import MoE
from ...parallel.parallelize import parallelize
from ...parallel.router_training import aux_loss
from ...routing.top_k import TopKRouter
from .reference import reference_forward


@dataclass(frozen=True)
class Case:
    """Describes a small layer and each rank's batch."""

    dispatch: DispatchConfig = dataclasses.field(default_factory=DispatchConfig)
    tokens: tuple[int, ...] = (24,)  # by rank, repeated as needed
    hidden: int = 32
    ffn: int = 16
    experts_per_rank: int = 4
    fewer_experts: int = 0  # how many fewer there are than would fill all ranks
    latent: int | None = None  # the experts' width, if it is not `hidden`
    top_k: int = 3
    dtype: torch.dtype = torch.float32
    autocast: bool = False  # fp32 weights and inputs, computed in `dtype`
    activation: str = "swiglu"  # or "modules", for a list of MLPs
    limit: float | None = None
    bias: bool = False
    shared: bool = True
    masked: bool = False
    collapsed: bool = False  # Every token picks the first experts.
    skew: float = 0  # the spread of the experts' popularity, in logits
    spare_slots: int | None = None  # If given, experts are shuffled, and each rank has this many redundant ones.
    frozen: tuple[str, ...] = ()  # of "x", "router", "experts" and "shared_expert"
    seed: int = 0

    @property
    def tolerance(self) -> float:
        """The largest norm that an error may have, relative to the norm of the reference's result."""
        by_dtype = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 5e-3}
        by_wire = {None: 0.0, torch.bfloat16: 3e-2, torch.float8_e4m3fn: 0.15}
        return max(by_dtype.get(self.dtype, 3e-2), by_wire[self.dispatch.wire_dtype])


class Trial:
    """A case's layer on this rank, its batch, and the unsharded fp64 copy that the reference runs."""

    def __init__(self, case: Case, topology: Topology) -> None:
        self.case = case
        self.topology = topology
        self.device = topology.device
        stored = torch.float32 if case.autocast else case.dtype
        torch.manual_seed(case.seed)
        num_experts = max(case.experts_per_rank * topology.expert_parallel - case.fewer_experts, 1)
        self.layer = _build(case, num_experts).to(stored)
        self.whole = copy.deepcopy(self.layer).double()
        parallelize(
            self.layer.to(self.device),
            topology,
            data_parallel=None,
            placement=_placement(case, num_experts, topology.expert_parallel),
        )

        noise = torch.Generator().manual_seed(case.seed + 1 + topology.rank)
        tokens = case.tokens[topology.rank % len(case.tokens)]
        x, grad = torch.randn(2, tokens, case.hidden, generator=noise)
        if case.collapsed or case.skew:
            x[:, 0] = 4  # The router's first column then acts as a bias.
        # A rank that has run out of data feeds an empty tensor that needs no gradient.
        self.x = x.to(self.device, stored).requires_grad_(tokens > 0 and "x" not in case.frozen)
        self.grad = grad.to(self.device, case.dtype)
        self.mask = (torch.rand(tokens, generator=noise) < 0.7).to(self.device) if case.masked else None

    def run(self, call: Callable[..., Tensor] | None = None) -> dict[str, Tensor]:
        """Returns the output and every gradient, from the layer or from a wrapper of it."""
        self.layer.zero_grad()
        self.x.grad = None
        forward = self.layer if call is None else call
        with torch.autocast(self.device.type, self.case.dtype, enabled=self.case.autocast):
            y = forward(self.x, mask=self.mask)
        loss = (y * self.grad).sum() + aux_loss(self.layer)
        if loss.requires_grad:
            loss.backward()
        trained = {"x": self.x, **dict(self.layer.named_parameters())}
        grads = {name: tensor.grad for name, tensor in trained.items() if tensor.requires_grad}
        return {"output": y.detach(), **{name: _required(name, grad) for name, grad in grads.items()}}

    def expected(self) -> dict[str, Tensor]:
        """Returns what `run` should give. Experts get the mean of all ranks' gradients, and the rest this rank's."""
        x = self.x.detach().cpu().double().requires_grad_()
        y, loss = reference_forward(self.whole, x, mask=None if self.mask is None else self.mask.cpu())
        total = (y * self.grad.cpu()).sum() + loss + 0 * x.sum()  # The last term gives an empty batch a graph.
        trained = {"x": x, **{name: p for name, p in self.whole.named_parameters() if p.requires_grad}}
        grads = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
        results = {"output": y.detach(), **dict(zip(trained, grads, strict=True))}
        for name in [name for name in results if name.startswith("experts.")]:
            mean = self._sum_over_ranks(results[name]) / self.topology.world_size
            results[name] = mean if self.case.activation == "modules" else mean[list(self.layer.layout.local_experts)]
        return results

    def errors(self, call: Callable[..., Tensor] | None = None) -> dict[str, float]:
        """Returns the relative error of the output and of each gradient, over all ranks and the same on each."""
        actual, expected = self.run(call), self.expected()
        squares = torch.zeros(len(expected), 2, dtype=torch.float64)
        for row, (name, wanted) in zip(squares, expected.items(), strict=True):
            if name in actual:
                row[0] = (actual[name].cpu() - wanted).square().sum()
                row[1] = wanted.square().sum()
        error, size = self._sum_over_ranks(squares).sqrt().T
        relative = (error / size.clamp(min=1e-3)).nan_to_num(nan=torch.inf)
        return dict(zip(expected, relative.tolist(), strict=True))

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self.device).contiguous()
        if self.topology.world_size > 1:
            dist.all_reduce(total)
        return total.cpu()


def _placement(case: Case, num_experts: int, ranks: int) -> Placement | None:
    if case.spare_slots is None:
        return None
    order = torch.randperm(num_experts, generator=torch.Generator().manual_seed(case.seed))
    redundant = 0 if case.activation == "modules" else case.spare_slots  # Only stacked experts can be redundant.
    per_rank = min(case.experts_per_rank + redundant, len(order))
    return Placement({"": [order.roll(-rank * case.experts_per_rank)[:per_rank].tolist() for rank in range(ranks)]})


def _required(name: str, grad: Tensor | None) -> Tensor:
    if grad is None:
        raise AssertionError(f"{name} got no gradient")
    return grad


def _build(case: Case, num_experts: int) -> MoE:
    top_k = min(case.top_k, num_experts)
    router = TopKRouter(case.hidden, num_experts, top_k, balance_loss=0.1, z_loss=0.01)
    experts: Experts | nn.ModuleList
    width = case.latent or case.hidden
    if case.activation == "modules":
        experts = nn.ModuleList(GatedMLP(width, case.ffn) for _ in range(num_experts))
    else:
        experts = Experts(width, case.ffn, num_experts, activation=case.activation, bias=case.bias, limit=case.limit)
    to_latent = nn.Linear(case.hidden, width) if case.latent else None
    from_latent = nn.Linear(width, case.hidden) if case.latent else None
    shared_expert = GatedMLP(case.hidden, case.ffn) if case.shared else None
    layer = MoE(router, experts, shared_expert, case.dispatch, to_latent=to_latent, from_latent=from_latent)
    with torch.no_grad():
        if case.skew:
            router.weight[:, 0].normal_(std=case.skew / 4)
        if case.collapsed:
            router.weight[:top_k, 0] = 2
        for name, parameter in layer.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.3)
            parameter.requires_grad_(not name.startswith(case.frozen))
    return layer
