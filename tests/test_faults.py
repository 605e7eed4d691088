"""Awkward paths, full disks and rival compiles lose nothing."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import tropc
from tests import model_set
from tests.test_publishing import snapshot
from tropc import compiler
from tropc.files import replacing
from tropc.inspection import audit_bundle
from tropc.runtime import load

AWKWARD = "-é ü 'a\" $(b) `c` #模型 @d,e;f"
# The temporary folder fills up at a later step each time.
ON_A_SMALL_DISK = """
import os, subprocess, sys, tempfile
sys.modules["torch"] = None
import tropc
model, bundle, disk = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
hook, tempfile.tempdir = sys.excepthook, disk
for kilobytes in (4, 16, 48, 80, 112, 144):
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
    try:
        tropc.compile(model, output=bundle, name="net")
    except tropc.TropcError as error:
        print(repr(str(error)))
    assert not os.listdir(disk)
assert sys.excepthook is hook
"""


@pytest.mark.parametrize("target", ["native", "ios", "wasm"])
def test_every_path_may_hold_spaces_quotes_and_any_letter(tmp_path, monkeypatch, target):
    case, folder = model_set.TROPICAL, tmp_path / AWKWARD
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    model = shutil.copy(case.file, folder / f"{AWKWARD}.onnx")
    tropc.compile(model, target, output=folder / AWKWARD)
    case.check(load(folder / AWKWARD)(case.input))
    assert audit_bundle(folder / AWKWARD)["passed"]


def test_a_full_temporary_folder_is_named_and_leaves_the_old_bundle(bundle_copy, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this system lets no test mount a small disk of its own")
    bundle, disk = bundle_copy(), tmp_path / "disk"
    before = snapshot(bundle)
    disk.mkdir()
    command = [*private, sys.executable, "-c", ON_A_SMALL_DISK, model_set.TROPICAL.file, bundle, disk]
    refusals = subprocess.check_output(command, text=True).splitlines()
    assert len(refusals) == 6
    assert all("No space left" in refusal for refusal in refusals), refusals
    assert snapshot(bundle) == before


def test_two_compiles_into_one_folder_leave_one_whole_bundle(tmp_path):
    cases = {"tropical": model_set.TROPICAL, "product": model_set.CSPNN}
    built = {key: case.bundle("native") for key, case in cases.items()}

    def publish_often(key):
        for _ in range(20):
            compiler.publish(built[key], list(snapshot(built[key])), tmp_path / "net")

    with ThreadPoolExecutor() as pool:
        list(pool.map(publish_often, cases))
    assert snapshot(tmp_path / "net") in map(snapshot, built.values())


def test_a_replaced_file_keeps_its_links_and_its_privacy(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.touch(0o600)
    link.symlink_to(file.name)
    with replacing(link) as staged:
        staged.write_text("new")
    assert link.is_symlink() and file.read_text() == "new" and file.stat().st_mode & 0o777 == 0o600
    with replacing(link, inherit=False) as staged:
        staged.write_text("newer")
    assert not link.is_symlink() and file.read_text() == "new"
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="a device"), replacing(pipe):
        pass


def test_a_bad_destination_is_refused_before_the_model_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tropc.TropcError, match="is not a folder"):
        tropc.compile(tmp_path / "absent.onnx", output=tmp_path / "file")


def test_running_out_of_memory_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "build_for_cpu", lambda *_: bytearray(2**62))
    with pytest.raises(tropc.TropcError, match="ran out of memory"):
        tropc.compile(model_set.TROPICAL.file, output=tmp_path / "net")
