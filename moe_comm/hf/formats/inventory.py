"""Matching a checkpoint's tensors to a model's, so that no code is taken for a value and no scale is left unused."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from .encoding import Encoding
from .files import Files, StoredTensor
from .recognition import has_codes, recognise, weight_name
from .settings import schemes_of
from .stacks import StoredStack

#: These serve a server that quantises activations or its KV cache. They play no part in the weights' values.
_OF_ACTIVATIONS = re.compile(
    r"([._](input|output|activation)(_global)?|\.(q|k|v|kv|prob))_(scale|zero_point)(_ub)?$|\.qscale_act$"
)
#: Only a quantised weight has such a tensor, whatever the config says.
_OF_WEIGHTS = re.compile(
    r"(_scale_inv|(weight|proj)(_global)?_(scales?|scale_2|zero_point|g_idx)|pre_quant_scale|\.scales|\.qzeros)$"
)
_ONE_EXPERT = re.compile(r"(.*experts)\.\d+\.(gate|up|down)_proj\.weight")
_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")


def is_of_activations(name: str) -> bool:
    return _OF_ACTIVATIONS.search(name) is not None


class _Way(NamedTuple):
    """How a weight in the files gets into the model."""

    target: str  # the name of the model's tensor
    part: int = 0  # its place among the weights that are joined to form that tensor
    steps: tuple[Any, ...] | None = ()  # the operations of transformers' rule, or None if only we have a rule


class Inventory:
    """What the files hold for each tensor of a model that still has all of its experts.

    Args:
        model: The model, which may be on the meta device.
        files: The checkpoint.
        rules: transformers' rules for renaming and joining the checkpoint's tensors.
        stacks: For the name of each stack of matrices in the model, whether it is transposed there.
        find_settings: Gives the `quantization_config`, or None. It is called only if a weight is quantised.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        files: Files,
        rules: list[WeightRenaming | WeightConverter],
        stacks: dict[str, bool],
        find_settings: Callable[[], dict[str, Any] | None],
    ) -> None:
        self._model = model
        self._files = files
        self._wanted: dict[str, Tensor] = model.state_dict()
        self._prefix = model.base_model_prefix
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._stored: dict[str, StoredTensor] = {}  # each weight's floats or codes
        self._ways: dict[str, _Way] = {}
        #: The names of the weights for each of the model's tensors, as `StoredStack.parts` has them.
        self.parts: dict[str, tuple[tuple[str, ...], ...]] = self._match()
        self.stacks = self._stored_stacks(stacks)
        quantised = [name for name in self._stored if self._is_quantised(name)]
        self.settings = find_settings() if quantised else None
        self.encodings = self._recognise(quantised)
        used = {stored.name for stored in self._stored.values()}
        used |= {stored.name for encoding in self.encodings.values() for stored in encoding.tensors}
        left_over = [name for name in files.tensors if name not in used]
        built = {name.rpartition(".")[0] for name in used}
        self.activation_scales = [name for name in left_over if self._is_of_activations(name, built)]
        self.unbuilt = sorted(set(left_over) - set(self.activation_scales), key=dot_natural_key)
        self._refuse_unused_scales(built, lacking=[name for name in stacks if name not in self.stacks])

    def _way_of(self, name: str) -> _Way | None:
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self._wanted)
        if target in self._wanted and pattern is not None:
            rule = next(rule for rule in reversed(self._converters) if pattern in rule.source_patterns)
            part = rule.source_patterns.index(pattern)
            if len(rule.target_patterns) > 1 and (number := _EXPERT_NUMBER.search(name)):
                # ERNIE-4.5-VL numbers its experts for text and for images in one list, which fills several stacks.
                stack = rule.target_patterns[int(number[1]) // len(self._wanted[target]) % len(rule.target_patterns)]
                return _Way(target.replace(rule.target_patterns[0], stack), part, None)
            return _Way(target, part, tuple(rule.operations))
        if target in self._wanted or name in self._wanted:
            return _Way(target if target in self._wanted else name)
        if found := _ONE_EXPERT.fullmatch(name):  # Llama 4 is quantised by expert, although its floats are stacks.
            stack = self._way_of(f"{found[1]}.{'down_proj' if found[2] == 'down' else 'gate_up_proj'}")
            if stack is not None and self._is_concatenated(stack.target):
                return _Way(stack.target, int(found[2] == "up"), None)
        return None

    def _is_concatenated(self, stack: str) -> bool:
        """Returns whether gate lies above up in the module of the model's `stack`. In gpt-oss, they take turns."""
        return getattr(self._model.get_submodule(stack.rpartition(".")[0]), "is_concatenated", True)

    def _match(self) -> dict[str, tuple[tuple[str, ...], ...]]:
        by_target: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in sorted(self._files.tensors, key=dot_natural_key):
            stored = self._files.tensors[key]
            name = weight_name(stored)
            if (way := self._way_of(name)) is None:
                continue
            if name in self._stored:
                raise ValueError(f"the checkpoint has {name} twice, as {self._stored[name]} and as {stored}")
            self._stored[name], self._ways[name] = stored, way
            by_target[way.target][way.part].append(name)
        return {target: tuple(tuple(parts[n]) for n in sorted(parts)) for target, parts in by_target.items()}

    def _is_quantised(self, name: str) -> bool:
        return has_codes(self._stored[name]) and self._wanted[self._ways[name].target].is_floating_point()

    def is_stacked(self, target: str) -> bool:
        """Returns whether each weight for `target`, a tensor that runs over the experts, has all experts."""
        experts, dimensions = len(self._wanted[target]), self._wanted[target].dim()
        for names in self.parts[target]:
            first = self._stored[names[0]]
            is_stacked = len(names) == 1 and len(first.shape) >= dimensions and first.shape[0] == experts
            if not is_stacked and len(names) != experts:
                raise ValueError(
                    f"{target} has {experts} experts, but the checkpoint has {len(names)} tensors for it, such as "
                    f"{first.name} of shape {list(first.shape)}: expected one for each expert, or one stack"
                )
        return is_stacked

    def _stored_stacks(self, stacks: dict[str, bool]) -> dict[str, StoredStack]:
        found = {target: self.parts[target][0][0] for target in stacks if target in self.parts}
        # Some files may hold their stacks either way round. A square one lies as the other stack of its layer does.
        turned_modules = {
            target.rpartition(".")[0]
            for target, name in found.items()
            if self._stored[name].shape[1:] != self._wanted[target].shape[1:]
        }
        result = {}
        for target, name in found.items():
            steps, is_transposed = self._ways[name].steps, stacks[target]
            by_kind = {type(step).__name__: step for step in steps or ()}
            turning = by_kind.get("Transpose")
            if turning is not None and (not turning.check_dims or target.rpartition(".")[0] in turned_modules):
                is_transposed = not is_transposed
            experts, rows, columns = (self._wanted[target].mT if stacks[target] else self._wanted[target]).shape
            result[target] = StoredStack(
                parts=self.parts[target],
                shape=(experts, rows, columns),
                is_stacked=self.is_stacked(target),
                is_transposed=is_transposed and steps is not None,
                is_interleaved="Interleave" in by_kind,
                has_rule=steps is not None,
                other_steps=tuple(by_kind.keys() - {"MergeModulelist", "Concatenate", "Transpose", "Interleave"}),
                projections=self._projections(name, target),
            )
        return result

    def _projections(self, name: str, target: str) -> tuple[str, ...]:
        """Returns `StoredStack.projections` for the weight `name`, which fills the model's stack `target`."""
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts") or f"{module}.gate_up_proj" not in self._stored:
            return ()
        if f"{target}_bias" in self._wanted:  # Servers read gpt-oss's experts as stacks, quantised or not.
            return ()
        return ("down_proj",) if last == "down_proj" else ("gate_proj", "up_proj")

    def _recognise(self, quantised: list[str]) -> dict[str, Encoding]:
        if not quantised:
            return {}
        if self.settings is None:
            raise ValueError(
                f"{self._stored[quantised[0]]} is quantised, but config.json has no quantization_config that says how "
                "its scales apply: add the one that the model was published with"
            )
        schemes = schemes_of(self.settings)
        transposed = {name for stack in self.stacks.values() if stack.is_transposed for name in stack.names}
        return {name: recognise(self._stored[name], self._files, schemes, name in transposed) for name in quantised}

    def check_stack(self, target: str) -> None:
        """Raises unless a `StackReader` can read the model's stack `target`."""
        if target not in self.stacks:
            raise ValueError(f"the checkpoint has no weights for {target}")
        stack = self.stacks[target]
        if stack.other_steps:
            raise ValueError(f"{target} is formed by transformers' {stack.other_steps[0]}, and so must have 16 bits")
        wanted = (stack.shape[1] // len(stack.parts), stack.shape[2])
        for name in stack.names:
            if name in self.encodings:
                shape: tuple[int, ...] = (self.encodings[name].packing.rows, self.encodings[name].packing.columns)
            else:
                shape = self._stored[name].shape[int(stack.is_stacked) :]
                shape = shape[::-1] if stack.is_transposed else shape
            if shape != wanted:
                raise ValueError(
                    f"{self._stored[name]} has matrices of {list(shape)}, but {target} needs {list(wanted)}"
                )

    def _is_of_activations(self, name: str, built: set[str]) -> bool:
        if self.settings is None or not is_of_activations(name):
            return False
        owner = name.rpartition(".")[0]
        return owner in built or any(f"{owner}.{child}" in built for child in ("o_proj", "wo_b"))

    def _refuse_unused_scales(self, built: set[str], lacking: list[str]) -> None:
        """Raises for an unused scale, unless it lies beside the weight of a module that the model does not build.

        `lacking` are the model's stacks that have no weights. Any unbuilt weight may have been meant for those.
        """
        unbuilt_modules = {name.rpartition(".")[0] for name in self.unbuilt if not _OF_WEIGHTS.search(name)} - built
        for name in self.unbuilt:
            owner, _, last = name.rpartition(".")
            if not _OF_WEIGHTS.search(name) and (self.settings is None or "scale" not in last):
                continue
            if owner not in unbuilt_modules or self._way_of(f"{owner}.weight") is not None:
                raise ValueError(
                    f"the checkpoint has the scale {self._files.tensors[name]}, which no quantised weight uses, so "
                    "the model would be wrong: use a checkpoint whose tensors match its quantization_config"
                )
            if lacking:
                raise ValueError(
                    f"the checkpoint has no weights for {lacking[0]}, and no weight of the model uses the scale "
                    f"{name}: its experts have a layout that moe_comm does not know, so use the 16-bit checkpoint"
                )
