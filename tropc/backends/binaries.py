"""Find the machine code in a linked library, and the function that each byte of it belongs to."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from tropc.backends import wasm_module
from tropc.errors import TropcError
from tropc.runtime import library_images

BETWEEN_FUNCTIONS = "(between functions)"
_ELF_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


@dataclass(frozen=True)
class Stretch:
    function: str
    address: int
    code: bytes


@dataclass(frozen=True)
class Code:
    """`stretches` cover every executable byte."""

    architecture: str
    stretches: list[Stretch]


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


def _read_elf(library: bytes) -> list[Code]:
    try:
        elf = ELFFile(io.BytesIO(library))
        functions = [(s["st_value"], s["st_size"], s.name) for s in symbols_of(elf, "STT_FUNC")]
        stretches = [
            stretch
            for section in elf.iter_sections()
            if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
            for stretch in stretches_of(section["sh_addr"], section.data(), functions)
        ]
        return [Code(_ELF_MACHINES[elf["e_machine"]], stretches)]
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
