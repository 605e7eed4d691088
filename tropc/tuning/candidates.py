"""The plans that one contraction could take where it stands, and the order in which to try them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tropc.ir.choice import Plan, TileShape
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Contraction
from tropc.ir.view import View
from tropc.passes.layouts.attempt import Layout
from tropc.passes.layouts.choice import layouts
from tropc.passes.placement import Placement
from tropc.passes.slicing import typical_slices
from tropc.passes.stencils.tiling import stencil_cycles, stencil_tile, stencil_tiles
from tropc.passes.tiling import nest_cycles, nest_tile, nest_tiles

MOST_TRIES = 32
_HOPELESS = 1.7  # times the best so far, as estimated
# Each try makes the next so much less promising, if it has the same schedule, or also the same width.
_SAME_SCHEDULE, _SAME_WIDTH = 0.03, 0.08


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    cycles: float  # estimated
    moves_result: bool  # if so, the layers that read it change too


def _tile(layout: Layout, unit: VectorUnit) -> TileShape | None:
    if layout.tiled:
        return nest_tile(layout.tiled, unit)
    return stencil_tile(layout.stencils[0], unit) if len(layout.stencils) == 1 else None


def _tiles(layout: Layout, unit: VectorUnit) -> Iterator[tuple[TileShape | None, float]]:
    """Each with the layout's estimated cycles. Its own comes first."""
    yield _tile(layout, unit), layout.cycles
    if layout.tiled:
        own, others = nest_cycles(layout.tiled, unit), nest_tiles(layout.tiled, unit)
    elif len(layout.stencils) == 1:
        own, others = stencil_cycles(layout.stencils[0], unit), stencil_tiles(layout.stencils[0], unit)
    else:
        return
    yield from ((tile, layout.cycles + abs(cycles - own)) for tile, cycles in others.items())


@dataclass(frozen=True)
class Site:
    """A contraction as it was lowered. `layouts` has one for each slice."""

    op: Contraction
    placement: Placement
    unit: VectorUnit
    layouts: Sequence[Layout]
    result: View

    @property
    def plan(self) -> Plan:
        typical = self.layouts[(len(self.layouts) - 1) // 2]
        return Plan(typical.schedule, typical.variant, len(self.layouts) > 1, _tile(typical, self.unit))

    def candidates(self) -> list[Candidate]:
        """Its own plan is among them."""
        options = [(each, each.result, False) for each in layouts(self.op, self.placement, self.unit)]
        for part, places, result in typical_slices(self.op, self.placement):
            options += [(each, result, True) for each in layouts(part, places, self.unit)]
        # Of those with one name, a choice gets the cheapest.
        options.sort(key=lambda option: -option[0].cycles)
        named = {
            Plan(each.schedule, each.variant, sliced): (each, result) for each, result, sliced in options
        }
        found: dict[Plan, Candidate] = {}
        for name, (layout, result) in named.items():
            slices, moves = result.size / layout.result.size, result.strides != self.result.strides
            for tile, cycles in _tiles(layout, self.unit):
                plan = replace(name, tile=tile)
                found.setdefault(plan, Candidate(plan, cycles * slices, moves))
        return list(found.values())


def _layout_of(plan: Plan) -> Plan:
    return replace(plan, tile=None)


def _traits(plan: Plan) -> tuple[Hashable, Hashable]:
    return plan.layout, (plan.layout, plan.tile and (plan.tile.vectors, plan.tile.rows_share))


class Queue:
    """Most promising first. Each measurement corrects the estimates of its layout's other tiles."""

    def __init__(self, site: Site) -> None:
        candidates, own = site.candidates(), site.plan
        self._waiting = [each for each in candidates if each.plan != own]
        self._cycles = min(each.cycles for each in [c for c in candidates if c.plan == own] or candidates)
        self._corrections = {_layout_of(own): 1.0}
        self._tries = Counter(_traits(own))
        self.measured: dict[Plan, float] = {}  # times, as shares of the first plan's

    def _expected(self, candidate: Candidate) -> float:
        share, layout = candidate.cycles / self._cycles, _layout_of(candidate.plan)
        # Estimates compare layouts less well than tiles, so an untried one gets the benefit of the doubt.
        return share * self._corrections[layout] if layout in self._corrections else share**0.6

    def _rank(self, candidate: Candidate) -> float:
        schedule, width = (self._tries[trait] for trait in _traits(candidate.plan))
        return self._expected(candidate) * (1 + _SAME_SCHEDULE * schedule + _SAME_WIDTH * width)

    def peek(self) -> Candidate | None:
        bound = _HOPELESS * min([1, *self.measured.values()])
        hopeful = (each for each in self._waiting if self._expected(each) <= bound)
        return min(hopeful, key=self._rank, default=None) if len(self.measured) < MOST_TRIES else None

    def record(self, candidate: Candidate, share: float) -> None:
        plan, layout = candidate.plan, _layout_of(candidate.plan)
        self._waiting.remove(candidate)
        self._tries.update(_traits(plan))
        self.measured[plan] = share
        correction = share * self._cycles / candidate.cycles
        self._corrections[layout] = min(correction, self._corrections.get(layout, correction))
