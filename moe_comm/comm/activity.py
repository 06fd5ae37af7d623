"""What a layer spends time on, by the names that errors, profiles and traces use."""

import enum


class Activity(enum.StrEnum):
    """All but the last are exchanges."""

    COUNTS = "exchanging counts"
    DISPATCH = "dispatch"
    COMBINE = "combine"
    COMBINE_BACKWARD = "the backward of combine"
    DISPATCH_BACKWARD = "the backward of dispatch"
    REDUNDANT_GRADIENTS = "summing the gradients of redundant experts"
    LENT_WEIGHTS = "lending experts"
    LENT_GRADIENTS = "returning the gradients of borrowed experts"
    EXPERTS = "experts"
