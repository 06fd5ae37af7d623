"""Opening a trace of any kind."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._util.files import FilePath, files_with, resolved
from . import megatron, sglang, vllm
from .foreign import rewrite
from .trace import Trace, header_files

#: The first suffix that a folder has decides, since other files lie beside the traces: Megatron-Core's `.pt`, say.
_READERS = {".jsonl": megatron.read, ".npy": vllm.read, ".pt": sglang.read, ".json": sglang.read}


@contextmanager
def open_trace(path: FilePath, steps: range | None = None, experts: int | None = None) -> Iterator[Trace]:
    """Opens a trace of ours, or another program's files as one.

    `experts` is for Megatron-Core's and vLLM's files, which do not say how many there are.
    """
    path = resolved(path)
    is_ours = header_files(path) or files_with(".steps", path)
    if not is_ours:
        for suffix, read in _READERS.items():
            if files := files_with(suffix, path):
                with tempfile.TemporaryDirectory() as scratch:
                    yield rewrite(read(files), path, Path(scratch), steps, experts)
                return
    yield Trace(path, steps)
