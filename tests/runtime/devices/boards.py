"""This machine, dressed up as a device: its own programs, folders and shell."""

import os
import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path

from tests.conftest import require

_CHMOD, _UNAME = shutil.which("chmod"), shutil.which("uname")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Board:
    def __init__(self, folder):
        self.folder, self.bin, self.tmp = folder, folder / "bin", folder / "t m'p$(x)"
        self.bin.mkdir(parents=True)
        self.tmp.mkdir()
        self.environment = {"PATH": f"{self.bin}:{os.environ['PATH']}", "TMPDIR": str(self.tmp)}

    def program(self, name, script):
        (self.bin / name).unlink(missing_ok=True)
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def call_itself(self, machine, system="Linux"):
        self.program("uname", f'case $1 in -m) echo {machine};; -s) echo {system};; *) {_UNAME} "$@";; esac')

    def emulate(self, machine, qemu, cpu):
        """What is made executable starts in QEMU, as it would with binfmt_misc."""
        self.call_itself(machine)
        program = shlex.quote(str(self.folder / "program"))
        start = shlex.quote(f'#!/bin/sh\nexec {require(qemu)} -cpu {cpu} -0 "$0" {program} "$@"')
        self.program("chmod", f'mv "$2" {program} && echo {start} >"$2" && {_CHMOD} "$1" "$2" {program}')

    def forbid_programs_in(self, pattern):
        """They fail to start with the error of a noexec mount, which only root could make."""
        self.program("chmod", f'case $2 in {pattern}) ;; *) {_CHMOD} "$@";; esac')

    def use_only(self, shell, tools):
        """`tools` is one program that stands for many, as on small Linux systems and on Android."""
        (self.bin / "sh").symlink_to(require(shell))
        for name in ("chmod", "printf", "rm", "uname"):
            (self.bin / name).symlink_to(require(tools))
        self.environment["PATH"] = str(self.bin)

    def obey_permissions(self):
        if os.geteuid() == 0:
            dropped = "-dac_override,-dac_read_search"
            self.program("sh", f'exec {require("setpriv")} --bounding-set={dropped} /bin/sh "$@"')

    def runners(self):
        """The state of each, by its process."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cmdline").read_bytes().startswith(bytes(self.tmp)):
                    found[int(process.name)] = (process / "stat").read_text().rpartition(") ")[2][:1]
        return found

    def is_working(self):
        return "R" in self.runners().values()

    def assert_clean(self):
        eventually(lambda: not self.runners())
        assert not list(self.tmp.iterdir())
