"""The instructions that each layer executes, counted while the emulator runs one sample."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tropc.backends.binaries import read_code
from tropc.backends.instructions import ARCHITECTURES
from tropc.profiling.classes import CLASSIFIERS, class_of
from tropc.profiling.fields import ARITHMETIC, CLASSES, Report
from tropc.runtime.manifest import Manifest
from tropc.runtime.tracing import Blocks, Tracer


def count_instructions(manifest: Manifest, library: bytes, inputs: Sequence[np.ndarray]) -> list[Report]:
    """`instructions` and `lanes` by class, for each entry of `Tracer.trace`."""
    architecture, tracer = read_code(library)[0].architecture, Tracer(manifest, library)

    @cache
    def in_block(address: int, size: int) -> list[tuple[str, int]]:
        return [
            (class_of(architecture, mnemonic), CLASSIFIERS[architecture].lanes(mnemonic, operands))
            for mnemonic, operands in ARCHITECTURES[architecture].decode(tracer.code(address, size), address)
        ]

    def tally(blocks: Blocks) -> Report:
        instructions, lanes = dict.fromkeys(CLASSES, 0), dict.fromkeys(ARITHMETIC, 0)
        for block, times in blocks.items():
            for name, width in in_block(*block):
                instructions[name] += times
                if name in lanes:
                    lanes[name] += times * width
        return {"instructions": instructions, "lanes": lanes}

    return list(map(tally, tracer.trace(inputs)))
