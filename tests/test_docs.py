"""The commands and code of the README and the docs run as written, page by page, and their links hold."""

import ast
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tropc
import tropc.nn
from tests import model_set
from tests.conftest import require
from tropc.cli.main import app
from tropc.nn import functional
from tropc.profiling.prices import read_prices

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# What installs, trains for minutes, serves for ever, or needs another machine or the reader's own files.
NOT_RUN = re.compile(r"^(make|pip|python -m|emcc|arm-none-eabi-gcc)\b|(ssh|adb)://|--tune|\.cuda\(\)")
SIGNATURES = {
    "CSPNN": tropc.nn.CSPNN,
    "tropical_conv": functional.tropical_conv,
    "tropical_matmul": functional.tropical_matmul,
    "tropc.export": tropc.export,
}
# The bundles that a page takes for granted.
BUNDLES = {
    "profiling.md": {
        "net": lambda: model_set.MIXED.bundle("native"),
        "net-fp32": lambda: model_set.MIXED.bundle("native"),
        "net-int8": lambda: model_set.MIXED_INT8.bundle("native"),
    },
    "cuda-audit.md": {"net": lambda: model_set.MIXED.bundle("cuda", cpu="sm_90")},
    "cuda-runtime.md": {"net": lambda: model_set.MIXED.bundle("cuda", cpu="sm_90")},
}


def readers_names(page):
    """What the Python blocks take for granted."""
    images, labels = torch.rand(200, *(1, 8, 8) if page == "pytorch.md" else (28, 28)), torch.arange(200) % 10
    return {
        "image": model_set.MIXED.input,
        "images": images,
        "labels": labels,
        "test_images": images[:5],
        "model": torch.nn.Linear(2, 2),
        "old_layer": torch.nn.Conv2d(3, 16, 3),
        "train": lambda model: model(torch.ones(2)).sum().backward(),
    }


def run_commands(block):
    for line in block.splitlines():
        words = shlex.split(line, comments=True)
        if NOT_RUN.search(line):
            if words[0] == "tropc":  # its options must at least exist
                assert app([*words[1:], "--help"], standalone_mode=False) == 0, line
        elif words[0] == "tropc":
            assert not app(words[1:], standalone_mode=False), line
        else:
            if "/" not in words[0]:
                require(words[0])
            subprocess.run(["bash", "-ec", line], check=True)


def check_signatures(block):
    for name, parameters in re.findall(r"^([\w.]+)\((.*?)\) *(?:#.*)?$", block, re.MULTILINE | re.DOTALL):
        written = ast.parse(f"def f({parameters}): ...").body[0].args
        actual = inspect.signature(SIGNATURES[name]).parameters
        assert [each.arg for each in written.args + written.kwonlyargs] == list(actual)


@pytest.mark.parametrize(
    "page", [name for name, path in PAGES.items() if re.search("```(sh|py)", path.read_text())]
)
def test_a_pages_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("examples").mkdir()
    for example in ROOT.glob("examples/*"):
        if example.name != "web":  # the page's bundle is compiled into it
            Path("examples", example.name).symlink_to(example)
    for name in ("net.onnx", "model.onnx", "bare.onnx"):
        onnx.save(model_set.MODELS["mixed"](), name)
    np.save("samples.npy", model_set.MIXED.input)
    for name, bundle in BUNDLES.get(page, {}).items():
        Path(name).symlink_to(bundle())
    names = readers_names(page)
    for language, block in BLOCK.findall(PAGES[page].read_text()):
        if language == "sh":
            run_commands(block)
        elif language == "python" and block.startswith(tuple(f"{name}(" for name in SIGNATURES)):
            check_signatures(block)
        elif language == "python":
            code = compile(block, page, "exec")
            if not NOT_RUN.search(block):
                exec(code, names)
        elif language == "toml":
            Path("prices.toml").write_text(block)
            read_prices("prices.toml")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for link in re.findall(r"\]\(((?!http)[^)]+)\)", BLOCK.sub("", PAGES[page].read_text())):
        file, _, anchor = link.partition("#")
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists(), link
        assert not anchor or anchor in anchors(path), link
