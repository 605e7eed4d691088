"""The report of `tropc profile` on the terminal, and the part of it that `tropc inspect` shares."""

from collections.abc import Iterable

from tropc.cli.output import Lines, Report, as_table, as_text
from tropc.profiling import tables


def _titled(shown: Iterable[tables.Table]) -> Lines:
    for table in shown:
        yield from ("", as_text(table.title, "bold"), as_table(table.labels, table.figures, table.rows))


def _assumptions(model: Report) -> Lines:
    yield from ("", as_text("What the estimates assume", "bold"))
    yield from (as_text(f"- {line}") for line in (tables.price_source(model), *model["assumptions"]))
    yield from _titled(tables.prices(model))


def _bundle(profile: Report, details: bool) -> Lines:
    yield as_text(f"{profile['bundle']}: batch {profile['batch']} on {tables.place(profile)}", "bold reverse")
    yield as_text(tables.facts(profile))
    yield from _titled(tables.of_bundle(profile, details=details))
    yield ""
    if conditions := tables.conditions(profile):
        yield as_text(f"Timed on {conditions}.")
    yield from map(as_text, tables.sentences(profile))
    yield from (as_text(note, "yellow") for note in profile["notes"])


def profiled(report: Report, *, details: bool = False) -> Lines:
    """What most readers want comes last, where it stays on the screen."""
    if any(profile["estimated_energy"] for profile in report["bundles"]):
        yield from (*list(_assumptions(report["energy_model"]))[1:], "")
    for number, profile in enumerate(report["bundles"]):
        yield from [""] * bool(number)
        yield from _bundle(profile, details)
    if report["bundles"][1:]:
        yield from _titled(tables.side_by_side(report))


def memory_and_energy(report: Report) -> Lines:
    if "peak_tensor_bytes" in report:
        yield as_text(
            f"Peak of intermediate tensors {report['peak_tensor_bytes']:,} bytes, before layouts and padding."
        )
    if report["estimated_energy"]:
        yield from _titled([tables.layer_estimates(report), tables.estimates(report)])
        yield from _assumptions(report["energy_model"])
    elif report["layers"]:
        yield as_text(
            "No estimated energy: an earlier tropc compiled this bundle. Compile it again.", "yellow"
        )
