"""The report's forms: the terminal, CSV and the page."""

import csv
import json
from functools import partial
from html.parser import HTMLParser
from itertools import pairwise

import pytest

import tropc
from tests import model_set
from tests.models import parse
from tests.profiling.conftest import HOSTILE
from tropc.cli import output, profile_output
from tropc.formatting import printable, scaled
from tropc.inspection import with_energy
from tropc.profiling import charts, tables
from tropc.profiling.prices import read_prices
from tropc.runtime.manifest import read_manifest


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.attributes = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def written(hostile, released, tmp_path_factory):
    """The report on a new bundle and an old one, and the folder of its files."""
    folder = tmp_path_factory.mktemp("reports")
    files = {"html": folder / "page.html", "csv": folder / "rows.csv"}
    return tropc.profile([hostile, released], device="emulator", **files), folder


def rows_of(folder):
    with (folder / "rows.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_page_shows_names_as_text_and_needs_nothing_else(written, hostile):
    report, folder = written
    page = Page(folder / "page.html")
    assert {*map(printable, HOSTILE), str(hostile), *report["energy_model"]["assumptions"]} <= set(page.texts)
    assert not page.tags & {"script", "link", "img"}
    assert not {"src", "href"} & {name for name, _ in page.attributes}
    assert "Time" not in page.texts


def test_the_bars_of_a_column_share_one_scale(written):
    report, folder = written
    attributes = Page(folder / "page.html").attributes
    widths = {
        title: float(style.removeprefix("width: ").rstrip("%"))
        for (_, style), (name, title) in reversed(list(pairwise(attributes)))
        if name == "title"
    }
    new, old = (profile["counts"] for profile in report["bundles"])
    for counts in (new, old):
        assert widths[f"add: {counts['add']}"] == pytest.approx(
            100 * counts["add"] / sum(new.values()), abs=0.01
        )


def test_csv_holds_the_figures_of_the_json_and_no_formula(written):
    report, folder = written
    first, *_ = rows = rows_of(folder)
    assert [row["row"] for row in rows] == [*["layer"] * 4, "model", "layer", "model", "energy model"]
    assert [row["layer"] for row in rows[:4]] == [
        *("'=HYPERLINK(\"x\");'@b", HOSTILE[1], r"[red]\x1b[2J\u202e", "(outputs)")
    ]
    layer = report["bundles"][0]["layers"][0]
    assert (
        float(first["estimated_energy.7 nm.ordinary.joules"])
        == layer["estimated_energy"]["7 nm"]["ordinary"]["joules"]
    )
    assert (first["work.written.operations.float32.compare"], first["seconds"]) == ("24", "")
    for column in ("instructions.load", "counts.add", "estimated_energy.45 nm.executed.joules"):
        assert sum(float(row[column]) for row in rows[:4]) == pytest.approx(float(rows[4][column]))
    assert "geometric mean" in rows[-1]["energy_model.assumptions"]


def test_the_terminal_shows_names_as_text_and_every_assumption(written, capsys):
    report, _ = written
    output.show(report, partial(profile_output.profiled, details=True), json=False)
    printed = " ".join(capsys.readouterr().out.split())
    for expected in (
        *map(printable, HOSTILE),
        *report["energy_model"]["assumptions"],
        "Side by side",
        "30*",
        "Lanes",
    ):
        assert expected in printed
    assert "\x1b" not in printed


def test_a_comparison_shows_the_estimate_as_executed_beside_the_modelled_one(written):
    report, folder = written
    views = report["bundles"][0]["estimated_energy"]["45 nm"]
    figures = [tables.joules(views[view]["joules"]) for view in ("compiled", "executed")]
    (new, old), columns = list(tables.side_by_side(report))[1].rows, charts.side_by_side(report).columns
    assert set(figures) <= set(new) & {column.bars[0].text for column in columns}
    assert set(old[1:]) == {tables.MISSING}
    ratio = views["executed"]["instruction_joules"] / views["compiled"]["instruction_joules"]
    assert any(f"ran {ratio:.1f} times" in text for text in Page(folder / "page.html").texts)


def test_a_released_bundle_gets_what_it_can_and_says_what_is_missing(written, released, capsys):
    old = json.loads(json.dumps(written[0], allow_nan=False))["bundles"][1]
    assert old["layers"][0]["counts"] == old["counts"] == read_manifest(released).totals
    assert (old["work"], old["estimated_energy"], old["layers"][0]["instructions"]) == (None, None, None)
    assert old["lanes"]["add"] >= 4
    assert old["instructions"]["multiply"] == 0
    assert all(
        words in old["notes"][-1] for words in ("per layer", "estimated energy", "Compile the model again")
    )
    output.show(with_energy(read_manifest(released).as_json(), read_prices()), output.inspected, json=False)
    assert "No estimated energy" in capsys.readouterr().out


@pytest.mark.parametrize("body", ["Identity (x)", "Transpose (x)"])
def test_a_model_without_arithmetic_has_a_report(build, tmp_path, body):
    bundle = build(parse(f"m (float[2,3] x) => (float y) {{ y = {body} }}"), "arm")
    report = tropc.profile(bundle, device="emulator", html=tmp_path / "p.html", csv=tmp_path / "rows.csv")
    output.show(report, profile_output.profiled, json=False)
    output.show(with_energy(read_manifest(bundle).as_json(), read_prices()), output.inspected, json=False)
    (copy,) = report["bundles"][0]["layers"]
    assert (copy["name"], copy["instructions"]["store"] > 0) == ("(outputs)", True)


@pytest.mark.parametrize("target", ["ios", "windows"])
def test_a_bundle_for_another_system_gets_counts_and_estimates_but_no_devices_time(target):
    (profile,) = tropc.profile(model_set.TROPICAL.bundle(target), seconds=0.001)["bundles"]
    assert profile["estimated_energy"]["45 nm"]["compiled"]["joules"] > 0
    assert (profile["time"], bool(profile["instructions"])) == (None, target == "ios")
    assert not profile["time_from_host"]


@pytest.mark.parametrize("option", ["html", "csv"])
def test_a_file_replaces_only_an_earlier_report(released, tmp_path, option):
    path = tmp_path / "report"
    for _ in range(2):
        tropc.profile(released, device="emulator", **{option: path})
    path.write_text("<!DOCTYPE html> of my own")
    for place, message in (
        (path, "did not write"),
        (tmp_path, "did not write"),
        (tmp_path / "a/b", "no folder"),
    ):
        with pytest.raises(tropc.TropcError, match=f"--{option}: .*{message}"):
            tropc.profile("not even read", **{option: place})
    assert path.read_text() == "<!DOCTYPE html> of my own"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "--seconds"),
        ({"seconds": float("nan")}, "--seconds"),
        ({"threads": 0}, "--threads"),
        ({"device": "phone"}, "--device"),
        ({"html": "same", "csv": "./same"}, "a file of its own"),
        ({"energy_table": "absent.toml"}, "cannot read"),
        ({"energy_table": {"nodes": {}}}, "--energy-table takes the path"),
        ({"html": True}, "--html takes the path"),
        ({"csv": "a\0"}, "--csv takes the path"),
    ],
)
def test_wrong_options_are_refused(released, options, message):
    with pytest.raises(tropc.TropcError, match=message):
        tropc.profile(released, **options)


def test_figures_have_three_digits_and_the_right_prefix():
    shown = [scaled(value, "s") for value in (0, 9.996e-7, 1.234e-5, 0.25, 2e-14, -3e-3)]
    assert shown == ["0 s", "1 µs", "12.3 µs", "250 ms", "0.02 ps", "-3 ms"]
