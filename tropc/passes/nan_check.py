"""End a run with an error if an input holds NaN, which no integer stands for.

On a CPU the inputs are scanned while they are converted, where one kernel reads all of an input.
"""

import math
from dataclasses import replace

import numpy as np

from tropc.ir.expression import IDENTITY, Literal, call
from tropc.ir.machine import Gpu, VectorUnit
from tropc.ir.operations import FLOAT32, INT32
from tropc.ir.program import Assignment, Kernel, Layer, Program, Reduction, Step
from tropc.ir.view import Buffer, Storage, View
from tropc.runtime.status import Status


def _reads_all_of(step: Step, buffer: Buffer) -> bool:
    if not isinstance(step, Kernel) or step.reports_to or len(step.parts) > 1:
        return False
    (part,), read = step.parts, np.zeros(buffer.size, bool)
    if not isinstance(part, Assignment) or part.offsets:
        return False
    for view in part.sources:
        if view.buffer is buffer:
            view.select(read)[...] = True
        elif view.buffer.dtype == FLOAT32:
            return False
    return bool(read.all())


def _scanning(kernel: Kernel) -> Kernel:
    return replace(kernel, reports_to="x", refuses_nan=True)


def _with_scan(layers: list[Layer], buffer: Buffer, machine: VectorUnit | Gpu) -> list[Layer]:
    whole = View(buffer, (buffer.size,), (1,))
    if isinstance(machine, Gpu):
        status = call("where", call("equal", IDENTITY, IDENTITY), 0, Literal(int(Status.NAN_INPUT), "int32"))
        rows = whole.split(0, math.gcd(buffer.size, 4096))
        flag = View.allocate((), Storage.ARENA, dtype=INT32).broadcast(rows.shape)
        check = Kernel((Reduction("max", 1, flag, status, (rows,)),), reports_status=True)
    else:
        for number, layer in enumerate(layers):
            for place, step in enumerate(layer.steps):
                if isinstance(step, Kernel) and _reads_all_of(step, buffer):
                    steps = (*layer.steps[:place], _scanning(step), *layer.steps[place + 1 :])
                    return [*layers[:number], replace(layer, steps=steps), *layers[number + 1 :]]
        check = _scanning(Kernel((Assignment(None, IDENTITY, (whole,)),)))
    return [replace(layers[0], steps=(check, *layers[0].steps)), *layers[1:]]


def with_nan_check(program: Program, machine: VectorUnit | Gpu) -> Program:
    layers = list(program.all_layers)
    for buffer in program.inputs:
        if buffer.dtype == FLOAT32 and buffer.size:
            layers = _with_scan(layers, buffer, machine)
    return replace(program, layers=tuple(layers[:-1]), closing=layers[-1])
