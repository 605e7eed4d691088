"""The battery's gauge: from Linux's power_supply class, or from Android's battery service."""

import re
from collections.abc import Sequence

import numpy as np

from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.energy import NoMeterError
from tropc.runtime.meters.meter import MICRO, MILLI, Meter, Series, numbers

_SERVICE_CURRENT = "!cmd battery get -f current_now"
_SLOWNESS = 4
# Some gauges report in thousandths, against the rule. At work, no device takes under 20 mA or over 20 A, and
# no battery has under 0.1 V or over 100 V.
_LEAST_MICROAMPS, _LEAST_MICROVOLTS = 20_000, 100_000
_ON_CHARGER = (
    "a charger feeds the device, so its battery does not show what it takes. Unplug it, and reach a phone "
    "over Wi-Fi, with `adb tcpip` or `adb pair`, and `adb connect`"
)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", text))


def _in_units(readings: Sequence[Reading], least_millionths: int) -> Series:
    """Makers disagree on the sign of a discharge, too."""
    series = numbers(readings)
    unit = MICRO if np.abs(series.values).max() >= least_millionths else MILLI
    return series.scaled(unit if np.median(series.values) >= 0 else -unit)


def _meter(sources: list[str], volts: float | None = None) -> Meter:
    """The sources are a current and a voltage, or a current at `volts`, or else a power."""

    def joules(readings: Sequence[Sequence[Reading]]) -> list[Series]:
        watts = _in_units(readings[0], _LEAST_MICROAMPS).scaled(volts or 1)
        for voltage in readings[1:]:
            watts = watts.times(_in_units(voltage, _LEAST_MICROVOLTS))
        return [watts.integral()]

    return Meter("battery", "the whole device", sources, joules, _SLOWNESS)


def _from_files(runner: Runner, supplies: list[str], batteries: list[str]) -> Meter | None:
    def sources(battery: str) -> list[str]:
        choices = [f"{battery}/current_now", f"{battery}/voltage_now"], [f"{battery}/power_now"]
        return next((files for files in choices if all(_is_number(runner.peek(f)) for f in files)), [])

    gauges = list(filter(sources, batteries))
    if not gauges:
        return None
    draining = [gauge for gauge in gauges if runner.peek(f"{gauge}/status") == "Discharging"]
    chargers = [each for each in supplies if re.match("Mains|USB|Wireless", runner.peek(f"{each}/type"))]
    if not draining or any(runner.peek(f"{charger}/online") in ("1", "2") for charger in chargers):
        raise NoMeterError(_ON_CHARGER)
    return _meter(sources(draining[0]))


def _from_service(runner: Runner) -> Meter | None:
    """Most phones keep the files from adb's shell."""
    state = runner.peek("!dumpsys battery")
    voltage = re.search(r"^ *voltage: (\d+)", state, re.MULTILINE)
    if not voltage:
        return None
    if "UPDATES STOPPED" in state:
        raise NoMeterError("the battery's state is simulated. Run `adb shell dumpsys battery reset`")
    if not _is_number(runner.peek(_SERVICE_CURRENT)):
        raise NoMeterError(
            "this Android keeps its battery's current from the shell. That needs `adb root`, or a version "
            "that has `cmd battery get current_now`"
        )
    if "powered: true" in state:
        raise NoMeterError(_ON_CHARGER)
    return _meter(
        [_SERVICE_CURRENT], int(voltage[1]) * (MICRO if int(voltage[1]) >= _LEAST_MICROVOLTS else MILLI)
    )


def find(runner: Runner, sysfs: str) -> Meter | None:
    folder = f"{sysfs}/class/power_supply"
    # A phone lists several views of one battery. A mouse's has the scope Device.
    names = sorted(runner.names_in(folder), key=lambda name: name != "battery")
    supplies = [f"{folder}/{name}" for name in names if runner.peek(f"{folder}/{name}/scope") != "Device"]
    batteries = [supply for supply in supplies if runner.peek(f"{supply}/type") == "Battery"]
    return _from_files(runner, supplies, batteries) or _from_service(runner)
