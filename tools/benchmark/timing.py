"""Time several things in turn, round after round, so that a drifting clock treats them alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping

Loop = Callable[[int], None]
Clock = Callable[[], float]

ROUNDS = 41
CORES = os.sched_getaffinity(0)  # before a section keeps to one
_SLICE_SECONDS = 5e-3


def python_loop(call: Callable[[], object]) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            call()

    return loop


def _seconds_per_call(loop: Loop, count: int, clock: Clock) -> float:
    start = clock()
    loop(count)
    return (clock() - start) / count


def sampled_seconds(
    loops: Mapping[str, Loop], rounds: int, clock: Clock = time.perf_counter, turn: float = _SLICE_SECONDS
) -> dict[str, list[float]]:
    """Seconds per call in each round. In its `turn`, a loop makes as many calls as fit, and at least one."""
    counts = {
        name: max(1, round(turn / min(_seconds_per_call(loop, 1, clock) for _ in range(3))))
        for name, loop in loops.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            loop(1)  # the one before it has emptied the caches
            samples[name].append(_seconds_per_call(loop, counts[name], clock))
    return samples


def median_seconds(
    loops: Mapping[str, Loop], rounds: int, clock: Clock = time.perf_counter
) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in sampled_seconds(loops, rounds, clock).items()}


def microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"
