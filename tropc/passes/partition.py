"""Choose the work that threads may share.

Before:  kernel(...);  slice 0;  slice 1;  ...
After:   kernel(..., first, stop), in as many tasks as its time is worth;  the slices side by side

No kernel is duplicated or rescheduled, so the results are the same bits on any number of threads.
Work that would not repay handing it to another core stays whole.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.program import (
    Assignment,
    Kernel,
    Layer,
    Nest,
    Part,
    Program,
    Reduction,
    Step,
    usual_kernel,
    with_fields,
)
from tropc.ir.stencil import Stencil
from tropc.passes.staging import assignment_cycles, floor_power_of_two
from tropc.passes.stencils.tiling import stencil_cycles
from tropc.passes.tiling import nest_cycles

# In estimated cycles: the least work for one task, and for a thread that may have to be woken first.
TASK_CYCLES = 6_000
WAKING_CYCLES = 150_000
FEWEST_TASKS, MOST_TASKS = 4, 256
_CALL_CYCLES = 20
# Below this part of a sample's time, threads are better spent on whole samples, even if some stay idle.
_MOST = 0.75


@dataclass(frozen=True)
class Sharing:
    """How to spread a batch. `samples_per_thread` is the power of two that is worth waking a thread for."""

    samples_per_thread: int = 1
    shares_most_of_sample: bool = False


def _part_cycles(part: Part, unit: VectorUnit) -> float:
    if isinstance(part, Nest):
        return nest_cycles(part, unit.on(part.x.buffer.dtype))
    if isinstance(part, Stencil):
        return stencil_cycles(part, unit.on(part.x.buffer.dtype))
    assert isinstance(part, Assignment | Reduction)
    vectors = part.views[0].size / unit.lanes
    arithmetic = vectors * len(set(calls(part.expression))) / 2
    if isinstance(part, Assignment):
        return arithmetic + assignment_cycles(part, unit)
    return arithmetic + vectors * (1 + len(part.sources)) / 2


def _cycles(steps: Iterable[Step], unit: VectorUnit) -> float:
    return sum(
        _CALL_CYCLES + sum(_part_cycles(part, unit) for part in usual_kernel(step).parts) for step in steps
    )


def _can_be_shared(kernel: Kernel) -> bool:
    """Each task runs its stretch of every part, so no part may read what another writes, as borders do."""
    assignments = [part for part in kernel.parts if isinstance(part, Assignment)]
    written = {part.target.buffer for part in assignments if part.target}
    is_chained = any(source.buffer in written for part in assignments for source in part.sources)
    has_one_result = all(
        isinstance(part, Reduction) and math.prod(part.target.shape[: part.kept_axes]) == 1
        for part in kernel.parts
    )
    return not (is_chained and len(kernel.parts) > 1) and not has_one_result


def _in_tasks(step: Step, unit: VectorUnit) -> Step:
    worth = min(MOST_TASKS, int(_cycles([step], unit) / TASK_CYCLES))
    if worth < FEWEST_TASKS or not _can_be_shared(usual_kernel(step)):
        return step
    return with_fields(step, tasks=floor_power_of_two(worth))


def _shared_layer(layer: Layer, unit: VectorUnit) -> Layer:
    sliced = [step for steps in layer.slices for step in steps]
    return replace(
        layer,
        steps=tuple(_in_tasks(step, unit) for step in layer.steps),
        side_by_side=len(layer.slices) > 1 and not any(usual_kernel(step).refuses_nan for step in sliced),
    )


def _shared_steps(layer: Layer) -> list[Step]:
    return [step for step in layer.steps if layer.side_by_side or usual_kernel(step).tasks > 1]


def partition(program: Program, unit: VectorUnit) -> tuple[Program, Sharing]:
    if program.block:
        sample, sharing = partition(replace(program, block=None), unit)
        return replace(sample, block=partition(program.block, unit)[0]), sharing
    layers = [_shared_layer(layer, unit) for layer in program.all_layers]
    whole = max(_CALL_CYCLES, _cycles(program.steps, unit))
    shared = _cycles((step for layer in layers for step in _shared_steps(layer)), unit)
    samples_per_thread = 1 << max(0, math.ceil(math.log2(WAKING_CYCLES / whole)))
    if shared < 2 * WAKING_CYCLES:
        return program, Sharing(samples_per_thread)
    program = replace(program, layers=tuple(layers[:-1]), closing=layers[-1])
    return program, Sharing(samples_per_thread, shared > _MOST * whole)
