"""The `ai.tropc` ONNX domain, and the local functions that let any runtime execute its nodes."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx.inliner
from onnx import AttributeProto, helper

from tropc.errors import TropcError
from tropc.frontend.portable import OLDEST_OPSET, Body, PortableConv, PortableCSPNN, PortableMatMul
from tropc.ir.stages import SEMIRINGS

DOMAIN = "ai.tropc"
VERSION = 1

_OVERLOAD_IR_VERSION = 10
_DEFAULT_OPSET = 20


@dataclass(frozen=True)
class Signature:
    inputs: tuple[str, ...]  # The first two are required.
    choices: dict[str, tuple[str, ...]]  # The string attributes, and their values.
    options: dict[str, int]  # The other attributes, and their types.
    portable: type[PortableConv | PortableMatMul | PortableCSPNN]
    defaults: dict[str, str] = field(default_factory=dict)  # Choices without one are required.
    variadic: bool = False  # If so, the last input repeats, and none may be left out.

    def formals(self, count: int) -> tuple[str, ...]:
        """The names of the first `count` inputs, or of as many as there can be."""
        if not self.variadic:
            return self.inputs[:count]
        *fixed, last = self.inputs
        return (*fixed, *(f"{last}{number}" for number in range(count - len(fixed))))

    @property
    def attribute_types(self) -> dict[str, int]:
        return dict.fromkeys(self.choices, AttributeProto.STRING) | self.options


SIGNATURES = {
    "TropicalConv": Signature(
        inputs=("X", "W", "B", "S"),
        choices={"window": ("min", "max"), "channel": ("sum", "min", "max")},
        options={
            "strides": AttributeProto.INTS,
            "dilations": AttributeProto.INTS,
            "pads": AttributeProto.INTS,
            "group": AttributeProto.INT,
            "pad_value": AttributeProto.FLOAT,
        },
        portable=PortableConv,
    ),
    "TropicalMatMul": Signature(
        inputs=("A", "B"), choices={"reduce": ("min", "max")}, options={}, portable=PortableMatMul
    ),
    "CSPNN": Signature(
        inputs=("X", "W"),
        choices={"semiring": tuple(SEMIRINGS)},
        options={},
        portable=PortableCSPNN,
        defaults={"semiring": "linear"},
        variadic=True,
    ),
}


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    """ONNX has two names for its own domain."""
    return "" if proto.domain == "ai.onnx" else proto.domain


def opset_versions(model: onnx.ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def attach_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` in which every tropical node has a function of standard operators.

    Nodes that already have one are left alone, and nodes of one configuration share theirs.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    if any(_bare_nodes(result, function.node) for function in result.functions):
        # Such a node may take its attributes and optional inputs from the caller, which inlining settles.
        result = inline_other_functions(result)
    nodes = _bare_nodes(result, result.graph.node)
    if not nodes:
        return result

    opset = _import_opsets(result)
    result.ir_version = max(result.ir_version, _OVERLOAD_IR_VERSION)
    overloads = {function.overload for function in result.functions}
    for node in nodes:
        function = _function_for(node, opset)
        node.overload = function.overload
        if function.overload not in overloads:
            overloads.add(function.overload)
            result.functions.append(function)
    return result


def _bare_nodes(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    defined = {(f.name, f.overload) for f in model.functions if f.domain == DOMAIN}
    return [
        node
        for node in walk(nodes)
        if node.domain == DOMAIN
        and node.op_type in SIGNATURES
        and (node.op_type, node.overload) not in defined
    ]


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk(graph.node)


def inline_other_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Expand the model's local functions, except the portable bodies of the tropical operators."""
    # ONNX's inliner ignores a function's default attributes, so every call first spells them out.
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for call in walk(nodes):
            given = {attribute.name for attribute in call.attribute}
            own = defaults.get((call.domain, call.op_type, call.overload), ())
            call.attribute.extend(attribute for attribute in own if attribute.name not in given)
    kept = [(DOMAIN, name) for name in SIGNATURES]
    try:
        return onnx.inliner.inline_selected_functions(model, kept, exclude=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise TropcError(f"cannot expand the model's local functions: {error}") from error


def _import_opsets(model: onnx.ModelProto) -> int:
    """Import the two domains that the functions need, and return the standard one's version."""
    versions = opset_versions(model)
    for domain, version in (("", _DEFAULT_OPSET), (DOMAIN, VERSION)):
        if domain not in versions:
            versions[domain] = version
            model.opset_import.append(helper.make_opsetid(domain, version))
    if versions[DOMAIN] != VERSION:
        raise TropcError(
            f"the model imports {DOMAIN} version {versions[DOMAIN]}, but this tropc defines version "
            f"{VERSION}; export the model again"
        )
    if versions[""] < OLDEST_OPSET:
        raise TropcError(
            f"the model imports opset {versions['']}, but the portable form of its tropical nodes needs "
            f"opset {OLDEST_OPSET} or later; raise it with onnx.version_converter"
        )
    return versions[""]


def _function_for(node: onnx.NodeProto, opset: int) -> onnx.FunctionProto:
    operator, attributes = SIGNATURES[node.op_type], read_attributes(node)
    formals = operator.formals(len(node.input))
    operands = [formal if actual else "" for formal, actual in zip(formals, node.input, strict=True)]

    body = Body(opset)
    y = operator.portable(**attributes).emit(body, *operands)
    function = helper.make_function(
        DOMAIN, node.op_type, formals, [y], body.nodes, [helper.make_opsetid("", opset)], sorted(attributes)
    )
    # Named after its content, so that equal functions merge and unequal ones never clash.
    digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
    function.overload = "_".join([*(attributes[name] for name in operator.choices), digest[:12]])
    return function


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A tropical node's attributes, once the node is checked against its signature."""
    operator = SIGNATURES[node.op_type]
    count, required = len(node.input), node.input if operator.variadic else node.input[:2]
    if not (2 <= count <= len(operator.formals(count)) and all(required) and len(node.output) == 1):
        inputs = (*operator.formals(3), "...") if operator.variadic else operator.inputs
        raise _refusal(node, f"it must have the inputs {', '.join(inputs)} and one output")
    types = operator.attribute_types
    values: dict[str, Any] = dict(operator.defaults)
    for attribute in node.attribute:
        if attribute.name not in types:
            raise _refusal(node, f"it has no attribute {attribute.name!r}, only {', '.join(types)}")
        if attribute.type != types[attribute.name]:
            expected = AttributeProto.AttributeType.Name(types[attribute.name])
            raise _refusal(node, f"{attribute.name} must be of type {expected}")
        value = helper.get_attribute_value(attribute)
        values[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value

    for name, choices in operator.choices.items():
        if values.get(name) not in choices:
            raise _refusal(node, f"{name} must be one of {', '.join(choices)}, not {values.get(name)!r}")
    for name, least in (("strides", 1), ("dilations", 1), ("pads", 0)):
        if any(value < least for value in values.get(name, ())):
            raise _refusal(node, f"{name} must be at least {least}, not {values[name]}")
    if values.get("group", 1) < 1:
        raise _refusal(node, f"group must be at least 1, not {values['group']}")
    per_axis = {"strides": 1, "dilations": 1, "pads": 2}
    ranks = {len(values[name]) / count for name, count in per_axis.items() if name in values}
    if len(ranks) > 1 or not ranks <= {1, 2, 3}:
        raise _refusal(node, "strides and dilations need one value for each of 1 to 3 axes, and pads two")
    return values


def _refusal(node: onnx.NodeProto, problem: str) -> TropcError:
    return TropcError(f"{node.op_type} node {node.name or ', '.join(node.output)!r}: {problem}")
