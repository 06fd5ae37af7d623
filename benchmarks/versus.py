"""moe_comm beside other libraries' expert-parallel layers and the bare GEMMs, taking turns in one run.

docs/benchmarks.md says what to install. All layers get the router of one transformers Qwen3-MoE block.
"""

import argparse
import copy

import torch
from common import FINE, benchmark, report
from peers import PEERS
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import moe_comm as mc
from moe_comm.pricing.presets import Shape
from moe_comm.tools.diagnostics.layer_bench import training_step
from moe_comm.tools.diagnostics.measure import median_seconds

SHAPES = {"fine": FINE, "coarse": Shape(2048, 512, 1024, 8, 2), "decode": FINE._replace(tokens=16)}


def layers(shape, topology, dtype, peers):
    torch.manual_seed(0)
    sizes = {"hidden_size": shape.hidden, "moe_intermediate_size": shape.ffn, "num_experts": shape.experts}
    small = {"vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(**sizes, **small, num_experts_per_tok=shape.top_k, norm_topk_prob=True)
    model = Qwen3MoeForCausalLM(config).to(topology.device, dtype)
    block = copy.deepcopy(model.model.layers[0].mlp)

    router = mc.TopKRouter(shape.hidden, shape.experts, shape.top_k)
    ours = mc.MoE(router, mc.Experts(shape.hidden, shape.ffn, shape.experts)).to(topology.device, dtype)
    ours.load_state_dict({key.replace("gate.", "router."): value for key, value in block.state_dict().items()})
    mc.parallelize(ours, topology, data_parallel=None)

    return block, {**{name: PEERS[name](copy.deepcopy(model), shape, topology) for name in peers}, "moe_comm": ours}


def output_of(layer):
    return lambda x: y[0] if isinstance(y := layer(x), tuple) else y


def bare_gemms(layer, shape, trains):
    """The GEMMs of a rank's experts under an even load, with nothing allocated or moved."""
    up, down = (weight.detach() for weight in layer.experts.parameters())
    rows = max(shape.tokens * shape.top_k // len(up), 1)
    x, pre, hidden = (up.new_ones(rows, size) for size in (shape.hidden, 2 * shape.ffn, shape.ffn))
    gemms = []
    for w1, w2 in zip(up, down, strict=True):
        gemms += [(x, w1.T), (hidden, w2.T)] + [(x, w2), (pre, w1), (x.T, hidden), (pre.T, x)] * trains
    outs = {(len(a), b.shape[1]): a @ b for a, b in gemms}
    return lambda: [torch.mm(a, b, out=outs[len(a), b.shape[1]]) for a, b in gemms]


def kept_for_backward(layer, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output_of(layer)(x.detach().requires_grad_())
    saved = [getattr(tensor, "elem", tensor) for tensor in saved]  # Functional collectives wrap their results.
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def measure(name, topology, dtype, skew, rounds, peers):
    shape, trains = SHAPES.get(name) or Shape(*map(int, name.split(","))), name != "decode"
    block, runners = layers(shape, topology, dtype, peers)
    torch.manual_seed(1 + topology.rank)
    x = torch.randn(1, shape.tokens, shape.hidden, device=topology.device, dtype=dtype)
    x += skew * torch.nn.functional.normalize(block.gate.weight.detach()[: shape.top_k], dim=1).sum(0)
    if dtype == torch.float32:  # In bf16, the two routers break near ties differently.
        torch.testing.assert_close(runners["moe_comm"](x[:, :64]), block(x[:, :64]), rtol=1e-4, atol=1e-5)

    def step(layer):
        layer.train(trains)
        return training_step(layer, output_of(layer), x) if trains else torch.no_grad()(lambda: layer(x))

    steps = {runner: step(layer) for runner, layer in runners.items()}
    steps["gemms"] = bare_gemms(runners["moe_comm"], shape, trains)
    seconds = median_seconds(steps, topology.device, rounds=rounds if trains else 100, warm_up=1)
    figures = {f"{runner}_ms": 1e3 * took for runner, took in seconds.items()}
    fastest = min(peers, key=seconds.get)
    figures |= {"fastest_peer": fastest, "speedup": seconds[fastest] / seconds["moe_comm"]}
    figures["over_gemms"] = seconds["moe_comm"] / seconds["gemms"]
    if trains:
        figures["kept_share"] = kept_for_backward(runners["moe_comm"], x) / kept_for_backward(runners[fastest], x)
    report(shape=name, **figures)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shapes", nargs="+", help=f"{', '.join(SHAPES)}, or TOKENS,HIDDEN,FFN,EXPERTS,TOP_K")
parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: those that compute in this dtype")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--skew", type=float, default=0.0, help="raises the first experts' logits by this many deviations")
parser.add_argument("--rounds", type=int, default=9)
options = parser.parse_args()
options.peers = options.peers or [name for name in PEERS if options.bf16 or name != "torchtitan"]
with benchmark() as topology:
    for shape_name in options.shapes:
        measure(
            shape_name,
            topology,
            torch.bfloat16 if options.bf16 else torch.float32,
            options.skew,
            options.rounds,
            options.peers,
        )
