"""A compile replaces its own files, whole or not at all, and nobody else's."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tropc
from tests.models import parse
from tropc import TropcError
from tropc.naming import bundle_name
from tropc.runtime import load
from tropc.runtime.toolchain import C_SOURCES

FILES = {"libnet.so", "libnet.a", "net.h", "example.c", "CMakeLists.txt", "manifest.json"}
FILES |= {"tropc_pool.c", "tropc_pool.h", "libtropc_pool.so", "tropc-runtime.zip"}


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def model(save):
    return save(parse("m (float[2] x) => (float[2] y) { y = Relu (x) }"), "net.onnx")


def test_a_bundle_joins_other_files_and_replaces_an_older_bundle(model, bundle_copy):
    folder = bundle_copy()
    (folder / "main.c").write_text("mine")
    tropc.compile(model, output=folder, name="other")
    assert set(snapshot(folder)) == {name.replace("net", "other") for name in FILES} | {"main.c"}
    assert (folder / "main.c").read_text() == "mine"
    assert load(folder).inputs[0].shape == [2]


@pytest.mark.parametrize("name", sorted(FILES))
def test_a_file_that_tropc_did_not_write_is_never_overwritten(model, tmp_path, name):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / name).write_text("{}")
    with pytest.raises(TropcError, match=f"holds {name}, which tropc did not write"):
        tropc.compile(model, output=tmp_path / "app")
    assert snapshot(tmp_path / "app") == {name: b"{}"}


@pytest.mark.parametrize("name", ["example.c", "CMakeLists.txt", "net.h", "libnet.a"])
def test_an_edited_file_is_never_overwritten(model, bundle_copy, name):
    folder = bundle_copy()
    (folder / name).write_text("my changes")
    before = snapshot(folder)
    with pytest.raises(TropcError, match=name):
        tropc.compile(model, output=folder)
    assert snapshot(folder) == before


def test_a_changed_file_outlives_its_bundle(model, bundle_copy):
    folder = bundle_copy()
    (folder / "libnet.a").write_text("mine")
    tropc.compile(model, output=folder, name="other")
    assert (folder / "libnet.a").read_text() == "mine"


def test_compiling_again_mends_a_damaged_manifest(model, bundle_copy):
    folder = bundle_copy()
    (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace("kernel1", "kernel7")
    )
    with pytest.raises(TropcError, match="Compile the model again"):
        load(folder)
    tropc.compile(model, output=folder)
    assert load(folder).inputs[0].shape == [2]


def test_the_output_cannot_be_a_file(model):
    before = model.read_bytes()
    for output in (model, model / "inside"):
        with pytest.raises(TropcError, match=r"net\.onnx"):
            tropc.compile(model, output=output)
    assert model.read_bytes() == before


@pytest.mark.parametrize("moment", range(2 * len(FILES)))
def test_an_interrupt_at_any_moment_of_the_swap_leaves_the_old_bundle(
    model, bundle_copy, monkeypatch, moment
):
    folder, rename, renames = bundle_copy(), Path.rename, iter(range(99))
    before = snapshot(folder)

    def interrupted_rename(source, destination):
        rename(source, destination)
        if next(renames) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted_rename)
    with pytest.raises(KeyboardInterrupt):
        tropc.compile(model, output=folder)
    assert snapshot(folder) == before


def test_a_full_disk_leaves_the_old_bundle(model, bundle_copy, monkeypatch):
    folder = bundle_copy()
    before = snapshot(folder)
    monkeypatch.setattr(shutil, "copy", lambda source, _: Path("/dev/full").write_bytes(source.read_bytes()))
    with pytest.raises(TropcError, match="No space left"):
        tropc.compile(model, output=folder)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("net", "net"),
        ("mnist-8", "mnist_8"),
        ("1234", "model_1234"),
        ("modèle (2)", "modele_2"),
        ("模型", "model"),
        ("features", "model_features"),
    ],
)
def test_any_file_name_gives_a_usable_bundle_name(stem, name):
    assert bundle_name(None, stem) == name


@pytest.mark.parametrize("name", ["", "../net", "my net", "2net", "stdio", "sem", 5])
def test_an_unusable_name_is_refused(name):
    with pytest.raises(TropcError, match="--name"):
        bundle_name(name, "net")


@pytest.mark.parametrize(
    ("target", "name"),
    [("android", "log"), ("windows", "Aux"), ("windows", "windows"), ("macos", "Time"), ("ios", "System")],
)
def test_a_name_that_the_targets_system_uses_is_refused(tropical_file, tmp_path, target, name):
    with pytest.raises(TropcError, match=f"{target} has a header, library or device of its own named {name}"):
        tropc.compile(tropical_file, target, name=name, output=tmp_path / "net")


@pytest.mark.parametrize(("target", "name"), [("native", "team"), ("ios", "neon"), ("windows", "sse2")])
def test_a_bundle_may_be_named_like_the_compilers_own_files(build, target, name):
    network = load(build(parse("m (float[2] x) => (float[2] y) { y = Neg (x) }"), target, name=name))
    assert network(np.float32([1, -2])).tolist() == [-1, 2]


def test_no_bundles_header_can_hide_one_of_the_runtime():
    headers = {path.stem for path in C_SOURCES.glob("*.h")}
    assert headers and all(bundle_name(None, stem) != stem for stem in headers)
