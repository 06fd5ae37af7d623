"""Checks on settings, with errors that name the setting."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def require_positive_int(**settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")


def require_non_negative(**settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")


def require_one_of(name: str, value: object, choices: Collection[object]) -> None:
    # The types must match too, or 1 would pass for True.
    if not any(value is choice or (type(value) is type(choice) and value == choice) for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_callable(**values: object) -> None:
    """Raises unless each value is a function or None."""
    for name, value in values.items():
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function, not {value!r}")
