"""The top-k router after its projection, with its balance loss, and the merging of repeated ids.

`routing/scores.py` and `routing/routing.py` have the definitions in torch, and tie these kernels into autograd.
`RoutingKernels` has the contracts.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import TopK
from .launching import cdiv, launch, power_of_two

_LOWEST = tl.constexpr(-0x7FFFFFFF)
_MOST_BLOCKS = 512  # The router's grid has at most this many programs, or else one for each sequence.


@triton.jit
def _scores(logits: tl.tensor, SCORE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the scores' logarithms, the scores over their sum, and the logits' log-partition."""
    probabilities, partition = _softmax(logits)
    if SCORE == "softmax":
        log_scores = logits - partition
    else:
        log_scores = _log_sigmoid(logits) if SCORE == "sigmoid" else _log_softplus(logits) / 2
        probabilities, _ = _softmax(log_scores)
    return log_scores, probabilities, partition


@triton.jit
def _log_sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.minimum(x, 0.0) - tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _log_softplus(x: tl.tensor) -> tl.tensor:
    """Returns `log(softplus(x))`. It takes `log(1 + e) / e` from a series, as `1 + e` would round a small `e` away."""
    e = tl.exp(-tl.abs(x))
    z = e / (2 + e)
    z *= z
    ratio = 2 / (2 + e) * (1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z / 13))))))
    return tl.where(x < 0, x + tl.log(ratio), tl.log(x + e * ratio))


