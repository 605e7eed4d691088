"""Find the machine code in a linked library, and the function that each byte of it belongs to."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from tropc.backends import wasm_module
from tropc.errors import TropcError
from tropc.runtime import library_images

BETWEEN_FUNCTIONS = "(between functions)"
LISTING_SECTION = ".listing"
_ELF_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
_ARM_FILL = b"\0\xd4"  # what the linker puts between the objects of a 32-bit ARM file


@dataclass(frozen=True)
class Stretch:
    """`pools` are the addresses within it that hold constants."""

    function: str
    address: int
    code: bytes
    pools: tuple[range, ...] = ()

    @property
    def addresses(self) -> range:
        return range(self.address, self.address + len(self.code))

    def runs(self) -> Iterator[tuple[int, bytes]]:
        """The address and code of what lies before each pool, and after the last."""
        ends = [
            self.address,
            *(end for pool in self.pools for end in (pool.start, pool.stop)),
            self.addresses.stop,
        ]
        for start, stop in zip(ends[::2], ends[1::2], strict=True):
            yield start, self.code[start - self.address : stop - self.address]


@dataclass(frozen=True)
class Code:
    """`stretches` cover every executable byte."""

    architecture: str
    stretches: list[Stretch]
    listing: str | None = None  # the assembly that it was made from, if the file keeps that


def symbols_of(elf: ELFFile, kind: str) -> list[Any]:
    table = elf.get_section_by_name(".symtab")
    if table is None:
        raise TropcError("its symbols were stripped")
    return [symbol for symbol in table.iter_symbols() if symbol["st_info"]["type"] == kind]


def stretches_of(base: int, code: bytes, functions: Iterable[tuple[int, int, str]]) -> Iterator[Stretch]:
    """Cut a section at `functions`, each an address, a size and a name."""
    done = 0
    for address, size, name in sorted(functions):
        if base <= address < base + len(code):
            yield Stretch(BETWEEN_FUNCTIONS, base + done, code[done : address - base])
            done = address - base + size
            yield Stretch(name, address, code[address - base : done])
    yield Stretch(BETWEEN_FUNCTIONS, base + done, code[done:])


def _executable(elf: ELFFile, functions: list[tuple[int, int, str]]) -> list[Stretch]:
    return [
        stretch
        for section in elf.iter_sections()
        if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        for stretch in stretches_of(section["sh_addr"], section.data(), functions)
    ]


def _arm32_code(elf: ELFFile, functions: list[tuple[int, int, str]]) -> Code:
    """A function's address is odd if it is Thumb code. A symbol `$d` starts constants, `$a` or `$t` code."""
    encodings = {address & 1 for address, _, _ in functions}
    if len(encodings) > 1:
        raise TropcError("it mixes A32 and Thumb code")
    marks = sorted((s["st_value"], s.name[:2]) for s in symbols_of(elf, "STT_NOTYPE") if s.name[:1] == "$")

    def with_pools(stretch: Stretch) -> Stretch:
        within = [*(mark for mark in marks if mark[0] in stretch.addresses), (stretch.addresses.stop, "")]
        pools = (range(start, stop) for (start, kind), (stop, _) in pairwise(within) if kind == "$d")
        return replace(stretch, pools=tuple(pools))

    stretches = _executable(elf, [(address & ~1, size, name) for address, size, name in functions])
    code = [each for each in stretches if each.function != BETWEEN_FUNCTIONS or each.code.strip(_ARM_FILL)]
    kept = elf.get_section_by_name(LISTING_SECTION)
    listing = kept.data().decode(errors="replace") if kept else None
    return Code("thumb" if 1 in encodings else "armv7", list(map(with_pools, code)), listing)


def _read_elf(library: bytes) -> list[Code]:
    try:
        elf = ELFFile(io.BytesIO(library))
        functions = [(s["st_value"], s["st_size"], s.name) for s in symbols_of(elf, "STT_FUNC")]
        if elf["e_machine"] == "EM_ARM":
            return [_arm32_code(elf, functions)]
        return [Code(_ELF_MACHINES[elf["e_machine"]], _executable(elf, functions))]
    except (ELFError, KeyError) as error:
        raise TropcError(f"it is not a library that tropc wrote ({error})") from error


def _code_of(image: library_images.Image) -> Code:
    """These formats store no sizes, so a function reaches to the next one."""
    stretches: list[Stretch] = []
    for section in (each for each in image.sections if each.executable):
        end = section.address + section.size
        starts = sorted((at, name) for name, at in image.symbols.items() if section.address <= at < end)
        functions = [
            (at, following - at, name) for (at, name), (following, _) in pairwise([*starts, (end, "")])
        ]
        stretches += stretches_of(section.address, section.content, functions)
    return Code(image.architecture, stretches)


def _read_native(library: bytes) -> list[Code]:
    return list(map(_code_of, library_images.read_images(library)))


def _read_wasm(module: bytes) -> list[Code]:
    try:
        functions = wasm_module.functions_of(module)
    except (EOFError, ValueError) as error:
        raise TropcError(f"it is not a module that tropc wrote ({error})") from error
    stretches = [
        Stretch(name, wasm_module.function_address(index), code)
        for index, (name, code) in enumerate(functions)
    ]
    return [Code("wasm32", stretches)]


_READERS: dict[bytes, Callable[[bytes], list[Code]]] = {
    b"\x7fELF": _read_elf,
    wasm_module.MAGIC: _read_wasm,
    **dict.fromkeys(library_images.MAGICS, _read_native),
}


def read_code(library: bytes) -> list[Code]:
    """One entry for each architecture in the file."""
    for magic, read in _READERS.items():
        if library.startswith(magic):
            return read(library)
    raise TropcError("it is not a library that tropc wrote")
