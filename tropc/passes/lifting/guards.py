"""See through the guard that carries infinities and NaN past a copying convolution, as kornia's does.

Before:  y = where(test1, inf, where(test2, ..., path(where(test0, 0, x))))
After:   y = path(x)

Only if `path` is reshapes, copying convolutions and a finite bias, and if in each of four cases (an element
of x is finite, +inf, -inf or NaN) the tests provably choose the branch that leaves it as it was.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tropc.ir.expression import FUNCTIONS, IDENTITY, interpret
from tropc.ir.operations import LINEAR, Convolution, Elementwise, Operation, Reshape, Value, single_call
from tropc.passes.lifting.misses import NotLifted, require
from tropc.passes.lifting.steps import Action, step_of

Producers = Mapping[Value, Operation]
_FINITE, _FINITE_MAGNITUDE = object(), object()
_MAX_TEST_OPERATIONS = 64


def copies_its_input(operation: Operation) -> bool:
    if not isinstance(operation, Convolution) or operation.w.data is None:
        return False
    if operation.arithmetic != LINEAR or operation.scale or operation.epilogue != IDENTITY:
        return False
    filters = operation.w.data.reshape(len(operation.w.data), -1)
    return np.count_nonzero(filters) == len(filters) and bool((filters.max(axis=1) == 1).all())


def _is_copy(operation: Operation) -> bool:
    """Padding would add elements that none of the four cases covers."""
    if isinstance(operation, Convolution):
        return copies_its_input(operation) and not np.any(operation.pads)
    return isinstance(operation, Reshape)


def _same_copy(a: Operation, b: Operation) -> bool:
    def outline(op: Operation) -> tuple[object, ...]:
        if isinstance(op, Convolution) and op.w.data is not None:
            return (op.output.shape, op.strides, op.dilations, op.groups, op.w.shape, op.w.data.tobytes())
        return (op.output.shape,)

    return outline(a) == outline(b)


def _apply(function: str, *arguments: Any) -> Any:
    """`function`, where an argument may be any finite number. The result must not depend on which."""
    unknown = [a for a in arguments if a is _FINITE or a is _FINITE_MAGNITUDE]
    if not unknown:
        return FUNCTIONS[function].reference(*arguments)
    if function == "absolute":
        return _FINITE_MAGNITUDE
    require(function in ("equal", "less"))
    if len(unknown) == 2:
        require(unknown[0] is unknown[1])
    else:
        require(not any(np.isfinite(a) for a in arguments if a is not unknown[0]))
    return FUNCTIONS[function].reference(*(0.0 if a is unknown[0] else a for a in arguments))


_ON_CASES = {function: partial(_apply, function) for function in FUNCTIONS}


def _outcome(test: Value, copies: list[Operation], x: Value, case: Any, producers: Producers) -> bool:
    """What `test` says of an element of `x`. It must make the same `copies` as the value that it guards."""
    known: dict[tuple[Value, int], Any] = {(x, 0): case}
    visits = iter(range(_MAX_TEST_OPERATIONS))

    def visit(value: Value, copied: int) -> Any:
        if value.data is not None:
            require((value.data == value.data.flat[0]).all())
            return value.data.flat[0]
        if (value, copied) not in known:
            operation = producers.get(value)
            if operation is None or next(visits, None) is None:
                raise NotLifted
            if isinstance(operation, Elementwise):
                require(all(v.data is not None or v.shape == value.shape for v in operation.operands))
                operands = [visit(operand, copied) for operand in operation.operands]
                result = interpret(operation.expression, operands, lambda literal: literal.value, _ON_CASES)
            else:
                require(copied and _is_copy(operation) and _same_copy(operation, copies[copied - 1]))
                result = visit(operation.inputs[0], copied - 1)
                require(isinstance(result, np.ndarray | np.generic) and np.isfinite(result))
            known[value, copied] = result
        return known[value, copied]

    return bool(visit(test, len(copies)))


def _replacement(operation: Operation | None) -> tuple[Value, float, Value] | None:
    """The test, the number and the other branch of `where(test, number, value)`, with a run-time test."""
    match single_call(operation):
        case ("where", (test, number, value)) if test.data is None and value.data is None:
            if operation and number.data is not None and not number.shape:
                return (test, number.data.item(), value) if value.shape == operation.output.shape else None
    return None


def _is_finite_bias(operation: Operation) -> bool:
    step = step_of(operation)
    if step is None or step.action is not Action.ADD or not step.constants:
        return False
    return step.variables[0].shape == step.output.shape and bool(np.isfinite(step.constants[0]).all())


def unguarded(last: Operation, producers: Producers) -> tuple[Value, list[Operation]] | None:
    """`x` and `path`, if `last` ends a guard."""
    restorers: list[tuple[Value, float]] = []
    operation: Operation | None = last
    while found := _replacement(operation):
        restorers.append(found[:2])
        operation = producers.get(found[2])
    path: list[Operation] = []
    while restorers and operation and (_is_copy(operation) or (not path and _is_finite_bias(operation))):
        path.insert(0, operation)
        operation = producers.get(next(value for value in operation.inputs if value.data is None))
    if not path or not (found := _replacement(operation)) or not math.isfinite(found[1]):
        return None

    (is_cleared, _, x), copies = found, list(filter(_is_copy, path))
    try:
        for case in (_FINITE, math.inf, -math.inf, math.nan):
            require(_outcome(is_cleared, [], x, case, producers) == (case is not _FINITE))
            chosen = (number for test, number in restorers if _outcome(test, copies, x, case, producers))
            require(repr(next(chosen, _FINITE)) == repr(case))
    except NotLifted:
        return None
    return x, path
