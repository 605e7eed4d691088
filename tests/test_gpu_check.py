"""The GPU check's two steps, as far as they run without a GPU."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.formulas import tropical_conv, tropical_matmul
from tests.models import normal
from tools.benchmark.workloads import KINDS, MaxPlusProduct, TropicalConv
from tools.gpu_check import build, sanitizer, torch_forms
from tools.gpu_check.cases import Expected
from tools.gpu_check.contenders import Measurement
from tools.gpu_check.limit_files import DESCRIPTIONS
from tools.gpu_check.report import Report
from tools.gpu_check.workers import JobError, Worker

CASES = ["L5", "batched-convs0", "gather"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-check")
    assert build.main([str(folder), "--only", *CASES, "--jobs", "1"]) == 0
    return folder


def test_a_wrong_result_fails_its_case_alone_and_no_compiler_is_needed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    arrays = dict(np.load(copy / "L5/arrays.npz"))
    arrays["constant0"][3, 2] += 0.01
    np.savez(copy / "L5/arrays.npz", **arrays)
    for package in ("onnx", "onnxruntime", "tvm"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    results = tmp_path / "new folder/results.json"
    options = ["--device", "emulator", "--json", results]
    result = subprocess.run(
        [sys.executable, "-m", "tools.gpu_check.run", copy, *options],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "2 of 3 checks passed" in result.stdout, result.stdout + result.stderr
    (failed,) = (c for c in json.loads(results.read_text())["checks"] if c["problems"])
    assert failed["name"] == "verify L5" and "100 of 1600 values are wrong" in failed["problems"][0]


def test_every_limit_has_kernels_that_do_nothing_else(folder):
    kernels = json.loads((folder / DESCRIPTIONS).read_text())
    assert {kernel["kind"] for kernel in kernels} == {"fp32", "int32", "int16"}


@pytest.fixture
def sanitizer_script(tmp_path, monkeypatch):
    """Makes a shell script stand for compute-sanitizer."""

    def install(script):
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def test_the_sanitized_program_runs_its_cases_from_the_smallest(folder, sanitizer_script, monkeypatch):
    skip_options = f'while [ "$1" != "{sys.executable}" ]; do shift; done'
    sanitizer_script(f"{skip_options}\n\"$@\" && echo '========= ERROR SUMMARY: 0 errors'")
    monkeypatch.chdir(Path(__file__).parents[1])
    result = sanitizer.sanitize("memcheck", [folder / "L5", folder / "gather"], "emulator", 600)
    assert result.ran == ["gather", "L5 at 1", "L5 at 3", "L5 at 13", "L5 at 64"]
    assert not result.problems


@pytest.mark.parametrize(
    ("ending", "passes"),
    [
        ("echo '========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)'", True),
        ("echo '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)'", False),
        ("echo '========= ERROR SUMMARY: 10 errors'; exit 1", False),
    ],
)
def test_the_sanitizers_verdict_is_read(sanitizer_script, ending, passes):
    sanitizer_script(f"echo running gather; {ending}")
    assert (not sanitizer.sanitize("racecheck", [], "emulator", 600).problems) == passes


@pytest.mark.parametrize(
    "layer", [*(TropicalConv(*kind, 4, (3, 3), padding=1) for kind in KINDS), MaxPlusProduct(5)]
)
def test_every_form_for_torch_compile_is_the_formula(layer):
    x = normal(2, 6, 5, 6) if isinstance(layer, TropicalConv) else normal(7, 48)
    w = normal(*layer.weight_shape(x.shape))
    if isinstance(layer, TropicalConv):
        want = tropical_conv(x, w, window=layer.window, channel=layer.channel, pads=[1] * 4)
    else:
        want = tropical_matmul(x, w, "max")
    for form in torch_forms.form_names(layer):
        compute = torch_forms.written_as(form, layer, *map(torch.from_numpy, (x, w)), lambda eager, *_: eager)
        assert Expected(want, atol=1e-5).mismatch(compute().numpy()) is None


def test_a_worker_outlives_a_crash():
    worker = Worker()
    with pytest.raises(JobError, match="died with status 3"):
        worker.run(partial(os._exit, 3), 60)
    assert worker.run(partial(partial, pow, 2, 5), 60) is None
    assert worker.run(None, 60) == 32
    worker.close()


def test_the_table_takes_each_peers_fastest_right_form():
    report = Report(None)
    report.card = {"name": "card", "limits": {"fp32": 4096**3 / 0.004}, "copy_bytes_per_second": 1e12}
    report.measurements = [
        Measurement("MM4096", 1, "tropc", "sm_90", 0.005, None),
        Measurement("MM4096", 1, "Triton", "slow", 0.02, None),
        Measurement("MM4096", 1, "Triton", "fast", 0.01, None),
        Measurement("MM4096", 1, "Triton", "wrong", 0.001, "1 of 2 values are wrong"),
    ]
    assert list(report.summary())[-2].split() == [
        "MM4096",
        "1",
        "5000.0",
        "13.74",
        "80.0%",
        "2.00x",
        "10000.0",
    ]
