"""Operators that pick, join or pad parts of tensors."""

from itertools import accumulate, pairwise

import numpy as np

from tropc.frontend.limits import MAX_PAD_REPEATS
from tropc.frontend.node import Attribute, Node, operator
from tropc.frontend.translate.formulas import X, Y, Z, where
from tropc.ir.operations import Pads, Value


def slice_bounds(node: Node) -> dict[int, tuple[int, int, int]]:
    """A Slice's start, end and step by axis, as the model states them."""
    starts, ends = node.constant("starts"), node.constant("ends")
    axes = node.axes(node.constant("axes", range(len(starts))), len(node.tensor(0).shape))
    steps = node.constant("steps", [1] * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        node.refuse(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} do not make a slice")
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


def _clamped(extent: int, start: int, end: int, step: int) -> range:
    # Unlike in Python, a backward slice that starts before the first element includes that element.
    positions = range(extent)[max(start, -extent) : end : step]
    return positions if len(positions) > 1 else range(positions.start, positions.start + len(positions))


@operator(
    "Slice",
    constants=("starts", "ends", "axes", "steps"),
    starts=Attribute.INTS,
    ends=Attribute.INTS,
    axes=Attribute.INTS,
)
def slice_(node: Node) -> Value:
    x = node.tensor(0)
    return node.slice(x, {a: _clamped(x.shape[a], *bounds) for a, bounds in slice_bounds(node).items()})


@operator("Split", constants=("split",), axis=Attribute.INT, num_outputs=Attribute.INT, split=Attribute.INTS)
def split(node: Node) -> list[Value]:
    x, count = node.tensor(0), len(node.proto.output)
    axis = node.axis(x)
    extent = x.shape[axis]
    share = -(-extent // count)
    lengths = node.constant("split") or [min(share, max(0, extent - i * share)) for i in range(count)]
    if (len(lengths), sum(lengths)) != (count, extent) or min(lengths) < 0:
        node.refuse(f"cannot split {extent} elements into {count} outputs of lengths {lengths}")
    if node.attribute("num_outputs", count) != count:
        node.refuse(f"attribute 'num_outputs' disagrees with its {count} outputs")
    return [node.slice(x, {axis: range(*ends)}) for ends in pairwise(accumulate(lengths, initial=0))]


@operator("Concat", axis=Attribute.INT)
def concat(node: Node) -> Value:
    # Exporters pass a plain empty list for a part that is not there, whatever the rank of the others.
    parts = [part for part in node.tensors() if part.shape != (0,)] or [node.tensor(0)]
    axis = node.axis(parts[0])
    if len({(len(part.shape), *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        node.refuse(f"shapes {[list(part.shape) for part in parts]} may differ only along axis {axis}")
    filled = [part for part in parts if part.size]
    return filled[0] if len(filled) == 1 else node.concat(parts, axis)


def _pad_with(node: Node, x: Value, pads: Pads, filler: Value) -> Value:
    if filler.size != 1:
        node.refuse(f"input {filler.name!r} has shape {list(filler.shape)}, but must be one number")
    if filler.data is not None:
        return node.pad(x, pads, value=filler.data.item())
    padded_extents = [extent if any(pad) else 1 for extent, pad in zip(x.shape, pads, strict=True)]
    is_inside = node.pad(node.full(padded_extents, True, np.dtype(bool)), pads)
    return node.elementwise(where(X, Y, Z), is_inside, node.pad(x, pads), node.reshape(filler, []))


@operator(
    "Pad", constants=("pads", "axes"), mode=Attribute.STRING, pads=Attribute.INTS, value=Attribute.FLOAT
)
def pad(node: Node) -> Value:
    x, amounts = node.tensor(0), node.constant("pads")
    mode, rank = node.choice("mode", ("constant", "reflect", "edge", "wrap")), len(x.shape)
    axes = node.axes(node.constant("axes", range(rank)), rank)
    if len(amounts) != 2 * len(axes):
        node.refuse(f"pads are {amounts}, but need {2 * len(axes)} values")
    pads, kept = [(0, 0)] * rank, {}
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        pads[axis] = max(before, 0), max(after, 0)
        kept[axis] = range(-min(before, 0), x.shape[axis] + min(after, 0))
        must_keep = int(mode != "constant" and any(pads[axis]))
        if kept[axis].stop - kept[axis].start < must_keep:
            node.refuse(f"pads {amounts} leave nothing of axis {axis} of {list(x.shape)} to pad")
        if mode in ("reflect", "wrap") and max(pads[axis]) > MAX_PAD_REPEATS * len(kept[axis]):
            node.refuse(f"pads {amounts} repeat axis {axis} more than {MAX_PAD_REPEATS:,} times; use Tile")
    x = node.slice(x, kept)
    if not any(map(any, pads)):
        return x
    if mode != "constant":
        return node.pad(x, tuple(pads), mode)
    filler = node.named("constant_value")
    given = filler if filler and filler.size else node.array(node.attribute("value", 0), x.dtype)
    return _pad_with(node, x, tuple(pads), given)
