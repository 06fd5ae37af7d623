"""Turning a model's weights into the tensors of a packed checkpoint: its source's, or one with newly packed experts."""

import copy
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._util.validation import require_one_of
from ..kernels.packing import FORMATS, Packing
from ..kernels.quantising import quantise
from .formats.files import Files
from .formats.publishing import new_encodings, new_settings
from .formats.recognition import weight_name
from .formats.stacks import StackReader
from .serving.unbuilt import weight_files
from .source import source_of


class FileFormat:
    """The format in which to write a model from `from_pretrained`. No method communicates, and all take meta tensors.

    With `"stored"`, or with the format that the source's experts have, it is the source's own, for dense weights too.
    With any other format, and for experts that were packed as they loaded, only the experts are packed.

    A weight that has not changed since it was decoded gets the source's own bytes, if those files are still there.
    """

    def __init__(self, model: nn.Module, expert_format: str = "stored") -> None:
        require_one_of("expert_format", expert_format, ("stored", *FORMATS))
        source = source_of(model)
        if source is None:
            raise ValueError("only a model from moe_comm.hf.from_pretrained can be written packed: write it as floats")
        self._source = source
        if expert_format == "stored" and source.packed_as is not None:
            expert_format = source.packed_as
        packings = [stack.stored_packing(source.encodings) for stack in source.stacks.values()]
        self.is_sources = expert_format == "stored" or all(each and each.format == expert_format for each in packings)
        self.quantization_config: dict[str, Any]
        #: Whether transformers would load wrong values for experts that are packed anew.
        self.is_misread_by_transformers = False
        if self.is_sources:
            if source.quantization_config is None:
                raise ValueError(
                    f"the model's source is not packed: leave expert_format out, or give one of {', '.join(FORMATS)}"
                )
            self._stacks, self.encodings = source.stacks, source.encodings
            self.quantization_config = copy.deepcopy(source.quantization_config)
            return
        self._stacks = {name: stack.as_published() for name, stack in source.stacks.items()}
        self.encodings = {}
        for stack in self._stacks.values():
            self.encodings |= new_encodings(stack, expert_format)
        self.quantization_config = new_settings(expert_format, self._stacks.values(), self._float_modules(model))
        # transformers decodes no packed stacks but gpt-oss's in MXFP4, and leaves out NVFP4's global scales.
        has_stacks = any(stack.is_stacked for stack in source.stacks.values())
        is_gpt_oss = self.quantization_config["quant_method"] == "mxfp4"
        self.is_misread_by_transformers = (has_stacks and not is_gpt_oss) or expert_format == "nvfp4"

    def _float_modules(self, model: nn.Module) -> list[str]:
        """Returns the modules with a matrix that is no routed expert's. Loaders take any other for quantised."""
        of_experts = {name for stack in self._source.stacks.values() for name in stack.names}
        names = {weight_name(stored) for stored in self._source.tensors.values() if len(stored.shape) >= 2}
        modules = {name.removesuffix(".weight") for name in names - of_experts if name.endswith(".weight")}
        heads = {name for name, _ in model.named_children()} & {"score", "classifier", "qa_outputs"}
        return sorted({*modules, *heads, "lm_head"})  # The source lacks a tied head, and a new one.

    def packing_of_stack(self, name: str) -> Packing | None:
        """Returns the packing that the files give the model's stack `name`, or None if it goes to `dense_tensors`."""
        return self._stacks[name].stored_packing(self.encodings) if name in self._stacks else None

    def packed(self, name: str, experts: Sequence[int], values: Tensor) -> Tensor:
        """Returns packed bytes for `values`, which are `[len(experts), out, in]` of the model's stack `name`."""
        packing = self.packing_of_stack(name)
        assert packing is not None
        if values.is_meta or not self._can_read_source():
            return quantise(values, packing)
        packed = values.new_empty(len(values), packing.nbytes, dtype=torch.uint8)
        with Files(self._files_with(self._stacks[name].names)) as files:
            reader = StackReader(files, self.encodings, self._stacks[name], values.device)
            for row, expert in enumerate(experts):
                if _is_unchanged(values[row], reader.matrix(expert)):
                    packed[row : row + 1] = reader.as_stored([expert], packing)
                else:
                    packed[row : row + 1] = quantise(values[row : row + 1], packing)
        return packed

    def stack_tensors(self, name: str, packed: Tensor) -> dict[str, Tensor]:
        """Returns the files' tensors for the model's stack `name`, given the `packed` bytes of all its experts."""
        stack, packing = self._stacks[name], self.packing_of_stack(name)
        assert packing is not None
        tensors: dict[str, Tensor] = {}
        for number, names in enumerate(stack.parts):
            for weight, rows in zip(names, [packed] if stack.is_stacked else packed.split(1), strict=True):
                encoding = self.encodings[weight]
                tensors |= encoding.published(stack.part_of(packing.sections(rows), number))
        return tensors

    def dense_tensors(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """Returns the files' tensors for a weight, by the `name` and in the shape that a 16-bit checkpoint gives it."""
        encoding = self.encodings.get(name)
        if encoding is None:
            return {name: values}
        shape = (*encoding.stacked, encoding.packing.rows, encoding.packing.columns)
        if shape not in (values.shape, values.mT.shape):
            raise ValueError(
                f"{name} is now {list(values.shape)}, and the source has it packed as {list(shape)}: leave "
                "expert_format out, or name another format"
            )
        if values.is_meta:
            return {stored.name: values.new_empty(stored.shape, dtype=stored.dtype) for stored in encoding.tensors}
        if name in self._transposed or values.shape != shape:
            values = values.mT
        if self._can_read_source():
            with Files(self._files_with([name])) as files:
                if _is_unchanged(values, encoding.read_all_values(files, values.device)):
                    return {each.name: files.read(each.name).to(values.device, copy=True) for each in encoding.tensors}
        if encoding.obstacle is not None:
            raise ValueError(f"{name} cannot be packed anew with {encoding.obstacle}: choose another expert_format")
        try:
            packed = quantise(values.reshape(-1, *shape[-2:]), encoding.packing)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from error
        return encoding.published(encoding.packing.sections(packed))

    def extra_tensors(self, *, on_meta: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields the source's scales for activations and for the KV cache, which its `quantization_config` promises."""
        names = self._source.activation_scales if self.is_sources else ()
        if not on_meta:
            return self._read_activation_scales(names)
        tensors = (self._source.tensors[name] for name in names)
        return ((name, torch.empty(shape, dtype=dtype, device="meta")) for name, dtype, shape in tensors)

    def _read_activation_scales(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """A save over the source has carried the scales into its new files, so those serve as well as the old."""
        source = self._source
        with Files(source.files if source.is_intact() else weight_files(source.folder)) as files:
            for name in names:
                if files.tensors.get(name) != source.tensors[name]:
                    raise FileNotFoundError(
                        f"{name} is needed from {source.folder}, which no longer has it: leave expert_format out"
                    )
                yield name, files.read(name).clone()

    @functools.cached_property
    def _transposed(self) -> set[str]:
        return {name for stack in self._stacks.values() if stack.is_transposed for name in stack.names}

    def _can_read_source(self) -> bool:
        return self.is_sources and self._source.is_intact()

    def _files_with(self, weights: list[str]) -> set[Path]:
        return {self._source.file_of[stored.name] for name in weights for stored in self.encodings[name].tensors}


def _is_unchanged(values: Tensor, decoded: Tensor) -> bool:
    """Returns whether `values` are `decoded`, rounded to any dtype that a model may hold them in."""
    dtypes = (values.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(values, decoded.to(dtype).to(values.dtype)) for dtype in dtypes)
