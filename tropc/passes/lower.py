"""Turn a graph into a program, giving each contraction the layout with the fewest estimated cycles.

A result stays in the layout that computed it. Reshapes and transposes only change views where they can.
"""

from tropc.ir.graph import Graph
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Contraction, Elementwise, Operation, Pad, Reshape, Transpose
from tropc.ir.program import Assignment, Layer, Program
from tropc.ir.view import Storage, View
from tropc.passes.guard import guarded_steps
from tropc.passes.placement import Placement
from tropc.passes.slicing import sliced_layouts
from tropc.passes.staging import Stager, copy


def _elementwise(op: Elementwise, placement: Placement, stager: Stager) -> View:
    sources = tuple(placement[value].broadcast(op.output.shape) for value in op.operands)
    largest = max(sources, key=lambda view: view.distinct().size)
    target = placement.destination(op.output, largest.order)
    stager.emit(Assignment(target, op.expression, sources))
    return target


def _reshape(op: Reshape, placement: Placement, stager: Stager) -> View:
    source = placement[op.x]
    view = source.reshape(op.output.shape)
    if view is None:
        home = placement.home(op.output)
        if home and (target := home.reshape(source.shape)):
            stager.emit(copy(target, source))
            return home
        view = stager.dense(source).reshape(op.output.shape)
    assert view, "a dense view takes any shape"
    return view


def _pad(op: Pad, placement: Placement, stager: Stager) -> View:
    source = placement[op.x]
    frame = placement.frame(op) or placement.destination(op.output, source.order)
    return stager.pad(source, frame, op.pads, op.mode, op.value)


def _lower_operation(op: Operation, placement: Placement, unit: VectorUnit) -> Layer:
    if isinstance(op, Contraction):
        layouts, placement[op.output] = sliced_layouts(op, placement, unit)
        steps = tuple(step for layout in layouts for step in guarded_steps(layout, unit))
        return Layer(steps, layouts[0].schedule)
    stager = Stager(unit)
    match op:
        case Elementwise():
            placement[op.output] = _elementwise(op, placement, stager)
        case Reshape():
            placement[op.output] = _reshape(op, placement, stager)
        case Transpose():
            placement[op.output] = placement[op.x].permute(op.order)
        case Pad():
            placement[op.output] = _pad(op, placement, stager)
    return Layer(tuple(stager.kernels))


def _same_elements(a: View, b: View) -> bool:
    return a.broadcast(a.shape) == b.broadcast(b.shape)


def lower(graph: Graph, unit: VectorUnit) -> Program:
    inputs, outputs = (
        [(port.value, View.allocate(port.value.shape, Storage.CALLER)) for port in ports]
        for ports in (graph.inputs, graph.outputs)
    )
    placement = Placement(dict(inputs), dict(outputs), graph.operations)
    layers = tuple(_lower_operation(op, placement, unit) for op in graph.operations)
    closing = Stager(unit)
    for value, output in outputs:
        if not _same_elements(placement[value], output):
            closing.emit(copy(output, placement[value]))
    return Program(
        inputs=tuple(view.buffer for _, view in inputs),
        outputs=tuple(view.buffer for _, view in outputs),
        layers=layers,
        closing=Layer(tuple(closing.kernels)),
    )
