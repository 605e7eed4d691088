"""Turn `--target` and `--cpu` into a target."""

import difflib
from dataclasses import replace

from tropc.backends.targets import AVX2, AVX512, SSE2, TARGETS, TUNED, Target
from tropc.errors import TropcError
from tropc.runtime import host

NATIVE = "native"
_X86_LEVELS = {
    AVX512: {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    AVX2: {"avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c"},
    SSE2: {"sse2", "64bit"},
}


def native_target() -> Target | None:
    """This machine's family, with only the best instruction set that it runs."""
    for target in TARGETS.values():
        for instruction_set in target.instruction_sets:
            if host.runs(target.architecture, instruction_set.name):
                instruction_set = TUNED.get((host.cpu_name(), instruction_set), instruction_set)
                return replace(
                    target, name=NATIVE, description="this machine", instruction_sets=(instruction_set,)
                )
    return None


def _for_cpu(target: Target, cpu: str) -> Target:
    import tvm
    from tvm.target import codegen

    known = list(codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": target.triple})))
    if not codegen.llvm_is_valid_cpu(str(cpu), target.triple):
        close = difflib.get_close_matches(str(cpu), known)
        remedy = f"Did you mean {' or '.join(close)}?" if close else f"Known CPUs: {', '.join(known)}."
        raise TropcError(f"--cpu: target {target.name} has no CPU {cpu!r}. {remedy}")
    if target.architecture != "x86_64":
        return replace(target, cpu=cpu, instruction_sets=(replace(target.instruction_sets[0], llvm_cpu=cpu),))

    described = tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": cpu})
    features = set(codegen.llvm_get_cpu_features(described))
    for instruction_set, needed in _X86_LEVELS.items():
        if needed <= features:
            instruction_set = TUNED.get((cpu, instruction_set), instruction_set)
            return replace(target, cpu=cpu, instruction_sets=(instruction_set,))
    raise TropcError(f"--cpu: {cpu} is not a 64-bit CPU. Name a newer one, or leave --cpu out.")


def select_target(name: str, cpu: str | None = None) -> Target:
    target = native_target() if name == NATIVE else TARGETS.get(name)
    if target is None:
        problem = (
            "this machine is not x86-64 or ARM64 Linux" if name == NATIVE else f"unknown target {name!r}"
        )
        raise TropcError(f"--target: {problem}. The targets are {', '.join([NATIVE, *TARGETS])}.")
    return target if cpu is None else _for_cpu(target, cpu)
