"""Rounding the figures of a table so that they still add up."""

import math
from collections.abc import Sequence


def adding_up(values: Sequence[float], digits: int) -> list[float]:
    """Rounds `values` so that their sum is the true one, rounded to so many significant `digits`."""
    total = float(f"{sum(values):.{digits}g}")
    # A term that is larger than the sum could not show the sum's last digit.
    largest = max(abs(value) for value in (total, *values))
    if not largest:
        return list(values)
    unit = 10.0 ** (math.floor(math.log10(largest)) - digits + 1)
    return [unit * count for count in apportioned([value / unit for value in values], round(total / unit))]


def percentages(values: Sequence[float]) -> list[int]:
    """Returns each value's share of their sum, in whole percentages that make 100."""
    total = sum(values)
    return apportioned([100 * value / total for value in values], 100)


def apportioned(values: Sequence[float], total: int) -> list[int]:
    """Rounds each value up or down so that they make `total`. Those with the largest remainders go up."""
    counts = [math.floor(value) for value in values]
    by_remainder = sorted(range(len(values)), key=lambda place: counts[place] - values[place])
    for place in by_remainder[: max(total - sum(counts), 0)]:
        counts[place] += 1
    return counts
