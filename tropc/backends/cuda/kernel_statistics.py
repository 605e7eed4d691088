"""How well a cubin's kernels compiled: registers, spills, and what their hot loops spend instructions on."""

import io
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile

from tropc.backends.cuda import sass
from tropc.backends.cuda.flow import Step, successors
from tropc.backends.cuda.sass_steps import effective_opcode, sass_steps

# Plain integer adds are left out, because addresses and counters use them too.
TROPICAL_OPCODES = frozenset(
    (
        "FADD",
        "FADD2",
        "FMNMX",
        "FMNMX3",
        "HADD2",
        "HMNMX2",
        "VHMNMX",
        "IMNMX",
        "VIMNMX",
        "VIMNMX3",
        "VIADDMNMX",
    )
)
# In the section .nv.info.
_SIZED_FORMAT, _STACK_SIZE, _REGISTER_COUNT = 4, 0x12, 0x2F


def _tropical(mix: Counter[str]) -> int:
    return sum(mix[opcode] for opcode in TROPICAL_OPCODES)


@dataclass(frozen=True)
class KernelStatistics:
    """`hot_loop` counts opcodes in the loop with the most adds, mins and maxes, without the loops inside it.
    It is empty if the kernel has no loop."""

    registers: int
    stack_bytes: int
    local_accesses: int
    instructions: int
    hot_loop: Counter[str]

    @property
    def spills(self) -> bool:
        """Whether anything lives in local memory, be it a spilled register or an array."""
        return self.stack_bytes > 0 or self.local_accesses > 0

    @property
    def tropical_share(self) -> float:
        """The share of the hot loop's instructions that are adds, mins and maxes."""
        return _tropical(self.hot_loop) / max(1, self.hot_loop.total())


def _loops(steps: Sequence[Step]) -> list[set[int]]:
    """A jump back closes a loop only if every path to it passes its target."""
    before: list[list[int]] = [[] for _ in steps]
    for index in range(len(steps)):
        for target, _ in successors(steps, index):
            before[target].append(index)
    loops: dict[int, set[int]] = {}
    for end, step in enumerate(steps):
        for head in (target for target in step.jumps if target < end):
            body, waiting = {head}, [end]
            while waiting:
                if (index := waiting.pop()) not in body:
                    body.add(index)
                    waiting += before[index]
            if head == 0 or 0 not in body:
                loops.setdefault(head, set()).update(body)
    return list(loops.values())


def _hot_loop(listing: sass.Listing) -> Counter[str]:
    loops = _loops(sass_steps(listing))
    bodies = (loop.difference(*(inner for inner in loops if inner < loop)) for loop in loops)
    mixes = [Counter(effective_opcode(listing.instructions[index]) for index in body) for body in bodies]
    return max(mixes, key=lambda mix: (_tropical(mix), mix.total()), default=Counter())


def _attributes(cubin: bytes) -> Iterator[tuple[tuple[str, int], int]]:
    """((function, attribute), value)."""
    elf = ELFFile(io.BytesIO(cubin))
    symbols, section = elf.get_section_by_name(".symtab"), elf.get_section_by_name(".nv.info")
    info, at = section.data() if section else b"", 0  # an image without kernels has none
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute in (_STACK_SIZE, _REGISTER_COUNT):
            symbol, value = struct.unpack_from("<II", info, at + 4)
            yield (symbols.get_symbol(symbol).name, attribute), value
        at += 4 + (size if form == _SIZED_FORMAT else 0)


def spilling_kernels(cubin: bytes) -> list[str]:
    return [symbol for (symbol, attribute), value in _attributes(cubin) if attribute == _STACK_SIZE and value]


def kernel_statistics(cubin: bytes) -> dict[str, KernelStatistics]:
    attributes = dict(_attributes(cubin))
    return {
        symbol: KernelStatistics(
            registers=attributes[symbol, _REGISTER_COUNT],
            stack_bytes=attributes[symbol, _STACK_SIZE],
            local_accesses=sum(each.opcode in ("LDL", "STL") for each in listing.instructions),
            instructions=len(listing.instructions),
            hot_loop=_hot_loop(listing),
        )
        for symbol, listing in sass.parse(sass.disassemble(cubin)).items()
    }
