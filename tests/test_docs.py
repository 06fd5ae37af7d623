"""The manual: its examples run, its links lead somewhere, and its API page matches the docstrings."""

import contextlib
import importlib.util
import inspect
import os
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from helpers import as_under_torchrun

import moe_comm as mc
from moe_comm.cli import main
from moe_comm.layer.dispatcher import DispatchPlan
from moe_comm.links import Link

ROOT = Path(__file__).parent.parent
HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None
PAGES = {page.name: page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def prose(path):
    """Without the code blocks, in which a call can look like a link, and a comment like a title."""
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """Runs the page's Python blocks in order, with its `moe-comm` lines between them."""
    names = {}
    with contextlib.chdir(folder), as_under_torchrun(), mock.patch.object(dist, "init_process_group"):
        for language, text in blocks(page):
            if language == "python":
                exec(compile(text, page, "exec"), names)
            elif dist.get_rank() == 0:
                for line in re.findall(r"^moe-comm (.*)", text, re.MULTILINE):
                    assert main(shlex.split(line, comments=True)) == 0, line
            dist.barrier()


@pytest.mark.slow
def test_the_dry_run_runs_outside_any_job(command):
    pytest.importorskip("triton")
    ((_, line),) = blocks("kernels.md")
    assert command(*shlex.split(line)[1:])


# `make gpu` runs the examples of gpus.md.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in ("gpus.md", "kernels.md")])
@pytest.mark.slow
def test_the_examples_run(two_ranks, tmp_path, page):
    if page == "pretraining.md":
        pytest.importorskip("transformers")
    if page in ("transformers.md", "trainers.md", "lora.md", "rl.md", "serving.md"):
        pytest.importorskip("pytorch_lightning" if page == "trainers.md" else "trl")
        from hf_models import letter_tokenizer, small_model

        small_model("qwen3_moe").save_pretrained(tmp_path / "moe-model")
        letter_tokenizer().save_pretrained(tmp_path / "moe-model")
        small_model("llama").save_pretrained(tmp_path / "dense-model")
    two_ranks.run(run_page, page, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert os.path.exists(target), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_api_page_is_current():
    pytest.importorskip("griffe")
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    assert PAGES["api.md"].read_text() == generator["page"](), "run `make docs`"


def test_the_api_page_has_every_name():
    modules = {"": mc, "collectives.": mc.collectives} | ({"hf.": mc.hf} if HAS_TRANSFORMERS else {})
    exported = {prefix + name for prefix, module in modules.items() for name in module.__all__} - {"collectives"}
    listed = set(re.findall(r"^### `(.*)`", PAGES["api.md"].read_text(), re.MULTILINE))
    assert exported - listed == set(), "add them to docs/generate_api.py"


def test_the_api_page_has_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    (\w+)  ", capsys.readouterr().out, re.MULTILINE)
    assert "report" in commands
    assert [name for name in commands if f"| `moe-comm {name}" not in PAGES["api.md"].read_text()] == []


def test_the_api_page_loses_no_word_of_a_docstring():
    """The parser takes what comes before a colon for a name or a type, and passes over lines that it cannot split."""
    words = " ".join(re.findall(r"\w+", PAGES["api.md"].read_text()))
    for name, thing in public_callables().items():
        own = re.findall(r"\w+", inspect.getdoc(thing).replace("Args:", "Arguments"))
        assert " ".join(own) in words, name


def public_callables():
    modules = [mc, mc.collectives, *([mc.hf] if HAS_TRANSFORMERS else [])]
    found = {name: getattr(module, name) for module in modules for name in module.__all__}
    found |= {"Link": Link, "DispatchPlan": DispatchPlan}
    for name, thing in list(found.items()):
        for method in ("forward", "from_mesh", "plan", "dispatch", "combine", "load", "save", "preset", "multiply"):
            if inspect.isclass(thing) and method in vars(thing):
                found[f"{name}.{method}"] = getattr(thing, method)
    for name in ("CheckpointError", "DispatchPlan", "Gemms", "Transport"):  # Users build none of these.
        del found[name]
    return {name: thing for name, thing in found.items() if callable(thing)}


@pytest.mark.parametrize("name", public_callables())
def test_help_gives_the_arguments_and_the_result(name):
    thing = public_callables()[name]
    text, signature = thing.__doc__, inspect.signature(thing)
    described = [arg for arg in signature.parameters if re.search(rf"`{arg}`|\b{arg}(, \w+)*: ", text)]
    assert described == [argument for argument in signature.parameters if argument != "self"]
    if not inspect.isclass(thing) and signature.return_annotation is not None:
        assert re.search("[Rr]eturns|Yields", text)
