"""Intel's and AMD's RAPL counters, through Linux's powercap class."""

import re
from collections.abc import Sequence

import numpy as np

from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.energy import NoMeterError
from tropc.runtime.meters.meter import MICRO, Meter, Series, numbers, require_readable

_REMEDY = "Run as root, or allow it with: sudo chmod a+r /sys/class/powercap/intel-rapl*/energy_uj"
# The second repeats the packages of the first.
_TREES = ("intel-rapl", "intel-rapl-mmio")
# A package holds its cores and graphics. Its memory is listed under it, but counted apart. psys holds all.
_PARTS = (r"package-.*|dram", "psys")


def _zones(runner: Runner, folder: str) -> dict[str, str]:
    """The name of each zone that adds to the total, by its path."""
    entries = runner.names_in(folder)
    for tree in _TREES:
        paths = [f"{folder}/{entry}" for entry in entries if entry.startswith(f"{tree}:")]
        names = {path: runner.peek(f"{path}/name") for path in paths}
        for parts in _PARTS:
            if zones := {path: name for path, name in names.items() if re.fullmatch(parts, name)}:
                return zones
    return {}


def _unwrapped(counter: Series, limit: int) -> Series:
    steps = np.diff(counter.values, prepend=counter.values[0]) % limit
    return Series(counter.seconds, np.cumsum(steps) * MICRO).fresh()


def find(runner: Runner, sysfs: str) -> Meter | None:
    zones = _zones(runner, f"{sysfs}/class/powercap")
    if not zones:
        return None
    limits = []
    for path in zones:
        require_readable(runner, f"{path}/energy_uj", _REMEDY)
        limit = require_readable(runner, f"{path}/max_energy_range_uj", _REMEDY).strip()
        if not limit.isdecimal() or not int(limit):
            raise NoMeterError(f"{path} does not say where its counter wraps")
        limits.append(int(limit))

    def joules(readings: Sequence[Sequence[Reading]]) -> list[Series]:
        return [_unwrapped(numbers(each), limit) for each, limit in zip(readings, limits, strict=True)]

    return Meter("RAPL", " + ".join(zones.values()), [f"{path}/energy_uj" for path in zones], joules)
