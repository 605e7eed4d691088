"""The most add+max pairs that one core can do: a loop that touches nothing but registers.

It is assembly, so that no compiler can hoist the adds or spill a chain. One round does
`t = x + w; chain = max(chain, t)` for each of the chains.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tropc.runtime.toolchain import zig

# Covers a latency of four cycles on three pipes, and still fits 16 registers.
CHAINS = 12
_CALL_SECONDS, _FIRST_ROUNDS = 2e-4, 2000


@dataclass(frozen=True)
class Probe:
    """`rounds` has the instructions of one round for each type. The count of rounds is the first argument."""

    triple: str
    vector_bytes: int
    start: Sequence[str]
    rounds: dict[str, Sequence[str]]
    repeat: Sequence[str]
    chains: int = CHAINS

    def pairs(self, dtype: str) -> int:
        """In one round."""
        return self.chains * self.vector_bytes // np.dtype(dtype).itemsize


_X86_PAIRS = {
    "float32": ("addps", "maxps"),
    "int32": ("paddd", "pmaxsd"),
    "int16": ("paddw", "pmaxsw"),
    "int8": ("paddb", "pmaxub"),  # SSE2 has no signed one
}


def _x86(register: str, vector_bytes: int) -> Probe:
    """One temporary serves all chains, since these cores rename registers."""
    t, x, w = (f"%{register}{number}" for number in (13, 14, 15))

    def pair(add: str, maximum: str, chain: str) -> list[str]:
        if register == "xmm":  # the two-operand add needs a copy, as it does in any real kernel
            return [f"movaps {x},{t}", f"{add} {w},{t}", f"{maximum} {t},{chain}"]
        return [f"v{add} {x},{w},{t}", f"v{maximum} {t},{chain},{chain}"]

    rounds: dict[str, Sequence[str]] = {
        dtype: [line for chain in range(CHAINS) for line in pair(*names, f"%{register}{chain}")]
        for dtype, names in _X86_PAIRS.items()
        if (register, dtype) != ("xmm", "int32")  # SSE2 has no such max
    }
    load, leave = ("movups", []) if register == "xmm" else ("vmovups", ["vzeroupper"])
    start = [f"{load} .Lones(%rip),%{register}{number}" for number in range(16)]
    return Probe("x86_64-linux-gnu", vector_bytes, start, rounds, ["dec %rdi", "jnz 1b", *leave, "ret"])


def _adds_first(add: str, maximum: str, registers: Sequence[str]) -> list[str]:
    """In-order cores stall on a max right behind its add, so each add has a temporary of its own."""
    x, w, *rest = registers
    chains, sums = rest[::2], rest[1::2]
    return [f"{add} {t},{x},{w}" for t in sums] + [
        f"{maximum} {chain},{chain},{t}" for chain, t in zip(chains, sums, strict=True)
    ]


def _aarch64() -> Probe:
    numbers = [*range(8), *range(16, 32)]  # those that a function need not save
    forms = {
        "float32": ("fadd", "fmax", "4s"),
        "float16": ("fadd", "fmax", "8h"),
        "int32": ("add", "smax", "4s"),
        "int16": ("add", "smax", "8h"),
        "int8": ("add", "smax", "16b"),
    }
    return Probe(
        "aarch64-linux-gnu",
        16,
        [".arch_extension fp16", *(f"ldr q{number},.Lones" for number in numbers)],
        {
            dtype: _adds_first(add, maximum, [f"v{number}.{lanes}" for number in numbers])
            for dtype, (add, maximum, lanes) in forms.items()
        },
        ["subs x0,x0,1", "b.ne 1b", "ret"],
        chains=len(numbers) // 2 - 1,
    )


def _armv7() -> Probe:
    registers = [f"q{number}" for number in range(16)]
    suffixes = {"float32": "f32", "int32": "s32", "int16": "s16", "int8": "s8"}
    return Probe(
        "arm-linux-gnueabihf",
        16,
        [".arm", ".fpu neon", "vpush {d8-d15}", *(f"vmov.f32 {register},#1.0" for register in registers)],
        {dtype: _adds_first(f"vadd.{each}", f"vmax.{each}", registers) for dtype, each in suffixes.items()},
        ["subs r0,r0,#1", "bne 1b", "vpop {d8-d15}", "bx lr"],
        chains=len(registers) // 2 - 1,
    )


_X86 = {"avx512": _x86("zmm", 64), "avx2": _x86("ymm", 32), "sse2": _x86("xmm", 16)}
_ARM = {probe.triple: probe for probe in (_aarch64(), _armv7())}


def probe_for(triple: str, instruction_set: str) -> Probe | None:
    """The vector instructions that a bundle's kernels have at their disposal."""
    return _X86.get(instruction_set) if triple.startswith("x86_64") else _ARM.get(triple)


def symbol(dtype: str) -> str:
    return f"add_max_{dtype}"


def assembly(probe: Probe) -> str:
    lines = [".text"]
    for dtype, one_round in probe.rounds.items():
        name = symbol(dtype)
        lines += [f".globl {name}", f".type {name},%function", f"{name}:", *probe.start]
        lines += [".p2align 6", "1:", *one_round, *probe.repeat, f".size {name},.-{name}"]
    return "\n".join([*lines, ".p2align 6", ".Lones:", ".fill 16,4,0x3f803c00", ""])  # normal in either float


@cache
def _linked(triple: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tropc-") as work:
        folder = Path(work)
        (folder / "limit.s").write_text(source)
        zig("cc", "-target", triple, "-g0", "-c", "limit.s", "-o", "limit.o", folder=folder)
        zig("ld.lld", "-shared", "-z", "max-page-size=65536", "limit.o", "-o", "limit.so", folder=folder)
        return (folder / "limit.so").read_bytes()


def library(probe: Probe) -> bytes:
    """A freestanding shared library. Its function `symbol(dtype)` takes a positive count of rounds."""
    return _linked(probe.triple, assembly(probe))


def rounds_per_call(seconds_of: Callable[[int], float]) -> int:
    """So many that the call and the clock cost nothing, and so few that most calls are not interrupted."""
    return max(1, round(_FIRST_ROUNDS * _CALL_SECONDS / seconds_of(_FIRST_ROUNDS)))
