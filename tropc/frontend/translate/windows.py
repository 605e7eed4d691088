"""The geometry of a sliding window, as convolutions and pooling state it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tropc.frontend.node import Attribute, Node
from tropc.ir.operations import Pads, Shape, Value

WINDOW_ATTRIBUTES = {
    "auto_pad": Attribute.STRING,
    "dilations": Attribute.INTS,
    "kernel_shape": Attribute.INTS,
    "pads": Attribute.INTS,
    "strides": Attribute.INTS,
}


@dataclass(frozen=True)
class Window:
    """One spatial axis. `pads` are as the node states them, and the last window may reach past them."""

    extent: int
    size: int
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, int] = (0, 0)
    rounds_up: bool = False
    skipped: int = 0  # inputs before the first window, which `extent` leaves out

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.extent + sum(self.pads)

    @property
    def positions(self) -> int:
        if not self.rounds_up:
            return (self.padded - self.span) // self.stride + 1
        last = -((self.span - self.padded) // self.stride)
        starts_past_the_input = last * self.stride >= self.pads[0] + self.extent
        return last + 1 - starts_past_the_input

    @property
    def reached_pads(self) -> tuple[int, int]:
        reach = (self.positions - 1) * self.stride + self.span
        return self.pads[0], max(0, reach - self.pads[0] - self.extent)


def sizes(node: Node, name: str, count: int, least: int) -> Shape:
    """An attribute with a number for each axis, which is `least` by default."""
    values = tuple(node.attribute(name, [least] * count))
    if len(values) != count or min(values) < least:
        node.refuse(f"attribute {name!r} is {list(values)}, but needs {count} values of at least {least}")
    return values


def stated_pads(node: Node, rank: int) -> Pads | None:
    """None if 'auto_pad' asks for them to be worked out."""
    pads = sizes(node, "pads", 2 * rank, 0)
    auto_pad = node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")
    if auto_pad != "NOTSET" and any(pads):
        node.refuse("attributes 'pads' and 'auto_pad' are both set; keep one")
    return None if auto_pad.startswith("SAME") else tuple(zip(pads[:rank], pads[rank:], strict=True))


def share_padding(node: Node, total: int) -> tuple[int, int]:
    """Half on each side, with the odd element where 'auto_pad' puts it."""
    total = max(total, 0)
    before = (total + (node.attribute("auto_pad") != "SAME_UPPER")) // 2
    return before, total - before


def read_windows(
    node: Node, extents: Sequence[int], kernel: Sequence[int], *, crops: bool = False
) -> list[Window]:
    """With a long stride, SAME asks for negative padding. Pooling `crops` then, and convolution does not."""
    rank = len(extents)
    pads, rounds_up = stated_pads(node, rank), bool(node.attribute("ceil_mode"))
    geometry = zip(
        extents, kernel, sizes(node, "strides", rank, 1), sizes(node, "dilations", rank, 1), strict=True
    )
    windows = []
    for axis, (extent, size, stride, dilation) in enumerate(geometry):
        same_reach = (extent - 1) // stride * stride + Window(extent, size, stride, dilation).span
        pad = share_padding(node, same_reach - extent) if pads is None else pads[axis]
        skipped = max(0, extent - same_reach) // 2 if crops and pads is None else 0
        windows.append(Window(extent - skipped, size, stride, dilation, pad, rounds_up, skipped))
    if min(window.positions for window in windows) < 1:
        spans, padded = [w.span for w in windows], [w.padded for w in windows]
        node.refuse(f"the window {spans} is larger than the padded input {padded}")
    return windows


def slide(node: Node, x: Value, windows: Sequence[Window], padding: float, first_axis: int = 2) -> Value:
    """A view of `x` whose axes from `first_axis` on count positions, with the taps as new last axes."""
    sliding = dict(enumerate(windows, first_axis))
    axes = range(len(x.shape))
    pads = tuple(sliding[axis].reached_pads if axis in sliding else (0, 0) for axis in axes)
    padded = node.pad(x, pads, value=padding) if any(map(any, pads)) else x
    shape = [sliding[axis].positions if axis in sliding else x.shape[axis] for axis in axes]
    steps = [(axis, sliding[axis].stride if axis in sliding else 1) for axis in axes]
    taps = [(axis, window.dilation) for axis, window in sliding.items()]
    starts = [sliding[axis].skipped if axis in sliding else 0 for axis in axes]
    return node.restride(padded, [*shape, *(w.size for w in windows)], starts, steps + taps)
