"""Reach a device, check that a bundle suits it, and get a runner there."""

import threading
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

# Bundles on one device share a connection, and so a password is asked for once.
_runners: WeakValueDictionary[tuple[object, ...], Runner] = WeakValueDictionary()
_opening = threading.Lock()


def _connect(device: str, bundle: str | PathLike[str], machines: list[str], hosted: bool) -> Runner:
    connection = Connection(parse_address(device))
    try:
        *system, kernel = connection.ask(f"echo {connection.mark} $(uname -s) $(uname -m)") or ["unknown"]
        if system != ["Linux"]:
            raise TropcError(f"{device} runs {' '.join(system) or 'an unknown system'}, not Linux or Android")
        suitable = [machine for machine in machines if kernel in ARCHITECTURES[machine].kernels]
        if not suitable:
            targets = [each.target for each in ARCHITECTURES.values() if each.kernels[0] == kernel]
            option = "--host" if hosted else "--target"
            raise TropcError(
                f"{bundle} holds code for {' and '.join(ARCHITECTURES[m].kernels[0] for m in machines)}, "
                f"but {device} is {kernel}. "
                + (
                    f"Compile it with {option} {targets[0]}."
                    if targets
                    else "`tropc targets` lists the targets."
                )
            )
        machine = min(suitable, key=lambda each: ARCHITECTURES[each].kernels.index(kernel))
        start_runner(connection, ARCHITECTURES[machine], hosted)
        return Runner(connection, machine, kernel)
    except BaseException:
        connection.close()
        raise


def local_runner() -> Runner:
    """To read this machine's meters with."""
    return _connect("local", "tropc's runner", list(ARCHITECTURES), hosted=False)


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
    hosted = manifest.target == images.TARGET
    with _opening:
        runner = _runners.get(key := (device, hosted, *libraries))
        if not (runner and runner.connection.is_open):
            runner = _runners[key] = _connect(device, bundle, list(libraries), hosted)
    return runner, libraries[runner.machine]
