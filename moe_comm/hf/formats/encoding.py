"""The tensors in which files hold one quantised weight, and the conversion between them and packed bytes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.packing import Packing, Sections, decode
from .files import Files, StoredTensor


class Encoding(NamedTuple):
    """How files hold a matrix, or a stack of matrices. A method's `index` picks one from a stack, and is else None."""

    packing: Packing  # of one matrix, as `[out, in]`
    codes: StoredTensor
    scales: StoredTensor
    global_scales: StoredTensor | None = None
    shape: StoredTensor | None = None  # compressed-tensors' record of the weight's shape
    #: Whether the codes and the scales are `[in, out]`. Codes of 4 bits never are.
    is_transposed: bool = False
    # With any of the following, `packing` gives only the geometry, and the weight can be decoded but not kept packed.
    integer_bits: int | None = None  # the width of integer codes, unless they are 4 bits in words of 32
    zero_points: StoredTensor | None = None
    group_index: StoredTensor | None = None  # the group of each column, if GPTQ has reordered them

    @property
    def tensors(self) -> list[StoredTensor]:
        return [field for field in self if isinstance(field, StoredTensor)]

    @property
    def stacked(self) -> tuple[int, ...]:
        """The number of matrices in a stack, or nothing for a single matrix."""
        return stacked_in(self.codes)

    @property
    def obstacle(self) -> str | None:
        """Names what no `Packing` can express about this weight, if there is such a thing."""
        if self.zero_points is not None:
            return f"the zero points {self.zero_points.name}"
        if self.group_index is not None:
            return f"the reordered groups {self.group_index.name}"
        if self.integer_bits is not None:
            return f"the {self.integer_bits}-bit integers {self.codes.name}"
        return None

    def read_packed(self, files: Files, index: int | None, device: torch.device) -> Tensor:
        """Returns one matrix as a packed stack `[1, bytes]`."""
        packing = self.packing
        packed = torch.zeros(1, packing.nbytes, dtype=torch.uint8, device=device)
        codes, scales, global_scales = packing.sections(packed)
        stored = self._upright(files.read(self.codes.name, index).view(torch.uint8).to(device))
        codes.copy_(stored.reshape(packing.rows, -1)[:, : packing.row_bytes])  # Words of 32 bits may end in padding.
        scales.copy_(self._read_scales(files, index))
        if global_scales is not None and self.global_scales is not None:
            global_scales.copy_(files.read(self.global_scales.name, index).flatten())
        return packed

    def read_values(self, files: Files, index: int | None, device: torch.device) -> Tensor:
        """Returns the values of one matrix, as fp32 `[out, in]`."""
        if self.obstacle is not None:
            return self._read_integers(files, index, device)
        values = torch.empty(1, self.packing.rows, self.packing.columns, dtype=torch.float32, device=device)
        decode(self.read_packed(files, index, device), self.packing, values)
        return values[0]

    def read_all_values(self, files: Files, device: torch.device) -> Tensor:
        if not self.stacked:
            return self.read_values(files, None, device)
        return torch.stack([self.read_values(files, index, device) for index in range(*self.stacked)])

    def published(self, sections: Sections) -> dict[str, Tensor]:
        """Returns the files' tensors for `sections`, which have all of this weight's matrices, or are meta tensors."""
        codes, scales, global_scales = sections
        stored_row_bytes = math.prod(self.codes.shape) * self.codes.dtype.itemsize // (len(codes) * self.packing.rows)
        codes = F.pad(codes, (0, stored_row_bytes - self.packing.row_bytes))
        tensors = {}
        for stored, values in ((self.codes, codes), (self.scales, scales.flatten(1, 2))):
            flat = self._upright(values).clone(memory_format=torch.contiguous_format).flatten()
            tensors[stored.name] = flat.view(stored.dtype).reshape(stored.shape)
        if global_scales is not None and self.global_scales is not None:
            name, dtype, shape = self.global_scales
            tensors[name] = global_scales.to(dtype, copy=True).reshape(shape)
        if self.shape is not None:
            sizes = [*self.codes.shape[:-1], self.packing.columns]
            tensors[self.shape.name] = torch.tensor(sizes, dtype=self.shape.dtype, device=codes.device)
        return tensors

    def _upright(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed and tensor.dim() > 1 else tensor

    def _read_scales(self, files: Files, index: int | None) -> Tensor:
        scales = self._upright(files.read(self.scales.name, index))
        return scales.reshape(self.packing.scales_shape).view(self.packing.scale_dtype)

    def _read_integers(self, files: Files, index: int | None, device: torch.device) -> Tensor:
        rows, columns = self.packing.rows, self.packing.columns
        block_rows, block_columns = self.packing.block
        bits = self.integer_bits or 4
        values = _integers(files.read(self.codes.name, index).to(device), bits)[:, :columns].float()
        scales = self._read_scales(files, index)[0].to(device).float()
        down = torch.arange(rows, device=device) // block_rows
        along = torch.arange(columns, device=device) // block_columns
        if self.group_index is not None:
            groups = files.read(self.group_index.name, index).to(device).long()
            if not (groups == -1).all():  # compressed-tensors fills an index that it does not use with -1.
                if groups.min() < 0 or groups.max() >= scales.shape[1]:
                    raise ValueError(f"{self.group_index.name} names groups that {self.scales} lacks")
                along = groups
        if self.zero_points is not None:
            zeros = files.read(self.zero_points.name, index).to(device)
            if zeros.dtype == torch.int32:  # Zero points are packed along the rows.
                zeros = _integers(zeros.T, bits).T[: len(scales)]
            values -= zeros.reshape(scales.shape)[down][:, along]
        return values * scales[down][:, along]


def stacked_in(codes: StoredTensor) -> tuple[int, ...]:
    """Returns the number of matrices in `codes`, or nothing if it is a single matrix."""
    dimensions = 3 if codes.name.endswith("_blocks") else 2  # gpt-oss has one more, for the bytes of a block.
    return codes.shape[:1] if len(codes.shape) > dimensions else ()


def _integers(codes: Tensor, bits: int) -> Tensor:
    """Returns the signed integers in `codes`. A word of 32 bits has them in order from its lowest bit, with a bias."""
    if codes.dtype != torch.int32:
        return codes
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=codes.device)
    return ((codes[:, :, None] >> shifts) & (2**bits - 1)).flatten(1) - 2 ** (bits - 1)
