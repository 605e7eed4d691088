"""Keep denormal floats on a vector unit that takes them for 0, as ARMv7's NEON does.

Each kernel that computes on floats is built twice: for NEON, and for the scalar unit, which follows IEEE. The
second runs only after the first has flushed something (see `runtime/c/cpu-armv7.h`). Both have the same tiles
and add in the same order, so results never depend on which ran, nor threads' shares on which is running.
"""

from dataclasses import replace

from tropc.backends.targets import InstructionSet, Target
from tropc.ir.expression import calls
from tropc.ir.fold import Fold
from tropc.ir.operations import FLOAT32
from tropc.ir.program import Assignment, Kernel, Part, Reduction


def _computes_on_floats(part: Part) -> bool:
    assert not isinstance(part, Fold)
    if isinstance(part, Assignment):
        expressions = [part.expression]
    else:
        expressions = [part.epilogue, *([part.expression] if isinstance(part, Reduction) else [])]
    functions = {call.function for expression in expressions for call in calls(expression)}
    has_floats = any(view.buffer.dtype == FLOAT32 for view in part.views)
    is_copy = isinstance(part, Assignment) and not functions
    return (has_floats and not is_copy) or bool(functions & {"to_float32", "as_float32"})


def may_flush(kernel: Kernel) -> bool:
    return any(map(_computes_on_floats, kernel.parts))


def scalar_builds(target: Target) -> list[InstructionSet]:
    """One if the target flushes, and otherwise none."""
    (best, *_), unit = target.instruction_sets, target.unit
    if not unit.flushes_denormals:
        return []
    scalar = replace(unit, flushes_denormals=False, compact=True)
    return [InstructionSet("vfp", scalar, best.llvm_cpu, (*best.llvm_features, "-neon"))]
