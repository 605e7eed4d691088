"""The INA3221 monitors of a Jetson: as hwmon devices from JetPack 5 on, and as IIO devices before."""

from collections.abc import Iterator, Sequence
from functools import reduce

from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.meters.meter import MILLI, Meter, Series, numbers, require_readable

_REMEDY = "Run as root, or give this user read access to it"
_INPUT_RAILS = ("VDD_IN", "POM_5V_IN")
# Rails that another feeds, on the AGX Orin.
_FED_BY = {"VDDQ_VDD2_1V8AO": "VIN_SYS_5V0"}
_UNCONNECTED = "NC"

# Its name, and the files whose product is its power: mW, or mV and mA.
Rail = tuple[str, list[str]]


def _hwmon_rails(runner: Runner, sysfs: str) -> Iterator[Rail]:
    for entry in runner.names_in(f"{sysfs}/class/hwmon"):
        chip = f"{sysfs}/class/hwmon/{entry}"
        if runner.peek(f"{chip}/name") != "ina3221":
            continue
        for n in (1, 2, 3):  # the further `in` channels are shunt voltages
            if runner.peek(f"{chip}/in{n}_enable") != "0":
                name = runner.peek(f"{chip}/in{n}_label") or f"{entry} channel {n}"
                yield name, [f"{chip}/curr{n}_input", f"{chip}/in{n}_input"]


def _iio_rails(runner: Runner, sysfs: str) -> Iterator[Rail]:
    driver = f"{sysfs}/bus/i2c/drivers/ina3221x"
    for address in filter(lambda name: name[0].isdigit(), runner.names_in(driver)):
        for entry in require_readable(runner, f"{driver}/{address}", _REMEDY).split("\0"):
            if entry.startswith("iio"):
                chip = f"{driver}/{address}/{entry}"
                files = require_readable(runner, chip, _REMEDY).split("\0")
                for n in (n for n in range(3) if f"rail_name_{n}" in files):
                    name = require_readable(runner, f"{chip}/rail_name_{n}", _REMEDY).strip()
                    yield name, [f"{chip}/in_power{n}_input"]


def _counted_once(rails: list[Rail]) -> list[Rail]:
    if inputs := [rail for rail in rails if rail[0] in _INPUT_RAILS]:
        return inputs[:1]
    names = {name for name, _ in rails}
    return [rail for rail in rails if rail[0] != _UNCONNECTED and _FED_BY.get(rail[0]) not in names]


def find(runner: Runner, sysfs: str) -> Meter | None:
    rails = _counted_once([*_hwmon_rails(runner, sysfs), *_iio_rails(runner, sysfs)])
    sources = [file for _, files in rails for file in files]
    for file in sources:
        require_readable(runner, file, _REMEDY)

    def joules(readings: Sequence[Sequence[Reading]]) -> list[Series]:
        values = {file: numbers(each).scaled(MILLI) for file, each in zip(sources, readings, strict=True)}
        return [reduce(Series.times, [values[file] for file in files]).integral() for _, files in rails]

    covers = " + ".join(name for name, _ in rails)
    return Meter("INA3221", covers, sources, joules, slowness=2) if rails else None
