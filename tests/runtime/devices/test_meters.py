"""Meters in their documented formats. A real runner finds them, while a model moves time and power."""

import math
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from tests.model_set import TROPICAL
from tropc.runtime.bench import Bench, board_energy
from tropc.runtime.devices.opening import local_runner
from tropc.runtime.devices.runner import Reading, Runner
from tropc.runtime.energy import NoMeterError
from tropc.runtime.meters import trials

IDLE, RISE, RATE = 2.0, 3.0, 1000
HWMON, IIO = "class/hwmon/hwmon3", "bus/i2c/drivers/ina3221x/6-0040/iio:device0"
BATTERY = "class/power_supply/battery"


class Rig:
    """`show` turns the watts and joules so far into files, of which `printed` is a command's output.

    `lag` is the meter's time constant.
    """

    def __init__(self, board, sysfs):
        self.board, self.sysfs, self.runner = board, sysfs, local_runner()
        self.clock, self.joules, self.watts, self.lag, self.drift, self.noise = 0.0, 0.0, IDLE, 1e-9, 0, 0
        self._random, self._files = np.random.default_rng(0), {}

    def write(self, files):
        for name, content in files.items():
            if self._files.get(name) != content:
                (self.sysfs / name).parent.mkdir(parents=True, exist_ok=True)
                (self.sysfs / name).write_text(f"{content}\n")
        self._files |= files

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def now(self):
        return self.clock

    def spend(self, seconds, rise=0.0):
        steps = round(seconds / self._pause)
        for _ in range(steps):
            self.clock += seconds / steps
            true = IDLE + rise + self.drift * self.clock + self.noise * self._random.normal()
            self.watts += (true - self.watts) * -math.expm1(-seconds / steps / self.lag)
            self.joules += self.watts * seconds / steps
            files = self._show(self.watts, self.joules)
            for source, readings in zip(self._sources, self._readings, strict=True):
                name = "printed" if source.startswith("!") else source.removeprefix(f"{self.sysfs}/")
                readings.append(Reading(self.clock, f"{files[name]}\n"))
        return round(seconds * RATE)

    @contextmanager
    def watch(self, sources, seconds, cores):
        self._sources, self._pause, self._readings = sources, seconds, [[] for _ in sources]
        yield self._readings
        self.write(self._show(self.watts, self.joules))

    def measure(self, show, rise=RISE):
        self._show = show
        self.write(show(self.watts, self.joules))
        return trials.measure(self, lambda seconds: self.spend(seconds, rise), [0])

    def assert_measures(self, show, covers):
        energy = self.measure(show)
        assert (energy.joules, energy.idle_watts) == pytest.approx((RISE / RATE, IDLE), rel=0.02)
        assert energy.uncertainty_joules < 0.02 * energy.joules
        assert energy.covers == covers


@pytest.fixture
def sysfs(board, monkeypatch):
    board.obey_permissions()
    monkeypatch.setattr(trials, "SYSFS", str(board.folder / "sys"))
    return board.folder / "sys"


@pytest.fixture
def rig(board, sysfs, monkeypatch):
    rig = Rig(board, sysfs)
    monkeypatch.setattr(trials, "time", SimpleNamespace(sleep=rig.spend))
    return rig


