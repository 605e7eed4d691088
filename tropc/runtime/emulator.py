"""The `emulator` device: the library's own machine code, run by Unicorn on the family's oldest CPU.

An fp16 bundle gets Unicorn's newest, which is its only one with half arithmetic.
"""

import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import unicorn
from unicorn import arm64_const, arm_const, x86_const

from tropc.errors import TropcError
from tropc.runtime.emulated_system import answer_about_halves, answer_about_neon
from tropc.runtime.host import HALF_SET
from tropc.runtime.library_images import first_image
from tropc.runtime.manifest import Manifest

_PAGE = 1 << 16
_LIBRARY_BASE = 1 << 24
_STACK_BYTES = 1 << 20
_RETURN_ADDRESS = 1 << 20


@dataclass(frozen=True)
class _Machine:
    """A CPU and its calling convention. Without a link register, the return address goes on the stack."""

    architecture: int
    mode: int
    model: int
    arguments: Sequence[int]
    result: int
    stack_pointer: int
    link_register: int | None
    initial_registers: Sequence[tuple[int, int]] = ()
    # Words that the caller leaves free on the stack, below the arguments that are there.
    shadow_words: int = 0
    word: str = "Q"  # as `struct` names it


_MACHINES = {
    "aarch64": _Machine(
        unicorn.UC_ARCH_ARM64,
        unicorn.UC_MODE_ARM,
        arm64_const.UC_CPU_ARM64_A53,
        [getattr(arm64_const, f"UC_ARM64_REG_X{n}") for n in range(8)],
        arm64_const.UC_ARM64_REG_W0,
        arm64_const.UC_ARM64_REG_SP,
        arm64_const.UC_ARM64_REG_LR,
    ),
    "armv7": _Machine(
        unicorn.UC_ARCH_ARM,
        unicorn.UC_MODE_ARM,
        arm_const.UC_CPU_ARM_CORTEX_A8,
        [getattr(arm_const, f"UC_ARM_REG_R{n}") for n in range(4)],
        arm_const.UC_ARM_REG_R0,
        arm_const.UC_ARM_REG_SP,
        arm_const.UC_ARM_REG_LR,
        [(arm_const.UC_ARM_REG_FPEXC, 1 << 30)],  # EN, with which an operating system turns VFP and NEON on
        word="I",
    ),
    "x86_64": _Machine(
        unicorn.UC_ARCH_X86,
        unicorn.UC_MODE_64,
        x86_const.UC_CPU_X86_QEMU64,
        [getattr(x86_const, f"UC_X86_REG_{name}") for name in ("RDI", "RSI", "RDX", "RCX", "R8", "R9")],
        x86_const.UC_X86_REG_EAX,
        x86_const.UC_X86_REG_RSP,
        None,
        [(x86_const.UC_X86_REG_CR4, 1 << 9)],  # OSFXSR, with which an operating system turns SSE on
    ),
}


_WINDOWS = replace(
    _MACHINES["x86_64"],
    arguments=[getattr(x86_const, f"UC_X86_REG_{name}") for name in ("RCX", "RDX", "R8", "R9")],
    shadow_words=4,
)


# By instruction set. Unicorn has no core with Helium.
_CORTEX_M = {
    "armv6m": arm_const.UC_CPU_ARM_CORTEX_M0,
    "armv7m": arm_const.UC_CPU_ARM_CORTEX_M3,
    **dict.fromkeys(("armv7em", "armv7em_fpv4"), arm_const.UC_CPU_ARM_CORTEX_M4),
    "armv7em_fpv5": arm_const.UC_CPU_ARM_CORTEX_M7,
    **dict.fromkeys(
        ("armv8m", "armv8m_dsp", "armv8m_fpv5", "armv8m_dsp_fpv5"), arm_const.UC_CPU_ARM_CORTEX_M33
    ),
}


def _machine_for(manifest: Manifest) -> _Machine:
    if manifest.architecture != "thumb":
        return _WINDOWS if manifest.system == "windows" else _MACHINES[manifest.architecture]
    if manifest.instruction_sets[0] not in _CORTEX_M:
        raise TropcError(
            f"the emulator has no Helium, which {manifest.name} uses as compiled for {manifest.cpu}. Run it "
            "on a board or under qemu-system-arm, or check the model with --cpu cortex-m33."
        )
    # Unprivileged, the bundle reads no system register, of which Unicorn has none.
    return replace(
        _MACHINES["armv7"],
        mode=unicorn.UC_MODE_THUMB,
        model=_CORTEX_M[manifest.instruction_sets[0]],
        initial_registers=[(arm_const.UC_ARM_REG_CONTROL, 1)],
    )


