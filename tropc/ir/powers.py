"""Weights that are sums of a few signed powers of two, so that a product is a few shifts and adds.

Kernels read such a weight as one int32, its *code*. Term t has a right shift in the five bits from 5t up, and
the signs go from bit 31 down. Shifts go right because SSE2 can only shift each lane left by multiplying.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from tropc.ir.expression import Expression, Literal, call
from tropc.ir.floats import MAGNITUDE, MANTISSA_BITS, SIGN, exponent_field

_SHIFT_BITS = 5
# The widest reach. float32 holds every sum of such terms exactly.
FLOAT_REACH = 22


@dataclass(frozen=True)
class Powers:
    """A weight is the sum of `terms` numbers ±2^k, with k from 0 to `reach`.

    If `alternating`, the terms' signs alternate, so that one sign is applied for all.
    """

    terms: int
    alternating: bool = False
    reach: int = FLOAT_REACH

    @property
    def leading_terms(self) -> int:
        """Those that share the first sign. Of any three terms, two have the same, which saves applying it."""
        return self.terms if self.alternating else 2 if self.terms > 2 else 1

    @property
    def fields(self) -> int:
        """Shifts and signs in a code."""
        return 2 * self.terms - self.leading_terms + 1

    def nearest(self, weights: np.ndarray) -> np.ndarray:
        values, _ = _levels(self)
        return values[np.searchsorted((values[1:] + values[:-1]) / 2, weights)]

    def codes(self, weights: np.ndarray) -> np.ndarray:
        """Of weights that have this form."""
        values, codes = _levels(self)
        return codes[np.searchsorted(values, weights)]

    @property
    def narrowest_code(self) -> np.dtype:
        bits = self.fields + (_SHIFT_BITS - 1) * self.terms
        return np.dtype("uint8" if bits <= 8 else "uint16" if bits <= 16 else "int32")

    def narrowed(self, codes: np.ndarray) -> np.ndarray:
        """The signs move down, to the top of the narrowest type."""
        words, dropped = np.asarray(codes).view(np.uint32), 32 - 8 * self.narrowest_code.itemsize
        return (words | words >> dropped).astype(self.narrowest_code)

    def excess(self, codes: np.ndarray) -> np.ndarray:
        """What `integer_product` adds to the true product, whatever x is: it negates by flipping bits."""
        return np.sum([self._polarity(t) * (codes << self._signer(t) >> 31) for t in range(self.terms)], 0)

    def integer_product(self, x: Expression, code: Expression, code_bits: int = 32) -> Expression:
        """`x` has been shifted left by the reach."""
        total: Expression | None = None
        for term, (shift, signed) in enumerate(self._decoded(code, code_bits)):
            part = call("shift_right", call("bitwise_xor", x, call("shift_right", signed, 31)), shift)
            total = call("add" if self._polarity(term) > 0 else "subtract", total, part) if total else part
        assert total
        return total

    def float_product(self, x: Expression, code: Expression) -> Expression:
        """x times the weight over 2^reach, by adding to x's exponent. The form is not alternating.

        An x that is not finite, or so small that the exponent could run out, only has its sign changed.
        """
        bits, least = call("as_int32", x), (self.reach + 1) << MANTISSA_BITS
        size = call("bitwise_and", bits, MAGNITUDE)
        scalable = call("and", call("less_equal", least, size), call("less", size, exponent_field(255)))
        allowed = call("where", scalable, Literal(-1, "int32"), Literal(SIGN, "int32"))

        def part(shift: Expression, signed: Expression) -> Expression:
            change = call(
                "subtract", call("bitwise_and", signed, SIGN), call("shift_left", shift, MANTISSA_BITS)
            )
            return call("as_float32", call("add", bits, call("bitwise_and", change, allowed)))

        return reduce(lambda a, b: call("add", a, b), (part(*fields) for fields in self._decoded(code)))

    def _polarity(self, term: int) -> int:
        return -1 if self.alternating and term % 2 else 1

    def _signer(self, term: int) -> int:
        """Which of the sign bits it takes."""
        return max(0, term - self.leading_terms + 1)

    def _decoded(self, code: Expression, bits: int = 32) -> Iterator[tuple[Expression, Expression]]:
        """For each term: its shift, and a word that has its sign."""
        for term in range(self.terms):
            shift = call("bitwise_and", call("shift_right", code, _SHIFT_BITS * term), 2**_SHIFT_BITS - 1)
            yield shift, call("shift_left", code, 32 - bits + self._signer(term))


@cache
def _levels(form: Powers) -> tuple[np.ndarray, np.ndarray]:
    """Every value in order, with the code that has the smallest terms: in floats, those cancel least."""
    shifts = np.arange(form.reach + 1)
    values = codes = sizes = np.zeros(1, np.int64)
    for term in range(form.terms):
        new_values, new_codes = form._polarity(term) << (form.reach - shifts), shifts << _SHIFT_BITS * term
        if term >= form.leading_terms:
            new_values, new_codes = (
                np.r_[new_values, -new_values],
                np.r_[new_codes, new_codes | 1 << 31 - form._signer(term)],
            )
        values, codes, sizes = (
            np.add.outer(*pair).ravel()
            for pair in ((values, new_values), (codes, new_codes), (sizes, np.abs(new_values)))
        )
        if term == form.leading_terms - 1:
            values, codes, sizes = np.r_[values, -values], np.r_[codes, codes | 1 << 31], np.r_[sizes, sizes]
        order = np.lexsort((sizes, values))
        first = order[np.unique(values[order], return_index=True)[1]]
        values, codes, sizes = values[first], codes[first], sizes[first]
    return values, codes.astype(np.int32)


COARSE, FINE = Powers(3, alternating=True), Powers(4)
# From the fewest instructions to the most.
FORMS = (Powers(1), Powers(2), COARSE, Powers(3), FINE)


def unit_exponents(weights: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """For each output, the greatest e such that its weights times 2^e are within ±1."""
    fractions, exponents = np.frexp(np.abs(weights).max(axes, keepdims=True))
    exponents = np.where(fractions > 0, exponents - (fractions == 0.5), exponents.max())
    return -exponents.astype(np.int64)


def exact_form(weights: np.ndarray, axes: tuple[int, ...]) -> Powers | None:
    """The cheapest form that the weights already have. `axes` are those that one output sums over."""
    scaled = np.ldexp(weights.astype(float), unit_exponents(weights, axes) + FLOAT_REACH)
    if not np.array_equal(scaled, np.rint(scaled)):
        return None
    return next((form for form in FORMS if np.array_equal(form.nearest(scaled), scaled)), None)
