"""The report's tables and sentences as plain text, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tropc.formatting import format_bytes, format_count, scaled
from tropc.ir.counts import KINDS
from tropc.profiling.classes import ARITHMETIC, CLASSES
from tropc.profiling.estimates import PARTS, Report
from tropc.profiling.prices import INSTRUCTION, LARGER, MEMORY, TYPES

VIEWS = {
    "written": "as written",
    "compiled": "as compiled",
    "executed": "as executed",
    "ordinary": "ordinary network",
    "ordinary_narrow": "ordinary, same precision",
}
MISSING = "-"
_PERCENTILES = ("median", "p90", "p99")


@dataclass(frozen=True)
class Table:
    """The columns of `labels` hold text, and those of `figures` numbers."""

    title: str
    labels: Sequence[str]
    figures: Sequence[str]
    rows: Sequence[Sequence[str]]


def dig(fields: Any, *keys: str) -> Any:
    """None if anything on the way is."""
    for key in keys:
        fields = fields and fields.get(key)
    return fields


def _shown(value: Any, show: Callable[[Any], str]) -> str:
    return MISSING if value is None else show(value)


def seconds(value: float | None) -> str:
    return _shown(value, lambda value: scaled(value, "s"))


def joules(value: float | None) -> str:
    return _shown(value, lambda value: scaled(value, "J"))


def percent(value: float | None) -> str:
    return _shown(value, "{:.1%}".format)


def _counts(counts: Report | None, keys: Sequence[str]) -> list[str]:
    return [_shown(dig(counts, key), format_count) for key in keys]


def views_in(fields: Report) -> dict[str, str]:
    return {view: label for view, label in VIEWS.items() if view in fields}


def types_in(work: Report) -> list[str]:
    return sorted(work["operations"], key=lambda name: (np.dtype(name).kind, np.dtype(name).itemsize))


def _with_total(profile: Report) -> list[Report]:
    weights = sum(layer["weight_bytes"] for layer in profile["layers"])
    return [*profile["layers"], profile | {"name": "total", "op": "", "weight_bytes": weights}]


def _compiled(layer: Report) -> list[str]:
    work = dig(layer, "work", "compiled")
    by_type = dig(work, "operations") or {}
    return [
        *(layer["name"], layer["op"], max(by_type, key=lambda t: sum(by_type[t].values()), default="")),
        *_counts(layer["counts"], KINDS),
        format_bytes((work or layer)["weight_bytes"]),
    ]


def operations(profile: Report) -> Table:
    rows = list(map(_compiled, _with_total(profile)))
    return Table(
        "Operations as compiled, for one sample", ["layer", "op", "mostly"], [*KINDS, "weights"], rows
    )


def by_type(profile: Report) -> Table:
    rows = []
    for view, label in views_in(profile["work"]).items():
        work = profile["work"][view]
        sizes = [format_bytes(work[key]) for key in ("weight_bytes", "moved_bytes")]
        for number, (dtype, kinds) in enumerate(
            [(t, work["operations"][t]) for t in types_in(work)] or [("", None)]
        ):
            rows.append(
                ["" if number else label, dtype, *_counts(kinds, KINDS), *(["", ""] if number else sizes)]
            )
    return Table("Operations by type", ["model", "type"], [*KINDS, "weights", "moved"], rows)


def instructions(profile: Report) -> Table:
    rows = [
        [
            layer["name"],
            *_counts(layer["instructions"], CLASSES),
            format_count(sum(layer["instructions"].values())),
        ]
        for layer in _with_total(profile)
        if layer["instructions"]
    ]
    return Table("Executed instructions, counted in the emulator", ["layer"], [*CLASSES, "all"], rows)


def lanes(profile: Report) -> Table:
    rows = [
        [layer["name"], *(f"{layer['lanes'][kind]:,} / {layer['counts'][kind]:,}" for kind in ARITHMETIC)]
        for layer in _with_total(profile)
        if layer["lanes"]
    ]
    return Table(
        "Lanes of the executed vector instructions / counted operations", ["layer"], ARITHMETIC, rows
    )


def layer_times(profile: Report) -> Table:
    layers = [layer for layer in profile["layers"] if layer["seconds"] is not None]
    total = sum(layer["seconds"] for layer in layers)
    rows = [
        [
            *(layer["name"], seconds(layer["seconds"])),
            *(seconds(dig(layer, "time", f"{each}_seconds")) for each in _PERCENTILES[1:]),
            *(percent(layer["seconds"] / total if total else None), percent(layer["limit_share"])),
        ]
        for layer in layers
    ]
    rows.append(["sum", seconds(total), "", "", "", ""])
    title = "Measured time" + (", for one sample" if profile["machine"] else "")
    return Table(title, ["layer"], [*_PERCENTILES, "share", "of add+max limit"], rows)


def kernel_times(profile: Report) -> Table:
    total = sum(kernel["seconds"] for kernel in profile["kernels"]) or 1
    rows = [
        [k["name"], k["layer"], seconds(k["seconds"]), percent(k["seconds"] / total)]
        for k in profile["kernels"]
    ]
    return Table("Measured time of each launch", ["kernel", "layer"], ["median", "share"], rows)


def layer_estimates(profile: Report) -> Table:
    def row(layer: Report) -> list[str]:
        return [
            *(layer["name"], format_bytes(dig(layer, "work", "compiled", "moved_bytes") or 0)),
            *(
                joules(layer["estimated_energy"][node]["compiled"][f"{part}_joules"])
                for node, part in columns
            ),
        ]

    columns = [(node, part) for node in profile["estimated_energy"] for part in PARTS]
    figures = ["bytes\nmoved", *(f"{node}\n{PARTS[part].split()[-1]}" for node, part in columns)]
    rows = list(map(row, _with_total(profile)))
    return Table("Estimated energy of each layer as compiled, for one sample", ["layer"], figures, rows)


def estimates(profile: Report) -> Table:
    rows = [
        [
            node,
            label,
            *(joules(views[view][key]) for key in (*(f"{part}_joules" for part in PARTS), "joules")),
        ]
        for node, views in profile["estimated_energy"].items()
        for view, label in views_in(views).items()
    ]
    title = f"Estimated energy for one sample, on {profile['estimated_vector_bytes']}-byte vectors"
    return Table(title, ["node", "model"], [*PARTS.values(), "total"], rows)


def of_bundle(profile: Report) -> Iterator[Table]:
    """Those for which there are figures."""
    has_layer_times = any(layer["seconds"] is not None for layer in profile["layers"])
    for table, figures in (
        (operations, True),
        (by_type, profile["work"]),
        (instructions, profile["instructions"]),
        (layer_estimates, profile["estimated_energy"]),
        (estimates, profile["estimated_energy"]),
        (kernel_times, profile["kernels"]),
        (layer_times, has_layer_times),
    ):
        if figures:
            yield table(profile)


def measured_energy(energy: Report) -> str:
    return f"{joules(energy['joules'])} ± {scaled(energy['uncertainty_joules'], 'J', energy['joules'])}"


def side_by_side(report: Report) -> Table:
    nodes = list(report["energy_model"]["nodes"])
    rows = [
        [
            *(each["bundle"], each["precision"], format_count(sum(each["counts"].values()))),
            *(format_count(each["counts"]["multiply"]), format_bytes(each["weight_bytes"])),
            format_bytes(each["arena_bytes"]),
            *(joules(dig(each, "estimated_energy", node, "compiled", "joules")) for node in nodes),
            *(seconds(dig(each, "time", "median_seconds")), _shown(each["energy"], measured_energy)),
        ]
        for each in report["bundles"]
    ]
    figures = ["operations", "multiplies", "weights", "arena", *(f"estimated\n{node}" for node in nodes)]
    return Table(
        "Side by side", ["bundle", "precision"], [*figures, "measured\ntime", "measured\nenergy"], rows
    )


def _price_label(key: str) -> str:
    name, _, detail = key.partition(".")
    if name != MEMORY:
        return name
    return "64 bits from anything larger" if detail == LARGER else f"64 bits from {int(detail):,} bytes"


def prices(model: Report) -> Iterator[Table]:
    def price(node: Report, key: str) -> str:
        return _shown(node["picojoules"].get(key), "{:g}".format) + ("*" if key in node["assumed"] else "")

    nodes = model["nodes"]
    kinds = defaultdict(list)  # those of one price share a row
    for name, node in nodes.items():
        for kind in KINDS:
            kinds[name, *(price(node, f"{kind}.{dtype}") for dtype in TYPES)].append(kind)
    rows = [[name, ", ".join(alike), *figures] for (name, *figures), alike in kinds.items()]
    yield Table("Picojoules for one operation; * is assumed", ["node", "operation"], TYPES, rows)
    keys = dict.fromkeys(
        key for node in nodes.values() for key in node["picojoules"] if key.startswith((INSTRUCTION, MEMORY))
    )
    rows = [[_price_label(key), *(price(node, key) for node in nodes.values())] for key in keys]
    yield Table("Picojoules for overhead and memory; * is assumed", ["for"], list(nodes), rows)


def price_source(model: Report) -> str:
    return f"Prices: {'; '.join(filter(None, (model['file'], model['source'])))}."


def place(profile: Report) -> str:
    if profile["gpu"]:
        return f"{profile['gpu']} ({profile['image']})"
    return f"device {profile['device']}"


def conditions(profile: Report) -> str | None:
    """Those under which a CPU's times were taken."""
    if not (machine := profile["machine"]):
        return None
    threads, pinned = profile["threads"], machine["pinned"]
    parts = (
        *(machine["cpu"], profile["instruction_set"]),
        f"{threads} thread{'s' * (threads > 1)} pinned to core {' and '.join(map(str, pinned))}",
        machine["governor"] and f"governor {machine['governor']}",
        machine["system"],
    )
    return ", ".join(filter(None, parts))