def _whole_pages(size: int) -> int:
    return max(_PAGE, size + -size % _PAGE)


class EmulatorDevice:
    def __init__(self, manifest: Manifest, library: bytes) -> None:
        self._manifest = manifest
        self._machine = _machine_for(manifest)
        needs_halves = HALF_SET in manifest.instruction_sets
        model = arm64_const.UC_CPU_ARM64_MAX if needs_halves else self._machine.model
        self._cpu = unicorn.Uc(self._machine.architecture, self._machine.mode, model)
        if needs_halves:
            answer_about_halves(self._cpu, manifest.system)
        if manifest.architecture == "armv7":
            answer_about_neon(self._cpu)
        for register, value in self._machine.initial_registers:
            self._cpu.reg_write(register, value)
        self._lock = threading.Lock()

        image = first_image(library)
        slide = _LIBRARY_BASE - min(section.address for section in image.sections) // _PAGE * _PAGE
        end = max(section.address + section.size for section in image.sections)
        image_bytes = _whole_pages(end + slide - _LIBRARY_BASE)
        self._cpu.mem_map(_LIBRARY_BASE, image_bytes)
        for section in image.sections:
            self._cpu.mem_write(section.address + slide, section.content)
        self._functions = {name: address + slide for name, address in image.symbols.items()}

        stack = _LIBRARY_BASE + image_bytes + _PAGE
        self._cpu.mem_map(stack, _STACK_BYTES)
        self._cpu.mem_map(_RETURN_ADDRESS, _PAGE)
        self._stack_top = stack + _STACK_BYTES

    def _call(self, function: str, arguments: Sequence[int]) -> int:
        cpu, machine = self._cpu, self._machine
        for register, argument in zip(machine.arguments, arguments, strict=False):
            cpu.reg_write(register, argument)
        stacked = [0] * machine.shadow_words + list(arguments[len(machine.arguments) :])
        stack = self._stack_top - 16 * (len(stacked) + 1)
        if machine.link_register is None:
            stack, stacked = stack - 8, [_RETURN_ADDRESS, *stacked]
        else:
            cpu.reg_write(machine.link_register, _RETURN_ADDRESS | (machine.mode == unicorn.UC_MODE_THUMB))
        cpu.mem_write(stack, struct.pack(f"<{len(stacked)}{machine.word}", *stacked))
        cpu.reg_write(machine.stack_pointer, stack)
        try:
            cpu.emu_start(self._functions[f"{self._manifest.name}_{function}"], _RETURN_ADDRESS)
        except unicorn.UcError as error:
            raise TropcError(f"{self._manifest.library} stopped in the emulator: {error}") from error
        return cpu.reg_read(machine.result)

    @contextmanager
    def _mapped(self, *sizes: int) -> Iterator[list[int]]:
        """Each buffer ends where its pages do, so an access past its end stops the run."""
        addresses, start = [], self._stack_top + _PAGE
        if start + sum(_whole_pages(size) + _PAGE for size in sizes) > 256 ** struct.calcsize(
            self._machine.word
        ):
            raise TropcError(
                "the tensors are too large for a 32-bit processor's memory. Give a smaller batch."
            )
        with self._lock, ExitStack() as mapped:
            for size in sizes:
                self._cpu.mem_map(start, _whole_pages(size))
                mapped.callback(self._cpu.mem_unmap, start, _whole_pages(size))
                addresses.append(start + _whole_pages(size) - size)
                start = addresses[-1] + size + _PAGE
            yield addresses

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        sizes, input_count = [array.nbytes for array in arrays], len(self._manifest.inputs)
        with self._mapped(self._manifest.arena_bytes, *sizes) as (arena, *addresses):
            placed = list(zip(addresses, arrays, strict=True))
            for address, array in placed[:input_count]:
                self._cpu.mem_write(address, array.tobytes())
            status = self._call("run_batch", [arena, batch, *addresses])
            for address, array in placed[input_count:]:
                array[...] = np.frombuffer(self._cpu.mem_read(address, array.nbytes), array.dtype).reshape(
                    array.shape
                )
        return status
