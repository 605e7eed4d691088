"""Each page's commands and code run in order, from the page's own text, or are listed in NOT_RUN."""

import ast
import inspect
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import typer

import tropc
import tropc.nn
from tests import model_set
from tests.docs import programs, shell
from tests.docs.pages import PAGES, ROOT, Step, steps
from tests.model_set import MIXED
from tests.models import normal, parse
from tests.runtime.devices.conftest import adb, board, keys, sshd  # noqa: F401
from tropc.cli.main import app
from tropc.nn import functional
from tropc.profiling.prices import read_prices

# A pattern for the block or the shell line, and the reason.
NOT_RUN = {
    r"^make (demo|test)\b": "Is this suite, and test_examples.py runs the demo's program",
    r"^pip install '?\.": "Installs packages, as `make check-wheel` does",
    r"^python -m tools\.(paper|showcase|accuracy) ": "Needs a data set; test_paper.py runs it on a small one",
    r"^python -m tools\.gpu_check\.": "Takes minutes and a GPU; test_gpu_check.py emulates a few cases",
    r"^x_gpu = torch\.from_numpy\(x\)\.cuda\(\)": "PyTorch needs a real GPU",
    r"^// app/build\.gradle\.kts": "Needs Gradle and the Android SDK",
    r"^import net\n|DispatchQueue": "Swift, on libraries that only Apple's systems load",
    r"^ONNX ─ import|^ without planes": "A diagram",
    r"^(y|Y|window)\[[^]]*\] = [^\n]* over ": "A formula",
}
SIGNATURES = {
    "CSPNN": tropc.nn.CSPNN,
    "tropical_conv": functional.tropical_conv,
    "tropical_matmul": functional.tropical_matmul,
    "tropc.export": tropc.export,
}
# The bundles that a page takes for granted.
NATIVE, CUDA = partial(MIXED.bundle, "native"), partial(MIXED.bundle, "cuda", cpu="sm_90")
BUNDLES = {
    "docs/bundles.md": {"net": NATIVE},
    "docs/profiling.md": {
        "net": NATIVE,
        "net-fp32": NATIVE,
        "net-int8": partial(model_set.MIXED_INT8.bundle, "native"),
    },
    "docs/cuda-audit.md": {"net": CUDA},
    "docs/cuda-runtime.md": {"net": CUDA},
}


def is_listed(step):
    return any(re.search(pattern, step.text) for pattern in NOT_RUN)


def readers_names(page):
    """What the Python blocks take for granted."""
    images = torch.rand(200, *(1, 8, 8) if page == "docs/pytorch.md" else (28, 28))
    return {
        "x": MIXED.input,
        "images": images,
        "labels": torch.arange(200) % 10,
        "test_images": images[:5],
        "model": torch.nn.Linear(2, 2),
        "old_layer": torch.nn.Conv2d(3, 16, 3),
        "train": lambda model: model(torch.ones(2)).sum().backward(),
    }


def make_readers_files(page):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("mnist", "__pycache__"))
    for name in ("net.onnx", "model.onnx", "bare.onnx"):
        onnx.save(model_set.MODELS["mixed"](), name)
    np.save("samples.npy", MIXED.input)
    for name, bundle in BUNDLES.get(page, {}).items():
        Path(name).symlink_to(bundle())


def check_signatures(block):
    for name, parameters in re.findall(r"^([\w.]+)\((.*?)\) *(?:#.*)?$", block, re.MULTILINE | re.DOTALL):
        written = ast.parse(f"def f({parameters}): ...").body[0].args
        actual = inspect.signature(SIGNATURES[name]).parameters
        assert [each.arg for each in written.args + written.kwonlyargs] == list(actual)


def check_synopsis(block):
    """It names each option of its command, and no other."""
    command = typer.main.get_command(app).commands[block.split()[1]]
    options = {name: each.name for each in command.params for name in each.opts + each.secondary_opts}
    written = {options[name] for name in re.findall(r"(?<![\w-])--?[a-z][\w-]*", block)}
    assert written | {"json"} == {option for name, option in options.items() if name.startswith("-")}


def check_prices(block):
    Path("prices.toml").write_text(block)
    read_prices("prices.toml")


def check_tuning_file(block):
    """The layer that it describes follows it."""
    product = """m (float[64,128] x) => (float[64,96] y) {
        [product] y = ai.tropc.TropicalMatMul <reduce="max"> (x, w)
    }"""
    onnx.save(parse(product, w=normal(128, 96)), "product.onnx")
    Path("product.tropc-tuning.json").write_text(block)
    assert tropc.compile("product.onnx", "arm").tuning["layers"] == ["product"]


def run_python(block, names):
    if block.startswith(tuple(f"{name}(" for name in SIGNATURES)):
        check_signatures(block)
    elif "tropc-runtime.zip" in block:
        programs.python_on_a_board(block)
    else:
        exec(block, names)


def run_steps(steps, names, fixture):
    runners = {
        "sh": partial(shell.run, fixture=fixture),
        "python": partial(run_python, names=names),
        "c": programs.c,
        "cmake": programs.cmake,
        "js": programs.javascript,
        "kotlin": programs.kotlin,
        "synopsis": check_synopsis,
        "toml": check_prices,
        "json": check_tuning_file,
    }
    for step in (step for step in steps if not is_listed(step)):
        print(f"Running:\n{step.text}")
        assert step.language in runners, "Give this block a runner, or a reason in NOT_RUN."
        runners[step.language](step.text)


@pytest.mark.parametrize("page", [page for page in PAGES if not all(map(is_listed, steps(page)))])
def test_a_pages_blocks_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    make_readers_files(page)
    run_steps(steps(page), readers_names(page), request.getfixturevalue)


@pytest.mark.parametrize("step", [Step("rust", "fn main() {}\n"), Step("sh", "true")])
def test_a_block_that_is_neither_run_nor_listed_fails(step):
    with pytest.raises(AssertionError, match="NOT_RUN"):
        run_steps([step], {}, None)


@pytest.mark.parametrize("pattern", NOT_RUN)
def test_what_is_listed_is_still_on_a_page(pattern):
    assert any(re.search(pattern, step.text) for page in PAGES for step in steps(page))
