"""What a layer's calls look like on one rank: as recorded, or as the user says that they will be."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..._util.validation import require_one_of
from ...pricing import limits
from ...pricing.experts import ExpertWork
from ...pricing.rows import TrainingRows, training_rows
from ..traces.figures import training_size
from ..traces.totals import Totals
from .settings import WIRE_ITEM_BYTES

if TYPE_CHECKING:
    import torch

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
_QUESTIONS = {
    "--hidden": "how wide a token is",
    "--ffn": "how large an expert is",
    "--top-k": "how many experts a token chooses",
    "--tokens": "how many tokens a rank has in a batch",
}
# These stand in for sizes that are unknown. Two placements can then be compared, but their times mean nothing.
_SOME_HIDDEN = 4096
_SOME_TOKENS = 4096


class Passes(NamedTuple):
    """How many passes of each kind a layer makes in one step."""

    forward: float
    recomputed: float = 0
    backward: float = 0
    returning: float = 0  # These are the backward passes that return the tokens' gradients.
    training_size: float = 1  # This is a trained call's tokens over the mean call's.


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What the user says about the job. A field that is None is taken from the trace."""

    tokens: int | None = None
    hidden: int | None = None
    ffn: int | None = None
    top_k: int | None = None  # This is only for a trace that has loads and no routes.
    dtype: "str | torch.dtype | None" = None  # A dtype becomes its name, such as "bfloat16".
    training: bool | None = None
    tflops: float | None = None
    passes: Passes | None = None
    gradient_bytes: int | None = None  # of one expert, or 0 if it is frozen
    lora: bool = False  # Only the experts' factors train.

    def __post_init__(self) -> None:
        limits.require_count("tokens", self.tokens, limits.MOST_TOKENS)
        limits.require_count("hidden", self.hidden, limits.MOST_WIDTH)
        limits.require_count("ffn", self.ffn, limits.MOST_WIDTH)
        limits.require_count("top_k", self.top_k, limits.MOST_TOP_K)
        limits.require_within_limits(tflops=self.tflops)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        require_one_of("dtype", self.dtype, (None, *_ITEM_BYTES))
        require_one_of("training", self.training, (None, False, True))


class Wire(NamedTuple):
    """The tokens that travel. `dtype` is a name in torch."""

    dtype: str
    hidden: int
    top_k: int

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    def rows(self, wire_dtype: str | None) -> TrainingRows:
        return training_rows(self.hidden, self.item_bytes, self.top_k, WIRE_ITEM_BYTES[wire_dtype])


class Calls(NamedTuple):
    """A layer's calls on one rank.

    Attributes:
        tokens, longest: The tokens in the mean call, and in the longest.
        is_resized: Whether `tokens` was given, and so is not the recorded number.
        expert_parameters: The size of one expert, or 0 if that is unknown.
        gradient_bytes: The size of one expert's gradients, or 0 if it is frozen.
        has_lora: Whether those gradients are of LoRA's factors alone, which take no sweep of their own.
        unknown: The options that would supply what the trace does not say.
    """

    wire: Wire
    tokens: int
    longest: int
    is_resized: bool
    passes: Passes
    expert_parameters: int
    gradient_bytes: int
    has_lora: bool
    unknown: tuple[str, ...]

    @property
    def trains_experts(self) -> bool:
        return self.passes.backward > 0 and self.gradient_bytes > 0

    @property
    def expert_bytes(self) -> int:
        return self.expert_parameters * self.wire.item_bytes

    @property
    def passes_of_a_call(self) -> int:
        return 2 if self.passes.backward > 0 else 1

    @property
    def work(self) -> ExpertWork:
        """What one call asks of an expert in all its passes, which is what the layer prices lending by."""
        passes, item_bytes = self.passes_of_a_call, self.wire.item_bytes
        if self.has_lora and self.trains_experts:
            moved = passes * (self.expert_bytes + self.gradient_bytes) + self.gradient_bytes
            return ExpertWork(self.expert_parameters, item_bytes, passes, moved)
        return ExpertWork(self.expert_parameters, item_bytes, passes + self.trains_experts)

    @property
    def sweeps(self) -> float:
        """The experts' arithmetic in a step, in units of the mean call's forward pass."""
        passes = self.passes
        sweeps_in_backward = self.work.sweeps - 1
        return passes.forward + passes.training_size * (passes.recomputed + passes.backward * sweeps_in_backward)


