"""Recognise a table of indices as nested arithmetic progressions."""

import numpy as np
from numpy.typing import ArrayLike


def leading_run(line: ArrayLike) -> tuple[int, int]:
    """(count, step) of the evenly spaced entries with which `line` starts."""
    steps = np.diff(line)
    return (1 + int(np.append(steps != steps[0], True).argmax()), int(steps[0])) if steps.size else (1, 0)


def _runs_along(line: np.ndarray) -> list[tuple[int, int]]:
    """A guess from one line of the table, slowest run first."""
    runs: list[tuple[int, int]] = []
    while len(line) > 1:
        count, step = leading_run(line)
        runs.insert(0, (count, step))
        line = line[::count]
    return runs or [(1, 0)]


def fit_progressions(table: np.ndarray) -> tuple[int, list[tuple[int, int]]] | None:
    """(start, [(count, step), ...]) such that, in row-major order, `table` is start + sum(i * step).

    Each axis of the table gives one run, or several if it must be split. None if there is no such form.
    """
    table = table.astype(np.int64, copy=False)
    runs = []
    for axis in range(table.ndim):
        runs += _runs_along(np.moveaxis(table, axis, -1)[(0,) * (table.ndim - 1)])
    if np.prod([count for count, _ in runs]) != table.size:
        return None
    start = int(table.flat[0])
    rebuilt = start + sum(np.ix_(*(np.arange(count) * step for count, step in runs)))
    return (start, runs) if np.array_equal(np.ravel(rebuilt), table.ravel()) else None
