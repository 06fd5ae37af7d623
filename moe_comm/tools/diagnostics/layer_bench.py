"""Times dispatch, combine and the whole layer, beside the plain baseline."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._util.validation import require_positive_int
from ...comm.topology import Topology
from ...dispatch.config import DispatchConfig
from ...experts.modules import Experts
from ...layer.dispatcher import Dispatcher
from ...layer.moe import MoE
from ...parallel.initialisation import materialize
from ...parallel.parallelize import parallelize
from ...pricing.presets import Shape
from ...routing.top_k import TopKRouter
from .baseline import PlainPlan, plain_forward
from .measure import Work, host_and_device_seconds, largest, median_seconds, peak_bytes


def build_layer(shape: Shape, dtype: torch.dtype, config: DispatchConfig, topology: Topology) -> MoE:
    """Builds a sharded SwiGLU layer, with the same weights under any layout."""
    torch.manual_seed(0)
    with torch.device("meta"):
        router = TopKRouter(shape.hidden, shape.experts, shape.top_k)
        layer = MoE(router, Experts(shape.hidden, shape.ffn, shape.experts), dispatch=config).to(dtype)
    parallelize(layer, topology, data_parallel=None)
    check_room(2 * sum(p.nbytes for p in layer.parameters()), topology.device, topology.ranks_per_node)
    materialize(layer, topology.device)
    torch.manual_seed(1 + topology.rank)
    return layer


def training_step(layer: torch.nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Work:
    """Returns a function that runs both passes on `x`, and drops the gradients."""
    grad = torch.randn_like(x)

    def step() -> None:
        forward(x.detach().requires_grad_()).backward(grad)
        layer.zero_grad()

    return step


def bench_layer(
    shape: Shape, dtype: torch.dtype, config: DispatchConfig, topology: Topology, rounds: int, liger: bool = False
) -> dict[str, Any]:
    """Returns figures for "moe_comm", for "baseline" if `grouped_mm` takes the shape, and for "liger" if asked."""
    require_positive_int(**shape._asdict(), rounds=rounds)
    layer = build_layer(shape, dtype, config, topology)
    device = topology.device
    x = torch.randn(shape.tokens, shape.hidden, dtype=dtype, device=device)
    with torch.no_grad():
        routing = layer.router(x)
        dispatcher = Dispatcher(shape.experts, topology, dataclasses.replace(config, max_rows=None))
        plan = dispatcher.plan(routing)
        rows = plan.dispatch(x).wait().tokens
        plain = PlainPlan(routing, shape.experts, topology.experts.flat)
        plain_rows = plain.dispatch(x)

    def parts_to_time(dispatch: Work, combine: Work, forward: Callable[[Tensor], Tensor]) -> dict[str, Work]:
        inference = {"dispatch": dispatch, "combine": combine, "forward": lambda: forward(x)}
        parts: dict[str, Work] = {part: torch.no_grad()(work) for part, work in inference.items()}
        return parts | {"step": training_step(layer, forward, x)}

    runners = {
        "moe_comm": parts_to_time(
            lambda: dispatcher.plan(routing).dispatch(x).wait(), lambda: plan.combine(rows).wait(), layer
        )
    }
    result: dict[str, Any] = {"shape": shape._asdict(), "dtype": str(dtype).removeprefix("torch.")}
    if all(size * dtype.itemsize % 16 == 0 for size in (shape.hidden, shape.ffn)):
        runners["baseline"] = parts_to_time(
            lambda: PlainPlan(routing, shape.experts, topology.experts.flat).dispatch(x),
            lambda: plain.combine(plain_rows),
            lambda x: plain_forward(layer, x),
        )
        with torch.no_grad():
            ours, usual = layer(x).float(), plain_forward(layer, x).float()
        result["output_difference"] = largest(((ours - usual).norm() / usual.norm()).item(), device)

    if liger:
        theirs = _liger_forward(layer, topology)
        runners["liger"] = {"forward": torch.no_grad()(lambda: theirs(x)), "step": training_step(layer, theirs, x)}

    functions = {(name, part): work for name, parts in runners.items() for part, work in parts.items()}
    seconds = median_seconds(functions, device, rounds)
    delivered = shape.tokens * shape.top_k * shape.hidden * dtype.itemsize
    flops = 6 * shape.tokens * shape.top_k * shape.hidden * shape.ffn
    for name, parts in runners.items():
        took = {part: seconds[name, part] for part in parts}
        result[name] = {
            **{f"{part}_ms": 1e3 * value for part, value in took.items()},
            **{f"{part}_gb_per_s": delivered / took[part] / 1e9 for part in ("dispatch", "combine") if part in parts},
            "forward_tflops": flops / took["forward"] / 1e12,
            "step_tflops": 3 * flops / took["step"] / 1e12,
            "peak_mib": peak_bytes(parts["step"], device) / 2**20,
        }
        if device.type == "cuda":
            host, on_device = host_and_device_seconds(parts["step"], device, rounds)
            result[name] |= {"step_host_ms": 1e3 * host, "step_device_ms": 1e3 * on_device}
    return result


def _liger_forward(layer: MoE, topology: Topology) -> Callable[[Tensor], Tensor]:
    """Returns a forward pass through the layer's router and Liger's fused experts."""
    if topology.world_size > 1 or topology.device.type != "cuda":
        raise ValueError("Liger's fused MoE runs on one GPU: leave it out, or use one rank with CUDA")
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def forward(x: Tensor) -> Tensor:
        routing, weights = layer.router(x), layer.stacked()
        ids, gates = routing.expert_ids.int(), routing.weights.to(x.dtype)
        return LigerFusedMoEFunction.apply(x, weights.up, weights.down, ids, gates)

    return forward


def check_room(needed: int, device: torch.device, ranks_per_node: int = 1) -> None:
    """Raises if `needed` bytes are more than one rank's memory."""
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[1]
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks_per_node
    if needed > room:
        raise ValueError(
            f"this shape's weights and gradients take {needed / 2**30:.1f} GiB on a rank that has "
            f"{room / 2**30:.1f} GiB: use more ranks, or fewer experts"
        )
