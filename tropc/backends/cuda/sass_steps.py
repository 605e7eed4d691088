"""What each SASS instruction reads, writes and multiplies, from sm_75 to sm_121.

These are allow-lists: an opcode that is on none of them fails the audit.
"""

import re
import struct
from collections.abc import Sequence
from functools import reduce
from operator import or_

from tropc.backends.cuda.flow import OUTSIDE, Operand, Registers, Step, literal
from tropc.backends.cuda.sass import Instruction, Listing


def _opcodes(words: str) -> frozenset[str]:
    """Most have a twin on the uniform data path."""
    return frozenset(prefix + word for word in words.split() for prefix in ("", "U"))


_LOADS = _opcodes("LD LDG LDS LDL LDSM ATOM ATOMG ATOMS")
_WRITE_NO_REGISTER = _opcodes("""
    ST STG STS STL RED REDG LDGSTS LDGDEPBAR DEPBAR BAR BSSY BSYNC BREAK WARPSYNC ENDCOLLECTIVE YIELD NOP
    MEMBAR ERRBAR CGAERRBAR CCTL
""")
_JUMPS = _opcodes("BRA BRX BRXU CALL RET EXIT")
_WRITE_TWO_PREDICATES = _opcodes("ISETP FSETP DSETP HSETP2 PLOP3")
_MOVES = _opcodes("MOV MOV32I R2UR")
_COMPUTE = _opcodes("""
    IADD IADD3 IADD32I VIADD IABS IMNMX VIMNMX VIMNMX3 VIADDMNMX VABSDIFF VABSDIFF4 LEA LOP LOP3 LOP32I SHF
    SHL SHR SGXT BMSK BREV FLO POPC PRMT SEL FADD FADD2 FADD32I FMNMX FMNMX3 FSEL FSET FCHK FRND DADD HADD2
    HMNMX2 VHMNMX HSET2 F2F F2FP F2I F2IP I2F I2FP I2I I2IP P2R P2UR R2P R2UP S2R S2UR CS2R CS2UR LDC LDCU
    LEPC BMOV SHFL VOTE VOTEU REDUX CREDUX
""")
_INTEGER_PRODUCTS = _opcodes("IMAD IMUL")
_PRODUCTS_WITH_ADDEND = _opcodes("FFMA FFMA2 FFMA32I DFMA HFMA2 IDP")
_OTHER_PRODUCTS = _opcodes("FMUL FMUL2 FMUL32I DMUL HMUL2 MUFU HMMA IMMA DMMA BMMA QMMA")
_WRITE_REGISTERS = (
    _LOADS
    | _WRITE_TWO_PREDICATES
    | _MOVES
    | _COMPUTE
    | _INTEGER_PRODUCTS
    | _PRODUCTS_WITH_ADDEND
    | _OTHER_PRODUCTS
)

_REGISTER = re.compile(r"\b(U?[RP])(\d+)\b")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_NEVER = ("!PT", "!UPT")
_PLACE = re.compile(r"(desc)?\[")
_ZERO = re.compile(r"-?U?RZ")
_INTEGER = re.compile(r"-?0x[0-9a-f]+")
_LABEL = re.compile(r"\.L_\w+|\$[\w$]+")
_STACK_SLOT = re.compile(r"\[R1(?:\+(-?0x[0-9a-f]+))?\]")
# Bank 0 holds the arguments, 2 the compiler's literals and 4 addresses. Others hold `__constant__` data.
_CONSTANT_DATA = re.compile(r"c\[(?!0x[024]\])|cx\[")
_PREDICATES_PER_FILE = 7
# The assembler may keep a 16-bit index in one half of a register, and data in the other.
_HALVES = (" low", " high")
_HALF_BY_HALF = re.compile(r"U?(MOV|SEL|LOP3\.LUT)|IMAD\.MOV\.U32|.*16x2.*")
_CARRIES_UPWARDS = re.compile(r"U?(IADD3?|VIADD)|IMAD\.(IADD|MOV)")
_AND = "0xc0"  # LOP3's table for its first two operands


