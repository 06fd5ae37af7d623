"""Made-up routes, and a stock transformers model that follows them without any of moe_comm's code."""

import base64
import io
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def served(tokens, seed, layers=2, experts=8, top_k=2, dense=0):
    """One request's array as vLLM returns it, a token short. The first `dense` layers are zeros."""
    ids = np.random.default_rng(seed).random((tokens - 1, layers, experts)).argsort()[..., :top_k].astype(np.uint8)
    ids[:, :dense] = 0
    return ids


def as_npy_in_base64(ids):
    file = io.BytesIO()
    np.save(file, ids)
    return base64.b64encode(file.getvalue()).decode()


@contextmanager
def following(stock, ids):
    """Has a stock Qwen3-MoE with normalised gates take `ids` for the first tokens of one sequence."""

    def hook(given, router, args, result):
        logits, _, own = result
        chosen = torch.cat([given, own[len(given) :]])
        return logits, logits.gather(1, chosen).softmax(1), chosen

    with ExitStack() as hooks:
        routers = [module for name, module in stock.named_modules() if name.endswith("mlp.gate")]
        for number, router in enumerate(routers if ids is not None else []):
            given = torch.as_tensor(np.asarray(ids)[:, number]).long()
            hooks.enter_context(router.register_forward_hook(lambda *args, given=given: hook(given, *args)))
        yield
