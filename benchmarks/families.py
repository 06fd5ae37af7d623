"""Saves, loads, trains and exports a small model of each MoE family, and writes the table in docs/families.md.

torchrun --nproc-per-node 2 benchmarks/families.py [FAMILY ...]

Each check takes one step of SGD on two ranks, beside the stock model, and compares the logits and the weights that
result. A wrong result, or a family that cannot be shrunk, ends the run with an error.
"""

import copy
import functools
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from shrinking import batch_of, families, small_model, takes_images, text_model

import moe_comm as mc
from moe_comm.hf.filling import stack_names
from moe_comm.parallel.discovery import layers, topology_of

PAGE = Path(__file__).parents[1] / "docs/families.md"
COLUMNS = ("Family", "Trains", "LoRA", "Images", "Overlap", "Back end")
TOLERANCE = 1e-3
#: Text alone does not reach all weights of these families' decoders and heads.
WITH_UNUSED_WEIGHTS = ("inkling2_loop", "nemo_speechlm")
#: The table's words for each of `convert`'s reasons.
REFUSALS = {
    "normalises each expert's output": "no: it normalises each expert's output",
    "is not behind transformers' experts interface": "no: it lacks the experts interface",
    "share their experts": "no: two layers share their experts",
}
#: transformers would make new process groups for each model, whose threads make a whole sweep five times as slow.
_shared_mesh = functools.cache(dist.init_device_mesh)


def sweep(family, folder, topology):
    """Returns the family's cells in the table, by column. Every rank calls it, with the same empty `folder`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = Path(folder, "source")
    if topology.rank == 0:
        small_model(family).save_pretrained(source)
    dist.barrier()
    stock = _stock(source)
    cells = dict.fromkeys(COLUMNS, "") | {"Family": f"`{family}`", "Back end": _as_back_end(source, stock)}
    try:
        ours = mc.hf.from_pretrained(source, topology)
    except ValueError as error:
        reasons = [words for reason, words in REFUSALS.items() if reason in str(error)]
        if not reasons:
            raise
        return cells | {"Trains": reasons[0]}

    assert type(ours.config) is type(stock.config), "the config was read as another family's"
    # Only the first rank has an image, which is the case that needs moe_comm's care.
    batch = batch_of(stock, topology.rank, has_image=takes_images(stock) and topology.rank == 0)
    stacks = sorted({".".join(name.split(".")[-2:]) for layer in layers(ours) for name in stack_names(layer)})
    blocks = [layer.block for layer in layers(ours)]
    if any("forward" in vars(block) for block in blocks):
        cells["Overlap"] = "yes"
    elif any("shared" in name for block in blocks for name, _ in block.named_children()):
        cells["Overlap"] = "no"
    _train_and_export(ours, copy.deepcopy(stock), stock, batch, Path(folder, "tuned"))
    cells |= {"Trains": "yes", "Images": "yes" if takes_images(stock) else ""}

    ours, adapted = (
        _with_lora(model, stacks) for model in (mc.hf.from_pretrained(source, topology), copy.deepcopy(stock))
    )
    _train_and_export(ours, adapted, stock, batch, Path(folder, "merged"))
    return cells | {"LoRA": "yes"}


def _stock(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    model, problems = model_class.from_pretrained(folder, config=config, output_loading_info=True, **options)
    assert not any(problems.values()), f"transformers does not load {folder} whole: {problems}"
    return model


def _with_lora(model, stacks):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def _backward(model, batch):
    """Returns the logits of the real tokens. The seed gives both models the same dropout and router noise."""
    torch.manual_seed(0)
    logits = model.train()(**batch).logits[batch["attention_mask"].bool()]
    logits.sin().sum().backward()
    return logits.detach()


def _stock_backward(stock, batch):
    """Returns this rank's logits, and leaves the mean of the ranks' gradients."""
    logits = _backward(text_model(stock), batch)
    parameters = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    dist.all_reduce(total := torch.cat([gradient.flatten() for gradient in gradients]))
    for parameter, part in zip(parameters, total.split([each.numel() for each in parameters]), strict=True):
        parameter.grad = part.view_as(parameter) / dist.get_world_size()
    return logits


def _train_and_export(ours, stock, untrained, batch, folder):
    """Takes a step with `ours` and with `stock`, and compares how the export and `stock` differ from `untrained`."""
    before = untrained.state_dict()
    logits = _stock_backward(stock, batch)
    options = {"find_unused_parameters": True} if ours.config.model_type in WITH_UNUSED_WEIGHTS else {}
    wrapper = mc.parallelize(text_model(ours), topology_of(ours), **options)
    _require_close({"logits": _backward(wrapper, batch)}, {"logits": logits})
    wrapper(**batch)  # DDP raises here if the backward pass has left it waiting for a gradient.
    for model in (ours, stock):
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    mc.hf.save_pretrained(ours, folder, merge_adapters=True)

    def change(model):
        # Gemma 4 has infinite bounds among its buffers.
        return {
            name: each.float().nan_to_num() - before[name].nan_to_num() for name, each in model.state_dict().items()
        }

    expected = change(stock.merge_and_unload() if isinstance(stock, peft.PeftModel) else stock)
    assert any(tensor.any() for name, tensor in expected.items() if ".experts." in name), "no expert has changed"
    exported = _stock(folder)
    assert type(exported.config) is type(ours.config), "the export is of another family"
    _require_close(change(exported), expected)


def _as_back_end(source, stock):
    """Says whether moe_comm works as the back end of transformers' own expert parallelism."""
    try:
        return "yes" if layers(_check_sharded_by_transformers(source, stock, ep_implementation="moe_comm")) else "no"
    except (AssertionError, RuntimeError, ValueError):
        try:
            _check_sharded_by_transformers(source, stock)
        except (AssertionError, RuntimeError, ValueError):  # The family fails with transformers' own back end too.
            return "no"
        raise


