"""The page's charts: rows of stacked bars, in columns that each have one scale."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tropc.formatting import format_bytes, format_count
from tropc.ir.counts import KINDS, over_types
from tropc.profiling import tables
from tropc.profiling.fields import CLASSES, PARTS, VIEWS, Report
from tropc.profiling.tables import compiled_counts, dig

# The sizes of a bar's parts, by the names of their colours; or None where there is no figure.
Parts = Mapping[str, float] | None
Show = Callable[[Any], str]


@dataclass(frozen=True)
class Segment:
    colour: str
    percent: float
    tooltip: str


@dataclass(frozen=True)
class Bar:
    text: str
    segments: list[Segment]


@dataclass(frozen=True)
class Column:
    """`basis` says how its figures were come by: measured, counted, emulated or estimated."""

    title: str
    basis: str
    legend: dict[str, str]
    bars: list[Bar]


@dataclass(frozen=True)
class Chart:
    """Each row has a name, and a line below it."""

    title: str
    rows: list[tuple[str, str]]
    columns: list[Column]


_MEDIAN, _TAIL = "median", "tail"


def _column(
    title: str, basis: str, names: Mapping[str, str], show: Show, rows: Sequence[Parts]
) -> Iterator[Column]:
    """Nothing, if no row has a figure. A tail lengthens its bar, and is no part of its figure."""
    if not any(parts is not None for parts in rows):
        return
    longest = max(sum(parts.values()) for parts in rows if parts is not None) or 1

    def bar(parts: Parts) -> Bar:
        if parts is None:
            return Bar(tables.MISSING, [])
        total = sum(size for key, size in parts.items() if key != _TAIL)
        segments = [
            Segment(key, 100 * parts[key] / longest, f"{name}: {show(parts[key] + total * (key == _TAIL))}")
            for key, name in names.items()
            if parts.get(key)
        ]
        return Bar(show(total), segments)

    legend = {key: name for key, name in names.items() if any(parts and parts.get(key) for parts in rows)}
    yield Column(title, basis, legend, list(map(bar, rows)))


def _time_parts(row: Report) -> Parts:
    median, p90 = dig(row, "time", "median_seconds"), dig(row, "time", "p90_seconds")
    if median is None:
        return None if row.get("seconds") is None else {_MEDIAN: row["seconds"]}
    # One stalled run in ten must not shrink every other bar to nothing.
    return {_MEDIAN: median, _TAIL: p90 - median} if p90 < 3 * median else {_MEDIAN: median}


_operations = partial(_column, "Operations", "counted", {kind: kind for kind in KINDS}, format_count)


def _estimates(rows: Mapping[str, Sequence[Report | None]], *, arithmetic_alone: bool) -> Iterator[Column]:
    """For each node. Beside the overhead, a saving in arithmetic would be too small to see."""
    for number, (node, estimates) in enumerate(rows.items()):
        parts = [each and {part: each[f"{part}_joules"] for part in PARTS} for each in estimates]
        if arithmetic_alone and not number:
            alone = [each and {"arithmetic": each["arithmetic"]} for each in parts]
            yield from _column(f"Arithmetic, {node}", "estimated", PARTS, tables.joules, alone)
        yield from _column(f"Energy, {node}", "estimated", PARTS, tables.joules, parts)


def _columns(rows: Sequence[Report], nodes: Sequence[str], *, arithmetic_alone: bool) -> Iterator[Column]:
    """Bundles and layers have the same fields."""
    names = {_MEDIAN: "median", _TAIL: "90th percentile"}
    yield from _column("Time", "measured", names, tables.seconds, list(map(_time_parts, rows)))
    metered = [row.get("energy") and {"metered": max(0, row["energy"]["joules"])} for row in rows]
    yield from _column("Metered energy", "measured", {"metered": "above idle"}, tables.joules, metered)
    yield from _operations(list(map(compiled_counts, rows)))
    executed = [row["instructions"] for row in rows]
    yield from _column("Instructions", "emulated", {name: name for name in CLASSES}, format_count, executed)
    estimates = {node: [dig(row, "estimated_energy", node, "compiled") for row in rows] for node in nodes}
    yield from _estimates(estimates, arithmetic_alone=arithmetic_alone)


def side_by_side(report: Report) -> Chart:
    def detail(profile: Report) -> str:
        width = profile["estimated_vector_bytes"]
        vectors = [f"{8 * width}-bit vectors"] if width else []
        return " · ".join([profile["precision"], profile["target"], *vectors])

    bundles, nodes = report["bundles"], list(report["energy_model"]["nodes"])
    # One node shows how far the two estimates lie apart. The tables have the others.
    executed = [dig(each, "estimated_energy", nodes[0], "executed") for each in bundles]
    columns = [
        *_columns(bundles, nodes, arithmetic_alone=True),
        *_estimates({f"{nodes[0]}, {VIEWS['executed']}": executed}, arithmetic_alone=False),
    ]
    return Chart("Side by side", [(each["bundle"], detail(each)) for each in bundles], columns)


def _layers(profile: Report) -> Chart:
    def detail(layer: Report) -> str:
        share = layer["limit_share"]
        return layer["op"] + ("" if share is None else f" · {share:.0%} of limit")

    layers = profile["layers"]
    columns = list(_columns(layers, list(profile["estimated_energy"] or ()), arithmetic_alone=False))
    batch = tables.layer_batch(profile)
    return Chart(
        "Layers" + f", timed on {tables.samples(batch)}" * (batch > 1),
        [(layer["name"], detail(layer)) for layer in layers],
        columns,
    )


def _against_ordinary(profile: Report) -> Chart:
    estimates = profile["estimated_energy"]
    views = tables.views_in(next(iter(estimates.values())))
    works = [profile["work"].get(view, profile["work"]["compiled"]) for view in views]
    moved = [{"memory": work["moved_bytes"]} for work in works]
    columns = [
        *_operations([over_types(work["operations"]) for work in works]),
        *_column("Bytes moved", "counted", {"memory": "tensors and weights"}, format_bytes, moved),
        *_estimates(
            {node: [each[view] for view in views] for node, each in estimates.items()}, arithmetic_alone=True
        ),
    ]
    rows = [
        (label, ", ".join(tables.types_in(work))) for label, work in zip(views.values(), works, strict=True)
    ]
    return Chart("Beside the ordinary network of the same shape", rows, columns)


def of_bundle(profile: Report) -> Iterator[Chart]:
    if profile["layers"]:
        yield _layers(profile)
    if profile["estimated_energy"]:
        yield _against_ordinary(profile)


def headlines(profile: Report) -> Iterator[tuple[str, str, str]]:
    """The label, basis and figure of each."""
    if profile["time"]:
        yield "Median time", "measured", tables.seconds(profile["time"]["median_seconds"])
    if profile["limit_share"] is not None:
        yield "Of add+max limit", "measured", tables.percent(profile["limit_share"])
    if profile["energy"]:
        yield "Metered energy", "measured", tables.measured_energy(profile["energy"])
    yield "Operations", "counted", format_count(sum(compiled_counts(profile).values()))
    yield "Multiplies", "counted", format_count(compiled_counts(profile)["multiply"])
    if profile["instructions"]:
        yield "Multiply instructions", "emulated", format_count(profile["instructions"]["multiply"])
    for node, views in (profile["estimated_energy"] or {}).items():
        for view in tables.estimated_views([profile]):
            yield f"Energy, {node}, {VIEWS[view]}", "estimated", tables.joules(views[view]["joules"])
