"""Check a node against its ONNX schema and against tropc's declaration, before its translator sees it."""

import onnx

from tropc.frontend.node import Node, Operator, UnsupportedError
from tropc.ir.expression import DTYPES
from tropc.ir.operations import Value

# Runtimes disagree on what another value than 0 or 1 means for these.
_SWITCHES = {"keepdims", "noop_with_empty_axes", "select_last_index", "ceil_mode", "allowzero"}


def type_name(code: int) -> str:
    """ONNX's name for an element type. For the types that compile, it is also NumPy's."""
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    return "float32" if code == onnx.TensorProto.FLOAT else names.get(code, f"type {code}")


def undeclared(proto: onnx.NodeProto, declared: Operator | None) -> list[str]:
    """The operator, if tropc lacks it, or else the attributes that its translator would overlook."""
    name = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
    if declared is None:
        return [f"operator {name}"]
    return [
        f"{onnx.AttributeProto.AttributeType.Name(each.type).lower()} attribute {each.name!r} of {name}"
        for each in proto.attribute
        if declared.attributes.get(each.name) != each.type
    ]


def check_against_schema(node: Node) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": node.opset}
    try:
        onnx.checker.check_node(node.proto, context)
    except onnx.checker.ValidationError as error:
        node.refuse(f"it is malformed: {str(error).splitlines()[0]}")
    for attribute in node.proto.attribute:
        if attribute.name in _SWITCHES:
            node.choice(attribute.name, (0, 1))


def _check_schema_types(node: Node) -> None:
    first_of: dict[str, Value] = {}
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        formal = node.schema.inputs[min(index, len(node.schema.inputs) - 1)]  # the last may be variadic
        first = first_of.setdefault(formal.type_str, value)
        if value.dtype != first.dtype:
            node.refuse(f"input {value.name!r} is {value.dtype}, but {first.name!r} is {first.dtype}")
        if f"tensor({value.dtype.name.replace('float32', 'float')})" not in formal.types:
            problem = f"input {value.name!r} is {value.dtype}, which opset {node.opset} does not allow here"
            node.refuse(problem, UnsupportedError)


def check_types(node: Node, declared: Operator) -> None:
    is_standard = not node.proto.domain
    for index, value in enumerate(node.inputs):
        # A standard operator's schema ties the types of the other data to the first.
        allowed = DTYPES if is_standard and index else declared.types
        if value and value.dtype.name not in allowed:
            problem = f"input {value.name!r} is {value.dtype}; these types compile: {', '.join(allowed)}"
            node.refuse(problem, UnsupportedError)
    if is_standard:
        _check_schema_types(node)
