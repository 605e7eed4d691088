"""One function per ONNX operator, from a node to IR. Importing a module declares its operators."""

from collections.abc import Sequence

from tropc.frontend.node import OPERATORS, Node, UnsupportedError
from tropc.frontend.translate import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    convolutions,
    cspnn,
    gathering,
    logic,
    normalizations,
    pooling,
    products,
    reductions,
    resampling,
    reshaping,
    selection,
    transposed_convolution,
)
from tropc.frontend.translate.validation import check_against_schema, check_types, undeclared
from tropc.ir.operations import Value


def _translate_declared(node: Node) -> Sequence[Value]:
    declared = OPERATORS.get((node.proto.domain, node.kind))
    missing = undeclared(node.proto, declared)
    if declared is None or missing:
        node.refuse(f"{missing[0]} is not supported", UnsupportedError)
    check_types(node, declared)
    results = declared.translate(node)
    return [results] if isinstance(results, Value) else results


def translate(node: Node) -> Sequence[Value]:
    """The node's outputs. Constants go through the same translators as other data wherever they can."""
    if not node.proto.domain:
        check_against_schema(node)
    try:
        return _translate_declared(node)
    except UnsupportedError:
        if constants.is_foldable(node.proto) and all(
            value.data is not None for value in node.inputs if value
        ):
            return constants.evaluate(node)
        raise
