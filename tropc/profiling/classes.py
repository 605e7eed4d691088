"""Sort machine instructions into classes. Those of every architecture that has a row here are counted."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tropc.backends.instructions import ARCHITECTURES
from tropc.backends.instructions.architecture import any_of


@dataclass(frozen=True)
class Classifier:
    """`patterns` match the start of a mnemonic, and the first that does gives its class.

    `lanes` gives the numbers in the result of a vector or floating-point instruction, and 0 for any other,
    which may as well be working on an address.
    """

    patterns: dict[str, re.Pattern[str]]
    lanes: Callable[[str, str], int]


def _aarch64_lanes(mnemonic: str, operands: str) -> int:
    vector = re.match(r"v\d+\.(\d+)|[bhsd]\d", operands)
    return int(vector[1] or 1) if vector else 0


def _arm32_lanes(mnemonic: str, operands: str) -> int:
    # The DSP extension packs two or four numbers into a core register.
    if packed := re.match(r"[usqh]+(?:add|sub)(8|16)|sm(?:la|ls|ua|us|lal|lsl)d", mnemonic):
        return 32 // int(packed[1] or 16)
    typed, register = re.match(r"v\w+?([lw]|hn|n)?\.[a-z]?(\d+)", mnemonic), operands[:1]
    if not typed or register not in "sdq":
        return 0
    # The suffix names the operands' type, which a long form doubles and a narrow one halves.
    bits = int(typed[2]) * (2 if _LONG.match(mnemonic) else 0.5 if _NARROW.match(mnemonic) else 1)
    return 1 if register == "s" else int({"d": 64, "q": 128}[register] // bits)


_LONG = any_of(r"v(add|sub)[lw]\. v(mul|mla|mls|shl|abd|aba|padd)l\. vpadal\.")
_NARROW = any_of(r"vr?(add|sub)hn\. vq?r?shru?n\.")
_AARCH64 = Classifier(
    {
        "load": any_of("ld prf"),
        "store": any_of("st"),
        "add": any_of("[fusr]?[qrh]*(add|sub) f?neg adc sbc [us]adalp [fus]abd"),
        "compare": any_of("[fus](max|min) f?c?cm fac tst"),
        "shift": any_of("ls[lr] asr ror [us]?q?r?sh[lr] [us]r?sra s[lr]i [us]bf bf extr"),
    },
    _aarch64_lanes,
)
_ARM32 = Classifier(
    {
        "load": any_of("v?ld v?pop pld"),
        "store": any_of("v?st v?push"),
        "add": any_of("[vusqrhp]*(add|sub) adc sbc rs[bc] vq?neg vpadal vab[ad] [us]xta"),
        "compare": any_of("vp?(max|min) v?cm[pn] vc(eq|ge|gt|le|lt) vac v?tst teq sel [us]sat"),
        "shift": any_of("ls[lr] asr ror rrx vq?r?sh[lr] vr?sra vs[lr]i [us]bfx bf[ci]"),
    },
    _arm32_lanes,
)
# By the names in `backends.instructions`.
CLASSIFIERS = {"aarch64": _AARCH64, "armv7": _ARM32, "thumb": _ARM32}


def class_of(architecture: str, mnemonic: str) -> str:
    """As in the audit, whatever is not known to be harmless counts as a multiply."""
    if not ARCHITECTURES[architecture].harmless.fullmatch(mnemonic):
        return "multiply"
    patterns = CLASSIFIERS[architecture].patterns
    return next((name for name, pattern in patterns.items() if pattern.match(mnemonic)), "other")
