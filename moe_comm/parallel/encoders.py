"""Training the encoders of a multimodal model, which a rank skips if its batch has no image, video or sound.

DDP and FSDP expect a gradient for the same parameters on every rank. So the parameters of a skipped encoder are tied to
the decoder's input, and get zeros. An encoder that no rank has run gets no gradients, as in a single process.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import at_end_of_backward, is_recomputing, is_reentrant_first_pass
from .._compat.ddp import active_ddp
from .._compat.fsdp import is_managed_by_fsdp
from .._compat.pytree import tree_leaves
from ..comm.groups import Group
from ..comm.lockstep import any_flag, connect_hosts
from .discovery import layers

#: A transformers model that has one of these methods runs an encoder for the batches that need it.
_ENCODING_METHODS = ("get_image_features", "get_video_features", "get_audio_features")


class Multimodal(NamedTuple):
    """A module that gives its decoder what its encoders have made of a batch."""

    module: nn.Module
    decoder: nn.Module
    encoders: dict[str, nn.Module]  # the towers and their projections, by name


def multimodal_parts(model: nn.Module) -> list[Multimodal]:
    """Returns the innermost modules of `model` that have both encoders and a decoder with MoE layers."""
    found = []
    for module in filter(_encodes, model.modules()):
        decoders = [child for child in module.children() if layers(child)]
        if len(decoders) == 1 and not _encodes(decoders[0]):
            found.append(Multimodal(module, decoders[0], _encoders_beside(decoders[0], module)))
    return found


def _encodes(module: nn.Module) -> bool:
    return any(hasattr(type(module), name) for name in _ENCODING_METHODS)


def _encoders_beside(decoder: nn.Module, parent: nn.Module) -> dict[str, nn.Module]:
    encoders: dict[str, nn.Module] = {}
    for name, child in parent.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # Only a container's members are ever called.
            encoders |= {f"{name}.{key}": member for key, member in child.named_children()}
        elif child is not decoder and name != "lm_head":
            encoders[name] = child
    return encoders


def inside_encoders(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that some ranks may skip. None of them can make a collective, as a unit of FSDP does."""
    encoders = [encoder for part in multimodal_parts(model) for encoder in part.encoders.values()]
    return {module for encoder in encoders for module in encoder.modules()}


def check_encoders_for_fsdp(model: nn.Module) -> None:
    """Raises unless the encoders can be part of one unit, whose trainable parameters must share a dtype."""
    encoders = {name: encoder for part in multimodal_parts(model) for name, encoder in part.encoders.items()}
    dtypes = {p.dtype for encoder in encoders.values() for p in encoder.parameters() if p.requires_grad}
    if len(dtypes) > 1:
        raise ValueError(
            f"some ranks may skip {' and '.join(encoders)}, so FSDP must gather all of that at once, and cannot with "
            f"trainable parameters of {' and '.join(sorted(map(str, dtypes)))}: give them one dtype, and choose the "
            "dtype to compute in by mp_policy"
        )


def watch_encoders(model: nn.Module, stage: Group) -> list[RemovableHandle]:
    """Hooks any encoders of `model`, so that each rank of `stage` may skip them. Every rank calls it."""
    handles = []
    for part in multimodal_parts(model):
        connect_hosts(stage)
        handles += _SkippedEncoders(part, stage).watch(model)
    return handles


class _Encoder(NamedTuple):
    """An encoder in one forward pass."""

    name: str
    has_run: bool
    parameters: list[nn.Parameter]  # those that train
    tied: list[nn.Parameter]  # those that may get no gradient of their own
    is_used_alike: bool = True  # whether the ranks that run it all reach the same parameters


class _Runs:
    """An encoder's hook. It must not lead to the model, since PEFT's `modules_to_save` deep-copies it."""

    has_run = False

    def __call__(self, *_: object) -> None:
        if (torch.is_grad_enabled() or is_reentrant_first_pass()) and not is_recomputing():
            self.has_run = True


