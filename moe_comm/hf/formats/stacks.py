"""Reading a rank's part of a stack of experts, one expert at a time, as floats or as packed bytes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.packing import Packing, Sections
from ...kernels.quantising import quantise, usual_packing
from .encoding import Encoding
from .files import Files


class StoredStack(NamedTuple):
    """Where files have the matrices of one of the model's stacks."""

    #: The names of the weights that lie one below the other, as gate and up do. A part has one name for each expert,
    #: or one for a tensor with all experts.
    parts: tuple[tuple[str, ...], ...]
    shape: tuple[int, int, int]  # the experts, the outputs and the inputs
    is_stacked: bool
    #: Whether floats in the files are `[in, out]`.
    is_transposed: bool
    #: Whether the rows of gate and up take turns in the files, although they do not in the model.
    is_interleaved: bool = False
    #: Whether transformers has a rule that leads from the files to the model's stack.
    has_rule: bool = True
    #: The steps of that rule that are neither of the above.
    other_steps: tuple[str, ...] = ()
    #: For a stack that servers take only by expert once it is quantised, the names of an expert's parts.
    projections: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for part in self.parts for name in part]

    def places(self, expert: int) -> list[tuple[str, int | None]]:
        """Returns the name of each part of `expert`, and its index in that tensor."""
        return [(part[0], expert) if self.is_stacked else (part[expert], None) for part in self.parts]

    def stored_packing(self, encodings: Mapping[str, Encoding]) -> Packing | None:
        """Returns the packing that holds the files' own codes and scales, if there is one for all experts."""
        if self.is_interleaved or any(name not in encodings or encodings[name].obstacle for name in self.names):
            return None
        packing, *others = {encodings[name].packing for name in self.names}
        if others:
            return None
        return packing._replace(rows=packing.rows * len(self.parts), parts=packing.parts * len(self.parts))

    def part_of(self, sections: Sections, number: int) -> Sections:
        """Returns views of one of `parts` in the sections of a packed stack."""
        codes, scales, global_scales = sections
        count = len(self.parts)
        return Sections(
            codes=codes.chunk(count, 1)[number],
            scales=scales.chunk(count, 1)[number],
            global_scales=None if global_scales is None else global_scales.chunk(count, 1)[number],
        )

    def as_published(self) -> "StoredStack":
        """Returns where files have this stack if it has been packed here."""
        if not self.projections:
            return self
        module, experts = self.names[0].rpartition(".")[0], range(self.shape[0])
        parts = tuple(tuple(f"{module}.{expert}.{name}.weight" for expert in experts) for name in self.projections)
        return StoredStack(parts, self.shape, is_stacked=False, is_transposed=False)

    def new_packing(self, format: str) -> Packing:
        """Returns the packing in which this stack is published in `format`."""
        return usual_packing(format, *self.shape[1:], parts=len(self.projections or self.parts))


class StackReader(NamedTuple):
    """Reads some experts of `stack` onto `device`."""

    files: Files
    encodings: Mapping[str, Encoding]
    stack: StoredStack
    device: torch.device

    def values(self, experts: Sequence[int], dtype: torch.dtype, is_transposed: bool) -> Tensor:
        _, rows, columns = self.stack.shape
        shape = (columns, rows) if is_transposed else (rows, columns)
        values = torch.empty(len(experts), *shape, dtype=dtype, device=self.device)
        for matrix, expert in zip(values.mT if is_transposed else values, experts, strict=True):
            matrix.copy_(self.matrix(expert))
        return values

    def as_stored(self, experts: Sequence[int], packing: Packing) -> Tensor:
        packed = torch.zeros(len(experts), packing.nbytes, dtype=torch.uint8, device=self.device)
        for row, expert in enumerate(experts):
            for number, (name, index) in enumerate(self.stack.places(expert)):
                encoding = self.encodings[name]
                part = encoding.packing.sections(encoding.read_packed(self.files, index, self.device))
                place = self.stack.part_of(packing.sections(packed[row : row + 1]), number)
                for section, values in zip(place, part, strict=True):
                    if section is not None and values is not None:
                        section.copy_(values)
        return packed

    def newly_packed(self, experts: Sequence[int], packing: Packing) -> Tensor:
        packed = torch.empty(len(experts), packing.nbytes, dtype=torch.uint8, device=self.device)
        for row, expert in enumerate(experts):
            try:
                packed[row : row + 1] = quantise(self.matrix(expert)[None], packing)
            except ValueError as error:
                raise ValueError(f"expert {expert}, in {self.stack.places(expert)[0][0]}: {error}") from error
        return packed

    def matrix(self, expert: int) -> Tensor:
        """Returns the values of one expert, as `[out, in]`."""
        parts = []
        for name, index in self.stack.places(expert):
            if name in self.encodings:
                parts.append(self.encodings[name].read_values(self.files, index, self.device))
            else:
                part = self.files.read(name, index).to(self.device)
                parts.append(part.T if self.stack.is_transposed else part)
        matrix = torch.cat(parts)
        return torch.cat([matrix[0::2], matrix[1::2]]) if self.stack.is_interleaved else matrix
