"""The arithmetic of stencils' windows, which can be far less than the operator's formulas give.

Masked taps are left out, a box takes a few short passes, and the rows of a flat window share comparisons.
"""

from collections.abc import Sequence

from tropc.ir.graph import Graph
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Operation
from tropc.ir.program import Nest, Program, usual_kernel
from tropc.ir.stencil import Stencil
from tropc.ir.work import Windows
from tropc.passes.stencils.geometry import Problem, shared_extremes
from tropc.passes.stencils.tiling import best_tile
from tropc.passes.tiling import share_rows


def _shared_compares(windows: Sequence[frozenset[int]]) -> int:
    counts: list[int] = []
    list(shared_extremes(windows, lambda _: None, lambda values: counts.append(len(values) - 1), []))
    return sum(counts)


def _flat_compares(stencil: Stencil, unit: VectorUnit) -> float:
    """For one result and one plane of one channel. The outputs of a tile share their winners."""
    problem = Problem.of(stencil, unit)
    tile = best_tile(problem, stencil.rows)
    bunches = problem.bunches(tile.bunch)
    in_band = stencil.rows * (len(bunches) - 1)
    for bunch in bunches:
        taps, columns = map(set, zip(*bunch.taps, strict=True))
        windows = [frozenset(problem.down.reach(row, tap) for tap in taps) for row in range(stencil.rows)]
        in_band += len(frozenset.union(*windows)) * (len(columns) - 1) + _shared_compares(windows)
    tiles = sum(count for count, _ in share_rows(problem.outputs, tile.outputs))
    in_lanes = in_band / stencil.rows * tiles / problem.outputs
    return in_lanes * stencil.phases + stencil.phases - 1


def _windows(stencil: Stencil, unit: VectorUnit) -> Windows:
    _, _, channels, planes, *_ = stencil.w.shape
    count = stencil.target.size * channels
    taps = len({(row, column + phase) for row, column in stencil.taps for phase in range(stencil.phases)})
    adds, compares = (1, _flat_compares(stencil, unit)) if stencil.flat else (taps, taps - 1)
    return Windows(count * planes * adds, round(count * (planes * compares + planes - 1)))


def stencil_windows(graph: Graph, program: Program, unit: VectorUnit) -> dict[Operation, Windows]:
    """Of the tropical operations that `program` computes with stencils alone."""
    found = {}
    for op, layer in zip(graph.operations, program.layers, strict=True):
        parts = [part for step in layer.steps for part in usual_kernel(step).parts]
        stencils = [part for part in parts if isinstance(part, Stencil) and part.arithmetic.combine == "add"]
        if stencils and not any(isinstance(part, Nest) for part in parts):
            each = (_windows(stencil, unit.on(stencil.x.buffer.dtype)) for stencil in stencils)
            found[op] = Windows(*map(sum, zip(*each, strict=True)))
    return found
