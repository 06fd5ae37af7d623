"""The architecture page lists the files that a token really passes through."""

import re
import sys
from pathlib import Path

import torch
from helpers import needs_triton

import moe_comm as mc
from moe_comm.kernels import ExpertInput
from moe_comm.pricing.presets import PRESETS
from moe_comm.tools.diagnostics.dry_run import fake_job, logged_step, meta_layer

PACKAGE = Path(mc.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
SHAPE = PRESETS["qwen3-moe"]


def holds_tokens(value):
    if isinstance(value, torch.Tensor):
        return value.dim() == 2 and SHAPE.hidden <= value.shape[1] and value.dtype in (torch.bfloat16, torch.uint8)
    return isinstance(value, ExpertInput)


@needs_triton
def test_the_files_that_are_handed_a_token():
    called, handed = set(), set()

    def note(frame, event, _):
        file = Path(frame.f_code.co_filename)
        if event == "call" and file.is_relative_to(PACKAGE):
            name = file.relative_to(PACKAGE).as_posix()
            called.add(name)
            if not name.startswith(("_util/", "_compat/", "tools/")) and any(
                map(holds_tokens, frame.f_locals.values())
            ):
                handed.add(name)

    with fake_job(8) as topology:
        layer = meta_layer(SHAPE, torch.bfloat16, mc.DispatchConfig(), topology)
        logged_step(layer, SHAPE.tokens)
        layer.register_forward_pre_hook(lambda *_: sys.setprofile(note))
        layer.register_forward_hook(lambda *_: sys.setprofile(None), always_call=True)
        logged_step(layer, SHAPE.tokens)

    section = PAGE.partition("## The path of a token")[2].partition("\n## ")[0]
    path, deciders = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)
    assert set(re.findall(r"`([\w/]+\.py)`", path)) == handed
    assert set(re.findall(r"`([\w/]+\.py)`", deciders)) <= called - handed


def test_every_file_and_folder_that_the_page_names_exists():
    names = re.findall(r"`(\w+/[\w/]*(?:\.py|\.html)?)`", PAGE)
    assert len(names) > 40
    assert [name for name in names if not (PACKAGE / name).exists() and not (PACKAGE.parent / name).exists()] == []
