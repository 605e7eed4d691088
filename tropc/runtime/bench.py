"""Raw times and energy of a bundle on a real device, taken there, so that they hold no Python or link."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike

import numpy as np

from tropc.runtime.cuda import images
from tropc.runtime.devices.gpu import gpu_text, remote_nvml_counter
from tropc.runtime.devices.library import RemoteLibrary
from tropc.runtime.devices.machine import choose_cores, describe, usable_cores
from tropc.runtime.devices.model import RemoteModel
from tropc.runtime.devices.opening import local_runner, open_runner
from tropc.runtime.devices.program import ARCHITECTURES
from tropc.runtime.devices.runner import Call, Runner
from tropc.runtime.energy import WORK, Energy, NoMeterError, measure_energy
from tropc.runtime.manifest import read_manifest
from tropc.runtime.meters import ina3221, trials
from tropc.runtime.network import Network
from tropc.runtime.timing import FEWEST_RUNS, MOST_TIMES, WARM_UP_SHARE

_NO_FUNCTION, _CLOCK_RUNS = (0,), 1000


class Bench:
    """A bundle with its inputs on a device. It runs on the fastest cores, or on `core` and those.

    `threads` is how many it got. A CUDA bundle has a `gpu`, and its calls include the copies to and fro.
    """

    def __init__(
        self,
        bundle: str | PathLike[str],
        inputs: Sequence[np.ndarray],
        batch: int = 1,
        device: str = "local",
        threads: int = 1,
        core: int | None = None,
        fewest_runs: int = FEWEST_RUNS,
    ) -> None:
        self.manifest, self._batch, self._fewest_runs = read_manifest(bundle), batch, fewest_runs
        self._runner, library = open_runner(device, bundle, self.manifest)
        self.triple = ARCHITECTURES[self._runner.machine].triple  # a 64-bit kernel may run 32-bit code
        self._usable = usable_cores(self._runner)
        self._model = RemoteModel(self._runner, self.manifest, library, threads)
        self.threads = self._model.threads
        pinned = choose_cores(self._runner, self._usable, self.threads, core)
        self.machine = describe(self._runner, self._usable, pinned)
        if not (self._pin(pinned) & self._pin(self._usable)):
            self.machine = replace(self.machine, pinned=[])
        is_cuda = self.manifest.target == images.TARGET
        self.gpu = gpu_text(self._runner, "cuDeviceGetName") if is_cuda else None
        self.outputs = Network(self.manifest, self._model, device, 1).run(inputs)
        self.instruction_set = self._model.instruction_set(self.machine.features)
        self._runner.use_quick_clock()

    def _pin(self, cores: Sequence[int]) -> bool:
        """Whether the system allowed it."""
        threads = self._runner.names_in("/proc/self/task")
        return {self._runner.pin(int(thread), cores) for thread in threads} == {True}

    @contextmanager
    def _pinned(self) -> Iterator[None]:
        with self._runner.lock:
            self._pin(self.machine.pinned or self._usable)
            try:
                yield
            finally:
                if self._runner.connection.is_open:
                    self._pin(self._usable)

    def _time(self, calls: Sequence[Call], seconds: float) -> np.ndarray:
        runner, fewest = self._runner, self._fewest_runs
        with self._pinned():
            runner.repeat(calls, seconds * WARM_UP_SHARE)
            times = runner.time(calls, seconds, max(fewest, MOST_TIMES // len(calls)))
            if len(times) < fewest:
                times = np.concatenate([times, runner.time(calls, 1e9, fewest - len(times))])
            # A mean, because a phone's clock ticks more slowly than it can be read.
            clock = np.sort(runner.time([_NO_FUNCTION], 1, _CLOCK_RUNS), axis=0)[: -_CLOCK_RUNS // 100].mean()
        return np.maximum(times - clock, 0)

    def warm_up(self, seconds: float) -> float:
        """Returns roughly the seconds of a call. A slow model gets only one."""
        with self._pinned():
            start, calls = self._runner.now(), self._runner.repeat([self._model.whole_call()], seconds)
            return (self._runner.now() - start) / calls

    def time_model(self, seconds: float = 0.5) -> np.ndarray:
        """The seconds of each call on the whole batch."""
        return self._time([self._model.whole_call()], seconds)[:, 0]

    def time_layers(self, seconds: float = 0.5) -> np.ndarray | None:
        """For one sample, a row for each run: each layer's seconds, and last those of copies to outputs.

        None if the bundle is too old to run a layer at a time.
        """
        calls = self._model.layer_calls()
        return self._time(calls, seconds) if calls else None

    def time_function(self, library: bytes, symbol: str, *arguments: int, seconds: float = 0.1) -> np.ndarray:
        """The seconds of each call to a function of a shared library that depends on no other."""
        loaded = RemoteLibrary(self._runner, library)
        return self._time([(loaded.functions[symbol], *arguments)], seconds)[:, 0]

    def measure_energy(self) -> Energy:
        """For one sample. Raises `NoMeterError`."""
        runner, calls = self._runner, [self._model.whole_call()]

        def work(seconds: float) -> int:
            return runner.repeat(calls, seconds) * self._batch

        spare = [core for core in self._usable if core not in self.machine.pinned] or self._usable
        with self._pinned():
            if self.gpu is None:
                return trials.measure(runner, work, spare)
            try:
                return measure_energy(remote_nvml_counter(runner), lambda: work(WORK))
            except NoMeterError as error:
                return _on_board(runner, work, spare, error)


def _on_board(runner: Runner, work: trials.Work, cores: Sequence[int], without_nvml: NoMeterError) -> Energy:
    if not ina3221.find(runner, trials.SYSFS):
        raise without_nvml
    return trials.measure(runner, work, cores, [ina3221.find])


def board_energy(burst: Callable[[], int], without_nvml: NoMeterError) -> Energy:
    """On a Jetson, of work that this process gives its GPU. `burst` is as for `measure_energy`."""

    def work(seconds: float) -> int:
        end, inferences = time.perf_counter() + seconds, burst()
        while time.perf_counter() < end:
            inferences += burst()
        return inferences

    runner = local_runner()
    return _on_board(runner, work, usable_cores(runner), without_nvml)