class _SkippedEncoders:
    """The hooks that note which encoders a forward pass runs, and tie the others to the decoder's input."""

    def __init__(self, part: Multimodal, stage: Group) -> None:
        self._part = part
        self._stage = stage
        self._runs = {name: _Runs() for name in part.encoders}

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        encoders = self._part.encoders.items()
        return [
            *(encoder.register_forward_pre_hook(self._runs[name]) for name, encoder in encoders),
            self._part.decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True),
            model.register_forward_hook(self._forget, always_call=True),  # A pass may fail before its decoder.
        ]

    def _forget(self, *_: object) -> None:
        for runs in self._runs.values():
            runs.has_run = False

    def _before_decoder(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        embeddings = kwargs.get("inputs_embeds")
        is_reduced = self._stage.size > 1 or active_ddp() is not None  # DDP waits for each gradient on one rank too.
        encoders = self._trainable_encoders() if torch.is_grad_enabled() and is_reduced else []
        self._forget()
        if embeddings is None or not encoders:
            return args, kwargs
        return args, kwargs | {"inputs_embeds": self._tied(embeddings, encoders, (args, kwargs))}

    def _trainable_encoders(self) -> list[_Encoder]:
        found = []
        for name, encoder in self._part.encoders.items():
            if parameters := [parameter for parameter in encoder.parameters() if parameter.requires_grad]:
                has_run = self._runs[name].has_run
                # Under FSDP, a parameter that the encoder never uses must get the zeros that other ranks give it.
                is_tied = not has_run or is_managed_by_fsdp(self._part.module)
                found.append(_Encoder(name, has_run, parameters, tied=parameters if is_tied else []))
        # The model's own parameters, such as the embedding that ends a row of patches, go with any encoder.
        if own := [parameter for parameter in self._part.module.parameters(recurse=False) if parameter.requires_grad]:
            has_run = any(runs.has_run for runs in self._runs.values())
            found.append(_Encoder("the model's own parameters", has_run, own, tied=own, is_used_alike=False))
        return found

    @torch.compiler.disable
    def _tied(self, embeddings: Tensor, encoders: list[_Encoder], decoder_inputs: object) -> Tensor:
        """Returns `embeddings`, which need a gradient on every rank now, and lead to the skipped parameters."""
        ddp = active_ddp()
        if ddp is not None and not ddp.find_unused_parameters and not all(encoder.tied for encoder in encoders):
            encoders = _with_unused_tied(encoders, decoder_inputs)
        gradients = _Gradients(encoders, self._stage, ddp, is_managed_by_fsdp(self._part.module))
        anchor = embeddings.new_zeros((), requires_grad=True)
        return embeddings + _Zero.apply(gradients, anchor, *(p for encoder in encoders for p in encoder.tied))


def _with_unused_tied(encoders: list[_Encoder], decoder_inputs: object) -> list[_Encoder]:
    """Ties the parameters that an encoder has run without using, for which DDP would wait."""
    roots = {leaf.grad_fn for leaf in tree_leaves(decoder_inputs) if isinstance(leaf, Tensor)}
    seen: set[Any] = roots - {None}
    waiting = list(seen)
    while waiting:
        sources = {source for source, _ in waiting.pop().next_functions if source is not None} - seen
        seen |= sources
        waiting += sources
    # A reentrant checkpoint hides the parameters that it uses, and a second gradient for those would upset DDP.
    if any("Checkpoint" in type(node).__name__ for node in seen):
        return encoders
    used = {node.variable for node in seen if hasattr(node, "variable")}
    return [
        encoder._replace(tied=encoder.tied or [parameter for parameter in encoder.parameters if parameter not in used])
        for encoder in encoders
    ]


class _Gradients:
    """Decides the gradients of one pass's tied parameters, after the decoder's backward pass."""

    def __init__(
        self, encoders: list[_Encoder], stage: Group, ddp: DistributedDataParallel | None, uses_fsdp: bool
    ) -> None:
        self._encoders = encoders
        self._stage = stage
        self._ddp = ddp
        self._uses_fsdp = uses_fsdp
        self._was_syncing = self._is_ddp_syncing()

    def _is_ddp_syncing(self) -> bool:
        return self._ddp is not None and self._ddp.require_backward_grad_sync

    def __call__(self, device: torch.device) -> list[Tensor | None]:
        # Under DDP, ranks may have different numbers of micro-batches, and meet only in the one that reduces.
        ranks_meet = self._uses_fsdp or self._was_syncing or self._is_ddp_syncing()
        gradients: list[Tensor | None] = []
        for encoder in self._encoders:
            if ranks_meet and self._is_in_use(encoder, device):
                needs_zeros = not (self._uses_fsdp and encoder.is_used_alike) or self._is_skipped(encoder, device)
                gradients += [torch.zeros_like(parameter) if needs_zeros else None for parameter in encoder.tied]
                continue
            gradients += [None] * len(encoder.tied)
            if ranks_meet and self._ddp is not None:
                _drop_zeros_after_ddp(encoder.parameters)
        return gradients

    def _is_in_use(self, encoder: _Encoder, device: torch.device) -> bool:
        """Returns whether any rank has run the encoder, in this pass or since its gradients were last cleared."""
        is_used_here = encoder.has_run or any(parameter.grad is not None for parameter in encoder.parameters)
        return any_flag(self._stage, f"the backward pass of {encoder.name}", device, is_used_here)

    def _is_skipped(self, encoder: _Encoder, device: torch.device) -> bool:
        """Returns whether any rank has skipped the encoder in this pass."""
        return any_flag(self._stage, f"the backward pass of {encoder.name}", device, not encoder.has_run)


class _Zero(torch.autograd.Function):
    """A zero that seems to depend on some parameters."""

    @staticmethod
    def forward(ctx: Any, gradients: _Gradients, anchor: Tensor, *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grad.device)


def _drop_zeros_after_ddp(parameters: Sequence[Tensor]) -> None:
    """Removes the zeros that DDP gives to unused parameters, on which an optimizer would apply momentum and decay."""

    def drop() -> None:
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # A model may have used the parameters without calling their module, and those gradients must stay.
        if grads and not torch.nn.utils.get_total_norm(grads, torch.inf):
            for parameter in parameters:
                parameter.grad = None

    # DDP has yet to queue the callback in which it writes them, and a callback that is queued by another comes last.
    at_end_of_backward(lambda: at_end_of_backward(drop))
