"""Importing the package hooks nothing in torch, and no source file reads a stack frame."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "moe_comm"
FRAME_NAMES = {
    *("_getframe", "_current_frames", "currentframe", "getouterframes", "walk_stack", "extract_stack"),
    *("f_back", "f_locals", "f_globals", "f_code", "tb_frame", "gi_frame"),
}

IMPORTS_EVERYTHING = """
import importlib, pkgutil, sys
import torch

def hooks():
    owners = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    tables = [table for owner in owners for name, table in vars(owner).items() if name.startswith("_global_")]
    found = [hook for table in tables if isinstance(table, dict) for hook in table.values()]
    names = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in found]
    return sorted(name for name in names if name.startswith("moe_comm"))

import moe_comm as mc
for module in pkgutil.walk_packages(mc.__path__, "moe_comm."):
    if not module.name.endswith("__main__"):
        try:
            importlib.import_module(module.name)
        except ImportError:  # An optional dependency is missing.
            pass
assert "moe_comm.parallel.wrapper_guard" in sys.modules
assert hooks() == [], hooks()
assert torch.overrides._get_current_function_mode() is None
assert torch.utils._python_dispatch._get_current_dispatch_mode() is None

mc.MoE(mc.TopKRouter(8, 4, 2), mc.Experts(8, 4, 4))
assert hooks() == [], hooks()
for _ in range(2):
    mc.MoE(mc.TopKRouter(8, 4, 2, z_loss=0.1), mc.Experts(8, 4, 4))
assert hooks() == ["moe_comm.layer.model_calls"], hooks()
"""


@pytest.mark.slow
def test_importing_installs_no_process_wide_hook():
    result = subprocess.run([sys.executable, "-c", IMPORTS_EVERYTHING], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def reads_frames(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and (node.attr in FRAME_NAMES or ast.unparse(node) == "inspect.stack"):
            return True
        if isinstance(node, ast.ImportFrom):
            forbidden = FRAME_NAMES | {"stack"} if node.module == "inspect" else FRAME_NAMES
            if any(alias.name in forbidden for alias in node.names):
                return True
    return False


def test_no_source_file_reads_a_stack_frame():
    assert all(map(reads_frames, ["sys._getframe(1)", "inspect.stack()", "from inspect import currentframe"]))
    readers = {path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if reads_frames(path.read_text())}
    assert readers == set()
