"""Energy per inference, from a counter of joules that moves in steps."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

Counter = Callable[[], float]

TRIALS, _STUDENT_95 = 5, 2.776
# In seconds. NVML's counter moves every 20 to 100 ms, and lags the work.
IDLE, WORK, SETTLE, _POLL, _PATIENCE = 0.4, 0.8, 0.3, 0.001, 1.0


class NoMeterError(Exception):
    """The message says why energy cannot be measured, and what would help."""


@dataclass(frozen=True)
class Energy:
    """Above idle. `uncertainty_joules` is the 95% margin of the trials' mean, without the sensor's error."""

    joules: float
    uncertainty_joules: float
    idle_watts: float
    inferences: int
    meter: str = "NVML"
    covers: str = "the whole GPU, without the host"


def mean_and_margin(trials: Sequence[float]) -> tuple[float, float]:
    return statistics.fmean(trials), _STUDENT_95 * statistics.stdev(trials) / TRIALS**0.5


@contextmanager
def nvml_counter(bus_id: str) -> Iterator[Counter]:
    """A GPU is found by its place on the bus, because NVML and CUDA number them differently."""
    try:
        import pynvml
    except ImportError:
        raise NoMeterError(
            "the package nvidia-ml-py is not installed. It comes with the cuda extra"
        ) from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoMeterError(f"NVML did not start ({error}). It comes with the driver's nvidia-smi") from None
    try:
        gpu = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id.encode())
        yield lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3
    except pynvml.NVMLError as error:
        raise NoMeterError(
            f"NVML gives no energy for this GPU ({error}). It does for whole discrete GPUs from Volta on, "
            "and not for Jetsons"
        ) from None
    finally:
        pynvml.nvmlShutdown()


def _next_step(counter: Counter) -> tuple[float, float]:
    """The joules and the time as the counter moves, when its reading is not stale."""
    before, deadline = counter(), time.perf_counter() + _PATIENCE
    while (joules := counter()) == before:
        if time.perf_counter() > deadline:
            raise NoMeterError("the energy counter does not move")
        time.sleep(_POLL)
    return joules, time.perf_counter()


def measure_energy(counter: Counter, work: Callable[[], int]) -> Energy:
    """`work` runs for a moment, waits until that is done, and returns how many inferences it made.

    Each trial idles, works, and lets the counter catch up. All readings are taken at rest, so they cost the
    work no time.
    """
    per_inference, idle_watts, total = [], [], 0
    time.sleep(SETTLE)
    rested, rested_at = _next_step(counter)
    for _ in range(TRIALS):
        time.sleep(IDLE)
        start, started_at = _next_step(counter)
        idle_watts.append((start - rested) / (started_at - rested_at))
        inferences = work()
        while time.perf_counter() < started_at + WORK:
            inferences += work()
        time.sleep(SETTLE)
        rested, rested_at = _next_step(counter)
        per_inference.append((rested - start - idle_watts[-1] * (rested_at - started_at)) / inferences)
        total += inferences
    return Energy(*mean_and_margin(per_inference), statistics.fmean(idle_watts), total)
