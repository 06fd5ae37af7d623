"""A small transformer, and a training loop that one process and many ranks can both run."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import moe_comm as mc

HIDDEN, VOCABULARY, LENGTH = 16, 24, 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(2, (-1, 4)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, modules, num_experts, dispatch):
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN)
        self.attention = Attention()
        router = mc.TopKRouter(HIDDEN, num_experts, 2, balance_loss=0.05, z_loss=0.01, bias_update_rate=0.003)
        experts = (
            [mc.GatedMLP(HIDDEN, 12) for _ in range(num_experts)] if modules else mc.Experts(HIDDEN, 12, num_experts)
        )
        self.moe = mc.MoE(router, experts, mc.GatedMLP(HIDDEN, 8), mc.DispatchConfig(**dispatch))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.moe(x)


class Model(nn.Module):
    """A pipeline stage is the same model, with the other stages' parts taken out."""

    def __init__(self, seed=0, modules=False, num_experts=8, **dispatch):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleDict({str(n): Block(modules, num_experts, dispatch) for n in range(2)})
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, x):
        x = x if self.embedding is None else self.embedding(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x)


def batch(step, part):
    noise = torch.Generator().manual_seed(100 * step + part)
    tokens = (torch.randint(VOCABULARY, (2, 1), generator=noise) + 5 * torch.arange(LENGTH + 1)) % VOCABULARY
    return tokens[:, :-1], tokens[:, 1:]


def task_loss(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def optimizer_for(model, **options):
    # A large epsilon keeps Adam from blowing rounding errors up, and from hiding a wrongly scaled gradient.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options)


def train(model, optimizer, steps, parts=4, alone=False, autocast=None, scaler=None):
    """Each step's loss and gradient norm, with `parts` micro-batches shared out among the ranks."""
    mine = range(parts) if alone else range(dist.get_rank(), parts, dist.get_world_size())
    scaler, curve = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for step in steps:
        total = torch.zeros(())
        for part in mine:
            inputs, targets = batch(step, part)
            with model.no_sync() if part != mine[-1] and hasattr(model, "no_sync") else nullcontext():
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = task_loss(model(inputs), targets) + mc.aux_loss(model)
                scaler.scale(loss / len(mine)).backward()
            total += loss.detach() / parts
        scaler.unscale_(optimizer)
        norm = mc.clip_grad_norm_(model, 0.5)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), mc.update_routers(model)
        if not alone:
            dist.all_reduce(total)
        curve.append([total.item(), norm.item()])
    return torch.tensor(curve)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole_state(model):
    return {key: whole(value).clone() for key, value in getattr(model, "module", model).state_dict().items()}
