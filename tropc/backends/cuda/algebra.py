"""The steps of a fold's reduction, on single values or on pairs of int16."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.cuda.scalars import Code, Typed, named
from tropc.backends.tir import Expr
from tropc.ir.expression import Operand, call
from tropc.ir.fold import Fold
from tropc.ir.operations import FLOAT32, INT16, INT32, REDUCER_FUNCTION, Reducer, identity_of

_A, _B = Operand(0), Operand(1)
PRODUCT = call("multiply", _A, _B)


def combine(code: Code, reducer: Reducer, dtype: np.dtype, a: Expr, b: Expr) -> Expr:
    return code.compute(call(REDUCER_FUNCTION[reducer], _A, _B), (a, dtype), (b, dtype))


def identity(reducer: Reducer, dtype: np.dtype) -> Expr:
    return tir.constant(identity_of(reducer, dtype), dtype.name)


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

    def with_window(self, total: Expr, window: Expr) -> Expr:
        return self.merged(total, tirx.Cast(total.ty.dtype, window))

    def settled(self, total: Expr) -> Expr:
        """A thread's total, once all its terms are in."""
        return total

    def merged(self, a: Expr, b: Expr) -> Expr:
        """Of two settled totals."""
        return combine(self.code, self.fold.channel, self.fold.register_type, a, b)


class PairAlgebra(Algebra):
    """Windows are pairs. So are totals, unless they are sums, which widen."""

    def __init__(self, code: Code, fold: Fold) -> None:
        super().__init__(code, fold)
        self.empty_window = pair(self.empty_window, self.empty_window)
        if fold.total_type == INT16:
            self.empty_total = pair(self.empty_total, self.empty_total)

    def term(self, sources: Sequence[Typed]) -> Expr:
        return self.code.bind(named("tropc_pair_add")(*(word for word, _ in sources)))

    def with_term(self, window: Expr, sources: Sequence[Typed]) -> Expr:
        return named(f"tropc_pair_add_{self.fold.window}")(*(word for word, _ in sources), window)

    def with_window(self, total: Expr, window: Expr) -> Expr:
        if self.fold.total_type == INT32:
            return named("tropc_pair_sum")(window, total)
        return named(f"tropc_pair_{self.fold.channel}")(total, window)

    def settled(self, total: Expr) -> Expr:
        if self.fold.total_type == INT32:
            return total
        return self.merged(tirx.Cast("int32", tirx.Cast("int16", total)), total >> 16)


def algebra_of(code: Code, fold: Fold) -> Algebra:
    return PairAlgebra(code, fold) if fold.partners else Algebra(code, fold)
