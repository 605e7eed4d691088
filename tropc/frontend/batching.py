"""Support a batch whose size is chosen at run time.

A bundle runs such a batch sample by sample. That is right only if no sample affects another, so the model is
imported at two batch sizes and compared. Every tensor must either stay as it is, or grow along one axis, its
batch axis, where it then holds one block per sample. Each operation must keep those blocks apart and in
order. A reshape may merge earlier axes into the batch axis, as attention does with time: the samples then
take turns, for several rounds. Two batch sizes speak for all of them as long as nothing branches on the size,
which is checked too.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import zip_longest
from math import prod

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tropc.errors import TropcError
from tropc.frontend.importer import Importer
from tropc.frontend.limits import MAX_ELEMENTS, Allowance, LimitError
from tropc.frontend.node import Node
from tropc.frontend.shapes import InputShapes, shape_flag
from tropc.frontend.translate.selection import slice_bounds
from tropc.ir.expression import Literal, Operand, substitute
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Concat, Convolution, Elementwise, Gather, Operation, Reshape, Restride, Value

_PROBE_BATCH = 3
_OPEN_END = 2**31 - 1  # exporters write this or more for a slice that runs to the end
# These carry a batch size along, or do arithmetic on it, without thresholds or rounding.
_SMOOTH_IN_SIZES = {
    *("Identity", "Gather", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Flatten"),
    *("Transpose", "Shape", "Size", "Expand", "Tile", "ConstantOfShape", "Resize", "Where"),
    *("Add", "Sub", "Mul", "Neg", "ReduceProd", "ReduceSum"),
}
_ROUNDING = ("Cast", "CastLike", "Floor", "Ceil", "Round")


def _batch_axis(one: Value, many: Value) -> int | None:
    """The axis that grew with the batch, if one did and nothing else changed."""
    for axis, extent in enumerate(one.shape):
        if extent and many.shape == (*one.shape[:axis], extent * _PROBE_BATCH, *one.shape[axis + 1 :]):
            return axis
    return None


def _is_separable(one: Value, many: Value) -> bool:
    axis = _batch_axis(one, many)
    if axis is None and one.shape != many.shape:
        return False
    if one.data is None or many.data is None:
        return one.data is many.data
    blocks = [many.data] if axis is None else np.split(many.data, _PROBE_BATCH, axis)
    return all(np.array_equal(one.data, block, equal_nan=block.dtype.kind == "f") for block in blocks)


def _without_uniform_operands(op: Operation) -> Operation:
    """A constant with one element per sample is a literal in a batch of one, so make it one in any batch."""
    if not isinstance(op, Elementwise):
        return op
    tensors, operands = list[Value](), list[Operand | Literal]()
    for value in op.operands:
        if value.data is not None and (value.data == value.data.flat[0]).all():
            operands.append(Literal(value.data.flat[0].item(), value.dtype.name))
        else:
            operands.append(Operand(len(tensors)))
            tensors.append(value)
    return replace(op, expression=substitute(op.expression, operands), operands=tuple(tensors))


def _settings(op: Operation) -> list[str]:
    """All but its tensors, as text, in which NaN equals NaN. Shape arithmetic can put the batch size here."""
    if isinstance(op, Restride):
        # A step along an axis of length one is never taken, and the batch axis has a rule of its own.
        return [repr(op.starts)]
    values = (getattr(op, field.name) for field in fields(op))
    tensors = (op.output, *op.inputs, op.inputs)
    return [repr(value) for value in values if value not in tensors]


def _view_keeps_blocks(one: Restride, many: Restride) -> bool:
    source, target = _batch_axis(one.x, many.x), _batch_axis(one.output, many.output)
    for axis, (along, step) in enumerate(many.steps):
        if axis == target:
            whole = (along, step) == (source, 1) and many.output.shape[axis] == many.x.shape[along]
            if not (step == 0 if source is None else whole):
                return False
        elif many.output.shape[axis] > 1 and (one.steps[axis] != (along, step) or (step and along == source)):
            return False
    return True


def _keeps_samples_apart(one: Operation, many: Operation) -> bool:
    if (
        type(one) is not type(many)
        or len(one.inputs) != len(many.inputs)
        or _settings(one) != _settings(many)
    ):
        return False
    pairs = [*zip(one.inputs, many.inputs, strict=True), (one.output, many.output)]
    *sources, target = (_batch_axis(*pair) for pair in pairs)
    reads_batch = any(source is not None for source in sources)
    if not all(_is_separable(*pair) for pair in pairs) or (reads_batch and target is None):
        return False
    match one, many:
        case Restride(), Restride():
            return _view_keeps_blocks(one, many)
        case Concat(), _:
            return target != one.axis
        case Gather(), _:
            return sources[0] != one.axis
        case Convolution(), _:
            return sources[0] in (None, 0) and all(source is None for source in sources[1:])
    # In the other operations, anything that crosses the batch axis changes how the output grows.
    return True


def _rounds_after(one: Operation, many: Operation, rounds: Mapping[Value, int]) -> int | None:
    """How often each sample has its turn along the output's batch axis. None if they get out of step."""
    axes = {a: _batch_axis(a, b) for a, b in zip(one.inputs, many.inputs, strict=True)}
    count, *others = {rounds.get(value, 1) for value, axis in axes.items() if axis is not None} or {1}
    target = _batch_axis(one.output, many.output)
    if target is None or not isinstance(one, Reshape):
        return None if others else count
    count, rest = divmod(count * prod(one.x.shape[: axes[one.x]]), prod(one.output.shape[:target]))
    return None if rest or one.output.shape[target] % count else count


