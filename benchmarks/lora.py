"""A LoRA step on a frozen MoE layer, beside stock PEFT and the frozen GEMMs alone, and on each packed format.

Stock transformers and PEFT get as many experts as one rank holds, and send nothing. The floor is the four products with
frozen matrices that any method needs, evenly loaded, into buffers that exist.
"""

import argparse
import tempfile

import peft
import torch
import transformers
from common import benchmark, report

import moe_comm as mc
from moe_comm.kernels.packing import FORMATS
from moe_comm.tools.diagnostics.layer_bench import training_step
from moe_comm.tools.diagnostics.measure import median_seconds, peak_bytes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", default="512,1024,384,64,8", help="tokens on each rank, hidden, ffn, experts and top-k")
parser.add_argument("--lora-rank", type=int, default=16)
parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="by default, bfloat16 on a GPU and else float32")
parser.add_argument("--rounds", type=int, default=9)
options = parser.parse_args()
tokens, hidden, ffn, experts, top_k = map(int, options.shape.split(","))
dtype = getattr(torch, options.dtype or ("bfloat16" if torch.cuda.is_available() else "float32"))


def stock_model(count):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": ffn, "num_experts": count}
    rest = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.Qwen3MoeConfig(
        **sizes, **rest, num_experts_per_tok=top_k, norm_topk_prob=True, experts_implementation="grouped_mm"
    )
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config).to(dtype)


def with_lora(model):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=options.lora_rank, target_modules=[], target_parameters=targets)
    return peft.get_peft_model(model, config)


def step_of(model, x):
    block = model.get_base_model().model.layers[0].mlp.train()
    return training_step(block, block, x)


def floor_step(count, device):
    rows = max(tokens * top_k // count, 1)
    shapes = (count, 2 * ffn, hidden), (count, hidden, ffn), (rows, hidden), (rows, 2 * ffn), (rows, ffn)
    up, down, x, pre, activated = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    product, batches = torch.mm, list(zip(up, down, strict=True))
    if device.type == "cuda":  # A GPU is only kept busy by all experts at once.
        product, batches = torch.bmm, [(up, down)]
        x, pre, activated = (operand.repeat(count, 1, 1) for operand in (x, pre, activated))
    to_x, to_pre, to_activated = map(torch.empty_like, (x, pre, activated))

    def step():
        for of_up, of_down in batches:
            product(x, of_up.mT, out=to_pre)
            product(activated, of_down.mT, out=to_x)
            product(x, of_down, out=to_activated)
            product(pre, of_up, out=to_x)

    return step


transformers.logging.disable_progress_bar()
folder = tempfile.TemporaryDirectory()
stock_model(experts).save_pretrained(folder.name)  # Every rank writes its own copy, since nodes may share no disk.
with folder, benchmark() as topology:
    device, local_experts = topology.device, experts // topology.world_size
    if experts % topology.world_size or local_experts < top_k:
        parser.error("each rank needs an equal share of the experts, and at least top-k of them")
    torch.manual_seed(1 + topology.rank)
    x = torch.randn(1, tokens, hidden, dtype=dtype, device=device)
    steps = {"peft": step_of(with_lora(stock_model(local_experts).to(device)), x)}
    for format in (None, *options.formats):
        model = mc.hf.from_pretrained(folder.name, topology, dtype=dtype, expert_format=format)
        steps[format or "decoded"] = step_of(mc.parallelize(with_lora(model), topology, data_parallel=None), x)
    seconds = median_seconds({**steps, "floor": floor_step(local_experts, device)}, device, options.rounds)
    for name, step in steps.items():
        report(
            runner=name,
            ms=1e3 * seconds[name],
            speedup_over_peft=seconds["peft"] / seconds[name],
            over_floor=seconds[name] / seconds["floor"],
            over_decoded=seconds[name] / seconds["decoded"],
            peak_mib=peak_bytes(step, device) / 2**20,
        )
