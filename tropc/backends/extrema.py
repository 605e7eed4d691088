"""The comparisons of a tropical kernel, in the instructions that are quickest for what they can meet."""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from tropc.backends import float_order, tir
from tropc.backends.tir import Expr
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_FUNCTION, Arithmetic, Reducer
from tropc.passes.bunching import terms_as_integers

COMBINE = {"add": tirx.Add, "multiply": tirx.Mul}
# The same choice among signed integers if it is not negative, and among unsigned ones if all floats are.
_ON_BITS = {"max": (tirx.Max, tirx.Min), "min": (tirx.Min, tirx.Max)}


def on_bits(pick: Callable[[Expr, Expr], Expr], dtype: str, values: Sequence[Expr]) -> Expr:
    integers = [tirx.reinterpret(tir.vector_type(dtype, tir.lanes_of(value)), value) for value in values]
    return tirx.reinterpret(values[0].ty, functools.reduce(pick, integers))


def reduction_step(
    reducer: Reducer, arithmetic: Arithmetic, unit: VectorUnit, *, may_meet_nan: bool
) -> Callable[[Expr, Expr], Expr]:
    """One step of a reduction. Where no NaN can appear, it is one instruction on every large processor."""
    name = REDUCER_FUNCTION[reducer]
    if name in COMBINE:
        return COMBINE[name]
    if may_meet_nan or unit.propagates_nan:
        return functools.partial(float_order.keeping_nan, name, unit)
    if arithmetic.orders_as_integers and unit.compares_integers:
        signed, unsigned = _ON_BITS[reducer]
        pick, dtype = (unsigned, "uint32") if arithmetic.winners_are_negative else (signed, "int32")
        # Or LLVM regroups the comparisons of several taps, and runs out of registers.
        return lambda a, b: tir.opaque(on_bits(pick, dtype, (a, b)))
    return functools.partial(float_order.of_numbers, name, unit)


def extreme_of(
    values: Sequence[Expr], arithmetic: Arithmetic, unit: VectorUnit, *, by_sign: bool = True
) -> Expr:
    """The window's min or max of floats that are not NaN, sharing the work between float and integer pipes.

    Among the bit patterns, the signed maximum is the largest float if any is positive, and the unsigned
    minimum is if none is. For the smallest float, all of that is mirrored. The first one's sign says which it
    is. Without `by_sign` both are compared as floats, which is measured to suit code with many loads.
    """
    step = reduction_step(arithmetic.window, arithmetic, unit, may_meet_nan=False)
    as_integers = terms_as_integers(len(values))
    if not unit.spare_integer_pipes or arithmetic.orders_as_integers or not as_integers:
        return functools.reduce(step, values)
    signed, unsigned = _ON_BITS[arithmetic.window]
    integers, floats = values[:as_integers], values[as_integers:]
    if_positive, if_negative = on_bits(signed, "int32", integers), on_bits(unsigned, "uint32", integers)
    if not by_sign:
        return functools.reduce(step, [*floats, if_positive, if_negative])
    lanes = tir.lanes_of(if_positive)
    bits = tirx.reinterpret(tir.vector_type("int32", lanes), if_positive)
    is_negative = tirx.LT(bits, tir.splat(tirx.const(0, "int32"), lanes))
    return functools.reduce(step, floats, tirx.Select(is_negative, if_negative, if_positive))
