"""A layout and tile that were measured to be best, and so take the place of the cost model's."""

from dataclasses import dataclass, replace

from tropc.ir.machine import VectorUnit


@dataclass(frozen=True)
class TileShape:
    """A register tile, in terms that do not depend on how a nest's axes are numbered."""

    rows: int
    vectors: int
    rows_share: str | None = None  # a nest's rows read the same "input", the same "weights", or "nothing"
    outputs: int | None = None  # a stencil's output channels
    taps: int | None = None  # the most in one of a stencil's bunches


@dataclass(frozen=True)
class Plan:
    """How one contraction is computed. Tuning files store these names, so none may change its meaning."""

    layout: str
    variant: str = ""
    sliced: bool = False
    tile: TileShape | None = None


@dataclass(frozen=True)
class Choice:
    """A plan for the vector unit that it was measured on. A bundle's other builds choose for themselves."""

    plan: Plan
    unit: VectorUnit

    def suits(self, unit: VectorUnit) -> bool:
        return replace(unit, lane_bytes=self.unit.lane_bytes) == self.unit


def chosen_tile(choice: Choice | None, unit: VectorUnit) -> TileShape | None:
    return choice.plan.tile if choice and choice.suits(unit) else None
