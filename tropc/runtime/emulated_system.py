"""What an fp16 or armv7 bundle asks of its operating system, answered for Unicorn. See c/cpu-arm*.h."""

import errno
import struct

import unicorn
from unicorn import arm64_const, arm_const

from tropc.errors import TropcError

_SYSTEM_CALL, _UNAME, _NAME_BYTES = 2, 160, 65  # the first is QEMU's number for the exception
_COMMON_PAGE, _PAGE_BYTES, _CAPABILITIES, _HAS_HALVES = 0xFFFFFC000, 0x4000, 0x20, 8


def _require_system_call(exception: int) -> None:
    if exception != _SYSTEM_CALL:
        raise TropcError(f"the bundle stopped in the emulator, with CPU exception {exception}")


def _as_linux(cpu: unicorn.Uc, exception: int, _: object) -> None:
    _require_system_call(exception)
    is_uname = cpu.reg_read(arm64_const.UC_ARM64_REG_X8) == _UNAME
    if is_uname:
        names = b"".join(name.ljust(_NAME_BYTES, b"\0") for name in (b"Linux", b"", b"6.1.0"))
        cpu.mem_write(cpu.reg_read(arm64_const.UC_ARM64_REG_X0), names)
    cpu.reg_write(arm64_const.UC_ARM64_REG_X0, 0 if is_uname else -errno.ENOSYS % 2**64)


def _as_32_bit_linux(cpu: unicorn.Uc, exception: int, _: object) -> None:
    _require_system_call(exception)
    cpu.reg_write(arm_const.UC_ARM_REG_R0, -errno.ENOSYS % 2**32)


def answer_about_neon(cpu: unicorn.Uc) -> None:
    """Every call fails, and then a bundle assumes that NEON is there."""
    cpu.hook_add(unicorn.UC_HOOK_INTR, _as_32_bit_linux)


def answer_about_halves(cpu: unicorn.Uc, system: str) -> None:
    """For a `cpu` that has them."""
    if system == "ios":
        cpu.mem_map(_COMMON_PAGE, _PAGE_BYTES, unicorn.UC_PROT_READ)
        cpu.mem_write(_COMMON_PAGE + _CAPABILITIES, struct.pack("<I", _HAS_HALVES))
    elif system != "macos":
        cpu.hook_add(unicorn.UC_HOOK_INTR, _as_linux)
