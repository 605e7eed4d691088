"""Follow data through a kernel's registers, to tell its multiplies from those that compute addresses.

A set of registers is an integer with one bit for each. SASS and PTX are both read into `Step`s.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

from tropc.backends.audit import FunctionAudit

# Stands for whatever lies outside the registers. It is always marked, and loads read it.
OUTSIDE = 1
_EVERYTHING = -1
# Pairs of registers read, and the registers written from them.
Flows = tuple[tuple[int, int], ...]


class Registers(dict[str, int]):
    """Gives each name the next free bit."""

    def __missing__(self, name: str) -> int:
        self[name] = OUTSIDE << len(self) + 1
        return self[name]


class Operand(NamedTuple):
    """`scale` is what decides whether multiplying by it is more than a shift: nothing for a literal that is
    zero or a signed power of two, the register that holds it, and otherwise `OUTSIDE`."""

    reads: int
    scale: int = OUTSIDE


def literal(value: int) -> Operand:
    return Operand(0, OUTSIDE if abs(value).bit_count() > 1 else 0)


class Step(NamedTuple):
    mnemonic: str
    reads: int = 0
    writes: int = 0
    # The `Operand.scale` of the value written, if the step only moves one.
    scale: int = OUTSIDE
    # The predicate that it runs under, negative if that must be false, or 0.
    guard: int = 0
    # What it multiplies or divides. An addend is no factor.
    factors: tuple[Operand, ...] = ()
    # What each half of the result comes from, if that is less than all of `reads`.
    halves: Flows = ()
    # What a load or store reads to find its place. That is not among `reads`.
    address: int = 0
    # Whether its factors can seem to hold their registers' earlier contents, though those play no part.
    sees_leftovers: bool = False
    is_known: bool = True
    jumps: tuple[int, ...] = ()
    # Whether the next step can follow even when this one runs.
    continues: bool = True


def successors(steps: Sequence[Step], index: int) -> Iterator[tuple[int, int]]:
    """The steps that can come next, each with a guard that then holds, or 0."""
    step = steps[index]
    for target in step.jumps:
        yield target, step.guard
    if (step.continues or step.guard) and index + 1 < len(steps):
        yield index + 1, 0 if step.continues else -step.guard


class _Marks:
    """The marked registers at one place, and for each guard those of them that are unmarked when it holds.

    Without the second part, a guarded address would inherit the mark of its register's previous tenant.
    """

    def __init__(self, marked: int, excused: dict[int, int]) -> None:
        self.marked, self.excused = marked, excused

    def under(self, guard: int) -> int:
        return self.marked & ~self.excused.get(guard, 0)

    def write(self, flows: Flows, writes: int, guard: int) -> None:
        visible, marked = self.under(guard), 0
        for reads, part in flows:
            if reads & visible:
                marked |= part
        # A choice between two values is as marked as either, and as the predicate that chooses.
        spoiled = writes if abs(guard) & self.marked else marked
        spared = writes & ~self.under(-guard)
        if self.excused:
            self.excused = {
                other: left
                for other, registers in self.excused.items()
                if (left := registers & ~spoiled) and not abs(other) & writes
            }
        if not guard:
            self.marked = self.marked & ~writes | marked
            return
        self.marked = (self.marked | writes) & ~(spared & ~spoiled)
        if not abs(guard) & writes:
            for case, registers in ((guard, writes & ~marked), (-guard, spared)):
                self.excused[case] = self.excused.get(case, 0) | registers & self.marked

    def joined(self, other: "_Marks") -> "_Marks":
        marked = self.marked | other.marked
        guards = self.excused.keys() | other.excused.keys()
        excused = {guard: marked & ~self.under(guard) & ~other.under(guard) for guard in guards}
        return _Marks(marked, {guard: registers for guard, registers in excused.items() if registers})


def _spread(steps: Sequence[Step], flows: Sequence[Flows], at_entry: int) -> dict[int, int]:
    """The marked registers before each step that has factors and can be reached.

    Each of a step's `flows` marks what it writes if what it reads is marked, on any path.
    """
    targets = {target for step in steps for target in step.jumps}
    entries, waiting, found = {0: _Marks(at_entry, {})}, [0], {}
    while waiting:
        index = heappop(waiting)
        marks = _Marks(entries[index].marked, dict(entries[index].excused))
        while True:
            step = steps[index]
            if step.factors:
                found[index] = marks.under(step.guard)
            if step.writes:
                marks.write(flows[index], step.writes, step.guard)
            if step.jumps or not step.continues or index + 1 in targets or index + 1 == len(steps):
                break
            index += 1
        for target, guard in successors(steps, index):
            before, arriving = entries.get(target), _Marks(marks.under(guard), marks.excused)
            after = arriving.joined(before or arriving)
            if before is None or (after.marked, after.excused) != (before.marked, before.excused):
                entries[target] = after
                if target not in waiting:
                    heappush(waiting, target)
    return found


def _forms_address(steps: Sequence[Step], index: int) -> bool:
    """Whether a result goes into an address, and into no stored value, along the path that takes no jump."""
    derived, is_address = steps[index].writes, False
    for step in islice(steps, index + 1, None):
        if not derived or not (step.continues or step.guard):
            break
        if step.reads & derived and not step.writes:
            return False
        is_address |= bool(step.address & derived)
        derived = derived | step.writes if step.reads & derived else derived & ~step.writes
    return is_address


def audit_steps(name: str, steps: Sequence[Step]) -> FunctionAudit:
    """A step multiplies if one factor is data and none is a power of two. Where no path is known to lead,
    every register is taken to hold data."""
    audit = FunctionAudit(name, len(steps), unknown=Counter(s.mnemonic for s in steps if not s.is_known))
    suspects = {
        index: step.factors
        for index, step in enumerate(steps)
        if step.factors and all(factor.scale for factor in step.factors)
    }
    if suspects:
        data = _spread(steps, [step.halves or ((step.reads, step.writes),) for step in steps], OUTSIDE)
        suspects = {
            index: factors
            for index, factors in suspects.items()
            if any(factor.reads & data.get(index, _EVERYTHING) for factor in factors)
        }
    if suspects:
        arbitrary = _spread(steps, [((step.scale, step.writes),) for step in steps], _EVERYTHING)
        audit.multiplies.update(
            steps[index].mnemonic
            for index, factors in suspects.items()
            if all(factor.scale & arbitrary.get(index, _EVERYTHING) for factor in factors)
            and not (steps[index].sees_leftovers and _forms_address(steps, index))
        )
    return audit