def _check_sharded_by_transformers(source, stock, **options):
    """Compares the logits and the gradients with the stock model's, and returns the sharded model."""
    stock, size = copy.deepcopy(stock), dist.get_world_size()
    layout = transformers.distributed.DistributedConfig(fsdp_size=size, ep_size=size, **options)
    with mock.patch.object(dist, "init_device_mesh", _shared_mesh):
        ours = _stock(source, distributed_config=layout)
    batch = batch_of(stock, dist.get_rank())
    _require_close({"logits": _backward(text_model(ours), batch)}, {"logits": _stock_backward(stock, batch)})
    gradients = {name: each.grad for name, each in ours.named_parameters() if each.grad is not None}
    whole = {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in gradients.items()}
    expected = {name: each.grad for name, each in stock.named_parameters() if name in whole or each.grad.any()}
    _require_close(whole, expected)
    return ours


def _require_close(ours, expected):
    """Compares tensors by name, and raises on every rank. A tensor that is nearly zero is all rounding."""
    assert ours.keys() == expected.keys(), sorted(ours.keys() ^ expected.keys())
    floor = TOLERANCE * max(tensor.norm() for tensor in expected.values())
    errors = {name: (ours[name] - each).norm() / each.norm().clamp(min=floor) for name, each in expected.items()}
    wrong = [None] * dist.get_world_size()
    dist.all_gather_object(wrong, {name: error.item() for name, error in errors.items() if not error < TOLERANCE})
    assert not any(wrong), f"these differ from the stock model's, by rank: {wrong}"


def read_table():
    """Returns the page's cells, by family and column."""
    lines = re.findall(r"^\| (`[\w-]+` \|.*)\|$", PAGE.read_text(), re.MULTILINE)
    rows = [dict(zip(COLUMNS, map(str.strip, line.split("|")), strict=True)) for line in lines]
    return {row["Family"].strip("`"): row for row in rows}


def write_table(rows):
    """Replaces the table, which ends the page, and the sentence before it."""
    trained = sum(row["Trains"] == "yes" for row in rows.values())
    release = ".".join(transformers.__version__.split(".")[:2])
    lines = [f"Of the {len(rows)} MoE families in transformers {release}, {trained} train.", ""]
    lines += [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|"]
    lines += [f"| {' | '.join(rows[family].values())} |".replace("  ", " ") for family in sorted(rows)]
    PAGE.write_text(PAGE.read_text().partition("\nOf the ")[0].rstrip() + "\n\n" + "\n".join(lines) + "\n")


def main(chosen):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    topology, rows = mc.Topology(), read_table() if chosen else {}
    for family in chosen or families():
        with tempfile.TemporaryDirectory() as folder:
            rows[family] = sweep(family, topology.world.gather_objects(folder)[0], topology)
            dist.barrier()
        if topology.rank == 0:
            print(rows[family], flush=True)
    if topology.rank == 0:
        write_table(rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