def describe(summary: Totals, layer: int, given: Overrides) -> Calls:
    """Returns the calls of the trace's layer number `layer`, changed as `given` says."""
    totals = {key: values[layer] for key, values in summary.totals.items()}
    recorded_hidden = int(totals["hidden"].max())
    recorded_top_k = int(totals["top_k"].max())
    _check_top_k(summary, layer, recorded_top_k, given.top_k)
    recorded_parameters, gradient_bytes = _recorded_expert(summary, summary.names[layer])
    known = {
        "--hidden": given.hidden or recorded_hidden,
        "--ffn": given.ffn or recorded_parameters,
        "--top-k": given.top_k or recorded_top_k,
        "--tokens": given.tokens or recorded_top_k,  # A trace has its tokens if it has its routes.
    }

    hidden = given.hidden or recorded_hidden or _SOME_HIDDEN
    if given.ffn:
        parameters = 3 * hidden * given.ffn
    else:
        parameters = (recorded_parameters or 0) * hidden // (recorded_hidden or hidden)
    dtype = str(given.dtype or {4: "float32", 8: "float64"}.get(int(totals["itemsize"].max()), "bfloat16"))
    wire = Wire(dtype=dtype, hidden=hidden, top_k=recorded_top_k or given.top_k or 1)

    passes = _recorded_passes(summary, totals, is_resized=given.tokens is not None)
    if given.training and not passes.backward:
        # A model that serves may be frozen, and makes a call for each token, so its record says nothing of training.
        passes = Passes(forward=1, backward=1, returning=1)
        gradient_bytes = None
    elif given.training is False:
        passes = Passes(forward=passes.forward)
    model = summary.trace.header_of(summary.names[layer]).model
    if model is None:  # LoRA's factors have less than a byte for each of the expert's parameters.
        has_lora = 0 < (gradient_bytes or 0) < (recorded_parameters or 0)
    else:
        has_lora = bool(gradient_bytes) and not model.trains_experts
    is_reshaped = given.hidden or given.ffn or given.dtype
    if given.gradient_bytes is not None:
        gradient_bytes, has_lora = given.gradient_bytes, False
    elif gradient_bytes is None or (gradient_bytes and is_reshaped and not has_lora):
        gradient_bytes = parameters * wire.item_bytes or gradient_bytes or 0

    if given.tokens:
        tokens = given.tokens
    elif recorded_top_k:
        mean = totals["tokens"].sum() / totals["calls"].sum()
        tokens = max(round(mean), 1) if mean > 0 else 0
    else:
        tokens = _SOME_TOKENS
    return Calls(
        wire=wire,
        tokens=tokens,
        longest=given.tokens or int(totals["longest"].max()),
        is_resized=given.tokens is not None,
        passes=given.passes or passes,
        expert_parameters=parameters,
        gradient_bytes=gradient_bytes,
        has_lora=given.lora or has_lora,
        unknown=tuple(option for option, value in known.items() if not value),
    )


def _check_top_k(summary: Totals, layer: int, recorded: int, given: int | None) -> None:
    if recorded:
        if given not in (None, recorded):
            raise ValueError(
                f"the trace has top-{recorded} routes, which cannot predict top-{given}: leave --top-k out"
            )
        return
    load = summary.load[layer]
    share = load.max() / max(load.sum(), 1)
    if share * (given or 1) > 1.05:  # The margin is for a dump that was taken in the middle of a batch.
        name = summary.names[layer]
        raise ValueError(f"an expert of {name} has {share:.0%} of the choices, which top-{given} cannot give")


def _recorded_expert(summary: Totals, name: str) -> tuple[int | None, int | None]:
    """Returns the parameters of one of a layer's experts, and the bytes of those that train. None is unknown."""
    header = summary.trace.header_of(name)
    place = list(header.layers).index(name)
    parameters = header.expert_parameters[place] if header.expert_parameters else None
    trained_bytes = header.expert_bytes[place] if header.expert_bytes else None
    for size in (parameters, trained_bytes):
        if size is not None and not (type(size) is int and 0 <= size < 2**50):
            raise ValueError(
                f"the trace is damaged: an expert has {parameters!r} parameters in {trained_bytes!r} bytes"
            )
    return parameters, trained_bytes


def _recorded_passes(summary: Totals, totals: dict[str, np.ndarray], *, is_resized: bool) -> Passes:
    steps = summary.steps[totals["calls"] > 0].sum()
    sums = {key: values.sum() for key, values in totals.items()}
    return Passes(
        forward=sums["calls"] / steps,
        recomputed=sums["recomputed"] / steps,
        backward=sums["trained"] / steps,
        returning=sums["returned"] / steps,
        training_size=1.0 if is_resized else float(training_size(sums)),
    )


def asking_for(options: list[str]) -> str:
    """Returns the end of a sentence about a trace, which asks the user for `options`."""
    questions = [_QUESTIONS[option] for option in options]
    return f"does not say {_listed(questions, 'or')}: give {_listed(options, 'and')}"


def _listed(words: list[str], joint: str) -> str:
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} {joint} {words[-1]}"
