"""Read a linked library's machine code, and find every instruction that might multiply."""

import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import capstone
from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from tropc.backends.instructions import ARCHITECTURES, Architecture
from tropc.errors import TropcError

BETWEEN_FUNCTIONS = "(between functions)"
_ELF_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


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


def symbols_of(elf: ELFFile, kind: str) -> list[Any]:
    table = elf.get_section_by_name(".symtab")
    if table is None:
        raise TropcError("its symbols were stripped")
    return [symbol for symbol in table.iter_symbols() if symbol["st_info"]["type"] == kind]


def _stretches(elf: ELFFile) -> Iterator[tuple[str, int, bytes]]:
    """(function, address, code) for every executable byte."""
    functions = sorted((s["st_value"], s["st_size"], s.name) for s in symbols_of(elf, "STT_FUNC"))
    for section in elf.iter_sections():
        if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
            code, base, done = section.data(), section["sh_addr"], 0
            for address, size, name in functions:
                if base <= address < base + len(code):
                    yield BETWEEN_FUNCTIONS, base + done, code[done : address - base]
                    done = address - base + size
                    yield name, address, code[address - base : done]
            yield BETWEEN_FUNCTIONS, base + done, code[done:]


def _examine(
    audit: FunctionAudit, address: int, code: bytes, architecture: Architecture, entries: dict[int, str]
) -> None:
    decoder = capstone.Cs(*architecture.decoder)
    decoder.skipdata = True  # bytes that do not decode come back as ".byte", which is on no list
    for _, _, mnemonic, operands in decoder.disasm_lite(code, address):
        audit.instructions += 1
        if not architecture.harmless.fullmatch(mnemonic):
            (audit.multiplies if architecture.multiplying.search(mnemonic) else audit.unknown)[mnemonic] += 1
        elif architecture.branch.fullmatch(mnemonic):
            last = operands.split()[-1].lstrip("#")
            destination = int(last, 0) if last[0].isdigit() and "[" not in operands else -1
            if destination in entries:
                audit.callees.add(entries[destination])
            elif not address <= destination < address + len(code):
                audit.unknown[f"{mnemonic} to an unknown place"] += 1


def audit_library(library: bytes) -> Audit:
    try:
        elf = ELFFile(io.BytesIO(library))
        architecture = ARCHITECTURES[_ELF_MACHINES[elf["e_machine"]]]
        stretches = [stretch for stretch in _stretches(elf) if stretch[2]]
    except (ELFError, KeyError) as error:
        raise TropcError(f"it is not a library that tropc wrote ({error})") from error
    if not stretches:
        raise TropcError("it holds no machine code")
    entries = {address: name for name, address, _ in stretches}
    functions: dict[str, FunctionAudit] = {}
    for name, address, code in stretches:
        _examine(functions.setdefault(name, FunctionAudit(name)), address, code, architecture, entries)
    return Audit(functions)
