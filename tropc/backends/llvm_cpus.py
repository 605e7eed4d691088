"""What LLVM's tables say of CPUs. TVM takes seconds to load, so it is imported at the first question."""

from typing import Any


def _described(triple: str, **options: str) -> Any:
    import tvm

    return tvm.target.Target({"kind": "llvm", "mtriple": triple, **options})


def exists(triple: str, cpu: str) -> bool:
    from tvm.target import codegen

    return bool(codegen.llvm_is_valid_cpu(cpu, triple))


def names(triple: str) -> list[str]:
    """Aliases, such as apple-m1, exist but are not listed."""
    from tvm.target import codegen

    return list(map(str, codegen.llvm_get_cpu_archlist(_described(triple))))


def features(triple: str, cpu: str) -> set[str]:
    from tvm.target import codegen

    return set(codegen.llvm_get_cpu_features(_described(triple, mcpu=cpu)))
