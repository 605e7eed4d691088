"""Load a shared library into a runner, which has no loader of its own."""

import io
from collections.abc import Iterator

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection

from tropc.errors import TropcError
from tropc.runtime.devices.runner import Runner


def machine_of(library: bytes) -> str:
    return ELFFile(io.BytesIO(library))["e_machine"]


def _pointers(runner: Runner, elf: ELFFile, content: bytes, base: int) -> Iterator[tuple[int, int]]:
    """The place and value of each. Bundles point into themselves, and CUDA's also at a few of glibc's."""
    symbols = elf.get_section_by_name(".dynsym")
    for section in elf.iter_sections():
        for entry in section.iter_relocations() if isinstance(section, RelocationSection) else ():
            place, symbol = entry["r_offset"], symbols.get_symbol(entry["r_info_sym"])
            is_import = symbol.name and symbol["st_shndx"] == "SHN_UNDEF"
            target = runner.symbol(symbol.name) if is_import else base + symbol["st_value"]
            if not target:
                raise TropcError(f"the library needs {symbol.name}, which {runner.name} does not provide")
            if entry.is_RELA():
                yield place, target + entry["r_addend"]
            else:
                yield place, target + runner.word.unpack_from(content, next(elf.address_offsets(place)))[0]


class RemoteLibrary:
    """`functions` has the address of each that it exports."""

    def __init__(self, runner: Runner, content: bytes) -> None:
        elf = ELFFile(io.BytesIO(content))
        segments = list(elf.iter_segments("PT_LOAD"))
        self._memory = runner.allocate(max(each["p_vaddr"] + each["p_memsz"] for each in segments))
        base = self._memory.address
        for segment in segments:
            runner.write(base + segment["p_vaddr"], segment.data())
        for place, value in _pointers(runner, elf, content, base):
            runner.write(base + place, runner.word.pack(value))
        for segment in segments:
            if segment["p_flags"] & P_FLAGS.PF_X:
                start = segment["p_vaddr"] - segment["p_vaddr"] % runner.page_bytes
                runner.make_executable(base + start, segment["p_vaddr"] + segment["p_memsz"] - start)
        self.functions: dict[str, int] = {
            symbol.name: base + symbol["st_value"]
            for symbol in elf.get_section_by_name(".dynsym").iter_symbols()
            if symbol["st_shndx"] != "SHN_UNDEF"
        }
