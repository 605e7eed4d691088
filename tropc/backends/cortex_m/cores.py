"""The cores that `--cpu` names, with GCC's suffixes for the parts that a chip's maker may leave out."""

from dataclasses import replace

from tropc.backends.targets import InstructionSet, Target, cortex_m_unit
from tropc.errors import TropcError
from tropc.ir.machine import Core

_MAINLINE = ("armv8m", "fpv5", ("nofp", "nodsp"))
_HELIUM = ("helium", "fpv5", ("nofp", "nomve", "nomve.fp"))
# The architecture, the FPU, and the suffixes that the core takes. Cortex-M23 gains nothing over Armv6-M.
CORES = {
    **dict.fromkeys(("cortex-m0", "cortex-m0plus", "cortex-m1", "cortex-m23"), ("armv6m", "", ())),
    "cortex-m3": ("armv7m", "", ()),
    "cortex-m4": ("armv7em", "fpv4", ("nofp",)),
    "cortex-m7": ("armv7em", "fpv5", ("nofp",)),
    **dict.fromkeys(("cortex-m33", "cortex-m35p"), _MAINLINE),
    **dict.fromkeys(("cortex-m52", "cortex-m55", "cortex-m85"), _HELIUM),
}
_TRIPLES = {
    "armv7m": "thumbv7m",
    "armv7em": "thumbv7em",
    "armv8m": "thumbv8m.main",
    "helium": "thumbv8.1m.main",
}


def _spelled_out(cpu: str) -> str:
    return "cortex-m0plus" if cpu == "cortex-m0+" else cpu


def core_name(cpu: str) -> str:
    return _spelled_out(cpu).partition("+")[0]


def for_core(target: Target, cpu: str) -> Target:
    """`cpu` starts with one of `CORES`."""
    cpu = _spelled_out(cpu)
    name, *lacks = cpu.split("+")
    architecture, fpu, suffixes = CORES[name]
    if unknown := [suffix for suffix in lacks if suffix not in suffixes]:
        known = " and ".join(f"+{suffix}" for suffix in suffixes) or "no suffix"
        raise TropcError(f"--cpu: {name} has no option {'+' + unknown[0]!r}. It takes {known}.")
    if architecture == "armv6m":
        return replace(target, cpu=cpu)
    if "nomve" in lacks:
        name, architecture = "cortex-m33", "armv8m"

    fpu, is_helium = fpu * ("nofp" not in lacks), architecture == "helium"
    core = Core(
        thumb2=True,
        dsp=architecture != "armv7m" and "nodsp" not in lacks,
        fpu=bool(fpu),
        has_maxnum=fpu == "fpv5",
        helium=is_helium,
        float_vectors=is_helium and bool(fpu) and "nomve.fp" not in lacks,
    )
    features = [
        *target.instruction_sets[0].llvm_features,
        "-fp64",
        *["-dsp"] * (not core.dsp),
        *["-mve.fp"] * (not core.float_vectors),
        *["-vfp2sp"] * (not fpu),
        *["-fpregs"] * (not fpu and not is_helium),
    ]
    parts = [
        architecture,
        "dsp" * (architecture == "armv8m" and core.dsp),
        "int" * (is_helium and not core.float_vectors),
        fpu * (not core.float_vectors),
    ]
    instruction_set = InstructionSet(
        "_".join(filter(None, parts)), cortex_m_unit(core), name, tuple(features)
    )
    return replace(
        target, cpu=cpu, triple=f"{_TRIPLES[architecture]}-none-eabi", instruction_sets=(instruction_set,)
    )
