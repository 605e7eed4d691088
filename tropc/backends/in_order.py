"""Order instructions for a core that issues them as written, and stalls on a result that is not ready.

Before:  a = load;  s = a + w;  t = max(t, s);  b = load;  r = b + w;  u = max(u, r) ...
After:   a = load;  b = load;  s = a + w;  r = b + w ...  t = max(t, s);  u = max(u, r)

LLVM's own schedulers start every add of a tile before its first max, and spill. So they are turned off, and
each block of the optimised LLVM module is ordered here. The order in which TVM wrote it needs the fewest
registers, so an instruction moves up only to fill a stall, and only while registers are free.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

from tropc.ir.machine import VectorUnit

# With these, LLVM keeps the order that it is given.
LLVM_OPTIONS = (
    "-pre-RA-sched=source",
    "-enable-misched=false",
    "-enable-post-misched=false",
    "-disable-post-ra",
    "-aarch64-enable-ldst-opt=false",  # a load of two vectors costs a Cortex-A55 more than two loads
)
# How far an instruction may move up, in instructions for each cycle of latency.
_LOOKAHEAD = {"arithmetic": 4, "memory": 3}

_NAME = re.compile(r"%[\w.]+")
_DEBUG_RECORD = re.compile(r"^ +#dbg_.*\n", re.MULTILINE)
_FUNCTION_BODY = re.compile(r"(?<= \{\n).*?(?=^\}$)", re.MULTILINE | re.DOTALL)
_MOVABLE = re.compile(r"  (%[\w.]+ = (?!phi |alloca )|store |(tail )?call )")
_VECTOR = re.compile(r"<\d+ x ")
_VECTOR_RESULT = re.compile(
    r"^  (%[\w.]+) = (?!extractelement|.*@llvm\.vector\.reduce).*<\d+ x ", re.MULTILINE
)
_PHI = re.compile(r"(%[\w.]+) = phi ")
_SPLAT = re.compile(r"= shufflevector .* zeroinitializer(, !.*)?$")
_RENAMES = re.compile(r"= (bitcast|freeze) |@llvm\.arithmetic\.fence|= insertelement <[^>]*> poison")


@dataclass(eq=False)
class _Line:
    """An instruction of LLVM's. One without a `pipe` costs next to nothing, and goes just before its user."""

    text: str
    pipe: str | None = None
    # The lines that must come first, and the lines with a pipe among and behind those.
    needs: list["_Line"] = field(default_factory=list)
    waits_for: set["_Line"] = field(default_factory=set)
    # The names of the vector registers that it reads, and of the one that it fills.
    reads: set[str] = field(default_factory=set)
    fills: str | None = None


def _pipe(text: str) -> str | None:
    if text.startswith("  store") or _SPLAT.search(text) or "= load <" in text or "@llvm.prefetch" in text:
        return "memory"
    return "arithmetic" if _VECTOR.search(text) and not _RENAMES.search(text) else None


def _parsed(texts: Sequence[str], vectors: set[str]) -> tuple[list[_Line], dict[str, set[str]]]:
    """The lines, and for each name the registers that it stands for. No load passes a store, either way."""
    lines, defined, registers = [], dict[str, _Line](), dict[str, set[str]]()
    last_store, loads = list[_Line](), list[_Line]()
    for text in texts:
        line, names = _Line(text, _pipe(text)), _NAME.findall(text)
        result = names.pop(0) if text.startswith("  %") else None
        line.needs = [defined[name] for name in names if name in defined]
        line.reads = {each for name in names for each in registers.get(name, {name} & vectors)}
        if "= load " in text:
            line.needs += last_store
            loads.append(line)
        elif result is None and "@llvm.prefetch" not in text:
            line.needs += last_store + loads
            last_store, loads = [line], []
        line.waits_for = {each for need in line.needs for each in ([need] if need.pipe else need.waits_for)}
        if result:
            defined[result] = line
            line.fills = result if line.pipe and result in vectors else None
            registers[result] = {result} & vectors if line.pipe else line.reads
        lines.append(line)
    return lines, registers


