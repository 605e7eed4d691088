"""Build candidates and time them on a real device. Whatever would give emulated time is refused."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tropc.backends.selection import NATIVE
from tropc.backends.targets import GpuTarget, Target
from tropc.errors import TropcError
from tropc.ir.graph import Graph
from tropc.runtime import host
from tropc.runtime.bench import Bench
from tropc.runtime.devices.address import parse_address
from tropc.runtime.devices.machine import Machine
from tropc.runtime.loading import check_device, is_remote
from tropc.runtime.manifest import Manifest
from tropc.samples import samples_within

Build = Callable[[Graph, Target, Path], Manifest]

_TURN_SECONDS, _FEWEST_RUNS = 0.02, 2
_REMEDY = "Give --device ssh://user@host or adb://serial for a real one, or leave --tune out."
_QEMU_CPU = re.compile(r"QEMU TCG|of implementer 0x0+$")
_ANDROID_EMULATOR = re.compile(r"sdk_gphone|Android SDK built for")


def require_timeable(target: Target | GpuTarget, device: str) -> Target:
    check_device(device, 1)
    if isinstance(target, GpuTarget):
        raise TropcError("--tune: target cuda cannot be tuned; only CPU kernels can. Leave --tune out.")
    if target.system not in ("linux", "android"):
        raise TropcError(
            f"--tune: target {target.name} cannot be tuned, since tropc times candidates only on Linux and "
            "Android devices. Leave --tune out."
        )
    if device == "emulator":
        raise TropcError(f"--tune: the emulator's time says nothing about a device's. {_REMEDY}")
    if is_remote(device):
        parse_address(device)
        if target.name == NATIVE:
            raise TropcError(
                f"--tune: target native is this machine, not {device}. Give that one's --target."
            )
    elif not host.runs_bundle(target.system, target.architecture, target.instruction_sets[-1].name):
        raise TropcError(
            f"--tune: this machine could run {' '.join(filter(None, (target.name, target.cpu)))} code "
            f"only in the emulator, whose time says nothing about a device's. {_REMEDY}"
        )
    return target


def require_real(machine: Machine, device: str) -> None:
    # QEMU's user mode may show the host's features.
    is_translated = machine.architecture.startswith(("arm", "aarch64")) and "sse2" in machine.features
    if is_translated or _QEMU_CPU.search(machine.cpu) or _ANDROID_EMULATOR.match(machine.name):
        raise TropcError(
            f"--tune: {device} is an emulator ({machine.name}, {machine.cpu}), whose time says nothing about "
            f"a device's. {_REMEDY}"
        )


def measured_part(target: Target, instruction_set: str, device: str) -> Target:
    """The architecture whose widest build the device runs, since that is what layouts are arranged for."""
    for each in target.slices:
        if each.instruction_sets[0].name == instruction_set:
            return each
    raise TropcError(
        f"--tune: {device} runs the {instruction_set} build of target {target.name}, whose layouts are "
        "arranged for wider vectors. Name the device's CPU with --cpu, or use --target native here."
    )


class OnDevice:
    """A graph's bundle, ready to be timed on one sample and one thread. `ranges` are those of its inputs."""

    def __init__(
        self, graph: Graph, target: Target, build: Build, device: str, ranges: list | None = None
    ) -> None:
        with tempfile.TemporaryDirectory(prefix="tropc-") as folder:
            inputs = build(graph, target, Path(folder)).inputs
            sample = next(samples_within(inputs, ranges or [(0, 1)] * len(inputs)))
            self.bench = Bench(folder, sample, device=device, fewest_runs=_FEWEST_RUNS)
        self.outputs = self.bench.outputs

    def layer_seconds(self) -> np.ndarray:
        seconds = self.bench.time_layers(_TURN_SECONDS)
        assert seconds is not None
        return seconds.min(0)

    def model_seconds(self) -> float:
        return float(self.bench.time_model(_TURN_SECONDS).min())
