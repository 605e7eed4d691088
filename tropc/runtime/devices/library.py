"""Load a shared library that depends on no other into a runner, which has no loader of its own."""

import io

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection

from tropc.errors import TropcError
from tropc.runtime.devices.runner import Runner

# R_X86_64_RELATIVE, R_AARCH64_RELATIVE and R_ARM_RELATIVE
_RELATIVE = {"EM_X86_64": 8, "EM_AARCH64": 1027, "EM_ARM": 23}


def machine_of(library: bytes) -> str:
    return ELFFile(io.BytesIO(library))["e_machine"]


class RemoteLibrary:
    """`functions` has the address of each that it exports."""

    def __init__(self, runner: Runner, content: bytes) -> None:
        elf = ELFFile(io.BytesIO(content))
        segments = list(elf.iter_segments("PT_LOAD"))
        self._memory = runner.allocate(max(each["p_vaddr"] + each["p_memsz"] for each in segments))
        base, word = self._memory.address, runner.word
        for segment in segments:
            runner.write(base + segment["p_vaddr"], segment.data())
        for section in elf.iter_sections():
            for entry in section.iter_relocations() if isinstance(section, RelocationSection) else ():
                if entry["r_info_type"] != _RELATIVE[runner.machine]:
                    raise TropcError(f"the library needs another, which {runner.name} is not given")
                place = entry["r_offset"]
                stored = word.unpack_from(content, next(elf.address_offsets(place)))[0]
                runner.write(
                    base + place, word.pack(base + (entry["r_addend"] if entry.is_RELA() else stored))
                )
        page = runner.page_bytes
        for segment in segments:
            if segment["p_flags"] & P_FLAGS.PF_X:
                start = segment["p_vaddr"] // page * page
                runner.make_executable(base + start, segment["p_vaddr"] + segment["p_memsz"] - start)
        self.functions: dict[str, int] = {
            symbol.name: base + symbol["st_value"]
            for symbol in elf.get_section_by_name(".dynsym").iter_symbols()
            if symbol["st_shndx"] != "SHN_UNDEF"
        }
