"""torchtitan's own Trainer on CPUs, which it does not expect. Import this in a rank, before anything of torchtitan."""

import dataclasses
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import as_under_torchrun, exchange_log, started
from models import LENGTH, VOCABULARY, batch, whole
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.tools import utils

import moe_comm as mc

utils.device_type, utils.device_module = "cpu", mock.MagicMock(device_count=lambda: 1)
utils.get_local_device = lambda: torch.device("cpu")
for unused in ("torch.utils.tensorboard", "renderers", "renderers.configs"):
    sys.modules[unused] = mock.MagicMock()

from torchtitan import trainer as titan  # noqa: E402
from torchtitan import training_engine  # noqa: E402
from torchtitan.components.data import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.loss import IGNORE_INDEX, CrossEntropyLoss  # noqa: E402
from torchtitan.components.optim import AdamW  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402
from torchtitan.config.override import derive  # noqa: E402
from torchtitan.distributed.activation_remat import FullActivationRematConfig  # noqa: E402
from torchtitan.models import qwen3  # noqa: E402
from torchtitan.models.common.activation import ClampedSwiGLU  # noqa: E402
from torchtitan.models.common.attention import InnerAttention  # noqa: E402
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear  # noqa: E402

from moe_comm.integrations.torchtitan import TokenDispatcher  # noqa: E402

TOKENS_IN_A_STEP = 8 * LENGTH


class Batches(BaseDataLoader):
    """The same 8 sequences in each step under every layout. The last token of each is padding."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, num_tokens_per_microbatch, **_):
        self.step, self.ranks, self.rank, self.size = 0, dp_world_size, dp_rank, num_tokens_per_microbatch

    def __iter__(self):
        positions = torch.arange(self.size) % LENGTH
        is_padding = positions == LENGTH - 1
        real = (~is_padding).sum()
        while True:
            self.step += 1
            parts = zip(*(batch(self.step, part) for part in range(4)), strict=True)
            inputs, targets = (torch.cat(part).view(self.ranks, -1, self.size)[self.rank] for part in parts)
            for tokens, labels in zip(inputs, targets, strict=True):
                yield TokenizedTrainingMicrobatch(
                    input=tokens,
                    labels=labels.masked_fill(is_padding, IGNORE_INDEX),
                    positions=positions,
                    padding_mask=is_padding,
                    loss_token_counts=real,
                    routing_token_counts=real[None],
                )

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class CausalAttention(InnerAttention):
    """torchtitan's kinds of attention have no backward pass on CPUs."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q, k, v, **_):
        by_sequence = [x.unflatten(0, (-1, LENGTH)).transpose(1, 2) for x in (q, k, v)]
        return F.scaled_dot_product_attention(*by_sequence, is_causal=True).transpose(1, 2).flatten(0, 1)


