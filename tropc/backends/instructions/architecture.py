"""What the audit needs to know of an instruction set."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import capstone

# From code and its address, the mnemonic and the operands of each instruction.
Decoder = Callable[[bytes, int], Iterator[tuple[str, str]]]


@dataclass(frozen=True)
class Architecture:
    decode: Decoder
    harmless: re.Pattern[str]
    # Only labels what is not harmless, to tell a multiply from an instruction that nobody has classified.
    multiplying: re.Pattern[str]
    branch: re.Pattern[str]
    # Where constants lie among the code: the instructions, with their operands, that nothing runs on from.
    leaves: re.Pattern[str] | None = None
    # The names of routines that stand in for an instruction that multiplies or divides.
    multiplying_functions: re.Pattern[str] | None = None


def any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


def capstone_decoder(architecture: int, mode: int) -> Decoder:
    def decode(code: bytes, address: int) -> Iterator[tuple[str, str]]:
        decoder = capstone.Cs(architecture, mode)
        decoder.skipdata = True  # bytes that do not decode come back as ".byte", which is on no list
        return ((mnemonic, operands) for _, _, mnemonic, operands in decoder.disasm_lite(code, address))

    return decode