def _slices_every_batch_alike(one: Node, many: Node) -> bool:
    """Bounds are clamped, so a slice that takes all of both probes may still cut a larger batch."""
    small, large = slice_bounds(one), slice_bounds(many)
    axis = _batch_axis(one.tensor(0), many.tensor(0))
    if axis is not None and axis in small.keys() & large.keys():
        for node, bounds in ((one, small), (many, large)):
            start, end, step = bounds.pop(axis)
            if (start, step) != (0, 1) or node.tensor(0).shape[axis] != end < _OPEN_END:
                return False
    return small == large


def _divides_exactly(dividends: tuple[ArrayLike, ArrayLike], divisors: tuple[ArrayLike, ArrayLike]) -> bool:
    """At both batch sizes, wherever they differ."""
    if any(np.shape(small) != np.shape(large) for small, large in (dividends, divisors)):
        return False
    varies = np.not_equal(*dividends) | np.not_equal(*divisors)
    with np.errstate(all="ignore"):
        return not any((np.mod(a, b) * varies).any() for a, b in zip(dividends, divisors, strict=True))


def _never_branches_on_size(one: Node, many: Node) -> bool:
    """Otherwise min(batch, 8), say, would look like the batch size itself."""
    if one.kind == "Slice":
        return _slices_every_batch_alike(one, many)
    pairs = [(a, b) for a, b in zip(one.inputs, many.inputs, strict=True) if a and b]
    constants = [(a.data, b.data) for a, b in pairs if a.data is not None and b.data is not None]
    if len(constants) < len(pairs) or one.kind in _SMOOTH_IN_SIZES or all(_is_separable(*p) for p in pairs):
        return True
    if one.kind == "Range":
        (start, _), (limit, _), (step, other_step) = constants
        return bool(step == other_step == 1 and start < limit)
    if one.kind == "Div":
        return _divides_exactly(constants[0], constants[1])
    if one.kind in _ROUNDING:
        return one.attribute("to") != onnx.TensorProto.BOOL and _divides_exactly(constants[0], (1, 1))
    # Exports of `expand` look for -1 among sizes.
    return one.kind == "Equal" and any((a < 0).all() and np.array_equal(a, b) for a, b in constants)


def _offenders(one: Importer, many: Importer, graphs: Sequence[Graph]) -> Iterator[str]:
    operations = (map(_without_uniform_operands, graph.operations) for graph in graphs)
    rounds: dict[Value, int] = {}
    for small, large in zip_longest(*operations):
        if _keeps_samples_apart(small, large) and (count := _rounds_after(small, large, rounds)):
            rounds[small.output] = count
        else:
            yield f"node {(large or small).name!r} does not keep the samples of a batch apart"
    for node, probe in zip(one.nodes, many.nodes, strict=True):
        if not _never_branches_on_size(node, probe):
            yield f"what node {node.name!r} does depends on the batch size"
    for port, other in zip(*(graph.outputs for graph in graphs), strict=True):
        if not _is_separable(port.value, other.value):
            yield f"output {port.name!r} is computed from the batch size"
        if _batch_axis(port.value, other.value) or rounds.get(port.value, 1) > 1:
            yield f"output {port.name!r} does not have the batch as its first axis"


def import_batched(model: onnx.ModelProto, shapes: InputShapes, stored_bytes: int) -> Graph:
    """The graph for one sample, with the ports that carry the batch marked."""
    flags = " ".join(shape_flag(name, shapes.sample[name]) for name in sorted(shapes.batched))
    remedy = f"Fix the batch size, for example with {flags}"
    one, many = (Importer(model, Allowance(stored_bytes, n * MAX_ELEMENTS)) for n in (1, _PROBE_BATCH))
    try:
        graph = one.run(shapes.sample)
    except LimitError:
        raise
    except TropcError as error:
        with suppress(TropcError):  # as after a bare `squeeze()`, which also drops a batch of one
            many.run(shapes.at_batch(_PROBE_BATCH))
            error = TropcError(f"it does not take a batch of one: {error}. Fix another size with --shape.")
        raise error from None
    try:
        probe = many.run(shapes.at_batch(_PROBE_BATCH))
    except TropcError as error:
        raise TropcError(f"it does not take every batch size: {error}. {remedy}") from error
    if problem := next(_offenders(one, many, (graph, probe)), None):
        raise TropcError(f"{problem}. {remedy}")

    def marked(ports: tuple[Port, ...], probes: tuple[Port, ...]) -> tuple[Port, ...]:
        pairs = zip(ports, probes, strict=True)
        return tuple(replace(port, batched=port.value.shape != other.value.shape) for port, other in pairs)

    return replace(
        graph, inputs=marked(graph.inputs, probe.inputs), outputs=marked(graph.outputs, probe.outputs)
    )
