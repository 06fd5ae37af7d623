"""Private names of other libraries are in one package, and the loss of one breaks only the feature that needs it."""

import ast
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import own_tokens, small_layer
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_comm as mc
from moe_comm._compat import lookup
from moe_comm._compat.compiler import uses_cuda_graph_trees
from moe_comm._compat.modules import WRAPPER_NAMES
from moe_comm._compat.torchtitan import importing_torchtitan

PACKAGE = Path(mc.__file__).parent
SOURCES = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py") if "_compat" not in file.parts}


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
    in_classes = {
        name.id
        for _, node in nodes
        if isinstance(node, ast.ClassDef)
        for statement in node.body
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for name in ast.walk(statement)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    }
    ours = defined | assigned | in_classes
    ours |= {"_replace", "_asdict", "_fields", "_native", "_compat", "_util", "_moe_comm_parallelism"}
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


WITHOUT_SOME_NAMES = """
import pytest, torch, torch._dynamo, torch.optim._muon, torch.utils._pytree

del torch.optim._muon.muon, torch.cuda._sleep, torch._C._set_sm_carveout_experimental, torch.utils._pytree.keystr
del torch.amp.GradScaler._unscale_grads_, torch.distributed.Reducer._reset_state

import moe_comm as mc

layer = mc.MoE(mc.TopKRouter(8, 4, 2), mc.Experts(8, 8, 4))
x, optimizer, losses = torch.randn(16, 8), torch.optim.Adam(layer.parameters(), lr=0.01), []
for _ in range(5):
    optimizer.zero_grad()
    losses.append((layer(x) - 1).square().mean())
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0]

with pytest.raises(ImportError, match=r"needs torch.optim._muon.muon, which torch .* does not have"):
    mc.Muon(mc.expert_parameters(layer)).step()
scaler = mc.GradScaler("cpu")
scaler.scale(layer(x).sum()).backward()
with pytest.raises(ImportError, match=r"needs GradScaler._unscale_grads_, which torch .* does not have"):
    scaler.step(optimizer)
"""


@pytest.mark.slow
def test_a_layer_trains_without_the_names_of_other_features_which_then_raise():
    result = subprocess.run([sys.executable, "-c", WITHOUT_SOME_NAMES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_installed_torch_has_every_name():
    missing = []
    for file in (PACKAGE / "_compat").glob("*.py"):
        paths = re.findall(r'private(?:_owner)?\("(torch[^"]*)"', file.read_text())
        missing += [path for path in paths if lookup.is_missing(lookup.private(path))]
    assert missing == []


def test_a_name_that_is_there_is_used_without_a_call_in_between():
    assert lookup.private("torch._C:_current_graph_task_id") is torch._C._current_graph_task_id
    assert lookup.private_owner("torch.autograd.forward_ad:_current_level") is torch.autograd.forward_ad


@pytest.mark.parametrize(
    "use",
    [
        lambda gone: gone(),
        lambda gone: gone.member,
        lambda gone: isinstance(1, gone),
        lambda gone: type(gone)("Derived", (gone,), {})(),
    ],
)
@pytest.mark.parametrize("path", ["torch.cuda:_gone", "torch._gone:name"])
def test_every_use_of_a_lost_name_raises(path, use):
    for gone in (lookup.private(path), lookup.private_owner(path)):
        with pytest.raises(ImportError, match=rf"needs {path.replace(':', '.')}, which torch .* install torch \d"):
            use(gone)


def fsdp_without_a_flag_that_accumulation_writes():
    model = mc.parallelize(small_layer(), mc.Topology(), data_parallel="fsdp")
    context = model._get_fsdp_state()._state_ctx
    batches = [own_tokens(4, 16, seed=seed) for seed in range(2)]
    model(batches[0]).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    del context.is_last_backward
    with pytest.raises(ImportError, match=r"needs FSDPStateContext\.is_last_backward, which torch"):
        mc.accumulate_gradients(model, batches, lambda x: model(x).sum())


def test_a_lost_attribute_of_fsdp_is_not_written_in_silence(two_ranks):
    two_ranks.run(fsdp_without_a_flag_that_accumulation_writes)


def test_a_lost_method_of_pipeline_schedules_is_an_error_when_one_is_prepared(monkeypatch):
    from torch.distributed.pipelining import schedules

    schedule = object.__new__(schedules.ScheduleDualPipeV)
    monkeypatch.delattr(schedules._PipelineScheduleRuntime, "_assert_unsharded")
    with pytest.raises(ImportError, match=r"needs ScheduleDualPipeV\._assert_unsharded, which torch"):
        mc.prepare_schedule(schedule)


def test_a_layer_is_refused_if_it_would_not_learn_of_conversions(monkeypatch):
    monkeypatch.delattr(torch.nn.Module, "_apply")
    with pytest.raises(ImportError, match=r"needs Module\._apply, which torch"):
        small_layer()


@pytest.mark.parametrize("installed", ["0.3.0", "0.40.0"])
def test_another_release_of_torchtitan_is_refused(installed):
    message = rf"needs torchtitan 0\.4, not {installed}"
    with mock.patch("importlib.metadata.version", return_value=installed), pytest.raises(ImportError, match=message):
        importing_torchtitan().__enter__()


def test_a_torchtitan_that_cannot_be_imported_is_an_error_that_names_the_releases():
    with (
        mock.patch("importlib.metadata.version", return_value="0.4.1"),
        pytest.raises(ImportError, match=r"needs torchtitan 0\.4 and a torch .* such as 2.*No module named"),
        importing_torchtitan(),
    ):
        importlib.import_module("torchtitan.a_module_that_has_moved")


@pytest.mark.parametrize(
    ("user", "name"),
    [
        (torch.amp.GradScaler.unscale_, "self._unscale_grads_("),
        (torch.nn.Module.to, "self._apply("),
        (torch.nn.Module.to_empty, "self._apply("),
        (DistributedDataParallel.__init__, "_ddp_params_and_buffers_to_ignore"),
        (inspect.unwrap(fully_shard).__code__, "_is_fsdp_managed_module"),
        (torch.nn.MultiheadAttention, "_reset_parameters"),
    ],
)
def test_torch_still_uses_what_is_overridden_or_set(user, name):
    assert name in inspect.getsource(user)


def test_the_names_that_wrappers_add():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped = torch.compile(checkpoint_wrapper(torch.nn.Linear(1, 1)))
    assert [name for name, _ in wrapped.named_modules()][-1] == ".".join(WRAPPER_NAMES)


def test_cuda_graph_trees_can_be_asked_for():
    container = mock.Mock(tree_manager=None)
    with mock.patch("torch._inductor.cudagraph_trees.local.tree_manager_containers", {0: container}):
        assert not uses_cuda_graph_trees(torch.device("cuda", 0))
        container.tree_manager = object()
        assert uses_cuda_graph_trees(torch.device("cuda", 0))
