"""Turn `--target`, `--cpu` and `--host` into a target."""

import difflib
import platform
from dataclasses import replace

from tropc.backends import llvm_cpus
from tropc.backends.arm_cores import tuned_for_arm
from tropc.backends.cortex_m.cores import CORES, core_name, for_core
from tropc.backends.cuda import nvrtc
from tropc.backends.targets import (
    AVX2,
    AVX512,
    CUDA,
    HOSTS,
    INTEGRATED_GPUS,
    SSE2,
    TARGETS,
    TUNED,
    GpuTarget,
    Target,
)
from tropc.errors import TropcError
from tropc.runtime import host

NATIVE = "native"
_FAMILIES = ("x86", "arm", "armv7")  # a target for each of LLVM's lists of CPUs
_OLDEST_GPU = 75  # the disassembler on PyPI reads nothing older, so the audit could not
_X86_LEVELS = {
    AVX512: {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    AVX2: {"avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c"},
    SSE2: {"sse2", "64bit"},
}


def native_target() -> Target | None:
    """This machine's family, with only the best instruction set that it runs."""
    for target in HOSTS.values():
        for instruction_set in target.instruction_sets:
            if host.runs(target.architecture, instruction_set.name):
                instruction_set = TUNED.get((host.cpu_name(), instruction_set), instruction_set)
                return replace(
                    target, name=NATIVE, description="this machine", instruction_sets=(instruction_set,)
                )
    return None


def _unknown_cpu(target: Target, cpu: str) -> TropcError:
    """A CPU of another family most likely means that --target was left out."""
    if target.unit.core:
        known = list(CORES)
    else:
        known = list(dict.fromkeys(name for each in target.slices for name in llvm_cpus.names(each.triple)))
    if core_name(cpu) in CORES:
        owners = ["cortex-m"]
    else:
        owners = [name for name in _FAMILIES if llvm_cpus.exists(TARGETS[name].triple, cpu)]
    if owners:
        remedy = f"It belongs to --target {' or '.join(owners)}."
    elif close := difflib.get_close_matches(cpu, known):
        remedy = f"Did you mean {' or '.join(close)}?"
    else:
        remedy = f"Known CPUs: {', '.join(known)}."
    return TropcError(f"--cpu: target {target.name} has no CPU {cpu!r}. {remedy}")


def _for_cpu(target: Target, cpu: str) -> Target:
    """Of a target with several architectures, only those that have such a CPU remain."""
    if target.system == "web":
        raise TropcError(
            "--cpu: a wasm bundle runs on any CPU, since the engine compiles it. Leave --cpu out."
        )
    if target.unit.core:
        if core_name(cpu) not in CORES:
            raise _unknown_cpu(target, cpu)
        return for_core(target, cpu)
    fitting = [each for each in target.slices if llvm_cpus.exists(each.triple, cpu)]
    if not fitting:
        raise _unknown_cpu(target, cpu)
    first, *others = (_tuned(replace(each, companions=()), cpu) for each in fitting)
    return replace(first, companions=tuple(others))


def _tuned(target: Target, cpu: str) -> Target:
    features = llvm_cpus.features(target.triple, cpu)
    if target.architecture != "x86_64":
        return tuned_for_arm(target, cpu, features)
    for instruction_set, needed in _X86_LEVELS.items():
        if needed <= features and instruction_set in target.instruction_sets:
            instruction_set = TUNED.get((cpu, instruction_set), instruction_set)
            return replace(target, cpu=cpu, instruction_sets=(instruction_set,))
    raise TropcError(f"--cpu: {cpu} is not a 64-bit CPU. Name a newer one, or leave --cpu out.")


def _gpu_images(cpu: str) -> tuple[str, ...]:
    known = [name for name in nvrtc.supported_architectures() if int(name[3:]) >= _OLDEST_GPU]
    named = [name.strip() for name in str(cpu).split(",")]
    if unknown := [name for name in named if name not in known]:
        raise TropcError(
            f"--cpu: target cuda has no architecture {unknown[0]!r}. Name one or more of {','.join(known)}."
        )
    return tuple(name for name in reversed(known) if name in named)


def cuda_target(cpu: str | None = None, host_name: str | None = None) -> GpuTarget:
    images = CUDA.images if cpu is None else _gpu_images(cpu)
    if host_name is None:
        host_name = "arm" if set(images) <= INTEGRATED_GPUS or platform.machine() == "aarch64" else "x86"
    if str(host_name) not in HOSTS:
        raise TropcError(f"--host: unknown host {host_name!r}. The hosts are {', '.join(HOSTS)}.")
    return replace(CUDA, images=images, host=HOSTS[host_name], cpu=cpu)


def select_target(name: str, cpu: str | None = None, host_name: str | None = None) -> Target | GpuTarget:
    if name == CUDA.name:
        return cuda_target(cpu, host_name)
    if host_name is not None:
        raise TropcError("--host names the CPU beside a GPU. Leave it out, or add --target cuda.")
    target = native_target() if name == NATIVE else TARGETS.get(name)
    if target is None:
        problem = (
            "this machine is not x86-64 or ARM64 Linux" if name == NATIVE else f"unknown target {name!r}"
        )
        raise TropcError(f"--target: {problem}. The targets are {', '.join([NATIVE, *TARGETS, CUDA.name])}.")
    return target if cpu is None else _for_cpu(target, str(cpu))
