"""Run the sweep, and print its tables."""

import argparse
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from tools.benchmark.sweep.cases import FAMILIES, FOOTPRINTS, dilation, draw_family
from tools.benchmark.sweep.measuring import PYTHON, C, Rating, rate
from tools.benchmark.timing import microseconds
from tools.benchmark.workloads import STANDARD, Workload, under_relu
from tools.markdown import print_table
from tropc.runtime import host

PER_FAMILY, AVX2_PER_FAMILY = 30, 6
RATED_PAIRS = 1_000_000  # below this, a call's fixed cost decides
WINDOWS = (3, 5, 9, 15, 31)
SLOWEST = 8


def _summary(name: str, ratings: Sequence[Rating]) -> list[str]:
    cells = [name, str(len(ratings))]
    for caller in (C, PYTHON):
        shares = [rating.share(caller) for rating in ratings]
        under_half = sum(share < 0.5 for share in shares)
        cells += [f"{statistics.median(shares):.0%}", f"{min(shares):.0%}", str(under_half)]
    return cells


def _print_ratings(title: str, ratings: Iterable[Rating]) -> None:
    rows = (
        [r.workload.name, r.build, r.schedule, r.bound, f"{r.share(C):.0%}", f"{r.share():.0%}"]
        for r in ratings
    )
    print_table(title, ["", "Build", "Schedule", "Bound by", "From C", "From Python"], rows)


def print_shares(title: str, workloads: Iterable[Workload]) -> None:
    _print_ratings(title, map(rate, workloads))


def sweep_section(options: argparse.Namespace) -> None:
    families = {
        family: [rate(workload) for workload in draw_family(family, options.seed, PER_FAMILY)]
        for family in FAMILIES
    }
    native = [rating for ratings in families.values() for rating in ratings]
    narrow = [
        rate(workload, "haswell")
        for family in FAMILIES
        if native[0].build == "avx512" and host.runs("x86_64", "avx2")
        for workload in draw_family(family, options.seed + 1, AVX2_PER_FAMILY)
    ]
    groups = families | {"all of those": native, "every family, AVX2": narrow}
    rated = {
        name: [r for r in ratings if r.workload.pairs >= RATED_PAIRS] for name, ratings in groups.items()
    }
    rated["under 1 M pairs"] = [rating for rating in native if rating.workload.pairs < RATED_PAIRS]
    print_table(
        f"Share of the lower limit, seed {options.seed}",
        ["", "Layers", "Median from C", "Worst", "Under 50%", "Median from Python", "Worst", "Under 50%"],
        (_summary(name, ratings) for name, ratings in rated.items() if ratings),
    )
    slowest = sorted(rated["all of those"] + rated["every family, AVX2"], key=lambda rating: rating.share(C))
    _print_ratings("Slowest", slowest[:SLOWEST])


def _morphology_peers(workload: Workload, *, flat: bool) -> dict[str, Callable[[], np.ndarray]]:
    """OpenCV has flat windows alone. SciPy flips a window, so it is given a flipped one."""
    import cv2
    from scipy import ndimage

    cv2.setNumThreads(1)
    image, weights = workload.inputs()[0][0, 0], workload.steps()[0].weight[0, 0]
    footprint = np.isfinite(weights)
    scipy = partial(ndimage.grey_dilation, image, footprint=footprint, mode="constant", cval=-np.inf)
    if flat:
        return {"OpenCV": partial(cv2.dilate, image, footprint.astype(np.uint8)), "SciPy": scipy}
    return {"SciPy": partial(scipy, structure=weights[::-1, ::-1])}


def morphology_section(_: argparse.Namespace) -> None:
    def row(workload: Workload, *, flat: bool) -> list[str]:
        seconds = rate(workload, peers=_morphology_peers(workload, flat=flat)).seconds
        peer = min(seconds.get("OpenCV", np.inf), seconds["SciPy"])
        times = (microseconds(seconds.get(name)) for name in (PYTHON, "OpenCV", "SciPy"))
        return [f"{'flat' if flat else 'learned'} {workload.name}", *times, f"{peer / seconds[PYTHON]:.2f}"]

    windows = [*((footprint, True) for footprint in FOOTPRINTS), ("box", False)]
    print_table(
        "Dilating a 1080p image, in microseconds",
        ["", "tropc", "OpenCV", "SciPy", "Times the faster"],
        (row(dilation(taps, shape, flat=flat), flat=flat) for shape, flat in windows for taps in WINDOWS),
    )


def relu_section(_: argparse.Namespace) -> None:
    """The limit is that of each build's own vector width."""
    workloads = [under_relu(workload) for workload in STANDARD if workload.name in ("L2", "L3", "L4", "MM")]
    cpus = {"native": None} | ({"AVX2": "haswell"} if host.runs("x86_64", "avx2") else {})
    print_table(
        "max/max under a ReLU, as a share of the add+max limit",
        ["", *(workload.name for workload in workloads)],
        ([name, *(f"{rate(w, cpu).share():.0%}" for w in workloads)] for name, cpu in cpus.items()),
    )
