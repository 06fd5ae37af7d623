"""What the scripts that load exports in a server's own code have in common."""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import sys
import traceback
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

NOT_NEEDED = """
IPython anthropic fastapi gguf ijson jsonschema llguidance meteorjson mistral_common openai openai_harmony
partial_json_parser prometheus_client referencing requests sentencepiece setproctitle sgl_kernel soundfile
starlette tiktoken torchvision tvm_ffi uvicorn uvloop xgrammar
"""


def check_cases(check):
    """Calls `check` on each case in the folder that the command line gives, or on those that it names, and exits."""
    root, names = Path(sys.argv[1]), sys.argv[2:]
    failures = 0
    for case in [root / name for name in names] or sorted(root.glob("*/")):
        try:
            print(f"{case.name}: {check(case)}", flush=True)
        except Exception:
            print(f"{case.name}: FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
            failures += 1
    sys.exit(bool(failures))


class _AnyClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _any_class(name)

    def __getitem__(cls, key):
        return cls


def _any_class(name):
    members = {
        "__init__": lambda self, *args, **kwargs: None,
        "__init_subclass__": lambda cls, **kwargs: None,
        "__get_pydantic_core_schema__": classmethod(lambda cls, *args: {"type": "any"}),
    }
    return _AnyClass(name, (), members)


class _AnyModule(types.ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _any_class(name))


class StandIns(importlib.abc.Loader):
    """An import hook for the packages that a server imports, but does not need in order to load a model."""

    def __init__(self):
        self.packages = {name for name in NOT_NEEDED.split() if importlib.util.find_spec(name) is None}

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _AnyModule(spec.name)

    def exec_module(self, module):
        pass


def spoil(model):
    """Fills the parameters with NaN, so that whatever a loader leaves out shows."""
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)


def tensors_in(folder):
    files = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def assert_holds(model, folder, of_mtp=False):
    """Asserts that every parameter was filled, and that every tensor of the export, or of its MTP, is in one."""
    unfilled = [name for name, parameter in model.named_parameters() if parameter.isnan().any()]
    assert not unfilled, f"nothing was loaded into {unfilled}"
    held = torch.cat([tensor.flatten().float() for tensor in (*model.parameters(), *model.buffers())]).unique()
    tensors = {name: tensor for name, tensor in tensors_in(folder).items() if (".layers.2." in name) == of_mtp}

    def is_held(values):  # A server keeps a few small tensors in bf16, whatever the model's dtype.
        return torch.isin(values, held).all() or torch.isin(values.bfloat16().float(), held).all()

    dropped = [name for name, tensor in tensors.items() if not is_held(tensor.flatten()[:256])]
    assert not dropped, f"the loader dropped {dropped}"
    return len(tensors)


def assert_same_change(base, merged, changes):
    """Asserts that the adapters' `changes`, by parameter, are what merging them did to the server's parameters."""
    assert any("w13" in name for name in changes), "the experts have no adapter"
    for name, parameter in merged.items():
        change = changes.get(name, torch.zeros(()))
        assert torch.allclose(base[name] + change, parameter, atol=1e-5), f"the adapters differ in {name}"


def parameters_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
