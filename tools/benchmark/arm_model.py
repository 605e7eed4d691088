"""Model the inner loops of an ARM bundle with llvm-mca. Nothing here runs on an ARM processor."""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark.compiled import compile_workload
from tools.benchmark.workloads import STANDARD
from tools.markdown import print_table

_ITERATIONS = 200
_COMPARISON = re.compile(r"f(max|min)\s+v|v(max|min)\.f32\s+q")
_ADD = re.compile(r"fadd\s+v|vadd\.f32\s+q")
_BRANCH = re.compile(r"(?:b|b\.?(?:eq|ne|hs|lo|mi|pl|hi|ls|ge|lt|gt|le)|[ct]bn?z)\s.*?0x([0-9a-f]+) <")


@dataclass(frozen=True)
class Core:
    """As LLVM models it."""

    name: str
    triple: str = "aarch64"

    def cycles(self, loop: list[str]) -> float:
        command = [
            "llvm-mca-19",
            f"-mtriple={self.triple}",
            f"-mcpu={self.name}",
            "-mattr=+neon",
            "-all-views=false",
            "-summary-view",
        ]
        # The model of a Cortex-A9 lacks the instructions that spill a vector, so their like stand in.
        text = re.sub(r"v(ld|st)mia\s+(\w+), (\{.*\})", r"v\g<1>1.64 \3, [\2]", "\n".join(loop))
        report = subprocess.check_output([*command, f"-iterations={_ITERATIONS}"], input=text, text=True)
        (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report)
        return int(cycles) / _ITERATIONS

    def cycles_per_operation(self) -> float:
        """The add+max limit: a loop of nothing else, in which no instruction waits for another."""
        forms = ("fadd v{}.4s, v0.4s, v1.4s", "fmax v{}.4s, v0.4s, v1.4s")
        if self.triple != "aarch64":
            forms = ("vadd.f32 q{}, q0, q1", "vmax.f32 q{}, q0, q1")
        loop = [forms[number % 2].format(number) for number in range(2, 16)] * 4
        return self.cycles(loop) / len(loop)


A53, A55, N1 = map(Core, ("cortex-a53", "cortex-a55", "neoverse-n1"))
# The cores on which each target and `--cpu` is modelled. llvm-mca has no model of a Cortex-A7 or A8.
MODELLED = {
    ("arm", None): (A53, A55, N1),
    ("android", None): (A53, A55, N1),
    ("arm", "cortex-a53"): (A53,),
    ("arm", "cortex-a55"): (A55,),
    ("armv7", None): (Core("cortex-a9", "armv7"), Core("cortex-a57", "armv7")),
}


def inner_loops(library: Path) -> Iterator[list[str]]:
    """Those that hold a vector min or max and no other loop. A loop may have exits before its end."""
    listing = subprocess.check_output(["llvm-objdump-19", "-d", "--no-show-raw-insn", library], text=True)
    lines = re.findall(r"^\s*([0-9a-f]+):\s+(.*)$", listing, re.MULTILINE)
    code, last_loop_end = {int(address, 16): text for address, text in lines}, 0
    for address, text in code.items():
        if (branch := _BRANCH.match(text)) and (start := int(branch[1], 16)) < address:
            loop = [re.sub(r"0x[0-9a-f]+ <.*", ".", code.get(at, "")) for at in range(start, address + 4, 4)]
            if last_loop_end < start and any(map(_COMPARISON.match, loop)) and any(map(_ADD.match, loop)):
                yield loop
            last_loop_end = address


def modelled_shares(library: Path, core: Core) -> list[float]:
    """The share of the add+max limit in each tropical inner loop."""
    limit = core.cycles_per_operation()
    shares = [
        limit * sum(bool(_ADD.match(line) or _COMPARISON.match(line)) for line in loop) / core.cycles(loop)
        for loop in inner_loops(library)
    ]
    if not shares:
        raise ValueError(f"{library} has no tropical inner loop")
    return shares


def arm_section(_: argparse.Namespace) -> None:
    def span(shares: list[float]) -> str:
        return "-".join(dict.fromkeys(f"{share * 100:.0f}" for share in (min(shares), max(shares)))) + "%"

    rows = []
    for (target, cpu), cores in MODELLED.items():
        with tempfile.TemporaryDirectory() as folder:
            libraries = [
                compile_workload(w, Path(folder, w.name), target, cpu) / "libnet.so" for w in STANDARD
            ]
            bundle = f"`{target} --cpu {cpu}`" if cpu else f"`{target}`"
            rows += [
                [core.name, bundle, *(span(modelled_shares(each, core)) for each in libraries)]
                for core in cores
            ]
    header = ["Core", "Bundle", *(workload.name for workload in STANDARD)]
    print_table("ARM inner loops, modelled", header, sorted(rows, key=lambda row: row[0]))