def small_model(parallelism):
    model = qwen3.build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=LENGTH)
    model.layers = qwen3.flavors._build_qwen3_moe_layers(
        **{"n_layers": 2, "dim": 32, "n_heads": 2, "n_kv_heads": 2, "head_dim": 16, "moe_hidden_dim": 16},
        num_experts=8,
        top_k=3,
        attn_backend="flex",
        rope=qwen3.flavors.CosSinRoPE.Config(dim=16, max_context_length=LENGTH),
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    for layer in model.layers:
        layer.attention.inner_attention = CausalAttention.Config()
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = model.norm.normalized_shape = 32
    model.local_compile_regions = []
    return model


def as_in_gpt_oss(experts):
    """Gives the experts biases, and an activation whose limit is low enough to take part."""
    experts.activation_fn = ClampedSwiGLU.Config(swiglu_limit=1.0)
    for name in ("w13", "w2"):
        plain = getattr(experts, name)
        plain.sharding_config.state_shardings["bias"] = plain.sharding_config.state_shardings["weight"]
        initialisers = {**plain.param_init, "bias": torch.nn.init.zeros_}
        setattr(experts, name, derive(plain, GptOssGroupedLinear.Config, param_init=initialisers))


def recipe(ep=1, tp=1, pp=1, dispatcher_alone=False, gpt_oss=False, recompute_all=False):
    config = titan.Trainer.Config(model=None, checkpointer=training_engine.CheckpointManager.Config())
    parallelism = config.parallelism
    parallelism.expert_parallel_degree = ep
    parallelism.tensor_parallel_degree = tp
    parallelism.pipeline_parallel_degree = parallelism.num_pp_microbatches = pp
    config.model = small_model(parallelism)
    for layer in config.model.layers:
        if dispatcher_alone:
            layer.feed_forward.routed_experts.token_dispatcher = TokenDispatcher.Config(num_experts=8, top_k=3)
        if gpt_oss:
            as_in_gpt_oss(layer.feed_forward.routed_experts)
    if recompute_all:
        config.activation_remat = FullActivationRematConfig()
    config.training = dataclasses.replace(
        config.training,
        steps=4,
        max_context_length=LENGTH,
        num_tokens_per_microbatch_per_dp_rank=TOKENS_IN_A_STEP * tp // dist.get_world_size(),
        disable_cuda_graphs=True,
        mixed_precision_param="float32",
    )
    config.debug.seed = 0
    config.checkpointer.interval, config.checkpointer.keep_latest_k = 2, 0
    config.dataloader, config.tokenizer = Batches.Config(), mock.Mock(spec=["build"])
    config.loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    config.optim.max_norm = 0.5
    config.optim.lr_scheduler.warmup_steps = 2
    config.optim.optimizer.optimizers = [AdamW.Config(pattern=".*", lr=1e-2, eps=1e-3, fused=False)]
    return config


def configure(folder, flags, options):
    """The recipe, after torchtitan's command line has been applied to it."""
    with mock.patch(f"{__name__}.chosen_recipe", return_value=recipe(**options), create=True):
        return ConfigLoader().load(
            ["--module", __name__, "--config", "chosen_recipe", "--output-dir", str(folder), *flags]
        )


def give_the_same_weights(model):
    """torchtitan draws other weights under each layout."""
    state = {}
    for name, tensor in model.state_dict().items():
        noise = torch.Generator().manual_seed(sum(name.encode()))
        state[name] = 0.2 * torch.randn(tensor.shape, generator=noise)
        if name.endswith("norm.weight"):
            state[name] += 1
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))


def train(folder, flags=(), **options):
    """Returns the loss and the gradient norm of each step, and the bytes of a row in each of our combines."""
    _clear_sharding_prop_cache()  # FSDP refuses the equal meshes of an earlier trainer that it would hand out.
    curve, metrics = [], mock.MagicMock(should_log=lambda step: True, gpu_peak_flops=1.0)
    metrics.log = lambda step, loss, largest, norm, **_: curve.append([loss, norm])
    memory = mock.Mock(get_peak_stats=lambda: mock.Mock(max_reserved_gib=0, max_reserved_pct=0))
    with (
        as_under_torchrun(),
        mock.patch.object(titan.MetricsProcessor.Config, "build", return_value=metrics),
        mock.patch.object(training_engine, "build_device_memory_monitor", return_value=memory),
        mock.patch.object(training_engine.GarbageCollector.Config, "build"),
        mock.patch.object(titan.dist_utils, "set_pg_timeouts"),
        mock.patch.object(titan, "time", mock.Mock(perf_counter=lambda: 0)),  # It sleeps for 2 s at the end.
    ):
        trainer = titan.Trainer(configure(folder, flags, options))
        parts = trainer.engine.model_parts
        for part in parts:
            give_the_same_weights(part)
            for unit in (module for module in part.modules() if isinstance(module, FSDPModule)):
                unit.set_force_sum_reduction_for_comms(True)  # gloo has no other.
        with exchange_log() as events:
            trainer.train()
        row_bytes = [event[3] for event in started(events, "combine") if "backward" not in event[1]]
        if not trainer.engine.parallelism_context.pp_enabled:
            routers = None if row_bytes else "layers.*.feed_forward.router"
            with mc.record_traffic(parts, os.path.join(folder, "trace"), routers=routers) as recorder:
                trainer.train_step(trainer.microbatch_generator(trainer.dataloader))
                recorder.step()
            curve.pop()
        trainer.close()
    return torch.tensor(curve), row_bytes


def materialised(folder, flags, **options):
    """The state, with the computed buffers, of a model that torchtitan has built on the meta device and sharded."""
    states = []

    def materialise(model, **_):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="error"):
            mc.materialize(model, "cpu")
        tensors = (*model.named_parameters(), *model.named_buffers())
        states.append({name: whole(tensor).detach().clone() for name, tensor in tensors})

    with (
        mock.patch.object(qwen3.Qwen3Model, "to_empty"),
        mock.patch.object(titan.Trainer, "train"),
        mock.patch.object(qwen3.Qwen3Model, "init_weights", materialise),
    ):
        train(folder, flags, **options)
    return states[0]
