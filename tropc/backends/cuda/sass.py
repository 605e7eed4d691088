"""Disassemble a cubin with the nvdisasm of the `cuda` extra."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tropc.backends.cuda.nvrtc import packaged_file
from tropc.errors import TropcError

_LINE = re.compile(
    r"^(?:\s*/\*[0-9a-f]+\*/\s*(?:@(?P<guard>\S+)\s+)?(?P<mnemonic>[^\s;]+)(?P<operands>[^;\n]*)"
    r"|(?P<label>\S+):$"
    r"|\s*\.section\s+\.text\.(?P<kernel>[^,\s]+))",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    """`@guard mnemonic operands`, such as `@!P0 IMAD.WIDE R2, R3, 0x4, R4`."""

    guard: str
    mnemonic: str
    operands: str

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]


@dataclass
class Listing:
    """A kernel, followed by its own copy of every function that it calls. Labels index `instructions`."""

    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def parse(text: str) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    listing = Listing()
    for guard, mnemonic, operands, label, kernel in _LINE.findall(text):
        if mnemonic:
            listing.instructions.append(Instruction(guard, mnemonic, operands.strip()))
        elif label:
            listing.labels[label] = len(listing.instructions)
        else:
            listing = listings[kernel] = Listing()
    return listings


def disassemble(cubin: bytes) -> str:
    program = packaged_file("nvidia-cuda-nvdisasm", "nvdisasm")
    with tempfile.TemporaryDirectory(prefix="tropc-") as folder:
        path = Path(folder) / "image.cubin"
        path.write_bytes(cubin)
        result = subprocess.run(
            [program, "--print-code", path], capture_output=True, text=True, errors="replace", check=False
        )
    if result.returncode:
        raise TropcError(f"nvdisasm cannot read its machine code ({' '.join(result.stderr.split())})")
    return result.stdout
