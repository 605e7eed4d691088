"""Name the kernels of a program. Those that differ only in where their pointers point share a function."""

from tropc.backends.targets import InstructionSet
from tropc.ir.program import Kernel, Nest, Part, Program, kernels_of
from tropc.ir.stencil import Stencil


def _is_fast_tropical(part: Part) -> bool:
    if isinstance(part, Nest):
        return part.arithmetic.combine == "add" and not (part.is_on_words or part.careful or part.scale)
    return isinstance(part, Stencil) and not part.careful


def _builder(kernel: Kernel, instruction_set: InstructionSet) -> InstructionSet:
    """The set that holds the kernel's code."""
    is_own = any(map(_is_fast_tropical, kernel.parts))
    return instruction_set if is_own else instruction_set.base or instruction_set


class Symbols:
    def __init__(self, bundle_name: str, program: Program) -> None:
        self._prefix = bundle_name
        self._numbers: dict[int, int] = {}
        self._functions: dict[int, Kernel] = {}
        # Compared as text, because NaN is unequal to itself and -0.0 equals 0.0.
        by_text: dict[str, int] = {}
        for kernel in kernels_of(program.steps):
            function = kernel.on_parameters()
            self._numbers[id(kernel)] = number = by_text.setdefault(repr(function), len(by_text))
            self._functions[number] = function

    def _symbol(self, number: int, instruction_set: InstructionSet) -> str:
        return f"{self._prefix}_kernel{number}_{instruction_set.name}"

    def number(self, kernel: Kernel) -> int:
        return self._numbers[id(kernel)]

    def of(self, kernel: Kernel, instruction_set: InstructionSet) -> str:
        return self._symbol(self.number(kernel), _builder(kernel, instruction_set))

    def functions(self, instruction_set: InstructionSet) -> dict[str, Kernel]:
        return {
            self._symbol(number, instruction_set): kernel
            for number, kernel in self._functions.items()
            if _builder(kernel, instruction_set) == instruction_set
        }
