"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "moe_comm"
#: From the top. A file counts under its own name if that is listed, and otherwise under its folder's. It imports
#: only from its own entry and from later lines.
LEVELS = """
__init__ __main__
public
cli
testing
placement/solver hf
integrations
profiling checkpoint
distributed/parallelize routing/replay
routing/training
distributed
layer
placement/migration placement/redundancy placement/lending
dispatch experts
routing collectives
costmodel
collectives/algorithms
collectives/steps
kernels placement distributed/topology distributed/lockstep
distributed/groups
links derivatives
choices lazy stored drawing units validation torch_compat
"""
LEVEL = {part: level for level, line in enumerate(LEVELS.splitlines()) for part in line.split()}


def imports_of(file):
    """The package's files that `file` imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                paths = (source / name.name, source)
                yield next(f for path in paths for f in (path.with_suffix(".py"), path / "__init__.py") if f.exists())


def part_of(file):
    name = file.relative_to(PACKAGE).with_suffix("")
    return str(name) if str(name) in LEVEL else name.parts[0]


def test_imports_point_down_and_make_no_cycle():
    graph = {file: set(imports_of(file)) for file in PACKAGE.rglob("*.py")}
    pairs = {(part_of(file), part_of(other)) for file, others in graph.items() for other in others}
    assert ("layer", "dispatch") in pairs
    assert [(part, other) for part, other in pairs if part != other and LEVEL[other] <= LEVEL[part]] == []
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
