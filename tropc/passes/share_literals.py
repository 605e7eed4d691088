"""Let the integer layers of a deep stack share their kernels, as float layers do.

Before:  kernel1: clamp(x, -1872, 18263);  kernel2: clamp(x, -1055, 18827);  ...
After:   kernel: clamp(x, table[0], table[1]), with a constant table for each call

Each layer has its own range, and so its own limits and padding. Only where many kernels differ in nothing
else, since a few are better off with immediate operands. Shifts stay literal: they take few values, and not
every instruction set shifts by a variable as quickly.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tropc.ir.expression import FUNCTIONS, Call, Expression, Literal, Operand, evaluate, interpret
from tropc.ir.operations import INT32
from tropc.ir.program import Assignment, Kernel, Layer, Nest, Part, Program, Step
from tropc.ir.view import Buffer, Storage, View

_LEAST_KERNELS = 16
_TAKE_OPERANDS = ("add", "subtract", "minimum", "maximum")

_Typed = tuple[Expression, Any]  # and a value of its type


class _Loader:
    """Lists a kernel's literals in `numbers`. Those at `places`, or all, are loaded from `table` instead."""

    def __init__(self, table: Buffer, places: Container[int] | None = None) -> None:
        self._table, self._places = table, places
        self.numbers: list[int] = []

    def _expression(
        self, expression: Expression, types: list[np.dtype], shape: tuple[int, ...]
    ) -> tuple[Expression, tuple[View, ...]]:
        """Also gives the operands that it needs beyond those of `types`."""
        views: list[View] = []

        def loaded(node: Expression) -> Expression:
            if not isinstance(node, Literal):
                return node
            place = len(self.numbers)
            self.numbers.append(int(node.value))
            if self._places is not None and place not in self._places:
                return node
            views.append(View(self._table, (), (), place).broadcast(shape))
            return Operand(len(types) + len(views) - 1)

        def apply(function: str, *arguments: _Typed) -> _Typed:
            nodes, values = zip(*arguments, strict=True)
            value = FUNCTIONS[function].reference(*values)
            takes_operands = function in _TAKE_OPERANDS and value.dtype == INT32
            return Call(function, tuple(map(loaded, nodes)) if takes_operands else nodes), value

        if isinstance(expression, Literal):
            return loaded(expression) if expression.dtype == INT32.name else expression, tuple(views)
        operands: list[_Typed] = [(Operand(index), np.ones(1, dtype)) for index, dtype in enumerate(types)]
        functions = {name: partial(apply, name) for name in FUNCTIONS}
        with np.errstate(all="ignore"):
            result, _ = interpret(expression, operands, lambda each: (each, evaluate(each, [])), functions)
        return result, tuple(views)

    def _part(self, part: Part) -> Part:
        if isinstance(part, Assignment) and part.target and not part.offsets:
            types = [view.buffer.dtype for view in part.sources]
            expression, views = self._expression(part.expression, types, part.target.shape)
            return replace(part, expression=expression, sources=part.sources + views)
        if isinstance(part, Nest) and part.is_on_words:
            types = [part.result_type, *(view.buffer.dtype for view in part.extras)]
            epilogue, views = self._expression(part.epilogue, types, part.shape)
            return replace(part, epilogue=epilogue, extras=part.extras + views)
        return part

    def kernel(self, kernel: Kernel) -> Kernel:
        return replace(kernel, parts=tuple(map(self._part, kernel.parts)))


def _runs_on_integers(step: Step) -> bool:
    buffers = step.buffers if isinstance(step, Kernel) else ()
    return any(buffer.dtype.kind == "i" and buffer.storage is not Storage.CONSTANT for buffer in buffers)


def share_literals(program: Program) -> Program:
    families: dict[str, dict[int, tuple[Kernel, tuple[int, ...]]]] = defaultdict(dict)
    for step in filter(_runs_on_integers, program.steps):
        assert isinstance(step, Kernel)
        loader = _Loader(Buffer(0, Storage.CONSTANT, INT32))
        general = loader.kernel(step)
        if loader.numbers:
            families[repr(general.on_parameters())][id(step)] = step, tuple(loader.numbers)

    shared: dict[int, Step] = {}
    for family in families.values():
        tables = {numbers: View.of(np.array(numbers, INT32)).buffer for _, numbers in family.values()}
        if len(tables) >= _LEAST_KERNELS:
            columns = zip(*tables, strict=True)
            varying = {place for place, column in enumerate(columns) if len(set(column)) > 1}
            for key, (kernel, numbers) in family.items():
                shared[key] = _Loader(tables[numbers], varying).kernel(kernel)

    def with_shared(layer: Layer) -> Layer:
        return replace(layer, steps=tuple(shared.get(id(step), step) for step in layer.steps))

    return program.with_layers(with_shared)