def _issued(lines: list[_Line], kept: set[str], unit: VectorUnit) -> Iterator[_Line]:
    """Each cycle issues one line to each pipe: the first that is ready. `kept` outlive the block."""
    waiting, ready_at = [line for line in lines if line.pipe], dict[_Line, int]()
    uses = Counter(name for line in waiting for name in line.reads) + Counter(kept)
    live = len(uses.keys() - {line.fills for line in waiting})

    def growth(line: _Line, left: Counter[str]) -> int:
        return (line.fills is not None) - sum(left[name] == 1 for name in line.reads)

    def peaks(ahead: list[_Line]) -> Iterator[int]:
        """The most registers in use before each line, if all keep their order."""
        left, now, peak = Counter({name: uses[name] for line in ahead for name in line.reads}), live, live
        for line in ahead:
            yield peak
            now += growth(line, left)
            left.subtract(line.reads)
            peak = max(peak, now)

    # Registers that merely pass through the block are not seen, so it takes only a few more.
    limit = min(
        unit.registers - 1,
        max(max(peaks(waiting), default=0) + 2 * unit.in_order_latency, unit.registers // 2),
    )

    def next_for(pipe: str, cycle: int) -> _Line | None:
        ahead = waiting[: _LOOKAHEAD[pipe] * unit.in_order_latency]
        for line, peak in zip(ahead, peaks(ahead), strict=True):
            is_ready = line.pipe == pipe and all(
                ready_at.get(each, math.inf) <= cycle for each in line.waits_for
            )
            if is_ready and (line is ahead[0] or peak + growth(line, uses) <= max(limit, peak)):
                return line
        return None

    for cycle in count():
        for pipe in _LOOKAHEAD:
            if line := next_for(pipe, cycle):
                yield line
                waiting.remove(line)
                live += growth(line, uses)
                uses.subtract(line.reads)
                ready_at[line] = cycle + (unit.in_order_latency if line.fills else 0)
        if not waiting:
            return


def _with_early_addresses(issued: list[_Line], unit: VectorUnit) -> Iterator[_Line]:
    """A load that broadcasts takes no offset, and would stall for its address. Those go in groups."""
    places = [place for place, line in enumerate(issued) if _SPLAT.search(line.text) and not line.waits_for]
    together, early = unit.registers // 4, defaultdict[int, list[_Line]](list)
    for first in range(0, len(places), together):
        for place in places[first : first + together]:
            early[max(0, places[first] - unit.in_order_latency)] += _addresses(issued[place])
    for place, line in enumerate(issued):
        yield from (*early[place], line)


def _addresses(splat: _Line) -> list[_Line]:
    """It takes an insertion, which takes a load, which takes an address."""
    behind = (each for insertion in splat.needs for load in insertion.needs for each in load.needs)
    return [line for line in behind if "= getelementptr " in line.text]


def _ordered_block(
    texts: list[str], phis: set[str], vectors: set[str], mentions: Counter[str], unit: VectorUnit
) -> Iterator[str]:
    lines, registers = _parsed(texts, vectors)
    here = Counter(_NAME.findall("".join(texts)))
    kept = {
        each
        for name in here
        if mentions[name] > here[name] + (name in phis)
        for each in registers.get(name, {name} & vectors)
    }
    unwritten = {line: number for number, line in enumerate(lines)}
    for line in [*_with_early_addresses(list(_issued(lines, kept, unit)), unit), *lines]:
        due, found = {}, [line]
        while found:
            if (each := found.pop()) in unwritten:
                due[unwritten.pop(each)] = each.text
                found += each.needs
        yield from (due[number] for number in sorted(due))


def ordered(module: str, unit: VectorUnit) -> str:
    """Takes and gives the text of an LLVM module."""

    def ordered_function(body: re.Match[str]) -> str:
        # LLVM wants numbered values in rising order, so they get names.
        text = re.sub(r"%(\d+)\b", r"%.\1", re.sub(r"^(\d+):", r".\1:", body[0], flags=re.MULTILINE))
        vectors, mentions, phis = set(_VECTOR_RESULT.findall(text)), Counter(_NAME.findall(text)), set[str]()
        written: list[str] = []
        for movable, group in groupby(
            text.splitlines(keepends=True), lambda line: bool(_MOVABLE.match(line))
        ):
            texts = list(group)
            if movable:
                written += _ordered_block(texts, phis, vectors, mentions, unit)
            else:
                written += texts
                phis = set(_PHI.findall("".join(texts)))
        return "".join(written)

    return _FUNCTION_BODY.sub(ordered_function, _DEBUG_RECORD.sub("", module))
