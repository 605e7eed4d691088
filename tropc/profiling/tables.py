"""The report's tables and sentences as plain text, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tropc.formatting import format_bytes, format_count, scaled
from tropc.ir.counts import KINDS, over_types
from tropc.profiling.estimates import modelled_instructions
from tropc.profiling.fields import ARITHMETIC, CLASSES, PARTS, VIEWS, Report
from tropc.profiling.prices import INSTRUCTION, LARGER, MEMORY, TYPES

MISSING = "-"
_WORK_COLUMNS = (*KINDS, "weights", "moved")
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


def compiled_counts(row: Report) -> dict[str, int]:
    """Of a layer or a bundle. Its `counts` follow the operators' formulas, which a kernel may undercut."""
    return over_types(row["work"]["compiled"]["operations"]) if row["work"] else row["counts"]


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
        *_counts(compiled_counts(layer), KINDS),
        format_bytes((work or layer)["weight_bytes"]),
    ]


def operations(profile: Report) -> Table:
    rows = list(map(_compiled, _with_total(profile)))
    return Table(
        "Operations as compiled, for one sample", ["layer", "op", "mostly"], [*KINDS, "weights"], rows
    )


def _by_type(works: Report) -> Iterator[list[str]]:
    for view, label in views_in(works).items():
        work = works[view]
        first, *others = ([t, *_counts(work["operations"].get(t), KINDS)] for t in types_in(work) or [""])
        yield [label, *first, format_bytes(work["weight_bytes"]), format_bytes(work["moved_bytes"])]
        yield from (["", *row, "", ""] for row in others)


def by_type(profile: Report) -> Table:
    return Table("Operations by type", ["model", "type"], _WORK_COLUMNS, list(_by_type(profile["work"])))


def layers_by_type(profile: Report) -> Table:
    rows = [
        ["" if number else layer["name"], *row]
        for layer in profile["layers"]
        for number, row in enumerate(_by_type(layer["work"] or {}))
    ]
    return Table("Operations of each layer by type", ["layer", "model", "type"], _WORK_COLUMNS, rows)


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
        [
            layer["name"],
            *(f"{layer['lanes'][kind]:,} / {compiled_counts(layer)[kind]:,}" for kind in ARITHMETIC),
        ]
        for layer in _with_total(profile)
        if layer["lanes"]
    ]
    return Table(
        "Lanes of the executed vector instructions / counted operations", ["layer"], ARITHMETIC, rows
    )


def samples(batch: int) -> str:
    return "one sample" if batch == 1 else f"a batch of {batch:,}"


def layer_batch(profile: Report) -> int:
    """A CPU's layers are timed on one sample, and a GPU's on the batch."""
    return profile["batch"] if profile["gpu"] else 1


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
    title = f"Measured time for {samples(layer_batch(profile))}"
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
    return Table(
        title, ["node", "model"], [*(part.replace(" ", "\n") for part in PARTS.values()), "total"], rows
    )


def of_bundle(profile: Report, *, details: bool) -> Iterator[Table]:
    """Those for which there are figures."""
    has_layer_times = any(layer["seconds"] is not None for layer in profile["layers"])
    for table, figures in (
        (operations, True),
        (by_type, profile["work"]),
        (layers_by_type, details and profile["work"]),
        (instructions, profile["instructions"]),
        (lanes, details and profile["lanes"]),
        (layer_estimates, profile["estimated_energy"]),
        (estimates, profile["estimated_energy"]),
        (kernel_times, profile["kernels"]),
        (layer_times, has_layer_times),
    ):
        if figures:
            yield table(profile)


def measured_energy(energy: Report) -> str:
    return f"{joules(energy['joules'])} ± {scaled(energy['uncertainty_joules'], 'J', energy['joules'])}"


def estimated_views(profiles: Sequence[Report]) -> list[str]:
    """Those to compare bundles by. The modelled instructions alone would flatter some more than others."""
    return ["compiled", *["executed"] * any(each["instructions"] and each["work"] for each in profiles)]


def side_by_side(report: Report) -> Iterator[Table]:
    def counted(each: Report) -> list[str]:
        counts = sum(compiled_counts(each).values()), compiled_counts(each)["multiply"]
        sizes = each["weight_bytes"], each["arena_bytes"]
        return [each["bundle"], each["precision"], *map(format_count, counts), *map(format_bytes, sizes)]

    def spent(each: Report) -> list[str]:
        estimated = (joules(dig(each, "estimated_energy", *column, "joules")) for column in columns)
        time = seconds(dig(each, "time", "median_seconds"))
        return [each["bundle"], time, _shown(each["energy"], measured_energy), *estimated]

    bundles, nodes = report["bundles"], list(report["energy_model"]["nodes"])
    columns = [(node, view) for view in estimated_views(bundles) for node in nodes]
    figures = ["operations", "multiplies", "weights", "arena"]
    yield Table("Side by side", ["bundle", "precision"], figures, list(map(counted, bundles)))
    figures = [
        "measured\ntime",
        "measured\nenergy",
        *(f"estimated\n{node}\n{VIEWS[v]}" for node, v in columns),
    ]
    title = f"Median time for {samples(bundles[0]['batch'])}, and energy for one"
    yield Table(title, ["bundle"], figures, list(map(spent, bundles)))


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
    cores = f"pinned to core{'s' * (len(pinned) > 1)} {', '.join(map(str, sorted(pinned)))}"
    parts = (
        *(machine["cpu"], profile["instruction_set"]),
        f"{threads} thread{'s' * (threads > 1)} {cores if pinned else 'not pinned'}",
        machine["governor"] and f"governor {machine['governor']}",
        machine["system"],
    )
    return ", ".join(filter(None, parts))


def _timing(label: str, timing: Report) -> str:
    median, p90, p99 = (seconds(timing[f"{each}_seconds"]) for each in _PERCENTILES)
    return f"{label}: median {median}, 90% within {p90}, 99% within {p99} ({timing['runs']:,} runs)"


def _executed_over_modelled(profile: Report) -> float | None:
    if not (profile["instructions"] and profile["work"]):
        return None
    works = (layer["work"]["compiled"] for layer in profile["layers"] if layer["work"])
    modelled = sum(modelled_instructions(work, profile["estimated_vector_bytes"]) for work in works)
    return sum(profile["instructions"].values()) / modelled if modelled else None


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
    if ratio := _executed_over_modelled(profile):
        yield (
            f"The emulator ran {ratio:.1f} times the instructions that the estimate as compiled assumes. "
            "Compare bundles as executed, and the forms of one model as compiled."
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
