"""The targets, as data. Adding one adds a row."""

from dataclasses import dataclass, replace
from typing import Literal

from tropc.ir.machine import Core, Gpu, VectorUnit


@dataclass(frozen=True)
class InstructionSet:
    """One build of every kernel. With a `base`, only of fast tropical ones on floats: it shares the rest."""

    name: str
    unit: VectorUnit
    llvm_cpu: str
    llvm_features: tuple[str, ...] = ()
    tuned_for: str | None = None  # a core to order instructions for. Unlike `llvm_cpu`, it adds none
    base: "InstructionSet | None" = None


@dataclass(frozen=True)
class Target:
    """With several instruction sets, best first, the bundle picks one at run time."""

    name: str
    description: str
    architecture: str
    triple: str
    page_size: int
    instruction_sets: tuple[InstructionSet, ...]
    cpu: str | None = None
    system: str = "linux"
    # Further architectures that the same bundle serves. Each is lowered and linked by itself.
    companions: tuple["Target", ...] = ()
    threads: bool = True  # without them, a bundle holds no code for sharing work
    # What becomes of a tensor that is not aligned for its element type.
    misaligned_tensors: Literal["direct", "copied", "refused"] = "direct"
    address_bits: int = 64

    @property
    def slices(self) -> tuple["Target", ...]:
        return (self, *self.companions)

    @property
    def unit(self) -> VectorUnit:
        """The widest unit. Layouts and weights are arranged for it, and the others share them."""
        return self.instruction_sets[0].unit


@dataclass(frozen=True)
class GpuTarget:
    """`images` are NVRTC's names, newest first: `sm_90` for machine code, and last `compute_90` for PTX."""

    name: str
    description: str
    images: tuple[str, ...]
    host: Target
    cpu: str | None = None

    @property
    def gpu(self) -> Gpu:
        """Plans for a large GPU cost a small one little, while the reverse leaves most of it idle."""
        is_board = set(self.images) <= INTEGRATED_GPUS
        return Gpu(multiprocessors=16 if is_board else 132)  # Jetson AGX Orin, or H100


AVX512 = InstructionSet(
    "avx512",
    VectorUnit(64, 32, propagates_nan=False, broadcast_takes_slot=False, compares_integers=True),
    "x86-64-v4",
)
AVX512_ZEN5 = replace(AVX512, unit=replace(AVX512.unit, spare_integer_pipes=True))
AVX2 = InstructionSet(
    "avx2",
    VectorUnit(32, 16, propagates_nan=False, broadcast_takes_slot=False, compares_integers=True),
    "x86-64-v3",
)
SSE2 = InstructionSet("sse2", VectorUnit(16, 16, propagates_nan=False, broadcast_takes_slot=True), "x86-64")
NEON = InstructionSet(
    "neon",
    VectorUnit(16, 32, propagates_nan=True, broadcast_takes_slot=True, hoists_sums=True),
    "generic",
    # Apple's CPUs stand in for "generic" on its systems, but must not let in what ARMv8.0 lacks.
    ("+neon", "-sve", "-sve2", "-sme", "-mops", "-cssc", "-cpa", "-rcpc3", "-fullfp16", "-sha3", "-dotprod"),
)
SIMD128 = InstructionSet(
    "simd128",
    # Tuned for engines on x86, where pmin and pmax are one instruction, and min and max several.
    VectorUnit(
        16,
        16,
        propagates_nan=False,
        broadcast_takes_slot=False,
        compares_integers=True,
        hoists_loads=True,
        shifts_by_lane=False,
        dot_intrinsic="llvm.wasm.dot",
    ),
    "mvp",
    ("+simd128", "+sign-ext", "+nontrapping-fptoint"),
)
# On ARM it is the other way round. The split build is for CPUs like Zen 5, if the loader finds it quicker.
SIMD128_ARM, SIMD128_SPLIT = (
    replace(SIMD128, name=name, unit=unit, base=SIMD128)
    for name, unit in (
        ("simd128_arm", replace(SIMD128.unit, propagates_nan=True)),
        ("simd128_split", replace(SIMD128.unit, spare_integer_pipes=True)),
    )
)
# What Cortex-A8 and A9 have: no fused multiply-add, and no divide.
NEON32 = InstructionSet(
    "neon32",
    VectorUnit(
        16,
        16,
        propagates_nan=True,
        broadcast_takes_slot=True,
        in_order_latency=3,
        loads_take_slots=True,
        converts_bits=32,
        divides_bits=0,
        flushes_denormals=True,
    ),
    "generic",
    ("+armv7-a", "+neon"),
)


