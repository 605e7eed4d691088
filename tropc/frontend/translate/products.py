"""Ordinary and tropical matrix products."""

from tropc.frontend.node import FLOATS, Attribute, Node, operator, tropical_operator
from tropc.frontend.operators import read_attributes
from tropc.frontend.translate.formulas import X, Y, add, multiply
from tropc.ir.operations import LINEAR, REDUCER_IDENTITY, Arithmetic, MatMul, Value


def _product(node: Node, arithmetic: Arithmetic, a: Value, b: Value) -> Value:
    """`numpy.matmul`'s rules: a vector gains an axis, which the result then loses."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        node.refuse(f"shapes {list(a.shape)} and {list(b.shape)} have no inner size in common")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    x = a if rows else node.reshape(a, [1, *a.shape])
    w = b if columns else node.reshape(b, [*b.shape, 1])
    leading = node.broadcast(x.shape[:-2], w.shape[:-2])
    if not a.shape[-1]:
        return node.full([*leading, *rows, *columns], REDUCER_IDENTITY[arithmetic.channel], a.dtype)
    y = node.emit(MatMul, [*leading, x.shape[-2], w.shape[-1]], arithmetic=arithmetic, x=x, w=w)
    return y if rows and columns else node.reshape(y, [*leading, *rows, *columns])


@operator("MatMul", types=FLOATS)
def matmul(node: Node) -> Value:
    return _product(node, LINEAR, node.tensor(0), node.tensor(1))


@tropical_operator("TropicalMatMul")
def tropical_matmul(node: Node) -> Value:
    reducer = read_attributes(node.proto)["reduce"]
    return _product(node, Arithmetic("add", reducer, reducer), node.tensor(0), node.tensor(1))


@operator(
    "Gemm",
    types=FLOATS,
    alpha=Attribute.FLOAT,
    beta=Attribute.FLOAT,
    transA=Attribute.INT,
    transB=Attribute.INT,
)
def gemm(node: Node) -> Value:
    def matrix(index: int, transposed: str) -> Value:
        value = node.tensor(index)
        rank = len(value.shape)
        if rank != 2 and (index == 1 or node.opset < 29):
            node.refuse(f"input {value.name!r} has shape {list(value.shape)}, but must be a matrix")
        if rank < 2 or not node.attribute(transposed):
            return value
        return node.transpose(value, [*range(rank - 2), rank - 1, rank - 2])

    def times(factor: float, value: Value) -> Value:
        return value if factor == 1 else node.elementwise(multiply(X, factor), value)

    y = times(node.attribute("alpha"), _product(node, LINEAR, matrix(0, "transA"), matrix(1, "transB")))
    addend, beta = node.optional(2), node.attribute("beta")
    if addend is None or beta == 0:
        return y
    node.check_broadcast(addend, y.shape)
    return node.elementwise(add(X, Y), y, times(beta, addend))
