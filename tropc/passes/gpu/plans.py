"""How a fold is shared out among the threads of a GPU. An *item* is the tile of one thread."""

import math
from dataclasses import dataclass
from functools import cached_property

from tropc.ir.fold import Fold
from tropc.passes.gpu.tiles import WIDEST_ACCESS, WORD_BYTES, Footprint, Tile

WARP = 32
MAX_THREADS = 1024
MAX_SHARED_BYTES = 48 << 10
# Results pass through this much shared memory, unless staging has already claimed more.
_RESULT_BYTES = 16 << 10


@dataclass(frozen=True)
class Streamed:
    """Each thread loads its own operands. `split` threads share each item's steps, and then add up."""

    tile: Tile
    items: int  # per block
    split: int = 1
    split_is_fastest: bool = False  # whether neighbouring threads take neighbouring steps, or items

    @property
    def threads(self) -> int:
        return self.items * self.split

    @property
    def blocks(self) -> int:
        return -(-self.tile.count(self.tile.fold.parallel) // self.items)

    @property
    def shared_bytes(self) -> int:
        return (self.split > 1) * self.threads * self.tile.results * self.tile.fold.register_type.itemsize


@dataclass(frozen=True)
class Sides:
    """The parallel axes of a fold that, like a matrix product, uses each operand for many results.

    Every operand varies along `columns` or along `rows`, and not both. The target is fastest along `columns`.
    """

    columns: tuple[int, ...]
    rows: tuple[int, ...]
    groups: tuple[int, ...]
    on_columns: tuple[bool, ...]  # for each operand

    @classmethod
    def of(cls, fold: Fold) -> "Sides | None":
        if len(fold.sources) != 2 or not fold.reduced:
            return None
        first, second = (
            {axis for axis in fold.parallel if any(view.strides[axis] for view in views)}
            for views in ((fold.sources[0], *fold.coordinates), fold.operands[1:])
        )
        first_on_columns = max(first ^ second, default=None) in first
        columns, rows = (first - second, second - first)[:: 1 if first_on_columns else -1]
        groups = (axis for axis in fold.parallel if axis not in columns | rows)
        on_columns = (first_on_columns, *[not first_on_columns] * (len(fold.operands) - 1))
        return cls(tuple(sorted(columns)), tuple(sorted(rows)), tuple(groups), on_columns)


@dataclass(frozen=True)
class Stage:
    """One operand's footprints in shared memory, as [step][group][item][word of the group].

    So a thread reads a group with one load, and neighbouring threads read neighbouring groups.
    """

    footprint: Footprint
    axes: tuple[int, ...]
    items: int
    steps_are_closer: bool  # in the operand's own memory, than items

    @cached_property
    def group(self) -> int:
        return WIDEST_ACCESS if self.footprint.size > 2 else self.footprint.size

    @cached_property
    def groups(self) -> int:
        return -(-self.footprint.size // self.group)

    @cached_property
    def pitch(self) -> int:
        """Words per step. Steps that neighbouring threads fetch start in different banks."""
        words = self.groups * self.items * self.group
        return words + -words % WIDEST_ACCESS + WIDEST_ACCESS * self.steps_are_closer


@dataclass(frozen=True)
class Staged:
    """A block of `split` x `rows` x `columns` threads shares its operands, `chunk` steps at a time.

    The next chunk arrives in shared memory while this one is used. The results leave through it too.
    """

    tile: Tile
    sides: Sides
    columns: int
    rows: int
    split: int
    chunk: int

    @property
    def threads(self) -> int:
        return self.columns * self.rows * self.split

    @property
    def block_order(self) -> list[tuple[tuple[int, ...], int]]:
        """Each set of axes with its items per block. The batch is outermost, since only its extent varies."""
        sets = (self.sides.groups, 1), (self.sides.rows, self.rows), (self.sides.columns, self.columns)
        return sorted(sets, key=lambda each: 0 not in each[0])

    @property
    def blocks(self) -> int:
        return math.prod(-(-self.tile.count(axes) // items) for axes, items in self.block_order)

    @property
    def chunks(self) -> int:
        return -(-self.tile.steps // self.chunk)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        def stage(footprint: Footprint, on_columns: bool) -> Stage:
            axes, items = (self.sides.columns, self.columns) if on_columns else (self.sides.rows, self.rows)
            step, item = (self.tile.nearest(footprint.view, each) for each in (self.tile.fold.reduced, axes))
            return Stage(footprint, axes, items, 0 < step < item)

        return tuple(map(stage, self.tile.operands, self.sides.on_columns))

    @cached_property
    def chunk_words(self) -> int:
        return self.chunk * sum(stage.pitch for stage in self.stages)

    @property
    def staging_words(self) -> int:
        return self.chunk_words * min(2, self.chunks)

    @cached_property
    def rows_per_round(self) -> int:
        """How many rows of its tile each thread hands over at once."""
        room, rows = max(self.staging_words, _RESULT_BYTES // WORD_BYTES), self.tile.size(self.sides.rows)
        fitting = room // (self.threads * self.tile.size(self.sides.columns))
        return max(n for n in range(1, max(1, fitting) + 1) if rows % n == 0)

    @property
    def writers(self) -> int:
        """Threads side by side along a row of the block's results."""
        return self.columns * math.gcd(self.tile.size(self.sides.columns), self.rows * self.split)

    @cached_property
    def shared_bytes(self) -> int:
        results = self.threads * self.rows_per_round * self.tile.size(self.sides.columns)
        return WORD_BYTES * max(self.staging_words, results)


Plan = Streamed | Staged
