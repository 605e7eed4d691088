"""The power chip of a Raspberry Pi 5, through its firmware."""

import re
from collections.abc import Sequence

from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.energy import NoMeterError
from tropc.runtime.meters.meter import Meter, Series, numbers

_COMMAND = "!vcgencmd pmic_read_adc"
_LINE = re.compile(r"(\w+)_([AV]) (?:current|volt)\(\d+\)=(-?[\d.]+)\2")


def _watts(text: str) -> float:
    """Channels are numbered in no order, and some rails, such as the 5 V input, have only a voltage."""
    values = {(rail, unit): float(value) for rail, unit, value in _LINE.findall(text)}
    rails = [rail for rail, unit in values if unit == "A"]
    if not rails or any((rail, "V") not in values for rail in rails):
        raise ValueError(text)
    return sum(values[rail, "A"] * values[rail, "V"] for rail in rails)


def _joules(readings: Sequence[Sequence[Reading]]) -> list[Series]:
    return [numbers(readings[0], _watts).integral()]


def find(runner: Runner, sysfs: str) -> Meter | None:
    if not runner.peek("!command -v vcgencmd"):
        return None
    answer = runner.peek(_COMMAND)
    try:
        _watts(answer)
    except ValueError:
        raise NoMeterError(
            f"vcgencmd gives no currents ({answer.partition(chr(10))[0] or 'no output'}). It needs a "
            "Raspberry Pi 5, and a user in the group video"
        ) from None
    return Meter(
        "Raspberry Pi PMIC", "the chip's rails, without 5 V loads such as USB", [_COMMAND], _joules, 2
    )
