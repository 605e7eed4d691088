"""A max-plus contraction and its gradient in PyTorch's own operations, one bounded tile at a time.

    window[g,o,c,p] = MAX over t of (source[g, c, origins[p] + offsets[t]] + weight[g,o,c,t])
    result[g,o,p]   = CHANNEL over c of scale[g,o,c] * window[g,o,c,p]

The gradient computes each tile's sums again, so nothing but the operands is kept for it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# Sums held at once: enough to hide the cost of a PyTorch call, and on a CPU few enough to stay in cache.
_CPU_TILE = 1 << 19
_ACCELERATOR_TILE = 1 << 24
# Points are the innermost axis, and shorter runs of them vectorise badly.
_SHORTEST_RUN = 256

_CHANNEL_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "min": torch.amin,
    "max": torch.amax,
}


@dataclass(frozen=True)
class _Tile:
    groups: slice
    outputs: slice
    points: slice
    positions: Tensor  # [taps, points]: where in the source each tap reads.
    sums: Tensor  # [groups, outputs, channels, taps, points], valid until the next tile is made.


@dataclass(frozen=True)
class Contraction:
    """The operands of the formula above. Skipped taps count as -inf, whatever they hold."""

    source: Tensor  # [groups, channels, positions]
    weight: Tensor  # [groups, outputs, channels, taps]
    origins: Tensor  # [points]
    offsets: Tensor  # [taps]
    channel: str
    masks: bool = False  # Whether a weight of -inf skips its tap.
    ignored: Tensor | None = None  # [positions]: true where to skip. The source holds -inf there.
    scale: Tensor | None = None  # [groups, outputs, channels]

    def evaluate(self) -> Tensor:
        """The result, as [groups, outputs, points]."""
        result = self.source.new_empty(*self.weight.shape[:2], len(self.origins))
        for tile in self._tiles():
            reduced = _CHANNEL_REDUCTIONS[self.channel](self._scaled_windows(tile), 2)
            result[tile.groups, tile.outputs, tile.points] = reduced
        return result

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the source, the weight and the scale, given that of the result."""
        # A half-precision total stops growing after a few hundred terms.
        upstream = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
        shapes = (self.source.shape, self.weight.shape, self.weight.shape[:3])
        to_source, to_weight, to_scale = (upstream.new_zeros(shape) for shape in shapes)
        for tile in self._tiles():
            groups, outputs, channels, taps, points = tile.sums.shape
            channel = self._winning_channel(tile)
            best, winners, counted = self._winning_taps(tile, channel)
            shares = upstream[tile.groups, tile.outputs, None, tile.points].expand_as(winners)
            if counted is not None:
                best, shares = best.where(counted, 0), shares.where(counted, 0)
            if self.scale is not None:
                factors = self.scale[tile.groups, tile.outputs, :, None]
                if channel is None:
                    to_scale[tile.groups, tile.outputs] += (shares * best).sum(3)
                else:
                    factors = factors.expand(-1, -1, -1, points).gather(2, channel)
                    to_scale[tile.groups, tile.outputs].scatter_add_(
                        2, channel[:, :, 0], (shares * best)[:, :, 0]
                    )
                shares = shares * factors

            totals = to_weight[tile.groups, tile.outputs]
            if channel is not None:
                # One channel wins too, so all the channels' taps form a single contest.
                winners = winners + channel * taps
                totals = totals.view(groups, outputs, 1, channels * taps)
            totals.scatter_add_(3, winners, shares)

            to_patches = shares.new_zeros(groups, *totals.shape[2:], points)
            to_patches.scatter_add_(2, winners.transpose(1, 2), shares.transpose(1, 2))
            positions = tile.positions.flatten().expand(groups, channels, -1)
            to_source[tile.groups].scatter_add_(2, positions, to_patches.view(positions.shape))
        dtype = self.source.dtype
        return to_source.to(dtype), to_weight.to(dtype), to_scale.to(dtype)

    def _scaled_windows(self, tile: _Tile) -> Tensor:
        windows = tile.sums.amax(3) if tile.sums.shape[3] > 1 else tile.sums.squeeze(3)
        return windows if self.scale is None else windows * self.scale[tile.groups, tile.outputs, :, None]

    def _winning_channel(self, tile: _Tile) -> Tensor | None:
        """As [groups, outputs, 1, points], unless the channels are summed."""
        if self.channel == "sum":
            return None
        windows = self._scaled_windows(tile)
        return _first_maximum(windows if self.channel == "max" else -windows)[1][:, :, None]

    def _winning_taps(self, tile: _Tile, channel: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each window's value, its winning tap, and whether it has one: in every channel, or in `channel`."""

        def chosen(values: Tensor) -> Tensor:
            if channel is None:
                return values
            return values.gather(2, channel[:, :, :, None].expand(-1, -1, -1, values.shape[3], -1))

        best, winners = _first_maximum(chosen(tile.sums))
        if self.masks and not best.amin() > -math.inf:
            # A skipped tap must not win a tie at -inf, and a window of skipped taps has no winner.
            any_counted, first_counted = (~chosen(self._skipped(tile))).max(3)
            return best, torch.where(best == -math.inf, first_counted, winners), any_counted
        return best, winners, None

    def _skipped(self, tile: _Tile) -> Tensor:
        skipped = self.weight[tile.groups, tile.outputs, :, :, None] == -math.inf
        if self.ignored is not None:
            skipped = skipped | self.ignored[tile.positions]
        return skipped.expand_as(tile.sums)

    @cached_property
    def _skipping_matters(self) -> bool:
        """Finite weights mask nothing, and their sums with ignored positions are -inf already."""
        return self.masks and not self.weight.isfinite().all()

    def _tiles(self) -> Iterator[_Tile]:
        groups, outputs, channels, taps = self.weight.shape
        points = len(self.origins)
        if not groups * outputs * points:
            return
        budget = _CPU_TILE if self.source.is_cpu else _ACCELERATOR_TILE
        room = max(budget // (channels * taps), 1)
        point_step = min(points, room, max(room // (groups * outputs), _SHORTEST_RUN))
        output_step = min(outputs, room // point_step)
        group_step = min(groups, room // (point_step * output_step))
        scratch = self.source.new_empty(group_step * output_step * channels * taps * point_step)

        for point_range, group_range in itertools.product(_cut(points, point_step), _cut(groups, group_step)):
            positions = self.offsets[:, None] + self.origins[point_range]
            source = self.source[group_range]
            patches = source.gather(2, positions.flatten().expand(*source.shape[:2], -1))
            patches = patches.view(len(source), 1, channels, *positions.shape)
            for output_range in _cut(outputs, output_step):
                weight = self.weight[group_range, output_range, :, :, None]
                shape = (*weight.shape[:3], *positions.shape)
                sums = torch.add(patches, weight, out=scratch[: math.prod(shape)].view(shape))
                tile = _Tile(group_range, output_range, point_range, positions, sums)
                if self._skipping_matters:
                    sums.masked_fill_(self._skipped(tile), -math.inf)
                yield tile


def _cut(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _first_maximum(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values.max(-2)`, through the channels-last pooling kernel, which unlike `max` is vectorised."""
    *outer, length, points = values.shape
    if length == 1:
        return values.squeeze(-2), values.new_zeros((), dtype=torch.int64).expand(*outer, points)
    image = values.reshape(-1, length, 1, points).permute(0, 3, 1, 2)
    best, index = torch.nn.functional.max_pool2d(image, (length, 1), return_indices=True)
    if best.amax().isnan():  # pooling picks the last NaN
        return values.max(-2)
    return best.view(*outer, points), index.view(*outer, points)
