"""Each page's Python blocks, in order on two ranks, with its `moe-comm` lines between them."""

import contextlib
import importlib.util
import inspect
import os
import re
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
PAGES = {page.name: page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    names = {}
    with contextlib.chdir(folder), as_under_torchrun(), mock.patch.object(dist, "init_process_group"):
        for language, text in blocks(page):
            if language == "python":
                exec(compile(text, page, "exec"), names)
            elif dist.get_rank() == 0:
                for line in re.findall(r"^moe-comm (.*)", text, re.MULTILINE):
                    assert main(shlex.split(line, comments=True)) == 0, line
            dist.barrier()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "gpus.md"])  # `make gpu` runs its.
@pytest.mark.slow
def test_the_examples_run(two_ranks, tmp_path, page):
    if page == "pretraining.md":
        pytest.importorskip("transformers")
    if page in ("transformers.md", "trainers.md"):
        pytest.importorskip("trl" if page == "transformers.md" else "pytorch_lightning")
        from hf_models import small_model

        small_model("qwen3_moe").save_pretrained(tmp_path / "moe-model")
        small_model("llama").save_pretrained(tmp_path / "dense-model")
    two_ranks.run(run_page, page, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert os.path.exists(target), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", mc.__all__)
def test_the_api_page_has_every_name_and_argument(name):
    text, thing = PAGES["api.md"].read_text(), getattr(mc, name)
    assert f"`{name}" in text
    if listed := re.search(rf"`{name}\(([^`]*)\)`", text):
        where = text if "..." in listed[1] else listed[1]
        assert [argument for argument in inspect.signature(thing).parameters if argument not in where] == []


def public_callables():
    modules = [mc, mc.collectives, *([mc.hf] if importlib.util.find_spec("transformers") else [])]
    found = {name: getattr(module, name) for module in modules for name in module.__all__}
    found |= {"Link": Link, "DispatchPlan": DispatchPlan}
    for name, thing in list(found.items()):
        for method in ("forward", "from_mesh", "plan", "dispatch", "combine", "load", "save", "preset"):
            if inspect.isclass(thing) and method in vars(thing):
                found[f"{name}.{method}"] = getattr(thing, method)
    del found["CheckpointError"], found["DispatchPlan"]  # Users build neither.
    return {name: thing for name, thing in found.items() if callable(thing)}


@pytest.mark.parametrize("name", public_callables())
def test_help_gives_the_arguments_and_the_result(name):
    thing = public_callables()[name]
    text, signature = thing.__doc__, inspect.signature(thing)
    described = [arg for arg in signature.parameters if re.search(rf"`{arg}`|\b{arg}(, \w+)*: ", text)]
    assert described == [argument for argument in signature.parameters if argument != "self"]
    if not inspect.isclass(thing) and signature.return_annotation is not None:
        assert re.search("[Rr]eturns|Yields", text)
