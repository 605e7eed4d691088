"""Run the copies that pack constants now, and gather the results into the one block that a bundle embeds.

Before:  packed = copy(weights);  kernel(..., packed)
After:   kernel(..., block + offset)
"""

from dataclasses import dataclass, replace

import numpy as np

from tropc.ir.expression import evaluate
from tropc.ir.program import Assignment, Kernel, Layer, Program, Step, kernels_of
from tropc.ir.view import Buffer, Storage
from tropc.passes.plan_memory import ALIGNMENT, aligned


@dataclass(frozen=True)
class Constants:
    block: bytes
    offsets: dict[Buffer, int]


class _Contents(dict[Buffer, np.ndarray]):
    def __missing__(self, buffer: Buffer) -> np.ndarray:
        self[buffer] = np.zeros(buffer.size, buffer.dtype) if buffer.data is None else buffer.data.ravel()
        return self[buffer]


def _fold(step: Step, contents: _Contents) -> bool:
    """Run a step if it writes a constant, and say whether it did."""
    if not isinstance(step, Kernel) or any(buffer.storage is not Storage.CONSTANT for buffer in step.buffers):
        return False
    for part in step.parts:
        assert isinstance(part, Assignment)
        target, *sources = (view.select(contents[view.buffer]) for view in part.views)
        target[...] = evaluate(part.expression, sources)
    return True


def pack_constants(program: Program) -> tuple[Program, Constants]:
    contents = _Contents()

    def without_folded(layer: Layer) -> Layer:
        return replace(layer, steps=tuple(step for step in layer.steps if not _fold(step, contents)))

    program = program.with_layers(without_folded)
    block, offsets, by_content = bytearray(), {}, dict[bytes, int]()
    for kernel in kernels_of(program.steps):
        for buffer in kernel.buffers:
            if buffer.storage is Storage.CONSTANT and buffer not in offsets:
                content = contents[buffer].tobytes()
                if content not in by_content:
                    by_content[content] = len(block)
                    block += content.ljust(aligned(len(content)), b"\0")
                offsets[buffer] = by_content[content]
    # The last vector of a row may overhang its buffer.
    return program, Constants(bytes(block) + bytes(ALIGNMENT if block else 0), offsets)
