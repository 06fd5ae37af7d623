"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "moe_comm"
#: From the top. A folder imports only from itself and from later lines.
LEVELS = """
__init__ __main__
public
cli
tools
hf
integrations
checkpoint
parallel
layer
experts
dispatch
routing
collectives kernels
comm
pricing
links
_util
_compat
"""
TOOL_LEVELS = """
diagnostics plan
cost record report
traces __init__
"""


def imports_of(file):
    """The package's files that `file` imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                paths = (source / name.name, source)
                yield next(f for path in paths for f in (path.with_suffix(".py"), path / "__init__.py") if f.exists())


@pytest.mark.parametrize(
    ("root", "levels"), [(PACKAGE, LEVELS), (PACKAGE / "tools", TOOL_LEVELS)], ids=["all", "tools"]
)
def test_imports_point_down_and_make_no_cycle(root, levels):
    level = {part: number for number, line in enumerate(levels.splitlines()) for part in line.split()}
    part_of = {file: file.relative_to(root).with_suffix("").parts[0] for file in root.rglob("*.py")}
    assert set(part_of.values()) == set(level)
    graph = {file: {other for other in imports_of(file) if other in part_of} for file in part_of}
    crossing = [(file, other) for file in graph for other in graph[file] if part_of[file] != part_of[other]]
    assert crossing
    assert [(file, other) for file, other in crossing if level[part_of[other]] <= level[part_of[file]]] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_the_package_leaves_slow_and_optional_libraries_alone():
    code = "import sys, moe_comm; print([name for name in ('transformers', 'peft', 'plotly') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_help_cost_and_report_run_without_torch(tmp_path):
    trace = Path(__file__).parent / "samples" / "trace-1"
    commands = [
        *(
            f"{command} --help"
            for command in ("", "plan", "place", "check", "tune", "bench layer", "bench collectives")
        ),
        "cost all-reduce --size 1GB --ranks 8",
        "cost step --model mixtral --ranks 64",
        f"report {trace} --html {tmp_path / 'page.html'}",
    ]
    code = """if True:
        import sys
        from moe_comm.cli import main
        for command in sys.argv[1:]:
            try:
                status = main(command.split())
            except SystemExit as stop:
                status = stop.code
            assert status == 0 and "torch" not in sys.modules, command
    """
    subprocess.run([sys.executable, "-c", code, *commands], check=True)


def test_submodules_and_public_names_come_on_first_use():
    code = "import moe_comm as mc; mc.links.Link, mc.collectives.price, mc.MoE; assert not hasattr(mc, 'nothing')"
    subprocess.run([sys.executable, "-c", code], check=True)
