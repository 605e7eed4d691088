"""The `tropc` program, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests import models
from tests.backends.test_audit import PLANTED, plant
from tests.test_publishing import FILES, snapshot
from tests.test_verification import with_changed_weight
from tropc.runtime import load

TROPC = [sys.executable, "-m", "tropc"]


@pytest.fixture
def tropc(tmp_path):
    def tropc(*arguments, status=0, **environment):
        command = [*TROPC, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | environment
        )
        assert "Traceback" not in result.stderr
        assert result.returncode == status, result.stderr
        if status == 2:
            assert not result.stdout
            return result.stderr
        assert not result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return tropc


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *TROPC[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "compile" in result.stdout
    assert "typer" in imported
    assert not imported & {"tvm", "torch", "onnx", "numpy"}


def test_compile_needs_no_system_tools_or_home_and_summarises(tropc, save, tmp_path):
    save(models.paper_network(), "net.onnx")
    summary = tropc("compile", "net.onnx", "--target", "arm", PATH="", HOME="/proc/no-home")
    assert set(snapshot(tmp_path / "net")) == FILES
    rows = {line.split()[0]: line.split()[1:] for line in summary.splitlines()}
    assert rows["first"] == [
        "TropicalConv",
        "min/sum",
        "1x4x15x15",
        "45,900",
        "40,500",
        "0",
        "784",
        "B",
        "yes",
    ]
    assert rows["dense"][-1] == "no"
    assert f"arena {load(tmp_path / 'net').manifest.arena_bytes:,} bytes" in summary
    assert "multiplies only in dense" in summary


def test_the_summary_of_a_deep_model_fits_one_screen_and_keeps_names_as_text(tropc, save, tmp_path):
    body = " ".join(f'v{i + 1} = ai.tropc.TropicalMatMul <reduce="max"> (v{i}, w)' for i in range(60))
    model = models.parse(f"m (float[1,4] v0) => (float[1,4] v60) {{ {body} }}", w=models.normal(4, 4))
    model.graph.node[0].name = "[/red] :smile: \x1b[2J"
    summary = tropc("compile", save(model, "dé jà $(x).onnx"), "-o", "a b/ü;'")
    assert len(summary.splitlines()) <= 24
    assert r"[/red] :smile: \x1b[2J" in summary
    assert len(tropc("inspect", "a b/ü;'", "--json")["layers"]) == 60


def test_inspect_gives_the_same_layers_for_a_model_and_its_bundle(tropc, bundles, tropical_file):
    reports = [tropc("inspect", path, "--json") for path in (tropical_file, bundles["arm"])]
    model, bundle = (
        [(layer["name"], layer["op"], layer["counts"]) for layer in r["layers"]] for r in reports
    )
    assert model == bundle
    assert [op for _, op, _ in model] == ["TropicalConv", "TropicalConv", "Flatten", "TropicalMatMul"]
    kinds = ["add", "compare", "multiply", "shift", "other"]
    assert reports[0]["totals"] == {kind: sum(counts[kind] for *_, counts in model) for kind in kinds}
    assert "TropicalConv max/min + Relu" in tropc("inspect", tropical_file)
    assert "epilogue=maximum($0, 0)" in tropc("inspect", tropical_file, "--ir")


@pytest.mark.parametrize("target", ["native", "arm"])
def test_run_reads_npy_and_npz_and_writes_npz(tropc, bundles, tmp_path, target):
    x = models.normal(2, 3, 13, 11)
    want = load(bundles["native"])(x)
    np.save(tmp_path / "x.npy", np.asfortranarray(x, float))
    np.savez_compressed(tmp_path / "x.npz", labels=[1, 2], x=x)
    for inputs in ("x.npy", "x.npz"):
        tropc("run", bundles[target], inputs, "-o", "out.npz", "--threads", 2)
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], want, strict=True)
    assert tropc("run", bundles[target], "x.npy", "--json")["outputs"][0]["values"] == want.tolist()
    assert "y [2, 10]" in tropc("run", bundles[target], "x.npy")


def test_run_keeps_awkward_names_and_values(tropc, build, tmp_path):
    bundle = build(models.parse("m (float[3] x) => (float[3] file) { file = Neg (x) }"))
    np.save(tmp_path / "x.npy", [np.nan, np.inf, 1])
    assert tropc("run", bundle, "x.npy", "--json")["outputs"][0]["values"] == ["NaN", "-Infinity", -1]
    tropc("run", bundle, "x.npy", "-o", "out.npz")
    assert list(np.load(tmp_path / "out.npz")) == ["file"]


def test_verify_exits_1_on_a_bundle_with_one_changed_weight(tropc, build, save):
    original = save(models.paper_network())
    good, bad = (
        build(models.paper_network()),
        build(with_changed_weight(models.paper_network(), "w2", 77, 0.5)),
    )
    assert "Passed" in tropc("verify", good, original)
    assert not tropc("verify", bad, original, "--json", status=1)["passed"]

    library, weight = (good / "libnet.so").read_bytes(), models.normal(10, 196)[3, 5].tobytes()
    assert weight in library
    (good / "libnet.so").write_bytes(library.replace(weight, bytes(4)))
    assert "libnet.so has changed" in tropc("verify", good, original, status=1)


def test_audit_exits_1_on_a_planted_multiply(tropc, bundle_copy):
    bundle = bundle_copy("arm")
    assert "holds no multiply" in tropc("audit", bundle)
    plant(bundle, "net_kernel2_neon", bytes.fromhex(PLANTED["arm"]["fmul"]))
    assert "net_kernel2_neon: 1 x fmul" in tropc("audit", bundle, status=1)
    assert tropc("audit", bundle, "--json", status=1)["multiplies"] == 1


def test_targets(tropc):
    names = [target["name"] for target in tropc("targets", "--json")["targets"]]
    assert " ".join(names) == "native x86 arm armv7 android ios macos windows wasm cortex-m cuda"
    assert "neon, neon32, avx2, sse2" in tropc("targets")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile absent.onnx", "cannot read absent.onnx: No such file"),
        ("compile .", "Is a directory"),
        ("compile cut.onnx", "cut.onnx is not an ONNX model, or is truncated"),
        ("compile x.npy", "x.npy is not an ONNX model"),
        ("inspect notes.txt", "notes.txt is not an ONNX model"),
        ("compile tan.onnx -o BUNDLE", "operator Tan"),
        ("compile net.onnx --target riscv", "unknown target 'riscv'. The targets are native, x86, arm"),
        ("compile net.onnx --target arm --cpu cortexa53", "Did you mean cortex-a53"),
        ("compile net.onnx --cpu cortex-m4+nofp", "belongs to --target cortex-m"),
        ("compile net.onnx --target x86 --cpu cortex-a53", "target x86 has no CPU 'cortex-a53'"),
        ("compile net.onnx --target x86 --cpu pentium3", "not a 64-bit CPU"),
        ("compile net.onnx --precision int4", "--precision"),
        ("run . x.npy", "is not a bundle"),
        ("run BUNDLE absent.npy", "cannot read absent.npy"),
        ("run BUNDLE notes.txt", "not a whole .npy or .npz"),
        ("run BUNDLE cut.npy", "not a whole .npy or .npz"),
        ("run BUNDLE small.npy", "'x' has shape [2], but the model takes [batch, 3, 13, 11]"),
        ("run BUNDLE named.npz", "holds ['image'], but the model's inputs are ['x']"),
        ("run BUNDLE huge.npy", "do not fit float32"),
        ("run BUNDLE x.npy --device phone", "unknown device 'phone'"),
        ("run BUNDLE x.npy --threads 0", "--threads"),
        ("run BUNDLE x.npy -o named.npz", "tropc did not write it"),
        ("run BUNDLE x.npy -o nowhere/out.npz", "cannot write"),
        ("run BUNDLE x.npy -o out.npy", "Use out.npz"),
        ("verify BUNDLE cut.onnx", "truncated"),
        ("audit net.onnx", "is not a bundle"),
    ],
)
def test_refusals_are_short_and_change_nothing(tropc, save, bundle_copy, tmp_path, command, message):
    bundle, x = bundle_copy(), models.normal(1, 3, 13, 11)
    (tmp_path / "cut.onnx").write_bytes(save(models.paper_network(), "net.onnx").read_bytes()[:5000])
    save(models.parse("m (float[2] x) => (float[2] y) { y = Tan (x) }"), "tan.onnx")
    (tmp_path / "notes.txt").write_text("Not a model.\n")
    for name, array in (("x", x), ("small", [1.0, 2.0]), ("huge", x.astype(float) * 1e60)):
        np.save(tmp_path / name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:500])
    np.savez(tmp_path / "named.npz", image=x)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    refusal = tropc(*command.replace("BUNDLE", bundle.name).split(), status=2)
    assert message in refusal
    assert len(refusal.splitlines()) <= 3
    assert files() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_compile_leaves_the_previous_bundle_whole(save, bundle_copy, tmp_path, number):
    bundle, scratch = bundle_copy(), tmp_path / "scratch"
    before = snapshot(bundle)
    scratch.mkdir()
    command = [*TROPC, "compile", save(models.paper_network(), "net.onnx"), "--target", "x86", "-o", bundle]
    process = subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE, text=True
    )
    while not any(scratch.glob("*/*.o")):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert snapshot(bundle) == before
    assert number == signal.SIGKILL or not any(scratch.iterdir())
