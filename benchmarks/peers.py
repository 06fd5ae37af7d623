"""Other libraries' expert-parallel layers, of one shape and over all ranks. Each is imported when it is built."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh


def deepspeed_layer(model, shape, topology):
    """AutoEP, which takes over the block of a transformers `model`."""
    import deepspeed
    from deepspeed.module_inject.auto_ep import AutoEP
    from deepspeed.module_inject.auto_ep_config import parse_autoep_config

    deepspeed.init_distributed(dist.get_backend())
    converter = AutoEP(model, parse_autoep_config({"enabled": True, "autoep_size": topology.world_size}))
    converter.replace_moe_layers(converter.ep_parser(), topology.world_size, topology.rank)
    model.model.layers[0].mlp.ep_group = dist.group.WORLD
    return model.model.layers[0].mlp


def megatron_layer(model, shape, topology):
    """With the `allgather` dispatcher, its fastest here, and without Transformer Engine. Its experts are its own."""
    if topology.device.type == "cpu":
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: "cpu",
            Stream=mock.Mock(),
            current_stream=mock.Mock(),
            stream=contextlib.nullcontext,
        ).start()
    from megatron.core import parallel_state
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.spec_utils import build_module

    moe_utils.te_general_gemm = None
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(expert_model_parallel_size=topology.world_size)
    sizes = {"hidden_size": shape.hidden, "moe_ffn_hidden_size": shape.ffn, "num_moe_experts": shape.experts}
    swiglu = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
    routing = {"moe_router_topk": shape.top_k, "moe_router_load_balancing_type": "none"}
    layout = {"expert_model_parallel_size": topology.world_size, "moe_token_dispatcher_type": "allgather"}
    config = TransformerConfig(
        num_layers=1, num_attention_heads=1, use_cpu_initialization=True, **sizes, **swiglu, **routing, **layout
    )
    spec = get_moe_module_spec(use_te=False, num_experts=shape.experts, moe_grouped_gemm=False)
    layer = build_module(spec, config=config, layer_number=1).to(topology.device, model.dtype)
    layer.router.weight.data.copy_(model.model.layers[0].mlp.gate.weight)
    return layer


class TorchtitanLayer(torch.nn.Module):
    """Its routed experts and all-to-all dispatcher, behind the block's router. It always computes in bf16."""

    def __init__(self, model, shape, topology):
        from torchtitan.distributed.utils import set_spmd_backend
        from torchtitan.models.common.moe import GroupedExperts, RoutedExperts
        from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher

        super().__init__()
        set_spmd_backend("partial_dtensor")
        own = GroupedExperts.Config(
            dim=shape.hidden, hidden_dim=shape.ffn, num_experts=shape.experts // topology.world_size
        )
        dispatcher = AllToAllTokenDispatcher.Config(num_experts=shape.experts, top_k=shape.top_k)
        self.experts = RoutedExperts.Config(inner_experts=own, token_dispatcher=dispatcher).build()
        self.experts.token_dispatcher.wire_meshes(
            ep_mesh=init_device_mesh(topology.device.type, (topology.world_size,))
        )
        for weight in self.experts.to(topology.device, model.dtype).parameters():
            torch.nn.init.normal_(weight, std=0.02)
        self.router = model.model.layers[0].mlp.gate

    def forward(self, x):
        logits, gates, ids = self.router(x)
        return self.experts(x, gates[None].float(), ids[None], ids.ravel().bincount(minlength=logits.shape[1]))


PEERS = {"deepspeed": deepspeed_layer, "megatron": megatron_layer, "torchtitan": TorchtitanLayer}
