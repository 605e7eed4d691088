"""CSPNN, imported in its staged form. `passes/cspnn` may then choose a cheaper one."""

from tropc.frontend.node import Node, tropical_operator
from tropc.frontend.operators import read_attributes
from tropc.ir.operations import Value
from tropc.ir.stages import KIND, SEMIRINGS, STAGE_ORDER, emit_stages, size_of, stage_shape, weight_shapes

_AXES = "[qy, qx, jy, jx, ly, lx, uy, ux, vy, vx]"


def _check_shapes(node: Node, x: Value, weights: list[Value]) -> None:
    for w in weights:
        if len(w.shape) != len(STAGE_ORDER) or not w.size:
            node.refuse(f"weights {w.name!r} have shape {list(w.shape)}, but must be {_AXES}, and not empty")
    inputs, outputs = ([(w.shape[axis], w.shape[axis + 1]) for w in weights] for axis in (6, 8))
    planes = weights[0].shape[:2] != (1, 1)
    for w, shape in zip(weights, weight_shapes(inputs, outputs, planes), strict=True):
        if w.shape != shape:
            node.refuse(
                f"weights {w.name!r} have shape {list(w.shape)}, but with these radices, and "
                f"{'with' if planes else 'without'} planes, {_AXES} must be {list(shape)}"
            )
    height, width = size_of(inputs)
    if x.shape[1:] != (height, width):
        node.refuse(
            f"input {x.name!r} has shape {list(x.shape)}, but the weights take [N, {height}, {width}]"
        )


@tropical_operator(KIND)
def cspnn(node: Node) -> Value:
    arithmetic = SEMIRINGS[read_attributes(node.proto)["semiring"]]
    x, *weights = node.tensors()
    _check_shapes(node, x, weights)
    staged = [node.reshape(node.transpose(w, STAGE_ORDER), stage_shape(w.shape)) for w in weights]
    return emit_stages(node, x, staged, arithmetic)
