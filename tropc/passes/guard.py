"""Keep tropical kernels exact on non-finite data without slowing the usual case.

The fast kernel is right as long as no sum x + w is NaN: x86's min and max drop NaN, and on any processor a
masked tap would turn NaN or the opposite infinity into NaN. So the operands are scanned, during a copy where
there is one, and a small careful kernel runs only if a NaN, or infinities of opposite sign, can meet.
"""

from dataclasses import replace

from tropc.ir.expression import IDENTITY, Expression, Operand, call
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_IDENTITY, Contraction, Convolution, Value
from tropc.ir.program import Assignment, Guard, Kernel, Special, Step
from tropc.ir.view import View
from tropc.passes.layouts.attempt import Layout
from tropc.passes.layouts.direct import careful_stencil, live_weights
from tropc.passes.layouts.windows import border_value, skipped_padding_matters
from tropc.passes.placement import border_of

_OPERANDS = ("x", "w")


def _known(value: Value) -> Special:
    return Special.NONE if value.data is None else Special.found_in(value.data)


def may_mask(op: Contraction) -> bool:
    mask = Special.found_in(REDUCER_IDENTITY[op.arithmetic.window])
    return op.arithmetic.masks and (op.w.data is None or mask in _known(op.w))


def exact_term(op: Contraction) -> Expression:
    """What is reduced, with $0 from x and $1 from w, whatever they hold."""
    w, term, identity = Operand(1), op.arithmetic.term, REDUCER_IDENTITY[op.arithmetic.window]
    return call("where", call("equal", w, identity), identity, term) if may_mask(op) else term


def _fast_is_always_exact(op: Contraction, unit: VectorUnit) -> bool:
    if op.arithmetic.combine == "multiply" or op.x.dtype.kind != "f":
        return True
    return unit.propagates_nan and not may_mask(op) and not skipped_padding_matters(op)


def _with_scan(kernels: list[Kernel], source: View, operand: str) -> list[Kernel]:
    for index, kernel in enumerate(kernels):
        (first, *others) = kernel.parts
        if (
            isinstance(first, Assignment)
            and first.sources == (source,)
            and not others
            and not kernel.reports_to
        ):
            return [*kernels[:index], replace(kernel, reports_to=operand), *kernels[index + 1 :]]
    return [Kernel((Assignment(None, IDENTITY, (source.distinct(),)),), reports_to=operand), *kernels]


def _scanning_before(layout: Layout, but: str | None = None) -> list[Kernel]:
    kernels = layout.before
    for operand, value in zip(_OPERANDS, (layout.op.x, layout.op.w), strict=True):
        if value.data is None and operand != but:
            kernels = _with_scan(kernels, layout.placement[value], operand)
    return kernels


def _streamed_steps(layout: Layout) -> list[Step]:
    """A large operand is scanned by the fast kernel itself, so that it is read once."""
    careful = Kernel(tuple(replace(each, drops_nan=False, scanned=None) for each in layout.streams))
    if not layout.streams[0].drops_nan:
        return [*layout.before, careful]
    x, w, scanned = _known(layout.op.x), _known(layout.op.w), layout.streams[0].scanned
    if x.sum_may_be_nan(w):
        return [*layout.before, careful]
    fast = Kernel(tuple(layout.streams), reports_to=None if scanned is None else _OPERANDS[scanned])
    return [*_scanning_before(layout, but=fast.reports_to), Guard(x, w, fast, careful)]


def _known_of_x(op: Contraction) -> Special:
    if isinstance(op, Convolution) and border_of(op):
        return _known(op.x) | Special.found_in(border_value(op))
    return _known(op.x)


def _stencil_steps(layout: Layout, unit: VectorUnit) -> list[Step]:
    """The first stencil scans x as it goes, and is done again if need be."""
    op = layout.op
    assert isinstance(op, Convolution) and op.w.data is not None
    x, w = _known_of_x(op), Special.found_in(live_weights(op, op.w.data))
    steps: list[Step] = []
    for stencil in layout.stencils:
        fast, careful = Kernel((stencil,)), Kernel((careful_stencil(stencil),))
        if unit.propagates_nan and not w:
            steps.append(fast)
        elif x.sum_may_be_nan(w):
            steps.append(careful)
        else:
            steps.append(Guard(x, w, fast if steps else replace(fast, reports_to="x"), careful))
    return steps


def guarded_steps(layout: Layout, unit: VectorUnit) -> list[Step]:
    op = layout.op
    if layout.streams:
        return [*_streamed_steps(layout), *layout.after]
    if layout.stencils:
        return [*layout.before, *_stencil_steps(layout, unit), *layout.after]
    fast = Kernel(tuple(replace(nest, inside=None) for nest in layout.nests))
    if _fast_is_always_exact(op, unit):
        return [*layout.before, fast, *layout.after]

    careful = Kernel(tuple(replace(nest, careful=True) for nest in layout.nests))
    x, w = _known_of_x(op), _known(op.w)
    if x.sum_may_be_nan(w):
        return [*layout.before, careful, *layout.after]

    return [*_scanning_before(layout), Guard(x, w, fast, careful), *layout.after]
