"""Build the runner for an architecture, and start it on a device."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tropc.runtime.devices.connection import Connection, DeviceError
from tropc.runtime.toolchain import C_SOURCES, compile_c, zig


@dataclass(frozen=True)
class Architecture:
    """`kernels` are the answers of `uname -m` under which its programs may start, the usual ones first."""

    target: str
    triple: str
    kernels: tuple[str, ...]


# By ELF's name. A 64-bit ARM kernel calls itself armv8l to a 32-bit shell.
ARCHITECTURES = {
    "EM_X86_64": Architecture("x86", "x86_64-linux-none", ("x86_64",)),
    "EM_AARCH64": Architecture("arm", "aarch64-linux-none", ("aarch64", "armv8l")),
    "EM_ARM": Architecture("armv7", "arm-linux-eabihf", ("armv7l", "armv8l", "aarch64")),
}
FOLDERS = ('"$TMPDIR"', "/data/local/tmp", "/tmp", "/var/tmp", "/dev/shm", '"$XDG_RUNTIME_DIR"', '"$HOME"')

# One compound command, so that the shell has read it all before the runner takes over its input. The runner
# removes its own file as it starts. Only a start shows whether a folder is mounted noexec.
_START = """{{
image='{image}'; file=; why=nowhere
trap 'rm -f -- "$file"' EXIT
trap 'exit 1' HUP INT TERM PIPE
umask 077; set -C
for folder in {folders}; do
  case $folder in /*) file=$folder/{mark} ;; *) continue ;; esac
  if (printf "$image" >"$file" && chmod 700 "$file") 2>/dev/null; then
    why=noexec
    if "$file" 2>/dev/null; then
      echo {mark} started
      "$file" "$(command -v sh)"
      exit
    fi
  fi
  rm -f -- "$file" 2>/dev/null
done
echo {mark} $why
exit
}}"""
_OBSTACLES = {
    "nowhere": "no folder there can be written to",
    "noexec": "every folder that can be written to is mounted noexec, or its kernel runs no {} programs",
}


@cache
def build_runner(architecture: Architecture) -> bytes:
    """With no C library to build, it takes a fraction of a second."""
    with tempfile.TemporaryDirectory(prefix="tropc-") as name:
        folder = Path(name)
        compile_c(folder, str(C_SOURCES / "runner" / "runner.c"), "runner.o", architecture.triple)
        zig("ld.lld", "-static", "-s", "-z", "max-page-size=65536", "runner.o", "-o", "runner", folder=folder)
        return (folder / "runner").read_bytes()


def start_runner(connection: Connection, architecture: Architecture) -> None:
    """The program travels as printf's escapes, since no tool reads an exact count of bytes on every shell."""
    image = "".join(f"\\{byte:03o}" for byte in build_runner(architecture))
    (outcome,) = connection.ask(_START.format(image=image, folders=" ".join(FOLDERS), mark=connection.mark))
    if outcome in _OBSTACLES:
        raise DeviceError(
            f"{connection.name}: cannot start the runner: {_OBSTACLES[outcome].format(architecture.target)}. "
            "Set TMPDIR on the device to a folder that allows programs."
        )
