"""Build the runner for an architecture, and start it on a device."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tropc.runtime.devices.connection import Connection, DeviceError
from tropc.runtime.toolchain import C_SOURCES, compile_c, stub_library, zig


@dataclass(frozen=True)
class Architecture:
    """`kernels` are the answers of `uname -m` under which its programs may start, the usual ones first.

    `companion_sets` are its instruction sets in an Android bundle, whose manifest lists only the first ABI's.
    `loader` is glibc's, on the architectures that have NVIDIA GPUs.
    """

    target: str
    triple: str
    kernels: tuple[str, ...]
    companion_sets: tuple[str, ...]
    loader: str = ""


# By ELF's name. A 64-bit ARM kernel calls itself armv8l to a 32-bit shell.
ARCHITECTURES = {
    "EM_X86_64": Architecture(
        "x86", "x86_64-linux-gnu", ("x86_64",), ("avx2", "sse2"), "/lib64/ld-linux-x86-64.so.2"
    ),
    "EM_AARCH64": Architecture(
        "arm", "aarch64-linux-gnu", ("aarch64", "armv8l"), ("neon",), "/lib/ld-linux-aarch64.so.1"
    ),
    "EM_ARM": Architecture("armv7", "arm-linux-gnueabihf", ("armv7l", "armv8l", "aarch64"), ("neon32",)),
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
    "noexec": "every folder that can be written to is mounted noexec, or it runs no {} programs",
}


@cache
def build_runner(architecture: Architecture, hosted: bool) -> bytes:
    """Static, unless `hosted` by the device's glibc. With no C library to build, it takes under a second."""
    with tempfile.TemporaryDirectory(prefix="tropc-") as name:
        folder = Path(name)
        compile_c(folder, str(C_SOURCES / "runner" / "runner.c"), "runner.o", architecture.triple)
        compile_c(folder, str(C_SOURCES / "tropc_pool.c"), "pool.o", architecture.triple)
        linking = ["-static"]
        if hosted:
            stub = stub_library(folder, architecture.kernels[0], "libdl.so.2", ["dlsym"])
            linking = ["-pie", "--dynamic-linker", architecture.loader, stub]
        options = ["-s", "-z", "max-page-size=65536", "-z", "noexecstack"]
        zig("ld.lld", *options, "runner.o", "pool.o", *linking, "-o", "runner", folder=folder)
        return (folder / "runner").read_bytes()


def start_runner(connection: Connection, architecture: Architecture, hosted: bool) -> None:
    """The program travels as printf's escapes, since no tool reads an exact count of bytes on every shell."""
    image = "".join(f"\\{byte:03o}" for byte in build_runner(architecture, hosted))
    (outcome,) = connection.ask(_START.format(image=image, folders=" ".join(FOLDERS), mark=connection.mark))
    if outcome in _OBSTACLES:
        kind = f"{architecture.target}{' glibc' * hosted}"
        raise DeviceError(
            f"{connection.name}: cannot start the runner: {_OBSTACLES[outcome].format(kind)}. "
            "Set TMPDIR on the device to a folder that allows programs."
        )