def _count_results(opcode: str, operands: Sequence[str]) -> int:
    """Results come first: as a rule one register, with any predicates on either side of it."""
    if opcode in _WRITE_NO_REGISTER:
        return 0
    if opcode in _WRITE_TWO_PREDICATES:
        return 2
    if opcode == "FCHK":
        return 1
    if opcode.startswith("VOTE"):
        return len(operands) - 1
    if opcode in _LOADS:
        return next(index for index, operand in enumerate(operands) if "[" in operand)
    others = [index for index, operand in enumerate(operands) if not _PREDICATE.fullmatch(operand)]
    return others[1] if others[1:] else len(operands)


def _widths(opcode: str, modifiers: Sequence[str]) -> tuple[int, int]:
    """How many registers in a row each result and each source stands for."""
    wide_integer, wide_float = "S64" in modifiers or "U64" in modifiers, "F64" in modifiers
    match opcode.removeprefix("U"):
        case "SHF":  # names both halves
            return 1, 1
        case "F2I":
            return 1 + wide_integer, 1 + wide_float
        case "I2F":
            return 1 + wide_float, 1 + wide_integer
        case "F2F":
            return 1 + (modifiers[0] == "F64"), 1 + ("F64" in modifiers[1:])
        case "IMAD" | "IMUL":
            return 1 + ("WIDE" in modifiers), 1
        case "CS2R" | "CS2UR" | "LEPC":
            return 1 + ("32" not in modifiers), 1
        case "DADD" | "DMUL" | "DFMA" | "DSETP" | "FADD2" | "FMUL2" | "FFMA2":
            return 2, 2
    if "128" in modifiers or "256" in modifiers or opcode == "LDSM":
        return 4, 4
    return (2, 2) if wide_integer or wide_float or "64" in modifiers else (1, 1)


