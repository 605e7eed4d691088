"""Cut a batch into strips for a training kernel, share them among threads, and tabulate their positions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Shape
from tropc.ir.training import Convolution, Packing, Sizes, Task
from tropc.ir.view import row_major_strides

# Costs, in the time of one vector pair: to pack a vector, and to add up the lanes of a weight's gradient.
_PACKING_COST, _LANE_SUM_COST = 5, 2
# Strips that outgrow the second-level cache cost this much more, for each doubling.
_CACHE_BYTES, _UNCACHED_COST = 1 << 19, 0.15
# Less work than this is not worth waking a thread for.
_SMALLEST_TASK = 20_000
# With this many items each, threads are even enough without splitting an item.
_EVEN_SHARE = 4
# In floats, for one task.
_AFFORDABLE_SCRATCH, _SCRATCH_PER_ELEMENT = 1 << 25, 8

Share = tuple[int, int, int, int]  # the first strip and the end, then the same for groups


@dataclass(frozen=True)
class Plan:
    record: np.ndarray  # see `Operands.plan`
    tile: tuple[int, int]  # points and outputs
    tasks: int
    scratch: int  # floats for all the tasks
    input_copies: int


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _tile(points: int, outputs: int, unit: VectorUnit) -> tuple[int, int]:
    """Independent of the batch size, so that a new one compiles nothing."""
    cells = unit.registers // 4
    across = cells if points == 1 else cells // 2 if outputs > 2 else 1
    return cells // across, across


def _grid(counts: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    axes = (np.arange(count) * step for count, step in zip(counts, steps, strict=True))
    return np.ravel(sum(np.ix_(*axes)))


def _bounds(items: int, parts: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(items * part // parts for part in range(parts + 1)))


@dataclass(frozen=True)
class _Side:
    """The input or the output of one strip."""

    channels: int
    size: Shape  # of a sample's channel
    whole: bool  # whether the strip is all of the sample
    box: Shape  # of the strip, padding included
    corner: Shape  # the padding before each axis
    step: int  # rows from one strip to the next
    tile: tuple[int, int] = (1, 1)  # positions and channels are read in multiples of this

    @property
    def positions(self) -> int:
        return _round_up(math.prod(self.box), self.tile[0])

    @property
    def plane(self) -> int:
        """Odd, so that channels fall in different cache sets. A run's surplus lands just after its plane."""
        return (self.positions + (not self.whole)) | 1

    @property
    def vectors(self) -> int:
        return _round_up(self.channels, self.tile[1]) * self.plane + 1

    def packing(self, lanes: int, slot_table: int) -> tuple[Packing, np.ndarray]:
        strides, row = row_major_strides(self.box), math.prod(self.size[1:])
        joined = self.channels if self.whole else 1
        rows, top = (self.size[0], self.corner[0]) if self.whole else (self.box[0], 0)
        slots = _grid((joined, rows, *self.size[1:]), (self.plane, *strides))
        slots += np.dot((top, *self.corner[1:]), strides)
        surplus = np.full(-len(slots) % lanes, (joined - 1) * self.plane + self.positions)
        packing = Packing(
            runs=self.channels // joined,
            length=len(slots),
            extent=joined * math.prod(self.size),
            first=(top - self.corner[0]) * row,
            step=self.step * row,
            plane=self.plane * lanes,
            size=self.vectors * lanes,
            slot_table=slot_table,
        )
        return packing, np.concatenate([slots, surplus]) * lanes


