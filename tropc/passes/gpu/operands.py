"""Turn parts into folds, and put their operands into the form that a GPU reads fastest."""

import math
from dataclasses import replace

from tropc.errors import TropcError
from tropc.ir.expression import IDENTITY, Operand, call
from tropc.ir.fold import Fold
from tropc.ir.operations import FLOAT16, INT16, INT32
from tropc.ir.program import Assignment, Part, Reduction
from tropc.ir.view import MAX_BUFFER_ELEMENTS, Storage, View
from tropc.passes.staging import Emitter

_ENOUGH_BLOCKS, _LEAST_TERMS_PER_BLOCK = 256, 8192

_X, _W = Operand(0), Operand(1)
_LOW, _HIGH = call("to_uint16", call("as_int16", _X)), call("as_int16", _W)
_AS_WORD = call("add", call("to_int32", _LOW), call("multiply", call("to_int32", _HIGH), 1 << 16))


def as_fold(part: Part) -> Fold:
    match part:
        case Assignment(target, expression, sources, offsets):
            assert target, "a GPU does not scan"
            fold = Fold(
                parallel_axes=target.rank, target=target, term=expression, sources=sources, offsets=offsets
            )
        case Reduction(reducer, kept_axes, target, expression, sources, epilogue, extras):
            fold = Fold(
                parallel_axes=kept_axes,
                target=target,
                term=expression,
                sources=sources,
                window=reducer,
                channel=reducer,
                epilogue=epilogue,
                extras=extras,
            )
        case _:
            assert isinstance(part, Fold)
            fold = part
    return fold.simplified()


def _can_repack(fold: Fold, view: View) -> bool:
    """Whether it is a constant that a dense copy would neither enlarge nor rob of its padding."""
    is_padded = bool(fold.coordinates) and view is fold.sources[0]
    return (
        view.buffer.storage is Storage.CONSTANT and view.distinct().size <= view.buffer.size and not is_padded
    )


def _with_packed_constants(fold: Fold, emitter: Emitter) -> Fold:
    """Store a constant with its own outputs side by side, so that one load serves several results."""

    def packed(view: View, other: View) -> View:
        own = [axis for axis in fold.parallel if view.varies(axis) and not other.varies(axis)][-1:]
        if not own or not _can_repack(fold, view):
            return view
        order = [*(axis for axis in range(view.rank) if axis not in own), *own]
        return emitter.dense(view.distinct(), order).broadcast(view.shape)

    x, w = fold.sources
    return replace(fold, sources=(packed(x, w), packed(w, x)), scale=fold.scale and packed(fold.scale, x))


def _pairing_axis(fold: Fold) -> int | None:
    is_tropical = fold.term in (call("add", _X, _W), call("add", _W, _X)) and fold.window in ("min", "max")
    if not is_tropical or fold.term_type not in (INT16, FLOAT16):
        return None
    axes = fold.channels if fold.has_two_stages else fold.taps
    unpadded = (axis for axis in axes if not any(view.strides[axis] for view in fold.coordinates))
    return next((axis for axis in unpadded if fold.shape[axis] % 2 == 0), None)


def _in_pairs(fold: Fold, axis: int, emitter: Emitter) -> Fold:
    """Two neighbours along a reduced axis share a word. A constant's words are made now."""
    partners = [view.strides[axis] for view in fold.operands]
    fold = fold.with_views([view.narrow(axis, 0, fold.shape[axis] // 2, 2) for view in fold.views])

    def words(view: View, partner: int) -> View:
        if not _can_repack(fold, view):
            return view
        low = view.distinct()
        target = View.allocate(low.shape, Storage.CONSTANT, low.order, INT32)
        emitter.emit(Assignment(target, _AS_WORD, (low, replace(low, offset=low.offset + partner))))
        return target.broadcast(view.shape)

    sources = tuple(map(words, fold.sources, partners))
    return replace(fold, sources=sources, paired=fold.term_type, partners=tuple(partners))


def _in_two_launches(fold: Fold) -> list[Fold]:
    """A block can only add up its own threads, so a few long reductions would leave most of a GPU idle."""
    axes, results = (
        fold.channels if fold.has_two_stages else fold.taps,
        math.prod(fold.shape[: fold.parallel_axes]),
    )
    most = min(_ENOUGH_BLOCKS // max(1, results), fold.depth // _LEAST_TERMS_PER_BLOCK)
    options = ((n, axis) for axis in axes[:2] for n in range(most, 3, -1) if fold.shape[axis] % n == 0)
    parts, axis = max(options, default=(1, 0))
    if parts == 1:
        return [fold]
    partial = View.allocate([*fold.shape[: fold.parallel_axes], parts], Storage.ARENA, dtype=fold.total_type)
    order = [
        *fold.parallel,
        axis,
        *(each for each in range(fold.parallel_axes, len(fold.shape) + 1) if each != axis),
    ]
    first = replace(fold, epilogue=IDENTITY, extras=())
    _, *views = (view.split(axis, fold.shape[axis] // parts).permute(order) for view in first.views)
    target = partial.repeat(partial.rank, *views[0].shape[partial.rank :])
    first = replace(first.with_views([target, *views]), parallel_axes=partial.rank)
    target, *extras = (
        view.permute(fold.parallel).repeat(fold.parallel_axes, parts) for view in (fold.target, *fold.extras)
    )
    second = Reduction(
        fold.channel, fold.parallel_axes, target, IDENTITY, (partial,), fold.epilogue, tuple(extras)
    )
    return [first.simplified(), as_fold(second)]


class GpuEmitter(Emitter):
    def emit(self, *parts: Part) -> None:
        if all(isinstance(part, Assignment) for part in parts):
            super().emit(*parts)
            return
        for part in parts:
            for fold in _in_two_launches(as_fold(part)):
                super().emit(self._prepared(fold))

    def _prepared(self, fold: Fold) -> Fold:
        if fold.depth > MAX_BUFFER_ELEMENTS:
            raise TropcError(
                f"a reduction has {fold.depth:,} terms, and target cuda takes {MAX_BUFFER_ELEMENTS:,}"
            )
        if len(fold.sources) != 2:
            return fold
        fold = _with_packed_constants(fold, self)
        axis = _pairing_axis(fold)
        return fold if axis is None else _in_pairs(fold, axis, self)
