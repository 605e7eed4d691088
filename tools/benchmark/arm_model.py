"""Model the inner loops of an ARM bundle with llvm-mca. Nothing here runs on an ARM processor."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

# A vector add and a min or max each cycle on two pipes. The in-order cores have half that, in 64-bit halves.
CYCLES_PER_OPERATION = {"neoverse-n1": 0.5, "cortex-a55": 1.0}
_ITERATIONS = 200
_ARITHMETIC = re.compile(r"f(add|max|min)\s+v")


def _inner_loops(library: Path) -> Iterator[list[str]]:
    listing = subprocess.check_output(["llvm-objdump-19", "-d", "--no-show-raw-insn", library], text=True)
    code = {
        int(address, 16): text
        for address, text in re.findall(r"^\s*([0-9a-f]+):\s+(.*)$", listing, re.MULTILINE)
    }
    last_branch = 0
    for address, text in code.items():
        if branch := re.match(r"(?:b\.\w+|[ct]bn?z)\s.*?0x([0-9a-f]+)", text):
            start = int(branch[1], 16)
            if last_branch < start < address:
                yield [*(code[at] for at in range(start, address, 4)), "b.ne ."]
            last_branch = address


def _share_of_limit(loop: list[str], cpu: str) -> float:
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report)
    operations = sum(bool(_ARITHMETIC.match(line)) for line in loop)
    return operations * CYCLES_PER_OPERATION[cpu] * _ITERATIONS / int(cycles)


def modelled_shares(library: Path, cpu: str) -> list[float]:
    """The share of the add+max limit in each innermost loop that holds a vector min or max."""
    loops = [
        loop for loop in _inner_loops(library) if any(re.match(r"f(max|min)\s+v", line) for line in loop)
    ]
    if not loops:
        raise ValueError(f"{library} has no tropical inner loop")
    return [_share_of_limit(loop, cpu) for loop in loops]
