"""What every meter has: things to read, and a way from their readings to the joules spent over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.energy import NoMeterError

MILLI, MICRO = 1e-3, 1e-6


@dataclass(frozen=True)
class Series:
    seconds: np.ndarray
    values: np.ndarray

    def at(self, seconds: float | np.ndarray) -> np.ndarray:
        return np.interp(seconds, self.seconds, self.values)

    def scaled(self, factor: float) -> "Series":
        return Series(self.seconds, self.values * factor)

    def times(self, other: "Series") -> "Series":
        return Series(self.seconds, self.values * other.at(self.seconds))

    def integral(self) -> "Series":
        steps = np.diff(self.seconds) * (self.values[1:] + self.values[:-1]) / 2
        return Series(self.seconds, np.concatenate([[0], np.cumsum(steps)]))

    def fresh(self) -> "Series":
        """Of a counter. A reading that repeats the last is stale, and its time would mislead."""
        moved = np.diff(self.values, prepend=np.nan) != 0
        return Series(self.seconds[moved], self.values[moved])


@dataclass(frozen=True)
class Meter:
    """`joules` takes the readings of each source, and gives the running total of each part that adds up.

    `slowness` stretches the trials, for a meter that averages over a long time.
    """

    name: str
    covers: str
    sources: list[str]
    joules: Callable[[Sequence[Sequence[Reading]]], list[Series]]
    slowness: float = 1


def numbers(readings: Sequence[Reading], parse: Callable[[str], float] = float) -> Series:
    """A reading that makes no sense is left out, as are those that failed."""
    points = []
    for reading in readings:
        try:
            points.append((reading.seconds, parse(reading.text)))
        except ValueError:
            continue
    if len(points) < 2:
        raise NoMeterError("the meter stopped giving readings")
    return Series(*np.array(points).T)


def require_readable(runner: Runner, path: str, remedy: str) -> str:
    """Returns the text of a file, or the names in a folder, that a meter cannot do without."""
    try:
        return runner.fetch(path)
    except OSError as error:
        advice = f". {remedy}" if isinstance(error, PermissionError) else ""
        raise NoMeterError(f"cannot read {path} ({error.strerror}){advice}") from None
