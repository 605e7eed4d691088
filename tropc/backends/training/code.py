"""TIR with run-time loop bounds, written in the order in which it runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr, TirBuffer
from tropc.backends.vectors import Vector


def index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


class Code(Block):
    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes

    @contextmanager
    def loop(self, start: Expr, stop: Expr, step: Expr = 1) -> Iterator[Expr]:
        """`range(start, stop, step)`, for a positive step."""
        counter, rounds = (
            tirx.Var("i", "int64"),
            self.bind(tirx.truncdiv(index(stop - start + step - 1), step)),
        )
        with self.nested(lambda body: tirx.For(counter, index(0), rounds, tirx.ForKind.SERIAL, body)):
            yield self.bind(start + counter * step)

    def only_if(self, condition: Expr) -> AbstractContextManager[None]:
        return self.nested(lambda body: tirx.IfThenElse(condition, body, None))

    def memory(self, address: Expr, dtype: str = "float32") -> TirBuffer:
        return self.memory_at(tirx.reinterpret(tir.pointer_type(dtype), tirx.Cast("uint64", address)))

    def splat(self, value: Expr) -> Vector:
        return Vector(self, self.bind(tir.splat(value, self.lanes)))

    def constant(self, value: float, dtype: str = "float32") -> Vector:
        return self.splat(tir.constant(value, dtype))

    def read(self, memory: TirBuffer, at: Expr) -> Vector:
        return Vector(self, self.bind(tir.load(memory, at, self.lanes)))

    def write(self, memory: TirBuffer, at: Expr, value: Vector) -> None:
        self.add(tir.store(memory, at, value.expr))

    def increase(self, memory: TirBuffer, at: Expr, scalar: Expr) -> None:
        self.add(tir.store(memory, at, tirx.Add(tir.load(memory, at), scalar)))

    def fill(self, memory: TirBuffer, size: Expr, value: Vector) -> None:
        with self.loop(0, size, self.lanes) as at:
            self.write(memory, at, value)


class Register:
    """A vector that changes from one round of a loop to the next."""

    def __init__(self, code: Code, initial: Vector) -> None:
        self._code, self._memory = code, code.local(initial.lanes, initial.dtype)
        self.set(initial)

    def get(self) -> Vector:
        return self._code.read(self._memory, 0)

    def set(self, value: Vector) -> None:
        self._code.write(self._memory, 0, value)