def under(folder, **files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def powercap(zones, limit=262_143_328_850):
    """`zones` gives each folder's name, and its share of the power."""

    def show(_, joules):
        files = {"class/powercap/intel-rapl/enabled": 1}
        for zone, (name, share) in zones.items():
            counter = int(limit - 1e6 + joules * share * 1e6) % limit
            files |= under(f"class/powercap/{zone}", name=name, energy_uj=counter, max_energy_range_uj=limit)
        return files

    return show


PACKAGE = powercap({"intel-rapl:0": ("package-0", 1)})


def test_powercap_counts_nested_and_repeated_domains_once_through_many_wraps(rig):
    zones = {
        "intel-rapl:0": ("package-0", 0.5),
        "intel-rapl:0:0": ("core", 0.4),
        "intel-rapl:0:1": ("dram", 0.2),
        "intel-rapl:1": ("package-1", 0.3),
        "intel-rapl:2": ("psys", 1.5),
        "intel-rapl-mmio:0": ("package-0", 0.5),
    }
    rig.assert_measures(powercap(zones, limit=2_000_000), "package-0 + dram + package-1")


@pytest.mark.parametrize(("zone", "name"), [("intel-rapl-mmio:0", "package-0"), ("intel-rapl:0", "psys")])
def test_powercap_takes_what_there_is(rig, zone, name):
    rig.assert_measures(powercap({zone: (name, 1)}), name)


def hwmon(*chips):
    """Each chip is a list of rails: a label, and a share of the power or None if the channel is off."""

    def show(watts, _):
        files = under("class/hwmon/hwmon0", name="cpu_thermal", in1_input=5000, curr1_input=9000)
        for number, rails in enumerate(chips, 3):
            chip = {
                "name": "ina3221",
                "in7_label": "sum of shunt voltages",
                "in7_input": 999,
                "curr4_input": 999,
            }
            for n, (label, share) in enumerate(rails, 1):
                chip |= {
                    f"in{n}_label": label,
                    f"in{n}_enable": int(share is not None),
                    f"in{n + 3}_input": 4000,
                }
                if share is not None:
                    chip |= {f"in{n}_input": 5000, f"curr{n}_input": round(watts * share * 200)}
            files |= under(f"class/hwmon/hwmon{number}", **chip)
        return files

    return show


ORIN_NANO = hwmon([("VDD_IN", 1), ("VDD_CPU_GPU_CV", 0.4), ("VDD_SOC", 0.3)])


def old_jetson(watts, _):
    files = {"bus/i2c/drivers/ina3221x/bind": ""}
    for n, (rail, share) in enumerate([("POM_5V_GPU", 0.1), ("POM_5V_IN", 1), ("POM_5V_CPU", 0.6)]):
        files |= {f"{IIO}/rail_name_{n}": rail, f"{IIO}/in_power{n}_input": round(watts * share * 1000)}
    return files


@pytest.mark.parametrize(
    ("show", "covers"),
    [
        (ORIN_NANO, "VDD_IN"),
        (old_jetson, "POM_5V_IN"),
        (
            hwmon(
                [("VDD_GPU_SOC", 0.3), ("VDD_CPU_CV", 0.3), ("VIN_SYS_5V0", 0.4)],
                [("NC", 0.5), ("VDDQ_VDD2_1V8AO", 0.2), ("SPARE", None)],
            ),
            "VDD_GPU_SOC + VDD_CPU_CV + VIN_SYS_5V0",
        ),
    ],
)
def test_a_jetsons_rails_are_counted_once(rig, show, covers):
    rig.assert_measures(show, covers)


def battery(amps=1e6, volts=1e6, status="Discharging", online=0):
    def show(watts, _):
        gauge = {"current_now": round(watts / 4 * amps), "voltage_now": round(4 * volts)}
        return (
            under(BATTERY, type="Battery", status=status, **gauge)
            | under("class/power_supply/usb", type="USB", online=online)
            | under(
                "class/power_supply/a-mouse",
                type="Battery",
                scope="Device",
                status="Discharging",
                power_now=1,
            )
        )

    return show


def laptop(watts, _):
    return under(
        "class/power_supply/BAT0", type="Battery", status="Discharging", power_now=round(watts * 1e6)
    )


@pytest.mark.parametrize("show", [battery(), battery(amps=-1e6), battery(amps=-1e3, volts=1e3), laptop])
def test_a_battery_is_read_in_any_unit_and_sign(rig, show):
    rig.assert_measures(show, "the whole device")


def battery_service(rig, powered="false", note="", current="read -r value <$SYS/printed; echo $value"):
    state = f"{note}  USB powered: {powered}\n  Max charging voltage: 5000000\n  voltage: 4000"
    rig.board.program("dumpsys", f"echo 'Current Battery Service state:\n{state}'")
    rig.board.program("cmd", f'SYS={rig.sysfs}; [ "$*" = "battery get -f current_now" ] && {current}')
    return lambda watts, _: {"printed": round(-watts / 4 * 1e6)}


def test_androids_service_stands_in_for_files_that_the_shell_may_not_read(rig):
    rig.write(battery()(1, 0))
    (rig.sysfs / BATTERY / "current_now").chmod(0)
    rig.assert_measures(battery_service(rig), "the whole device")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"powered": "true"}, "a charger feeds"),
        ({"note": "  (UPDATES STOPPED -- use reset to restart)\n"}, "simulated"),
        ({"current": "echo 'Unknown get option: current_now'"}, "adb root"),
    ],
)
def test_androids_service_says_why_it_is_no_meter(rig, options, message):
    with pytest.raises(NoMeterError, match=message):
        rig.measure(battery_service(rig, **options))


