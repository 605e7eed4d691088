"""32-bit ARM with VFP and NEON, in both encodings: A32 and Thumb-2."""

import re
from collections.abc import Iterator

import capstone

from tropc.backends.instructions.architecture import Architecture, Decoder, any_of, capstone_decoder

_CONDITION = "(eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?"
HARMLESS = """
    (add|adc|sub|sbc|rsb|rsc|and|orr|orn|eor|bic|mov|mvn|ls[lr]|asr|ror|rrx)s? addw subw mov[wt] adr cmp cmn
    tst teq bf[ci] [us]bfx [us]xta?(b|h|b16) [us]sat pkh(bt|tb) clz rbit rev(16|sh)? b bl bx cbn?z
    it[te]{0,3} nop udf (ld|st)r(s?[bh]|d|ex)? (ld|st)m(i[ab]|d[ab])? push pop pld clrex dmb mrs msr
    ([usq]|uq|[us]h)(add|sub)(8|16) q(add|sub) sel
    v(ld|st)(r|[1-4]|mia|mdb) vpush vpop vmrs vmsr vmov[ln]? vmvn vdup vswp vext vzip vuzp vtrn vrev(16|32|64)
    vtb[lx] vand vbic vorr vorn veor vbsl vbit vbif v(add|sub)([lw]|hn)? vr(add|sub)hn vq(add|sub) vr?hadd
    vhsub vp(add|addl|adal) vp?(max|min) vq?(abs|neg) vab[ad]l? vc(eq|ge|gt|le|lt) vac(ge|gt) vtst vcmpe? vcvt
    vq?r?shl vqshlu vshll vr?shrn? vr?sra vs[lr]i vqmovu?n vqr?shru?n vcl[sz] vcnt
"""
# A return, or a jump that no condition guards.
_LEAVES = re.compile(r"(b(\.w)? .*|bx lr|pop(\.w)? .*pc}|ldr(\.w)? pc, \[sp\], #4|udf.*)")
_MAY_RETURN = re.compile(r"bx\S* lr|pop.*|ldm\S* sp!.*|ldr\S* pc, \[sp\], #4")
_SETS_PC = re.compile(r"bx.*|(?!str|cmp)\S+ pc,.*|ldm.*pc}")


def with_suffixes(mnemonics: str) -> re.Pattern[str]:
    """Any instruction can be conditional. A width or data types follow after dots."""
    return re.compile(rf"({any_of(mnemonics).pattern}){_CONDITION}(\.\w+)*")


def decoder(mode: int) -> Decoder:
    """The program counter is an ordinary register, so whatever writes it is a jump, and is named as one."""
    decode = capstone_decoder(capstone.CS_ARCH_ARM, mode)

    def decoded(code: bytes, address: int) -> Iterator[tuple[str, str]]:
        for mnemonic, operands in decode(code, address):
            text = f"{mnemonic} {operands}"
            is_stray = _SETS_PC.fullmatch(text) and not _MAY_RETURN.fullmatch(text)
            yield mnemonic + " to an unknown place" * bool(is_stray), operands

    return decoded


ARMV7 = Architecture(
    decoder(capstone.CS_MODE_ARM),
    with_suffixes(HARMLESS),
    any_of("mul div ml[as] fn?m[as] umaal smu[as]d dot sqrt recp"),
    with_suffixes("b bl cbn?z"),
    leaves=_LEAVES,
)