def _timing(label: str, timing: Report) -> str:
    median, p90, p99 = (seconds(timing[f"{each}_seconds"]) for each in _PERCENTILES)
    return f"{label}: median {median}, 90% within {p90}, 99% within {p99} ({timing['runs']:,} runs)"


def sentences(profile: Report) -> Iterator[str]:
    for key, label in (("time", "Whole model"), ("time_from_host", "From Python, with NumPy arrays")):
        if profile[key]:
            yield _timing(label, profile[key])
    if limits := profile["limit_pairs_per_second"]:
        rates = ", ".join(f"{scaled(rate, '')} pairs/s in {dtype}" for dtype, rate in limits.items())
        share = profile["limit_share"]
        yield f"One core's measured add+max limit: {rates}." + (
            f" Reached: {percent(share)}." if share else ""
        )
    if energy := profile["energy"]:
        yield (
            f"Measured energy per sample: {measured_energy(energy)}, above the idle "
            f"{energy['idle_watts']:.3g} W. The meter is {energy['meter']}, and covers {energy['covers']}."
        )


def facts(profile: Report) -> str:
    return (
        f"Target {' '.join(filter(None, (profile['target'], profile['cpu'])))}, {profile['precision']}. "
        f"Packed weights {profile['weight_bytes']:,} bytes, peak arena {profile['arena_bytes']:,} bytes."
    )
