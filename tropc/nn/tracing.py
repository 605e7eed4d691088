"""Tracing a module into an ONNX graph in which the tropical operators are bare nodes."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
import onnxscript
import torch
from onnx.defs import OpSchema
from onnxscript.rewriter import RewritePass
from onnxscript.rewriter.rules import common as rules
from torch import Tensor, nn

from tropc.errors import TropcError
from tropc.frontend.operators import DOMAIN, VERSION

OPSET = 20

# Of the nodes that a layer becomes, these do its work, and so take its name.
_PRINCIPAL = {"CSPNN", "TropicalConv", "TropicalMatMul", "Conv", "ConvTranspose", "Gemm", "MatMul"}

_ATTRIBUTE_TYPES = {
    str: OpSchema.AttrType.STRING,
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    list: OpSchema.AttrType.INTS,
}


def trace(
    model: nn.Module,
    examples: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str] | None,
    dynamic_batch: bool,
) -> onnx.ModelProto:
    """Trace `model`, in its present mode, and return a tidy graph that carries no trace of its source."""
    # Copies, because the tracer merges inputs that are one tensor, and the model may write to them.
    examples = tuple(example.detach().clone() for example in examples)
    shapes = torch.export.ShapesCollection()
    if dynamic_batch:
        # The tracer takes any size of 1 for a constant.
        examples = tuple(torch.cat([x, x]) if len(x) == 1 else x for x in examples)
        for example in examples:
            shapes[example] = {0: torch.export.Dim.DYNAMIC}

    exported = torch.onnx.export(
        torch.export.export(model, examples, dynamic_shapes=shapes.dynamic_shapes(model, examples)),
        dynamic_shapes=[{0: "batch"} for _ in examples] if dynamic_batch else None,
        custom_translation_table={
            torch.ops.tropc.cspnn.default: _cspnn_node,
            torch.ops.tropc.conv.default: _conv_node,
            torch.ops.tropc.matmul.default: _matmul_node,
        },
        opset_version=OPSET,
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    traced = exported.model
    _simplify(traced)
    _name_nodes(traced.graph, model)
    _name_interface(traced.graph, input_names, output_names)
    passes.NameFixPass()(traced)
    _strip_metadata(traced)
    return ir.to_proto(traced)


def _conv_node(
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    window: str,
    channel: str,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    group: int,
    pad_value: float | None,
    scale: ir.Value | None = None,
) -> ir.Value:
    attributes = {"window": window, "channel": channel, "group": group, "pad_value": pad_value}
    geometry = {"strides": list(strides), "dilations": list(dilations), "pads": list(pads)}
    optional = [bias, scale] if scale is not None else [] if bias is None else [bias]
    return _bare_node("TropicalConv", [x, weight, *optional], attributes | geometry)


def _matmul_node(a: ir.Value, b: ir.Value, reduce: str) -> ir.Value:
    return _bare_node("TropicalMatMul", [a, b], {"reduce": reduce})


def _cspnn_node(x: ir.Value, weights: Sequence[ir.Value], semiring: str) -> ir.Value:
    return _bare_node("CSPNN", [x, *weights], {"semiring": semiring})


def _bare_node(op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> ir.Value:
    """Record a node of our domain. The exporter needs a schema for it, though it infers nothing from it."""
    given = {name: value for name, value in attributes.items() if value is not None}
    schema = OpSchema(
        op_type,
        DOMAIN,
        VERSION,
        inputs=[OpSchema.FormalParameter(f"input_{index}", "T") for index in range(len(inputs))],
        outputs=[OpSchema.FormalParameter("output", "T")],
        type_constraints=[("T", [f"tensor({t})" for t in ("float16", "bfloat16", "float", "double")], "")],
        attributes=[
            OpSchema.Attribute(name, _ATTRIBUTE_TYPES[type(value)], "") for name, value in given.items()
        ],
    )
    return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, VERSION), op_type, schema)(*inputs, **given)


def _simplify(model: ir.Model) -> None:
    """Only exact rewrites: the exporter's own optimiser drops `+ 1e-9` and folds batch norms into weights."""
    passes.InlinePass()(model)
    # A linear layer's transposed weight should be stored that way, however large it is.
    onnxscript.optimizer.fold_constants(
        model, onnx_shape_inference=True, should_fold=lambda node: node.op_type == "Transpose" or None
    )
    exact = [
        rules.materialize_reshape_shape_rule,
        rules.no_op_cast_rule,
        rules.no_op_expand_rule,
        rules.remove_optional_bias_from_conv_rule,
    ]
    ir.passes.Sequential(
        RewritePass(exact),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.OutputFixPass(),
    )(model)


def _name_nodes(graph: ir.Graph, model: nn.Module) -> None:
    """Give a layer's main node its module's path, `features.0`, and any other `features.0/Pad`."""
    layers = {
        path
        for path, module in model.named_modules()
        if path and all(isinstance(child, nn.ParameterList) for child in module.children())
    }
    nodes_of = defaultdict(list)
    for node in graph:
        # The paths of the enclosing modules, outermost first, and then the name of the traced call.
        *paths, _ = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
        nodes_of[paths[-1] if paths else ""].append(node)
    for path, nodes in nodes_of.items():
        alike = len({node.op_type for node in nodes}) == 1
        for node in nodes:
            is_main = path in layers and (alike or node.op_type in _PRINCIPAL)
            node.name = path if is_main else f"{path}/{node.op_type}".removeprefix("/")


def _name_interface(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str] | None) -> None:
    count = len(graph.outputs)
    if outputs is None:
        outputs = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    if len(outputs) != count:
        raise TropcError(f"output_names has {len(outputs)} names, but the model has {count} outputs")
    names = [*inputs, *outputs]
    if len(set(names)) < len(names) or not all(names):
        raise TropcError(f"input_names and output_names must be distinct and not empty, but are {names}")
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name


def _strip_metadata(model: ir.Model) -> None:
    """Drop the exporter's notes, which hold stack traces and so the paths of the author's machine."""
    passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        results = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.metadata_props.clear()
