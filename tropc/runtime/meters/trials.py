"""Find a device's meter, and measure the energy of some work with it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tropc.runtime.devices.runner import Runner
from tropc.runtime.energy import IDLE, SETTLE, TRIALS, WORK, Energy, NoMeterError, mean_and_margin
from tropc.runtime.meters import battery, ina3221, pmic, powercap, rails
from tropc.runtime.meters.meter import Meter, Series

SYSFS = "/sys"
Finder = Callable[[Runner, str], Meter | None]
# The best first.
METERS: Sequence[Finder] = (rails.find, powercap.find, ina3221.find, pmic.find, battery.find)
# It runs for about that many seconds, and returns the inferences that it made.
Work = Callable[[float], int]

# In seconds, between readings.
_PAUSE, _LONGEST_GAP = 0.02, 0.15
_SECOND_TRY_SLOWNESS = 4
# Of the rise at work, how much may still show just before the meter is taken to be at rest.
_MOST_LINGERING = 0.1
_NONE_FOUND = (
    "{} shows no power meter; virtual machines seldom do. Profile on an Intel or "
    "AMD computer with the module intel_rapl_msr, a Jetson, a Raspberry Pi 5, or a phone or laptop on its "
    "battery"
)


class _UnclearError(NoMeterError):
    """Longer trials may help."""


@dataclass(frozen=True)
class _Trial:
    """On the device's clock."""

    started: float
    stopped: float
    inferences: int


def find_meter(runner: Runner, finders: Sequence[Finder] = METERS) -> Meter:
    reasons = []
    for find in finders:
        try:
            if meter := find(runner, SYSFS):
                return meter
        except NoMeterError as error:
            reasons.append(str(error))
    raise NoMeterError(". Also, ".join(reasons) or _NONE_FOUND.format(runner.name))


def _above_idle(meter: Meter, parts: list[Series], trials: list[_Trial], slowness: float) -> Energy:
    """Each trial has a rest of its own on either side, so that a drift cancels and trials are independent."""
    rest, settle = IDLE * slowness / 2, SETTLE * slowness

    def watts(start: float, end: float) -> float:
        return float(sum(part.at(end) - part.at(start) for part in parts)) / (end - start)

    if not (parts := [part for part in parts if part.values.any() and len(part.values) > 1]):
        raise NoMeterError(f"the {meter.name} meter does not move")
    span = trials[0].started - rest, trials[-1].stopped + settle + rest
    gap = max(np.diff(np.sort([*np.clip(part.seconds, *span), *span])).max() for part in parts)
    if gap > _LONGEST_GAP * slowness:
        raise _UnclearError(f"the {meter.name} meter gave no new reading for {gap:.2g} s")
    per_inference, idle_watts, rises, lingering = [], [], [], []
    for trial in trials:
        start, end = trial.started, trial.stopped + settle
        idle_watts.append(idle := (watts(start - rest, start) + watts(end, end + rest)) / 2)
        joules = (watts(start, end) - idle) * (end - start)
        per_inference.append(joules / trial.inferences)
        rises.append(joules / (trial.stopped - start))
        lingering.append(watts(end - settle / 2, end) - idle)
    rise, noise = mean_and_margin(rises)
    if rise <= max(noise, 1e-6):
        raise _UnclearError(
            f"the {meter.name} meter shows no clear rise at work ({rise:.2g} ± {noise:.2g} W). "
            "Stop other programs on the device"
        )
    if statistics.fmean(lingering) > _MOST_LINGERING * rise:
        raise _UnclearError(f"the {meter.name} meter follows the load too slowly. Use an external one")
    inferences = sum(trial.inferences for trial in trials)
    return Energy(
        *mean_and_margin(per_inference), statistics.fmean(idle_watts), inferences, meter.name, meter.covers
    )


def _measure(runner: Runner, meter: Meter, work: Work, cores: Sequence[int], slowness: float) -> Energy:
    trials = []
    with runner.watch(meter.sources, _PAUSE * slowness, cores) as readings:
        for _ in range(TRIALS):
            time.sleep((SETTLE + IDLE) * slowness)
            started, inferences = runner.now(), work(WORK * slowness)
            trials.append(_Trial(started, runner.now(), inferences))
        time.sleep((SETTLE + IDLE) * slowness)
    return _above_idle(meter, meter.joules(readings), trials, slowness)


def measure(runner: Runner, work: Work, cores: Sequence[int], finders: Sequence[Finder] = METERS) -> Energy:
    """The meter is read on `cores`. Raises `NoMeterError`."""
    meter = find_meter(runner, finders)
    try:
        energy = _measure(runner, meter, work, cores, meter.slowness)
    except _UnclearError:
        energy = _measure(runner, meter, work, cores, meter.slowness * _SECOND_TRY_SLOWNESS)
    find_meter(runner, finders)  # a charger may have come meanwhile
    return energy
