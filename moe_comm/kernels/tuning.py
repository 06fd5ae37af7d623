"""The file in which `moe-comm tune` stores what it has measured. It is read once, and nothing else writes it."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import torch

from .._util.files import FilePath, resolved
from .._util.json_files import JsonFormat
from .._util.option_values import GEMMS

_FORMAT = JsonFormat("tuning", version=1, keys=("tiles", "gemms"))
_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
# No layer would ever look up a key of another form. Any name may be a GPU's, since a file serves many machines.
_TILE_KEY = re.compile(
    r".+, (up|plain|down backward|weight gradient|narrow|add|factor gradient), [1-9]\d* x [1-9]\d*, "
    r"(fp32|bf16|fp16) from (fp32|bf16|fp16|fp8), (decode|small|large)"
)
_GEMMS_KEY = re.compile(r".+, hidden [1-9]\d*, ffn [1-9]\d*")


class Tile(NamedTuple):
    """One program's part of a GEMM, and how it is compiled."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    blocks_per_sm: int  # how many such programs fit on one SM

    @classmethod
    def checked(cls, values: object) -> Self:
        """Builds a tile from a list in a tuning file. An error's text continues a sentence that names the tile."""
        sides = (16, 32, 64, 128, 256)
        allowed = (sides, sides[1:], sides[:-1], (1, 2, 4, 8, 16), range(1, 9), range(1, 9))
        if not isinstance(values, list) or len(values) != len(allowed):
            raise ValueError(f"must be a list of {', '.join(cls._fields)}, not {values!r}")
        for name, value, options in zip(cls._fields, values, allowed, strict=True):
            if value not in options:
                raise ValueError(f"has {name} {value!r}, which is not one of {list(options)}")
        return cls(*map(int, values))


@dataclass(eq=False)
class Tuning:
    """The measured choices. Each key names a GPU and a shape, so one file can serve many machines and models.

    The GEMMs cache what they derive from a tuning by its identity, so a tuning must not change while it is in use.
    """

    tiles: dict[str, Tile] = field(default_factory=dict)
    gemms: dict[str, str] = field(default_factory=dict)  # Each value is one of `GEMMS`.

    @classmethod
    def load(cls, path: FilePath) -> Self:
        content = _FORMAT.read(path)
        remedy = "mend it, or delete the file and tune again"
        tiles, gemms = content.get("tiles"), content.get("gemms")
        if not isinstance(tiles, dict) or not isinstance(gemms, dict):
            raise ValueError(f'{path} needs "tiles" and "gemms", which are both objects: {remedy}')
        tuning = cls(gemms=gemms)
        for key, values in tiles.items():
            try:
                tuning.tiles[key] = Tile.checked(values)
            except ValueError as error:
                raise ValueError(f'{path}: the tile "{key}" {error}: {remedy}') from None
        for key, gemm in gemms.items():
            if gemm not in GEMMS:
                raise ValueError(f'{path}: "{key}" must be one of {GEMMS}, not {gemm!r}: {remedy}')
        for entries, form, example in (
            (tiles, _TILE_KEY, "GPU, up, 2048 x 1536, bf16 from bf16, large"),
            (gemms, _GEMMS_KEY, "GPU, hidden 7168, ffn 2048"),
        ):
            for key in entries:
                if not form.fullmatch(key):
                    raise ValueError(f'{path}: the key "{key}" is not of the form "{example}": {remedy}')
        return tuning

    def save(self, path: FilePath) -> None:
        _FORMAT.write(path, vars(self))


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


def tuning_path() -> Path:
    return resolved(os.environ.get("MOE_COMM_TUNING") or "~/.cache/moe_comm/tuning.json")


_on_trial: list[Tuning] = []


def stored_tuning() -> Tuning:
    """Returns the tuning in the file, or the one that `trying` has put in its place."""
    return _on_trial[-1] if _on_trial else _read_once()


@functools.cache
def _read_once() -> Tuning:
    # The default file may be missing, but one that the user has named must exist.
    if os.environ.get("MOE_COMM_TUNING") or tuning_path().exists():
        return Tuning.load(tuning_path())
    return Tuning()


@contextmanager
def trying(tuning: Tuning) -> Iterator[None]:
    """Puts `tuning` in the place of the stored one."""
    _on_trial.append(tuning)
    try:
        yield
    finally:
        _on_trial.pop()
