import math
import sys
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

import tropc
from tests.models import normal, parse
from tropc.runtime import energy, load
from tropc.runtime.cuda.timing import time_kernels
from tropc.runtime.energy import NoMeterError, measure_energy, nvml_counter

IDLE_WATTS = 70


class Board:
    """A clock, and an energy counter that moves every 100 ms and lags by 150 ms."""

    def __init__(self, monkeypatch):
        self.now, self.spent = 0.0, []
        monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: self.now, sleep=self.sleep))

    def sleep(self, seconds):
        self.now += seconds

    def work(self, joules):
        self.sleep(0.02)
        self.spent.append((self.now, joules))

    def counter(self):
        self.sleep(0.0005)
        seen = math.floor(self.now * 10) / 10 - 0.15
        return 1e6 + IDLE_WATTS * seen + sum(joules for when, joules in self.spent if when <= seen)


@pytest.fixture
def board(monkeypatch):
    return Board(monkeypatch)


@pytest.fixture
def nvml(monkeypatch, board):
    started = []
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: started.append(1))
    monkeypatch.setattr(pynvml, "nvmlShutdown", started.pop)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", {b"ffff:ff:00.0": board}.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda gpu: int(gpu.counter() * 1000))
    yield
    assert not started


def test_idle_power_is_removed_although_the_counter_steps_and_lags(board):
    measured = measure_energy(board.counter, lambda: board.work(1.0) or 100)
    assert (measured.joules, measured.idle_watts) == pytest.approx((0.01, IDLE_WATTS), rel=0.01)
    assert measured.uncertainty_joules < 0.0002
    assert measured.inferences == 100 * len(board.spent)


def test_the_uncertainty_covers_a_drift(board):
    measured = measure_energy(board.counter, lambda: board.work(1 + board.now / 10) or 1)
    spent = [joules for _, joules in board.spent]
    assert measured.joules == pytest.approx(np.mean(spent), rel=0.02)
    assert measured.uncertainty_joules == pytest.approx(2.776 * np.std(spent) / 2, rel=0.1)


def test_a_stuck_counter_is_no_meter(board):
    with pytest.raises(NoMeterError, match="does not move"):
        measure_energy(lambda: 5.0, lambda: 1)


@pytest.mark.parametrize(
    ("function", "code", "message"),
    [
        ("nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "did not start.*Not Found"),
        ("nvmlDeviceGetTotalEnergyConsumption", pynvml.NVML_ERROR_NOT_SUPPORTED, "Not Supported.*Volta"),
    ],
)
def test_nvml_says_why_it_is_no_meter(nvml, monkeypatch, function, code, message):
    def fail(*_):
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, function, fail)
    with pytest.raises(NoMeterError, match=message), nvml_counter("ffff:ff:00.0") as counter:
        counter()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(NoMeterError, match="nvidia-ml-py"), nvml_counter(""):
        pass


def test_launches_go_to_their_layers_although_kernels_are_shared(build):
    model = parse(
        """m (float[4,4] x) => (float y, float[4,4] same) {
            [first] a = MatMul (x, w)  [free] b = Transpose (a)  [back] c = Transpose (b)
            [second] d = MatMul (c, w)  [third] y = Softmax (d)  same = Identity (x)
        }""",
        w=normal(4, 4),
    )
    network = load(build(model, "cuda", cpu="sm_90"), device="emulator")
    kernels = time_kernels(network, 1, [normal(4, 4)])
    names = [
        None if kernel.layer is None else network.manifest.layers[kernel.layer]["name"] for kernel in kernels
    ]
    assert names == ["first", "second", *["third"] * (len(names) - 3), None]
    assert kernels[0].name == kernels[1].name


def test_a_gpu_profile_holds_the_kernels_of_its_batch_and_energy_per_sample(chain, nvml, board, monkeypatch):
    network = load(chain, device="emulator")
    network.device, bind = "local", network.bind

    def metered(*tensors):
        launch = bind(*tensors)
        return lambda: launch() or board.work(2.0)

    monkeypatch.setattr(network, "bind", metered)
    monkeypatch.setattr("tropc.profiling.gpu._BURST_SECONDS", 0)
    monkeypatch.setattr("tropc.profiling.report.load", lambda *_: network)
    (result,) = tropc.profile(chain, batch=4, seconds=0.02)["bundles"]
    kernels, time = result["kernels"], result["time"]
    assert [(kernel["name"], kernel["layer"]) for kernel in kernels] == [
        *(("add_sm_100", "layer0"), ("add_sm_100", "layer1"), ("many_sm_100", "layer2"))
    ]
    assert [layer["seconds"] for layer in result["layers"]] == [kernel["seconds"] for kernel in kernels]
    assert 0 < time["median_seconds"] <= time["p90_seconds"] <= time["p99_seconds"]
    assert result["energy"]["joules"] == pytest.approx(0.5, rel=0.01)
    assert not [note for note in result["notes"] if "measured" in note]


def test_a_gpu_keeps_its_times_where_no_meter_has_its_packages(chain, monkeypatch):
    network = load(chain, device="emulator")
    network.device = "local"
    monkeypatch.setattr("tropc.profiling.report.load", lambda *_: network)
    for module in ("pynvml", "tropc.runtime.bench"):
        monkeypatch.setitem(sys.modules, module, None)
    (result,) = tropc.profile(chain, seconds=0.001)["bundles"]
    assert (result["energy"], bool(result["time"])) == (None, True)
    assert "nvidia-ml-py" in result["notes"][0]
