"""What `--cpu` means on ARM: tiles and an order of instructions for that core, never a new instruction."""

from dataclasses import replace

from tropc.backends.targets import InstructionSet, Target
from tropc.errors import TropcError

# The 64-bit cores that issue in order, and how many vector instructions pass before a result is ready.
IN_ORDER_LATENCIES = {
    **dict.fromkeys(("cortex-a34", "cortex-a35", "cortex-a53"), 6),
    **dict.fromkeys(("cortex-a55", "cortex-a320", "cortex-a510", "cortex-a520", "cortex-a520ae"), 4),
}
# In 32-bit code, these too take one cycle for a whole vector, so more instructions pass than on older cores.
_WIDE_IN_ARMV7 = 4


def _for_aarch64(base: InstructionSet, cpu: str) -> InstructionSet:
    latency = IN_ORDER_LATENCIES.get(cpu, 0)
    unit = replace(
        base.unit, hoists_sums=not latency, in_order_latency=latency, loads_take_slots=bool(latency)
    )
    return replace(base, unit=unit, tuned_for=cpu)


def _for_armv7(base: InstructionSet, cpu: str, features: set[str]) -> InstructionSet:
    if "neon" not in features:
        raise TropcError(
            f"--cpu: {cpu} has no NEON, which 32-bit ARM bundles need. "
            "Name a Cortex-A core, or for a microcontroller give --target cortex-m."
        )
    is_wide = "v8" in features or cpu in ("cortex-a12", "cortex-a15", "cortex-a17", "krait")
    return replace(base, unit=replace(base.unit, in_order_latency=_WIDE_IN_ARMV7)) if is_wide else base


def tuned_for_arm(target: Target, cpu: str, features: set[str]) -> Target:
    """`features` are LLVM's for that CPU."""
    (base,) = target.instruction_sets
    tuned = _for_armv7(base, cpu, features) if target.architecture == "armv7" else _for_aarch64(base, cpu)
    return replace(target, cpu=cpu, instruction_sets=(tuned,))
