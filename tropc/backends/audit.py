"""Read a linked library's machine code, and find every instruction that might multiply."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tropc.backends.binaries import Stretch, read_code
from tropc.backends.instructions import ARCHITECTURES
from tropc.backends.instructions.architecture import Architecture
from tropc.backends.instructions.cortex_m import with_helium
from tropc.errors import TropcError

# This function may make one call through a pointer: into the parallel-for that the caller lends, which runs
# the library's own tasks.
CALLS_PARALLEL_FOR = "tropc_call_parallel_for"
# An fp16 or armv7 bundle asks Linux, once, whether the CPU can run it.
_DETECTORS, _ASKS_THE_SYSTEM = ("tropc_detect_halves", "tropc_detect_neon"), ("svc", "mrs")
_PADDING = {("nop", ""), ("nop.w", ""), ("mov", "r8, r8")}
# The linker moves a load there to avoid an erratum, and then jumps back.
_DETOUR = "__CortexA53843419_"
_ROUTINE = "routine"  # counted among the mnemonics of a function that stands in for a multiply
_CALLS = {"call", "blr", "blx"}


@dataclass
class FunctionAudit:
    """Counts by mnemonic. `unknown` holds whatever could not be shown to be harmless."""

    name: str
    instructions: int = 0
    multiplies: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)
    callees: set[str] = field(default_factory=set)

    @property
    def is_clean(self) -> bool:
        return self.instructions > 0 and not self.multiplies and not self.unknown


@dataclass(frozen=True)
class Audit:
    functions: dict[str, FunctionAudit]

    def multiplying_routines(self, callers: Iterable[str]) -> list[str]:
        """Those that `callers` use in place of an instruction that multiplies or divides."""
        called = {
            callee for name in callers if name in self.functions for callee in self.functions[name].callees
        }
        return sorted(name for name in called if self.functions[name].multiplies[_ROUTINE])

    def is_multiplication_free(self, name: str) -> bool:
        """Whether the function, and everything that it can reach, is there and clean."""
        reached, waiting = set(), [name]
        while waiting:
            if (current := waiting.pop()) not in reached:
                reached.add(current)
                if current not in self.functions or not self.functions[current].is_clean:
                    return False
                waiting += self.functions[current].callees
        return True

    def failures(self, may_multiply: Collection[str], layers: Iterable[Mapping[str, Any]]) -> list[str]:
        """Functions that break a promise: only those in `may_multiply` hold a multiply, and no kernel
        of a multiplication-free layer reaches one."""
        promised = [kernel for layer in layers if layer["multiplication_free"] for kernel in layer["kernels"]]
        unclean = [
            name for name, found in self.functions.items() if name not in may_multiply and not found.is_clean
        ]
        return list(
            dict.fromkeys(unclean + [name for name in promised if not self.is_multiplication_free(name)])
        )

    def explain(self, name: str) -> str:
        if name not in self.functions:
            return f"{name}: missing"
        found = self.functions[name]
        counts = ", ".join(
            f"{times} x {mnemonic}" for mnemonic, times in (found.multiplies + found.unknown).items()
        )
        return f"{name}: {counts or 'calls ' + ', '.join(sorted(found.callees))}"


def _instructions(
    audit: FunctionAudit, stretch: Stretch, architecture: Architecture
) -> Iterator[tuple[str, str]]:
    """Constants are skipped, as long as the code before them cannot run on into them."""
    for number, (address, code) in enumerate(stretch.runs()):
        decoded = list(architecture.decode(code, address))
        yield from decoded
        last = next((each for each in reversed(decoded) if each not in _PADDING), ("", ""))
        # Thumb-1 reaches the far parts of a function by a call, which does not return.
        is_far_jump = last[0] == "bl" and int(last[1].lstrip("#"), 0) in stretch.addresses
        is_safe = is_far_jump or (architecture.leaves and architecture.leaves.fullmatch(" ".join(last)))
        if number < len(stretch.pools) and (code or not number) and not is_safe:
            audit.unknown["constants that may be run"] += 1


def _examine(
    audit: FunctionAudit, stretch: Stretch, architecture: Architecture, entries: dict[int, str]
) -> None:
    may_call_out = stretch.function == CALLS_PARALLEL_FOR
    if architecture.multiplying_functions and architecture.multiplying_functions.fullmatch(audit.name):
        audit.multiplies[_ROUTINE] += 1
    for mnemonic, operands in _instructions(audit, stretch, architecture):
        audit.instructions += 1
        if may_call_out and mnemonic in _CALLS and not operands.lstrip("#")[0].isdigit():
            may_call_out = False
        elif stretch.function in _DETECTORS and mnemonic in _ASKS_THE_SYSTEM:
            continue
        elif not architecture.harmless.fullmatch(mnemonic):
            (audit.multiplies if architecture.multiplying.search(mnemonic) else audit.unknown)[mnemonic] += 1
        elif architecture.branch.fullmatch(mnemonic):
            last = operands.split()[-1].lstrip("#")
            destination = int(last, 0) if last[0].isdigit() and "[" not in operands else -1
            if destination in entries:
                audit.callees.add(entries[destination])
            elif stretch.function.startswith(_DETOUR) and destination >= 0:
                continue
            elif destination not in stretch.addresses or any(destination in pool for pool in stretch.pools):
                audit.unknown[f"{mnemonic} to an unknown place"] += 1


def audit_library(*libraries: bytes) -> Audit:
    """A function that several architectures have is reported once, with all their instructions."""
    functions: dict[str, FunctionAudit] = {}
    for code in (code for library in dict.fromkeys(libraries) for code in read_code(library)):
        stretches = [stretch for stretch in code.stretches if stretch.code]
        if not stretches:
            raise TropcError("it holds no machine code")
        architecture = with_helium(code.listing) if code.listing else ARCHITECTURES[code.architecture]
        entries = {stretch.address: stretch.function for stretch in stretches}
        for stretch in stretches:
            found = functions.setdefault(stretch.function, FunctionAudit(stretch.function))
            _examine(found, stretch, architecture, entries)
    return Audit(functions)
