"""Time and energy of a bundle on a real device, here or remote."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tropc.profiling import limit
from tropc.profiling.draft import Draft
from tropc.profiling.fields import Report
from tropc.runtime.timing import WARM_UP_SHARE, summary

if TYPE_CHECKING:
    from tropc.runtime.bench import Bench

# The model and its layers take turns, so that a drifting clock moves both alike.
_MOST_TURNS, _RUNS_IN_A_TURN = 5, 10


def _limit(bench: "Bench", probe: limit.Probe, dtype: str) -> float:
    """In pairs per second."""
    timed = partial(bench.time_function, limit.library(probe), limit.symbol(dtype))
    rounds = limit.rounds_per_call(lambda rounds: float(np.median(timed(rounds, seconds=0.01))))
    return rounds * probe.pairs(dtype) / float(np.median(timed(rounds)))


def _add_limits(draft: Draft, bench: "Bench") -> None:
    profile, layers = draft.profile, [layer for layer in draft.layers if layer["pairs"]]
    types = sorted({dtype for layer in layers for dtype in layer["pairs"]})
    probe = limit.probe_for(bench.triple, bench.instruction_set)
    limits = {dtype: _limit(bench, probe, dtype) for dtype in types if probe and dtype in probe.rounds}
    profile["limit_pairs_per_second"] = limits or None
    if lacking := [dtype for dtype in types if dtype not in limits]:
        draft.note(f"No add+max limit for {', '.join(lacking)}: {bench.instruction_set} has no such pair.")

    def share(layers: list[Report], samples: int, seconds: float | None) -> float | None:
        pairs = [pair for layer in layers for pair in layer["pairs"].items()]
        if not (pairs and seconds and all(dtype in limits for dtype, _ in pairs)):
            return None
        at_the_limit = samples * sum(n / limits[dtype] for dtype, n in pairs)
        return at_the_limit / (min(bench.threads, bench.machine.cores) * seconds)

    profile["limit_share"] = share(layers, profile["batch"], profile["time"]["median_seconds"])
    for layer in layers:
        layer["limit_share"] = share([layer], 1, layer["seconds"])


def measure_on_device(draft: Draft, bench: "Bench", seconds: float) -> None:
    one_run = bench.warm_up(WARM_UP_SHARE * seconds)
    turns = int(np.clip(seconds / max(_RUNS_IN_A_TURN * one_run, 1e-9), 1, _MOST_TURNS))
    times = [(bench.time_model(seconds / turns), bench.time_layers(seconds / turns)) for _ in range(turns)]
    whole, by_layer = zip(*times, strict=True)
    draft.ran_on(bench.threads)
    if not bench.machine.pinned:
        draft.note("The device does not let programs choose their cores, so its times may be those of any.")
    if bench.instruction_set not in draft.manifest.instruction_sets and not draft.is_cuda:
        draft.note(
            f"The device ran the {bench.instruction_set} library. Counts, instructions and estimates are "
            f"those of the one for {draft.manifest.architecture}."
        )
    machine = {key: value for key, value in asdict(bench.machine).items() if key != "features"}
    draft.profile.update(
        machine=machine,
        instruction_set=bench.instruction_set,
        time=asdict(summary(np.concatenate(whole).tolist())),
    )
    if by_layer[0] is not None:
        draft.add_layer_times(np.concatenate(by_layer))
    elif draft.is_cuda:
        draft.note("No time per layer: a GPU's kernels are timed only on the machine that has it.")
    else:
        draft.lacks("time per layer")
    if draft.is_cuda:
        draft.profile.update(gpu=bench.gpu, image=bench.instruction_set)
        draft.note("On a remote GPU, the time is that of a call from its host, with the copies to and fro.")
    else:
        _add_limits(draft, bench)
    draft.add_energy(bench.measure_energy)