@dataclass(frozen=True)
class _Layer:
    conv: Convolution
    x_shape: Shape
    weight_shape: Shape
    unit: VectorUnit

    def without_leading_units(self) -> "_Layer":
        """Strips are cut along the first axis, so it should not be one of length 1."""
        conv, rank = self.conv, len(self.conv.strides)
        if rank == 1 or self.x_shape[2] != 1 or conv.pads[0] or conv.pads[rank]:
            return self
        pads = conv.pads[1:rank] + conv.pads[rank + 1 :]
        conv = replace(conv, strides=conv.strides[1:], dilations=conv.dilations[1:], pads=pads)
        x_shape, weight_shape = (shape[:2] + shape[3:] for shape in (self.x_shape, self.weight_shape))
        return _Layer(conv, x_shape, weight_shape, self.unit).without_leading_units()

    @property
    def output_size(self) -> Shape:
        return tuple(self.conv.output_shape(self.x_shape, self.weight_shape)[2:])

    def sides(self, strips: int) -> tuple[_Side, _Side]:
        conv, size, (outputs, channels, *kernel) = self.conv, self.output_size, self.weight_shape
        outputs //= conv.group
        rows, whole, box = -(-size[0] // strips), strips == 1, conv.padded_size(self.x_shape)
        if not whole:
            box[0] = (rows - 1) * conv.strides[0] + (kernel[0] - 1) * conv.dilations[0] + 1
        tile = _tile(math.prod(size), outputs, self.unit)
        return (
            _Side(
                channels, self.x_shape[2:], whole, tuple(box), conv.pads[: len(size)], rows * conv.strides[0]
            ),
            _Side(outputs, size, whole, (rows, *size[1:]), (0,) * len(size), rows, tile),
        )

    def block_cost(self, strips: int) -> float:
        x, y = self.sides(strips)
        vectors = x.vectors + y.vectors
        pairs = (y.positions + _LANE_SUM_COST) * y.channels * math.prod(self.weight_shape[1:])
        doublings = max(0, math.log2(vectors * self.unit.bytes / _CACHE_BYTES))
        return (pairs + _PACKING_COST * vectors) * (1 + _UNCACHED_COST * doublings)

    def shares(self, strips: int, threads: int) -> list[Share]:
        batch, groups, lanes = self.x_shape[0], self.conv.group, self.unit.lanes
        blocks = -(-batch * strips // lanes)
        threads = max(1, min(threads, int(blocks * groups * self.block_cost(strips) / _SMALLEST_TASK)))
        if groups % threads == 0 or groups >= _EVEN_SHARE * threads or groups > blocks:
            return [(0, batch * strips, *part) for part in _bounds(groups, min(groups, threads))]
        threads = min(threads, blocks)
        if strips > 1 and (batch % threads == 0 or batch >= _EVEN_SHARE * threads):
            return [(first * strips, end * strips, 0, groups) for first, end in _bounds(batch, threads)]
        return [
            (first * lanes, min(end * lanes, batch * strips), 0, groups)
            for first, end in _bounds(blocks, threads)
        ]

    def best_strips(self, threads: int) -> int:
        def cost(strips: int) -> float:
            longest = max(
                -(-(end - first) // self.unit.lanes) * (end_group - first_group)
                for first, end, first_group, end_group in self.shares(strips, threads)
            )
            return longest * self.block_cost(strips)

        height = self.output_size[0]
        wanted = {
            *range(1, 9),
            *(factor << shift for factor in (2, 3) for shift in range(height.bit_length())),
        }
        # No strip may be empty.
        return min(sorted({-(-height // -(-height // strips)) for strips in wanted}), key=cost)


def _tasks(shares: Sequence[Share], strips: int, x_size: int) -> tuple[list[Task], int]:
    """The tasks, and how many copies of the input's gradient they need: the most that share a sample."""
    samples = [(group, first // strips, (end - 1) // strips) for first, end, group, _ in shares]
    copies = max(
        sum(other == group and start <= last for other, start, _ in samples[index:])
        for index, (group, _, last) in enumerate(samples)
    )
    return [Task(*share, index % copies * x_size) for index, share in enumerate(shares)], copies


def plan_strips(
    conv: Convolution, x_shape: Shape, weight_shape: Shape, unit: VectorUnit, threads: int
) -> Plan | None:
    """None if the lanes would be so empty that they waste much memory, as for one long dot product."""
    layer, lanes = _Layer(conv, x_shape, weight_shape, unit).without_leading_units(), unit.lanes
    strips, kernel = layer.best_strips(threads), layer.weight_shape[2:]
    x, y = layer.sides(strips)
    # The input, its gradient, the output, and a vector for each weight and factor that a tile reads.
    scratch = (2 * x.vectors + y.vectors + y.tile[1] * (math.prod(kernel) + 1)) * lanes
    elements = math.prod(x_shape) + math.prod(conv.output_shape(x_shape, weight_shape))
    if scratch > max(_AFFORDABLE_SCRATCH, _SCRATCH_PER_ELEMENT * elements):
        return None
    tasks, copies = _tasks(layer.shares(strips, threads), strips, math.prod(x_shape))

    strides = np.array(row_major_strides(x.box))
    origins = _grid(y.box, strides * layer.conv.strides) * lanes
    origins = np.pad(origins, (0, y.positions - len(origins)))
    offsets = _grid((x.channels, *kernel), (x.plane, *strides * layer.conv.dilations)) * lanes
    tables = [origins, offsets, np.ravel(tasks)]
    starts = list(itertools.accumulate(map(len, tables), initial=len(Sizes._fields + 2 * Packing._fields)))
    x_packing, x_slots = x.packing(lanes, starts[3])
    y_packing, y_slots = y.packing(lanes, starts[3] + len(x_slots))
    sizes = Sizes(
        groups=conv.group,
        channels=x.channels,
        outputs=y.channels,
        taps=math.prod(kernel),
        points=y.positions // y.tile[0],
        strips=strips,
        tasks=len(tasks),
        scratch=scratch,
        fill=np.float32(conv.fill).view(np.int32),
        origin_table=starts[0],
        offset_table=starts[1],
        task_table=starts[2],
    )
    record = np.concatenate([sizes, x_packing, y_packing, *tables, x_slots, y_slots], dtype=np.int64)
    return Plan(record, y.tile, len(tasks), len(tasks) * scratch, copies)
