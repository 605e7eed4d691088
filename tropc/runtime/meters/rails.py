"""Android's on-device power monitor (ODPM), which counts the energy of some rails behind the battery."""

import re
from collections.abc import Sequence

from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.meters.meter import MICRO, Meter, Series, numbers, require_readable

_REMEDY = "The power rails need `adb root`"
# The channel, its milliseconds so far, its rail, and its microwatt-seconds.
_LINE = re.compile(r"^CH\d+\(T=\d+\)\[(.*)\], (\d+)$", re.MULTILINE)


def _total(text: str) -> float:
    if not (channels := _LINE.findall(text)):
        raise ValueError(text)
    return sum(int(energy) for _, energy in channels) * MICRO


def _joules(readings: Sequence[Sequence[Reading]]) -> list[Series]:
    return [numbers(each, _total).fresh() for each in readings]


def find(runner: Runner, sysfs: str) -> Meter | None:
    chips = [f"{sysfs}/bus/iio/devices/{entry}" for entry in runner.names_in(f"{sysfs}/bus/iio/devices")]
    files = [f"{chip}/energy_value" for chip in chips if "energy_value" in runner.names_in(chip)]
    channels = {file: _LINE.findall(require_readable(runner, file, _REMEDY)) for file in files}
    sources = [file for file in files if channels[file]]
    covers = " + ".join(rail for file in sources for rail, _ in channels[file])
    return Meter("Android power rails", covers, sources, _joules) if sources else None
