"""Turn a graph into a program, giving each contraction the layout with the fewest estimated cycles.

A result stays in the layout that computed it. Moves only change views where they can.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tropc.errors import TropcError
from tropc.ir.expression import IDENTITY, Literal, call
from tropc.ir.graph import Graph
from tropc.ir.machine import Gpu, VectorUnit
from tropc.ir.operations import (
    INT32,
    Concat,
    Contraction,
    Elementwise,
    Gather,
    Lookup,
    MatMul,
    Operation,
    Pad,
    Reduce,
    Reshape,
    Restride,
    Transpose,
)
from tropc.ir.program import Assignment, Kernel, Layer, Program, Reduction, kernels_of, with_fields
from tropc.ir.view import MAX_BUFFER_ELEMENTS, Storage, View, coalesce
from tropc.passes.flat_pooling import pooling_as_flat_layers
from tropc.passes.gpu.contractions import fold_contraction
from tropc.passes.gpu.operands import GpuEmitter
from tropc.passes.guard import guarded_steps
from tropc.passes.integer_order import mark_integer_order
from tropc.passes.layouts.attempt import Layout
from tropc.passes.layouts.choice import layout_on_same_weights
from tropc.passes.nan_check import with_nan_check
from tropc.passes.placement import Placement, places_of_parts
from tropc.passes.slicing import Sliced, sliced_layouts
from tropc.passes.staging import Emitter, Stager, copy
from tropc.runtime.status import Status

Arrange = Callable[[Contraction, Placement, VectorUnit], Sliced]


def _largest(views: Iterable[View]) -> View:
    return max(views, key=lambda view: view.distinct().size)


def _copy_unless_there(target: View, source: View, emitter: Emitter) -> None:
    if target.size and target.broadcast(target.shape) != source.broadcast(source.shape):
        emitter.emit(copy(target, source))


def _elementwise(op: Elementwise, placement: Placement, emitter: Emitter) -> View:
    sources = tuple(placement[value].broadcast(op.output.shape) for value in op.operands)
    target = placement.destination(op.output, _largest(sources).order)
    emitter.emit(Assignment(target, op.expression, sources))
    return target


def _in_fewest_loops(reduction: Reduction) -> Reduction:
    """There stays at least one axis of each kind."""
    reduced_done = coalesce(reduction.views, reduction.kept_axes)
    views = coalesce(reduced_done, 0, reduction.kept_axes)
    kept = reduction.kept_axes + views[0].rank - reduced_done[0].rank
    views = [view if view.rank > kept else view.repeat(kept, 1) for view in views]
    views = [view if kept else view.repeat(0, 1) for view in views]
    return replace(reduction.with_views(views), kept_axes=max(1, kept))


def _reduce(op: Reduce, placement: Placement, emitter: Emitter) -> View:
    domain = op.domain
    sources = [placement[value].broadcast(domain) for value in op.operands]
    order = _largest(sources).order
    kept, reduced = ([axis for axis in order if (axis in op.axes) == wanted] for wanted in (False, True))
    output_axes = list(range(len(domain))) if len(op.output.shape) == len(domain) else sorted(kept)
    result = placement.destination(
        op.output, [output_axes.index(a) for a in reduced + kept if a in output_axes]
    )

    def like_result(view: View) -> View:
        kept_only = view.broadcast(op.output.shape).permute([output_axes.index(axis) for axis in kept])
        return kept_only.repeat(len(kept), *(domain[axis] for axis in reduced))

    reduction = Reduction(
        op.reducer,
        len(kept),
        like_result(result),
        op.expression,
        tuple(view.permute(kept + reduced) for view in sources),
        op.epilogue,
        tuple(like_result(placement[value]) for value in op.extras),
    )
    emitter.emit(_in_fewest_loops(reduction))
    return result


def _reshape(op: Reshape, placement: Placement, emitter: Emitter) -> View:
    source = placement[op.x]
    view = source.reshape(op.output.shape)
    if view is None:
        home = placement.home(op.output)
        if home and (target := home.reshape(source.shape)):
            emitter.emit(copy(target, source))
            return home
        view = emitter.dense(source).reshape(op.output.shape)
    assert view, "a dense view takes any shape"
    return view


def _pad(op: Pad, placement: Placement, emitter: Emitter) -> View:
    source = placement[op.x]
    frame = placement.frame(op) or placement.destination(op.output, source.order)
    return emitter.pad(source, frame, op.pads, op.mode, op.value)


def _concat(op: Concat, placement: Placement, emitter: Emitter) -> View:
    sources = [placement[part] for part in op.parts]
    whole = placement.destination(op.output, _largest(sources).order)
    for place, source in zip(places_of_parts(op, whole), sources, strict=True):
        _copy_unless_there(place, source, emitter)
    return whole


def _checked_offsets(indices: View, extent: int, stride: int, emitter: Emitter) -> View:
    index = call("to_int64", IDENTITY)
    is_outside = call("or", call("less", index, -extent), call("less_equal", extent, index))
    outside = call("where", is_outside, Literal(int(Status.INDEX_OUT_OF_RANGE), "int32"), 0)
    flag = View.allocate((), Storage.ARENA, dtype=INT32).broadcast(indices.shape)
    emitter.kernels.append(
        Kernel((_in_fewest_loops(Reduction("max", 0, flag, outside, (indices,))),), reports_status=True)
    )

    index = call("to_int32", IDENTITY)
    from_start = call("where", call("less", index, 0), call("add", index, extent), index)
    # A GPU runs on past a failed check.
    safe = call("minimum", call("maximum", from_start, 0), extent - 1)
    offsets = View.allocate(indices.shape, Storage.ARENA, dtype=INT32)
    emitter.emit(Assignment(offsets, safe, (indices,)))
    if stride == 1:
        return offsets
    # A table takes the place of a multiply.
    table = View.of(np.arange(extent, dtype=INT32) * stride).with_axes(0, 1, [], []).broadcast(indices.shape)
    scaled = View.allocate(indices.shape, Storage.ARENA, dtype=INT32)
    emitter.emit(Assignment(scaled, IDENTITY, (table,), offsets))
    return scaled


def _gather(op: Gather, placement: Placement, emitter: Emitter) -> View:
    source, axis, count = placement[op.x], op.axis, len(op.indices.shape)
    if isinstance(op, Lookup):
        offsets = placement[op.indices]
    elif op.indices.data is None:
        offsets = _checked_offsets(placement[op.indices], source.shape[axis], source.strides[axis], emitter)
    else:
        offsets = View.of(np.asarray(op.indices.data.astype(np.int64) * source.strides[axis], INT32))

    def in_output(source_axis: int) -> Sequence[int]:
        return (
            range(axis, axis + count)
            if source_axis == axis
            else [source_axis + (count - 1) * (source_axis > axis)]
        )

    target = placement.destination(op.output, [place for each in source.order for place in in_output(each)])
    table = source.with_axes(axis, axis + 1, op.indices.shape, [0] * count)
    offsets = offsets.repeat(count, *source.shape[axis + 1 :]).broadcast(op.output.shape)
    emitter.emit(Assignment(target, IDENTITY, (table,), offsets))
    return target


def _lower_without_layout(op: Operation, placement: Placement, emitter: Emitter) -> View:
    match op:
        case Contraction():
            return fold_contraction(op, placement, emitter)
        case Elementwise():
            return _elementwise(op, placement, emitter)
        case Reduce():
            return _reduce(op, placement, emitter)
        case Reshape():
            return _reshape(op, placement, emitter)
        case Transpose():
            return placement[op.x].permute(op.order)
        case Restride():
            return placement[op.x].restride(op.output.shape, op.starts, op.steps)
        case Pad():
            return _pad(op, placement, emitter)
        case Concat():
            return _concat(op, placement, emitter)
        case Gather():
            return _gather(op, placement, emitter)
    raise TypeError(op)


def _lower_operation(
    op: Operation, placement: Placement, machine: VectorUnit | Gpu, like: Layer | None, arrange: Arrange
) -> Layer:
    if isinstance(op, Contraction) and isinstance(machine, VectorUnit):
        machine = machine.on(op.x.dtype)
        layouts: Sequence[Layout]
        if like and isinstance(op, MatMul):
            layouts = [layout_on_same_weights(op, placement, machine, like)]
            placement[op.output] = layouts[0].result
        else:
            layouts, placement[op.output] = arrange(op, placement, machine)
        steps = tuple(
            with_fields(step, slice_number=number)
            for number, layout in enumerate(layouts)
            for step in guarded_steps(layout, machine)
        )
        layer = Layer(steps, layouts[0].schedule, panel_width=layouts[0].panel_width)
    else:
        emitter = GpuEmitter() if isinstance(machine, Gpu) else Stager(machine)
        placement[op.output] = _lower_without_layout(op, placement, emitter)
        layer = Layer(tuple(emitter.kernels))
    largest = max((buffer.size for kernel in kernels_of(layer.steps) for buffer in kernel.buffers), default=0)
    if largest > MAX_BUFFER_ELEMENTS:
        raise TropcError(
            f"node {op.name!r} ({op.kind}) needs a tensor of {largest:,} elements, and the limit is "
            f"{MAX_BUFFER_ELEMENTS:,}. Compile the model for a smaller input."
        )
    return layer


def lower(
    graph: Graph, machine: VectorUnit | Gpu, like: Program | None = None, arrange: Arrange = sliced_layouts
) -> Program:
    """`like` is the program for another batch size, whose dense layers' packed weights are to be shared."""
    if isinstance(machine, VectorUnit) and machine.compares_integers:
        graph = mark_integer_order(graph)
    arranged = dict.fromkeys(graph.operations, arrange)  # the caller knows nothing of what pooling becomes
    if isinstance(machine, VectorUnit) and not machine.core:
        graph = pooling_as_flat_layers(graph)
    needed = set(graph.pruned().operations)
    inputs, outputs = (
        [
            (port.value, View.allocate(port.value.shape, Storage.CALLER, dtype=port.value.dtype))
            for port in ports
        ]
        for ports in (graph.inputs, graph.outputs)
    )
    # A GPU's convolutions pad as they read, so they have no wishes.
    wishing = [
        op
        for op in graph.operations
        if op in needed and not (isinstance(machine, Gpu) and isinstance(op, Contraction))
    ]
    placement = Placement(dict(inputs), dict(outputs), wishing)
    twins = dict(zip(graph.operations, like.layers, strict=True)) if like else {}
    layers = tuple(
        _lower_operation(op, placement, machine, twins.get(op), arranged.get(op, sliced_layouts))
        if op in needed
        else Layer(())
        for op in graph.operations
    )
    closing = Emitter()
    for value, output in outputs:
        _copy_unless_there(output, placement[value], closing)
    program = Program(
        inputs=tuple(view.buffer for _, view in inputs),
        outputs=tuple(view.buffer for _, view in outputs),
        layers=layers,
        closing=Layer(tuple(closing.kernels)),
    )
    return with_nan_check(program, machine) if graph.refuses_nan else program
