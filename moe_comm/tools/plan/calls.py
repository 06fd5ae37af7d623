"""What a layer's calls look like on one rank: as recorded, or as the user says that they will be."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._util.validation import require_one_of
from ...dispatch.plan import Needs
from ...dispatch.wire import Wire
from ...pricing import limits
from ..traces.figures import training_size
from ..traces.summary import Summary

_QUESTIONS = {
    "--hidden": "how wide a token is",
    "--ffn": "how large an expert is",
    "--top-k": "how many experts a token chooses",
    "--tokens": "how many tokens a rank has in a batch",
}
# In place of what is unknown. Two placements can then be compared, but their times mean nothing.
_SOME_HIDDEN, _SOME_TOKENS = 4096, 4096


@dataclass(frozen=True)
class Overrides:
    """What is None is as recorded."""

    tokens: int | None = None
    hidden: int | None = None
    ffn: int | None = None
    top_k: int | None = None  # only for a trace of loads alone
    dtype: torch.dtype | None = None
    training: bool | None = None
    tflops: float | None = None

    def __post_init__(self) -> None:
        limits.require_count("tokens", self.tokens, limits.MOST_TOKENS)
        limits.require_count("hidden", self.hidden, limits.MOST_WIDTH)
        limits.require_count("ffn", self.ffn, limits.MOST_WIDTH)
        limits.require_count("top_k", self.top_k, limits.MOST_TOP_K)
        limits.require_within_limits(tflops=self.tflops)
        require_one_of("dtype", self.dtype, (None, torch.float32, torch.bfloat16, torch.float16, torch.float64))
        require_one_of("training", self.training, (None, False, True))


class Passes(NamedTuple):
    """In one step."""

    forward: float
    recomputed: float = 0
    backward: float = 0
    returning: float = 0  # the backward passes that return the tokens' gradients
    training_size: float = 1  # a trained call's tokens over the mean call's


class Calls(NamedTuple):
    wire: Wire
    tokens: int  # in the mean call
    longest: int
    is_resized: bool  # whether `tokens` is not the recorded number
    passes: Passes
    expert_parameters: int  # 0 if unknown
    gradient_bytes: int  # of one expert, which are 0 if it is frozen
    unknown: tuple[str, ...]  # the options that the trace leaves open

    @property
    def needs(self) -> Needs:
        return Needs(self.passes.backward > 0, False, self.passes.backward * self.gradient_bytes > 0)

    @property
    def expert_bytes(self) -> int:
        return self.expert_parameters * self.wire.dtype.itemsize

    @property
    def arithmetic(self) -> float:
        """A step's, in forward passes of the mean call."""
        forward, recomputed, backward, _, size = self.passes
        return forward + size * (recomputed + backward * (1 + bool(self.needs.experts)))


def describe(summary: Summary, layer: int, given: Overrides) -> Calls:
    name, totals = summary.names[layer], {key: values[layer] for key, values in summary.totals.items()}
    hidden, itemsize, top_k = (int(totals[key].max()) for key in ("hidden", "itemsize", "top_k"))
    if top_k and given.top_k not in (None, top_k):
        raise ValueError(f"the trace has top-{top_k} routes, which cannot predict top-{given.top_k}: leave --top-k out")
    share = summary.load[layer].max() / max(summary.load[layer].sum(), 1)
    if not top_k and share * (given.top_k or 1) > 1.05:  # A dump may have been taken in the middle of a batch.
        raise ValueError(f"an expert of {name} has {share:.0%} of the choices, which top-{given.top_k} cannot give")
    header = summary.trace.header_of(name)
    place = list(header.layers).index(name)
    parameters, trainable = (own[place] if own else None for own in (header.expert_parameters, header.expert_bytes))
    if not all(size is None or (type(size) is int and 0 <= size < 2**50) for size in (parameters, trainable)):
        raise ValueError(f"the trace is damaged: an expert has {parameters!r} parameters in {trainable!r} bytes")
    known = {
        "--hidden": given.hidden or hidden,
        "--ffn": given.ffn or parameters,
        "--top-k": given.top_k or top_k,
        "--tokens": given.tokens or top_k,
    }
    width = given.hidden or hidden or _SOME_HIDDEN
    parameters = 3 * width * given.ffn if given.ffn else (parameters or 0) * width // (hidden or width)
    dtype = given.dtype or {4: torch.float32, 8: torch.float64}.get(itemsize, torch.bfloat16)

    steps = summary.steps[totals["calls"] > 0].sum()
    size = 1.0 if given.tokens else float(training_size({key: values.sum() for key, values in totals.items()}))
    passes = Passes._make(
        [*(totals[key].sum() / steps for key in ("calls", "recomputed", "trained", "returned")), size]
    )
    if given.training and not passes.backward:  # A model that serves may be frozen, and makes a call for each token.
        passes, trainable = Passes(1, 0, 1, 1), None
    elif given.training is False:
        passes = Passes(passes.forward)
    if trainable is None or (trainable and (given.hidden or given.ffn or given.dtype)):
        trainable = parameters * dtype.itemsize or trainable or 0

    mean = totals["tokens"].sum() / totals["calls"].sum()
    tokens = given.tokens or (max(round(mean), int(mean > 0)) if top_k else _SOME_TOKENS)
    return Calls(
        Wire(dtype, width, top_k or given.top_k or 1, torch.promote_types(dtype, torch.float32)),
        tokens,
        given.tokens or int(totals["longest"].max()),
        given.tokens is not None,
        passes,
        parameters,
        trainable,
        tuple(option for option, value in known.items() if not value),
    )


def asking_for(options: list[str]) -> str:
    return f"does not say {_listed([_QUESTIONS[option] for option in options], 'or')}: give {_listed(options, 'and')}"


def _listed(words: list[str], joint: str) -> str:
    return f" {joint} ".join(filter(None, (", ".join(words[:-1]), words[-1])))
