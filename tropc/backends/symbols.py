"""Name the kernels of a program. Kernels that differ only in their buffers share one function."""

from dataclasses import replace

from tropc.backends.targets import InstructionSet
from tropc.ir.program import Kernel, Program, kernels_of
from tropc.ir.view import Buffer, Storage


def _signature(kernel: Kernel) -> str:
    numbered = {
        buffer: Buffer(index, Storage.ARENA, buffer.dtype) for index, buffer in enumerate(kernel.buffers)
    }
    parts = [
        part.with_views([replace(v, buffer=numbered[v.buffer]) for v in part.views]) for part in kernel.parts
    ]
    # Text, because NaN is unequal to itself and -0.0 equals 0.0.
    return repr((parts, kernel.reports_to is None))


class Symbols:
    def __init__(self, bundle_name: str, program: Program) -> None:
        self._prefix = bundle_name
        self._numbers: dict[int, int] = {}
        self._distinct: list[Kernel] = []
        by_signature: dict[str, int] = {}
        for kernel in kernels_of(program.steps):
            number = by_signature.setdefault(_signature(kernel), len(by_signature))
            self._numbers[id(kernel)] = number
            if number == len(self._distinct):
                self._distinct.append(kernel)

    def of(self, kernel: Kernel, instruction_set: InstructionSet) -> str:
        return f"{self._prefix}_kernel{self._numbers[id(kernel)]}_{instruction_set.name}"

    def functions(self, instruction_set: InstructionSet) -> dict[str, Kernel]:
        return {self.of(kernel, instruction_set): kernel for kernel in self._distinct}