@pytest.mark.parametrize(
    "show",
    [
        battery(status="Charging"),
        battery(online=1),
        lambda watts, joules: battery(online=int(joules > 9))(watts, joules),
    ],
)
def test_a_charger_spoils_the_battery_even_if_it_comes_later(rig, show):
    with pytest.raises(NoMeterError, match=r"a charger feeds.*Wi-Fi"):
        rig.measure(show)


def power_rails(_, joules):
    def chip(*rails):
        lines = [f"CH{n}(T=358356)[{rail}], {int(8e9 + joules * 1e6 / 3)}" for n, rail in enumerate(rails)]
        return "\n".join(["t=473104", *lines])

    return {
        "bus/iio/devices/iio:device0/energy_value": chip("S2M_VDD_CPUCL2", "S1M_VDD_MIF"),
        "bus/iio/devices/iio:device1/energy_value": chip("S2S_VDD_G3D"),
        "bus/iio/devices/iio:device2/name": "a-gyroscope",
    }


def test_power_rails_need_no_unplugging(rig):
    rig.write(battery(status="Charging")(1, 0))
    rig.assert_measures(power_rails, "S2M_VDD_CPUCL2 + S1M_VDD_MIF + S2S_VDD_G3D")


def test_the_pmic_pairs_rails_by_name_and_skips_a_broken_reading(rig):
    def show(watts, _):
        lines = [
            f"   3V3_SYS_A current(1)={1 / 3.3:.8f}A",
            f"  VDD_CORE_A current(7)={(watts - 1) / 0.8:.8f}A",
            "     EXT5V_V volt(24)=5.10138000V",
            "  VDD_CORE_V volt(15)=0.80000000V",
            "   3V3_SYS_V volt(9)=3.30000000V",
        ]
        return {"printed": "\n".join(lines[:4] if 1.95 < rig.clock < 2.05 else lines)}

    rig.board.program("vcgencmd", f'[ "$*" = pmic_read_adc ] && exec cat {rig.sysfs}/printed')
    rig.assert_measures(show, "the chip's rails, without 5 V loads such as USB")


@pytest.mark.parametrize(
    "answer", ["Can't open device file: /dev/vcio", 'error=1 error_msg="Command not registered"']
)
def test_an_older_pi_or_a_user_without_the_right_is_told(rig, answer):
    rig.board.program("vcgencmd", f"cat {rig.sysfs}/answer >&2; exit 255")
    with pytest.raises(NoMeterError, match=f"{answer}.*Raspberry Pi 5.*group video"):
        rig.measure(lambda *_: {"answer": answer})


@pytest.mark.parametrize(
    ("show", "denied", "message"),
    [
        (PACKAGE, "class/powercap/intel-rapl:0/energy_uj", "chmod a\\+r"),
        (ORIN_NANO, f"{HWMON}/curr1_input", "Run as root"),
        (old_jetson, IIO, "Run as root"),
        (power_rails, "bus/iio/devices/iio:device1/energy_value", "adb root"),
    ],
)
def test_a_denied_meter_is_named_with_the_remedy(rig, show, denied, message):
    rig.write(show(IDLE, 0))
    (rig.sysfs / denied).chmod(0)
    with pytest.raises(NoMeterError, match=f"{denied} \\(Permission denied\\).*{message}"):
        trials.find_meter(rig)
    rig.write(laptop(IDLE, 0))
    assert trials.find_meter(rig).name == "battery"


def test_no_meter_at_all_says_where_to_find_one(rig):
    with pytest.raises(NoMeterError, match=r"local shows no power meter.*Raspberry Pi 5"):
        rig.measure(lambda *_: {})


def test_a_drift_of_the_idle_power_cancels(rig):
    rig.drift = 0.5
    assert rig.measure(PACKAGE).joules == pytest.approx(RISE / RATE, rel=0.01)


