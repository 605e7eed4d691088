"""Products of integers, exactly, as shifts and adds."""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from tropc.ir.expression import Call, Expression, Literal, call, result_type


def _signed_digits(number: int) -> Iterator[tuple[int, int]]:
    """(place, ±1), as few as there can be."""
    place = 0
    while number:
        if number & 1:
            digit = 2 - (number & 3)
            yield place, digit
            number -= digit
        number, place = number >> 1, place + 1


def _times_constant(x: Expression, factor: int, dtype: np.dtype) -> Expression:
    total: Expression = Literal(0, dtype.name)
    for place, digit in _signed_digits(factor):
        if place < 8 * dtype.itemsize:
            total = call("add" if digit > 0 else "subtract", total, call("shift_left", x, place))
    return total


def _times(x: Expression, factor: Expression, stored: np.dtype) -> Expression:
    """Bit by bit of a factor that fits the type `stored`."""

    def part(place: int) -> Expression:
        is_clear = call("equal", call("bitwise_and", call("shift_right", factor, place), 1), 0)
        return call("where", is_clear, 0, call("shift_left", x, place))

    *low, top = map(part, range(8 * stored.itemsize))
    return call("subtract" if stored.kind == "i" else "add", reduce(partial(call, "add"), low), top)


def _uncast(x: Expression) -> Expression:
    return x.arguments[0] if isinstance(x, Call) and x.function == "to_int32" else x


def integer_product(product: Call, operand_types: list[np.dtype]) -> Expression:
    """For a call of `multiply`, whose arguments may be widened from a narrower type."""
    x, factor = sorted(product.arguments, key=lambda argument: isinstance(_uncast(argument), Literal))
    if isinstance(narrow := _uncast(factor), Literal):
        return _times_constant(x, int(narrow.value), result_type(product, operand_types))
    return _times(x, factor, result_type(narrow, operand_types))
