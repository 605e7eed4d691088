"""The tuning file, as a stored format."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tropc
from tests import models
from tropc.backends.selection import select_target
from tropc.ir.choice import Plan, TileShape
from tropc.tuning.file import Setting, plans_of, read_tuning, update_tuning
from tropc.tuning.keys import model_mark
from tropc.tuning.session import with_tuning

STORED = Path(__file__).parent / "stored" / "format-1.tropc-tuning.json"  # never regenerate it
SETTING = Setting("arm", None, "fp32", "neon", "Cortex-A72")
PLAN = Plan("channel-tiled", tile=TileShape(2, 1, "weights"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tuning.json").write_bytes(STORED.read_bytes())
    return tmp_path / "tuning.json"


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def account(file, subject, target="arm", cpu=None, precision="fp32"):
    return with_tuning(file.name, read_tuning(file), subject.graph, select_target(target, cpu), precision)[1]


def test_a_file_of_format_1_still_applies(tropical_file, tmp_path):
    manifest = tropc.compile(tropical_file, "arm", output=tmp_path, tuning=STORED)
    assert manifest.tuning["layers"] == ["narrow", "wide", "product"] and not manifest.tuning["skipped"]
    schedules = [layer["schedule"] for layer in manifest.layers if layer["schedule"]]
    assert schedules == ["stencil", "spatial", "streamed"]
    x = models.normal(1, 3, 13, 11)
    np.save(tmp_path / "x.npy", x)
    assert tropc.verify(tmp_path, tropical_file, inputs=tmp_path / "x.npy").passed


@pytest.mark.parametrize(
    "plan",
    [
        {"layout": "withdrawn"},
        {"layout": "channel-tiled", "tile": {"rows": 10**9, "vectors": 1, "rows_share": "weights"}},
        {"layout": "channel-tiled", "tile": {"rows": 2, "vectors": 0, "rows_share": "weights"}},
        {"layout": "channel-tiled", "tile": {"rows": 2, "vectors": 1.5, "rows_share": "weights"}},
        {"layout": "channel-tiled", "tile": {"rows": 2, "vectors": 1, "rows_share": ["weights"]}},
        {
            "layout": "channel-tiled",
            "sliced": True,
            "tile": {"rows": 2, "vectors": 1, "rows_share": "weights"},
        },
        {"layout": "channel-tiled", "unrolled": 2},
        "channel-tiled",
    ],
)
def test_an_entry_that_does_not_apply_is_skipped_and_named(file, subject, plan):
    def change(content):
        entries = content["tunings"][0]["layers"]
        next(entry for entry in entries if entry["layer"]["weights"][0] == 47)["plan"] = plan

    edit(file, change)
    found = account(file, subject)
    assert found["skipped"] == ["wide"] and "narrow" in found["layers"]


def test_an_entry_for_another_shape_is_counted(file, subject):
    edit(file, lambda content: content["tunings"][0]["layers"][0]["layer"].update(input=[2, 1974]))
    found = account(file, subject)
    assert (found["layers"], found["skipped"], found["unmatched"]) == (["narrow", "wide"], [], 1)


def test_whole_numbers_may_have_a_point(file, subject):
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float)))
    assert len(account(file, subject)["layers"]) == 3


def test_entries_serve_only_their_own_setting(file, subject):
    for other in ({"target": "armv7"}, {"cpu": "cortex-a53"}, {"precision": "int8"}):
        assert account(file, subject, **other)["processor"] is None
    native = Setting("native", None, "fp32", select_target("native").instruction_sets[0].name, "another CPU")
    update_tuning(file, native, "", dict.fromkeys(subject.operations, PLAN))
    assert account(file, subject, "native")["processor"] is None


def test_the_processor_that_the_model_was_tuned_on_last_serves(file, subject):
    newer, model = replace(SETTING, processor="Cortex-A76"), model_mark(subject.operations)
    steps = [(newer, "other"), (SETTING, model), (newer, "other"), (newer, model), (SETTING, "other")]
    served = []
    for setting, tuned in steps:
        update_tuning(file, setting, tuned, {})
        found = account(file, subject)
        served.append((found["processor"][-3:], len(found["layers"])))
    assert served == [("A76", 0), ("A72", 3), ("A72", 3), ("A76", 0), ("A76", 0)]


def test_sections_that_a_merge_doubled_all_count(file, subject):
    def split(content):
        (section,) = content["tunings"]
        content["tunings"].append(section | {"layers": [section["layers"].pop(), section["layers"][0]]})

    edit(file, split)
    assert len(account(file, subject)["layers"]) == 3
    update_tuning(file, SETTING, "", {})
    assert [len(section["layers"]) for section in read_tuning(file)["tunings"]] == [3]


def test_writing_keeps_all_else(file, subject):
    def annotate(content):
        content["note"] = content["tunings"][0]["note"] = "größer [\n1]"
        content["tunings"][0]["layers"].append({"layer": {"kind": "later"}, "plan": [1, 2]})

    edit(file, annotate)
    file.chmod(0o640)
    (link := file.with_name("link.json")).symlink_to(file.name)
    before, (first, second, _) = plans_of(read_tuning(file), SETTING), subject.operations
    update_tuning(link, SETTING, "", {first: PLAN, second: None})
    update_tuning(link, replace(SETTING, precision="int8"), "", {first: None})
    content = read_tuning(file)
    del before[second]
    assert plans_of(content, SETTING) == before | {first: PLAN}
    assert content["note"] == content["tunings"][0]["note"] == "größer [\n1]"
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "<<<<<<< HEAD\n" + text, "not JSON"),
        (lambda text: '{"name": "mine"}', "not a tuning file"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"processor"', '"other"'), r"tunings\[0\].processor is missing"),
        (lambda text: text.replace('"layer"', '"other"'), r"layers\[0\].layer is missing"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(file, tropical_file, tmp_path, spoil, message):
    file.write_text(text := spoil(file.read_text()))
    for tune in (False, True):
        with pytest.raises(tropc.TropcError, match=f"tuning.json .*{message}"):
            tropc.compile(tropical_file, output=tmp_path / "net", tuning=file, tune=tune)
    with pytest.raises(tropc.TropcError, match=message):
        update_tuning(file, SETTING, "", {})
    assert file.read_text() == text and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(file, encoding):
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert read_tuning(file) == read_tuning(STORED)
