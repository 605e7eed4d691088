"""Reach a device, check that a bundle suits it, and get a runner there."""

import threading
from dataclasses import dataclass
from os import PathLike
from weakref import WeakValueDictionary

from tropc.errors import TropcError
from tropc.runtime.cuda import images
from tropc.runtime.devices.address import parse_address
from tropc.runtime.devices.connection import Connection
from tropc.runtime.devices.library import machine_of
from tropc.runtime.devices.program import ARCHITECTURES, start_runner
from tropc.runtime.devices.runner import Runner
from tropc.runtime.manifest import Manifest, read_intact_file

# By device, ELF machine and whether hosted. Bundles share a connection, so a password is asked for once.
_runners: WeakValueDictionary[tuple[str, str, bool], Runner] = WeakValueDictionary()
_opening = threading.Lock()


@dataclass(frozen=True)
class _Code:
    """What is to run: for each of ELF's `machines`, and with the device's glibc if `hosted`."""

    name: str
    machines: list[str]
    hosted: bool

    def machine_for(self, device: str, kernel: str) -> str:
        suitable = [machine for machine in self.machines if kernel in ARCHITECTURES[machine].kernels]
        if suitable:
            return min(suitable, key=lambda machine: ARCHITECTURES[machine].kernels.index(kernel))
        held = " and ".join(ARCHITECTURES[machine].kernels[0] for machine in self.machines)
        targets = [each.target for each in ARCHITECTURES.values() if each.kernels[0] == kernel]
        option = "--host" if self.hosted else "--target"
        remedy = f"Compile it with {option} {targets[0]}" if targets else "`tropc targets` lists the targets"
        raise TropcError(f"{self.name} holds code for {held}, but {device} is {kernel}. {remedy}.")


def _connect(device: str, code: _Code) -> Runner:
    connection = Connection(parse_address(device))
    try:
        *system, kernel = connection.ask(f"echo {connection.mark} $(uname -s) $(uname -m)") or ["unknown"]
        if system != ["Linux"]:
            raise TropcError(f"{device} runs {' '.join(system) or 'an unknown system'}, not Linux or Android")
        machine = code.machine_for(device, kernel)
        start_runner(connection, ARCHITECTURES[machine], code.hosted)
        return Runner(connection, machine, kernel)
    except BaseException:
        connection.close()
        raise


def _shared_runner(device: str, code: _Code) -> Runner:
    with _opening:
        for (name, machine, hosted), runner in list(_runners.items()):
            is_there = (name, hosted) == (device, code.hosted) and runner.connection.is_open
            if is_there and machine == code.machine_for(device, runner.kernel):
                return runner
        runner = _connect(device, code)
        _runners[device, runner.machine, code.hosted] = runner
        return runner


def local_runner() -> Runner:
    """To read this machine's meters with."""
    return _shared_runner("local", _Code("tropc's runner", list(ARCHITECTURES), hosted=False))


def open_runner(device: str, bundle: str | PathLike[str], manifest: Manifest) -> tuple[Runner, bytes]:
    """Also returns the one of the bundle's libraries that suits it."""
    if manifest.system not in ("linux", "android"):
        raise TropcError(
            f"{bundle} is for target {manifest.target}, and {device} takes only bundles for Linux and Android"
        )
    libraries: dict[str, bytes] = {}
    for file in manifest.libraries:
        content = read_intact_file(bundle, manifest, file)
        libraries.setdefault(machine_of(content), content)
    runner = _shared_runner(device, _Code(str(bundle), list(libraries), manifest.target == images.TARGET))
    return runner, libraries[runner.machine]
