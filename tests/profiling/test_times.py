"""What is made of a device's raw times, and the loop that gives its add+max limit."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

import tropc
from tropc.backends.binaries import read_code
from tropc.backends.instructions import ARCHITECTURES
from tropc.backends.targets import TARGETS
from tropc.profiling import limit
from tropc.profiling.classes import CLASSIFIERS
from tropc.runtime.devices import program
from tropc.runtime.devices.machine import Machine
from tropc.runtime.energy import Energy

PAIRS = {"narrow": 3 * 13 * 11 * 3 * 9, "wide": 47 * 7 * 6 * 3 * 9, "product": 47 * 7 * 6 * 10}
LIMIT = 1e9
SETS = {name: [each.name for each in target.instruction_sets] for name, target in TARGETS.items()}


class SteadyBench:
    """It pins nothing, and each layer takes a millisecond."""

    triple = "aarch64-linux-gnu"

    def __init__(self, bundle, inputs, batch, device, threads, core):
        self.threads, self.instruction_set, self._batch = threads, "neon", batch
        self.machine = Machine("board", "Linux", "aarch64", "A76", 4, [], None, None, [])

    def warm_up(self, seconds):
        return 0.012

    def time_model(self, seconds):
        return self._batch * np.array([3e-3] * 19 + [9e-3])

    def time_layers(self, seconds):
        return np.tile([1e-3, 1e-3, 0, 1e-3, 0], (10, 1))

    def time_function(self, library, symbol, rounds, seconds=0.1):
        assert symbol == "add_max_float32"
        return np.full(10, rounds * 11 * 4 / LIMIT)

    def measure_energy(self):
        return Energy(0.5, 0.01, 2.0, 100, "a meter", "the board")


@pytest.fixture
def steady(monkeypatch):
    monkeypatch.setattr("tropc.runtime.bench.Bench", SteadyBench)
    monkeypatch.setattr("tropc.profiling.report.load", lambda *_: SimpleNamespace(device="local", run=len))


@pytest.mark.parametrize(("whole", "is_noted"), [(3.2e-3, False), (7e-3, True), (2e-3, True)])
def test_layers_that_do_not_add_up_to_the_model_are_noted(bundles, steady, monkeypatch, whole, is_noted):
    monkeypatch.setattr(SteadyBench, "time_model", lambda *_: np.full(10, whole))
    (profile,) = tropc.profile(bundles["arm"], device="local", seconds=0.001, instructions=False)["bundles"]
    assert any("add up to 3 ms" in note for note in profile["notes"]) == is_noted


def test_shares_of_the_limit_and_percentiles_follow_from_the_times(bundles, steady):
    options = {"batch": 4, "threads": 2, "seconds": 0.001}
    (profile,) = tropc.profile(bundles["arm"], device="local", **options)["bundles"]
    assert profile["limit_pairs_per_second"] == {"float32": pytest.approx(LIMIT)}
    assert {layer["name"]: layer["limit_share"] for layer in profile["layers"]} == pytest.approx(
        {name: pairs / 1e-3 / (2 * LIMIT) for name, pairs in PAIRS.items()}
    )
    assert profile["limit_share"] == pytest.approx(sum(PAIRS.values()) / 3e-3 / (2 * LIMIT))
    time = profile["time"]
    assert time["median_seconds"] == time["p90_seconds"] == 0.012 < time["p99_seconds"]
    # The meter changes no estimate, and the emulator gives no time.
    (emulated,) = tropc.profile(bundles["arm"], device="emulator", **options)["bundles"]
    assert (profile["energy"]["joules"], emulated["energy"]) == (0.5, None)
    assert profile["estimated_energy"] == emulated["estimated_energy"]
    assert not any(each[key] for each in (emulated, *emulated["layers"]) for key in ("time", "limit_share"))


def test_this_machine_times_every_layer_on_the_core_that_is_asked_for(bundles):
    core = min(os.sched_getaffinity(0))
    (profile,) = tropc.profile(bundles["native"], core=core, seconds=0.01, instructions=False)["bundles"]
    assert profile["machine"]["pinned"] == [core]
    assert [layer["name"] for layer in profile["layers"]] == list(PAIRS)
    for each in (profile, *profile["layers"]):
        assert (
            0 < each["time"]["median_seconds"] <= each["time"]["p90_seconds"] <= each["time"]["p99_seconds"]
        )
        assert each["limit_share"] > 0


@pytest.mark.parametrize(
    ("triple", "instruction_set"),
    [(each.triple, name) for each in program.ARCHITECTURES.values() for name in SETS[each.target]],
)
def test_a_round_of_the_limit_holds_the_pairs_that_it_claims(triple, instruction_set):
    probe = limit.probe_for(triple, instruction_set)
    (code,) = read_code(limit.library(probe))
    functions = {stretch.function: stretch for stretch in code.stretches}

    def lanes(mnemonic, operands, dtype):
        if code.architecture in CLASSIFIERS:
            return CLASSIFIERS[code.architecture].lanes(mnemonic, operands)
        return {"xmm": 16, "ymm": 32, "zmm": 64}[operands[:3]] // np.dtype(dtype).itemsize

    for dtype in probe.rounds:
        function = functions[limit.symbol(dtype)]
        decoded = list(ARCHITECTURES[code.architecture].decode(function.code, function.address))
        for word in ("add", "max"):
            assert sum(lanes(*each, dtype) for each in decoded if word in each[0]) == probe.pairs(dtype)
