"""Machine vectors with Python's operators.

TVM's own operators fold `x * 0` to 0 and `x == x` to true, which is wrong for infinities and NaN, so nodes
are constructed directly. Each result is bound to a name, so that using it twice costs nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr


@dataclass(frozen=True, eq=False)
class Vector:
    """A Python number beside a vector takes its type and lanes."""

    block: Block
    expr: Expr

    @property
    def dtype(self) -> str:
        return tir.element_type(self.expr)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def lanes(self) -> int:
        return tir.lanes_of(self.expr)

    def like(self, value: Any, dtype: str | None = None) -> "Vector":
        if isinstance(value, Vector):
            return value
        return Vector(self.block, tir.splat(tir.constant(value, dtype or self.dtype), self.lanes))

    def apply(self, node: Callable[..., Expr], *others: Any) -> "Vector":
        return Vector(
            self.block, self.block.bind(node(self.expr, *(self.like(other).expr for other in others)))
        )

    def _reflected(self, node: Callable[..., Expr], other: Any) -> "Vector":
        return self.like(other).apply(node, self)

    __add__ = __radd__ = partialmethod(apply, tirx.Add)
    __sub__ = partialmethod(apply, tirx.Sub)
    __rsub__ = partialmethod(_reflected, tirx.Sub)
    __mul__ = __rmul__ = partialmethod(apply, tirx.Mul)
    __truediv__ = partialmethod(apply, tirx.Div)
    __rtruediv__ = partialmethod(_reflected, tirx.Div)
    __lt__ = partialmethod(apply, tirx.LT)
    __le__ = partialmethod(apply, tirx.LE)
    __gt__ = partialmethod(apply, tirx.GT)
    __lshift__ = partialmethod(apply, tirx.LShift)
    __rshift__ = partialmethod(apply, tirx.RShift)
    __and__ = partialmethod(apply, tirx.And)
    __or__ = partialmethod(apply, tirx.Or)
    __invert__ = partialmethod(apply, tirx.Not)
    equals = partialmethod(apply, tirx.EQ)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        return self.apply(tir.intrinsic(name), *others)

    def __abs__(self) -> "Vector":
        return self.intrinsic("llvm.fabs")

    def reinterpret(self, dtype: str) -> "Vector":
        return self.apply(lambda expr: tirx.reinterpret(tir.vector_type(dtype, self.lanes), expr))

    def cast(self, dtype: str) -> "Vector":
        return self.apply(lambda expr: tirx.Cast(tir.vector_type(dtype, self.lanes), expr))

    def select(self, if_true: Any, if_false: Any) -> "Vector":
        """On a vector of bool. At least one branch is a vector."""
        typed = if_true if isinstance(if_true, Vector) else if_false
        return self.apply(tirx.Select, typed.like(if_true), typed.like(if_false))

    def clamp(self, low: float, high: float) -> "Vector":
        """NaN stays NaN: TVM's min and max return their second operand then."""
        return self.like(high).apply(tirx.Min, self.like(low).apply(tirx.Max, self))
