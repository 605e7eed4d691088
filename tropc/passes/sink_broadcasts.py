"""Bring a broadcasting operation next to the reductions that read it, so that it can fuse into them.

Before:  t = Elementwise(a, b), larger than a and b;  u = Move(t);  y = Reduce(u)
After:   u = Elementwise(Move(a), Move(b));  y = Reduce(u)

`t` may be a chain of elementwise operations. Only if nothing but reductions reads it in the end, and the
move is a Reshape, Transpose or Restride that repeats no element.

A Reshape that merges an axis of `a` with one of `b` would make both as large as `t`. It goes the other way:

Before:  u = Reshape(t);  y = Reduce(u)
After:   y = Reshape(Reduce(t)), over the axes that were merged
"""

from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from tropc.ir.builder import Builder
from tropc.ir.expression import IDENTITY
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Elementwise, Operation, Reduce, Reshape, Restride, Shape, Transpose, Value
from tropc.passes.lifting.arrange import reshaped
from tropc.passes.lifting.tables import reshape_broadcast

_View = Reshape | Transpose | Restride


def _only_reduced(graph: Graph) -> set[Value]:
    """The values that reach nothing but reductions, through elementwise operations and views."""
    users, values = graph.users(), set[Value]()

    def passes_on(user: Operation | Port) -> bool:
        if isinstance(user, _View):
            return user.output in values and user.output.size <= user.x.size
        return isinstance(user, Reduce) or (isinstance(user, Elementwise) and user.output in values)

    for operation in reversed(graph.operations):
        if all(map(passes_on, users[operation.output])):
            values.add(operation.output)
    return values


def _aligned(x: Value, view: _View) -> Shape:
    return (1,) * (len(view.x.shape) - len(x.shape)) + x.shape


def _viewed(builder: Builder, x: Value, view: _View) -> Value:
    """What `view` makes of an operand. Axes along which it is broadcast keep length one where they can."""
    shape = _aligned(x, view)
    if isinstance(view, Reshape):
        before, after = reshape_broadcast(shape, view.x.shape, view.output.shape)
        return reshaped(builder, x if before == shape else builder.expand(x, before), after)
    x = reshaped(builder, x, shape)
    if isinstance(view, Transpose):
        return builder.transpose(x, view.order)
    steps = [(axis, step if step and shape[axis] > 1 else 0) for axis, step in view.steps]
    extents = [extent if step else 1 for extent, (_, step) in zip(view.output.shape, steps, strict=True)]
    starts = [start if extent > 1 else 0 for start, extent in zip(view.starts, shape, strict=True)]
    return builder.restride(x, extents, starts, steps)


def _cuts(shape: Shape) -> list[int]:
    return list(accumulate(shape, mul, initial=1))


class _Sinking:
    def __init__(self, graph: Graph) -> None:
        self.only_reduced = _only_reduced(graph)
        self.operations: list[Operation] = []
        self.broadcasts: dict[Value, Elementwise] = {}
        self.merges: dict[Value, Reshape] = {}  # reshapes of broadcasts that cannot rise above them

    def _links(self, operation: Elementwise) -> list[Value]:
        """The operands that are earlier links of the same chain."""
        return [v for v in operation.operands if v in self.broadcasts and v.shape == operation.output.shape]

    def _chain(self, last: Value) -> list[Elementwise]:
        """The links that lead to `last`, in execution order."""
        needed, chain = {last}, []
        for operation in reversed(self.broadcasts.values()):
            if operation.output in needed:
                needed.update(self._links(operation))
                chain.append(operation)
        return chain[::-1]

    def _stored(self, last: Value) -> list[Value]:
        """The tensors that the chain ending in `last` reads."""
        read = (v for link in self._chain(last) for v in link.operands if v not in self._links(link))
        return list(dict.fromkeys(read))

    def _keep(self, operation: Operation) -> None:
        self.operations.append(operation)
        if not isinstance(operation, Elementwise) or operation.output not in self.only_reduced:
            return
        if self._links(operation) or operation.expands:
            self.broadcasts[operation.output] = operation

    def _sink(self, view: _View) -> None:
        builder = Builder(view.name, view.kind, view.output.name)
        moved = {value: _viewed(builder, value, view) for value in self._stored(view.x)}
        self.operations += builder.emitted
        for link in self._chain(view.x):
            output = view.output if link.output is view.x else replace(link.output, shape=view.output.shape)
            moved[link.output] = output
            self.only_reduced.add(output)
            self._keep(replace(link, output=output, operands=tuple(moved[v] for v in link.operands)))

    def _would_expand(self, reshape: Reshape) -> bool:
        """Whether an operand would grow as large as the tensor that this pass avoids."""
        return any(
            x.size < reshape.x.size
            and reshape_broadcast(_aligned(x, reshape), reshape.x.shape, reshape.output.shape)[0]
            == reshape.x.shape
            for x in self._stored(reshape.x)
        )

    def _reduce_unmerged(self, reduce: Reduce, merge: Reshape) -> bool:
        """Reduce on the coarsest shape that splits the axes of both sides of `merge`, if there is one."""
        merged = _cuts(merge.output.shape)
        cuts = sorted({*_cuts(merge.x.shape), *merged})
        if any(after % before for before, after in pairwise(cuts)):
            return False
        fine = replace(merge.output, shape=tuple(after // before for before, after in pairwise(cuts)))
        self._sink(replace(merge, output=fine))
        axes = [i for i, cut in enumerate(cuts) if any(merged[a] <= cut < merged[a + 1] for a in reduce.axes)]
        builder = Builder(reduce.name, reduce.kind, reduce.output.name)
        builder.reshape(builder.reduce(fine, reduce.reducer, axes), reduce.output.shape)
        self.operations += builder.ending_in(reduce.output)
        return True

    def add(self, operation: Operation) -> None:
        if isinstance(operation, Reshape) and operation.x in self.merges:
            operation = replace(operation, x=self.merges[operation.x].x)
        if isinstance(operation, _View) and operation.x in self.broadcasts:
            if not (isinstance(operation, Reshape) and self._would_expand(operation)):
                self._sink(operation)
                return
            self.merges[operation.output] = operation
        if isinstance(operation, Reduce) and operation.expression == operation.epilogue == IDENTITY:
            merge = self.merges.get(operation.operands[0])
            if merge and self._reduce_unmerged(operation, merge):
                return
        self._keep(operation)


def sink_broadcasts(graph: Graph) -> Graph:
    sinking = _Sinking(graph)
    for operation in graph.operations:
        sinking.add(operation)
    return replace(graph, operations=tuple(sinking.operations)).pruned()