@triton.jit
def _softmax(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's softmax and its log-partition."""
    highest = tl.max(x, 1, keep_dims=True)
    powers = tl.exp(x - highest)
    total = tl.sum(powers, 1, keep_dims=True)
    return powers / total, highest + tl.log(total)


@triton.jit
def _through_softmax(softmax: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Turns the gradient of each row's softmax into that of its inputs."""
    return softmax * (grad - tl.sum(softmax * grad, 1, keep_dims=True))


@triton.jit
def _sort_key(x: tl.tensor) -> tl.tensor:
    """Maps floats to integers of the same order, with NaN on top as in `topk`, and room below minus infinity."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))


@triton.jit
def _best(keys: tl.tensor, column: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the first column that has the highest key."""
    return tl.min(tl.where(keys == tl.max(keys, AXIS, keep_dims=True), column, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, exists: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Returns whether each column lies in one of the best groups, which are ranked by the sum of their two top scores.

    `scores` has a power of two of columns for each group, of which the first `SIZE` exist.
    """
    rows: tl.constexpr = scores.shape[0]
    width: tl.constexpr = scores.shape[1] // GROUPS
    by_group = tl.reshape(scores, (rows, GROUPS, width))
    member = tl.arange(0, width)[None, None, :]
    keys = tl.reshape(tl.where(exists, _sort_key(scores), _LOWEST), (rows, GROUPS, width))
    is_top = member == _best(keys, member, 2)
    if SIZE > 1:
        is_top |= member == _best(tl.where(is_top, _LOWEST, keys), member, 2)
    ranking = tl.where(tl.max(keys, 2) > _LOWEST, _sort_key(tl.sum(tl.where(is_top, by_group, 0.0), 2)), _LOWEST + 1)
    group = tl.arange(0, GROUPS)[None, :]
    for _ in range(TOP_GROUPS):  # A group that is chosen is marked with the lowest key.
        ranking = tl.where(group == _best(ranking, group, 1), _LOWEST, ranking)
    return tl.reshape(tl.broadcast_to(ranking[:, :, None], (rows, GROUPS, width)), scores.shape) == _LOWEST


@triton.jit(do_not_specialize=["length", "blocks"], do_not_specialize_on_alignment=["mask"])
def router_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    ids: tl.tensor,
    gates: tl.tensor,
    counts: tl.tensor,  # [sequences, blocks, experts]
    probability_sums: tl.tensor,  # [sequences, blocks, experts]
    partitions: tl.tensor,
    length: int,
    blocks: int,
    scale: float,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,  # the number of experts in a group
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    width: tl.constexpr = COLUMNS // GROUPS
    column, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHOICES)[None, :]
    expert = column // width * SIZE + column % width
    exists = (column % width < SIZE) & (expert < EXPERTS)
    counted, summed = tl.zeros((1, COLUMNS), tl.int32), tl.zeros((1, COLUMNS), tl.float32)
    for start in range(tl.program_id(0) % blocks * ROWS, length, blocks * ROWS):
        within = (start + tl.arange(0, ROWS))[:, None]
        row = (tl.program_id(0) // blocks).to(tl.int64) * length + within
        inside = within < length
        real = inside if mask is None else tl.load(mask + row, inside, other=0) != 0
        x = tl.where(exists, tl.load(logits + row * EXPERTS + expert, inside & exists, other=0.0), -float("inf"))
        log_scores, probabilities, partition = _scores(x, SCORE)
        scores = probabilities
        if bias is not None:
            if SCORE != "softmax":
                scores = 1 / (1 + tl.exp(-x)) if SCORE == "sigmoid" else tl.exp(log_scores)
            scores += tl.load(bias + expert, exists, other=0.0).to(tl.float32)
        keys = tl.where(exists, _sort_key(x if bias is None else scores), _LOWEST)
        if TOP_GROUPS:
            keys = tl.where(_in_best_groups(scores, exists, GROUPS, SIZE, TOP_GROUPS), keys, _LOWEST)

        chosen = tl.zeros((ROWS, CHOICES), tl.int32)
        logs = tl.full((ROWS, CHOICES), -float("inf"), tl.float32)
        is_taken = tl.zeros((ROWS, COLUMNS), tl.int32)
        for number in range(TOP_K):
            best = _best(keys, column, 1)
            keys = tl.where(column == best, _LOWEST, keys)
            is_taken = tl.where(column == best, 1, is_taken)
            chosen = tl.where(choice == number, best // width * SIZE + best % width, chosen)
            logs = tl.where(
                choice == number, tl.sum(tl.where(column == best, log_scores, 0.0), 1, keep_dims=True), logs
            )
        if NORMALIZE:
            shares, _ = _softmax(logs)
        else:
            shares = tl.exp(logs)
        tl.store(ids + row * TOP_K + choice, tl.where(real, chosen, -1), inside & (choice < TOP_K))
        tl.store(gates + row * TOP_K + choice, shares * scale, inside & (choice < TOP_K))
        tl.store(partitions + row, partition, inside)
        counted += tl.sum(tl.where(real, is_taken, 0), 0, keep_dims=True)
        summed += tl.sum(tl.where(real, probabilities, 0.0), 0, keep_dims=True)
    cells = tl.program_id(0).to(tl.int64) * EXPERTS + expert
    tl.store(counts + cells, counted, exists)
    tl.store(probability_sums + cells, summed, exists)


@triton.jit(do_not_specialize=["blocks"])
def balance_kernel(
    counts: tl.tensor,  # [blocks, experts]
    probability_sums: tl.tensor,  # [blocks, experts]
    total_counts: tl.tensor,
    slopes: tl.tensor,  # [experts]: the loss's derivative by each expert's sum of probabilities
    loss: tl.tensor,
    blocks: int,
    coefficient: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up the blocks of `router_kernel` in one program, and computes the balance loss of all their tokens."""
    expert = tl.arange(0, COLUMNS)
    counted, summed = tl.zeros((BLOCKS, COLUMNS), tl.int32), tl.zeros((BLOCKS, COLUMNS), tl.float32)
    for start in range(0, blocks, BLOCKS):
        block = (start + tl.arange(0, BLOCKS))[:, None]
        cells, exists = block * EXPERTS + expert[None, :], (block < blocks) & (expert < EXPERTS)[None, :]
        counted += tl.load(counts + cells, exists, other=0)
        summed += tl.load(probability_sums + cells, exists, other=0.0)
    by_expert = tl.sum(counted, 0)
    choices = tl.maximum(tl.sum(by_expert), TOP_K).to(tl.float32)  # Each real token has made `TOP_K` of them.
    slope = by_expert.to(tl.float32) / choices * (coefficient * EXPERTS * TOP_K / choices)
    tl.store(total_counts + expert, by_expert, expert < EXPERTS)
    tl.store(slopes + expert, slope, expert < EXPERTS)
    tl.store(loss, tl.sum(slope * tl.sum(summed, 0)))


@triton.jit(
    do_not_specialize=["rows", "length"],
    do_not_specialize_on_alignment=["mask", "grad_gates", "grad_sums", "grad_partitions", "grad_loss"],
)
def router_backward_kernel(
    logits: tl.tensor,
    mask: tl.tensor,
    ids: tl.tensor,
    grad_gates: tl.tensor,
    grad_sums: tl.tensor,  # [sequences, experts]
    grad_partitions: tl.tensor,
    grad_loss: tl.tensor,
    slopes: tl.tensor,  # from `balance_kernel`
    grad_logits: tl.tensor,
    rows: int,
    length: int,
    scale: float,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (expert < EXPERTS)
    x = tl.where(expert < EXPERTS, tl.load(logits + row * EXPERTS + expert, inside, other=0.0), -float("inf"))
    log_scores, probabilities, partition = _scores(x, SCORE)

    grad = tl.zeros((ROWS, COLUMNS), tl.float32)  # This is the gradient of the scores' logarithms at first.
    if grad_gates is not None:
        logs = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
        for choice in range(TOP_K):
            is_chosen = expert == tl.load(ids + row * TOP_K + choice, row < rows, other=-1)
            grad = tl.where(is_chosen, scale * tl.load(grad_gates + row * TOP_K + choice, row < rows, other=0.0), grad)
            logs = tl.where(is_chosen, log_scores, logs)
        if NORMALIZE:
            shares, _ = _softmax(logs)
            grad = _through_softmax(shares, grad)
        else:
            grad *= tl.exp(logs)
    if grad_sums is not None:
        grad += _through_softmax(
            probabilities, tl.load(grad_sums + row // length * EXPERTS + expert, inside, other=0.0)
        )
    if grad_loss is not None:
        slope = tl.load(grad_loss) * tl.load(slopes + expert, expert < EXPERTS, other=0.0)
        grad += _through_softmax(probabilities, slope)
    if SCORE == "sigmoid":
        grad /= 1 + tl.exp(x)
    elif SCORE == "sqrtsoftplus":
        grad *= tl.where(x < -40, 1.0, tl.exp(_log_sigmoid(x) - 2 * log_scores)) / 2
    else:
        grad -= probabilities * tl.sum(grad, 1, keep_dims=True)
    if grad_partitions is not None:
        grad += tl.exp(x - partition) * tl.load(grad_partitions + row, row < rows, other=0.0)
    if mask is not None:
        grad = tl.where(tl.load(mask + row, row < rows, other=0) != 0, grad, 0.0)
    tl.store(grad_logits + row * EXPERTS + expert, grad, inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["ids", "given_gates", "mask"])
def distinct_kernel(
    ids: tl.tensor,
    given_gates: tl.tensor,
    mask: tl.tensor,
    distinct_ids: tl.tensor,
    gates: tl.tensor,
    firsts: tl.tensor,
    rows: int,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    choice = tl.arange(0, CHOICES)[None, :]
    inside = (row < rows) & (choice < TOP_K)
    expert = tl.load(ids + row * TOP_K + choice, inside, other=0).to(tl.int64)
    total = tl.zeros((ROWS, CHOICES), tl.float32)
    first = tl.broadcast_to(choice, (ROWS, CHOICES))
    for other in range(TOP_K):
        is_same = expert == tl.load(ids + row * TOP_K + other, row < rows, other=0).to(tl.int64)
        gate = tl.load(given_gates + row * TOP_K + other, row < rows, other=0.0).to(tl.float32)
        total += tl.where(is_same, gate, 0.0)
        first = tl.where(is_same, tl.minimum(first, other), first)
    is_kept = first == choice
    if mask is not None:
        is_kept &= tl.load(mask + row, row < rows, other=0) != 0
    expert = tl.minimum(tl.maximum(expert, _LOWEST), 0x7FFFFFFF)  # An id that is out of range must stay so.
    tl.store(distinct_ids + row * TOP_K + choice, tl.where(is_kept, expert, -1), inside)
    tl.store(gates + row * TOP_K + choice, total, inside)
    tl.store(firsts + row * TOP_K + choice, first, inside)


class _Constants(NamedTuple):
    """The compile-time constants of the router's three kernels."""

    forward: dict
    balance: dict
    backward: dict


@functools.lru_cache(maxsize=1024)
def _constants(experts: int, rule: TopK) -> _Constants:
    def for_tokens(columns: int) -> dict:
        return {
            "SCORE": rule.score,
            "NORMALIZE": rule.normalize,
            "COLUMNS": columns,
            "ROWS": min(max(1024 // columns, 1), 64),
            "num_warps": 8,  # With four warps, ptxas spills registers.
        }

    sizes, columns = {"EXPERTS": experts, "TOP_K": rule.top_k}, power_of_two(experts, 2)
    group_size, groups = experts // (rule.groups or 1), power_of_two(rule.groups or 1, 1)
    choice = {
        "SIZE": group_size,
        "TOP_GROUPS": rule.top_groups or 0,
        "GROUPS": groups,
        "CHOICES": power_of_two(rule.top_k, 1),
    }
    return _Constants(
        forward=sizes | for_tokens(groups * power_of_two(group_size, 2)) | choice,
        balance=sizes | {"BLOCKS": min(8192 // columns, _MOST_BLOCKS), "COLUMNS": columns, "num_warps": 8},
        backward=sizes | for_tokens(columns),
    )


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def choose(
    logits: Tensor, rule: TopK, bias: Tensor | None, mask: Tensor | None, sequences: int
) -> tuple[Tensor | None, ...]:
    tokens, experts = logits.shape
    length, constants = tokens // max(sequences, 1), _constants(experts, rule)
    most_blocks = _MOST_BLOCKS // max(sequences, 1)
    blocks = max(min(cdiv(length, constants.forward["ROWS"]), most_blocks), 1)  # for each sequence
    ids = logits.new_empty(tokens, rule.top_k, dtype=torch.int64)
    gates = logits.new_empty(tokens, rule.top_k)
    block_sums = logits.new_empty(sequences, blocks, experts)
    block_counts = logits.new_empty(sequences, blocks, experts, dtype=torch.int32 if rule.balance else torch.int64)
    partitions = logits.new_empty(tokens)
    launch(
        router_kernel,
        sequences * blocks,
        *(logits, *_dense(bias, mask), ids, gates, block_counts, block_sums, partitions),
        *(length, blocks, float(rule.scale)),
        **constants.forward,
    )
    counts = loss = slopes = None
    if rule.balance:
        counts, slopes, loss = ids.new_empty(1, experts), logits.new_empty(experts), logits.new_empty(())
        arguments = block_counts, block_sums, counts, slopes, loss, blocks, float(rule.balance)
        launch(balance_kernel, 1, *arguments, **constants.balance)
    elif rule.counts:
        counts = block_counts.sum(1)
    sums = block_sums.sum(1) if rule.sums else None
    return ids, gates, counts if rule.counts else None, sums, partitions if rule.partitions else None, loss, slopes


def choose_backward(
    logits: Tensor,
    rule: TopK,
    mask: Tensor | None,
    sequences: int,
    ids: Tensor,
    slopes: Tensor | None,
    grads: Sequence[Tensor | None],
) -> Tensor:
    tokens, experts = logits.shape
    length, constants = max(tokens // max(sequences, 1), 1), _constants(experts, rule).backward
    grad_logits = torch.empty_like(logits)
    launch(
        router_backward_kernel,
        cdiv(tokens, constants["ROWS"]),
        *(logits, *_dense(mask, ids, *grads), slopes, grad_logits, tokens, length, float(rule.scale)),
        **constants,
    )
    return grad_logits


def distinct(ids: Tensor, gates: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    rows, top_k = ids.shape
    choices = power_of_two(top_k, 1)
    tile_rows = max(512 // choices, 1)
    distinct_ids = ids.new_empty(ids.shape, dtype=torch.int32)
    merged_gates = ids.new_empty(ids.shape, dtype=torch.float32)
    firsts = ids.new_empty(ids.shape, dtype=torch.int64)
    launch(
        distinct_kernel,
        cdiv(rows, tile_rows),
        *(*_dense(ids, gates, mask), distinct_ids, merged_gates, firsts, rows),
        TOP_K=top_k,
        ROWS=tile_rows,
        CHOICES=choices,
    )
    return distinct_ids, merged_gates, firsts
