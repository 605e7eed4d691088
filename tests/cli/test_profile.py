"""`tropc profile`, and the other commands on a CUDA bundle."""

import csv

import numpy as np
import pytest

from tests import models
from tests.cli.test_commands import tropc  # noqa: F401
from tests.runtime.cuda_bundles import with_stand_in
from tropc.runtime import host, load

# ruff: noqa: F811


@pytest.fixture(scope="module")
def cuda(tropical_file):
    from tropc import compile

    compile(tropical_file, "cuda", cpu="sm_90", output=tropical_file.parent / "profiled")
    return tropical_file.parent / "profiled"


def test_a_cpu_gets_the_whole_models_time_and_an_emulator_none(tropc, bundles, cuda):
    foreign = bundles["x86" if host.runs("aarch64", "neon") else "arm"]
    local, emulated = tropc("profile", bundles["native"], foreign, "--batch", 2, "--json")["bundles"]
    assert (local["device"], local["batch"], local["energy"]) == ("local", 2, None)
    assert 0 < local["time"]["median_seconds"] <= local["time"]["p99_seconds"]
    assert (emulated["device"], emulated["time"]) == ("emulator", None)
    printed = tropc("profile", cuda, "--device", "emulator")
    assert "No time or energy" in printed
    assert "median" not in printed


def test_a_gpu_gets_every_kernel_and_layer_and_the_reason_for_no_energy(tropc, cuda, tmp_path):
    environment = with_stand_in(cuda, tmp_path)
    (report,) = tropc("profile", cuda, "--json", **environment)["bundles"]
    layers = [layer for layer in load(cuda, device="emulator").manifest.layers if layer["kernels"]]
    named = {layer["name"]: layer["kernels"] for layer in layers}
    assert (report["gpu"], report["image"], report["energy"]) == ("Emulated sm_90", "sm_90", None)
    assert [layer["name"] for layer in report["layers"] if layer["op"] != "copy"] == list(named)
    assert all(k["name"] in named[k["layer"]] for k in report["kernels"] if k["layer"] != "(outputs)")
    printed = tropc("profile", cuda, "--batch", 3, **environment)
    for expected in (
        "batch 3 on Emulated sm_90",
        "net_kernel",
        "Whole model: median",
        "No measured energy: NVML",
    ):
        assert expected in printed


def test_the_command_writes_both_files_and_inspect_estimates_the_same(tropc, bundles, tmp_path):
    options = ("--device", "emulator", "--details", "--html", "page.html", "--csv", "rows.csv")
    printed = tropc("profile", bundles["arm"], *options)
    assert all(title in printed for title in ("each layer by type", "Executed instructions", "Lanes"))
    assert "ordinary network" in (tmp_path / "page.html").read_text()
    *_, model, _ = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    inspected = tropc("inspect", bundles["arm"], "--json")["estimated_energy"]["7 nm"]["compiled"]
    assert float(model["estimated_energy.7 nm.compiled.joules"]) == pytest.approx(inspected["joules"])


def test_wrong_options_are_refused(tropc, bundles, build):
    assert "--batch must be 1 or more" in tropc("profile", bundles["native"], "--batch", 0, status=2)
    assert "do not fit" in tropc("profile", bundles["native"], "--batch", 10**17, status=2)
    fixed = build(models.parse("m (float[2] x) => (float[2] y) { y = Neg (x) }"))
    assert "fixed batch" in tropc("profile", fixed, "--batch", 2, status=2)
    assert "is not a bundle" in tropc("profile", bundles["native"], "absent", status=2)


def test_run_and_verify_take_a_cuda_bundle(tropc, cuda, bundles, tropical_file, tmp_path):
    x = models.normal(3, 3, 13, 11)
    np.save(tmp_path / "x.npy", x)
    ran = tropc("run", cuda, "x.npy", "--json", **with_stand_in(cuda, tmp_path))
    assert ran["device"] == "local"
    np.testing.assert_allclose(ran["outputs"][0]["values"], load(bundles["native"])(x), rtol=1e-5)
    assert "on device emulator match" in tropc("verify", cuda, tropical_file, "--device", "emulator")
