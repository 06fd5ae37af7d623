"""Finding the tensors that make up a quantised weight, and the scheme that fits them."""

import math
from collections.abc import Iterator, Sequence

import torch

from ...kernels.packing import Packing
from .encoding import Encoding, stacked_in
from .files import Files, StoredTensor
from .settings import Scheme

_CODES_SUFFIXES = ("_packed", "_blocks")
_SCALES_SUFFIXES = ("_scale_inv", "_scale", "_scales", "_weight_scale")
#: These take the place of the word `weight`, in DeepSeek's and in Mistral's own files.
_SCALES_NAMES = ("scale", "qscale_weight")
_CODES_DTYPES = {
    "fp8": (torch.float8_e4m3fn,),
    "mxfp4": (torch.uint8, torch.int8),
    "nvfp4": (torch.uint8,),
    "int": (torch.int32, torch.int8),
}
#: What scales are if files hold them as plain bytes.
_SCALES_IN_BYTES = {"fp8": torch.float8_e8m0fnu, "mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def weight_name(stored: StoredTensor) -> str:
    """Returns the name that `stored` would have in a 16-bit checkpoint."""
    if not stored.dtype.is_floating_point:
        for suffix in _CODES_SUFFIXES:
            if stored.name.endswith(suffix):
                return stored.name.removesuffix(suffix)
    return stored.name


def has_codes(stored: StoredTensor) -> bool:
    """Returns whether `stored`, which stands for a weight, needs scales to give that weight's values."""
    return weight_name(stored) != stored.name or (stored.dtype.itemsize == 1 and stored.dtype != torch.bool)


def scales_of(codes: StoredTensor, files: Files) -> StoredTensor | None:
    weight = weight_name(codes)
    names = [weight + suffix for suffix in _SCALES_SUFFIXES]
    if weight.endswith(".weight"):
        names += [weight.removesuffix("weight") + name for name in _SCALES_NAMES]
    return next((files.tensors[name] for name in names if name in files.tensors), None)


def recognise(codes: StoredTensor, files: Files, schemes: Sequence[Scheme], is_transposed: bool = False) -> Encoding:
    """Returns the encoding of the weight that has `codes`. `is_transposed` says that its floats are `[in, out]`."""
    scales = scales_of(codes, files)
    if scales is None:
        raise ValueError(f"{codes} is quantised, but the checkpoint lacks its scales")
    problems = []
    for scheme in schemes:
        for encoding in _candidates(codes, scales, files, scheme, is_transposed and scheme.format == "fp8"):
            if problem := _misfit_of_scales(encoding):
                problems.append(problem)
            elif problem := _misfit_of_others(encoding, scheme):
                problems.insert(0, problem)  # A scheme whose scales fit tells best what is wrong.
            else:
                return encoding
    problems.append(f"{codes} has a dtype or a shape that the quantization_config does not provide for")
    raise ValueError(problems[0])


def _matrix_shape(stored: StoredTensor, codes: StoredTensor) -> tuple[int, ...] | None:
    """Returns the shape of what `stored` has for each matrix in `codes`, or None if it is not stacked as they are."""
    stacked = stacked_in(codes)
    return stored.shape[len(stacked) :] if stored.shape[: len(stacked)] == stacked else None


def _candidates(
    codes: StoredTensor, scales: StoredTensor, files: Files, scheme: Scheme, is_transposed: bool
) -> Iterator[Encoding]:
    """Yields the encodings that `scheme` allows for `codes`, the most usual first."""

    def beside(*suffixes: str) -> StoredTensor | None:
        return next(filter(None, (files.tensors.get(weight_name(codes) + suffix) for suffix in suffixes)), None)

    shape = _matrix_shape(codes, codes)
    if codes.dtype not in _CODES_DTYPES[scheme.format] or shape is None or len(shape) < 2 or 0 in shape:
        return
    is_integer = scheme.format == "int"
    bits = 8 if is_integer and codes.dtype == torch.int8 else scheme.bits
    word_bits = 8 * codes.dtype.itemsize
    rows, words = shape[0], math.prod(shape[1:])
    columns = words * word_bits // bits
    recorded = beside("_shape")
    if recorded is not None:
        *outer, columns = files.read(recorded.name).flatten().tolist()
        if tuple(outer) != codes.shape[:-1] or -(-columns * bits // word_bits) != words:
            return
    if is_transposed:
        rows, columns = columns, rows
    global_scales = beside("_global_scale", "_scale_2", "_weight_scale_2") if scheme.format == "nvfp4" else None
    scale_dtype = _SCALES_IN_BYTES.get(scheme.format, scales.dtype) if scales.dtype == torch.uint8 else scales.dtype
    packing = Packing(
        format="int4" if is_integer else scheme.format,
        rows=rows,
        columns=columns,
        block=scheme.block,
        scale_dtype=scale_dtype,
        divides=global_scales is not None and global_scales.name.endswith("_global_scale"),
    )
    encoding = Encoding(packing, codes, scales, global_scales, recorded, is_transposed)
    if is_integer:
        encoding = encoding._replace(
            integer_bits=None if bits == 4 else bits, zero_points=beside("_zero_point"), group_index=beside("_g_idx")
        )
    # In a stack, gate and up may each have their own grid of blocks.
    may_have_parts = encoding.stacked and rows % 2 == 0 and encoding.obstacle is None
    for block_rows, block_columns in (scheme.block, scheme.block[::-1]) if is_transposed else (scheme.block,):
        for parts in (1, 2) if may_have_parts else (1,):
            block = (block_rows or rows // parts, block_columns or columns)
            yield encoding._replace(packing=packing._replace(block=block, parts=parts))


def _has_shape(encoding: Encoding, stored: StoredTensor, wanted: tuple[int, int]) -> bool:
    """Returns whether `stored` has `wanted` values for each matrix. A single column may lack its dimensions."""
    shape = _matrix_shape(stored, encoding.codes)
    if shape is None:
        return False
    if len(shape) < 2:
        return (math.prod(shape), 1) == wanted
    return (shape[::-1] if encoding.is_transposed else shape) == wanted


def _misfit_of_scales(encoding: Encoding) -> str | None:
    packing = encoding.packing
    parts, down, along = packing.scales_shape
    if not packing.scale_dtype.is_floating_point:
        return f"the scales {encoding.scales} are not floats"
    if _has_shape(encoding, encoding.scales, (parts * down, along)):
        return None
    return (
        f"the scales {encoding.scales} do not fit {encoding.codes}: in the quantization_config's blocks of "
        f"{list(packing.block)}, a matrix of {[packing.rows, packing.columns]} has {[parts * down, along]} scales"
    )


def _misfit_of_others(encoding: Encoding, scheme: Scheme) -> str | None:
    """Says which further tensor of `encoding` is missing or has the wrong shape, if one is."""
    packing, codes = encoding.packing, encoding.codes
    parts, down, along = packing.scales_shape
    if packing.format == "nvfp4":
        if encoding.global_scales is None:
            return f"{codes} is in NVFP4, but the checkpoint lacks its global scale"
        if not _has_shape(encoding, encoding.global_scales, (parts, 1)):
            return f"{encoding.global_scales} should have one global scale for each matrix of {codes}"
    if encoding.zero_points is not None:
        per_word = 32 // scheme.bits if encoding.zero_points.dtype == torch.int32 else 1
        if not _has_shape(encoding, encoding.zero_points, (-(-down // per_word), along)):
            return f"the zero points {encoding.zero_points} do not fit the scales {encoding.scales}"
    elif scheme.has_zero_points:
        return f"{codes} is not symmetric, but the checkpoint lacks its zero points"
    if encoding.group_index is not None and not _has_shape(encoding, encoding.group_index, (packing.columns, 1)):
        return f"{encoding.group_index} should name a group for each of {packing.columns} columns"
    return None
