"""The staged schedule: a block shares its operands through shared memory, as a tiled matrix product does.

Copies into one half of the staging area run while the other half is used. They apply the padding, and give
each item its whole footprint, so the inner loop is wide loads and arithmetic alone. The results return
through the same memory, so that neighbouring threads store neighbouring elements.
Tail policy: the last tile of an axis moves back, and threads beyond the last item repeat it.
"""

import math
from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tropc.backends import tir
from tropc.backends.cuda.scalars import digits, least, quotient, remainder
from tropc.backends.cuda.thread import Index, Thread, moved
from tropc.backends.cuda.totals import Totals, exact_total, is_nan
from tropc.backends.tir import Expr, TirBuffer
from tropc.passes.gpu.plans import Stage, Staged
from tropc.passes.gpu.tiles import WIDEST_ACCESS, WORD_BYTES

# Steps are unrolled while a chunk has no more terms than this, which keeps the loop in the instruction cache.
_UNROLLED_TERMS = 1024


class _Block:
    def __init__(self, thread: Thread, plan: Staged, block: Expr, number: Expr) -> None:
        self.thread, self.plan, self.number = thread, plan, number
        self.code, self.tile, self.fold, sides = thread.code, thread.tile, thread.fold, plan.sides
        radices = [quotient(thread.count(axes) + items - 1, items) for axes, items in plan.block_order]
        self.first = {
            axes: self.code.bind(digit * items, "first")
            for (axes, items), digit in zip(plan.block_order, digits(self.code, block, radices), strict=True)
        }
        self.group = thread.start_of(self.first[sides.groups], sides.groups)
        self.share, self.row, self.column = digits(self.code, number, [plan.split, plan.rows, plan.columns])
        self.shared = self.code.array(
            plan.shared_bytes // WORD_BYTES, self.fold.register_type, "staging", "shared"
        )
        self.totals = Totals(thread, [*sides.groups, *sides.rows, *sides.columns])

    def start_of(self, item: Expr, axes: tuple[int, ...]) -> Index:
        number, count = self.first[axes] + item, self.thread.count(axes)
        per_block = self.plan.columns if axes == self.plan.sides.columns else self.plan.rows
        is_whole = isinstance(count, int) and count % per_block == 0
        return self.thread.start_of(number if is_whole else least(number, count - 1), axes)

    def exists(self, step: Expr) -> Expr:
        return True if self.tile.steps % self.plan.chunk == 0 else tirx.LT(step, self.tile.steps)

    def area(self, chunk: Expr, operand: int, step: Expr, item: Expr) -> TirBuffer:
        plan, stage = self.plan, self.plan.stages[operand]
        before = plan.chunk * sum(other.pitch for other in plan.stages[:operand])
        half = remainder(chunk, min(2, plan.chunks)) * plan.chunk_words
        return self.code.shifted(self.shared, half + before + step * stage.pitch + item * stage.group)

    def fetch(self, chunk: Expr, operand: int) -> None:
        """Each thread copies whole footprints, so that only their starts need computing."""
        code, plan, stage = self.code, self.plan, self.plan.stages[operand]
        footprints = plan.chunk * stage.items
        # If there are too few to go round, the two sides start from opposite ends of the block.
        number = (
            remainder(self.number + footprints, plan.threads)
            if operand and footprints < plan.threads
            else self.number
        )
        with code.loop(-(-footprints // plan.threads), unrolled=True, name="turn") as turn:
            mine = code.bind(turn * plan.threads + number, "mine")
            if stage.steps_are_closer:
                item, step = digits(code, mine, [stage.items, plan.chunk])
            else:
                step, item = digits(code, mine, [plan.chunk, stage.items])
            is_needed = True if footprints % plan.threads == 0 else tirx.LT(mine, footprints)
            start = self.group | self.start_of(item, stage.axes)
            with code.when(is_needed, self.exists(chunk * plan.chunk + step)):
                start |= self.thread.start_of(chunk * plan.chunk + step, self.fold.reduced)
                area = self.area(chunk, operand, step, item)
                self.copy(stage, start, area)

    def copy(self, stage: Stage, start: Index, area: TirBuffer) -> None:
        code, footprint = self.code, stage.footprint
        if footprint.partner is not None:  # pairs are put together in registers
            words = self.thread.load(footprint, start)
            with code.loop(stage.groups, unrolled=True) as group:
                piece = tir.load(words, group * stage.group, stage.group)
                code.add(tir.store(area, group * (stage.items * stage.group), piece))
            return
        with self.thread.accesses(footprint, start) as access:
            to = code.shifted(area, _place(stage, access.slot))
            if access.inside is not None:
                with code.when(tirx.Not(access.inside)):
                    code.add(tir.store(to, 0, self.thread.fill(footprint)))
            with code.when(True if access.inside is None else access.inside):
                source = tir.address(access.memory, access.at)
                code.do(f"tropc_fetch{footprint.width * WORD_BYTES}", tir.address(to, 0), source)

    def read(self, chunk: Expr, operand: int, step: Expr) -> TirBuffer:
        code, stage = self.code, self.plan.stages[operand]
        area = self.area(
            chunk, operand, step, self.column if self.plan.sides.on_columns[operand] else self.row
        )
        registers = code.array(stage.groups * stage.group, self.fold.register_type, "operand")
        with code.loop(stage.groups, unrolled=True) as group:
            words = tir.load(area, group * (stage.items * stage.group), stage.group)
            code.add(tir.store(registers, group * stage.group, words))
        return registers

    def use(self, chunk: Expr) -> None:
        code, plan, per_window = self.code, self.plan, self.tile.steps_per_window
        turns = plan.chunk // plan.split
        with code.loop(turns, unrolled=turns * self.tile.terms <= _UNROLLED_TERMS, name="turn") as turn:
            step = code.bind(turn * plan.split + self.share, "step")
            with code.when(self.exists(chunk * plan.chunk + step)):
                operands = [self.read(chunk, operand, step) for operand in range(len(plan.stages))]
                self.totals.take_step(
                    operands, tirx.EQ(remainder(chunk * plan.chunk + step + 1, per_window), 0)
                )

    def reduce(self) -> None:
        code, chunks = self.code, self.plan.chunks
        with code.loop(chunks + 1, unrolled=False, name="next") as upcoming:
            with code.when(upcoming < chunks):
                for operand in range(len(self.plan.stages)):
                    self.fetch(upcoming, operand)
            with code.when(upcoming > 0):
                self.use(upcoming - 1)
            code.do("tropc_wait_for_fetches")
            code.barrier()

    def within_tile(self, number: Expr, axes: Sequence[int]) -> Index:
        return dict(zip(axes, digits(self.code, number, [self.tile.extents[a] for a in axes]), strict=True))

    def hand_over(self, round_: Expr, rounds: int) -> None:
        """Into [share][row of the block][column of the block]. Registers cannot be indexed by `round_`."""
        code, plan, width = self.code, self.plan, self.tile.size(self.plan.sides.columns)
        lanes, pitch = math.gcd(width, WIDEST_ACCESS), plan.columns * width
        first_row = (self.share * plan.rows + self.row) * plan.rows_per_round
        mine = code.shifted(self.shared, first_row * pitch + self.column * width)
        with (
            code.loop(rounds, unrolled=True) as each,
            code.when(tirx.EQ(each, round_)),
            code.loops([plan.rows_per_round, width // lanes], unrolled=True) as (row, piece),
        ):
            slot = (each * plan.rows_per_round + row) * width + piece * lanes
            code.add(
                tir.store(mine, row * pitch + piece * lanes, tir.load(self.totals.registers, slot, lanes))
            )

    def write(self, at: Expr, share_pitch: int, index: Index) -> None:
        code, fold = self.code, self.fold
        shares = [tir.load(self.shared, at + share * share_pitch) for share in range(self.plan.split)]
        algebra = self.totals.algebra
        total = code.variable(algebra.value(reduce(algebra.merged, shares)), "total")
        if fold.exact_term:
            with code.when(is_nan(tir.load(total, 0))):
                code.add(tir.store(total, 0, exact_total(self.thread, index)))
        self.thread.write(tir.load(total, 0), index)

    def write_results(self) -> None:
        code, plan, sides = self.code, self.plan, self.plan.sides
        width, rounds = self.tile.size(sides.columns), self.tile.size(sides.rows) // plan.rows_per_round
        pitch, rows, bands = (
            plan.columns * width,
            plan.rows * plan.rows_per_round,
            plan.threads // plan.writers,
        )
        band, writer = digits(code, self.number, [bands, plan.writers])
        with code.loop(rounds, unrolled=False, name="round") as round_:
            self.hand_over(round_, rounds)
            code.barrier()
            with code.loop(pitch // plan.writers, unrolled=False, name="pass") as pass_:
                column = code.bind(pass_ * plan.writers + writer, "column")
                item, element = digits(code, column, [plan.columns, width])
                index = moved(self.start_of(item, sides.columns), self.within_tile(element, sides.columns))
                with code.loop(-(-rows // bands), unrolled=None, name="turn") as turn:
                    row = code.bind(turn * bands + band, "row")
                    with code.when(True if rows % bands == 0 else tirx.LT(row, rows)):
                        item, element = digits(code, row, [plan.rows, plan.rows_per_round])
                        element = self.within_tile(round_ * plan.rows_per_round + element, sides.rows)
                        index |= self.group | moved(self.start_of(item, sides.rows), element)
                        self.write(row * pitch + column, rows * pitch, index)
            if rounds > 1:
                code.barrier()


def _place(stage: Stage, slot: Expr) -> Expr:
    return quotient(slot, stage.group) * (stage.items * stage.group) + remainder(slot, stage.group)


def staged(thread: Thread, plan: Staged, block: Expr, number: Expr) -> None:
    """The code of thread `number` of a block."""
    code = _Block(thread, plan, block, number)
    code.reduce()
    code.totals.settle()
    code.write_results()