class _Reader:
    def __init__(self, listing: Listing) -> None:
        self.listing, self.registers = listing, Registers()
        self.operands: dict[tuple[str, int], Operand] = {}
        self.follows_stack = self._stack_holds_only_spills()
        self.returns = tuple(
            index + 1 for index, each in enumerate(listing.instructions[:-1]) if each.opcode == "CALL"
        )

    def _stack_holds_only_spills(self) -> bool:
        """Whether every store to it names a fixed slot, so that a spilled index can stay an index."""
        in_use = False
        for each in self.listing.instructions:
            if each.mnemonic.startswith("ST") or each.operands.startswith("R1,"):
                if each.opcode == "STL" and _STACK_SLOT.match(each.operands):
                    in_use = True
                elif each.opcode in ("ST", "STL") or (in_use and each.operands.startswith("R1,")):
                    return False
        return in_use

    def _set(self, names: Sequence[str]) -> int:
        return reduce(or_, map(self.registers.__getitem__, names), 0)

    def _operand(self, text: str, width: int = 1) -> Operand:
        if (text, width) not in self.operands:
            self.operands[text, width] = self._read_operand(text, width)
        return self.operands[text, width]

    def _read_operand(self, text: str, width: int) -> Operand:
        if _ZERO.fullmatch(text):
            return literal(0)
        if _INTEGER.fullmatch(text):
            return literal(int(text, 16))
        reads = self._set(
            [
                f"{file}{int(number) + offset}{half}"
                for file, number in _REGISTER.findall(text)
                for offset in range(1 if "P" in file or "[" in text else width)
                for half in (("",) if "P" in file else _HALVES)
            ]
        )
        if _REGISTER.fullmatch(text.removeprefix("-").removesuffix(".reuse")):
            return Operand(reads, reads)
        return Operand(reads | (OUTSIDE if _CONSTANT_DATA.search(text) else 0))

    def _union(self, operands: Sequence[str], width: int) -> int:
        return reduce(or_, [self._operand(text, width).reads for text in operands], 0)

    def _halves_of(self, text: str) -> list[int]:
        register = _REGISTER.search(text)
        if register and "R" in register[1] and "[" not in text:
            return [self.registers[register[0] + half] for half in _HALVES]
        return [self._operand(text).reads] * 2

    def _sources_by_half(self, mnemonic: str, sources: Sequence[str]) -> list[int]:
        """What the low and the high half of a one-register result read, or nothing if both read it all."""
        if mnemonic in ("PRMT", "UPRMT") and _INTEGER.fullmatch(sources[1]):
            halves, selector = self._halves_of(sources[0]) + self._halves_of(sources[2]), int(sources[1], 16)
            return [halves[selector >> at + 1 & 3] | halves[selector >> at + 5 & 3] for at in (0, 8)]
        if mnemonic.endswith("32.HI") and mnemonic.startswith("SHF.R") and sources[:2] == ["RZ", "0x10"]:
            return [self._halves_of(sources[2])[1]] * 2
        carries = _CARRIES_UPWARDS.fullmatch(mnemonic)
        if not carries and not _HALF_BY_HALF.fullmatch(mnemonic):
            return []
        low, high = (reduce(or_, parts) for parts in zip(*map(self._halves_of, sources), strict=True))
        if "LOP3" in mnemonic and sources[3] == _AND and _INTEGER.fullmatch(sources[1]):
            mask = int(sources[1], 16)
            return [low if mask & 0xFFFF else 0, high if mask >> 16 else 0]
        return [low, high | low if carries else high]

    def _jump(self, instruction: Instruction, step: Step) -> Step:
        if instruction.opcode == "EXIT":
            return step._replace(continues=bool(instruction.operands))
        if instruction.opcode == "RET":
            return step._replace(jumps=self.returns, continues=bool(_PREDICATE.match(instruction.operands)))
        labels, end = _LABEL.findall(instruction.operands), len(self.listing.instructions)
        jumps = tuple(self.listing.labels.get(label, end) for label in labels)
        if not jumps or end in jumps:
            return step._replace(mnemonic=f"{step.mnemonic} to an unknown place", is_known=False)
        # An operand before the label is a second condition.
        return step._replace(jumps=jumps, continues=not instruction.operands.startswith("`"))

    def _spill(self, opcode: str, operands: Sequence[str], width: int, step: Step) -> Step | None:
        place, register = operands if opcode == "STL" else operands[::-1]
        if not (self.follows_stack and (slot := _STACK_SLOT.fullmatch(place))):
            return None
        words = self._set([f"slot {int(slot[1] or '0', 16) // 4 + word}" for word in range(width)])
        value = self._operand(register, width)
        if opcode == "LDL":
            return step._replace(reads=words, writes=value.reads, scale=words)
        is_partial = step.mnemonic.endswith(("U8", "S8", "16"))
        if is_partial:
            return step._replace(reads=value.reads | words, writes=words)
        return step._replace(reads=value.reads, writes=words, scale=value.scale)

    def _product(self, opcode: str, modifiers: Sequence[str], sources: Sequence[str], step: Step) -> Step:
        if opcode in _INTEGER_PRODUCTS:
            factors = self._operand(sources[0]), self._operand(sources[1])
            if "WIDE" in modifiers or "HI" in modifiers:
                return step._replace(factors=factors, reads=step.reads | self._union(sources[2:], 2))
            if sources[0] == "RZ" and len(sources) == 3:
                return step._replace(scale=self._operand(sources[2]).scale)
            return step._replace(factors=factors)
        if opcode == "HFMA2" and sources[:2] == ["-RZ", "RZ"] and len(sources) == 4:
            return step._replace(scale=_packed_halves(*sources[2:]).scale)
        if _adds_halves(opcode, sources):
            return step
        # Two literal halves can stand for the second factor or for the addend, and read no register.
        factors_end = 2 if opcode in _PRODUCTS_WITH_ADDEND else len(sources)
        return step._replace(
            factors=(Operand(self._union(sources[:factors_end], _widths(opcode, modifiers)[1])),)
        )

    def step(self, instruction: Instruction) -> Step:
        guard = self._operand(instruction.guard.lstrip("!")).reads
        step = Step(instruction.mnemonic, guard=-guard if instruction.guard.startswith("!") else guard)
        opcode, *modifiers = instruction.mnemonic.split(".")
        if opcode in _JUMPS:
            step = self._jump(instruction, step)
            return step._replace(continues=True) if instruction.guard in _NEVER else step
        without_remark = instruction.operands.partition("(*")[0]
        operands = [operand.strip() for operand in without_remark.split(",")]
        result_width, source_width = _widths(opcode, modifiers)
        if opcode in ("STL", "LDL") and (spill := self._spill(opcode, operands, result_width, step)):
            return spill
        if opcode not in _WRITE_REGISTERS and opcode not in _WRITE_NO_REGISTER:
            return step._replace(is_known=False)
        if instruction.guard in _NEVER:
            return step

        count = _count_results(opcode, operands)
        places = [operand for operand in operands if _PLACE.match(operand)]
        sources = [operand for operand in operands[count:] if operand not in places]
        reads = self._union(sources, source_width) | (OUTSIDE if opcode in _LOADS else 0)
        writes = self._union(operands[:count], result_width)
        for file in {"PR", "UPR"}.intersection(operands):
            # The last operand says which predicates are packed or unpacked.
            chosen = int(operands[-1], 16) if _INTEGER.fullmatch(operands[-1]) else -1
            predicates = self._set(
                [f"{file[:-1]}{n}" for n in range(_PREDICATES_PER_FILE) if chosen >> n & 1]
            )
            reads, writes = (reads, predicates) if operands[0] == file else (reads | predicates, writes)
        scale = self._operand(sources[0]).scale if opcode in _MOVES and result_width == 1 else OUTSIDE
        step = Step(step.mnemonic, reads, writes, scale, step.guard, address=self._union(places, 1))
        is_one_register = result_width == 1 and writes and writes == sum(self._halves_of(operands[0]))
        if is_one_register and (by_half := self._sources_by_half(step.mnemonic, sources)):
            step = step._replace(halves=tuple(zip(by_half, self._halves_of(operands[0]), strict=True)))
        if opcode in _INTEGER_PRODUCTS or opcode in _PRODUCTS_WITH_ADDEND or opcode in _OTHER_PRODUCTS:
            # Short of predicates, the assembler recomputes them between the steps of one guarded access. And
            # it packs indices for IDP beside bytes of any register that is at hand.
            step = step._replace(sees_leftovers=bool(guard) or opcode == "IDP")
            return self._product(opcode, modifiers, sources, step)
        return step


def _adds_halves(opcode: str, sources: Sequence[str]) -> bool:
    """The assembler writes every other add of halves as `a * (1, 1) + b`, which goes down another pipe."""
    return opcode == "HFMA2" and sources[1:3] == ["1", "1"]


def effective_opcode(instruction: Instruction) -> str:
    _, *sources = instruction.operands.split(", ")
    return "HADD2" if _adds_halves(instruction.opcode, sources) else instruction.opcode


def _packed_halves(high: str, low: str) -> Operand:
    """The assembler loads an integer as `0 * 0 + (high, low)` to spare the integer pipe."""
    try:
        return literal(*struct.unpack("<i", struct.pack("<2e", float(low), float(high))))
    except ValueError:
        return Operand(0)


def sass_steps(listing: Listing) -> list[Step]:
    reader = _Reader(listing)
    steps = {instruction: reader.step(instruction) for instruction in dict.fromkeys(listing.instructions)}
    return [steps[instruction] for instruction in listing.instructions]
