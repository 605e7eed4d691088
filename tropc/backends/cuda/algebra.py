"""The steps of a fold's reduction, on single values or on pairs of int16 or float16."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.cuda.scalars import Code, Typed, named
from tropc.backends.tir import Expr
from tropc.ir.expression import Operand, call
from tropc.ir.fold import Fold
from tropc.ir.operations import FLOAT16, FLOAT32, INT16, INT32, REDUCER_FUNCTION, Reducer, identity_of

_A, _B = Operand(0), Operand(1)
PRODUCT = call("multiply", _A, _B)


def combine(code: Code, reducer: Reducer, dtype: np.dtype, a: Expr, b: Expr) -> Expr:
    return code.compute(call(REDUCER_FUNCTION[reducer], _A, _B), (a, dtype), (b, dtype))


def identity(reducer: Reducer, dtype: np.dtype) -> Expr:
    return tir.constant(identity_of(reducer, dtype), dtype.name)


def widened(code: Code, window: Expr, dtype: np.dtype, scale: Expr | None) -> Expr:
    """A window as it joins a total of that type."""
    window = tirx.Cast(dtype.name, window)
    return window if scale is None else code.compute(PRODUCT, (window, FLOAT32), (scale, FLOAT32))


def half_of(word: Expr, place: int) -> Expr:
    return tirx.call_pure_extern("float16", ("tropc_low_half", "tropc_high_half")[place], word)


def _as_float(word: Expr) -> Expr:
    """Shared memory holds a fold on pairs as words, whatever they stand for."""
    return word if word.ty.dtype == "float32" else tirx.call_pure_extern("float32", "__int_as_float", word)


def _as_word(value: Expr) -> Expr:
    return tirx.call_pure_extern("int32", "__float_as_int", value)


def pair(low: Expr, high: Expr) -> Expr:
    return tirx.call_pure_extern("int32", "tropc_pair", low, high)


class Algebra:
    def __init__(self, code: Code, fold: Fold) -> None:
        self.code, self.fold = code, fold
        self.empty_window = identity(fold.window, fold.term_type)
        self.empty_total = identity(fold.channel, fold.total_type)

    def term(self, sources: Sequence[Typed]) -> Expr:
        return self.code.compute(self.fold.term, *sources)

    def with_term(self, window: Expr, sources: Sequence[Typed]) -> Expr:
        fold = self.fold
        if (fold.term, fold.window, fold.term_type) == (PRODUCT, "sum", FLOAT32):
            return named("fmaf")(sources[0][0], sources[1][0], window)
        return combine(self.code, fold.window, fold.term_type, window, self.term(sources))

    def with_window(self, total: Expr, window: Expr, scales: Sequence[Expr]) -> Expr:
        return self.merged(total, widened(self.code, window, self.fold.total_type, next(iter(scales), None)))

    def settled(self, total: Expr) -> Expr:
        """A thread's total, once all its terms are in."""
        return total

    def merged(self, a: Expr, b: Expr) -> Expr:
        """Of two settled totals."""
        return combine(self.code, self.fold.channel, self.fold.register_type, a, b)

    def value(self, total: Expr) -> Expr:
        """Of a settled total, in the fold's `total_type`."""
        return total


class PairAlgebra(Algebra):
    """Windows are pairs. So are totals, unless they widen."""

    prefix = "tropc_pair"

    def __init__(self, code: Code, fold: Fold) -> None:
        super().__init__(code, fold)
        self.empty_window = pair(self.empty_window, self.empty_window)
        if fold.total_type == fold.term_type:
            self.empty_total = pair(self.empty_total, self.empty_total)

    def term(self, sources: Sequence[Typed]) -> Expr:
        return self.code.bind(named(f"{self.prefix}_add")(*(word for word, _ in sources)))

    def with_term(self, window: Expr, sources: Sequence[Typed]) -> Expr:
        return named(f"{self.prefix}_add_{self.fold.window}")(*(word for word, _ in sources), window)

    def with_window(self, total: Expr, window: Expr, scales: Sequence[Expr]) -> Expr:
        if self.fold.total_type == INT32:
            return named("tropc_pair_sum")(window, total)
        return named(f"tropc_pair_{self.fold.channel}")(total, window)

    def settled(self, total: Expr) -> Expr:
        if self.fold.total_type == INT32:
            return total
        return self.merged(tirx.Cast("int32", tirx.Cast("int16", total)), total >> 16)

    def value(self, total: Expr) -> Expr:
        return tirx.Cast(self.fold.total_type.name, total)


class HalfPairAlgebra(PairAlgebra):
    """A total that widens is the bits of a float32. Any other settles in the low half of its pair."""

    prefix = "tropc_halves"

    def __init__(self, code: Code, fold: Fold) -> None:
        super().__init__(code, fold)
        self._widens = fold.total_type == FLOAT32
        if self._widens:
            self.empty_total = _as_word(self.empty_total)

    def with_window(self, total: Expr, window: Expr, scales: Sequence[Expr]) -> Expr:
        if not self._widens:
            return self.merged(total, window)
        for place in range(2):
            scale = _as_float(scales[place]) if scales else None
            total = self.merged(total, _as_word(widened(self.code, half_of(window, place), FLOAT32, scale)))
        return total

    def settled(self, total: Expr) -> Expr:
        return total if self._widens else self.merged(total, pair(half_of(total, 1), half_of(total, 1)))

    def merged(self, a: Expr, b: Expr) -> Expr:
        if self._widens:
            return _as_word(combine(self.code, self.fold.channel, FLOAT32, _as_float(a), _as_float(b)))
        return named(f"{self.prefix}_{self.fold.channel}")(a, b)

    def value(self, total: Expr) -> Expr:
        return _as_float(total) if self._widens else half_of(total, 0)


def algebra_of(code: Code, fold: Fold) -> Algebra:
    return {None: Algebra, INT16: PairAlgebra, FLOAT16: HalfPairAlgebra}[fold.paired](code, fold)
