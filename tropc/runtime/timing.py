"""Repeat a measurement, and sum up its times."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")

# Of the time that is measured. Caches fill and clocks rise in it.
WARM_UP_SHARE = 0.4
FEWEST_RUNS, MOST_TIMES = 10, 100_000


@dataclass(frozen=True)
class Timing:
    median_seconds: float
    p90_seconds: float
    p99_seconds: float
    runs: int


def repeated(measure: Callable[[], Result], seconds: float) -> list[Result]:
    """The results after a warm-up."""
    warm_at = time.perf_counter() + WARM_UP_SHARE * seconds
    measure()
    while time.perf_counter() < warm_at:
        measure()
    results: list[Result] = []
    end = time.perf_counter() + seconds
    while len(results) < FEWEST_RUNS or (len(results) < MOST_TIMES and time.perf_counter() < end):
        results.append(measure())
    return results


def summary(seconds: list[float]) -> Timing:
    median, p90, p99 = np.percentile(seconds, [50, 90, 99]).tolist()
    return Timing(median, p90, p99, len(seconds))


def time_calls(call: Callable[[], object], seconds: float) -> Timing:
    def measure() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return summary(repeated(measure, seconds))
