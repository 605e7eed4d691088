"""Link a Cortex-M bundle into firmware with arm-none-eabi-gcc, and run it on a board of qemu-system-arm."""

import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tropc.runtime.manifest import read_manifest

PROGRAMS = COMPILER, EMULATOR = "arm-none-eabi-gcc", "qemu-system-arm"
_HERE = Path(__file__).parent
_REPORT = struct.Struct("<5I")


@dataclass(frozen=True)
class Board:
    machine: tuple[str, ...]
    flash: int = 0
    ram: int = 0x20000000


_MORE_MEMORY = [f"nrf51-soc.{memory}-size={2 << 20}" for memory in ("flash", "sram")]
BOARDS = {
    "cortex-m0": Board(("microbit", "-global", _MORE_MEMORY[0], "-global", _MORE_MEMORY[1])),
    "cortex-m3": Board(("mps2-an385",)),
    "cortex-m4": Board(("mps2-an386",)),
    "cortex-m7": Board(("mps2-an500",)),
    "cortex-m33": Board(("mps2-an505",), flash=0x10000000, ram=0x38000000),
    "cortex-m55": Board(("mps3-an547",), ram=0x21000000),
}


@dataclass(frozen=True)
class Run:
    """`instructions` are counted by the board's timer, to within about 100."""

    status: int
    outputs: list[np.ndarray]
    stack_bytes: int
    instructions: int


def _link(bundle: Path, core: str, image: Path, options: Sequence[str]) -> None:
    """Any warning of the compiler or the linker is an error."""
    board = BOARDS[core]
    command = [
        *(COMPILER, f"-mcpu={core}", "-mthumb", "-O1", "-Wall", "-Werror", "-ffreestanding", "-nostdlib"),
        *options,
        f"-Wl,--gc-sections,--fatal-warnings,--defsym=flash={board.flash},--defsym=ram={board.ram}",
        *("-T", _HERE / "firmware.ld", "-I", bundle, _HERE / "firmware.c"),
        *(bundle / "libnet.a", "-lgcc", "-o", image),
    ]
    subprocess.run(list(map(str, command)), check=True)


def boot(image: Path, core: str) -> None:
    """The firmware reaches the files beside it, and ends the run, through semihosting."""
    command = [EMULATOR, "-M", *BOARDS[core].machine, "-kernel", image.name, "-icount", "0"]
    quiet = ["-semihosting", "-display", "none", "-serial", "none", "-monitor", "none"]
    subprocess.run([*command, *quiet], cwd=image.parent, check=True, timeout=300)


def run(bundle: Path, core: str, inputs: Sequence[np.ndarray], options: Sequence[str] = ()) -> Run:
    """`options` go to the compiler of the firmware. A fault, as of an unaligned access, raises an error."""
    manifest = read_manifest(bundle)
    pairs = zip(manifest.inputs, inputs, strict=True)
    batch = next((len(array) // tensor.shape[0] for tensor, array in pairs if tensor.batched), 1)
    with tempfile.TemporaryDirectory(prefix="tropc-") as work:
        folder = Path(work)
        _link(bundle, core, folder / "firmware.elf", options)
        (folder / "in").write_bytes(struct.pack("<I", batch) + b"".join(array.tobytes() for array in inputs))
        boot(folder / "firmware.elf", core)
        written = (folder / "out").read_bytes()
    status, stack_bytes, ticks, yardstick_ticks, yardstick = _REPORT.unpack_from(written)
    outputs, start = [], _REPORT.size
    for tensor in manifest.outputs:
        content, start = written[start : start + tensor.bytes_at(batch)], start + tensor.bytes_at(batch)
        outputs.append(np.frombuffer(content, tensor.dtype).reshape(tensor.shape_at(batch)))
    return Run(status, outputs, stack_bytes, round(ticks * yardstick / yardstick_ticks))
