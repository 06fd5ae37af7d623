"""Opening a trace of any kind, and keeping what the commands write away from what they read."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..._util.files import FilePath, files_with, resolved
from . import megatron, sglang, vllm
from .foreign import Recording, has_text, rewrite
from .trace import Trace

#: The program that writes files with each suffix. If a folder has the files of several, the first is read.
_PROGRAMS = {".jsonl": megatron, ".npy": vllm, ".pt": sglang, ".json": sglang}
_OUR_FILE = re.compile(r"rank-\d{5}\.(?i:json|steps|routes|spans)")
#: What the JSON that our commands write says near its start.
_OUR_OUTPUTS = ('"moe_comm ', '"physical_to_logical_map"', '"traceEvents"', '"headline"', '"caveats"')
_MOST_NAMED = 5


@contextmanager
def open_trace(
    path: FilePath, steps: range | None = None, experts: int | None = None, stages: int | None = None
) -> Iterator[Trace]:
    """Opens a trace of ours, or another program's files as one.

    `experts` is for Megatron-Core's and vLLM's files, which do not say how many there are. `stages` is the number of
    pipeline stages, which Megatron-Core's do not say.
    """
    path = resolved(path)
    is_ours = path.is_dir() and any(_OUR_FILE.fullmatch(file.name) for file in path.iterdir())
    files, strays = ([], []) if is_ours else _foreign_files(path)
    if stages is not None and not (files and _PROGRAMS[files[0].suffix.lower()] is megatron):
        raise ValueError("--recorded-stages is only for Megatron-Core's router traces: leave it out")
    if not files:
        yield Trace(path, steps)
        return
    recording = _read(files, stages)
    if strays:
        names = ", ".join(file.name for file in strays[:_MOST_NAMED])
        more = f" and {len(strays) - _MOST_NAMED:,} more" if len(strays) > _MOST_NAMED else ""
        recording.caveats.append(f"Left out, as not of the same kind as {files[0].name}: {names}{more}.")
    with tempfile.TemporaryDirectory() as scratch:
        yield rewrite(recording, path, Path(scratch), steps, experts)


def _read(files: list[Path], stages: int | None) -> Recording:
    program = _PROGRAMS[files[0].suffix.lower()]
    return megatron.read(files, stages) if program is megatron else program.read(files)


def _foreign_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, and the others that a user might expect to be read."""
    by_suffix = [
        [file for file in files_with(suffix, path) if file == path or not file.name.startswith(".")]
        for suffix in _PROGRAMS
    ]
    for files in by_suffix:
        if chosen := list(filter(_is_recording, files)):
            others = sorted(set().union(*by_suffix) - set(chosen))
            return chosen, [file for file in others if not _is_known_stray(file)]
    return next(filter(None, by_suffix), []), []  # Their reader says what is wrong with them.


def _is_recording(file: Path) -> bool:
    """Returns whether a file is another program's routes or loads, whole or damaged."""
    program = _PROGRAMS.get(file.suffix.lower())
    return program is not None and file.is_file() and program.has_written(file)


def _is_known_stray(file: Path) -> bool:
    return megatron.is_sidecar(file) or any(has_text(file, text) for text in _OUR_OUTPUTS)


def require_safe_outputs(outputs: Mapping[str, FilePath | None], inputs: Iterable[FilePath | None]) -> None:
    """Raises `ValueError` if an output would replace an input, any recording, or another output.

    `outputs` has each path by its option. A path that is None was not given.
    """
    taken = [(resolved(path), "is read by this command") for path in inputs if path is not None]
    for option, path in outputs.items():
        if path is None:
            continue
        output = resolved(path).resolve()
        if output.is_dir() or _OUR_FILE.fullmatch(output.name) or _is_recording(output):
            raise ValueError(f"{option} must name a file that is not the trace or any other recording, but is {path}")
        for other, use in taken:
            if output == other.resolve() or (output.exists() and other.exists() and output.samefile(other)):
                raise ValueError(f"{option} must name another file, since {path} {use}")
        taken.append((output, f"is written by {option}"))
