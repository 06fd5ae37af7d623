"""The expert map: which rank holds which expert.

A router chooses logical experts. One that several ranks hold is redundant, and each instance of it is a physical
expert.
"""

from collections import Counter

#: Each rank's experts, in rising order.
ExpertMap = tuple[tuple[int, ...], ...]


def contiguous_map(num_experts: int, ranks: int) -> ExpertMap:
    """Cuts the experts as DTensor and FSDP cut a dimension, so the last ranks may have fewer, or none."""
    count = -(-num_experts // ranks)
    return tuple(tuple(range(num_experts)[rank * count : (rank + 1) * count]) for rank in range(ranks))


def instances(expert_map: ExpertMap) -> Counter[int]:
    return Counter(expert for held in expert_map for expert in held)


def sizes(expert_map: ExpertMap) -> list[int]:
    """Returns how many experts each rank holds."""
    return [len(held) for held in expert_map]
