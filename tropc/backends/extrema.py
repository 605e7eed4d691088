"""The comparisons of a tropical kernel, in the instructions that are quickest for what they can meet."""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from tropc.backends import float_order, tir
from tropc.backends.tir import Expr
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_FUNCTION, Arithmetic, Reducer

COMBINE = {"add": tirx.Add, "multiply": tirx.Mul}
# The same choice among signed integers if it is not negative, and among unsigned ones if all floats are.
_ON_BITS = {"max": (tirx.Max, tirx.Min), "min": (tirx.Min, tirx.Max)}
# The share of a bunch's comparisons that best balances the pipes, measured on Zen 5.
_INTEGER_SHARE = 0.6
_FEWEST_AS_INTEGERS = 4  # below this, the two candidates save no float comparison worth their cost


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
    values: Sequence[Expr], arithmetic: Arithmetic, unit: VectorUnit, *, floats_first: bool = False
) -> Expr:
    """The window's min or max of floats that are not NaN, sharing the work between float and integer pipes.

    Among the bit patterns, the signed maximum is the largest float if any is positive, and the unsigned
    minimum is if none is. So it is the larger of those two. For the smallest float, all of that is mirrored.
    Where the two meet directly, LLVM compares and moves. Measured, that suits a nest but not a stencil.
    """
    step = reduction_step(arithmetic.window, arithmetic, unit, may_meet_nan=False)
    if not unit.spare_integer_pipes or arithmetic.orders_as_integers or len(values) < _FEWEST_AS_INTEGERS:
        return functools.reduce(step, values)
    as_integers = int(len(values) * _INTEGER_SHARE) + 1
    signed, unsigned = _ON_BITS[arithmetic.window]
    integers, floats = values[:as_integers], values[as_integers:]
    candidates = on_bits(signed, "int32", integers), on_bits(unsigned, "uint32", integers)
    return functools.reduce(step, [*floats, *candidates] if floats_first else [*candidates, *floats])
