"""Let a kernel run any stretch of its work, so that threads can share one copy of its code.

Before:  for i in range(n): work(i)
After:   for i in range(n): if first <= position < stop: work(i);  position += step

The schedules mark their units of work, and each gets a position below 2 ** LOOP_BITS in proportion to the
work before it. Loops step over what is not theirs, since jumping to an index would take a multiply for each
pointer. Light iterations are tested in chunks, and nested loops at every level, so such steps are few.
"""

from dataclasses import dataclass

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr, Stmt
from tropc.ir.program import LOOP_BITS

_STRETCHES_PER_TASK = 4


def unit_of_work(body: Stmt, weight: int) -> Stmt:
    """Marks `body` as independent of every other unit. What lies outside the units runs in every task."""
    return tirx.For(tirx.Var("unit", "int32"), 0, weight, tirx.ForKind.PARALLEL, body)


def _is_unit(statement: Stmt) -> bool:
    return isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL


def _weight(statement: Stmt) -> int:
    if isinstance(statement, tirx.For):
        return int(statement.extent) * (1 if _is_unit(statement) else _weight(statement.body))
    return sum(map(_weight, statement.seq)) if isinstance(statement, tirx.SeqStmt) else 0


def whole(statement: Stmt) -> Stmt:
    """The statement without its marks."""
    if _is_unit(statement):
        return statement.body
    if isinstance(statement, tirx.For):
        return tirx.For(statement.loop_var, 0, statement.extent, statement.kind, whole(statement.body))
    return tirx.stmt_seq(*map(whole, statement.seq)) if isinstance(statement, tirx.SeqStmt) else statement


@dataclass(frozen=True)
class _Stretch:
    first: Expr
    stop: Expr
    grain: float  # work up to this weight is not divided

    def _if_inside(self, position: Expr, body: Stmt) -> Stmt:
        return tirx.IfThenElse(tirx.And(self.first <= position, position < self.stop), body, None)

    def of(self, statement: Stmt, start: Expr, span: int) -> Stmt:
        """`statement` has the `span` positions from `start`."""
        weight = _weight(statement)
        if not weight:
            return statement
        if isinstance(statement, tirx.SeqStmt):
            parts, before = [], 0
            for part in statement.seq:
                parts.append(self.of(part, start + span * before // weight, span * _weight(part) // weight))
                before += _weight(part)
            return tirx.stmt_seq(*parts)
        if _is_unit(statement) or weight <= self.grain:
            return self._if_inside(start + span // 2, whole(statement))
        return self._of_loop(statement, start, span)

    def _of_loop(self, loop: Stmt, start: Expr, span: int) -> Stmt:
        block = Block()
        cursor = block.local(1, "int32")
        here, index, count = tir.load(cursor, 0), loop.loop_var, int(loop.extent)
        if (most := int(self.grain / _weight(loop.body))) > 1:
            count, chunk = tir.in_chunks(whole(loop), most)
            index, step = tirx.Var("chunk", "int32"), span // count
            body = self._if_inside(here + step // 2, chunk(index))
        else:
            step = span // count
            body = self.of(loop.body, here, step)
            if not _is_unit(loop.body):
                body = tirx.IfThenElse(tirx.And(self.first < here + step, here < self.stop), body, None)
        # Behind the fence, LLVM cannot turn the running position into index * step.
        fenced = tir.opaque(tirx.reinterpret("float32", here + step))
        body = tirx.stmt_seq(body, tir.store(cursor, 0, tirx.reinterpret("int32", fenced)))
        block.add(tir.store(cursor, 0, start), tirx.For(index, 0, count, tirx.ForKind.SERIAL, body))
        return block.finish()


def stretch(statement: Stmt, tasks: int, first: Expr, stop: Expr) -> Stmt:
    """The units of `statement` whose positions lie from `first` up to `stop`."""
    grain = _weight(statement) / (tasks * _STRETCHES_PER_TASK)
    return _Stretch(first, stop, grain).of(statement, tirx.const(0, "int32"), 1 << LOOP_BITS)
