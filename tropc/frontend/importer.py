"""Translate an ONNX graph, with every input shape known, into the IR."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import tropc.frontend.translate  # noqa: F401
from tropc.errors import TropcError
from tropc.frontend.node import OPERATORS, Node, check_size, describe
from tropc.frontend.operators import DOMAIN, VERSION
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import FLOAT32, Operation, Shape, Value

OLDEST_OPSET = 7
_SHAPE_READERS = {"Shape", "Size"}
# Their results differ from run to run, or depend on more than their listed inputs.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")


def _domain(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {_domain(opset): opset.version for opset in model.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise TropcError(
            f"it uses ONNX opset {opsets['']}; export it with an opset from {OLDEST_OPSET} to {newest}"
        )
    if opsets.get(DOMAIN, VERSION) != VERSION:
        raise TropcError(f"it uses version {opsets[DOMAIN]} of {DOMAIN}, not {VERSION}; upgrade tropc")
    return opsets


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    needed, nodes = {output.name for output in graph.output}, []
    for proto in reversed(graph.node):
        if needed.intersection(filter(None, proto.output)):
            needed.update(proto.input)
            nodes.append(proto)
    return nodes[::-1]


def _is_folded(proto: onnx.NodeProto, inputs_are_constant: bool) -> bool:
    foldable = not _domain(proto) and not proto.op_type.startswith(_NEVER_FOLDED)
    return foldable and (inputs_are_constant or proto.op_type in _SHAPE_READERS)


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto], inputs: Sequence[str]) -> None:
    """One refusal for all of them, so that nobody has to find them one compile at a time."""
    computed, problems = set(inputs), dict[str, list[str]]()
    for proto in nodes:
        if _is_folded(proto, computed.isdisjoint(proto.input)):
            continue
        computed.update(filter(None, proto.output))
        declared = OPERATORS.get((_domain(proto), proto.op_type))
        name = f"{proto.domain}.{proto.op_type}" if _domain(proto) else proto.op_type
        found = [] if declared else [f"operator {name}"]
        for attribute in proto.attribute if declared else ():
            if declared and declared.attributes.get(attribute.name) != attribute.type:
                kind = onnx.AttributeProto.AttributeType.Name(attribute.type).lower()
                found.append(f"{kind} attribute {attribute.name!r} of {name}")
        for problem in found:
            problems.setdefault(problem, []).append(describe(proto))
    if problems:
        lines = [
            f"  {problem}: {users[0]}" + (f" and {len(users) - 1} more" if len(users) > 1 else "")
            for problem, users in problems.items()
        ]
        remedy = "Replace these, or cut them off the model. docs/onnx.md lists what compiles."
        raise TropcError("\n".join(["not supported:", *lines, remedy]))


def _check_against_schema(proto: onnx.NodeProto, opsets: dict[str, int]) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
    try:
        onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        raise TropcError(f"{describe(proto)} is malformed: {str(error).splitlines()[0]}") from error


def _fold(node: Node, opsets: dict[str, int]) -> list[Value]:
    feeds = {
        name: np.broadcast_to(np.float32(0), value.shape) if value.data is None else value.data
        for name, value in zip(node.proto.input, node.inputs, strict=True)
        if value
    }
    untyped = onnx.helper.make_empty_tensor_value_info
    outputs = list(filter(None, node.proto.output))
    graph = onnx.helper.make_graph(
        [node.proto], "fold", list(map(untyped, feeds)), list(map(untyped, outputs))
    )
    try:
        with np.errstate(all="ignore"):
            results = dict(zip(outputs, ReferenceEvaluator(graph, opsets).run(None, feeds), strict=True))
        return [Value.constant(name, np.asarray(results.get(name, ()))) for name in node.proto.output]
    except Exception as error:  # the evaluator passes on whatever NumPy raises
        node.refuse(f"cannot evaluate it on its constant inputs: {error}")


def _initializer(tensor: onnx.TensorProto) -> Value:
    try:
        return Value.constant(tensor.name, numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise TropcError(f"initializer {tensor.name!r} is damaged: {error}") from error


def import_graph(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> Graph:
    opsets, nodes = _opsets(model), _needed_nodes(model.graph)
    _refuse_unsupported(nodes, list(shapes))
    for name, shape in shapes.items():
        check_size(shape, f"input {name!r}")
    inputs = tuple(Port(name, Value(name, shape)) for name, shape in shapes.items())
    values = {tensor.name: _initializer(tensor) for tensor in model.graph.initializer}
    values |= {port.name: port.value for port in inputs}

    def lookup(name: str, reader: str) -> Value:
        if name not in values:
            raise TropcError(f"{reader} reads {name!r}, which no earlier node that tropc supports defines")
        return values[name]

    operations: list[Operation] = []
    for proto in nodes:
        node = Node(
            proto,
            opsets.get("", 0),
            [lookup(name, describe(proto)) if name else None for name in proto.input],
        )
        if not _domain(proto):
            proto.domain = ""
            _check_against_schema(proto, opsets)
        if _is_folded(proto, all(value.data is not None for value in node.inputs if value)):
            results = _fold(node, opsets)
        else:
            results = [OPERATORS[proto.domain, proto.op_type].translate(node)]
        values.update(zip(proto.output, results, strict=False))
        operations += node.emitted

    outputs = tuple(Port(output.name, lookup(output.name, "an output")) for output in model.graph.output)
    for port in outputs:
        check_size(port.value.shape, f"output {port.name!r}")
        if port.value.dtype != FLOAT32:
            raise TropcError(f"output {port.name!r} is {port.value.dtype}; only float32 outputs compile")
    return Graph(inputs, tuple(operations), outputs)
