"""torchtitan's own Trainer on CPUs, which it does not expect. Import this in a rank, before anything of torchtitan."""

import dataclasses
import functools
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from helpers import as_under_torchrun, exchange_log, started
from models import VOCABULARY, batch, whole
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

import moe_comm as mc

utils.device_type, utils.device_module = "cpu", mock.MagicMock(device_count=lambda: 1)
utils.get_local_device = lambda: torch.device("cpu")
sys.modules["torch.utils.tensorboard"] = mock.Mock()

from torchtitan import trainer as titan  # noqa: E402
from torchtitan.components.dataloader import BaseDataLoader  # noqa: E402
from torchtitan.components.loss import CrossEntropyLoss  # noqa: E402
from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.models import qwen3  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402

from moe_comm.integrations.torchtitan import TokenDispatcher  # noqa: E402


class Batches(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, local_batch_size, **_):
        self.step, self.rows = 0, slice(dp_rank * local_batch_size, (dp_rank + 1) * local_batch_size)

    def __iter__(self):
        while True:
            self.step += 1
            inputs, targets = map(torch.cat, zip(*(batch(self.step, part) for part in range(4)), strict=True))
            yield {"input": inputs[self.rows]}, targets[self.rows]

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def shrink(model):
    sizes = {"n_layers": 2, "dim": 32, "n_heads": 2, "n_kv_heads": 2, "head_dim": 16, "moe_hidden_dim": 16}
    rope = qwen3.CosSinRoPE.Config(dim=16, max_seq_len=8)
    model.layers = qwen3._build_qwen3_moe_layers(
        **sizes, num_experts=8, top_k=3, attn_backend="flex", moe_comm_backend="standard", rope=rope, fuse_qkv=False
    )
    for layer in model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # Flex has no backward pass on CPUs.
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = model.norm.normalized_shape = 32


def configure(folder, flags, dispatcher_alone):
    usual = "--module qwen3 --config qwen3_moe_debug --training.disable_cuda_graphs --training.steps 4 "
    usual += "--training.seq_len 8 --training.max_norm 0.5 --training.mixed_precision_param float32 --debug.seed 0 "
    usual += "--parallelism.spmd_backend partial_dtensor"  # Its default needs a newer torch.
    config = ConfigManager().parse_args([*usual.split(), "--dump_folder", str(folder), *flags])
    shrink(config.model_spec.model)
    ways = config.parallelism.tensor_parallel_degree * config.parallelism.pipeline_parallel_degree
    config.training.local_batch_size = 8 * ways // dist.get_world_size()
    config.checkpoint.enable, config.checkpoint.interval, config.checkpoint.keep_latest_k = True, 2, 0
    config.dataloader, config.tokenizer = Batches.Config(), mock.Mock(spec=["build"])
    config.loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    config.optimizer.param_groups[0].optimizer_kwargs.update(lr=1e-2, eps=1e-3)
    for layer in config.model_spec.model.layers if dispatcher_alone else ():
        layer.moe.routed_experts.token_dispatcher = TokenDispatcher.Config(num_experts=8, top_k=3)
    return config


def give_the_same_weights(model):
    """torchtitan draws other weights under each layout."""
    state = {}
    for name, own in model.state_dict().items():
        noise = torch.Generator().manual_seed(sum(name.encode()))
        state[name] = 0.2 * torch.randn(own.shape, generator=noise) + name.endswith("norm.weight")
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))


def step_on_whole_batches(step, arg_mbs, kwarg_mbs, target_mbs, **options):
    """torchtitan passes micro-batches, which only a newer torch takes."""
    inputs = [torch.cat(own) for own in zip(*arg_mbs or (), strict=True)]
    return step(*inputs, target=target_mbs and torch.cat(target_mbs), **options)


def train(folder, flags=(), dispatcher_alone=False):
    """The loss and the gradient norm of each step, and the bytes of a row in each of our exchanges."""
    curve, metrics = [], mock.MagicMock(should_log=lambda step: True)
    metrics.log = lambda step, loss, largest, norm, **_: curve.append([loss, norm])
    metrics.device_memory_monitor.get_peak_stats.return_value = mock.Mock(max_reserved_gib=0, max_reserved_pct=0)
    with (
        as_under_torchrun(),
        mock.patch.object(titan.MetricsProcessor.Config, "build", return_value=metrics),
        mock.patch.object(titan.utils, "get_peak_flops", return_value=1.0),
        mock.patch.object(titan.dist_utils, "set_pg_timeouts"),
        mock.patch.object(titan.utils, "GarbageCollection"),
        mock.patch.object(titan.time, "sleep"),
    ):
        trainer = titan.Trainer(configure(folder, flags, dispatcher_alone))
        for part in trainer.model_parts:
            give_the_same_weights(part)
            for unit in (module for module in part.modules() if isinstance(module, FSDPModule)):
                unit.set_force_sum_reduction_for_comms(True)  # gloo has no other.
        if trainer.parallel_dims.pp_enabled:
            trainer.pp_schedule.step = functools.partial(step_on_whole_batches, trainer.pp_schedule.step)
        with exchange_log() as events:
            trainer.train()
        row_bytes = {event[3] for event in started(events, "combine")}
        if not trainer.parallel_dims.pp_enabled:
            routers = None if row_bytes else "layers.*.moe.router"
            with mc.record_traffic(trainer.model_parts, os.path.join(folder, "trace"), routers=routers) as recorder:
                trainer.train_step(trainer.batch_generator(trainer.dataloader))
                recorder.step()
            curve.pop()
        trainer.close()
    return torch.tensor(curve), row_bytes


def materialised(folder, flags):
    """The state, with the computed buffers, of a model that torchtitan has built on the meta device and sharded."""
    states = []

    def materialise(model, **_):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="error"):
            mc.materialize(model, "cpu")
        states.append(
            {name: whole(own).detach().clone() for name, own in (*model.named_parameters(), *model.named_buffers())}
        )

    with (
        mock.patch.object(qwen3.Qwen3Model, "to_empty"),
        mock.patch.object(titan.Trainer, "train"),
        mock.patch.object(qwen3.Qwen3Model, "init_weights", materialise),
    ):
        train(folder, flags)
    return {name.replace("._checkpoint_wrapped_module", ""): own for name, own in states[0].items()}
