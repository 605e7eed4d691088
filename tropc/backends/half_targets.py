"""The form of a target that computes in fp16, or the refusal for one that cannot."""

import textwrap
from dataclasses import replace

from tropc.backends import llvm_cpus
from tropc.backends.selection import NATIVE
from tropc.backends.targets import TARGETS, GpuTarget, Target
from tropc.errors import TropcError
from tropc.runtime import host

_FEATURE = "fullfp16"
_ARM = TARGETS["arm"]


def _has_halves(cpu: str) -> bool:
    return _FEATURE in llvm_cpus.features(_ARM.triple, cpu)


def cpus_with_halves() -> list[str]:
    return list(filter(_has_halves, llvm_cpus.names(_ARM.triple)))


def _refusal(target: Target) -> TropcError:
    remedy = "These have it, and a bundle for one runs on them all. Give one as --cpu"
    # By the whole target's row, since --cpu may have left only a slice of another architecture.
    if TARGETS.get(target.name, target).architecture != _ARM.architecture:
        targets = ", ".join(name for name, each in TARGETS.items() if each.architecture == _ARM.architecture)
        problem = f"target {target.name} has no half arithmetic"
        remedy = f"Give --target cuda, or a 64-bit ARM target ({targets}) with one of these as --cpu"
    elif target.cpu or target.name == NATIVE:
        problem = f"{target.cpu or target.description} has no half arithmetic"
    else:
        problem = f"without --cpu, target {target.name} includes CPUs that have no half arithmetic"
    cpus = textwrap.fill(", ".join(cpus_with_halves()), 100, break_on_hyphens=False)
    return TropcError(f"--precision fp16: {problem}. {remedy}:\n{cpus}")


def _with_halves(target: Target) -> Target:
    (base,) = target.instruction_sets
    features = (*(each for each in base.llvm_features if each != f"-{_FEATURE}"), f"+{_FEATURE}", "-fp16fml")
    halves = replace(base, name=host.HALF_SET, llvm_features=features)
    return replace(target, instruction_sets=(halves,), companions=())


def with_half_arithmetic(target: Target | GpuTarget) -> Target | GpuTarget:
    """Of a target with several architectures, only 64-bit ARM remains."""
    if isinstance(target, GpuTarget):
        return target
    slices = [each for each in target.slices if each.architecture == _ARM.architecture]
    is_this_machine = target.name == NATIVE and host.runs(_ARM.architecture, host.HALF_SET)
    if not slices or not (_has_halves(target.cpu) if target.cpu else is_this_machine):
        raise _refusal(target)
    first, *others = map(_with_halves, slices)
    return replace(first, companions=tuple(others))
