"""`compile --tune` with real builds on real runners, and made-up times."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import tropc
from tests import models
from tests.runtime.devices.conftest import board, keys, sshd  # noqa: F401
from tropc.backends.selection import native_target, select_target
from tropc.backends.targets import HOSTS
from tropc.cli.main import app
from tropc.ir.choice import Plan
from tropc.pipeline import load_graph
from tropc.runtime.devices.machine import Machine
from tropc.tuning import candidates, session
from tropc.tuning.device import OnDevice, measured_part, require_real
from tropc.tuning.file import Setting, plans_of, read_tuning, update_tuning
from tropc.tuning.keys import keys_of

HERE, ELSEWHERE = sorted(HOSTS, key=lambda name: HOSTS[name].architecture != native_target().architecture)


class AnyChoiceWins(OnDevice):
    def __init__(self, graph, *arguments, **options):
        super().__init__(graph, *arguments, **options)
        self.seconds = 1 / (1 + any(op.choice for op in graph.operations))

    def layer_seconds(self):
        return np.array([self.seconds, 0])

    def model_seconds(self):
        return self.seconds


@pytest.fixture
def model(save, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "OnDevice", AnyChoiceWins)
    monkeypatch.setattr(candidates, "MOST_TRIES", 1)
    text = "net (float[6,8] x) => (float[6,20] y) { [dense] y = MatMul (x, w) }"
    return save(models.parse(text, w=models.normal(8, 20)), "net.onnx")


def compile_(*arguments):
    result = CliRunner().invoke(app, ["compile", "net.onnx", *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result


def test_later_compiles_reuse_what_was_tuned(model, tmp_path):
    tuned = compile_("--tune", "--tune-seconds", "3600", "--json")
    report, file = json.loads(tuned.stdout), tmp_path / "net.tropc-tuning.json"
    assert "of 3600 s] Done: 1 candidate timed; the model takes 500 ms, against 1 s" in tuned.stderr
    assert report["tuning_file"] == file.name and report["tuning"]["layers"] == ["dense"]
    stored, manifest = file.read_bytes(), (tmp_path / "net/manifest.json").read_bytes()

    again = compile_()
    assert f"Tuning file {file.name}, measured on" in again.stdout and "choices for dense" in again.stdout
    assert (tmp_path / "net/manifest.json").read_bytes() == manifest and file.read_bytes() == stored
    assert tropc.verify("net", model).passed

    plain = json.loads(compile_("--no-tuning", "--json").stdout)
    assert "tuning" not in plain and plain["files"]["libnet.so"] != report["files"]["libnet.so"]


def test_ctrl_c_keeps_what_a_remote_device_confirmed(model, tmp_path, sshd):  # noqa: F811
    def interrupt(line):
        if "Done" in line:
            raise KeyboardInterrupt

    options = {"cpu": "core2" if HERE == "x86" else None, "tuning": "board.json"}
    with pytest.raises(KeyboardInterrupt):
        tropc.compile(
            model, HERE, tune=True, tune_seconds=3600, device=sshd.address, progress=interrupt, **options
        )
    assert not (tmp_path / "net").exists() and not list(tmp_path.glob(".tropc-*"))
    assert tropc.compile(model, HERE, **options).tuning["layers"] == ["dense"]


def test_a_search_without_a_verdict_changes_no_choice(model, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    file, (key,) = tmp_path / "net.tropc-tuning.json", keys_of(load_graph(model)).values()
    update_tuning(file, Setting("native", None, "fp32", "neon", "a board"), "", {key: Plan("streamed")})
    before = file.read_bytes()
    tropc.compile(model, tune=True, tune_seconds=1e-9)
    monkeypatch.setattr(session.Search, "explore", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tropc.compile(model, tune=True, tune_seconds=3600)
    assert file.read_bytes() == before


def test_a_gain_that_another_compile_stores_meanwhile_stays(model, tmp_path, monkeypatch):
    file, (key,) = tmp_path / "net.tropc-tuning.json", keys_of(load_graph(model)).values()

    def find_nothing(search, *_):
        bench = search.default.bench
        setting = Setting("native", None, "fp32", bench.instruction_set, bench.machine.cpu)
        update_tuning(file, setting, "other", {key: Plan("theirs")})

    monkeypatch.setattr(session.Search, "fill_queues", find_nothing)
    tropc.compile(model, tune=True, tune_seconds=3600)
    (section,) = (content := read_tuning(file))["tunings"]
    assert len(section["models"]) == 2 and plans_of(content, Setting.of(section)) == {key: Plan("theirs")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": True, "device": "emulator"}, "emulator's time"),
        ({"tune": True, "target": ELSEWHERE}, f"{ELSEWHERE} code only in the emulator"),
        *(({"tune": True, "target": t}, f"target {t} cannot") for t in ("cuda", "wasm", "cortex-m", "ios")),
        ({"tune": True, "device": "board"}, "unknown device"),
        ({"tune": True, "device": "ssh://127.0.0.1:0"}, "not a valid address"),
        *(({"tune": True, "tune_seconds": bad}, "--tune-seconds must") for bad in (0, np.nan, np.inf, "9")),
        ({"tune": True, "no_tuning": True}, "contradicts"),
        ({"tune": True, "tuning": "absent/net.json"}, "cannot write the tuning file absent/net.json"),
        ({"device": "local"}, "only with --tune"),
        ({"tuning": "absent.json"}, "cannot read the tuning file absent.json"),
        ({"tuning": "."}, "not a tuning file"),
        ({"tuning": True}, "takes the path"),
    ],
)
def test_refusals_write_nothing(model, tmp_path, options, message):
    with pytest.raises(tropc.TropcError, match=message):
        tropc.compile(model, **options)
    assert list(tmp_path.iterdir()) == [model]


def test_emulators_behind_an_address_are_refused():
    real = Machine("Raspberry Pi 4", "Linux", "aarch64", "Cortex-A72", 4, [3], None, None, ["asimd"])
    require_real(real, "the board")
    signs = {"features": ["sse2"], "cpu": "ARM core 0x051 of implementer 0x00", "name": "sdk_gphone64_arm64"}
    for field, value in signs.items():
        with pytest.raises(tropc.TropcError, match="the board is an emulator"):
            require_real(replace(real, **{field: value}), "the board")


def test_only_an_architectures_widest_build_is_tuned():
    assert measured_part(select_target("android"), "neon32", "the phone").architecture == "armv7"
    with pytest.raises(tropc.TropcError, match=r"runs the avx2 build.*--cpu"):
        measured_part(select_target("x86"), "avx2", "the box")
