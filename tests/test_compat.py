"""Private names of torch and transformers are in one module each, and their loss is an error."""

import ast
import importlib.util
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn.parallel import DistributedDataParallel

from moe_comm import torch_compat

PACKAGE = Path(torch_compat.__file__).parent
SOURCES = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py") if "compat" not in file.name}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def test_no_other_file_names_anything_private_of_another_library():
    nodes = [(file, node) for file, tree in SOURCES.items() for node in ast.walk(tree)]
    defined = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assigned = {
        node.attr
        for _, node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    ours = defined | assigned | {"_replace", "_asdict", "_fields", "_native", "_moe_comm_parallelism"}
    found = []
    for file, node in nodes:
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            names = [name.value for name in node.args[1:2] if isinstance(name, ast.Constant)]
        found += [f"{file.name}: {name}" for name in names if is_private(name) and name not in ours]
    assert found == []

    bases = [torch.nn.Module, torch.amp.GradScaler, torch.autograd.Function]
    if importlib.util.find_spec("transformers"):
        bases.append(importlib.import_module("transformers").Trainer)
    assert [name for name in defined if is_private(name) and any(hasattr(base, name) for base in bases)] == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.amp.GradScaler, "_unscale_grads_"),
        (torch.nn.Module, "_apply"),
        (DistributedDataParallel, "_set_params_and_buffers_to_ignore_for_model"),
        (torch._C, "_current_graph_task_id"),
    ],
)
def test_a_name_that_torch_has_dropped_is_an_error_on_import(monkeypatch, owner, name):
    spec = importlib.util.spec_from_file_location("again", torch_compat.__file__)
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=rf"moe_comm needs torch.*{name}, which torch .* does not have"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize(
    ("user", "name"),
    [
        (torch.amp.GradScaler.unscale_, "self._unscale_grads_("),
        (torch.nn.Module.to, "self._apply("),
        (torch.nn.Module.to_empty, "self._apply("),
        (DistributedDataParallel.__init__, "_ddp_params_and_buffers_to_ignore"),
        (FSDPParam, "self.unsharded_accumulated_grad"),
        (torch.nn.MultiheadAttention, "_reset_parameters"),
    ],
)
def test_torch_still_uses_what_is_overridden_or_set(user, name):
    assert name in inspect.getsource(user)


def test_the_names_that_wrappers_add():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped = torch.compile(checkpoint_wrapper(torch.nn.Linear(1, 1)))
    assert [name for name, _ in wrapped.named_modules()][-1] == ".".join(torch_compat.WRAPPER_NAMES)


def test_cuda_graph_trees_can_be_asked_for():
    with mock.patch("torch._inductor.cudagraph_trees.get_container") as container:
        container.return_value.tree_manager = None
        assert not torch_compat.uses_cuda_graph_trees(torch.device("cuda", 0))
        container.return_value.tree_manager = object()
        assert torch_compat.uses_cuda_graph_trees(torch.device("cuda", 0))
