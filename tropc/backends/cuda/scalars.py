"""Statements and scalar arithmetic as TVM's CUDA generator takes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import Dialect, compute_in
from tropc.backends.tir import Block, Expr, TirBuffer
from tropc.backends.vectors import Vector
from tropc.ir.expression import Expression

Typed = tuple[Expr, np.dtype]

_ON_FLOATS = {
    "maximum": "tropc_maximum",
    "minimum": "tropc_minimum",
    "absolute": "fabsf",
    "floor": "floorf",
    "ceil": "ceilf",
    "round": "rintf",
    "sqrt": "sqrtf",
    "exp": "expf",
    "log": "logf",
    "tanh": "tanhf",
    "erf": "erff",
    "power": "powf",
}


def named(function: str) -> Callable[..., Expr]:
    """A function of CUDA or of the prelude whose result has its operands' type."""
    return lambda *operands: tirx.call_pure_extern(operands[0].ty.dtype, function, *operands)


def _call(function: str, a: Vector, *others: Vector) -> Vector:
    return a.apply(named(function), *others)


def _wrapping(operation: Callable[[Expr, Expr], Expr], a: Vector, b: Vector) -> Vector:
    if a.is_float:
        # A plain product would fuse with an add, and round differently.
        return a.apply(named("__fmul_rn") if operation is tirx.Mul else operation, b)
    bits = max(32, np.iinfo(a.dtype).bits)
    result = a.cast(f"uint{bits}").apply(operation, b.cast(f"uint{bits}"))
    return _call(f"tropc_fence{bits}", result).cast(a.dtype)  # or a + a + a would become a multiply


def _reinterpret(a: Vector, dtype: str) -> Vector:
    """TVM's own takes the operand's address, and a literal has none."""
    function = "__float_as_int" if dtype == "int32" else "__int_as_float"
    return a.apply(partial(tirx.call_pure_extern, dtype, function))


_CUDA = Dialect(
    _wrapping, {name: partial(_call, function) for name, function in _ON_FLOATS.items()}, _reinterpret
)


class Code(Block):
    """What one thread does. Loops and branches are opened with `with`."""

    def bind(self, value: Expr, name: str = "v") -> Expr:
        if isinstance(value, int | tirx.IntImm | tirx.FloatImm | tirx.Var):
            return value
        variable = tirx.Var(name, value.ty.dtype)
        self.add(tirx.Bind(variable, value))
        return variable

    def array(self, size: int, dtype: np.dtype, name: str, scope: str = "local") -> TirBuffer:
        buffer = tirx.decl_buffer((size,), tir.stored_type(dtype), name, scope=scope, data_alignment=16)
        self.add(tirx.AllocBuffer(buffer))
        return buffer

    def variable(self, value: Expr, name: str) -> TirBuffer:
        buffer = self.array(1, np.dtype(tir.element_type(value)), name)
        self.add(tir.store(buffer, 0, value))
        return buffer

    def shifted(self, buffer: TirBuffer, index: Expr) -> TirBuffer:
        """The memory from `index` on. TVM assumes that it is aligned for vectors."""
        return self.memory_at(tir.address(buffer, index))

    def compute(self, expression: Expression, *operands: Typed) -> Expr:
        return compute_in(_CUDA, self, expression, operands).expr

    def do(self, procedure: str, *arguments: Expr) -> None:
        self.add(tirx.Evaluate(tirx.call_extern("void", procedure, *arguments)))

    def barrier(self) -> None:
        self.do("__syncthreads")

    @contextmanager
    def when(self, *conditions: Expr) -> Iterator[None]:
        """If all hold. Those that are Python's True cost nothing."""
        tests = [condition for condition in conditions if condition is not True]
        with self.nested(lambda body: tirx.IfThenElse(all_of(tests), body, None) if tests else body):
            yield

    @contextmanager
    def loop(self, extent: Expr, *, unrolled: bool | None, name: str = "i") -> Iterator[Expr]:
        """With `unrolled=None`, NVIDIA's compiler decides."""
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        index, kind = tirx.Var(name, "int32"), tirx.ForKind.UNROLLED if unrolled else tirx.ForKind.SERIAL
        annotations = {"disable_unroll": True} if unrolled is False else {}
        with self.nested(lambda body: tirx.For(index, 0, extent, kind, body, annotations=annotations)):
            yield index

    @contextmanager
    def loops(self, extents: Sequence[int], *, unrolled: bool | None) -> Iterator[list[Expr]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(extent, unrolled=unrolled)) for extent in extents]


def all_of(conditions: Sequence[Expr]) -> Expr:
    return reduce(tirx.And, conditions)


def quotient(a: Expr, b: Expr) -> Expr:
    """Of numbers that are not negative."""
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return a if b == 1 else a // b
    return tirx.Cast("int32", tirx.Div(*(tirx.Cast("uint32", each) for each in (a, b))))


def remainder(a: Expr, b: Expr) -> Expr:
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return 0 if b == 1 else a % b
    return tirx.Cast("int32", tirx.Mod(*(tirx.Cast("uint32", each) for each in (a, b))))


def least(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Min(a, b)


def digits(code: Code, number: Expr, radices: Sequence[Expr]) -> list[Expr]:
    """Most significant first. The number is less than the product of the radices."""
    found: list[Expr] = []
    for place in reversed(range(len(radices))):
        if all(isinstance(radix, int) and radix == 1 for radix in radices[:place]):
            is_single = isinstance(radices[place], int) and radices[place] == 1
            return [*[0] * place, 0 if is_single else code.bind(number, "digit"), *found]
        found.insert(0, code.bind(remainder(number, radices[place]), "digit"))
        number = code.bind(quotient(number, radices[place]), "rest")
    return found
