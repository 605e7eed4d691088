"""A CSPNN as a chain of contractions, one for each layer. docs/cspnn.md has the notation.

Along each axis, a stage reads its input as (a, r, u) and writes (a, r), where a = (q, v) and r = (l, j).
Where there are no planes to switch, the input has one a for all. So the digit that a stage consumes is always
the lowest, and the one that it makes lands on top. After the last stage the digits are in their natural
order, and nothing has been transposed on the way.
"""

from collections.abc import Sequence
from math import prod

from tropc.ir.builder import Builder
from tropc.ir.operations import LINEAR, Arithmetic, InnerProduct, Shape, Value

KIND = "CSPNN"
SEMIRINGS = {"linear": LINEAR, "max": Arithmetic("add", "max", "max"), "min": Arithmetic("add", "min", "min")}
# From the operator's [qy, qx, jy, jx, ly, lx, uy, ux, vy, vx] to [qy, vy, ly, jy, qx, vx, lx, jx, uy, ux].
STAGE_ORDER = (0, 8, 4, 2, 1, 9, 5, 3, 6, 7)

Radices = Sequence[tuple[int, int]]  # (y, x) for each layer


def size_of(radices: Radices) -> tuple[int, int]:
    return prod(y for y, _ in radices), prod(x for _, x in radices)


def weight_shapes(inputs: Radices, outputs: Radices, planes: bool) -> list[Shape]:
    return [
        (
            *size_of(outputs[m + 1 :] if planes else ()),
            *size_of(inputs[m + 1 :]),
            *size_of(outputs[:m]),
            *inputs[m],
            *outputs[m],
        )
        for m in range(len(inputs))
    ]


def stage_shape(shape: Sequence[int]) -> Shape:
    """[ay, ry, ax, rx, uy, ux], for weights that have the operator's `shape`."""
    qy, qx, jy, jx, ly, lx, uy, ux, vy, vx = shape
    return qy * vy, ly * jy, qx * vx, lx * jx, uy, ux


def emit_stages(builder: Builder, x: Value, weights: Sequence[Value], arithmetic: Arithmetic) -> Value:
    """From [N, Ny, Nx] to [N, My, Mx]. The weights have their `stage_shape`."""
    for w in weights:
        (batch, height, width), (ay, ry, ax, rx, uy, ux) = x.shape, w.shape
        digits = builder.reshape(x, [batch, height // (ry * uy), ry, uy, width // (rx * ux), rx, ux])
        blocks = builder.transpose(digits, [0, 1, 2, 4, 5, 3, 6])
        y = builder.emit(InnerProduct, [batch, ay, ry, ax, rx], arithmetic=arithmetic, x=blocks, w=w)
        x = builder.reshape(y, [batch, ay * ry, ax * rx])
    return x
