"""Thumb as microcontrollers have it, with the DSP extension and Helium.

Capstone 5 reads what Armv8.1-M added as other instructions, or as none. So a Helium bundle keeps the
listing that its kernels were assembled from. Assembling that again tells which four bytes stand for which
instruction, and the linked code is read with that table. A Helium word that it lacks fails the audit.
"""

import io
import re
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import capstone
from elftools.elf.elffile import ELFFile

from tropc.backends.cortex_m.listing import assemble
from tropc.backends.cortex_m.routines import MULTIPLYING
from tropc.backends.instructions import arm32
from tropc.backends.instructions.architecture import Architecture, any_of
from tropc.errors import TropcError

_HARMLESS = f"{arm32.HARMLESS} vsel v(max|min)nm vmovx vins"
_SCALAR_ADDITIONS = "[dw]ls le cs(el|inc|inv|neg|etm?) c(inc|inv|neg) (lsl|lsr|asr)l"
# Within a predicated block, each of these ends in t or e.
_HELIUM = """
    v(ldr|str)[bhwd] v(ld|st)[24][0-3] vps?t[te]* vpsel vpnot vcmp vctp vdup v[id]w?dup vmov vmvn vand vbic
    vorr vorn veor vadd vsub vadc vsbc vq(add|sub) vr?hadd vhsub vabd vq?(abs|neg) v(max|min)(nm)?a?v?
    vaddl?va? vq?r?shl vr?shr vshlc vs[lr]i vshll[bt] vq?r?shru?n[bt] vq?movu?[ln][bt] vrev(16|32|64) vcl[sz]
    vcvt
"""
_NEW = re.compile(rf"\t(?P<mnemonic>v[\w.]+|{any_of(_SCALAR_ADDITIONS).pattern})(\t(?P<operands>.*))?")
# Labels, instructions, and directives that can neither redefine an instruction nor read a file.
_PLAIN_LINE = re.compile(
    r"([\w.]+:|\t[a-z][\w.]*(\t[^;]*)?|\t\.(syntax|eabi_attribute|cpu|fpu|arch_extension|file|text|section|hidden"
    r"|globl|p2align|type|code|thumb_func|size|long|short|byte|zero)\b[^;]*)?"
)
_PLACEHOLDER, _PLACEHOLDER_NAME = bytes.fromhex("aff3f080"), "dbg"  # a hint that no compiler emits

CORTEX_M = replace(
    arm32.ARMV7,
    decode=arm32.decoder(capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS | capstone.CS_MODE_V8),
    harmless=arm32.with_suffixes(_HARMLESS),
    multiplying_functions=MULTIPLYING,
)


def _encodings(listing: str) -> dict[bytes, tuple[str, str]]:
    texts, marked = [], [".text", ".Lstart:"]
    for line in listing.splitlines():
        if not _PLAIN_LINE.fullmatch(line):
            raise TropcError(f"its listing holds {line.strip()!r}, which tropc does not write")
        if instruction := _NEW.fullmatch(line):
            texts.append((instruction["mnemonic"], instruction["operands"] or ""))
            marked.append(f".Lat{len(texts)}:")
        marked.append(line)
    marked += [".section .places", *(f".long .Lat{number + 1} - .Lstart" for number in range(len(texts)))]
    with tempfile.TemporaryDirectory(prefix="tropc-") as work:
        Path(work, "marked.s").write_text("\n".join([*marked, ""]))
        assemble(Path(work), "marked.s", "marked.o")
        elf = ELFFile(io.BytesIO(Path(work, "marked.o").read_bytes()))
    code, places = (elf.get_section_by_name(name).data() for name in (".text", ".places"))
    return {
        code[at : at + 4]: text for (at,), text in zip(struct.iter_unpack("<I", places), texts, strict=True)
    }


def _at(address: int, word: bytes, mnemonic: str, operands: str) -> tuple[str, str]:
    """A loop's branch gets its destination in place of a label. With no counter, it is a plain jump."""
    if mnemonic not in ("le", "wls"):
        return mnemonic, operands
    second = int.from_bytes(word[2:], "little")
    distance = (second & 0x7FE) << 1 | second >> 10 & 2
    destination = address + 4 + (-distance if mnemonic == "le" else distance)
    return mnemonic if operands.startswith("lr,") else "b", f"#{destination:#x}"


def with_helium(listing: str) -> Architecture:
    encodings = _encodings(listing)

    def decode(code: bytes, address: int) -> Iterator[tuple[str, str]]:
        """Capstone reads it in one go, so as to follow IT blocks, with placeholders for the known words."""
        rest, known, at = bytearray(code), [], 0
        while at + 4 <= len(code):
            if (word := code[at : at + 4]) in encodings:
                known.append(_at(address + at, word, *encodings[word]))
                rest[at : at + 4] = _PLACEHOLDER
            at += 4 if code[at + 1] >= 0xE8 else 2
        waiting = iter(known)
        for text in CORTEX_M.decode(bytes(rest), address):
            yield next(waiting, text) if text[0].startswith(_PLACEHOLDER_NAME) else text

    predicated = " ".join(f"{mnemonic}[te]?" for mnemonic in _HELIUM.split())
    return replace(
        CORTEX_M,
        decode=decode,
        harmless=arm32.with_suffixes(f"{_HARMLESS} {_SCALAR_ADDITIONS} {predicated}"),
        branch=re.compile(f"{CORTEX_M.branch.pattern}|le|wls"),
    )
