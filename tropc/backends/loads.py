"""Read vectors from strided views, touching nothing outside them."""

from collections.abc import Callable

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.passes.staging import SHORT_STRIDE


def cover(extent: int, step: int, together: int, body: Callable[[list[Expr]], Stmt]) -> Stmt:
    """Cover `extent` with starts `step` apart, handing `body` up to `together` at a time.

    The last start moves back to overlap its neighbour, so `body` must be safe to repeat.
    """
    stride = step * together
    rounds = extent // stride
    rest = [min(start, extent - step) for start in range(rounds * stride, extent, step)]
    whole = (
        [tir.loop(rounds, lambda i: body([i * stride + k * step for k in range(together)]))] if rounds else []
    )
    return tirx.stmt_seq(*whole, *([body(rest)] if rest else []))


def load_row(memory: TirBuffer, start: Expr, stride: int, width: int) -> Expr:
    """A short stride is read densely, and thinned by a shuffle."""
    if width == 1 or stride in (0, 1) or abs(stride) > SHORT_STRIDE:
        return tir.load(memory, start, width, stride)
    lowest, span = min(0, (width - 1) * stride), (width - 1) * abs(stride) + 1
    starts = [lowest + min(offset, span - width) for offset in range(0, span, width)]
    lane_at = {first + lane: n * width + lane for n, first in enumerate(starts) for lane in range(width)}
    vectors = [tir.load(memory, start + first, width) for first in starts]
    return tir.shuffle(vectors, [lane_at[lane * stride] for lane in range(width)])


def load_phase(memory: TirBuffer, start: Expr, stride: int, phase: int, width: int) -> Expr:
    """One of `stride` interleaved rows that begin at `start`. They all share the same whole vectors."""
    vectors = [tir.load(memory, start + n * width, width) for n in range(stride)]
    return tir.shuffle(vectors, range(phase, stride * width, stride))


def load_transposed(
    block: Block, memory: TirBuffer, start: Expr, stride: int, rows: int, width: int
) -> list[Expr]:
    columns = [tir.load(memory, start + column * stride, rows) for column in range(width)]
    joined = width // rows
    vectors = [
        block.bind(tir.shuffle(columns[i : i + joined], range(width))) for i in range(0, width, joined)
    ]
    return transpose(block, vectors)


def transpose(block: Block, vectors: list[Expr]) -> list[Expr]:
    """Each round moves even lanes to the first half and odd ones to the second; log2(rows) do it all."""
    rows, width = len(vectors), tir.lanes_of(vectors[0])
    for _ in range(rows.bit_length() - 1):
        vectors = [
            block.bind(tir.shuffle(vectors[i : i + 2], range(parity, 2 * width, 2)))
            for parity in (0, 1)
            for i in range(0, rows, 2)
        ]
    return vectors
