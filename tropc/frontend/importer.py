"""Translate an ONNX graph, with every input shape known, into the IR."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import count

import numpy as np
import onnx
from onnx import numpy_helper

from tropc.errors import TropcError
from tropc.frontend import limits
from tropc.frontend.node import OPERATORS, Folding, Node, describe, node_name
from tropc.frontend.operators import DOMAIN, VERSION, domain_of, opset_versions
from tropc.frontend.translate import translate
from tropc.frontend.translate.constants import SHAPE_READERS, is_foldable
from tropc.frontend.translate.validation import type_name, undeclared
from tropc.ir.expression import DTYPES
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Shape, Value

OLDEST_OPSET = 7
_MOST_LINES = 50  # of a refusal, for single nodes


def _standard_opset(model: onnx.ModelProto) -> int:
    opsets = opset_versions(model)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise TropcError(
            f"it uses ONNX opset {opsets['']}; export it with an opset from {OLDEST_OPSET} to {newest}"
        )
    if opsets.get(DOMAIN, VERSION) != VERSION:
        raise TropcError(f"it uses version {opsets[DOMAIN]} of {DOMAIN}, not {VERSION}; upgrade tropc")
    return opsets.get("", 0)


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    needed, nodes = {output.name for output in graph.output}, []
    for proto in reversed(graph.node):
        if needed.intersection(filter(None, proto.output)):
            needed.update(proto.input)
            nodes.append(proto)
    return nodes[::-1]


def _layer_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """ONNX lets names repeat. The first node keeps its name, and later ones get a number."""
    wanted = list(map(node_name, nodes))
    reserved, given, numbers = set(wanted), dict[str, None](), {name: count(2) for name in wanted}
    for name in wanted:
        numbered = (each for number in numbers[name] if (each := f"{name}_{number}") not in reserved)
        given[next(numbered) if name in given else name] = None
    return list(given)


def _initializer(tensor: onnx.TensorProto) -> Value:
    try:
        return Value.constant(tensor.name, numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise TropcError(f"initializer {tensor.name!r} is damaged: {error}") from error


class Importer:
    """Goes on past what it refuses, so that nobody has to find problems one compile at a time."""

    def __init__(self, model: onnx.ModelProto, allowance: limits.Allowance) -> None:
        self._graph, self._opset, self._folding = model.graph, _standard_opset(model), Folding(allowance)
        self._values = {tensor.name: _initializer(tensor) for tensor in model.graph.initializer}
        self._lost: set[str] = set()  # what refused nodes, and the nodes after them, would have defined
        self._variable: set[str] = set()  # what depends on run-time data, whether lost or not
        self._undeclared: dict[str, list[str]] = {}  # each missing operator or attribute, with its users
        self._refusals: list[str] = []
        self.nodes: list[Node] = []

    def run(self, shapes: Mapping[str, Shape]) -> Graph:
        types = {info.name: type_name(info.type.tensor_type.elem_type) for info in self._graph.input}
        limits.check_count(len(shapes) + len(self._graph.output), limits.MAX_PORTS, "inputs and outputs")
        inputs = [port for name, shape in shapes.items() for port in self._input(name, shape, types[name])]
        protos = _needed_nodes(self._graph)
        with closing(self._folding.evaluator):
            for proto, name in zip(protos, _layer_names(protos), strict=True):
                self._node(proto, name)
        outputs = [port for output in self._graph.output for port in self._output(output.name)]
        self._raise_refusals()
        operations = tuple(operation for node in self.nodes for operation in node.emitted)
        return Graph(tuple(inputs), operations, tuple(outputs)).pruned()

    def _input(self, name: str, shape: Shape, dtype: str) -> Iterable[Port]:
        self._variable.add(name)
        if not self._accepts_port(f"input {name!r}", shape, dtype):
            self._lost.add(name)
            return
        value = Value(name, shape, np.dtype(dtype))
        self._values[name] = value if value.size else Value.constant(name, np.empty(shape, dtype))
        yield Port(name, value)

    def _output(self, name: str) -> Iterable[Port]:
        if name not in self._lost:
            value = self._lookup(name, "an output")
            if self._accepts_port(f"output {name!r}", value.shape, value.dtype.name):
                yield Port(name, value)

    def _accepts_port(self, port: str, shape: Shape, dtype: str) -> bool:
        limits.check_rank(shape, port)
        limits.check_size(shape, port, self._folding.allowance.elements)
        if dtype not in DTYPES:
            self._refusals.append(f"{port} is {dtype}; export the model with float32, integers or bool")
        return dtype in DTYPES

    def _lookup(self, name: str, reader: str) -> Value:
        if name not in self._values:
            raise TropcError(f"{reader} reads {name!r}, which no earlier node defines")
        return self._values[name]

    def _node(self, proto: onnx.NodeProto, name: str) -> None:
        proto.domain = domain_of(proto)
        outputs = list(filter(None, proto.output))
        reads_data = proto.op_type not in SHAPE_READERS and not self._variable.isdisjoint(proto.input)
        missing = []
        if reads_data or not is_foldable(proto):
            self._variable.update(outputs)
            missing = undeclared(proto, OPERATORS.get((proto.domain, proto.op_type)))
        for problem in missing:
            self._undeclared.setdefault(problem, []).append(describe(proto))
        if missing or not self._lost.isdisjoint(proto.input):
            self._lost.update(outputs)
            return
        try:
            inputs = [self._lookup(each, describe(proto)) if each else None for each in proto.input]
            for value in filter(None, inputs):
                limits.check_rank(value.shape, f"{describe(proto)}: input {value.name!r}")
            node = Node(proto, name, self._opset, inputs, self._folding)
            self._values.update(zip(proto.output, translate(node), strict=False))
            self.nodes.append(node)
        except limits.LimitError:
            raise
        except TropcError as refusal:
            self._refusals.append(str(refusal))
            self._lost.update(outputs)

    def _raise_refusals(self) -> None:
        if len(self._refusals) == 1 and not self._undeclared:
            raise TropcError(self._refusals[0])
        lines = [
            f"{problem}: {users[0]}" + (f" and {len(users) - 1} more" if len(users) > 1 else "")
            for problem, users in self._undeclared.items()
        ] + self._refusals[:_MOST_LINES]
        if unlisted := len(self._refusals[_MOST_LINES:]):
            lines.append(f"and {unlisted:,} more")
        if lines:
            remedy = "Replace these, or cut them off the model. docs/onnx.md lists what compiles."
            raise TropcError("\n".join(["not supported:", *(f"  {line}" for line in lines), remedy]))


def import_graph(model: onnx.ModelProto, shapes: Mapping[str, Shape], stored_bytes: int = 0) -> Graph:
    return Importer(model, limits.Allowance(stored_bytes)).run(shapes)
