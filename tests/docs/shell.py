"""Run a shell line of the docs, changed only where it names another machine or would take long."""

import platform
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.conftest import require
from tests.docs import programs
from tropc.cli.main import app
from tropc.runtime.manifest import read_manifest

# Any other might install something, or reach another machine.
PROGRAMS = {"arm-none-eabi-gcc", "cmake", "emcc", "java"}
ARM_BOARD = "aarch64", "qemu-aarch64", "cortex-a53"
THIS_MACHINE = {"x86_64": "--target x86 --cpu core2", "aarch64": "--target arm"}


def _on_a_test_server(line, fixture):
    """The device is this machine. It emulates an ARM board, but not for --tune, which refuses that."""
    if "--tune" in line:
        line = line.replace("--target arm", THIS_MACHINE[platform.machine()])
    elif read_manifest(Path("net")).target == "arm":
        fixture("board").emulate(*ARM_BOARD)
    if "adb://" in line:
        fixture("adb")
    return re.sub(r"ssh://\S+", lambda _: fixture("sshd").address, line)


def _tropc(line, fixture):
    if re.search("(ssh|adb)://", line):
        line = _on_a_test_server(line, fixture)
    _, *words = shlex.split(line, comments=True)
    words += ["--seconds", "0.01"] * (words[0] == "profile") + ["--tune-seconds", "0.5"] * ("--tune" in words)
    assert not app(words, standalone_mode=False)


def _serve(line):
    """On a free port, until the page and its bundle have been fetched."""
    _, *words = shlex.split(line, comments=True)
    with subprocess.Popen([sys.executable, "-u", *words, "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            for file in ("", "mnist/mnist.mjs", "mnist/mnist.wasm"):
                fetch(address + file, timeout=30).close()
        finally:
            server.kill()


def _program(line):
    program = line.split()[0]
    if not program.startswith("build/"):
        assert program in PROGRAMS, "Add it to PROGRAMS, or give this line a reason in NOT_RUN."
        require(program)
    subprocess.run(["bash", "-ec", line], check=True)


def run(line, fixture):
    if line.startswith("tropc "):
        _tropc(line, fixture)
    elif line.startswith("python -m http.server "):
        _serve(line)
    elif line.startswith("arm-none-eabi-gcc "):
        _program(line.replace("...", f"{programs.FIRMWARE_OPTIONS} -o app.elf"))
        programs.boot("app.elf")
    else:
        _program(line)
