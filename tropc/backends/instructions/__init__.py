"""Which machine instructions are known not to multiply.

These are allow-lists: an instruction that is not on one, or that cannot be decoded, fails the audit.
"""

from tropc.backends.instructions.aarch64 import AARCH64
from tropc.backends.instructions.architecture import Architecture
from tropc.backends.instructions.arm32 import ARMV7
from tropc.backends.instructions.cortex_m import CORTEX_M
from tropc.backends.instructions.wasm32 import WASM32
from tropc.backends.instructions.x86_64 import X86_64

ARCHITECTURES: dict[str, Architecture] = {
    "x86_64": X86_64,
    "aarch64": AARCH64,
    "wasm32": WASM32,
    "armv7": ARMV7,
    "thumb": CORTEX_M,
}
