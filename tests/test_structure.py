"""Imports point one way, and only the stores ask what form the experts' weights have."""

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
public transports
cli
tools
trainer
integrations
record
hf traces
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
TRAINER_FILES = ("__init__", "trainer", "trainer_health")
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
    # The trainers record traces, and a trace describes a transformers model. So these have places of their own.
    part_of |= {file: file.parent.name for file in part_of if file.parent.name in ("record", "traces")}
    part_of |= {file: "trainer" for file in part_of if file.parent.name == "hf" and file.stem in TRAINER_FILES}
    assert set(part_of.values()) == set(level)
    graph = {file: {other for other in imports_of(file) if other in part_of} for file in part_of}
    crossing = [(file, other) for file in graph for other in graph[file] if part_of[file] != part_of[other]]
    assert crossing
    assert [(file, other) for file, other in crossing if level[part_of[other]] <= level[part_of[file]]] == []
    graphlib.TopologicalSorter(graph).prepare()


STORES = PACKAGE / "experts" / "stores"
FORMS = {"DTensor", "ModuleList", "Experts"}
#: A function that uses one of these names has the experts' weights in hand.
WAYS_TO_EXPERTS = {"experts", "stacked", "weights", "expert_parameters", "by_parameter", "stores_by_parameter", "store"}
MAY_ASK = {
    ("layer/moe.py", "__init__"),  # It checks the user's argument.
    ("tools/diagnostics/reference.py", "_expert"),  # The reference shares no code with what it checks.
    ("checkpoint/optimizers.py", "_empty"),  # Its test is for any parameter of FSDP's, and the store answers the rest.
}
#: These files test for DTensors among tokens, dense parameters, state dicts' entries or the user's own values.
MAY_TEST_OTHER_TENSORS = """
_compat/state_dicts.py _util/dtensors.py layer/base.py hf/adapter.py hf/conversion.py hf/peft_saving.py
checkpoint/extras.py checkpoint/optimizers.py checkpoint/pickling.py checkpoint/state.py
parallel/fsdp.py parallel/gradients.py parallel/guards.py parallel/init_functions.py parallel/initialisation.py
parallel/muon.py parallel/parallelize.py
"""


def names_in(node):
    return {getattr(inner, "id", None) or getattr(inner, "attr", None) for inner in ast.walk(node)}


def classes_tested_in(node):
    calls = (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))
    tests = (call for call in calls if getattr(call.func, "id", None) in ("isinstance", "issubclass"))
    return {name for test in tests for name in names_in(test.args[1]) if name}


def questions_about_form(name, source):
    """Says where the file `name` asks what only a store may ask."""
    tree = ast.parse(source)
    if names_in(tree) & {"lora_A", "lora_B"}:
        yield f"{name} reads LoRA's matrices"
    tested = classes_tested_in(tree)
    if any(kind.endswith("Store") for kind in tested):
        yield f"{name} asks which store it has"
    if "DTensor" in tested and name not in MAY_TEST_OTHER_TENSORS.split():
        yield f"{name} tests for a DTensor"
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        asks = classes_tested_in(function) & FORMS and names_in(function) & WAYS_TO_EXPERTS
        if asks and (name, function.name) not in MAY_ASK:
            yield f"{name} asks about the experts' form in {function.name}"


def test_only_the_stores_ask_what_form_the_experts_have():
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py") if file.parent != STORES}
    assert [found for name, file in files.items() for found in questions_about_form(name, file.read_text())] == []


@pytest.mark.parametrize(
    "question",
    [
        "isinstance(layer.experts, nn.ModuleList)",
        "any(isinstance(p, DTensor) for p in layer.experts.parameters())",
        "isinstance(layer.store, FsdpStore)",
        "layer.experts.lora_B",
    ],
)
def test_a_question_about_the_form_is_noticed(question):
    assert list(questions_about_form("parallel/fsdp.py", f"def ask(layer): return {question}"))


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
