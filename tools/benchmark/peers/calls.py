"""Prepared calls, and the choice between several formulations of one."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

Call = Callable[[], np.ndarray]

TRIAL_SECONDS = 0.2
MIN_TRIAL_ROUNDS = 3


def fastest(calls: Sequence[Call]) -> Call:
    """The quickest of equivalent calls. Which one that is depends on the shape and on the processor."""
    best = [math.inf] * len(calls)
    deadline = time.perf_counter() + TRIAL_SECONDS
    rounds = 0
    while rounds < MIN_TRIAL_ROUNDS or time.perf_counter() < deadline:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
        rounds += 1
    return calls[best.index(min(best))]
