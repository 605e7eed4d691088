"""Time and energy of a bundle on a real device, here or remote."""

from dataclasses import asdict
from functools import partial

import numpy as np

from tropc.profiling import limit
from tropc.profiling.draft import Draft, Report
from tropc.runtime.bench import Bench
from tropc.runtime.timing import summary

# The model and its layers take turns, so that a drifting clock moves both alike.
_TURNS = 5


def _limit(bench: Bench, probe: limit.Probe, dtype: str) -> float:
    """In pairs per second."""
    timed = partial(bench.time_function, limit.library(probe), limit.symbol(dtype))
    rounds = limit.rounds_per_call(lambda rounds: float(np.median(timed(rounds, seconds=0.01))))
    return rounds * probe.pairs(dtype) / float(np.median(timed(rounds)))


def _add_limits(draft: Draft, bench: Bench) -> None:
    profile, layers = draft.profile, [layer for layer in draft.layers if layer["pairs"]]
    types = sorted({dtype for layer in layers for dtype in layer["pairs"]})
    probe = limit.probe_for(bench.machine.architecture, bench.instruction_set)
    limits = {dtype: _limit(bench, probe, dtype) for dtype in types if probe and dtype in probe.rounds}
    profile["limit_pairs_per_second"] = limits or None
    if lacking := [dtype for dtype in types if dtype not in limits]:
        draft.note(f"No add+max limit for {', '.join(lacking)}: {bench.instruction_set} has no such pair.")

    def share(layers: list[Report], samples: int, seconds: float | None) -> float | None:
        pairs = [pair for layer in layers for pair in layer["pairs"].items()]
        if not (pairs and seconds and all(dtype in limits for dtype, _ in pairs)):
            return None
        return samples * sum(n / limits[dtype] for dtype, n in pairs) / len(bench.machine.pinned) / seconds

    profile["limit_share"] = share(layers, profile["batch"], profile["time"]["median_seconds"])
    for layer in layers:
        layer["limit_share"] = share([layer], 1, layer["seconds"])


def measure_on_device(draft: Draft, bench: Bench, seconds: float) -> None:
    turns = [(bench.time_model(seconds / _TURNS), bench.time_layers(seconds / _TURNS)) for _ in range(_TURNS)]
    whole, by_layer = zip(*turns, strict=True)
    machine = {key: value for key, value in asdict(bench.machine).items() if key != "features"}
    draft.profile.update(
        machine=machine,
        instruction_set=bench.instruction_set,
        time=asdict(summary(np.concatenate(whole).tolist())),
    )
    if by_layer[0] is not None:
        for layer, times in zip(draft.layers, np.concatenate(by_layer).T, strict=True):
            timing = summary(times.tolist())
            layer.update(seconds=timing.median_seconds, time=asdict(timing))
    elif draft.is_cuda:
        draft.note("No time per layer: a GPU's kernels are timed only on the machine that has it.")
    else:
        draft.lacks("time per layer")
    if not draft.is_cuda:
        _add_limits(draft, bench)
    draft.add_energy(bench.measure_energy)
