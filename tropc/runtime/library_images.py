"""A library as it lies in memory: any format for the emulator, and Mach-O and PE for the audit."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

from tropc.errors import TropcError

_MACH_O, _UNIVERSAL, _PE = MAGICS = b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ"


@dataclass(frozen=True)
class Section:
    """`content` may be shorter than `size`, and zeros follow it."""

    address: int
    size: int
    content: bytes
    executable: bool


@dataclass(frozen=True)
class Image:
    """A library at the addresses that it was linked for."""

    architecture: str
    sections: list[Section]
    symbols: dict[str, int]


def _parse(parser: Callable[[bytes], Any], library: bytes) -> Any:
    import lief

    lief.logging.disable()
    if (parsed := parser(library)) is None:
        raise TropcError("it is not a library that tropc wrote")
    return parsed


def _image(architecture: str | None, sections: list[Section], symbols: dict[str, int]) -> Image:
    if architecture is None:
        raise TropcError("it is not a library that tropc wrote")
    if not symbols:
        raise TropcError("its symbols were stripped")
    return Image(architecture, sections, symbols)


def _read_mach_o(library: bytes) -> list[Image]:
    from lief import MachO

    architectures = {MachO.Header.CPU_TYPE.ARM64: "aarch64", MachO.Header.CPU_TYPE.X86_64: "x86_64"}
    parsed = _parse(MachO.parse, library)  # LIEF's iterators do not keep it alive
    holds_code = MachO.Section.FLAGS.SOME_INSTRUCTIONS
    return [
        _image(
            architectures.get(binary.header.cpu_type),
            [
                Section(s.virtual_address, s.size, bytes(s.content), s.has(holds_code))
                for s in binary.sections
            ],
            {
                str(s.name).removeprefix("_"): s.value
                for s in binary.symbols
                if s.type == MachO.Symbol.TYPE.SECTION
            },
        )
        for binary in parsed
    ]


def _read_pe(library: bytes) -> list[Image]:
    from lief import PE

    binary, holds_code = _parse(PE.parse, library), PE.Section.CHARACTERISTICS.MEM_EXECUTE
    sections = [
        Section(
            binary.imagebase + s.virtual_address,
            s.virtual_size,
            bytes(s.content)[: s.virtual_size],
            s.has_characteristic(holds_code),
        )
        for s in binary.sections
    ]
    symbols = {
        str(s.name): sections[s.section_idx - 1].address + s.value
        for s in binary.symbols
        if s.is_function and 0 < s.section_idx <= len(sections)
    }
    is_x86 = binary.header.machine == PE.Header.MACHINE_TYPES.AMD64
    return [_image("x86_64" if is_x86 else None, sections, symbols)]


def read_images(library: bytes) -> list[Image]:
    """One for each architecture in a file that starts with one of `MAGICS`."""
    return _read_pe(library) if library.startswith(_PE) else _read_mach_o(library)


def first_image(library: bytes) -> Image:
    """That of the manifest's architecture. A shared ELF library gives its exported symbols alone."""
    if library.startswith(MAGICS):
        return read_images(library)[0]
    elf = ELFFile(io.BytesIO(library))
    segments = [
        Section(each["p_vaddr"], each["p_memsz"], each.data(), bool(each["p_flags"] & P_FLAGS.PF_X))
        for each in elf.iter_segments("PT_LOAD")
    ]
    table = elf.get_section_by_name(".dynsym") or elf.get_section_by_name(".symtab")
    symbols = {symbol.name: symbol["st_value"] for symbol in table.iter_symbols()}
    return Image(elf.get_machine_arch(), segments, symbols)
