"""Guess how a matrix of indices splits into `coordinate = row + column`, along every axis of the source.

These are guesses from a few entries. The window that is fitted to them is checked against all entries.
"""

import numpy as np

from tropc.ir.operations import Shape
from tropc.passes.lifting.misses import Miss, require


def _coordinates(indices: np.ndarray, shape: Shape) -> np.ndarray:
    return np.stack(np.unravel_index(indices, shape), axis=-1, dtype=np.int32)


def split_padded(index: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Padding says nothing of where it lies, so coordinates spread from entry to entry of the source."""
    real = index >= 0
    rows, columns = (np.zeros((count, len(shape)), np.int32) for count in index.shape)
    rows_known, columns_known = (np.zeros(count, bool) for count in index.shape)
    rows_known[real.sum(axis=1).argmax()] = True

    def learn(
        index: np.ndarray, real: np.ndarray, these: np.ndarray, known: np.ndarray, *others: np.ndarray
    ) -> bool:
        those, those_known = others
        unknown = np.flatnonzero(~known)
        clues = real[unknown] & those_known
        solved = clues.any(axis=1)
        found, through = unknown[solved], clues.argmax(axis=1)[solved]
        these[found] = _coordinates(index[found, through], shape) - those[through]
        known[found] = True
        return bool(len(found))

    while not (rows_known.all() and columns_known.all()):
        new_columns = learn(index.T, real.T, columns, columns_known, rows, rows_known)
        new_rows = learn(index, real, rows, rows_known, columns, columns_known)
        require(new_columns or new_rows, Miss.UNEVEN)
    return rows, columns


def split_wrapped(index: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The same modulo the extents, as rolls make it. A tap is taken to lie on the nearer side."""
    require(index.min() >= 0, Miss.UNEVEN)
    extents = np.array(shape, np.int32)
    columns = _coordinates(index[0], shape)
    rows = (_coordinates(index[:, 0], shape) - columns[0]) % extents
    return rows, np.where(rows.any(axis=0) & (2 * columns > extents), columns - extents, columns)
