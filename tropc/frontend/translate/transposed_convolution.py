"""ConvTranspose, as ordinary convolutions whose results interleave.

Input i and tap k meet at output i * stride + k * dilation. So the outputs of one phase, those with the same
remainder by the stride, use only some of the taps, and slide them one input at a time. Phases that read the
same inputs share a convolution. No zero is multiplied, so an infinity reaches only the right outputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tropc.frontend.limits import TURN_STEPS
from tropc.frontend.node import FLOATS, Attribute, Node, operator
from tropc.frontend.translate.convolutions import LIMITS, add_bias, convolve, read_operands
from tropc.frontend.translate.windows import WINDOW_ATTRIBUTES, Window, share_padding, sizes, stated_pads
from tropc.ir.operations import Value

_TURNS_PER_BLOCK = 16  # each block is several operations


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same inputs."""

    taps: np.ndarray  # [phase, tap of the window]: the original tap
    positions: int
    inputs: range  # empty if no input reaches these phases
    window: Window


def _phases(original: Window, crop: int, length: int) -> Iterator[_Phases]:
    stride, reaches = original.stride, np.arange(original.size) * original.dilation
    positions = math.ceil(length / stride)

    def taps_of(phase: int) -> np.ndarray:
        return np.flatnonzero((phase + crop - reaches) % stride == 0)[::-1]

    def offsets_of(phase: int) -> list[int]:
        """From an output's position within its phase to the inputs that it reads."""
        return ((phase + crop - reaches[taps_of(phase)]) // stride).tolist()

    for offsets, phases in groupby(range(min(stride, length)), offsets_of):
        start, stop = (offsets[0], offsets[-1] + positions) if offsets else (0, 0)
        inputs = range(max(0, start), min(original.extent, stop))
        dilation = offsets[1] - offsets[0] if offsets[1:] else 1
        window = Window(len(inputs), len(offsets), 1, dilation, (inputs.start - start, stop - inputs.stop))
        yield _Phases(np.array(list(map(taps_of, phases))), positions, inputs, window)


def _read_axes(
    node: Node, extents: Sequence[int], kernel: Sequence[int]
) -> Iterator[tuple[Window, int, int]]:
    """For each axis: its window, how many outputs are cropped from its start, and how many remain."""
    rank = len(extents)
    strides, dilations = sizes(node, "strides", rank, 1), sizes(node, "dilations", rank, 1)
    pads, extra = stated_pads(node, rank), sizes(node, "output_padding", rank, 0)
    lengths = sizes(node, "output_shape", rank, 1) if node.attribute("output_shape") else None
    for axis, window in enumerate(map(Window, extents, kernel, strides, dilations)):
        whole = (window.extent - 1) * window.stride + window.span + extra[axis]
        if pads is not None and lengths is None:
            crop, length = pads[axis][0], whole - sum(pads[axis])
        else:
            length = window.extent * window.stride if lengths is None else lengths[axis]
            crop, _ = share_padding(node, whole - length)
        if length < 1:
            node.refuse(f"its pads leave nothing of the {whole} outputs along axis {axis + 2}")
        yield window, crop, length


def _phase_weights(node: Node, w: Value, axes: Sequence[_Phases]) -> Value:
    """From [groups*C, O, *kernel] to [groups*O*phases, C, *taps]."""
    groups, rank = node.attribute("group"), len(axes)
    for index in reversed(range(rank)):
        w = node.gather(w, node.array(axes[index].taps, np.int64), 2 + index)
    w = node.reshape(w, [groups, w.shape[0] // groups, *w.shape[1:]])
    w = node.transpose(w, [0, 2, *range(3, 3 + 2 * rank, 2), 1, *range(4, 4 + 2 * rank, 2)])
    return node.reshape(w, [math.prod(w.shape[: 2 + rank]), *w.shape[2 + rank :]])


def _block(node: Node, x: Value, w: Value, axes: Sequence[_Phases]) -> Value:
    """[N, O, positions, phases, positions, phases, ...]"""
    leading, rank = [x.shape[0], w.shape[1] * node.attribute("group")], len(axes)
    shape = [*leading, *(len(axis.taps) for axis in axes), *(axis.positions for axis in axes)]
    if all(axis.inputs for axis in axes):
        reached = node.slice(x, {index: axis.inputs for index, axis in enumerate(axes, 2)})
        y = node.reshape(
            convolve(node, reached, _phase_weights(node, w, axes), [a.window for a in axes]), shape
        )
    else:
        y = node.full(shape, 0, x.dtype)
    return node.transpose(
        y, [0, 1, *(axis for index in range(2, 2 + rank) for axis in (index + rank, index))]
    )


@operator(
    "ConvTranspose",
    limits=LIMITS,
    types=FLOATS,
    attributes=WINDOW_ATTRIBUTES,
    group=Attribute.INT,
    output_padding=Attribute.INTS,
    output_shape=Attribute.INTS,
)
def conv_transpose(node: Node) -> Value:
    x, w, bias = read_operands(node, transposed=True)
    geometry = list(_read_axes(node, x.shape[2:], w.shape[2:]))
    node.check_size([x.shape[0], w.shape[1], *(length for *_, length in geometry)])
    node.spend(steps=sum(min(w.stride, length) * (TURN_STEPS + w.size) for w, _, length in geometry))
    axes = [list(_phases(*axis)) for axis in geometry]
    node.spend(steps=math.prod(map(len, axes)) * _TURNS_PER_BLOCK * TURN_STEPS)

    def joined(chosen: Sequence[_Phases]) -> Value:
        if len(chosen) == len(axes):
            return _block(node, x, w, chosen)
        parts = [joined([*chosen, phases]) for phases in axes[len(chosen)]]
        return node.concat(parts, 3 + 2 * len(chosen)) if parts[1:] else parts[0]

    y = joined([])
    y = node.reshape(y, [*y.shape[:2], *np.multiply(y.shape[2::2], y.shape[3::2])])
    return add_bias(
        node, node.slice(y, {axis: range(length) for axis, (*_, length) in enumerate(geometry, 2)}), bias
    )
