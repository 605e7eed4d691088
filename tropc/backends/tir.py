"""Small builders for TIR over strided views."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import PointerType, PrimType

from tropc.ir.view import Buffer, View

# TVM ships no type information for its nodes.
Expr = Any
Stmt = Any
TirBuffer = Any

_UNBOUNDED = 2**31 - 1

# TVM lowers these to `a > b ? a : b`, which is x86's instruction: the second operand wins if either is NaN.
SECOND_ON_NAN = {"maximum": tirx.Max, "minimum": tirx.Min}


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def stored_type(dtype: np.dtype) -> str:
    return "uint8" if dtype == np.bool_ else dtype.name


def constant(value: float, dtype: str) -> Expr:
    if dtype == "uint64":  # TVM's integer constants are signed
        return tirx.Cast(dtype, tirx.const(int(np.uint64(value).astype(np.int64)), "int64"))
    with np.errstate(over="ignore"):
        return tirx.const(np.dtype(dtype).type(value).item(), dtype)


def intrinsic(name: str) -> Callable[..., Expr]:
    return lambda *operands: tirx.call_llvm_pure_intrin(operands[0].ty.dtype, name, *operands)


def opaque(floats: Expr) -> Expr:
    """The same, but LLVM knows nothing of where they came from."""
    return intrinsic("llvm.arithmetic.fence")(floats)


def pointer_type(dtype: str) -> PointerType:
    return PointerType(PrimType(dtype), "global")


def splat(scalar: Expr, lanes: int) -> Expr:
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def element_type(vector: Expr) -> str:
    return str(vector.ty.dtype).partition("x")[0]


def lanes_of(vector: Expr) -> int:
    return int(vector.ty.dtype.lanes)


def _span(index: Expr, lanes: int, stride: int = 1) -> Expr:
    index = tirx.const(index, "int32") if isinstance(index, int) else index
    return index if lanes == 1 else tirx.Ramp(index, stride, lanes)


def load(buffer: TirBuffer, index: Expr, lanes: int = 1, stride: int = 1) -> Expr:
    if stride == 0:
        return splat(load(buffer, index), lanes)
    return tirx.BufferLoad(buffer, [_span(index, lanes, stride)])


def masked_load(buffer: TirBuffer, index: Expr, wanted: Sequence[bool], others: Expr) -> Expr:
    """Only the `wanted` lanes are read, and the others' addresses need not be valid."""
    bits = tirx.Shuffle([tirx.const(int(lane), "int32") for lane in wanted], list(range(len(wanted))))
    mask = tirx.NE(bits, splat(tirx.const(0, "int32"), len(wanted)))
    return tirx.call_llvm_intrin(others.ty, "llvm.masked.load", address(buffer, index), mask, others)


def store(buffer: TirBuffer, index: Expr, value: Expr, stride: int = 1) -> Stmt:
    return tirx.BufferStore(buffer, value, [_span(index, lanes_of(value), stride)])


def address(buffer: TirBuffer, index: Expr) -> Expr:
    return tirx.address_of(load(buffer, index))


def prefetch(buffer: TirBuffer, index: Expr, cache_level: int = 2) -> Stmt:
    """The address need not be valid."""
    for_reading, locality, data = 0, 4 - cache_level, 1
    return tirx.Evaluate(
        tirx.call_llvm_intrin("void", "llvm.prefetch", address(buffer, index), for_reading, locality, data)
    )


def pin(value: Expr) -> Stmt:
    """Becomes no instruction, but LLVM cannot put `value` off, and have its operands wait on the stack."""
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.fake.use", value))


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """Pick lanes out of the vectors laid end to end."""
    # TVM wants the vectors to hold at least as many lanes as the result.
    copies = -(-len(lanes) // sum(map(lanes_of, vectors)))
    return tirx.Shuffle(list(vectors) * copies, [tirx.const(lane, "int32") for lane in lanes])


def position(indices: Sequence[Expr], strides: Sequence[int]) -> Expr:
    """Where the leading axes' `indices` lead."""
    return sum(index * stride for index, stride in zip(indices, strides, strict=False) if stride)


def loop(extent: int, body: Callable[[Expr], Stmt]) -> Stmt:
    if extent == 1:
        return body(0)
    index = tirx.Var("i", "int32")
    return tirx.For(index, 0, extent, tirx.ForKind.SERIAL, body(index))


def loops(extents: Sequence[int], body: Callable[[list[Expr]], Stmt]) -> Stmt:
    if not extents:
        return body([])
    return loop(extents[0], lambda outer: loops(extents[1:], lambda inner: body([outer, *inner])))


def substituted(statement: Stmt, variable: Expr, value: Expr) -> Stmt:
    return tvm_ffi.structural_map(
        statement, (tirx.Var, lambda each: value if each.same_as(variable) else each)
    )


def in_chunks(loop: Stmt, most: int) -> tuple[int, Callable[[Expr], Stmt]]:
    """How many chunks of at most `most` iterations cover the loop, and the code for one."""
    extent = int(loop.extent)
    size = next((size for size in range(most, most // 2, -1) if extent % size == 0), most)
    count = math.ceil(extent / size)

    def chunk(index: Expr) -> Stmt:
        inner = tirx.Var("i", "int32")
        length = tirx.Select(index < count - 1, size, extent % size) if extent % size else size
        moved = substituted(loop.body, loop.loop_var, index * size + inner)
        return tirx.For(inner, 0, length, tirx.ForKind.SERIAL, moved)

    return count, chunk


def unrolled(extents: Sequence[int], body: Callable[[list[Expr]], Stmt]) -> Stmt:
    indices = [tirx.Var("u", "int32") for _ in extents]
    statement = body(indices)
    for index, extent in zip(reversed(indices), reversed(extents), strict=True):
        statement = tirx.For(index, 0, extent, tirx.ForKind.UNROLLED, statement)
    return statement


class Block:
    """A sequence of statements, and the names that they introduce."""

    def __init__(self) -> None:
        self._statements: list[Stmt] = []

    def add(self, *statements: Stmt) -> None:
        self._statements.extend(statements)

    def bind(self, value: Expr) -> Expr:
        """Compute `value` once. TVM's own `Bind` would show it to a simplifier that fails on vectors."""
        if element_type(value) == "bool":  # memory would widen it to bytes, and comparisons are short
            return value
        register = self.local(lanes_of(value), element_type(value))
        self.add(store(register, 0, value))
        return load(register, 0, lanes_of(value))

    def local(self, size: int, dtype: str) -> TirBuffer:
        """A small array. Indexed by constants alone, it ends up in registers."""
        buffer = tirx.decl_buffer((size,), dtype, "local", scope="local", layout=None)
        self.add(tirx.AllocBuffer(buffer))
        return buffer

    def memory_at(self, pointer: Expr) -> TirBuffer:
        buffer = tirx.decl_buffer((_UNBOUNDED,), pointer.ty.element_type.dtype, "memory", layout=None)
        self.add(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def declare(self, view: View, pointers: dict[Buffer, Expr]) -> TirBuffer:
        """Memory that starts at the view's first element. Each view gets its own, to be walked on its own."""
        return self.memory_at(address(self.memory_at(pointers[view.buffer]), view.offset))

    @contextmanager
    def nested(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        """What is added inside becomes the body that `wrap` is given."""
        outer, self._statements = self._statements, []
        yield
        body, self._statements = self.finish(), outer
        self.add(wrap(body))

    def finish(self) -> Stmt:
        return tirx.stmt_seq(*self._statements)