def cortex_m_unit(core: Core) -> VectorUnit:
    """Helium flushes denormals, but a second, scalar build of each kernel would not fit in flash."""
    return VectorUnit(
        *((16, 8) if core.helium else (4, 12 if core.thumb2 else 6)),
        propagates_nan=False,
        broadcast_takes_slot=False,
        converts_bits=32,
        divides_bits=32 if core.thumb2 else 0,
        core=core,
    )


# Every Cortex-M runs it; `cortex_m/cores.py` has the others. Firmware may trap unaligned accesses.
ARMV6M = InstructionSet("armv6m", cortex_m_unit(Core()), "cortex-m0", ("+strict-align",))

# CPUs that get other schedules than the rest of their family.
TUNED = {("znver5", AVX512): AVX512_ZEN5}

_X86 = Target("x86", "64-bit x86 Linux", "x86_64", "x86_64-linux-gnu", 4096, (AVX512, AVX2, SSE2))
_IOS = Target(
    *("ios", "iOS 15 or later, and its simulator", "aarch64", "arm64-apple-ios15.0", 16384),
    (replace(NEON, llvm_cpu="apple-a7"),),
    system="ios",
)
_MACOS = Target(
    *("macos", "macOS 11 or later, Apple silicon and Intel", "aarch64", "arm64-apple-macos11.0", 16384),
    (replace(NEON, llvm_cpu="apple-m1"),),
    system="macos",
)
# macOS hides AVX-512 from a thread until it has used it, so a bundle would never choose it.
_INTEL_MAC = replace(
    _MACOS,
    architecture="x86_64",
    triple="x86_64-apple-macos11.0",
    page_size=4096,
    instruction_sets=(AVX2, SSE2),
)
_ARMV7 = Target(
    "armv7",
    "32-bit ARM Linux with NEON",
    "armv7",
    "arm-linux-gnueabihf",
    65536,
    (NEON32,),
    misaligned_tensors="copied",
    address_bits=32,
)
_CORTEX_M = Target(
    "cortex-m",
    "Arm microcontrollers, with no operating system",
    "thumb",
    "thumbv6m-none-eabi",
    0,
    (ARMV6M,),
    system="bare-metal",
    threads=False,
    misaligned_tensors="refused",
    address_bits=32,
)
_WASM = Target(
    "wasm",
    "WebAssembly with SIMD, for browsers and node",
    "wasm32",
    "wasm32-unknown-unknown",
    65536,
    (SIMD128, SIMD128_ARM, SIMD128_SPLIT),
    system="web",
    threads=False,
    address_bits=32,
)
# A phone runs the same code on in-order cores and on large ones. The tiles are the latter's.
_ANDROID = Target(
    "android",
    "Android 7 or later: ARM phones, and the x86-64 emulator",
    "aarch64",
    "aarch64-linux-android",
    16384,
    (replace(NEON, unit=replace(NEON.unit, hoists_sums=False, in_order_latency=4)),),
    system="android",
)
_ANDROID_COMPANIONS = tuple(
    replace(each, name=_ANDROID.name, triple=triple, page_size=_ANDROID.page_size, system=_ANDROID.system)
    for each, triple in (
        (_ARMV7, "arm-linux-androideabi"),
        (replace(_X86, instruction_sets=(AVX2, SSE2)), "x86_64-linux-android"),
    )
)

TARGETS = {
    target.name: target
    for target in (
        _X86,
        Target("arm", "64-bit ARM Linux", "aarch64", "aarch64-linux-gnu", 65536, (NEON,)),
        _ARMV7,
        replace(_ANDROID, companions=_ANDROID_COMPANIONS),
        replace(_IOS, companions=(replace(_IOS, triple=f"{_IOS.triple}-simulator"),)),
        replace(_MACOS, companions=(_INTEL_MAC,)),
        replace(
            _X86,
            name="windows",
            description="64-bit x86 Windows",
            triple="x86_64-w64-windows-gnu",
            system="windows",
        ),
        _WASM,
        _CORTEX_M,
    )
}
# Where the compiler itself runs, and what a GPU sits beside.
HOSTS = {name: TARGETS[name] for name in ("x86", "arm")}
CUDA = GpuTarget(
    "cuda", "NVIDIA GPUs on Linux", ("sm_100", "sm_90", "sm_87", "sm_80", "compute_90"), TARGETS["x86"]
)
# GPUs that come only on a board with an ARM CPU: Jetson Orin and Thor, and GB10.
INTEGRATED_GPUS = {"sm_87", "sm_101", "sm_121"}
