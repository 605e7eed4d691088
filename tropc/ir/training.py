"""What the kernels that train `tropc.nn` layers and their caller agree on.

A kernel gives each vector lane a *strip*: some rows of one sample's output, and the input under them. It
transposes a block of strips into scratch memory, so that every position is one aligned vector. Rank, stride,
dilation and padding then amount to tables of positions, and every size is a run-time argument.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tropc.ir.operations import REDUCER_IDENTITY, Reducer

ENTRY_POINT = "tropc_train"


@dataclass(frozen=True)
class Convolution:
    """The attributes of a TropicalConv node. Without `masks`, an infinite weight is an ordinary number."""

    window: Reducer
    channel: Reducer
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    group: int
    pad_value: float | None
    masks: bool = True

    @property
    def fill(self) -> float:
        """What padding holds. The window's identity never wins."""
        return REDUCER_IDENTITY[self.window] if self.pad_value is None else self.pad_value

    @property
    def ignores_padding(self) -> bool:
        return self.pad_value is None and any(self.pads)

    def padded_size(self, x_shape: tuple[int, ...]) -> list[int]:
        rank = len(self.strides)
        return [n + self.pads[axis] + self.pads[rank + axis] for axis, n in enumerate(x_shape[2:])]

    def output_shape(self, x_shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> list[int]:
        axes = zip(self.padded_size(x_shape), weight_shape[2:], self.strides, self.dilations, strict=True)
        size = [(n - (k - 1) * dilation - 1) // stride + 1 for n, k, stride, dilation in axes]
        return [x_shape[0], weight_shape[0], *size]


@dataclass(frozen=True)
class Variant:
    """All that a kernel is compiled for."""

    window: Reducer
    channel: Reducer
    masks: bool
    scaled: bool
    single_tap: bool
    # The register tile.
    points: int
    outputs: int
    backward: bool
    to_input: bool  # whether the backward kernel also finds the input's gradient


# The records below hold integers for the caller, and the expressions that load them inside a kernel.


class Operands(NamedTuple):
    """A kernel's one argument: addresses. Gradients are added to what `to_x` and the rest already hold."""

    plan: Any  # int64: `Sizes`, the input's `Packing`, the output's, then the tables that they point into
    scratch: Any
    x: Any
    weight: Any
    scale: Any
    y: Any  # for a backward kernel, its gradient
    bias: Any = 0
    to_x: Any = 0
    to_weight: Any = 0  # one copy for each task
    to_scale: Any = 0  # likewise


class Sizes(NamedTuple):
    """Channels and outputs are those of one group; points are those of one strip."""

    groups: Any
    channels: Any
    outputs: Any
    taps: Any
    points: Any  # for each of a tile's rows
    strips: Any  # in one sample
    tasks: Any
    scratch: Any  # floats for each task
    fill: Any  # the bits of `Convolution.fill`
    origin_table: Any  # [rows, points]: where in the packed input each window starts
    offset_table: Any  # [channels, taps]: from there to each tap
    task_table: Any  # [tasks] of `Task`


class Packing(NamedTuple):
    """How strips move between a tensor and scratch memory. Everything counts floats.

    A strip has one run of `length` contiguous elements in each channel, or a single run if it is a whole
    sample. Strip `s` starts at `first + s * step`, and whatever lies outside `[0, extent)` is padding.
    """

    runs: Any
    length: Any
    extent: Any
    first: Any
    step: Any
    plane: Any  # from one packed channel to the next
    size: Any  # of all the packed channels
    slot_table: Any  # [length, rounded up to whole vectors]: where each element of a run is packed


class Task(NamedTuple):
    """One thread's work. Strips are numbered through the whole batch."""

    first_strip: Any
    end_strip: Any
    first_group: Any
    end_group: Any
    to_x_offset: Any  # tasks that share a sample add to different copies of its gradient
