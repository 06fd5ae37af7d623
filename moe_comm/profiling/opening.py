"""Opening a trace of either kind."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..stored import FilePath, files_with, resolved
from . import megatron
from .trace import Trace, header_files


@contextmanager
def open_trace(path: FilePath, steps: range | None = None, experts: int | None = None) -> Iterator[Trace]:
    """`experts` is for Megatron-Core's traces, which do not say how many there are."""
    folder = resolved(path)
    files = [] if header_files(folder) else files_with(".jsonl", folder)
    if not files:
        yield Trace(folder, steps)
        return
    with tempfile.TemporaryDirectory() as scratch:
        cut = megatron.rewrite(files, Path(scratch), experts)
        trace = Trace(Path(scratch), steps)
        trace.remarks += cut
        yield trace
