"""Why a value is not lifted."""

from enum import Enum


class Miss(Enum):
    """In the user's words, the most specific first."""

    TOO_LARGE = "it has too many distinct terms to analyse; use a smaller input or batch, or tropc.nn"
    SUM_IS_READ = "something other than a min or max reads the sum; let only the reduction read it"
    TOO_MANY_AXES = "its window has more than 3 spatial axes; split it into layers of at most 3"
    TWO_FILLS = "its windows hold two different padding values; pad once, with one value"
    REPEATED_TAPS = "two taps of a window read the same element; keep the one whose weight wins"
    POSITIONAL_WEIGHTS = "its weights vary with position; share them between all positions of the window"
    UNEVEN = "its taps or positions are unevenly spaced; use a dense window, and mask the unused taps"


class NotLifted(Exception):
    """Without a `miss`, the operations are just not a tropical layer, and users need not hear of it."""

    def __init__(self, miss: Miss | None = None) -> None:
        self.miss = miss


def require(condition: object, miss: Miss | None = None) -> None:
    if not condition:
        raise NotLifted(miss)