def test_the_uncertainty_covers_the_noise(rig):
    rig.noise = 0.5
    results = [rig.measure(PACKAGE) for _ in range(20)]
    errors = np.array([each.joules - RISE / RATE for each in results])
    margins = np.array([each.uncertainty_joules for each in results])
    assert (abs(errors) < margins).sum() >= 17
    assert margins.mean() < 4 * errors.std()


def test_a_sluggish_meter_gets_longer_trials(rig):
    rig.lag = 0.3
    energy = rig.measure(PACKAGE)
    assert energy.joules == pytest.approx(RISE / RATE, rel=0.03)
    assert energy.inferences == 4 * trials.TRIALS * trials.WORK * RATE


@pytest.mark.parametrize("lag", [0.05, 0.1, 0.15, 0.2, 0.5, 0.7, 1, 2, 5, 30])
def test_a_slow_meter_gives_a_close_figure_or_none(rig, lag):
    rig.lag = lag
    try:
        joules = rig.measure(PACKAGE).joules
    except NoMeterError:
        assert lag > 0.3
    else:
        assert joules == pytest.approx(RISE / RATE, rel=0.04)


def test_a_meter_that_misses_the_work_gives_no_figure(rig):
    rig.noise = 0.2
    with pytest.raises(NoMeterError, match="no clear rise"):
        rig.measure(PACKAGE, rise=0)
    with pytest.raises(NoMeterError, match="does not move"):
        rig.measure(lambda *_: PACKAGE(0, 0))


@pytest.mark.parametrize("silent", [lambda clock: 3 < clock % 6 < 4, lambda clock: clock > 5])
def test_a_meter_that_falls_silent_gives_no_figure(rig, silent):
    failed = {"class/powercap/intel-rapl:0/energy_uj": ""}
    with pytest.raises(NoMeterError, match=r"no new reading|stopped"):
        rig.measure(lambda watts, joules: PACKAGE(watts, joules) | (failed if silent(rig.clock) else {}))


@pytest.fixture
def loaded(sysfs, monkeypatch):
    """A Jetson in real time, with short trials. Its power is up inside the block."""

    def show(watts):
        for name, content in old_jetson(watts, 0).items():
            (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
            (sysfs / "next").write_text(str(content))
            (sysfs / "next").replace(sysfs / name)

    @contextmanager
    def loaded():
        show(IDLE + RISE)
        started = time.perf_counter()
        yield
        loaded.seconds += time.perf_counter() - started
        show(IDLE)

    show(IDLE)
    loaded.seconds = 0
    for name in ("IDLE", "WORK", "SETTLE", "_PAUSE"):
        monkeypatch.setattr(trials, name, getattr(trials, name) / 16)
    # On a busy machine, such trials are too rough for the checks of their quality.
    monkeypatch.setattr(trials, "_MOST_LINGERING", math.inf)
    monkeypatch.setattr(trials, "_LONGEST_GAP", math.inf)
    monkeypatch.setattr("tropc.runtime.energy._STUDENT_95", 0)
    return loaded


def test_a_remote_bundles_energy_is_per_sample(sshd, loaded, monkeypatch):
    def repeat(*arguments):
        with loaded():
            rounds.append(unmetered(*arguments))
        return rounds[-1]

    unmetered, rounds = Runner.repeat, []
    monkeypatch.setattr(Runner, "repeat", repeat)
    energy = Bench(TROPICAL.bundle("native"), [TROPICAL.input], 3, sshd.address).measure_energy()
    assert (energy.meter, energy.inferences) == ("INA3221", 3 * sum(rounds[-trials.TRIALS :]))
    assert energy.joules == pytest.approx(RISE * loaded.seconds / (3 * sum(rounds)), rel=0.5)


def test_a_jetson_meters_its_own_gpu_and_other_computers_keep_nvmls_reason(loaded, sysfs):
    def burst():
        with loaded():
            time.sleep(trials.WORK * 2)
        return 10

    assert board_energy(burst, NoMeterError()).covers == "POM_5V_IN"
    (sysfs / "bus").rename(sysfs / "gone")
    with pytest.raises(NoMeterError, match="no NVML"):
        board_energy(burst, NoMeterError("no NVML"))
