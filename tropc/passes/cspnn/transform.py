"""The stages of one CSPNN, seen point by point: each output point has a factor of weights in every layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import FUNCTIONS
from tropc.ir.operations import REDUCER_IDENTITY, Arithmetic, InnerProduct, Value
from tropc.ir.stages import size_of

# Collapsing multiplies weights in float64, this many at a time.
_CHUNK_ELEMENTS = 1 << 22
_LIMITS = np.finfo(np.float32)


@dataclass(frozen=True)
class Transform:
    """Points are numbered in row-major order."""

    stages: Sequence[InnerProduct]

    @property
    def arithmetic(self) -> Arithmetic:
        return self.stages[0].arithmetic

    @property
    def batch(self) -> int:
        return self.stages[0].output.shape[0]

    @property
    def pixels(self) -> int:
        return self.stages[0].x.size // self.batch

    @property
    def points(self) -> int:
        return self.stages[-1].output.size // self.batch

    def _blocks(self, layer: int) -> tuple[int, int]:
        """(jy, jx)"""
        return size_of([(stage.w.shape[4], stage.w.shape[5]) for stage in self.stages[layer + 1 :]])

    def images(self, builder: Builder) -> Value:
        """The input, as [N, Ny, Nx]."""
        x = self.stages[0].x
        _, _, jy, _, jx, uy, ux = x.shape
        return builder.reshape(builder.transpose(x, [0, 1, 2, 5, 3, 4, 6]), [self.batch, jy * uy, jx * ux])

    def factor_tables(self, builder: Builder) -> Iterator[tuple[Value, np.ndarray]]:
        """For each layer: its factors as [rows, jy, jx, uy, ux], and the row that each point switches in."""
        ay, ry, ax, rx = self.stages[-1].w.shape[:4]
        y, x = np.divmod(np.arange(self.points), ax * rx)
        for layer, stage in enumerate(self.stages):
            (ay, ry, ax, rx, uy, ux), (jy, jx) = stage.w.shape, self._blocks(layer)
            # Without planes, the points that agree in their digits so far share a factor.
            height, width = ay * ry // jy, ax * rx // jx
            split = builder.reshape(stage.w, [height, jy, width, jx, uy, ux])
            table = builder.reshape(
                builder.transpose(split, [0, 2, 1, 3, 4, 5]), [height * width, jy, jx, uy, ux]
            )
            yield table, y % height * width + x % width

    @cached_property
    def _constant_tables(self) -> list[tuple[np.ndarray, np.ndarray]]:
        tables = self.factor_tables(Builder("", "", ""))
        return [(table.data, rows) for table, rows in tables if table.data is not None]

    @cached_property
    def distributes(self) -> bool:
        """Whether the weights are constants, and combining them first changes no infinity or NaN."""
        if any(stage.w.data is None for stage in self.stages):
            return False
        identity = REDUCER_IDENTITY[self.arithmetic.channel]
        return all((np.isfinite(table) | (table == identity)).all() for table, _ in self._constant_tables)

    @cached_property
    def representatives(self) -> np.ndarray:
        """For each point, one with the same result: points that hold nothing all share the first of them.

        That one is still computed, since NaN in the input must reach every output.
        """
        chosen = np.arange(self.points)
        if not self.distributes:
            return chosen

        def filled_with(value: float) -> list[np.ndarray]:
            return [(table == value).all((1, 2, 3, 4))[rows] for table, rows in self._constant_tables]

        never_attuned = np.all(filled_with(0), axis=0)
        cut_off = np.any(filled_with(REDUCER_IDENTITY[self.arithmetic.channel]), axis=0)
        for empty in (never_attuned, cut_off):
            chosen[empty] = empty.argmax()
        return chosen

    def collapsed(self, points: np.ndarray) -> np.ndarray | None:
        """Each point's row of the dense matrix. None if a row is too large or too small for float32."""
        combine = FUNCTIONS[self.arithmetic.combine].reference
        matrix = np.empty((len(points), self.pixels), np.float32)
        step = max(1, _CHUNK_ELEMENTS // self.pixels)
        for start in range(0, len(points), step):
            chunk, paths = points[start : start + step], None
            for table, rows in reversed(self._constant_tables):
                jy, jx = table.shape[1:3]
                factors = table[rows[chunk]].transpose(0, 1, 3, 2, 4).astype(float)
                paths = factors if paths is None else combine(factors, paths.reshape(-1, jy, 1, jx, 1))
            assert paths is not None
            paths = paths.reshape(len(chunk), -1)
            largest = np.abs(paths).max(1, initial=0, where=np.isfinite(paths))
            if ((largest > _LIMITS.max) | ((largest > 0) & (largest < _LIMITS.tiny / _LIMITS.eps))).any():
                return None
            matrix[start : start + step] = paths
        return matrix
