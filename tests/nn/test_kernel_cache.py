import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from tropc.backends.training import kernel
from tropc.ir.training import Variant
from tropc.nn import compiled, kernel_cache
from tropc.nn.functional import tropical_conv

VARIANT = Variant("max", "sum", True, False, False, 2, 4, backward=False, to_input=False)
SCRIPT = """
import os, sys, torch
vars(os).pop("memfd_create", None)  # as in conda-forge's Python
from tropc.nn.functional import tropical_conv
y = tropical_conv(torch.tensor([[1.0, 5.0, 2.0]]), torch.tensor([[[0.0, 1.0]]]))
assert "tvm" not in sys.excepthook.__module__
print(y.tolist(), "tvm" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TROPC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """What has been built so far. A stand-in takes the compiler's place."""
    built = []
    monkeypatch.setattr(kernel, "build", lambda variant, _: built.append(variant) or repr(variant).encode())
    return built


def library():
    return kernel_cache._library(VARIANT, compiled.target())


def test_processes_fill_one_folder_together_and_later_ones_do_not_import_tvm(folder):
    first = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    assert all(process.communicate()[0].startswith("[[1.0, 3.0]]") for process in first)
    assert len(list(folder.iterdir())) == 1
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "[[1.0, 3.0]] False\n"


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda entry: entry[:-5], lambda entry: entry[:-1] + b"?"],
    ids=["empty", "cut short", "one byte"],
)
def test_a_damaged_entry_is_built_again_and_replaced(folder, builds, damage):
    good = library()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert library() == library() == good
    assert len(builds) == 2


def test_another_version_of_the_generator_does_not_use_the_entry(folder, builds, monkeypatch):
    library()
    monkeypatch.setattr(kernel_cache, "_generator", lambda: "another")
    library()
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_only_warns(folder, builds):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="set TROPC_CACHE_DIR"):
        assert library()


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("TROPC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert kernel_cache.folder() == tmp_path / "tropc"


def test_without_a_home_nothing_is_kept_in_the_working_directory(builds, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TROPC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.warns(UserWarning, match="no home folder"):
        assert library()
    assert not list(tmp_path.iterdir())


def test_another_users_entry_is_not_loaded(folder, builds, monkeypatch):
    library()
    (entry,) = folder.iterdir()
    if os.geteuid() == 0:
        os.chown(entry, 1, 1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    library()
    assert len(builds) == 2


def test_only_its_owner_can_change_an_entry(folder, builds):
    umask = os.umask(0)
    try:
        library()
    finally:
        os.umask(umask)
    assert [entry.stat().st_mode & 0o777 for entry in folder.iterdir()] == [0o644]


def test_plain_pytorch_runs_if_a_kernel_cannot_be_loaded(folder, builds, monkeypatch):
    monkeypatch.setattr(kernel_cache, "load", kernel_cache.load.__wrapped__)
    x = torch.tensor([[1.0, 5.0, 2.0]], requires_grad=True)
    with pytest.warns(UserWarning, match="much slower"):
        tropical_conv(x, torch.tensor([[[0.0, 1.0]]])).sum().backward()
    assert x.grad.tolist() == [[1, 0, 1]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_process_forked_during_a_compile_gets_its_kernel(folder, monkeypatch):
    started = threading.Event()
    monkeypatch.setattr(kernel, "build", lambda *_: started.set() or time.sleep(0.3) or b"kernel")
    compiling = threading.Thread(target=library)
    compiling.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=library, daemon=True)
    child.start()
    child.join(20)
    compiling.join()
    assert child.exitcode == 0
